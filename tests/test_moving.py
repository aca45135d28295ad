"""LOO's moved draws, on exact draws of a centred hierarchy."""

import functools

import numpy as np
from scipy import special, stats

from slt_stan.groups.moving import MovableDraws

GROUPS = 60
LOG_TAU = np.linspace(-7, 2, 3000)
Y = np.random.default_rng(0).normal(0, 1.4, GROUPS)


def funnel(precisions, x):
    """y ~ normal(u, 1 / √precision) with u ~ normal(0, τ) and log τ ~ normal(−1, 1)."""
    log_tau, u = x[:, 0], x[:, 1:]
    z = u * np.exp(-log_tau[:, None])
    squares = (z**2).sum(axis=1)
    value = -((log_tau + 1) ** 2 + squares + (Y - u) ** 2 @ precisions) / 2 - GROUPS * log_tau
    of_u = precisions * (Y - u) - z * np.exp(-log_tau[:, None])
    return value, np.column_stack([squares - GROUPS - log_tau - 1, of_u])


def test_moved_draws_keep_the_mass_in_the_neck_of_a_funnel():
    rng = np.random.default_rng(1)
    terms = stats.norm.logpdf(Y, 0, np.hypot(1, np.exp(LOG_TAU))[:, None]) + np.log(2 * np.pi) / 2
    log_mass = special.log_softmax(terms.sum(axis=1) + stats.norm.logpdf(LOG_TAU, -1))
    exact = special.logsumexp(log_mass[:, None] - terms, axis=0)
    log_tau = rng.choice(LOG_TAU, (4000, 1), p=np.exp(log_mass))
    shrinkage = special.expit(2 * log_tau)
    draws = np.hstack([log_tau, rng.normal(shrinkage * Y, np.sqrt(shrinkage))])

    movable = MovableDraws(functools.partial(funnel, np.ones(GROUPS)), draws, 1000)
    moved = [movable.move_to(functools.partial(funnel, row), rng) for row in 1 - np.eye(GROUPS)]
    misses = [each.log_ratio - value for each, value in zip(moved, exact, strict=True) if each]
    error = sum(each.influence for each in moved if each).std() / np.sqrt(len(draws))
    assert len(misses) > 0.8 * GROUPS
    assert abs(sum(misses)) < 3 * error < 0.75
