"""Models with their data and exact answers. `spellings.py` writes them as Stan."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special, stats


@dataclass(frozen=True)
class Prior:
    family: str
    args: tuple  # numbers, or Stan expressions

    def frozen(self):
        a = self.args
        return {
            "normal": lambda: stats.halfnorm(scale=a[1]),
            "cauchy": lambda: stats.halfcauchy(scale=a[1]),
            "exponential": lambda: stats.expon(scale=1 / a[0]),
            "lognormal": lambda: stats.lognorm(a[1], scale=np.exp(a[0])),
            "gamma": lambda: stats.gamma(a[0], scale=1 / a[1]),
            "uniform": lambda: stats.uniform(0, a[1]),
        }[self.family]()


@dataclass(frozen=True)
class Parameter:
    name: str
    size: str  # a data variable, or "" for a scalar
    prior: Prior
    bounds: tuple = ()


@dataclass(frozen=True)
class Model:
    kind: str
    parameters: tuple[Parameter, ...]
    family: str
    # The likelihood's arguments. "{}" stands where a row's index goes, if there is one.
    arguments: tuple[str, ...]
    declarations: dict[str, str]  # of the data, apart from y
    data: dict
    free_energy: Callable[..., float] = field(repr=False)  # at an inverse temperature, or at 1
    loo: Callable[[], float] = field(repr=False)
    terms: Callable[[dict], np.ndarray] = field(repr=False)  # draws -> (draw, observation)

    @property
    def n(self):
        return self.data["N"]

    def wbic(self):
        """The slope of the free energy in the inverse temperature."""
        below, above = (self.free_energy(1 / np.log(self.n) + step) for step in (-1e-5, 1e-5))
        return (above - below) / 2e-5

    @property
    def dimension(self):
        return sum(self.data.get(p.size, 1) for p in self.parameters)


def draw(rng, largest):
    """With 2 to `largest` parameters, evenly in the logarithm."""
    size = int(np.exp(rng.uniform(np.log(2), np.log(largest + 1))))
    return rng.choice([linear, linear, mixed, mixed, counts, proportions])(rng, size)


def _nice(value):
    return float(f"{value:.2g}")


def _scale_prior(rng, truth):
    width = _nice(truth * rng.choice([0.3, 1, 2, 5]))
    return [
        Prior("normal", (0, width)),
        Prior("cauchy", (0, width)),
        Prior("exponential", (_nice(1 / width),)),
        Prior("lognormal", (_nice(np.log(width)), 1)),
        Prior("gamma", (2, _nice(2 / width))),
        Prior("uniform", (0, _nice(10 * width))),
    ][rng.integers(6)]


def _scale(name, prior):
    return Parameter(name, "", prior, (0, prior.args[1]) if prior.family == "uniform" else (0,))


def _conflict(rng):
    """How many prior standard deviations the truth lies from the prior's centre."""
    return rng.choice([0, 0, 0, 3, 8, 15])


def _log_nodes(prior, count, low, high):
    """Midpoints in the log of a scale, with the log of each one's prior mass."""
    high = min(high, np.log(prior.args[1])) if prior.family == "uniform" else high
    logs = low + (np.arange(count) + 0.5) * (high - low) / count
    return np.exp(logs), prior.frozen().logpdf(np.exp(logs)) + logs + np.log((high - low) / count)


def _log_marginal(residuals, covariance, noise):
    """Of N(0, covariance + noise² I), for each noise."""
    values, vectors = np.linalg.eigh(covariance)
    variances = np.maximum(values, 0) + noise[:, None] ** 2
    squares = (vectors.T @ residuals) ** 2
    return -0.5 * (np.log(2 * np.pi * variances) + squares / variances).sum(axis=1)


def _log_tempering(n, noise, inv_temp):
    """What turns n normal densities of sd noise / √β into those of sd noise, to the power β."""
    return n / 2 * ((1 - inv_temp) * np.log(2 * np.pi * noise**2) - np.log(inv_temp))


def _normal_loo(log_masses, pulls, precisions):
    """From each node's posterior mass, and its Q(y − mean) and diagonal of Q, for a precision Q."""
    surprises = (np.log(2 * np.pi / precisions) + pulls**2 / precisions) / 2
    return special.logsumexp(surprises + special.log_softmax(log_masses)[:, None], axis=0).sum()


def linear(rng, size):
    slopes, noise = max(1, size - 2), _nice(np.exp(rng.uniform(-1, 1)))
    n = int(rng.integers(slopes + 10, 2 * slopes + 80))
    centre, width, slope_sd = _nice(rng.normal()), _nice(np.exp(rng.uniform(0, 2.5))), 0.5
    x = rng.normal(size=(n, slopes)).round(3)
    level = centre + width * (_conflict(rng) or rng.normal())
    y = level + x @ rng.normal(0, slope_sd, slopes) + rng.normal(0, noise, n)
    prior, has_slopes = _scale_prior(rng, noise), size > 2

    covariance = width**2 + slope_sd**2 * x @ x.T * has_slopes

    def weigh(inv_temp):
        nodes, log_mass = _log_nodes(prior, 20_000, -8, 9)
        log_mass += _log_marginal(y - centre, covariance, nodes / np.sqrt(inv_temp))
        return nodes, log_mass + _log_tempering(n, nodes, inv_temp)

    def free_energy(inv_temp=1):
        return -special.logsumexp(weigh(inv_temp)[1])

    def loo():
        nodes, log_mass = weigh(1)
        values, vectors = np.linalg.eigh(covariance)
        inverses = 1 / (np.maximum(values, 0) + nodes[:, None] ** 2)
        pulls = inverses * (vectors.T @ (y - centre)) @ vectors.T
        return _normal_loo(log_mass, pulls, inverses @ vectors.T**2)

    def terms(d):
        mean = d["a"][:, None] + (d["b"] @ x.T if has_slopes else 0)
        return stats.norm.logpdf(y, mean, d["sigma"][:, None])

    parameters = (
        Parameter("a", "", Prior("normal", (centre, width))),
        *[Parameter("b", "K", Prior("normal", (0, slope_sd)))] * has_slopes,
        _scale("sigma", prior),
    )
    arguments = "a + X{} * b" if has_slopes else "a", "sigma"
    declarations = {"K": "int", "X": "matrix[N, K]"}
    data = {"N": n, "K": slopes, "X": x, "y": y}
    return Model(
        "linear", parameters, "normal", arguments, declarations, data, free_energy, loo, terms
    )


def _groups(rng, count, most):
    members = np.repeat(np.arange(count), rng.integers(1, most + 1, count))
    return rng.permutation(np.append(members, rng.integers(count, size=6)))


def mixed(rng, size):
    count, noise = max(3, size - 3), _nice(np.exp(rng.uniform(-1, 1)))
    g, spread = _groups(rng, count, rng.choice([3, 8])), noise * rng.choice([0, 0.3, 1, 3])
    centre, width = _nice(rng.normal()), _nice(np.exp(rng.uniform(0, 2.5)))
    level = centre + width * (_conflict(rng) or rng.normal())
    y = level + rng.normal(0, spread, count)[g] + rng.normal(0, noise, len(g))
    priors = _scale_prior(rng, noise), _scale_prior(rng, spread or noise)

    sizes = np.bincount(g)
    means = np.bincount(g, y - centre) / sizes

    def weigh(inv_temp):
        """The groups' means are independent given the intercept, which is integrated exactly."""
        within = ((y - centre - means[g]) ** 2).sum()
        taus, tau_mass = _log_nodes(priors[1], 1500, -14, 9)
        sigmas, sigma_mass = _log_nodes(priors[0], 1200, -5, 8)
        sigma_mass += _log_tempering(len(g), sigmas, inv_temp)
        parts = []
        kinds, kind_of = np.unique(sizes, return_inverse=True)
        ones, sums, squares = (np.bincount(kind_of, means**k) for k in range(3))
        for sigma, mass in zip(sigmas / np.sqrt(inv_temp), sigma_mass, strict=True):
            weights = 1 / (taus[:, None] ** 2 + sigma**2 / kinds)
            precision = weights @ ones + width**-2
            quadratic = weights @ squares - (weights @ sums) ** 2 / precision + within / sigma**2
            log_det = -np.log(weights) @ ones + np.log(precision * width**2) + np.log(sizes).sum()
            log_det += 2 * (len(g) - count) * np.log(sigma)
            log_lik = -0.5 * (len(g) * np.log(2 * np.pi) + log_det + quadratic)
            parts.append(mass + tau_mass + log_lik)
        return sigmas, taus, np.array(parts)

    def free_energy(inv_temp=1):
        return -special.logsumexp(weigh(inv_temp)[2])

    def loo():
        sigmas, taus, log_mass = weigh(1)
        sigmas, taus, log_mass = sigmas[1::3], taus[1::3], log_mass[1::3, 1::3]
        rows, columns = np.nonzero(log_mass > log_mass.max() - 30)
        noises = sigmas[rows, None] ** 2
        weights = 1 / (taus[columns, None] ** 2 + noises / sizes)
        precision = weights.sum(axis=1, keepdims=True) + width**-2
        level, each = (weights @ means)[:, None] / precision, (weights / sizes)[:, g]
        pulls = (y - centre - means[g]) / noises + each * (means[g] - level)
        precisions = (1 - 1 / sizes[g]) / noises + each / sizes[g] - each**2 / precision
        return _normal_loo(log_mass[rows, columns], pulls, precisions)

    def terms(d):
        return stats.norm.logpdf(y, d["a"][:, None] + d["u"][:, g], d["sigma"][:, None])

    parameters = (
        Parameter("a", "", Prior("normal", (centre, width))),
        _scale("sigma", priors[0]),
        _scale("tau", priors[1]),
        Parameter("u", "J", Prior("normal", (0, "tau"))),
    )
    declarations, data = {"J": "int", "g": "array[N] int"}, {"N": len(g), "J": count, "g": g + 1}
    arguments = "a + u[g{}]", "sigma"
    return Model(
        "mixed",
        parameters,
        "normal",
        arguments,
        declarations,
        data | {"y": y},
        free_energy,
        loo,
        terms,
    )


def counts(rng, size):
    g = _groups(rng, size, 5)
    shape, rate = _nice(np.exp(rng.uniform(-0.5, 2))), _nice(np.exp(rng.uniform(-1.5, 1)))
    exposure = rng.uniform(0.5, 3, len(g)).round(2)
    truth = rng.gamma(shape, 1 / rate, size) + _conflict(rng) * np.sqrt(shape) / rate
    y = rng.poisson(truth[g] * exposure)

    def loo():
        shapes = shape + np.bincount(g, y)[g] - y
        rates = rate + np.bincount(g, exposure)[g] - exposure
        return -stats.nbinom.logpmf(y, shapes, rates / (rates + exposure)).sum()

    def free_energy(inv_temp=1):
        after = shape + inv_temp * np.bincount(g, y), rate + inv_temp * np.bincount(g, exposure)
        ratio = special.gammaln(after[0]) - after[0] * np.log(after[1])
        ratio -= special.gammaln(shape) - shape * np.log(rate)
        return -(ratio.sum() + inv_temp * (y * np.log(exposure) - special.gammaln(y + 1)).sum())

    def terms(d):
        return stats.poisson.logpmf(y, d["rate"][:, g] * exposure)

    parameters = (Parameter("rate", "J", Prior("gamma", (shape, rate)), (0,)),)
    declarations = {"J": "int", "g": "array[N] int", "e": "vector[N]"}
    data = {"N": len(g), "J": size, "g": g + 1, "e": exposure, "y": y}
    arguments = ("rate[g{}] .* e{}",)
    return Model(
        "counts", parameters, "poisson", arguments, declarations, data, free_energy, loo, terms
    )


def proportions(rng, size):
    g = _groups(rng, size, 5)
    a, b = (_nice(value) for value in np.exp(rng.uniform(-0.7, 3, 2)))
    trials = rng.integers(1, rng.choice([2, 10, 100]), len(g))
    y = rng.binomial(trials, (rng.beta(b, a, size) if _conflict(rng) else rng.beta(a, b, size))[g])

    hits, misses = np.bincount(g, y), np.bincount(g, trials - y)

    def loo():
        return -stats.betabinom.logpmf(y, trials, a + hits[g] - y, b + misses[g] - trials + y).sum()

    def free_energy(inv_temp=1):
        ratio = special.betaln(a + inv_temp * hits, b + inv_temp * misses) - special.betaln(a, b)
        return -(ratio.sum() + inv_temp * np.log(special.comb(trials, y)).sum())

    def terms(d):
        return stats.binom.logpmf(y, trials, d["p"][:, g])

    parameters = (Parameter("p", "J", Prior("beta", (a, b)), (0, 1)),)
    declarations = {"J": "int", "g": "array[N] int", "trials": "array[N] int"}
    data = {"N": len(g), "J": size, "g": g + 1, "trials": trials, "y": y}
    arguments = "trials{}", "p[g{}]"
    return Model(
        "proportions",
        parameters,
        "binomial",
        arguments,
        declarations,
        data,
        free_energy,
        loo,
        terms,
    )
