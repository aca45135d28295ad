// y ~ normal(level, 1), with the likelihood raised to inv_temp.
data {
  int<lower=1> n;
  vector[n] y;
  real<lower=0> prior_sd;
  real<lower=0> inv_temp;
}
parameters {
  real level;
}
transformed parameters {
  real total_log_lik = normal_lpdf(y | level, 1);
}
model {
  level ~ normal(0, prior_sd);
  target += inv_temp * total_log_lik;
}
