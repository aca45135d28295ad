// The likelihood of factor analysis, in the user's units, with no prior and every loading free.
data {
  int<lower=1> n;
  int<lower=1> P;  // variables
  int<lower=0> K;  // factors
  vector[P] centre;
  matrix[P, P] scatter_root;  // S with S S' = the scatter about the centre
  int<lower=0, upper=1> has_mean;
  real<lower=0> inv_temp;
}
parameters {
  vector[has_mean ? P : 0] mean;
  vector<lower=0>[P] noise_sd;
  matrix[P, K] loadings;
}
transformed parameters {
  real total_log_lik;
  {
    matrix[P, P] common = K == 0 ? rep_matrix(0, P, P) : tcrossprod(loadings);
    matrix[P, P] root = cholesky_decompose(add_diag(common, square(noise_sd)));
    vector[P] miss = has_mean ? centre - mean : centre;
    matrix[P, P + 1] whitened = mdivide_left_tri_low(root, append_col(scatter_root, sqrt(n) * miss));
    total_log_lik = -n * (0.5 * P * log(2 * pi()) + sum(log(diagonal(root))))
                    - 0.5 * dot_self(to_vector(whitened));
  }
}
model {
  target += inv_temp * total_log_lik;
}
