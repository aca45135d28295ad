"""Make sure that draws at inverse temperature 0 stand for the whole prior, and for nothing else."""

from collections.abc import Sequence

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Engine
from slt_stan.inference import verdict
from slt_stan.inference.smc import NO_START
from slt_stan.inference.target import LogDensity
from slt_stan.models.problem import Arrays, Problem, Program
from slt_stan.models.user.counting import NO_TERMS
from slt_stan.results import InputError, UnsampledPrior

_RUNAWAY = 1e14  # where a chain with no prior to hold it ends up during warm-up
_MOST_BLANK = 0.05  # of the draws


def runaways(variables: Arrays) -> dict[str, Array]:
    """The variables that have run away, and in which chains. Each starts with (chain, draw)."""
    sizes = {k: np.median(np.abs(np.nan_to_num(v)), axis=1) for k, v in variables.items()}
    beyond = {k: (v.reshape(len(v), -1) > _RUNAWAY).any(axis=1) for k, v in sizes.items()}
    return {name: np.asarray(chains) for name, chains in beyond.items() if chains.any()}


def is_noise(density: LogDensity, positions: Array) -> Array:
    """Whether it jumps about at each, over steps far too short to change a real density."""
    heights = [density(positions + k * 1e-9)[0] for k in range(6)]
    return np.asarray(~(np.ptp(heights, axis=0) < 0.01))


def trapped(name: str) -> InputError:
    return InputError(
        f"The chains reached values of {name} beyond {_RUNAWAY:g}, where Stan's density is "
        "rounding noise that traps them. Give it an upper bound, or a prior with a lighter tail."
    )


def require_sampled(problem: Problem, variables: Arrays, inv_temp: float = 0) -> None:
    """Each variable starts with (chain, draw)."""
    if problem.verify_prior and not inv_temp:
        problem.verify_prior(variables)
    for name in runaways({k: variables[k] for k in problem.parameter_names if k in variables}):
        if inv_temp == 1:
            raise InputError(
                f"Even with all the data, {name} runs beyond {_RUNAWAY:g}, so the posterior is "
                "improper. Give it a proper prior."
            )
        if inv_temp:
            raise InputError(
                f"With a fraction {inv_temp:g} of the likelihood, {name} runs beyond {_RUNAWAY:g}: "
                "that is too little to make its prior proper. Raise fraction, or give it a prior."
            )
        raise UnsampledPrior(
            f"Sampled from its prior alone, {name} runs beyond {_RUNAWAY:g}. That prior is "
            "improper, or too diffuse to sample. Give it a proper prior on a realistic scale, or "
            "pass fraction=."
        )


def require_positions(chains: list[Array]) -> list[Array]:
    """A draw that was rounded onto a bound has no position. Another takes its place, in the array.

    Stan also blanks a draw that passed its checks with gradients and fails them without.
    """
    is_lost = np.asarray(~(np.abs(chains) < 1e100).all(axis=2))
    if (blank := np.isnan(chains).any(axis=2).mean()) > _MOST_BLANK or is_lost.all(axis=1).any():
        raise UnsampledPrior(
            f"Stan could not write down {blank or is_lost.mean():.0%} of its draws, because a "
            "transformed parameter breaks its bounds there by rounding, as an ODE's solution near "
            "zero does. Take the bounds off that declaration."
        )
    for chain, lost in zip(chains, is_lost, strict=True):
        chain[lost] = chain[lost.argmin()]
    return chains


def improper(names: Sequence[str], moved: Arrays) -> InputError:
    """`moved` holds two points, between which the prior was found flat."""
    first = next((k for k in names if k in moved and (moved[k][0] != moved[k][1]).any()), None)
    return InputError(
        f"The prior of {first or 'a parameter'} is improper, at least in part, so there is no "
        "marginal likelihood. Give every element a proper prior, or pass fraction=0.1 or the like."
    )


def require_likelihood(total: Array) -> None:
    if not total.any():
        raise InputError(
            f"{NO_TERMS} Or else the model fits the data perfectly, as when a predictor separates "
            "the outcomes, and its coefficients need proper priors."
        )
    if not np.isfinite(total).any(axis=-1).all():
        raise UnsampledPrior(NO_START)


def guess_holds(engine: Engine, program: Program, positions: Array, total: Array) -> bool:
    """Whether the prior program has the gradients that the whole one has at temperature 0."""
    assert program.prior is not None
    best = positions[np.argsort(-np.nan_to_num(total, nan=-np.inf))[:8]]
    ours, theirs, posterior = (
        engine.bind(source, program.data_at(beta), 0, 1).density(best)
        for source, beta in ((program.prior, 0.0), (program.source, 0.0), (program.source, 1.0))
    )
    # The whole program finds the prior as a difference, which loses digits.
    room = 1e-6 * (1 + np.abs(posterior.gradient).max(axis=1, keepdims=True))
    is_close = np.abs(ours.gradient - theirs.gradient) <= room
    return bool(is_close[np.isfinite(theirs.value)].all())


def require_no_wall(engine: Engine, program: Program, positions: Array) -> None:
    """For a program whose prior cannot be had apart: a little beyond the draws, it must go on."""
    centre = np.median(positions, axis=0)
    beyond = centre + 1.3 * (positions - centre)
    density = engine.bind(program.source, program.data_at(0.0), 0, 1).density(beyond)
    if np.isinf(density.value).mean() > verdict.WALLED_SHARE:
        raise InputError(
            f"{program.source.name} fails on a part of the prior even at inverse temperature 0, as "
            "it does where the data are impossible. The free energy needs that part's mass. Write "
            "prior and likelihood as separate statements, and declare the prior's own bounds."
        )
