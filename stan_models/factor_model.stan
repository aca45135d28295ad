// Factor analysis with the factors and any missing values integrated out, the likelihood raised to
// inv_temp.
//
// Variable j has the standard deviation total_sd[j]. Its loadings, as multiples of its own noise
// sd, are row j of a P x K matrix with independent normal(0, loading_sd) entries. Only that matrix
// times its transpose matters, so it is sampled in lower-triangular form, where the same prior
// has chi-distributed diagonal entries (Bartlett's decomposition). No rotation is left to explore.
//
// Each entry is held relative to the root of 1 plus the squares of the later ones in its row. A
// spare factor can then take over a variable's noise without moving the earlier factors, which
// straightens the thin ridges of that posterior.
data {
  int<lower=1> P;           // variables
  int<lower=0, upper=P> K;  // factors
  int<lower=1> G;  // patterns of missing values
  array[G] vector<lower=0, upper=1>[P] seen;  // 1 where a pattern has a value, and otherwise 0
  vector<lower=0>[G] people;
  // Pattern g has the columns after edges[g], up to edges[g + 1]. The first is its mean times its
  // lift, the root of its people. The others have lift 0, and are a root of its scatter matrix.
  int<lower=1> M;
  array[G + 1] int<lower=0, upper=M> edges;
  matrix[P, M] values;  // 0 in the gaps
  row_vector[M] lift;
  int<lower=0, upper=1> has_mean;
  vector[P] mean_centre;    // normal prior of the mean
  vector<lower=0>[P] mean_spread;
  vector<lower=0>[P] sd_median;  // log-normal prior of total_sd
  real<lower=0> sd_spread;
  real<lower=0> loading_sd;
  vector<lower=0>[P] blur;  // a known variance, which is added to the noise
  real<lower=0> inv_temp;
}
parameters {
  vector[has_mean ? P : 0] location;
  vector<lower=0>[P] total_sd;
  vector<lower=0>[K] pivot;
  vector[K * P - (K * (K + 1)) %/% 2] below;
}
transformed parameters {
  matrix[P, K] ratio = rep_matrix(0, P, K);
  vector[P] later = ones_vector(P);
  real log_stretch = 0;  // the log Jacobian from below to ratio
  for (back in 1 : K) {
    int k = K + 1 - back;
    int before = (k - 1) * P - (k * (k - 1)) %/% 2;
    ratio[k, k] = pivot[k];
    for (j in k + 1 : P) {
      ratio[j, k] = below[before + j - k] * sqrt(later[j]);
    }
    log_stretch += 0.5 * sum(log(later));
    later += square(ratio[ : , k]);
  }
  vector[P] noise_sd = total_sd .* inv_sqrt(later);
  real total_log_lik = 0;
  {
    matrix[P, P] covariance = rep_matrix(0, P, P);
    if (K > 0) {
      covariance = tcrossprod(diag_pre_multiply(noise_sd, ratio));
    }
    covariance = add_diag(covariance, square(noise_sd) + blur);
    vector[P] level = has_mean ? location : zeros_vector(P);
    for (g in 1 : G) {
      // A gap gets a variance of 1 and a residual of 0, which integrates it out.
      matrix[P, P] root = cholesky_decompose(add_diag(covariance .* (seen[g] * seen[g]'), 1 - seen[g]));
      int first = edges[g] + 1;
      int last = edges[g + 1];
      total_log_lik -= people[g] * (0.5 * sum(seen[g]) * log(2 * pi()) + sum(log(diagonal(root))))
                       + 0.5 * dot_self(to_vector(mdivide_left_tri_low(
                           root, values[ : , first : last] - (seen[g] .* level) * lift[first : last])));
    }
  }
}
model {
  if (has_mean) {
    location ~ normal(mean_centre, mean_spread);
  }
  total_sd ~ lognormal(log(sd_median), sd_spread);
  for (k in 1 : K) {
    ratio[k : , k] ~ normal(0, loading_sd);
    target += (K - k) * log(pivot[k]);
  }
  target += log_stretch;
  target += inv_temp * total_log_lik;
}
