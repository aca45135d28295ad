"""The programs of stan-dev/example-models. Set EXAMPLE_MODELS to a clone of it."""

import collections
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import slt_stan as slt
from benchmarks.common import header, in_parallel, row
from slt_stan.dataset import Dataset
from slt_stan.engines import choice
from slt_stan.engines.cmdstan import toolchain
from slt_stan.engines.protocol import Refused
from slt_stan.language import syntax
from slt_stan.language.parser import parse
from slt_stan.program import reading
from slt_stan.split.flow import Flow
from tests.cases import CASES
from tests.helpers import PROGRAMS, NeedsCompile, refusing_to_compile

VARIED = 30
RECORD = Path(__file__).with_name("corpus.json")
OUTCOMES = ("checked", "compiled", "stopped", "refused")  # from the best to the worst


def with_data():
    if not (folder := os.environ.get("EXAMPLE_MODELS")):
        print("Skipped: set EXAMPLE_MODELS to a clone of stan-dev/example-models.")
        return []
    return [p for p in sorted(Path(folder).rglob("*.stan")) if p.with_suffix(".data.json").exists()]


def observed_in(program):
    """The data that stand, as they are or transformed, where a density takes its variate."""
    data = program.find_declarations("data")
    sizes = {name for stmt in data.values() for size in stmt.type.shape for name in size.names()}
    flow = Flow(program, data.keys() - sizes)
    found = set()
    for stmt in syntax.walk(program.block("model")):
        for _, (variate, *_) in stmt.densities():
            while variate.kind == "index":
                variate = variate.args[0]
            value = flow.value(variate, flow.ever)
            found |= set() if value.parameters else value.observed
    return sorted(found)


def opened(path):
    """The model and its data, or None if the program or its data are refused."""
    try:
        model = slt.StanModel(path, observed=observed_in(parse(reading.read(path, [])[1])))
        data = json.loads(path.with_suffix(".data.json").read_text())
        model.bind(Dataset(data))
    except slt.InputError:
        return None
    return model, data


def _outcome(path):
    """What becomes of the program, and any message."""
    if not (case := opened(path)):
        return "refused", ""
    model, data = case
    short = {"chains": 1, "iter_warmup": 30, "iter_sampling": 10, "max_treedepth": 6, "timeout": 60}
    try:
        with refusing_to_compile():
            slt.sample(model, data, seed=1, sampler="nuts", **short)
    except NeedsCompile:
        return "compiled", ""
    except (slt.StanError, slt.InputError) as error:
        return "stopped", str(error)
    return "checked", ""


def interpreter():
    """A short fit of every program that has data, against the record of what became of each.

    A fit is "checked" when its density matched the reference at random points and at its draws.
    UPDATE=1 rewrites the record.
    """
    if not (paths := with_data()):
        return
    names = [path.relative_to(os.environ["EXAMPLE_MODELS"]).as_posix() for path in paths]
    results = dict(zip(names, in_parallel(_outcome, paths), strict=True))
    outcomes = {name: outcome for name, (outcome, _) in results.items()}
    header("outcome", "programs")
    for outcome, count in collections.Counter(outcomes.values()).most_common():
        row(outcome, count)
    if os.environ.get("UPDATE"):
        RECORD.write_text(json.dumps(outcomes, indent=0) + "\n")
    recorded, lost = json.loads(RECORD.read_text()), 0
    for name, (outcome, message) in results.items():
        if (before := recorded.get(name, outcome)) != outcome:
            print(f"{name}: was {before}, and is {outcome}. {message[:300]!r}")
            lost += OUTCOMES.index(outcome) > OUTCOMES.index(before)
    if lost:
        raise SystemExit(f"{lost} programs do worse than the record.")


def _varied(programs):
    """Each is the one that brings the most functions and types that are not yet covered."""

    def features(program):
        parsed = program.source.parse()
        statements = list(syntax.walk(s for body in parsed.blocks.values() for s in body))
        return {
            word
            for stmt in statements
            for word in (*stmt.calls(), stmt.kind, stmt.type.base if stmt.type else "")
        } | {stmt.text for stmt in statements if stmt.kind == "tilde"}

    left, seen = {name: features(program) for name, program in programs.items()}, set()
    for _ in range(min(VARIED, len(left))):
        name = max(left, key=lambda name: len(left[name] - seen))
        seen |= left.pop(name)
        yield name, programs[name]


def _miss(program):
    """The largest relative differences in density and gradient, at 20 points."""
    found = []
    for engine in ("stanli", "cmdstan"):
        bound = program.choose(engine).engine.bind(program.source, program.data_at(0.4), 1, 1)
        positions = np.random.default_rng(1).uniform(-1, 1, (20, bound.dimension()))
        found.append(bound.density(positions))
    ours, theirs = found
    finite = np.isfinite(theirs.value)
    if (np.isfinite(ours.value) != finite).any():
        return np.inf, np.inf, finite.sum()
    misses = (
        np.abs(a[finite] - b[finite]) / (1 + np.abs(b[finite])) for a, b in zip(*found, strict=True)
    )
    return *(miss.max(initial=0) for miss in misses), finite.sum()


def agreement():
    """The engines' densities and gradients, on our test programs and on varied public ones."""
    programs = {
        name: slt.StanModel(PROGRAMS / f"{name}.stan", **options).bind(Dataset(data)).program
        for name, (options, data) in CASES.items()
    }
    public = {
        f"{path.parent.name}/{path.name}": case[0].bind(Dataset(case[1])).program
        for path in with_data()
        if (case := opened(path))
    }
    programs |= _varied({k: p for k, p in public.items() if p.choose("auto").may_change})
    cmdstan = str(toolchain.require().path)
    header("program", "density", "gradient", "points with a density")
    # Unoptimised, in a cache of their own, they compile in a third of the time.
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CMDSTAN=cmdstan, SLT_STAN_CACHE=cache, O="0"),
    ):
        choice.prepare(program.choose("cmdstan") for program in programs.values())
        for name, program in programs.items():
            try:
                row(name, *_miss(program))
            except Refused as refusal:
                row(name, "left to CmdStan", refusal, "")


PARTS = (interpreter, agreement)
