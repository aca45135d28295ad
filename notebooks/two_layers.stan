// A linear network: 2 inputs, 2 hidden units, 4 outputs. With whitened inputs, all that n
// observations tell is their least-squares matrix y, so any n costs the same.
data {
  int<lower=1> n;
  matrix[4, 2] y;
  matrix[2, 2] A_centre;
  matrix[4, 2] B_centre;
  real<lower=0> prior_sd;
}
parameters {
  matrix[2, 2] A;
  matrix[4, 2] B;
}
model {
  to_vector(A) ~ normal(to_vector(A_centre), prior_sd);
  to_vector(B) ~ normal(to_vector(B_centre), prior_sd);
  to_vector(y) ~ normal(to_vector(B * A), inv_sqrt(n));
}
