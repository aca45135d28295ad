"""A fit's terms for groups that are left out: by integrating out their effects, or by refits."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from slt_stan import progress, resources
from slt_stan.core import Array, Measured, mcse
from slt_stan.core.weights import ImportanceWeights
from slt_stan.doubts import Code, Doubt
from slt_stan.draws import diagnostics
from slt_stan.draws.fits import Fit
from slt_stan.engines.comparison import Comparison
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Density, Engine, Refused
from slt_stan.groups.own_effects import GroupTerms, Tied
from slt_stan.inference import verdict
from slt_stan.inference.effects.layout import Layout
from slt_stan.inference.effects.marginal import Unsuited
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.driver import Driver, Request, Streams
from slt_stan.posterior.observations import stored_name
from slt_stan.posterior.target import StanTarget
from slt_stan.results import InputError, StanError

T = TypeVar("T")

_FEWEST_DRAWS, _MOST_THINNING = 4000, 4  # fewer draws make Pareto k too noisy
_MOST_FOR_AN_EFFECT = 5  # observations to a parameter, from which no own effects are looked for
_AT_BOUND = 30.0  # a logit that is still apart from 0 and 1

_REFIT = Options(iter_warmup=300, iter_sampling=500)


class Refitted(NamedTuple):
    """A group's loss under the posterior of all the others, with the doubts about it."""

    loss: Measured
    doubts: list[Doubt]


class LeavingOut:
    """A fit and its groups, to be scored as if each had not been seen."""

    def __init__(self, fit: Fit, members: Array | None) -> None:
        """Take each observation's group from `members`. With None, each is a group by itself."""
        self._fit = fit
        self._given_members = members
        self._seed = int(fit.tree.attrs.get("seed", 0))
        self._layout: Layout | None = None

    @property
    def can_be_measured(self) -> bool:
        """Whether the fit has a program in which to look for the groups' own effects."""
        return self._posterior is not None

    def integrate(self) -> Array | None:
        """Return (chain, draw, group) at thinned draws, or None if no group has its own effects.

        Raises `Unsuited` if they have some that cannot be integrated out.
        """
        try:
            return self._run(self._integrate_on) if self._posterior else None
        except Refused as why:
            raise Tied(f"the program could not be evaluated ({why})") from None

    def could_have_effects(self) -> bool:
        """Tell whether there are parameters enough for many observations to have their own."""
        if not self._posterior:
            return False
        draws = self._fit.tree["posterior"].to_dataset()
        names = map(
            stored_name, self._posterior.program.source.parse().find_declarations("parameters")
        )
        sizes = [math.prod(draws[name].shape[2:]) for name in names if name in draws]
        return _MOST_FOR_AN_EFFECT * sum(sizes) > len(self._members)

    def refit(self, groups: Sequence[int]) -> list[Refitted]:
        """Return each group's loss under the posterior of all the others."""
        if not self._posterior:
            raise InputError(
                "refit=True needs the fit of a Stan program of your own, with its posterior and "
                "data. For another model, fit it again without each group that is named."
            )
        refits = []
        with progress.bar("Refitting", len(groups), unit="fits") as advance:
            for group in groups:
                refits.append(self._run(functools.partial(self._refit_on, group)))
                advance(1)
        return refits

    @property
    def _members(self) -> Array:
        """Each observation's group, counted from 0."""
        assert self._posterior
        if self._given_members is None:
            return np.arange(self._posterior.observations.term_count)
        return self._given_members

    @functools.cached_property
    def _posterior(self) -> Posterior | None:
        """The fit's posterior, or None unless it is a user's program that can be examined."""
        tree = self._fit.tree
        if tree.attrs.get("model") != "StanModel":
            return None
        if not {"posterior", "observed_data"} <= tree.children.keys():
            return None
        posterior = self._fit.posterior()
        return None if posterior.why_no_terms or posterior.program.why_no_target else posterior

    def _run(self, job: Callable[[Engine, StanTarget, Array], T]) -> T:
        """Return what `job` makes of the fit's thinned positions, (chain, draw, dimension).

        It runs on the interpreter where it can, since Newton's method takes many small batches.
        """
        posterior = self._posterior
        assert posterior
        shape = self._fit.total.shape
        step = max(1, min(_MOST_THINNING, math.prod(shape) // _FEWEST_DRAWS))
        rows = np.arange(math.prod(shape)).reshape(shape)[:, ::step]
        parameters = posterior.to_parameters(self._fit.variables())
        points = {name: values[rows.ravel()] for name, values in parameters.items()}

        def run_on(engine: Engine) -> T:
            """Return the job's result on this engine."""
            target = posterior.make_stan_target(engine, Options(), self._seed)
            positions = target.whole.unconstrain(points).reshape(*rows.shape, -1)
            # A draw that was rounded onto its bound has no finite position.
            positions = np.where(np.isinf(positions), np.sign(positions) * _AT_BOUND, positions)
            with resources.one_thread(), np.errstate(all="ignore"):
                target.verify(np.concatenate(positions))
                return job(engine, target, positions)

        return posterior.program.choose("auto").run(run_on)

    def _integrate_on(self, engine: Engine, target: StanTarget, positions: Array) -> Array | None:
        """Do the work of `integrate` on one engine, and keep the effects' layout for refits."""
        assert self._posterior
        x = np.concatenate(positions)
        terms = GroupTerms(target, self._posterior, self._members, self._seed)
        layout = terms.find(x[-1])
        if self._given_members is not None:
            terms.require_no_tied_effects(layout, x[-1])
        if layout is None:
            return None
        if self._fit.inv_temp != 1:
            raise Tied("this fit tempers the likelihood given the effects, not the marginal one")
        terms.prepare(layout, x)
        by_group = terms.integrate(x, to_reweigh=True)
        self._layout = layout
        return by_group.reshape(*positions.shape[:2], -1)

    def _refit_on(
        self, group: int, engine: Engine, target: StanTarget, positions: Array
    ) -> Refitted:
        """Sample the posterior without one group, and return that group's loss under it."""
        posterior = self._posterior
        assert posterior
        x = np.concatenate(positions)
        program = posterior.leave_out(self._members == group, target.whole.constrain(x[[0, -1]]))
        terms = GroupTerms(target, posterior, self._members, self._seed)
        few = x[:: len(x) // 4]
        bound = engine.bind(program.source, program.data_at(1.0), self._seed, 1)
        whole = Density(*target.joint(few))
        without_group = whole.value - terms.given_effects(few)[:, group]
        if Comparison.of(whole).differ(bound.density(few), without_group, up_to_constant=True):
            raise StanError(f"{program.source.name} cannot be refitted without some observations.")
        starts = target.whole.constrain(x[:: len(x) // _REFIT.chains][: _REFIT.chains])
        inits = [{k: v[chain] for k, v in starts.items()} for chain in range(_REFIT.chains)]
        request = Request(
            self._fit.inv_temp,
            dataclasses.replace(_REFIT, inits=inits),
            Streams(10 * group + 9),
            keep_gradients=True,
        )
        (draws,) = Driver(engine, program, self._seed).run([request])
        log_lik = self._score_refit(terms, np.concatenate(draws.stats["position"]), x[-1])[:, group]
        weights = ImportanceWeights(log_lik.reshape(draws.total.shape))
        predictive, shares = weights.log_mean, weights.relative
        remedy = "That group is far from what the others predict."
        doubts = diagnostics.of_tail(
            shares, Code.HEAVY_TAIL, "The predictive densities have", remedy
        )
        doubts += diagnostics.of_transitions(
            draws.stats, _REFIT.adapt_delta, verdict.MAX_DIVERGENCES
        )
        return Refitted(Measured(-predictive, mcse.standard_error(shares)), doubts)

    def _score_refit(self, terms: GroupTerms, positions: Array, full_draw: Array) -> Array:
        """Return (draw, group) at a refit's positions. `full_draw` is one of the original fit's.

        The left-out group's effects are now drawn from their prior, so the mean of its likelihood
        is the marginal one, integrated or not. Integrating only lowers the variance.
        """
        by_group = terms.given_effects(positions)
        if self._layout:
            with contextlib.suppress(Unsuited):
                terms.find(full_draw)
                terms.prepare(self._layout, positions)
                by_group = terms.integrate(positions)
        return by_group
