// Two classes, each with two independent answers, from a table of counts.
data {
  array[4, 4] int y;
}
parameters {
  real<lower=0, upper=1> w;
  array[2] simplex[4] a;
  array[2] simplex[4] b;
}
model {
  target += sum(to_matrix(y) .* log(w * a[1] * b[1]' + (1 - w) * a[2] * b[2]'));
}
