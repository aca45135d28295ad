// The likelihood of reduced-rank regression, in the user's units and with no prior.
data {
  int<lower=1> n;  // observations
  int<lower=1> M;  // inputs
  int<lower=1> N;  // outputs
  int<lower=0> H;  // rank
  vector[M + N] centre;       // of Z = (X, Y)
  matrix[M + N, M + N] root;  // R with R'R = the scatter of Z about its centre
  int<lower=0, upper=1> has_intercept;
  int<lower=0, upper=1> noise_is_known;
  vector<lower=0>[N] known_sd;
  real<lower=0> inv_temp;
}
parameters {
  matrix[H, M] A;
  matrix[N, H] B;
  vector[has_intercept ? N : 0] intercept;
  vector<lower=0>[noise_is_known ? 0 : N] noise_sd;
}
transformed parameters {
  matrix[N, M] coef = H == 0 ? rep_matrix(0, N, M) : B * A;
  real total_log_lik;
  {
    vector[N] spread = noise_is_known ? known_sd : noise_sd;
    vector[N] squares = columns_dot_self(root[ : , M + 1 : ] - root[ : , : M] * coef')';
    if (has_intercept) {
      squares += n * square(centre[M + 1 : ] - coef * centre[ : M] - intercept);
    }
    total_log_lik = -n * sum(log(sqrt(2 * pi()) * spread)) - 0.5 * sum(squares ./ square(spread));
  }
}
model {
  target += inv_temp * total_log_lik;
}
