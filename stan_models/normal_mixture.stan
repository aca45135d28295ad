// A mixture of K normal distributions with diagonal covariances, the likelihood raised to inv_temp.
// The labels are summed out, and the power is taken outside that sum.
data {
  int<lower=1> n;
  int<lower=1> D;  // dimensions
  int<lower=1> K;  // components
  matrix[n, D] y;
  real<lower=0> concentration;  // of the Dirichlet prior on the weights
  row_vector[D] mean_centre;    // normal prior of each mean
  row_vector<lower=0>[D] mean_spread;
  int<lower=0, upper=K> n_variances;  // 0 if known, 1 if shared, K if separate
  row_vector<lower=0>[D] known_variance;
  real<lower=0> variance_shape;  // inverse-gamma prior of an unknown variance
  row_vector<lower=0>[D] variance_scale;
  // Ordering the components by their first mean leaves one of the K! copies of each mode.
  int<lower=0, upper=1> is_ordered;
  real<lower=0> inv_temp;
}
transformed data {
  // A normal log density is linear in (1, y, y^2), so one matrix product gives all n x K of them.
  matrix[1 + 2 * D, n] features = append_row(ones_row_vector(n), append_row(y', square(y')));
}
parameters {
  simplex[K] weight;
  ordered[is_ordered * K] first_location;
  matrix[K, D - is_ordered] location;
  matrix<lower=0>[n_variances, D] noise_variance;
}
transformed parameters {
  matrix[K, D] centre;
  if (is_ordered) {
    centre[ : , 1] = first_location;
  }
  if (D > is_ordered) {
    centre[ : , 1 + is_ordered : ] = location;
  }
  real total_log_lik = 0;
  {
    matrix[K, 1 + 2 * D] slopes;
    for (k in 1 : K) {
      row_vector[D] variance = n_variances == 0 ? known_variance
                               : noise_variance[min(k, n_variances)];
      slopes[k, 1] = log(weight[k])
                     - 0.5 * sum(log(2 * pi() * variance) + square(centre[k]) ./ variance);
      slopes[k, 2 : D + 1] = centre[k] ./ variance;
      slopes[k, D + 2 : ] = -0.5 ./ variance;
    }
    matrix[K, n] joint = slopes * features;
    for (i in 1 : n) {
      total_log_lik += log_sum_exp(col(joint, i));
    }
  }
}
model {
  target += (concentration - 1) * sum(log(weight));
  for (k in 1 : K) {
    centre[k] ~ normal(mean_centre, mean_spread);
  }
  for (k in 1 : n_variances) {
    noise_variance[k] ~ inv_gamma(variance_shape, variance_scale);
  }
  target += inv_temp * total_log_lik;
}
