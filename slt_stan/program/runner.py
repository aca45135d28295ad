"""A tempered program with its data, evaluated at given draws of the parameters."""

import functools
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.engines import choice
from slt_stan.engines.optimiser import Optimiser
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Bound, Chain, ChainOutput, Density, Engine
from slt_stan.engines.source import Source
from slt_stan.language.printer import lines, text_of
from slt_stan.language.syntax import Origin
from slt_stan.posterior.observations import Arrays
from slt_stan.results import InputError, NoStart, RunError
from slt_stan.split import stable
from slt_stan.split.observations import Layout
from slt_stan.split.rewrite import Tempered

T = TypeVar("T")

_JACOBIAN = " jacobian +="
_BATCH_VALUES = 10_000_000
_LOCATION = re.compile(r"in 'model\.stan', line (\d+), column \d+ to (?:line \d+, )?column \d+")


@dataclass(frozen=True)
class Runner:
    """A tempered program with the checked values of its data, and the engine to run it on."""

    name: str
    tempered: Tempered
    values: Mapping[str, Any]
    users_text: str
    engine: str = "auto"
    optimiser: Optimiser = field(default_factory=Optimiser)

    @property
    def source(self) -> Source:
        """The tempered program."""
        return Source(self.name, self.tempered.text, self.optimiser)

    @functools.cached_property
    def original(self) -> Source:
        """The user's program, short of its generated quantities."""
        text = self.users_text.partition("\ngenerated quantities {")[0] + "\n"
        # These two changes are made on purpose, so the reference has them too.
        program = self.tempered.original.with_blocks({"generated quantities": ()})
        changed = text_of(stable.with_stable_densities(program))
        if self.tempered.placeholder or changed != text_of(program):
            text = changed
        if _JACOBIAN in text and _JACOBIAN not in self.tempered.text:
            # The interpreter lacks that statement, and a compile for the check alone is too dear.
            text = text.replace(_JACOBIAN, " slt_jacobian +=")
            text = text.replace("\nmodel {", "\nmodel { target += slt_jacobian;")
            text = text.replace(
                "\ntransformed parameters {", "\ntransformed parameters { real slt_jacobian = 0;"
            )
        return Source(f"the original {self.name}", text)

    @property
    def layout(self) -> Layout:
        """The layout of the pointwise terms."""
        return (self.tempered.pointwise.copies or self.tempered.pointwise.observed).layout

    @property
    def interpreter(self) -> Engine:
        """The engine for measurements that are not worth a compile. It refuses large ones."""
        return choice.frugal_interpreter()

    @property
    def has_light_terms(self) -> bool:
        """Whether the interpreter can compute the pointwise terms, so that no compile is needed."""
        return choice.is_interpreted(self.source, self.data(log_lik=True))

    @functools.cached_property
    def prior_source(self) -> Source | None:
        """The program of the prior alone, or None if there is none."""
        prior = self.tempered.prior_alone
        if prior is None:
            return None
        text = text_of(stable.with_stable_densities(prior))
        return Source(f"the prior of {self.name}", text, self.optimiser)

    def data(
        self, inv_temp: float = 1.0, *, log_lik: bool = False, generated: bool = False
    ) -> dict[str, Any]:
        """Return the tempered program's data: the user's, the temperature and what to output."""
        names = self.tempered.names
        switches = {names.keep_log_lik: int(log_lik), names.keep_generated: int(generated)}
        return {**self.values, names.inv_temp: inv_temp, **switches}

    def explain(self, error: RunError, source: Source | None = None) -> str:
        """Return Stan's message in terms of the user's own file."""
        origins: Sequence[Origin | None] = ()
        if source in (None, self.source):
            origins = self.tempered.origins
        elif source == self.prior_source and self.tempered.prior_alone:
            origins = [origin for _, origin in lines(self.tempered.prior_alone)]

        def relocate(match: re.Match[str]) -> str:
            """Return the user's file and line for a place in the program that ran."""
            origin = origins[int(match[1]) - 1] if origins else None
            return f"in {origin or self.name}"

        message = _LOCATION.sub(relocate, str(error)).replace("model_model_namespace::", "")
        if isinstance(error, NoStart):
            message += (
                f"\nStan found no starting point for {self.name} with a density above zero. "
                "Declare each parameter's bounds, check that the data lie where the likelihood "
                "allows, or pass inits=."
            )
        return message

    def points(self, draws: Arrays) -> dict[str, Array]:
        """Return the draws of the parameters alone, in the order of their declarations."""
        declared = self.tempered.original.find_declarations("parameters")
        if not self.can_evaluate:
            raise InputError(
                f"{self.name} has tuple or complex parameters, so its draws cannot be read back."
            )
        # An empty one has no draws.
        return {name: draws[name] for name in declared if name in draws}

    @property
    def can_evaluate(self) -> bool:
        """Whether draws can be read back: there are parameters, and none is a tuple or complex."""
        specs = [
            stmt.type for stmt in self.tempered.original.find_declarations("parameters").values()
        ]
        return bool(specs) and not any(
            spec and (spec.members or "complex" in spec.base) for spec in specs
        )

    def density(self, points: Arrays, seed: int, inv_temp: float) -> Density:
        """Return the tempered log density and its gradient at these constrained points."""
        data = self.data(inv_temp)
        return self.run(self.source, data, seed, lambda bound: bound.density_of_points(points))

    def log_lik(self, points: Arrays, seed: int) -> Array:
        """Return the log likelihood as (draw, term), with −inf where it is undefined."""
        data = self.data(log_lik=True)
        output = self.run(self.source, data, seed, lambda bound: bound.generate(points))
        terms = output[self.tempered.names.log_lik]
        return np.where(np.isnan(terms), -np.inf, terms)

    def log_lik_blocks(self, points: Arrays, seed: int, order: Array) -> Iterator[Array]:
        """Yield the terms in the given order, in blocks of (draw, some terms).

        Stan goes draw by draw and the estimators observation by observation, so a large matrix is
        transposed on disk.
        """
        draws, terms = len(next(iter(points.values()))), len(order)
        if draws * terms <= _BATCH_VALUES:
            yield self.log_lik(points, seed)[:, order]
            return
        step, width = max(1, _BATCH_VALUES // terms), max(1, _BATCH_VALUES // draws)
        with tempfile.TemporaryDirectory(prefix="slt-stan-") as folder:
            batches = {first: Path(folder, str(first)) for first in range(0, draws, step)}
            for first, path in batches.items():
                batch = {name: values[first : first + step] for name, values in points.items()}
                path.write_bytes(self.log_lik(batch, seed).T[order].tobytes())
            for column in range(0, terms, width):
                block = np.empty((min(width, terms - column), draws))
                for first, path in batches.items():
                    part = block[:, first : first + step]
                    offset = 8 * column * part.shape[1]
                    part[:] = np.fromfile(path, count=part.size, offset=offset).reshape(part.shape)
                yield block.T

    def short_chain(self, seed: int) -> ChainOutput:
        """Return a few posterior draws."""
        options = Options(chains=1, iter_warmup=100, iter_sampling=20)
        chain = Chain(self.data(), seed, 1, options, keep_gradients=not self.can_evaluate)
        return self.on_engine(
            self.source,
            chain.data,
            lambda engine: engine.run_chains(self.source, [chain], lambda _, out: out)[0],
        )

    def run(
        self, source: Source, data: Mapping[str, Any], seed: int, job: Callable[[Bound], T]
    ) -> T:
        """Return what `job` makes of the program, once it is bound to these data."""
        return self.on_engine(
            source, data, lambda engine: job(engine.bind(source, data, seed, resources.cores()))
        )

    def on_engine(self, source: Source, data: Mapping[str, Any], job: Callable[[Engine], T]) -> T:
        """Return the result of `job` on the chosen engine, with errors in the user's terms."""
        try:
            return choice.choose(self.engine, source, data).run(job)
        except RunError as error:
            raise type(error)(self.explain(error, source)) from None
