"""Generated programs with exact answers, end to end. SEEDS=0:50 runs a part of them."""

import collections
import functools
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np

import slt_stan as slt
from benchmarks.common import header, in_parallel, row
from tests.generated import hypotheses, judging, procedures, spellings, truncations
from tests.helpers import refusing_to_compile


def _seeds(default):
    return range(*map(int, os.environ.get("SEEDS", default).split(":")))


def _run(seed):
    """(the kind of model, the miss, its MCSE, the first warning or the error)."""
    case = spellings.case(seed)
    kind = case.model.kind
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            model = judging.opened(case, Path(folder))
            judging.require_exact_densities(case, model)
            found = slt.free_energy(model, case.data, seed=seed, parallel_chains=1)
        except Exception as error:
            return kind, np.nan, np.nan, f"{type(error).__name__}: {error}"
    return kind, found.value - case.model.free_energy(), found.mcse, "".join(found.warnings[:1])


def _run_fit(criterion, seed):
    """As `_run`, for "wbic" or "loo" from a fit at its defaults."""
    case = spellings.case(seed)
    options = {"inv_temp": "wbic" if criterion == "wbic" else 1, "parallel_chains": 1}
    with tempfile.TemporaryDirectory() as folder:
        try:
            fit = slt.sample(judging.opened(case, Path(folder)), case.data, seed=seed, **options)
            found = getattr(slt, criterion)(fit)
        except Exception as error:
            return case.model.kind, np.nan, np.nan, f"{type(error).__name__}: {error}"
    miss = found.value - getattr(case.model, criterion)()
    return case.model.kind, miss, found.mcse, "".join(found.warnings[:1])


def _estimate(case, seed, exact, error=0.0, given=()):
    """(the miss, its MCSE, the first warning or the error) under the `given` hypotheses."""
    try:
        model = slt.StanModel(case.text, observed="y").given(*given)
        found = slt.free_energy(model, case.data, seed=seed, parallel_chains=1)
    except (slt.InputError, slt.StanError) as why:
        return np.nan, np.nan, f"{type(why).__name__}: {why}"
    return found.value - exact, np.hypot(found.mcse, error), "".join(found.warnings[:1])


def _run_truncation(seed):
    case = truncations.case(seed)
    return case.family, *_estimate(case, seed, case.free_energy())


def _run_hypotheses(seed):
    case = hypotheses.case(seed)
    exact, error = case.free_energy()
    outcome = _estimate(case, seed, exact, error, case.hypotheses)
    return "possible" if np.isfinite(exact) else "impossible", *outcome


def _run_procedure(seed):
    procedure = procedures.procedure(seed)

    def verdict_of(judge):
        try:
            with refusing_to_compile():
                return judge(procedure)
        except Exception as error:
            said = " ".join(str(error).split())[:300]
            print(f"seed {seed}, {judge.__name__}: {said}", flush=True)
            return "WRONG" if isinstance(error, AssertionError) else "FAILED"

    reference = verdict_of(judging.judge_reference)
    is_fitted = reference not in ("right", "refused") or seed % 5 == 0
    return reference, verdict_of(judging.judge_procedure) if is_fitted else "not tried"


def free_energies():
    _tabulate(_run, _seeds("1000:1500"))


def wbic():
    _tabulate(functools.partial(_run_fit, "wbic"), _seeds("1000:1500"))


def loo():
    _tabulate(functools.partial(_run_fit, "loo"), _seeds("1000:1500"))


def truncated():
    _tabulate(_run_truncation, _seeds("1000:1200"))


def under_hypotheses():
    _tabulate(_run_hypotheses, _seeds("1000:1200"))


def procedural():
    """Random procedures beside their Python: the reference density, and then a short fit.

    The fit is made wherever the reference is at fault, and for a fifth of the others.
    """
    counts = collections.Counter(in_parallel(_run_procedure, _seeds("1000:6000")))
    header("reference", "fit", "programs")
    for verdicts, count in counts.most_common():
        row(*verdicts, count)


def _tabulate(run, seeds):
    results, counts = in_parallel(run, seeds), collections.defaultdict(collections.Counter)
    for seed, (kind, miss, mcse, said) in zip(seeds, results, strict=True):
        is_wrong = abs(miss) > max(5 * mcse, 0.1)
        outcomes = {
            "programs": True,
            "within 2 MCSE": abs(miss) <= 2 * mcse,
            "right, and warned": abs(miss) >= 0 and not is_wrong and bool(said),
            "wrong, and warned": is_wrong and bool(said),
            "silently wrong": is_wrong and not said,
            "failed": bool(np.isnan(miss)),
        }
        for name in (kind, "all"):
            counts[name].update({key: int(holds) for key, holds in outcomes.items()})
        if said or is_wrong:
            print(f"seed {seed}, {kind}: {miss:+.3f} ± {mcse:.3f} {said[:150]!r}")
    header("model", *counts["all"])
    for kind in sorted(counts, key=lambda kind: (kind == "all", kind)):
        row(kind, *counts[kind].values())


PARTS = (free_energies, wbic, loo, truncated, under_hypotheses, procedural)
