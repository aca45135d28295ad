"""An outcome's mean in each class, where only the probabilities of the classes are known."""

import numpy as np
from scipy.special import chdtrc

from slt_stan.core import Array


def class_means(membership: Array, outcomes: Array, counts: Array) -> tuple[Array, Array]:
    """Return the means as (outcome, class), and their sampling covariances.

    `membership` is (row, class), `outcomes` is (row, outcome), and `counts` holds each row's
    people.

    If the items say nothing more of an outcome once the class is known, then E[outcome | items] is
    Σₖ membershipₖ meanₖ. So the means are the coefficients of a regression on the memberships. This
    is the method of Bolck, Croon and Hagenaars (2004) with proportional assignment. It assumes no
    distribution, so the covariance is the sandwich (HC2).
    """
    gram = membership.T @ (counts[:, None] * membership)
    pull = np.linalg.solve(gram, membership.T)  # of one person on each class's mean
    means = pull * counts @ outcomes
    leverage = (pull * membership.T).sum(axis=0)
    squares = (outcomes - membership @ means).T ** 2 * counts / np.maximum(1 - leverage, 1e-12)
    return means.T, (pull * squares[:, None]) @ pull.T


def p_of_equality(means: Array, covariance: Array) -> float:
    """Return the p-value of Wald's test that all the classes have one mean."""
    if len(means) < 2:
        return np.nan
    contrasts = np.diff(np.eye(len(means)), axis=0)
    differences = contrasts @ means
    df = len(differences)
    spread = contrasts @ covariance @ contrasts.T
    spread += np.eye(df) * 1e-12 * np.trace(spread)  # a class may have no scatter at all
    return float(chdtrc(df, differences @ np.linalg.solve(spread, differences)))
