"""Watanabe's two classic experiments, as studies."""

import math
from typing import Any

import pandas as pd

from slt_stan import arguments
from slt_stan.dataset import Dataset
from slt_stan.doubts import Code, Doubt
from slt_stan.families.exp_network import ExpNetwork, ExpNetworkTruth
from slt_stan.families.reduced_rank import ReducedRank, ReducedRankTruth
from slt_stan.results import Estimate, StanError
from slt_stan.selection.nested import add_theory
from slt_stan.selection.ranking import rank
from slt_stan.studies.run import study

__all__ = ["rank_selection", "training_errors"]

N_OBSERVATIONS, WIDTH, TRUE_RANK = 500, 6, 3
# The likelihood's constant, which the classic code leaves out of its WBIC.
OMITTED_CONSTANT = N_OBSERVATIONS * WIDTH / 2 * math.log(2 * math.pi)


def rank_selection(*, seed: int = 1, **options: Any) -> pd.DataFrame:
    """Choose among ranks 1 to 6 by WBIC, when the truth has rank 3 (Watanabe 2013, section 6).

    Returns a table like that of `select`. `options` go to `study`.
    """
    truth = ReducedRankTruth.random(WIDTH, WIDTH, TRUE_RANK, seed=arguments.seed_or_random(seed))
    models = {
        h: ReducedRank(h, noise_sd=0.1, prior_sd=10, intercept=False) for h in range(1, WIDTH + 1)
    }
    results = study(
        models,
        truth,
        sizes=N_OBSERVATIONS,
        replicates=1,
        quantities=["wbic", "rlct"],
        seed=seed,
        **options,
    )
    rows: dict[Any, dict[str, Estimate | float]] = {h: {} for h in models}
    for row in results.itertuples():
        if row.error:
            raise StanError(row.error)
        rows[row.model][row.quantity] = Estimate(
            row.value,
            row.mcse,
            tuple(Doubt(Code.UNKNOWN, text) for text in row.warnings.splitlines()),
        )
    table = rank(rows, "wbic")
    # The theory needs only the shape of the data.
    add_theory(table, models, Dataset(truth.simulate(N_OBSERVATIONS, 0).data), TRUE_RANK)
    return table


def training_errors(*, replicates: int = 10, seed: int = 1, **options: Any) -> pd.DataFrame:
    """Bt and Gt of two exponential units fitted to pure noise, at n = 10 to 20 (Watanabe 2009,
    example 7.1). Returns a table from `study`, to which `options` go."""
    return study(
        ExpNetwork(),
        ExpNetworkTruth(),
        sizes=range(10, 21),
        replicates=replicates,
        quantities="training_errors",
        seed=seed,
        **options,
    )
