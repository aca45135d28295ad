// A mixture whose labels are in no order.
data {
  int N;
  int K;
  vector[N] y;
}
parameters {
  simplex[K] w;
  vector[K] mu;
}
model {
  mu ~ normal(0, 5);
  for (i in 1 : N) {
    target += log_sum_exp(log(w) - 0.5 * square(y[i] - mu)) - 0.5 * log(2 * pi());
  }
}
