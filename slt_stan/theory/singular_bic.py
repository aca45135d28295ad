"""The singular BIC of Drton and Plummer (2017, JRSS B 79, 323-380)."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from slt_stan.arguments import positive, whole
from slt_stan.core import Array
from slt_stan.results import InputError
from slt_stan.theory.coefficients import LearningCoefficient

Coefficient = LearningCoefficient | float | tuple[float, int]


def sbic(
    max_log_lik: Sequence[float],
    coefficients: Callable[[int, int], Coefficient] | Sequence[Sequence[Coefficient]],
    n: int,
    *,
    prior: Sequence[float] | None = None,
) -> Array:
    """sBIC in nats, lower is better, of nested models given from the smallest to the largest.

    `coefficients[i][j]` or `coefficients(i, j)`, counting from 0 with j ≤ i, is model i's learning
    coefficient when model j is true: a LearningCoefficient, λ, or (λ, multiplicity). `prior` holds
    the models' prior probabilities, equal by default.
    """
    log_n = math.log(whole("n", n, 3))
    fitted = np.asarray(max_log_lik, dtype=float)
    if fitted.ndim != 1 or not fitted.size or not np.isfinite(fitted).all():
        raise InputError("max_log_lik must hold one finite number for each model.")
    if prior is not None and len(prior) != len(fitted):
        raise InputError(f"prior has {len(prior)} entries for {len(fitted)} models.")
    log_p = (
        np.zeros(len(fitted)) if prior is None else np.log([positive("prior", p) for p in prior])
    )

    def penalise(i: int, j: int) -> float:
        """Return model i's penalised maximum log likelihood when model j is true."""
        try:
            known = coefficients(i, j) if callable(coefficients) else coefficients[i][j]
        except IndexError:
            raise InputError(f"coefficients has no entry for model {i} and truth {j}.") from None
        if isinstance(known, LearningCoefficient):
            known = float(known), known.multiplicity
        rlct, multiplicity = known if isinstance(known, tuple) else (known, 1)
        if not 0 <= rlct < math.inf:
            raise InputError(f"λ of model {i} with truth {j} must be 0 or more; got {rlct}.")
        gain = (whole("multiplicity", multiplicity, 1) - 1) * math.log(log_n)
        return float(fitted[i] - float(rlct) * log_n + gain)

    evidence = np.empty(len(fitted))
    evidence[0] = penalise(0, 0)
    for i in range(1, len(fitted)):
        smaller = evidence[:i] + log_p[:i] - log_p[i]
        log_c = np.logaddexp.reduce(smaller + [penalise(i, j) for j in range(i)])
        evidence[i] = _log_root(np.logaddexp.reduce(smaller), penalise(i, i), log_c)
    return -evidence


def _log_root(log_plus: float, log_minus: float, log_c: float) -> float:
    """Return the log of the positive root of L² + bL − c, for b = e^log_plus − e^log_minus."""
    scale = max(log_plus, log_minus, log_c / 2)
    b = math.exp(log_plus - scale) - math.exp(log_minus - scale)
    # Of the two forms of the root, take the one that does not subtract near-equal numbers.
    half_sum = (abs(b) + math.hypot(b, 2 * math.exp(log_c / 2 - scale))) / 2
    log_half_sum = scale + math.log(half_sum) if half_sum else log_c / 2
    return log_c - log_half_sum if b > 0 else log_half_sum
