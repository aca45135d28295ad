// The likelihood of a mixture of normals, in the user's units and with no prior.
data {
  int<lower=1> n;
  int<lower=1> D;  // dimensions
  int<lower=1> K;  // components
  matrix[n, D] y;
  int<lower=0, upper=K> n_variances;  // 0 if known, 1 if shared, K if separate
  row_vector<lower=0>[D] known_sd;
  real<lower=0> inv_temp;
}
parameters {
  simplex[K] weight;
  matrix[K, D] mean;
  matrix<lower=0>[n_variances, D] noise_sd;
}
transformed parameters {
  real total_log_lik = -0.5 * n * D * log(2 * pi());
  {
    matrix[n, K] joint;
    for (k in 1 : K) {
      row_vector[D] spread = n_variances == 0 ? known_sd : noise_sd[min(k, n_variances)];
      joint[ : , k] = log(weight[k]) - sum(log(spread))
                      - 0.5 * square(y - rep_matrix(mean[k], n)) * inv_square(spread)';
    }
    for (i in 1 : n) {
      total_log_lik += log_sum_exp(joint[i]);
    }
  }
}
model {
  target += inv_temp * total_log_lik;
}
