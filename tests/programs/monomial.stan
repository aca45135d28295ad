// y = w1^k1 w2^k2 ... x + noise, through its sufficient statistic, so that any n costs the same.
data {
  int<lower=1> D;
  array[D] int<lower=0> k;
  real<lower=0> xx;  // the sum of x squared
  real y;            // the sum of x y, over the root of xx
}
parameters {
  vector[D] w;
}
model {
  real slope = 1;
  for (d in 1 : D) {
    for (times in 1 : k[d]) {
      slope *= w[d];
    }
  }
  w ~ normal(0, 1);
  y ~ normal(slope * sqrt(xx), 1);
}
