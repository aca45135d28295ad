"""Judge simulated data sets by the density of the user's own program, which is not rewritten."""

import numpy as np

from slt_stan.core import Array
from slt_stan.engines.protocol import Density, Refused
from slt_stan.engines.source import Source
from slt_stan.forward import prior, refuting
from slt_stan.language import syntax
from slt_stan.language.printer import text_of
from slt_stan.posterior.observations import Arrays
from slt_stan.posterior.simulator import restore_type
from slt_stan.program.runner import Runner
from slt_stan.results import RunError


class Referee:
    """The user's own program, less its prior, near one value of the parameters."""

    def __init__(self, runner: Runner, point: Arrays) -> None:
        assert runner.prior_source
        self._runner = runner
        self._sources = [_accept_any_data(each) for each in (runner.original, runner.prior_source)]
        self._declarations = prior.bind_parameters(runner.original, runner.values)
        self._position = self._declarations.unconstrain({k: v for k, v in point.items() if v.size})

    def judge(self, sets: Arrays, rng: np.random.Generator) -> bool | None:
        """Tell whether these data sets are refuted. None if the program cannot score them all."""
        count = len(next(iter(sets.values())))
        datasets = [{name: values[k] for name, values in sets.items()} for k in range(count)]
        pilot = [self._score(data, self._position) for data in datasets[: count // 3]]
        if not all(np.isfinite(each.value[0]) for each in pilot):
            return None
        steps = refuting.propose_rivals(np.vstack([each.gradient for each in pilot]), rng)
        positions = np.vstack([self._position, self._position + steps])
        totals = np.array([self._score(data, positions).value for data in datasets[count // 3 :]])
        if not np.isfinite(totals[:, 0]).all():
            return None
        return refuting.is_refuted(totals[:, 1:] - totals[:, :1])

    def _score(self, observed: Arrays, positions: Array) -> Density:
        """Return the log likelihood of these observed values, with its gradient."""
        runner, points = self._runner, self._declarations.constrain(positions)
        data = {
            **runner.values,
            **{k: restore_type(v, runner.values[k]) for k, v in observed.items()},
        }
        try:
            whole, of_prior = (
                runner.interpreter.bind(source, data, 0, 1).density_of_points(points)
                for source in self._sources
            )
        except Refused:
            raise
        except RunError:
            return Density(np.full(len(positions), -np.inf), np.zeros(positions.shape))
        return Density(whole.value - of_prior.value, whole.gradient - of_prior.gradient)


def _accept_any_data(source: Source) -> Source:
    """Return the program with no constraint on its data. Those take no part in its density."""
    program = source.parse()
    free = {
        title: syntax.drop_constraints(program.block(title))
        for title in ("data", "transformed data")
    }
    return source.with_text(text_of(program.with_blocks(free)))
