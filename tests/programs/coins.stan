// y[k] is how often four tosses of one of two coins gave k - 1 heads.
data {
  array[5] int y;
}
parameters {
  real<lower=0, upper=1> w;
  vector<lower=0, upper=1>[2] p;
}
model {
  for (k in 1 : 5) {
    target += y[k] * log_mix(w, binomial_lpmf(k - 1 | 4, p[1]), binomial_lpmf(k - 1 | 4, p[2]));
  }
}
