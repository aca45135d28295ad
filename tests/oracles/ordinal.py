"""The exact free energy of a factor model for ordinal items, by importance sampling.

Each person's factors are integrated out on a grid. The shares of an item's answers have a uniform
prior, and its loadings over its noise sd are normal(0, 2), here in lower triangular form.
"""

import itertools

import numpy as np
from scipy import stats
from scipy.special import gammaln, log_softmax, logsumexp, ndtr, ndtri
from sklearn.mixture import GaussianMixture

LOADING_SD = 2


class Model:
    def __init__(self, y, factors):
        """`y` holds answers as (person, item), with NaN where missing."""
        rows, self.counts = np.unique(np.nan_to_num(y, nan=-99), axis=0, return_counts=True)
        self.flags = [column[:, None] == np.unique(column[column > -99]) for column in rows.T]
        self.factors, self.width = factors, rows.shape[1]
        line = np.arange(-4.8, 4.81, 0.4)
        nodes = np.array(list(itertools.product(line, repeat=factors))).reshape(
            len(line) ** factors, -1
        )
        self.nodes = nodes[(nodes**2).sum(axis=1) < 4.9**2]
        self.log_weights = log_softmax(-(self.nodes**2).sum(axis=1) / 2)
        self.lower = np.tril_indices(self.width, 0, factors)
        self.edges = np.cumsum([flags.shape[1] - 1 for flags in self.flags])

    def log_lik(self, thresholds, ratios):
        """Each item's `thresholds` are (point, threshold). `ratios` is (point, item, factor)."""
        logs = []
        for item, cuts in enumerate(thresholds):
            stretch = np.sqrt(1 + (ratios[:, item] ** 2).sum(axis=1))[:, None, None]
            below = ndtr(cuts[..., None] * stretch - (ratios[:, item] @ self.nodes.T)[:, None])
            logs.append(np.log(np.maximum(np.diff(below, axis=1, prepend=0, append=1), 1e-30)))
        joint = 1.0 * np.hstack(self.flags) @ np.hstack(logs) + self.log_weights
        return np.log(np.exp(joint).sum(axis=2)) @ self.counts

    def log_density(self, x):
        """At points that hold each item's log odds, and then the ratios with log pivots."""
        *odds, entries = np.split(x, self.edges, axis=1)
        logs = [log_softmax(np.pad(each, ((0, 0), (1, 0))), axis=1) for each in odds]
        total = sum(each.sum(axis=1) + gammaln(each.shape[1]) for each in logs)
        ratios = np.zeros((len(x), self.width, self.factors))
        for (row, column), entry in zip(zip(*self.lower, strict=True), entries.T, strict=False):
            if row == column:
                total += (
                    stats.chi.logpdf(np.exp(entry), self.factors - row, scale=LOADING_SD) + entry
                )
            else:
                total += stats.norm.logpdf(entry, 0, LOADING_SD)
            ratios[:, row, column] = np.exp(entry) if row == column else entry
        return total + self.log_lik(
            [ndtri(np.exp(each).cumsum(axis=1)[:, :-1]) for each in logs], ratios
        )

    def start(self):
        shares = [self.counts @ flags for flags in self.flags]
        odds = np.concatenate([np.log(each[1:] / each[0]) for each in shares])
        entries = np.where(self.lower[0] == self.lower[1], -0.5, 0.5 * (self.lower[1] == 0))
        sd = np.r_[np.full(len(odds), 0.3), np.full(len(entries), 0.8)]
        return np.r_[odds, entries], sd


def free_energy(y, factors, draws=4000, rounds=14, seed=1):
    """Return it with its error. Each round fits a mixture to the last one's weighted draws."""
    model, rng = Model(np.asarray(y, float), factors), np.random.default_rng(seed)
    mean, sd = model.start()
    parts = [(1.0, stats.multivariate_t(mean, np.diag(sd**2), df=20))]

    def draw(count):
        sizes = rng.multinomial(count, [weight for weight, _ in parts])
        x = np.vstack(
            [
                p.rvs(k, rng).reshape(k, len(mean))
                for (_, p), k in zip(parts, sizes, strict=True)
                if k
            ]
        )
        with np.errstate(all="ignore"):
            log_density = np.concatenate(
                [model.log_density(some) for some in np.array_split(x, count // 20)]
            )
        log_proposal = logsumexp([np.log(w) + p.logpdf(x) for w, p in parts], axis=0)
        return x, np.nan_to_num(log_density - log_proposal, nan=-np.inf)

    for _ in range(rounds):
        x, log_weights = draw(draws)
        for power in 0.8 ** np.arange(60):  # weights are softened until enough draws count
            weights = np.exp(log_softmax(power * log_weights))
            if weights @ weights < 6 / draws:
                break
        resampled = x[rng.choice(draws, draws, p=weights)]
        fit = GaussianMixture(
            3 if factors > 1 and power > 0.3 else 1, reg_covar=1e-4, random_state=1
        ).fit(resampled)
        parts = [
            (weight, stats.multivariate_t(centre, spread, df=20))
            for weight, centre, spread in zip(
                fit.weights_, fit.means_, fit.covariances_, strict=True
            )
        ]
    log_weights = draw(5 * draws)[1]
    weights = np.exp(log_softmax(log_weights))
    return np.log(len(weights)) - logsumexp(log_weights), np.sqrt(weights @ weights)
