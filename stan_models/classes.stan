// Latent classes, mixtures and hidden Markov models, with the likelihood raised to inv_temp.
//
// Each row of the data is in one of K classes, which is summed out. Its membership comes from
// weights, which covariates may shift, or from a Markov chain. Within a class it has independent
// answers, measurements and counts. A part that the model lacks has size 0, or is a simplex of one.
// A missing value adds no term, and equal rows are given once.
data {
  int<lower=1> R;  // rows
  int<lower=1> K;  // classes
  vector<lower=0>[R] repeats;
  real<lower=0> concentration;  // of the Dirichlet priors on the weights, or on a chain's moves

  int<lower=0, upper=1> is_chain;
  array[is_chain * R] int<lower=0, upper=1> is_first;  // whether a sequence begins at the row

  int<lower=0> P;  // covariates, standardised
  matrix[P, R] covariates;
  matrix[K, K - 1] contrasts;  // orthonormal columns, each of which adds up to 0
  real<lower=0> contrast_sd;   // of the normal prior

  int<lower=0> J;  // categorical items
  int<lower=J> A;  // their possible answers, all together
  matrix<lower=0, upper=1>[A, J] member;     // 1 where the answer is one of the item's
  array[A - J] int<lower=1, upper=A> later;  // the answers that are not their item's first
  matrix<lower=0, upper=1>[A, R] given;      // 1 where the row has the answer
  real<lower=0> answer_concentration;        // of the Dirichlet prior on an item's probabilities
  // Items that are joined count as one. A row that has only some of them may have any of several
  // of its answers.
  int<lower=0> U;
  matrix<lower=0, upper=1>[U, A] covers;  // 1 for each answer that it may be
  matrix<lower=0, upper=1>[U, R] given_in_part;

  int<lower=0> D;  // measurements, which are normal
  matrix[D, R] y;  // 0 where missing
  matrix<lower=0, upper=1>[D, R] is_measured;
  row_vector[D] mean_centre;  // normal prior of each mean
  row_vector<lower=0>[D] mean_spread;
  int<lower=0, upper=K> n_variances;  // 0 if known, 1 if shared, K if separate
  row_vector<lower=0>[D] known_variance;
  real<lower=0> variance_shape;  // inverse-gamma prior of an unknown variance
  row_vector<lower=0>[D] variance_scale;
  // If that scale is learned, its log is uniform from least_scale up to variance_scale, and
  // least_scale is added to each variance, so that none can shrink onto tied values.
  int<lower=0, upper=1> is_learned;
  row_vector<lower=0>[D] least_scale;
  // With full covariances, the rows are taken in groups that lack the same measurements.
  int<lower=0, upper=1> is_full;
  int<lower=0> G;
  array[is_full * R] int<lower=1, upper=R> by_group;
  array[G + 1] int<lower=1, upper=R + 1> group_start;  // places in by_group

  int<lower=0> C;                  // counts, which are Poisson
  matrix<lower=0>[C, R] counts;    // 0 where missing
  matrix<lower=0>[C, R] exposure;  // the mean of a count is its rate times this; 0 where missing
  row_vector[C] rate_centre;       // log-normal prior of each rate
  row_vector<lower=0>[C] rate_spread;

  real<lower=0> inv_temp;
}
transformed data {
  // A normal log density is linear in (1, y, y^2), so one matrix product gives all K x R of them.
  matrix[3 * D, R] powers = append_row(is_measured, append_row(y, square(y)));

  // A full covariance's inverse is U U', where U has the rows of the lower triangular (I + tilt),
  // each divided by the root of its noise_variance. Their priors are Bartlett's form of an inverse
  // Wishart one, under which each variance is inverse gamma and, at shape 1, each correlation uniform.
  int n_tilts = is_full * ((D * (D - 1)) %/% 2);
  array[n_tilts] int tilt_row;
  array[n_tilts] int tilt_column;
  row_vector[D] shapes;
  for (j in 1 : D) {
    shapes[j] = variance_shape + is_full * 0.5 * (D - j);
    for (l in 1 : is_full * (j - 1)) {
      tilt_row[((j - 1) * (j - 2)) %/% 2 + l] = j;
      tilt_column[((j - 1) * (j - 2)) %/% 2 + l] = l;
    }
  }

  row_vector[D] halves = rep_row_vector(0.5, D);  // Eigen cannot compile this inside a product
  real constant = 0;
  if (C > 0) {
    constant = sum((counts .* log(fmax(exposure, 1e-300)) - lgamma(counts + 1)) * repeats);
  }
}
parameters {
  simplex[is_chain ? 1 : K] weight;  // at the covariates' means
  simplex[is_chain ? K : 1] initial;
  array[is_chain * K] simplex[K] transition;  // from each state
  array[K] row_vector[A - J] log_odds;        // of each answer against its item's first
  array[K] row_vector[D] location;
  array[n_variances] row_vector<lower=0>[D] noise_variance;
  array[n_variances] row_vector[n_tilts] tilt;
  row_vector<lower=0, upper=1>[is_learned * D] scale_place;
  array[K] row_vector<lower=0>[C] rate;
  array[K - 1] row_vector[P] contrast;  // of the classes' coefficients, which add up to 0
}
transformed parameters {
  matrix[K, A] log_probability = rep_matrix(0, K, A);
  if (A > 0) {
    for (k in 1 : K) {
      log_probability[k, later] = log_odds[k];
    }
    log_probability -= log(exp(log_probability) * member) * member';
  }
  real total_log_lik = constant;
  {
    // The items: each row's log density in each class.
    matrix[K, R] joint = rep_matrix(is_chain ? zeros_vector(K) : log(weight), R);
    if (A > 0) {
      joint += log_probability * given;
    }
    if (U > 0) {
      joint += log(exp(log_probability) * covers') * given_in_part;
    }
    if (D > 0 && !is_full) {
      matrix[K, 3 * D] slopes;
      for (k in 1 : K) {
        row_vector[D] variance = n_variances == 0 ? known_variance
                                 : noise_variance[min(k, n_variances)] + is_learned * least_scale;
        slopes[k,  : D] = -0.5 * (log(2 * pi() * variance) + square(location[k]) ./ variance);
        slopes[k, D + 1 : 2 * D] = location[k] ./ variance;
        slopes[k, 2 * D + 1 : ] = -0.5 ./ variance;
      }
      joint += slopes * powers;
    }
    for (k in 1 : is_full * K) {
      row_vector[D] variance = noise_variance[min(k, n_variances)] + is_learned * least_scale;
      matrix[D, D] root = identity_matrix(D);
      for (t in 1 : n_tilts) {
        root[tilt_row[t], tilt_column[t]] = tilt[min(k, n_variances), t];
      }
      root = diag_pre_multiply(inv_sqrt(variance), root);
      for (g in 1 : G) {
        int members = group_start[g + 1] - group_start[g];
        array[members] int own = by_group[group_start[g] : group_start[g + 1] - 1];
        matrix[D, D] precision = root * root';
        real level = -0.5 * sum(log(2 * pi() * variance));
        for (j in 1 : D) {
          if (is_measured[j, own[1]] == 0) {  // integrate it out
            level += 0.5 * log(2 * pi() / precision[j, j]);
            precision -= col(precision, j) * precision[j] / precision[j, j];
          }
        }
        matrix[D, members] residual = y[ : , own] - rep_matrix(location[k]', members);
        joint[k, own] = joint[k, own] + level
                        - halves * (residual .* (precision * residual));
      }
    }
    if (C > 0) {
      matrix[K, C] rates;
      for (k in 1 : K) {
        rates[k] = rate[k];
      }
      joint += log(rates) * counts - rates * exposure;
    }

    // The membership.
    if (P > 0 && K > 1) {
      matrix[K - 1, P] free;
      for (k in 1 : K - 1) {
        free[k] = contrast[k];
      }
      matrix[K, R] shift = contrasts * free * covariates;
      joint += shift;
      shift += rep_matrix(log(weight), R);
      for (r in 1 : R) {
        total_log_lik -= repeats[r] * log_sum_exp(col(shift, r));
      }
    }
    if (is_chain) {
      matrix[K, K] moves;
      for (k in 1 : K) {
        moves[ : , k] = transition[k];
      }
      vector[K] ahead = initial;  // the states' probabilities, given the steps before
      for (r in 1 : R) {
        vector[K] now = log(is_first[r] ? initial : ahead) + col(joint, r);
        total_log_lik += log_sum_exp(now);
        ahead = moves * softmax(now);
      }
    } else {
      for (r in 1 : R) {
        total_log_lik += repeats[r] * log_sum_exp(col(joint, r));
      }
    }
  }
}
model {
  target += (concentration - 1) * (sum(log(weight)) + sum(log(initial)));
  for (k in 1 : is_chain * K) {
    transition[k] ~ dirichlet(rep_vector(concentration, K));
  }
  for (k in 1 : (P > 0) * (K - 1)) {
    contrast[k] ~ normal(0, contrast_sd);
  }
  if (A > 0) {  // the Dirichlet density, times the Jacobian from the log odds
    target += answer_concentration * sum(log_probability);
  }
  for (k in 1 : (D > 0) * K) {
    location[k] ~ normal(mean_centre, mean_spread);
  }
  for (k in 1 : n_variances) {
    row_vector[D] scale = variance_scale;
    if (is_learned) {
      scale = least_scale .* exp(scale_place .* log(variance_scale ./ least_scale));
    }
    noise_variance[k] ~ inv_gamma(shapes, scale);
    if (is_full) {
      tilt[k] ~ normal(0, sqrt(0.5 * noise_variance[k, tilt_row] ./ scale[tilt_row]));
    }
  }
  for (k in 1 : (C > 0) * K) {
    rate[k] ~ lognormal(rate_centre, rate_spread);
  }
  target += inv_temp * total_log_lik;
}
