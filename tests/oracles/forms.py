"""Exact free energies of joined items and of a transformed column."""

import itertools

import numpy as np
from scipy import stats
from scipy.special import gammaln, logsumexp


def _log_dirichlet(counts, alpha):
    """Of a sequence with these counts on the last axis."""
    total = alpha * counts.shape[-1]
    of_total = gammaln(total) - gammaln(total + counts.sum(axis=-1))
    return (gammaln(counts + alpha) - gammaln(alpha)).sum(axis=-1) + of_total


def joined(y, classes, concentration=2, answer_concentration=0.7):
    """Of yes-or-no items whose first two are joined, over all allocations and gaps' values."""
    labels = np.array(list(itertools.product(range(classes), repeat=len(y))))
    is_member = 1 * (labels[:, None] == np.arange(classes)[:, None])
    terms = []
    for values in itertools.product([0, 1], repeat=np.isnan(y).sum()):
        whole = y.copy()
        whole[np.isnan(y)] = values
        whole = whole.astype(int)
        items = [np.eye(4)[whole[:, :2] @ [2, 1]], *np.eye(2)[whole[:, 2:].T]]
        of_answers = sum(_log_dirichlet(is_member @ item, answer_concentration) for item in items)
        terms.append(of_answers.sum(axis=1) + _log_dirichlet(is_member.sum(axis=2), concentration))
    return -logsumexp(terms)


def lognormal(y, origin, mean_prior, noise_prior):
    """Of one lognormal density that starts at `origin`, on a grid."""
    mean, step = np.linspace(-6, 6, 601, retstep=True)
    log_variance, other_step = np.linspace(-6, 5, 551, retstep=True)
    variance = np.exp(log_variance)[:, None]
    log_prior = stats.invgamma.logpdf(variance, noise_prior[0], scale=noise_prior[1])
    log_prior = log_prior + np.log(variance) + stats.norm.logpdf(mean, *mean_prior)
    log_lik = sum(stats.lognorm.logpdf(each, variance**0.5, origin, np.exp(mean)) for each in y)
    return -logsumexp(log_prior + log_lik) - np.log(step * other_step)
