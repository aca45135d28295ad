// With steps = 0 the likelihood is zero on most of the prior; otherwise it has plateaus.
data {
  int N;
  vector[N] y;
  int steps;
}
parameters {
  vector[2] theta;
}
model {
  theta ~ normal(0, 3);
  if (steps) {
    y ~ normal(floor(theta[1]) + 0.5 * floor(theta[2]), 1);
  } else {
    y ~ uniform(theta[1] - 1, theta[1] + 1 + 0.01 * square(theta[2]));
  }
}
