// Three linear layers. With X = QR, the data are R' and y = Y'Q, which is all that the loss needs.
data {
  array[4] int<lower=1> width;
  matrix[width[1], width[1]] root;
  matrix[width[4], width[1]] y;
}
parameters {
  matrix[width[2], width[1]] W1;
  matrix[width[3], width[2]] W2;
  matrix[width[4], width[3]] W3;
}
model {
  to_vector(y) ~ normal(to_vector(W3 * W2 * W1 * root), 1);
}
