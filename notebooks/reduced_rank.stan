data {
  int n, M, N, H;
  matrix[n, M] X;
  matrix[n, N] Y;
}
parameters {
  matrix[H, M] A;
  matrix[N, H] B;
}
model {
  to_vector(A) ~ normal(0, 10);
  to_vector(B) ~ normal(0, 10);
  to_vector(Y) ~ normal(to_vector(X * (B * A)'), 0.1);
}
