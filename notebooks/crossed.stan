// y ~ X + (1 + X[, 1] || subject) + (1 | item)
data {
  int<lower=1> N;
  int<lower=1> K;
  int<lower=1> subjects;
  int<lower=1> items;
  array[N] int<lower=1, upper=subjects> subject;
  array[N] int<lower=1, upper=items> item;
  matrix[N, K] X;
  vector[N] y;
}
parameters {
  real intercept;
  vector[K] b;
  real<lower=0> sigma;
  real<lower=0> sd_subject;
  real<lower=0> sd_slope;
  real<lower=0> sd_item;
  vector[subjects] z_subject;
  vector[subjects] z_slope;
  vector[items] z_item;
}
model {
  intercept ~ normal(6, 1);
  b ~ normal(0, 0.1);
  sigma ~ normal(0, 0.5);
  sd_subject ~ normal(0, 0.2);
  sd_slope ~ normal(0, 0.1);
  sd_item ~ normal(0, 0.2);
  z_subject ~ std_normal();
  z_slope ~ std_normal();
  z_item ~ std_normal();
  y ~ normal(intercept + X * b + sd_subject * z_subject[subject]
             + sd_slope * z_slope[subject] .* X[ : , 1] + sd_item * z_item[item], sigma);
}
