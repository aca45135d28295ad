// A regression whose intercept varies by group, centred or not.
data {
  int N;
  int J;
  array[N] int<lower=1, upper=J> group;
  vector[N] x;
  vector[N] y;
  int<lower=0, upper=1> centred;
}
parameters {
  real alpha;
  real beta;
  real<lower=0> tau;
  real<lower=0> sigma;
  vector[J] z;
}
model {
  alpha ~ normal(0, 5);
  beta ~ normal(0, 5);
  tau ~ normal(0, 2);
  sigma ~ normal(0, 2);
  z ~ normal(0, centred ? tau : 1);
  y ~ normal(alpha + beta * x + (centred ? z : tau * z)[group], sigma);
}
