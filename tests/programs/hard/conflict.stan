// A regression whose intercept has a prior that may be far from the data.
data {
  int N;
  int K;
  matrix[N, K] x;
  vector[N] y;
  real prior_sd;
}
parameters {
  real a;
  vector[K] b;
  real<lower=0> s;
}
model {
  a ~ normal(0, prior_sd);
  b ~ normal(0, 1);
  s ~ cauchy(0, 5);
  y ~ normal(K ? a + x * b : rep_vector(a, N), s);
}
