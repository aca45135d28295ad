"""What the rewrites know of Stan's distributions: their supports, scales and shapes of argument."""

import math

from slt_stan.language.evaluate import evaluate
from slt_stan.language.syntax import Expr, TypeSpec

Interval = tuple[float | None, float | None]

_LINE = """normal std_normal student_t cauchy double_exponential logistic gumbel skew_normal
    exp_mod_normal skew_double_exponential"""
_POSITIVE = """lognormal exponential gamma inv_gamma chi_square inv_chi_square
    scaled_inv_chi_square weibull frechet rayleigh loglogistic pareto"""
# Of the continuous distributions of one variable.
SUPPORTS: dict[str, Interval] = {
    **dict.fromkeys(_LINE.split(), (-math.inf, math.inf)),
    **dict.fromkeys(_POSITIVE.split(), (0, math.inf)),
    **dict.fromkeys(["beta", "beta_proportion"], (0, 1)),
}

# Their last two arguments are a location and a scale.
LOCATION_SCALE = ("normal", "student_t", "cauchy", "double_exponential", "logistic")

# To widen a distribution by a factor, each argument is multiplied by this power of it. One with no
# scale keeps its mean, and has its concentration divided by the factor squared.
WIDENING_POWERS = {
    **dict.fromkeys(["normal", "cauchy", "logistic", "double_exponential", "gumbel"], (0, 1)),
    **dict.fromkeys(["lognormal", "weibull", "multi_normal_cholesky"], (0, 1)),
    **dict.fromkeys(["gamma", "inv_gamma", "beta"], (-2, -2)),
    **dict.fromkeys(["dirichlet", "lkj_corr", "lkj_corr_cholesky"], (-2,)),
    "student_t": (0, 0, 1),
    "skew_normal": (0, 1, 0),
    "multi_normal": (0, 2),
    "exponential": (-1,),
}

# How many dimensions of each argument belong to a single observation. Unlisted built-in densities
# are univariate. DESIGN marks a GLM's matrix, which has a row for each observation.
DESIGN = -1
EVENT_RANKS = {
    "bernoulli_logit_glm": (0, DESIGN, 0, 1),
    "binomial_logit_glm": (0, 0, DESIGN, 0, 1),
    "categorical": (0, 1),
    "categorical_logit": (0, 1),
    "categorical_logit_glm": (0, DESIGN, 1, 2),
    "dirichlet": (1, 1),
    "multi_normal": (1, 1, 2),
    "multi_normal_cholesky": (1, 1, 2),
    "multi_normal_prec": (1, 1, 2),
    "multi_student_t": (1, 0, 1, 2),
    "multi_student_t_cholesky": (1, 0, 1, 2),
    "neg_binomial_2_log_glm": (0, DESIGN, 0, 1, 0),
    "normal_id_glm": (0, DESIGN, 0, 1, 0),
    "ordered_logistic": (0, 0, 1),
    "ordered_logistic_glm": (0, DESIGN, 1, 1),
    "ordered_probit": (0, 0, 1),
    "poisson_log_glm": (0, DESIGN, 0, 1),
}
# These are prefixes of the families' names.
NOT_VECTORISED = ("multi", "dirichlet", "wishart", "inv_wishart", "lkj", "gaussian_dlm")


def declared_range(spec: TypeSpec) -> Interval:
    """Return a type's lower and upper bounds, with None for one that is no plain number."""
    given = dict(spec.constraints)

    def bound(expr: Expr | None, default: float) -> float | None:
        return default if expr is None else evaluate(expr, {})

    return bound(given.get("lower"), -math.inf), bound(given.get("upper"), math.inf)


def is_untruncated(spec: TypeSpec, family: str) -> bool:
    """Tell whether this type is unbounded, or has just the distribution's support as bounds."""
    is_plain = spec.base in ("real", "vector", "row_vector", "matrix")
    return is_plain and declared_range(spec) in ((-math.inf, math.inf), SUPPORTS.get(family))
