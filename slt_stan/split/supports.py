"""Where Stan's continuous distributions of one variable have their mass."""

import math

from slt_stan.language.evaluate import evaluate
from slt_stan.language.syntax import Expr, TypeSpec

Interval = tuple[float | None, float | None]

_LINE = """normal std_normal student_t cauchy double_exponential logistic gumbel skew_normal
    exp_mod_normal skew_double_exponential"""
_POSITIVE = """lognormal exponential gamma inv_gamma chi_square inv_chi_square
    scaled_inv_chi_square weibull frechet rayleigh loglogistic pareto"""
SUPPORTS: dict[str, Interval] = {
    **dict.fromkeys(_LINE.split(), (-math.inf, math.inf)),
    **dict.fromkeys(_POSITIVE.split(), (0, math.inf)),
    **dict.fromkeys(["beta", "beta_proportion"], (0, 1)),
}


def declared_range(spec: TypeSpec) -> Interval:
    """None for a bound that is no plain number."""
    given = dict(spec.constraints)

    def bound(expr: Expr | None, default: float) -> float | None:
        return default if expr is None else evaluate(expr, {})

    return bound(given.get("lower"), -math.inf), bound(given.get("upper"), math.inf)


def is_untruncated(spec: TypeSpec, family: str) -> bool:
    """Whether a variable of this type can take just the values that the distribution gives."""
    is_plain = spec.base in ("real", "vector", "row_vector", "matrix")
    return is_plain and declared_range(spec) in ((-math.inf, math.inf), SUPPORTS.get(family))
