data {
  int N;
  vector[N] x;
  vector[N] y;
}
parameters {
  real amp;
  real<lower=0, upper=10> freq;
}
model {
  amp ~ normal(0, 2);
  y ~ normal(amp * sin(freq * x), 1);
}
