"""A fit's terms for groups that are left out: by integrating out their effects, or by refits."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.draws.fits import MODE, Fit
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Engine, Refused
from slt_stan.families.posterior import FamilyPosterior
from slt_stan.groups import edges, mending
from slt_stan.groups.fading import Source
from slt_stan.groups.mending import Mended
from slt_stan.groups.of_families import FamilySource
from slt_stan.groups.of_programs import ProgramSource
from slt_stan.groups.own_effects import GroupTerms, Tied
from slt_stan.inference.verdict import Judged
from slt_stan.posterior.base import Posterior
from slt_stan.posterior.observations import stored_name
from slt_stan.posterior.target import StanTarget
from slt_stan.results import InputError

T = TypeVar("T")

_FEWEST_DRAWS, _MOST_THINNING = 4000, 4  # fewer draws make Pareto k too noisy
_MOST_FOR_AN_EFFECT = 5  # observations to a parameter, from which no own effects are looked for
_AT_BOUND = 30.0  # a logit that is still apart from 0 and 1


class LeavingOut:
    """A fit and its groups, to be scored as if each had not been seen."""

    def __init__(self, fit: Fit, members: Array | None) -> None:
        """Take each observation's group from `members`. With None, each is a group by itself."""
        self._fit = fit
        self._given_members = members
        self._seed = int(fit.tree.attrs.get("seed", 0))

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

    def find_edges(self) -> dict[int, Iterable[Posterior]]:
        """Return what `edges.find` does, for a fit that may have an edge."""
        if not self._posterior:
            return {}
        # NUTS diverges at an edge that is not declared, so a run that did not needs no look.
        tree = self._fit.tree
        diverging = tree["sample_stats"].dataset.get("diverging")
        is_smooth = tree.attrs.get("sampler") == "nuts" and not np.any(diverging)
        if is_smooth and not self._posterior.has_bound_from_data:
            return {}
        return edges.find(self._fit, self._posterior, self._seed)

    def refit_at_edge(self, number: int, choices: Iterable[Posterior]) -> Mended | None:
        """Return the loss of an observation that `find_edges` gave, or None if no choice serves."""

        def refit(changed: Posterior, _: Engine, target: StanTarget, x: Array) -> Mended | None:
            assert self._constant
            return edges.refit(changed, target, x[:, -1], number, self._constant, self._seed)

        results = (self._run(functools.partial(refit, each), each) for each in choices)
        return next(filter(None, results), None) if self._constant else None

    def refit(self, groups: Sequence[mending.Wanted], max_draws: int) -> dict[int, Mended | None]:
        """Return what `mending.mend` does for these groups."""
        fit, posterior = self._fit, self._posterior or self._fit.posterior()
        members = self._given_members
        modes = fit.tree["sample_stats"].dataset.get(MODE)

        def mend(source: Source) -> dict[int, Mended | None]:
            return mending.mend(
                source,
                np.arange(posterior.observations.term_count) if members is None else members,
                groups,
                inv_temp=fit.inv_temp,
                has_modes=modes is not None and len(np.unique(modes.values)) > 1,
                seed=self._seed,
                max_draws=max_draws,
            )

        def mend_on(
            engine: Engine, target: StanTarget, positions: Array
        ) -> dict[int, Mended | None]:
            draws = np.concatenate(positions)
            return mend(ProgramSource(posterior, engine, target, draws, fit.inv_temp, self._seed))

        if self._posterior:
            return self._run(mend_on)
        if not isinstance(posterior, FamilyPosterior):
            posterior.require_terms()
            why = posterior.program.why_no_target or "it is neither a Stan program nor a family"
            raise InputError(f"A refit must evaluate the model's density, and {why}.")
        with resources.one_thread(), np.errstate(all="ignore"):
            return mend(FamilySource(posterior, fit.variables(), self._seed))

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

    @functools.cached_property
    def _constant(self) -> Judged | None:
        """The log constant of the fit's own density."""
        return self._run(lambda _, target, x: edges.measure_constant(target, x, self._seed))

    def _run(
        self, job: Callable[[Engine, StanTarget, Array], T], changed: Posterior | None = None
    ) -> T:
        """Return what `job` makes of the fit's thinned positions, (chain, draw, dimension).

        It runs on the interpreter where it can, since Newton's method takes many small batches.
        The target is that of the `changed` posterior, if one is given.
        """
        posterior = changed or self._posterior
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
        """Do the work of `integrate` on one engine."""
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
        return by_group.reshape(*positions.shape[:2], -1)
