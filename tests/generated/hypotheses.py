"""Seeded programs with hypotheses about them, and their free energies by integration in NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

FREE = ("a", "tau", "c", "b[1]", "b[2]", "b[3]")
NOISE, LIMITS = 1.5, np.array([-1.0, -0.5, -2.0])
# Each declaration of b, with its lower and upper bounds.
B_BOUNDS = {
    "": lambda a: (-np.inf, np.inf),
    "<offset=a, multiplier=tau>": lambda a: (-np.inf, np.inf),
    "<lower=-1>": lambda a: (-1, np.inf),
    "<lower=L>": lambda a: (LIMITS, np.inf),
    "<lower=a>": lambda a: (a, np.inf),
    "<upper=a>": lambda a: (-np.inf, a),
    "<lower=2 * a - 2>": lambda a: (2 * a - 2, np.inf),
    "<lower=a - 2, upper=exp(a) + 1>": lambda a: (a - 2, np.exp(a) + 1),
}
C_BOUNDS = {
    "": lambda a, c: True,
    "<lower=a>": lambda a, c: c >= a,
    "<upper=1 - a>": lambda a, c: c <= 1 - a,
}
ORDERS = {
    "b[1] < b[2]": lambda x: x["b[1]"] < x["b[2]"],
    "b[3] > b[1] > 0": lambda x: (x["b[3]"] > x["b[1]"]) & (x["b[1]"] > 0),
    "-0.4 < b[2] < 0.4": lambda x: np.abs(x["b[2]"]) < 0.4,
    "c < 0.5": lambda x: x["c"] < 0.5,
    "c < b[3]": lambda x: x["c"] < x["b[3]"],
}
HELD = {
    "tau == 0": {"tau": 0},
    "tau == 0.5": {"tau": 0.5},
    "a == -0.2": {"a": -0.2},
    "c == 0": {"c": 0},
    "b[1] == 0": {"b[1]": 0},
    "b[3] == 0.5": {"b[3]": 0.5},
    "b[2:3] == 0": {"b[2]": 0, "b[3]": 0},
    "b == 0": {"b[1]": 0, "b[2]": 0, "b[3]": 0},
}


@dataclass(frozen=True)
class Case:
    seed: int
    text: str
    data: dict
    hypotheses: tuple[str, ...]
    b_bounds: str
    c_bounds: str
    is_c_truncated: bool
    fixed_count: int  # the first elements of b, whose prior is normal(0, 2)
    centre: str  # of the other elements' prior
    scale: str

    def free_energy(self):
        """Its value and its standard error, or NaN if the hypotheses leave nothing."""
        values = [self._integrate(seed) for seed in range(8)]
        return np.mean(values), np.std(values, ddof=1) / np.sqrt(len(values))

    def _integrate(self, seed):
        held = {k: v for text in self.hypotheses for k, v in HELD.get(text, {}).items()}
        normals = stats.norm.ppf(stats.qmc.Sobol(len(FREE), seed=seed).random(2**15)).T
        x, log_weight = {}, 0

        def draw(name, mean, sd):
            """From its distribution; or else at its held value, weighted by its density there."""
            nonlocal log_weight
            x[name] = mean + sd * normals[FREE.index(name)]
            if name in held:
                x[name] = np.full(normals.shape[1], float(held[name]))
                log_weight += stats.norm.logpdf(x[name], mean, sd) if np.any(sd) else 0

        draw("a", 0.3, 1)
        draw("c", 0, 1)
        x["tau"] = held.get("tau", np.exp(0.4 * normals[1]))
        for k in range(3):
            centre, scale = (x[w] if w in x else float(w) for w in (self.centre, self.scale))
            draw(f"b[{k + 1}]", *((0, 2) if k < self.fixed_count else (centre, scale)))
        b, a = np.column_stack([x[f"b[{k}]"] for k in (1, 2, 3)]), x["a"]
        low, high = B_BOUNDS[self.b_bounds](a[:, None])
        is_allowed = ((b >= low) & (b <= high)).all(axis=1) & C_BOUNDS[self.c_bounds](a, x["c"])
        for text in ORDERS.keys() & self.hypotheses:
            is_allowed &= ORDERS[text](x)
        if self.is_c_truncated:
            log_weight -= stats.norm.logsf(a)
        log_weight = np.where(is_allowed, log_weight, -np.inf)
        mean = np.column_stack([b, a, x["c"]]) @ self.data["X"].T
        log_lik = stats.norm.logpdf(self.data["y"], mean, NOISE).sum(axis=1)
        with np.errstate(all="ignore"):
            return special.logsumexp(log_weight) - special.logsumexp(log_weight + log_lik)


def case(seed):
    rng = np.random.default_rng([seed, 4])

    def pick(*options):
        return options[rng.integers(len(options))]

    b_bounds, c_bounds = pick("", "", *B_BOUNDS), pick("", *C_BOUNDS)
    is_c_truncated = c_bounds == "<lower=a>" and pick(False, True)
    fixed_count, centre, scale = pick(0, 1, 2, 3), pick("0", "a"), pick("1", "tau", "tau")
    if b_bounds == "<lower=L>":  # with the likelihood's parameters, b would look like censored data
        centre, scale = "0", "1"
    hypotheses = (pick(*HELD, *["tau == 0"] * 3, *ORDERS),)
    if (other := pick(*HELD, *ORDERS))[0] != hypotheses[0][0] and "b" not in hypotheses[0]:
        hypotheses += (other,) * pick(0, 1)
    functions, derived, priors = [], [], []
    for first, last, arguments in (
        (1, fixed_count, "0, 2"),
        (fixed_count + 1, 3, f"{centre}, {scale}"),
    ):
        if first > last:
            continue
        count = last - first + 1
        variates = [f"b[{first}:{last}]", f"segment(b, {first}, {count})"]
        variates += [f"b[{{{', '.join(map(str, range(first, last + 1)))}}}]"]
        variates += [f"head(b, {count})"] * (first == 1) + [f"tail(b, {count})"] * (last == 3)
        variates += ["b", "to_array_1d(b)"] * (count == 3)
        variate = pick(*variates)
        way = pick("tilde", "tilde", "target", "loop", "branch", "summed", "procedure")
        if way == "procedure" and "tau" not in arguments:
            functions.append(
                f"void prior{first}_lp(vector v, real m, real s) {{ v ~ normal(m, s); }}"
            )
            priors.append(f"prior{first}_lp(b[{first}:{last}], {arguments});")
        elif way == "summed":
            derived.append(f"real lprior{first} = normal_lpdf({variate} | {arguments});")
            priors.append(f"target += lprior{first};")
        elif way == "loop":
            priors.append(f"for (k in {first}:{last}) b[k] ~ normal({arguments});")
        elif way == "branch":
            each = f"if (k >= {first} && k <= {last}) b[k] ~ normal({arguments});"
            priors.append(f"for (k in 1:3) {each}")
        elif way == "target":
            priors.append(f"target += normal_lpdf({variate} | {arguments});")
        else:
            priors.append(f"{variate} ~ normal({arguments});")
    text = f"""functions {{ {" ".join(functions)} }}
data {{ matrix[6, 5] X; vector[6] y; vector[3] L; }}
parameters {{ real a; real<lower=0> tau; vector{b_bounds}[3] b; real{c_bounds} c; }}
transformed parameters {{ {" ".join(derived)} }}
model {{
  a ~ normal(0.3, 1); tau ~ lognormal(0, 0.4); c ~ normal(0, 1){" T[a, ]" * is_c_truncated};
  {" ".join(priors)}
  y ~ normal(X[:, 1:3] * b + X[:, 4] * a + X[:, 5] * c, {NOISE});
}}
"""
    design = rng.normal(0, 0.5, (6, 5)).round(2)
    # Data this weak leave the prior a good proposal for the exact answer.
    data = {"X": design, "y": rng.normal(0.5, NOISE, 6), "L": LIMITS}
    return Case(
        seed, text, data, hypotheses, b_bounds, c_bounds, is_c_truncated, fixed_count, centre, scale
    )
