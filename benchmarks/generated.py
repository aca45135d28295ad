"""Generated programs with exact answers, end to end. SEEDS=0:50 runs a part of them."""

import collections
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np

import slt_stan as slt
from benchmarks.common import header, in_parallel, row
from tests.generated import judging, spellings

SEEDS = range(*map(int, os.environ.get("SEEDS", "1000:1500").split(":")))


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


def free_energies():
    results, counts = in_parallel(_run, SEEDS), collections.defaultdict(collections.Counter)
    for seed, (kind, miss, mcse, said) in zip(SEEDS, results, strict=True):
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


PARTS = (free_energies,)
