"""A fit whose observations are groups: the likelihood that is tempered is the marginal one."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from slt_stan import progress, resources
from slt_stan.core import Array
from slt_stan.dataset import require_same_rows
from slt_stan.doubts import Code, without_code
from slt_stan.engines.choice import Choice
from slt_stan.engines.protocol import Engine
from slt_stan.fitting import fits
from slt_stan.fitting import groups as grouping
from slt_stan.fitting.groups import Groups
from slt_stan.fitting.own_effects import GroupTerms, Tied, variables_at
from slt_stan.fitting.target import StanTarget, require_fit
from slt_stan.inference import missed, verdict
from slt_stan.inference.effects import tempered, tempered_grid
from slt_stan.inference.effects.estimate import MOST_OUTER
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import SeveralModes, Unsuited
from slt_stan.inference.job import Budget
from slt_stan.models.problem import OBSERVATION
from slt_stan.results import InputError

if TYPE_CHECKING:
    from slt_stan.fitting.sampling import Plan

_MOST_APART = 0.05  # nats, besides what the random frames explain
_PILOT_DRAWS = 100  # of each chain of NUTS
DRAWS = 2000  # of each chain


class GroupedPlan(NamedTuple):
    choice: Choice
    run: Callable[[], xr.DataTree]


def planned(plan: "Plan", labels: Any, inv_temp: float | str) -> GroupedPlan:
    problem = plan.problem
    if not problem.verify or plan.by_population:
        raise InputError('groups= needs a Stan program of your own, and sampler="auto".')
    if not problem.log_lik:
        raise InputError(problem.why_no_log_lik)
    require_fit(problem.program, "groups=")
    if (rows := problem.coords.get(OBSERVATION)) is not None:
        require_same_rows("The data", pd.DataFrame(index=pd.Index(rows)), "groups", labels)
    groups = grouping.named(labels, problem.covariates)
    fit = functools.partial(_fit, plan, groups, inv_temp)
    return GroupedPlan(plan.choice, functools.partial(plan.choice.run, fit))


def _fit(plan: "Plan", groups: Groups, inv_temp: float | str, engine: Engine) -> xr.DataTree:
    problem, options = plan.problem.on(plan.choice.request_after(engine)), plan.options
    target = StanTarget(engine, problem, plan.program, options, plan.seed)
    rng = np.random.default_rng([plan.seed, 13])
    starts = np.vstack([*target.starts(rng), rng.uniform(-0.4, 0.4, (8, target.whole.dimension()))])
    start = starts[target.joint(starts)[0].argmax()]
    groups = grouping.by_observation(
        groups, problem, variables_at(target, np.array([start, start / 2]))
    )
    count, shape = len(groups.labels), (options.chains, options.iter_sampling)
    beta = fits.resolve_inv_temp(inv_temp, count, "That is the number of groups.")
    resources.require_memory(
        3 * math.prod(shape) * count, f"{count} groups", "Lower iter_sampling."
    )
    terms = GroupTerms(target, problem, groups.members, plan.seed)
    try:
        with resources.one_thread(), np.errstate(all="ignore"):
            drawn = _drawn(target, terms, beta, start, shape, rng)
    except Unsuited as why:
        raise InputError(
            f"groups= integrates out each group's own effects, and here it cannot: {why}. Leave "
            "groups= out, and compare models by the free energy."
        ) from None
    by_group = dataclasses.replace(
        problem,
        n=count,
        coords={OBSERVATION: groups.labels},
        warnings=without_code(problem.warnings, Code.LATENT_PARAMETERS),
        traits={**problem.traits, fits.GROUPED: str(groups.labels.name)},
    )
    plan = dataclasses.replace(plan, problem=by_group, inv_temp=beta, is_examined=bool(drawn))
    if drawn:
        positions, each = (values[:, :: options.thin] for values in drawn)
        tree = plan.fit_at(
            engine, positions, {"diverging": np.zeros(each.shape[:2], bool)}, "metropolis"
        )
    else:  # no group has a parameter of its own
        view = fits.Fit(tree := plan.run())
        assert problem.log_lik
        blocks = problem.log_lik(view.variables(), plan.seed, None)
        each = grouping.summed(blocks, groups.members, view.total.size).reshape(
            *view.total.shape, -1
        )
    return fits.with_terms(tree, each, by_group)


def _drawn(
    target: StanTarget,
    terms: GroupTerms,
    inv_temp: float,
    start: Array,
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> tuple[Array, Array] | None:
    """Positions and the groups' terms, each from (chain, draw) on."""
    layout = terms.find(start)
    terms.require_no_tied_effects(layout, start)
    if layout is None:
        return None
    if not 0 < layout.shared <= MOST_OUTER:
        raise Unsuited(
            f"they share {layout.shared} parameters, and there must be 1 to {MOST_OUTER}. The "
            "effects of a second, crossed factor count as shared"
        )
    with progress.bar("Sampling", unit="draws") as advance:
        budget = Budget(sys.maxsize, lambda draws, _: advance(draws))
        try:
            return _by_gauss_rule(target, terms, layout, inv_temp, start, shape, rng, budget)
        except (Unsuited, np.linalg.LinAlgError) as why:
            if isinstance(why, Tied | SeveralModes) or layout.width > 1:
                raise Unsuited(str(why)) from None
        return _by_grid(target, terms, layout, inv_temp, shape, rng, budget)


def _by_grid(
    target: StanTarget,
    terms: GroupTerms,
    layout: Layout,
    inv_temp: float,
    shape: tuple[int, int],
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[Array, Array]:
    pilot = target.sampler(1.0).draw(_PILOT_DRAWS)
    # The proposal starts from every mode that counts, whether or not the pilot visits it.
    others = missed.search_modes(target, 1.0, pilot, rng)
    heavy = [mode.draws for mode in others if mode.log_share > math.log(verdict.LIGHT_SHARE)]
    posterior = np.vstack([*pilot, *heavy])
    terms.prepare(layout, posterior)
    draw = functools.partial(terms.draw_effects, rng=rng)
    return tempered_grid.sample(draw, layout, inv_temp, posterior, shape, rng, budget)


def _by_gauss_rule(
    target: StanTarget,
    terms: GroupTerms,
    layout: Layout,
    inv_temp: float,
    start: Array,
    shape: tuple[int, int],
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[Array, Array]:
    x, totals, states = tempered.sample(target, layout, inv_temp, start, shape, rng, budget)
    target.verify(x)
    terms.prepare(layout, x)
    each = terms.integrated(x)
    # The chains saw only the density, and the terms come from the pointwise log likelihood.
    gaps = each.sum(axis=1) - totals
    if not np.median(np.abs(gaps - np.median(gaps))) < _MOST_APART + 2 * math.sqrt(terms.noise):
        raise Unsuited("their terms do not add up to the likelihood that was sampled")
    return x[states], each[states]
