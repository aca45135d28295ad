// y is theta plus narrow noise, or minus theta plus wide noise; with flip = 1, a spike on a slab.
data {
  int D;
  vector[D] y;
  vector[D] shift;
  real flip;
  real share;
  real narrow;
  real wide;
  real prior_sd;
}
parameters {
  vector[D] theta;
}
model {
  theta ~ normal(0, prior_sd);
  target += log_mix(share, normal_lpdf(y | theta, narrow), normal_lpdf(y | flip * theta + shift, wide));
}
