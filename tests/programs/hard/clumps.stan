// Locations with a mode at each clump of their values, beside regular means.
data {
  int M;
  int K;
  array[11 * M + K] real y;
}
parameters {
  vector[K] b;
  vector[M] m;
}
model {
  b ~ normal(0, 1);
  m ~ normal(0, 20);
  y[1 : K] ~ normal(b, 1);
  for (j in 1 : M) {
    y[K + 11 * j - 10 : K + 11 * j] ~ cauchy(m[j], 0.5);
  }
}
