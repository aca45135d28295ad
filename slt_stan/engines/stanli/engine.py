"""The engine protocol, on stanli's workers."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil

from slt_stan import resources
from slt_stan.core import Array
from slt_stan.engines import chain_pool, columns
from slt_stan.engines.processes import Crew
from slt_stan.engines.protocol import Bound, Chain, ChainOutput, Density, Points, Refused
from slt_stan.engines.source import Source
from slt_stan.engines.stanli import bounds, faults, limits, returns, stochastic, workers
from slt_stan.engines.stanli.workers import Failure, Unbound, Worker
from slt_stan.results import InputError

T = TypeVar("T")
_Key = tuple[bool, str, bytes]  # whether for outputs, the optimiser's level, and a digest

_ROWS_FOR_A_WORKER = 24  # the fewest for which a further worker is borrowed
_ROWS_FOR_A_SEED = 64  # shares begin at multiples, so that any number of workers draws alike
_HEAVY_BYTES = 5e6  # beyond it, leaving out unused blocks saves more than translating costs
_MIN_QUIET_REFRESH = 250  # iterations between reports of progress, unless the console is shown
# As in CmdStan: how often a start is drawn, and within what radius on the unconstrained scale.
_INIT_ATTEMPTS = 100
_INIT_RADIUS = 2


@dataclass(frozen=True)
class Stanli:
    """The engine that interprets each program, in worker processes, with nothing to compile."""

    is_frugal: bool = False  # give up on a program that takes much memory
    name: str = "stanli"

    def version(self) -> str:
        return _load_version()

    def complaint(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        try:
            self.meaning(text, include_paths)
        except Failure as error:
            return str(error).strip()
        return ""

    def meaning(self, text: str, include_paths: Sequence[Path] = ()) -> str:
        if not include_paths or "#include" not in text:
            return _translate(text, False)
        with workers.borrow() as (worker,):
            return str(worker.call("translate", None, text, list(map(str, include_paths)), False))

    def prepare(self, sources: Iterable[Source]) -> None:
        """Do nothing, since nothing takes long enough."""

    def bind(self, source: Source, data: Mapping[str, Any], seed: int, parallel: int) -> Bound:
        bound = _Bound(source, data, seed, parallel, self.is_frugal)
        kinds = stochastic.find_matrices(source)
        if kinds and list(source.parse().blocks)[-1] == "parameters":
            return stochastic.AsMatrices(
                bound._with_source(stochastic.with_simplexes(source)), kinds
            )
        return bound

    def verbatim_density(
        self, source: Source, data: Mapping[str, Any], positions: Array
    ) -> Density:
        """Return the density with no block left out, or raise Refused if stanli fails."""
        bound = _Bound(source, data, 0, 1, self.is_frugal)
        try:
            with workers.borrow() as (worker,):
                if bound._call(worker, "dimension") != positions.shape[1]:
                    return _density(np.full((len(positions), 1 + positions.shape[1]), np.nan))
                return _density(bound._call(worker, "density", positions))
        except Failure as error:
            raise Refused(str(error)) from None

    def rejections(self, source: Source, data: Mapping[str, Any], positions: Array) -> list[str]:
        """Return Stan's reason for rejecting each position, or "" where it accepts one."""
        bound = _Bound(source, data, 0, 1, self.is_frugal)
        with bound._explain_failures(), workers.borrow() as (worker,):
            return list(bound._call(worker, "rejections", positions))

    def run_chains(
        self, source: Source, chains: Sequence[Chain], reduce: Callable[[int, ChainOutput], T]
    ) -> list[T]:
        crew = Crew()
        # Chains that share their data also share the cost of writing and sizing them.
        shared = {
            (id(c.data), c.seed): _Bound(source, c.data, c.seed, 1, self.is_frugal) for c in chains
        }

        def run(number: int, on_line: chain_pool.OnLine) -> T:
            """Run one chain, and return what `reduce` keeps of it."""
            chain = chains[number]
            bound = shared[id(chain.data), chain.seed]
            return reduce(number, bound.run_chain(chain, crew, on_line))

        room = limits.count_allowed_workers(next(iter(shared.values()))._size)
        with workers.put_under(crew):
            return chain_pool.run_all(crew, chains, min(chains[0].options.parallel, room), run)


def _density(table: Array) -> Density:
    """Return the density in a worker's table, with -inf and no gradient where it is not finite."""
    is_rejected = ~np.isfinite(table[:, 0])
    if is_rejected.any():
        table[is_rejected] = [-np.inf, *np.zeros(table.shape[1] - 1)]
    return Density(table[:, 0], table[:, 1:])


def _list_sampler_settings(chain: Chain) -> dict[str, Any]:
    """Return the chain's options under stanli's names."""
    options = chain.options
    refresh = options.refresh if options.show_console else max(options.refresh, _MIN_QUIET_REFRESH)
    return {
        "warmup": options.iter_warmup,
        "samples": options.iter_sampling,
        "thin": options.thin,
        "delta": options.adapt_delta,
        "max_depth": options.max_treedepth,
        "metric": chain.metric,
        "inv_metric": None if chain.metric == "unit_e" else chain.inv_metric,
        "step_size": chain.step_size,
        "adapt_engaged": options.adapts,
        "refresh": refresh,
    }


@functools.cache
def _load_version() -> str:
    """Return stanli's version, or raise Refused if it cannot be loaded."""
    # A second worker starts meanwhile, for the chains that are about to come.
    with workers.borrow(min(2, resources.cores())) as (worker, *_):
        try:
            return str(worker.call("version", None))
        except Failure as error:
            raise Refused(f"it cannot be loaded ({error})") from None


@functools.lru_cache(maxsize=64)
def _translate(text: str, fast_math: bool) -> str:
    """Return the program in stanc's intermediate representation, MIR."""
    with workers.borrow() as (worker,):
        return str(worker.call("translate", None, text, [], fast_math))


@dataclass(frozen=True)
class _Bound(Bound):
    """A program with its data, which each worker builds when it is first asked about it."""

    source: Source
    data: Mapping[str, Any]
    seed: int
    parallel: int
    is_frugal: bool

    def dimension(self) -> int:
        with self._explain_failures(), workers.borrow() as (worker,):
            return int(self._for_density._call(worker, "dimension"))

    def density(self, positions: Array) -> Density:
        return _density(self._for_density._share_out("density", positions))

    def density_of_points(self, points: Points) -> Density:
        return self.density(self.unconstrain(points))

    def constrain(self, positions: Array) -> dict[str, Array]:
        return self._declarations._constrain(positions, everything=False)

    def unconstrain(self, points: Points) -> Array:
        positions = bounds.unconstrain(self.source.parse(), self.data, points)
        if positions is not None:
            return positions
        return self._declarations._share_out("unconstrain", columns.table_of(points))

    def outputs(self, positions: Array) -> dict[str, Array]:
        lighter = (
            self._with_source(self.source.without("model")) if self._size > _HEAVY_BYTES else self
        )
        return lighter._constrain(positions, everything=True)

    def generate(self, points: Points) -> dict[str, Array]:
        """Return the generated quantities, or NaN where they fail.

        With the constraints gone a point is its own position, which saves a slow inverse.
        """
        declared = self.source.parse().find_declarations("parameters")
        parts = []
        for name, values in points.items():
            spec = declared[name].type
            by_columns = spec is not None and spec.plain_base == "matrix"
            parts.append((values.mT if by_columns else values).reshape(len(values), -1))
        if self.source.optimiser.level == "looped":  # it finds its outputs by a run at the origin
            variables = self.outputs(self.unconstrain(points))
        else:
            free = self._with_source(self.source.without("model").with_free_parameters())
            variables = free._constrain(np.hstack(parts), everything=True)
        wanted = self.source.parse().find_declarations("generated quantities")
        return {name: values for name, values in variables.items() if name in wanted}

    def run_chain(self, chain: Chain, crew: Crew, on_line: chain_pool.OnLine) -> ChainOutput:
        """Run one chain of NUTS on a worker, and return its output."""
        if not chain.moves:
            raise Refused("the program samples by itself")
        options = chain.options
        rng = np.random.default_rng([chain.seed, chain.stream, 0])
        with self._explain_failures(), workers.borrow() as (worker,):
            settings = {
                "seed": int(rng.integers(2**31)),
                **_list_sampler_settings(chain),
                **self._choose_start(worker, chain.inits, rng),
            }
            size = self._call(worker, "dimension")
            if chain.inv_metric is not None and len(chain.inv_metric) != size:
                raise InputError(
                    f"inv_metric has {len(chain.inv_metric)} rows, and the model has {size} "
                    "unconstrained parameters."
                )
            with crew.watching(worker.process, options.timeout):
                worker.send("sample", self._make_key(False), settings, options.show_console)
                header, table, step_size, inv_metric = worker.receive(on_line)
        variables = columns.read_variables(header, table)
        if self._lacks_outputs(variables):
            raise Refused("it computes no outputs at these points")
        position = score = None
        if chain.keep_gradients:
            declared = self.source.parse().find_declarations("parameters")
            position = self.unconstrain({k: v for k, v in variables.items() if k in declared})
            score = self.density(position).gradient
        return ChainOutput(variables, step_size, inv_metric, "", position, score)

    def _choose_start(
        self, worker: Worker, inits: Mapping[str, Any] | float | None, rng: np.random.Generator
    ) -> dict[str, Any]:
        """Return the settings that tell stanli where a chain starts.

        As in CmdStan, what `inits` leaves out is drawn until the density is above zero.
        """
        if not isinstance(inits, Mapping):
            return {} if inits is None else {"init_radius": inits}
        declared = self.source.parse().find_declarations("parameters")
        given = {name: inits[name] for name in declared if np.size(inits.get(name, ()))}
        if not given:
            return {}
        size = self._call(worker, "dimension")
        is_whole = all(name in inits for name in declared)
        for _ in range(1 if is_whole else _INIT_ATTEMPTS):
            drawn = {}
            if not is_whole:
                drawn = self.constrain(rng.uniform(-_INIT_RADIUS, _INIT_RADIUS, (1, size)))
            values: dict[str, Any] = {name: [] for name in declared}
            values |= {name: draws[0] for name, draws in drawn.items()} | given
            try:
                position = self._call(worker, "start", columns.as_json(values))
            except Failure as error:
                raise InputError(f"inits cannot be used: {error}") from None
            if np.isfinite(self._call(worker, "density", position[None])).all():
                break
        return {"inits": position}

    def _constrain(self, positions: Array, *, everything: bool) -> dict[str, Array]:
        """Return the parameters at each position or, with `everything`, all the outputs."""
        blocks = np.arange(len(positions)) // _ROWS_FOR_A_SEED
        seeds = np.random.SeedSequence([self.seed, 1]).generate_state(blocks[-1] + 1) // 2
        table = self._share_out(
            "constrain", np.column_stack([seeds[blocks], positions]), everything
        )
        with self._explain_failures(), workers.borrow() as (worker,):
            header = self._call(worker, "header", everything)
        variables = columns.read_variables(header, table)
        if everything and (np.isnan(table).all() or self._lacks_outputs(variables)):
            raise Refused("it computes no outputs at these points")
        return variables

    def _lacks_outputs(self, variables: Mapping[str, Array]) -> bool:
        """Tell whether a generated quantity is missing.

        Only the scalars can tell, since an empty container has no columns.
        """
        generated = self.source.parse().find_declarations("generated quantities")
        scalars = {name for name, s in generated.items() if s.type and not s.type.shape}
        return not scalars <= variables.keys()

    def _share_out(self, method: str, rows: Array, *arguments: Any) -> Array:
        """Return a worker method's table for these rows, which are shared out among workers."""
        unit = _ROWS_FOR_A_SEED if method == "constrain" else _ROWS_FOR_A_WORKER
        count = max(
            1, min(self.parallel, limits.count_allowed_workers(self._size), len(rows) // unit)
        )
        step = unit * math.ceil(len(rows) / unit / count)
        shares = [rows]
        if len(rows):
            shares = [rows[first : first + step] for first in range(0, len(rows), step)]
        with self._explain_failures(), workers.borrow(len(shares)) as team:
            return np.vstack(
                self._call_each(team, method, [(share, *arguments) for share in shares])
            )

    def _call(self, worker: Worker, method: str, *arguments: Any) -> Any:
        """Return the result of one worker's method on this model."""
        return self._call_each([worker], method, [arguments])[0]

    def _call_each(self, team: list[Worker], method: str, each: list[tuple[Any, ...]]) -> list[Any]:
        """Return each worker's result for its own arguments. Any that lacks the model binds it."""
        key = self._make_key(method in ("constrain", "unconstrain", "header", "rejections"))
        results = {}
        waiting = list(range(len(team)))
        while waiting:
            for k in waiting:
                team[k].send(method, key, *each[k])
            for k in waiting:
                with contextlib.suppress(Unbound):
                    results[k] = team[k].receive()
            waiting = [k for k in waiting if k not in results]
            if waiting:
                self._bind_on([team[k] for k in waiting], key, len(team))
        return [results[k] for k in range(len(team))]

    def _bind_on(self, unbound: list[Worker], key: _Key, team_size: int) -> None:
        """Have these workers build the model, each within its share of the team's memory."""
        _, level, _ = key
        mir = _translate(returns.make_safe_to_inline(self.source), level == "fast")
        limit = limits.MAX_ADDED_BYTES
        if not self.is_frugal:
            limit = max(limit, psutil.virtual_memory().available / team_size)
        for worker in unbound:
            worker.send("bind", None, key, mir, self._json, self.seed, self._size, limit)
        for worker in unbound:
            worker.receive()

    @contextlib.contextmanager
    def _explain_failures(self) -> Iterator[None]:
        """Turn a failure of stanli's into a refusal, or into an error that names its line."""

        def fails(shortened: Source) -> str:
            """Return the error of one draw from a shortened program, or "" if it has none."""
            other = self._with_source(shortened)
            try:
                with workers.borrow() as (worker,):
                    trial = {"warmup": 0, "samples": 1, "refresh": 0, "adapt_engaged": False}
                    other._call(worker, "sample", trial, False)
            except (Failure, Refused) as error:
                return str(error)
            return ""

        try:
            yield
        except Failure as error:
            raise faults.translate(str(error), self.source, fails) from None

    def _make_key(self, for_outputs: bool) -> _Key:
        """Return the key under which a worker holds this model."""
        level = self.source.optimiser.level
        if for_outputs and level == "fast":
            level = "usual"
        return for_outputs, level, self._digest

    def _with_source(self, source: Source) -> "_Bound":
        """Return another program with the same data, whose JSON is not written again."""
        other = dataclasses.replace(self, source=source)
        vars(other)["_json"] = self._json
        return other

    @functools.cached_property
    def _for_density(self) -> "_Bound":
        """The program that gives the density: without its generated quantities, if it is heavy."""
        is_heavy = self._size > _HEAVY_BYTES
        return self._with_source(self.source.without("generated quantities")) if is_heavy else self

    @functools.cached_property
    def _declarations(self) -> "_Bound":
        """The program up to its parameters."""
        return self._with_source(self.source.up_to("parameters"))

    @functools.cached_property
    def _json(self) -> str:
        """The data, as JSON."""
        return columns.as_json(self.data)

    @functools.cached_property
    def _digest(self) -> bytes:
        """A hash of the program and its data."""
        return hashlib.sha256(f"{self.source.text}\0{self._json}".encode()).digest()

    @functools.cached_property
    def _size(self) -> float:
        """The bytes that the bound program takes, roughly."""
        return limits.estimate_bytes(self.source, self.data)
