"""The local learning coefficient (Lau, Furman, Wang, Murfet and Wei 2023, arXiv 2308.12108).

The draws are of exp(−β nLₙ(w) − γ‖w − w*‖²/2). `excess` is β (nLₙ(w) − nLₙ(w*)) at each of them.
"""

import numpy as np

from slt_stan.core import Array, Measured
from slt_stan.core.mcse import standard_error


def moments(excess: Array, pull: Array) -> Array:
    """What the three estimates below are the means of, on a last axis. `pull` is γ‖w − w*‖²/2.

    λ = E[excess]; its slope form, Var[excess]; and dλ/d log γ = −Cov[excess, pull].
    """
    centred = excess - excess.mean()
    return np.stack([excess, centred**2, -centred * (pull - pull.mean())], axis=2)


def means(plain: Array, controlled: Array) -> list[Measured]:
    """Control variates are left out where they shift a mean, as they do beside a wall."""
    shift = plain[..., 0] - controlled[..., 0]
    is_sound = abs(shift.mean()) <= 4 * standard_error(shift)
    chosen = np.moveaxis(controlled if is_sound else plain, 2, 0)
    return [Measured(float(values.mean()), standard_error(values)) for values in chosen]
