"""Make sure that draws at inverse temperature 0 stand for the whole prior, and for nothing else."""

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.protocol import Engine
from slt_stan.engines.schemes import has_position
from slt_stan.inference import verdict
from slt_stan.inference.smc import NO_START
from slt_stan.posterior.tempered import TemperedProgram
from slt_stan.results import InputError, UnsampledPrior

NO_TERMS = (
    "With these data the likelihood has no terms, so there is nothing to score. Look for a switch "
    "such as prior_only=1, or a count of zero."
)
_MOST_BLANK = 0.05  # of the draws
_COMPARED_DRAWS = 8  # the likeliest, at which rounding is least
_OUTREACH = 1.3  # times each draw's distance from the median, where a boundary would show


def require_positions(chains: Array) -> None:
    """Put another draw in the place of each that has no position, or raise if too many have none.

    That is so of a draw that was rounded onto a bound. Stan also blanks a draw that passed its
    checks with gradients and fails them without. `chains` is (chain, draw, dimension).
    """
    is_lost = ~has_position(chains)
    blank = np.isnan(chains).any(axis=2).mean()
    if blank > _MOST_BLANK or is_lost.all(axis=1).any():
        raise UnsampledPrior(
            f"Stan could not write down {blank or is_lost.mean():.0%} of its draws, because a "
            "transformed parameter breaks its bounds there by rounding, as an ODE's solution near "
            "zero does. Take the bounds off that declaration."
        )
    for chain, lost in zip(chains, is_lost, strict=True):
        chain[lost] = chain[lost.argmin()]


def require_likelihood(total: Array) -> None:
    """Raise if the log likelihood is 0 at every draw, or is finite at no draw of some chain."""
    if not total.any():
        raise InputError(
            f"{NO_TERMS} Or else the model fits the data perfectly, as when a predictor separates "
            "the outcomes, and its coefficients need proper priors."
        )
    if not np.isfinite(total).any(axis=-1).all():
        raise UnsampledPrior(NO_START)


def guess_holds(engine: Engine, program: TemperedProgram, positions: Array, total: Array) -> bool:
    """Return whether the prior program has the whole one's density at inverse temperature 0."""
    assert program.prior is not None
    best = positions[np.argsort(-np.nan_to_num(total, nan=-np.inf))[:_COMPARED_DRAWS]]
    guessed, whole, posterior = (
        engine.bind(source, program.data_at(beta), 0, 1).density(best)
        for source, beta in ((program.prior, 0.0), (program.source, 0.0), (program.source, 1.0))
    )
    # The whole program finds the prior as a difference, which loses digits.
    comparison = Comparison.of(whole, posterior).only(np.isfinite(whole.value))
    return not comparison.differ(guessed, whole, up_to_constant=True)


def require_no_boundary(engine: Engine, program: TemperedProgram, positions: Array) -> None:
    """Raise if the density ends a little beyond these prior draws.

    This is for a program whose prior cannot be had apart from its likelihood.
    """
    centre = np.median(positions, axis=0)
    beyond = centre + _OUTREACH * (positions - centre)
    density = engine.bind(program.source, program.data_at(0.0), 0, 1).density(beyond)
    if np.isinf(density.value).mean() > verdict.OUTSIDE_SHARE:
        raise InputError(
            f"{program.source.name} fails on a part of the prior even at inverse temperature 0, as "
            "it does where the data are impossible. The free energy needs that part's mass. Write "
            "prior and likelihood as separate statements, and declare the prior's own bounds."
        )
