"""How often is `choose_size` right? SEEDS is a range such as 1000-1049, and CASES picks the rows.

If STORE names a file, each data set's free energies and BICs are kept there, so that a run can be
resumed. With BEYOND=3, sizes up to three beyond the truth are tried, and the size does not grow by
itself.
"""

import json
import math
import os
from pathlib import Path

import numpy as np

import slt_stan as slt
from benchmarks.common import header, is_wanted, row
from benchmarks.size_designs import DESIGNS, simulated

STORE = Path(os.environ.get("STORE", os.devnull))
OTHER_PRIORS = {
    "uniform": lambda size: 0,
    "geometric(½)": lambda size: size * math.log(2),
    "Poisson(1)": lambda size: math.lgamma(size + 1),
}


def cases():
    """Data sets take the true sizes 1 to 4 in turn. The published design has twice the seeds."""
    first, last = map(int, os.environ.get("SEEDS", "1000-1049").split("-"))
    for name in DESIGNS:
        is_published = name == "Drton and Plummer"
        for is_clear in (False,) if is_published else (True, False):
            label = name if is_published else f"{name}, {'clear' if is_clear else 'weak'}"
            seeds = range(first, first + (last + 1 - first) * (2 if is_published else 1))
            yield label, [(name, 4 if is_published else 1 + s % 4, is_clear, s) for s in seeds]


def fitted(name, size, is_clear, seed):
    family, beyond = DESIGNS[name][0], int(os.environ.get("BEYOND", 0))
    smallest = int(name not in ("ranks", "factors", "units"))
    found = slt.choose_size(
        family,
        simulated(name, size, is_clear, seed),
        range(smallest, min(size + beyond, 6 if name == "ranks" else 7) + 1) if beyond else None,
        seed=seed,
        parallel_chains=1,
    )
    columns = ["size", "free_energy", "free_energy_mcse", "probability", "bic", "warnings"]
    return found.table.reset_index()[columns].to_dict("list")


def stored():
    lines = STORE.read_text().splitlines() if STORE.exists() else []
    return {tuple(case): table for case, table in map(json.loads, lines)}


def choices(table):
    sizes, energies = np.array(table["size"]), np.array(table["free_energy"])
    scores = [-np.array(table["probability"]), table["bic"]]
    scores += [energies + list(map(cost, sizes)) for cost in OTHER_PRIORS.values()]
    return [sizes[np.nanargmin(score)] for score in scores]


def true_size():
    """A cell counts the sizes that were too small, right, and too large."""
    header("truth", "`choose_size`", "BIC", *OTHER_PRIORS)
    known = stored()
    for label, wanted in cases():
        if not is_wanted(label):
            continue
        for case in (case for case in wanted if case not in known):
            known[case] = fitted(*case)
            with STORE.open("a") as file:
                print(json.dumps([case, known[case]]), file=file)
        signs = np.sign([np.subtract(choices(known[case]), case[1]) for case in wanted])
        counts = np.array([(signs == sign).sum(axis=0) for sign in (-1, 0, 1)])
        row(label, *(f"{small} / **{right}** / {large}" for small, right, large in counts.T))


PARTS = (true_size,)
