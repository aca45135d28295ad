"""Seeded programs with `T[,]` in its every form, and their answers by quadrature in SciPy."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

N = 8
# Each family's arguments in Stan and its SciPy distribution, given a positive t; then two bounds.
FAMILIES = {
    "poisson": ("{}", stats.poisson, (1, 5)),
    "binomial": ("9, {0} / (3 + {0})", lambda t: stats.binom(9, t / (3 + t)), (1, 6)),
    "normal": ("{}, 1.5", lambda t: stats.norm(t, 1.5), (0.5, 4)),
    "exponential": ("1 / {}", lambda t: stats.expon(scale=t), (0.5, 4)),
    "lognormal": ("log({}), 0.8", lambda t: stats.lognorm(0.8, scale=t), (0.5, 4)),
    "gamma": ("2, 2 / {}", lambda t: stats.gamma(2, scale=t / 2), (0.5, 4)),
    "student_t": ("4, {}, 1", lambda t: stats.t(4, t), (0.5, 4)),
}
DISCRETE = ("poisson", "binomial")
SIDES = ("lower", "upper", "both")
BOUNDS = ("literal", "data", "by row")
WAYS = ("loop", "vectorised", "vector arguments", "while", "for each", "branch", "procedure")
PRIORS = {
    "r ~ gamma(2, 1);": ("<lower=0>", 0, np.inf),
    "r ~ gamma(2, 1) T[0.5, ];": ("<lower=0.5>", 0.5, np.inf),
    "r ~ gamma(2, 1) T[, 6];": ("<lower=0, upper=6>", 0, 6),
    "for (k in 1:1) r ~ gamma(2, 1) T[0.5, 6];": ("<lower=0.5, upper=6>", 0.5, 6),
}


@dataclass(frozen=True)
class Case:
    seed: int
    text: str
    data: dict
    family: str
    low: np.ndarray
    high: np.ndarray
    prior: str

    def terms(self, r):
        """As (draw, observation)."""
        own, y = FAMILIES[self.family][1](r[:, None] * self.data["e"]), self.data["y"]
        is_discrete = self.family in DISCRETE
        above, below = own.sf(self.low - is_discrete), own.cdf(self.high)
        mass = np.where(
            above < below, above - own.sf(self.high), below - own.cdf(self.low - is_discrete)
        )
        # Where the mass underflows, the data lie far in the tail and the likelihood is negligible.
        log_mass = np.log(np.where(mass > 0, mass, np.inf))
        return (own.logpmf(y) if is_discrete else own.logpdf(y)) - log_mass

    def free_energy(self):
        _, low, high = PRIORS[self.prior]
        edges = np.linspace(low, min(high, 20), 8001)
        weights = np.diff(stats.gamma.cdf(edges, 2))
        log_lik = self.terms((edges[1:] + edges[:-1]) / 2).sum(axis=1)
        return -special.logsumexp(log_lik, b=weights / weights.sum())


def case(seed, way=None):
    rng = np.random.default_rng([seed, 2])

    def pick(options):
        return list(options)[rng.integers(len(options))]

    family, side, prior, way = pick(FAMILIES), pick(SIDES), pick(PRIORS), way or pick(WAYS)
    arguments, distribution, (low, high) = FAMILIES[family]
    bounds = pick(BOUNDS if way in ("loop", "while", "branch") else BOUNDS[:2])
    is_by_row = way not in ("vectorised", "for each", "procedure")
    exposure = rng.uniform(0.7, 1.3, N).round(2) if is_by_row else np.ones(N)
    shift = rng.integers(2, size=N) * (bounds == "by row")
    data = {"N": N, "e": exposure, "L": low + shift, "U": high + shift}
    lows = np.full(N, -np.inf) if side == "upper" else data["L"]
    highs = np.full(N, np.inf) if side == "lower" else data["U"]
    drawn = distribution(2 * exposure).rvs((200, N), random_state=rng)
    data["y"] = drawn[((drawn >= lows) & (drawn <= highs)).argmax(axis=0), np.arange(N)]
    ends = {"literal": (low, high), "data": ("L[1]", "U[1]"), "by row": ("L[i]", "U[i]")}[bounds]
    cut = f"T[{'' if side == 'upper' else ends[0]}, {'' if side == 'lower' else ends[1]}]"
    base = "int" if family in DISCRETE else "real"

    def statement(variate, scale):
        own = arguments.replace(" / ", " ./ ") if scale == "(r * e)" else arguments
        return f"{variate} ~ {family}({own.format(scale)}) {cut};"

    each = statement("y[i]", "(r * e[i])")
    likelihood = {
        "loop": f"for (i in 1:N) {each}",
        "vectorised": statement("y", "r"),
        "vector arguments": statement("y", "(r * e)"),
        "while": f"int i = 1; while (i <= N) {{ {each} i += 1; }}",
        "for each": f"for (v in y) {statement('v', 'r')}",
        "branch": f"for (i in 1:N) {{ if (i > 3) {each} else {each} }}",
        "procedure": "for (i in 1:N) add_lp(y[i], r, L, U);",
    }[way]
    head = f"void add_lp({base} v, real r, array[] {base} L, array[] {base} U)"
    functions = f"functions {{ {head} {{ {statement('v', 'r')} }} }}" * (way == "procedure")
    text = f"""{functions}
data {{ int N; array[N] {base} y; vector[N] e; array[N] {base} L; array[N] {base} U; }}
parameters {{ real{PRIORS[prior][0]} r; }}
model {{ {prior} {likelihood} }}
"""
    return Case(seed, text, data, family, lows, highs, prior)
