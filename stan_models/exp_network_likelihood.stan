// The likelihood of the exponential network, with no prior and its units in any order.
data {
  int<lower=1> n;
  int<lower=1> H;  // units
  vector[n] x;
  vector[n] y;
  real<lower=0> bound;
  real<lower=0> noise_sd;
  real<lower=0> inv_temp;
}
parameters {
  vector<lower=-bound, upper=bound>[H] a;
  vector<lower=-bound, upper=bound>[H] b;
}
transformed parameters {
  real total_log_lik = normal_lpdf(y | expm1(x * b') * a, noise_sd);
}
model {
  target += inv_temp * total_log_lik;
}
