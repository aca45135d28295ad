"""What the rewrite and the checks of each run cost, on example-models."""

import collections
import contextlib
import time
from unittest import mock

import numpy as np
import stanli

import slt_stan as slt
from benchmarks import corpus
from benchmarks.common import header, processor_seconds, row
from slt_stan.dataset import Dataset
from slt_stan.engines import choice, columns
from slt_stan.program import counting, faithful, scoring

LARGEST_BYTES = 1e7
SAMPLED = 40


def _interpreted():
    for path in corpus.with_data():
        if case := corpus.opened(path):
            program = case[0].bind(Dataset(case[1])).program
            if choice.is_interpreted(program.source, program.data_at(1.0)):
                yield f"{path.parent.name}/{path.name}", *case, program


def _step_timer(source, data, fast_math=False):
    """Times leapfrog steps that are too short to go anywhere."""
    text = source.without("generated quantities").text
    model = stanli.Model(stan_code=text, data=columns.as_json(data), fast_math=fast_math)
    still = {"warmup": 0, "step_size": 1e-9, "adapt_engaged": False, "refresh": 0}

    def seconds(depth):
        start = time.process_time()
        fit = model.sample(chains=1, parallel_chains=1, samples=2, seed=1, max_depth=depth, **still)
        steps = fit.sampler_stats[0][:, stanli.SAMPLER_COLUMNS.index("n_leapfrog__")].sum()
        return (time.process_time() - start) / steps

    return seconds


def gradients():
    """The cost of a gradient, over that of the untouched program."""
    ratios = collections.defaultdict(list)
    for _, _, _, program in _interpreted():
        source, is_fast = program.source, program.source.optimiser.level == "fast"
        if choice.interpreted_size(source, program.data_at(1.0)) > LARGEST_BYTES:
            continue
        with contextlib.suppress(RuntimeError):  # no start is found
            timers = {"original": _step_timer(program.original, program.data_at(1.0))}
            depth = 9 if (step := timers["original"](4)) < 5e-5 else 7 if step < 3e-4 else 4
            for beta in (1.0, 0.3):
                timers[f"β = {beta:g}, as run"] = _step_timer(
                    source, program.data_at(beta), is_fast
                )
                timers[f"β = {beta:g}, no fast_math"] = _step_timer(source, program.data_at(beta))
            best = np.min([[timer(depth) for timer in timers.values()] for _ in range(4)], axis=0)
            for name, ratio in list(zip(timers, best / best[0], strict=True))[1:]:
                ratios[name].append(ratio)
    header("tempered program", "programs", "median", "9 in 10", "worst", "over 1.2", "over 2.5")
    for name, found in ratios.items():
        above = (int((np.array(found) > limit).sum()) for limit in (1.2, 2.5))
        row(name, len(found), *np.quantile(found, [0.5, 0.9, 1]), *above)


def overhead():
    """The checks' share of a default fit, in processor time, and the routes that were taken."""
    cases, spent = list(_interpreted()), []
    routes = collections.Counter(program.source.optimiser.level for *_, program in cases)
    print(f"Routes: {dict(routes)}")

    def timed(function):
        def wrapped(*given):
            start = processor_seconds()
            result = function(*given)
            spent.append(processor_seconds() - start)
            return result

        return wrapped

    results = []
    with (
        mock.patch.object(faithful, "route", timed(faithful.route)),
        mock.patch.object(counting, "count", timed(counting.count)),
        mock.patch.object(scoring.Scorer, "run_checks", timed(scoring.Scorer.run_checks)),
    ):
        for k in np.random.default_rng(1).permutation(len(cases))[:SAMPLED]:
            name, model, data, _ = cases[k]
            fresh, start = slt.StanModel.from_settings(**model.settings()), processor_seconds()
            spent.clear()
            with contextlib.suppress(slt.StanError):
                slt.sample(fresh, data, seed=1, engine="stanli", timeout=10)
                results.append((name, sum(spent), processor_seconds() - start))
    checks, calls = (np.array([result[k] for result in results]) for k in (1, 2))
    is_over = (checks > 0.3) & (checks > 0.1 * calls)
    header("fits", "median check, s", "median share", "over both 0.3 s and 10%")
    row(len(results), np.median(checks), np.median(checks / calls), int(is_over.sum()))
    for name, check, call in np.array(results, object)[is_over]:
        print(f"{name}: {check:.2f} of {call:.2f} s")


PARTS = (gradients, overhead)
