// Intercepts that vary by row and by column, centred or not.
data {
  int R;
  int C;
  array[R * C] int<lower=1, upper=R> row;
  array[R * C] int<lower=1, upper=C> column;
  vector[R * C] y;
  real freedom;
  real centre;
  int<lower=0, upper=1> centred;
}
parameters {
  real a;
  real<lower=0> by_row;
  real<lower=0> by_column;
  real<lower=0> s;
  vector[R] u;
  vector[C] v;
}
model {
  a ~ student_t(freedom, centre, 2.5);
  by_row ~ student_t(3, 0, 2.5);
  by_column ~ student_t(3, 0, 2.5);
  s ~ student_t(3, 0, 2.5);
  u ~ normal(0, centred ? by_row : 1);
  v ~ normal(0, centred ? by_column : 1);
  y ~ normal(a + (centred ? u : by_row * u)[row] + (centred ? v : by_column * v)[column], s);
}
