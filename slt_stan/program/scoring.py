"""A user's program with one data set: its checks at posterior draws, and its pointwise terms."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from slt_stan.core import Array
from slt_stan.dataset import Dataset, row_labels
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.engines.protocol import Engine, Refused
from slt_stan.posterior.observations import Arrays
from slt_stan.program import audit, checks, counting, faithful, rows, traits
from slt_stan.program.audit import Probes
from slt_stan.program.hypothesis import Hypothesis
from slt_stan.program.runner import Runner

_MOST_UNUSED = 0.05  # of the observations


@dataclass
class Findings:
    """What has been measured on this data set, and need not be again."""

    points: Arrays | None = None  # random parameters that have a density
    warnings: dict[tuple[str, str], Doubts] = field(default_factory=dict)  # by route
    owners: rows.Owners | None = None
    traits: dict[str, str] | None = None


@dataclass(frozen=True)
class Scorer:
    runner: Runner
    count: counting.Count
    observed: Sequence[str]
    is_n_given: bool
    findings: Findings
    hypothesis: Hypothesis | None = None

    def verify(self, output: Arrays, total: Array, seed: int) -> Doubts:
        """Returns warnings, and raises if the run cannot stand. The draws may have any shape."""
        route = self.runner.engine, self.runner.optimiser.level
        if route not in self.findings.warnings:
            self.findings.warnings[route] = self.checked(output, total, seed)[1]
        return self.findings.warnings[route]

    def checked(self, output: Arrays, total: Array, seed: int) -> tuple[list[str], Doubts]:
        """The checks that passed, and warnings."""
        runner = self.runner
        passed = ["The density is linear in the inverse temperature, with the total as its slope."]
        if not runner.can_evaluate:  # only a chain's own positions can be evaluated again
            chain = runner.short_chain(seed)
            assert chain.position is not None
            recorded = chain.variables[runner.tempered.names.total][-faithful.PROBES :]
            faithful.require(runner, Probes(chain.position[-faithful.PROBES :]), recorded, seed)
            return passed, ()
        probes, recorded = self._pick(output, total, faithful.count_probes(runner))
        faithful.require(runner, self._places(probes, seed), recorded, seed)
        points, _ = self._pick(output, total, faithful.PROBES)
        if self.hypothesis and not self.findings.points:  # else that was done before sampling
            self.hypothesis.require_faithful(runner, points)
        sees_data = runner.tempered.cautions.prior_sees_data and not runner.tempered.has_own_log_lik
        if not sees_data and checks.prior_ignores_data(runner, self.observed, points, seed):
            passed.append("At inverse temperature 0 the density ignores the observed values.")
        if self.count.why_no_terms or not runner.has_light_terms:
            return passed, ()
        return [*passed, "The pointwise terms add up to the total."], self._doubts(points, seed)

    @property
    def merges_rows(self) -> bool:
        return counting.merged_rows(self.runner, self.observed[0], self.count)

    def terms(self, points: Arrays, seed: int) -> Iterator[Array]:
        """Blocks of (draws, observations), in the order of the rows of the data."""
        runner, sizes = self.runner, self.count.sizes
        order = np.argsort(self._rows_of_terms(points), kind="stable")
        if not self.merges_rows:
            return self.count.observations(runner.log_lik_blocks(points, seed, order), order)
        terms = runner.log_lik(points, seed)[:, order]
        length = len(np.atleast_1d(runner.values[self.observed[0]]))
        groups = np.split(terms, np.cumsum(sizes)[:-1], axis=1)
        by_row = [group.reshape(len(terms), length, -1).sum(axis=2) for group in groups]
        return iter([np.sum(by_row, axis=0)])

    def shares_of_terms(self, is_chosen: Array, points: Arrays) -> Array:
        """How much of each of the program's terms belongs to the chosen observations."""
        order, repeats = np.argsort(self._rows_of_terms(points), kind="stable"), self.count.repeats
        if self.merges_rows:
            each = [np.repeat(is_chosen, size // len(is_chosen)) for size in self.count.sizes]
            return np.concatenate(each)[np.argsort(order)].astype(float)
        repeats = np.ones(len(order), int) if repeats is None else repeats
        return np.bincount(np.repeat(order, repeats[order]), is_chosen, len(order)) / np.maximum(
            repeats, 1
        )

    def by_observation(self, labels: Array, points: Arrays) -> Array:
        """From a label for each row of the data, where the likelihood skips or repeats some."""
        count = self.count
        if count.repeats is None or len(labels) != (count.row_count or len(count.repeats)):
            return labels
        return labels.take(np.sort(np.repeat(self._rows_of_terms(points), count.repeats)))

    @property
    def traits(self) -> dict[str, str]:
        if self.findings.traits is None:
            found = {"priors": traits.priors(self.runner)}
            points, owners = self.findings.points, self._rows_of_terms
            if not self.count.why_no_terms:
                found["censored"] = traits.censored(self.runner, points, owners)
            self.findings.traits = {name: text for name, text in found.items() if text}
        return self.findings.traits

    def row_labels(self, data: Dataset) -> Any:
        """The pandas index of each observation, where the observed data have one of their own."""
        labels, count = row_labels(data[self.observed[0]]), self.count
        if labels is None or labels.equals(pd.RangeIndex(len(labels))) or count.why_no_terms:
            return None
        if not self.merges_rows and (count.row_count or sum(count.sizes)) != len(labels):
            return None
        if count.repeats is None:
            return labels
        points = self.findings.points
        return labels[self.by_observation(np.arange(len(labels)), points)] if points else None

    def _pick(self, output: Arrays, total: Array, count: int) -> tuple[dict[str, Array], Array]:
        """Return the parameters and the totals of so many evenly spaced draws."""
        chosen = np.unravel_index(audit.pick_draws(total.size, count), total.shape)
        return self.runner.points({name: v[chosen] for name, v in output.items()}), total[chosen]

    def _places(self, points: dict[str, Array], seed: int) -> Probes:
        runner = self.runner

        def positions(engine: Engine) -> Array | None:
            with contextlib.suppress(Refused):  # CmdStan has them only from the interpreter
                return engine.bind(runner.source, runner.data(), seed, 1).unconstrain(points)
            return None

        found = runner.on_engine(runner.source, runner.data(), positions)
        return Probes(found if found is not None and np.isfinite(found).all() else None, points)

    def _doubts(self, points: Arrays, seed: int) -> Doubts:
        count, doubts = self.count, []
        unused = int((self.runner.log_lik(points, seed) == 0).all(axis=0).sum())
        is_read = not self.is_n_given and count.repeats is None
        if count.n and is_read and unused > _MOST_UNUSED * count.n:
            doubts.append(
                Doubt(
                    Code.UNMATCHED_TERMS,
                    f"{unused} of the {count.n} observations have no likelihood term of their own, "
                    "so n may be too large and the pointwise terms too coarse for WAIC. "
                    f"{counting.PASS_N}",
                )
            )
        if self._owners(points).is_lost.any():
            doubts.append(
                Doubt(
                    Code.UNMATCHED_TERMS,
                    "The program rearranges the observations, and which row each term belongs to "
                    "could not be measured. Totals are right, but groups= and delta_se are not. "
                    "Put the rows in order before you pass them.",
                )
            )
        return tuple(doubts)

    def _rows_of_terms(self, points: Arrays) -> Array:
        return self._owners(points).rows

    def _owners(self, points: Arrays) -> rows.Owners:
        if self.findings.owners is None:
            self.findings.owners = self._measured({k: v[[0, -1]] for k, v in points.items()})
        return self.findings.owners

    def _measured(self, points: Arrays) -> rows.Owners:
        runner, unmoved = self.runner, rows.Owners.as_read(sum(self.count.sizes))
        if self.count.owners is not None:
            return unmoved._replace(rows=self.count.owners)
        if rows.count_of(runner, runner.layout.rows) != len(unmoved.rows):
            return unmoved  # the program's own log_lik has other observations than its data have

        def measure(engine: Engine) -> rows.Owners | None:
            return rows.Gauge(runner, engine, points, runner.layout.rows).owners(must_decode=False)

        return runner.on_engine(runner.source, runner.data(log_lik=True), measure) or unmoved

    def on(self, engine: str) -> "Scorer":
        return dataclasses.replace(self, runner=dataclasses.replace(self.runner, engine=engine))
