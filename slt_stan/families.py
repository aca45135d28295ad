"""The built-in families. This one list feeds the public names, `truths` and the command line.

It imports nothing, so that `slt-stan --help` answers at once.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Command:
    """How `slt-stan select` offers a family."""

    name: str
    help: str
    unit: str  # what a size counts
    sizes: Callable[[int, int], range]  # those tried by default, from the columns of x and of y
    # argparse's keywords for each flag. A flag's `dest` is a keyword of the family.
    flags: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    has_inputs: bool = False
    is_open_ended: bool = False  # whether a size beyond the default ones could fit better


@dataclass(frozen=True)
class Family:
    name: str  # of its class; the class of its truth adds "Truth"
    module: str  # in slt_stan.models
    command: Command | None = None


_NOISE_SD = {"--noise-sd": {"type": float, "metavar": "SD", "help": "if the noise is known"}}
_CONCENTRATION = {"--concentration": {"type": float, "help": "of the Dirichlet prior (default 1)"}}


def _up_to_ledermanns_bound(inputs: int, p: int) -> range:
    return range(math.ceil((2 * p + 1 - math.sqrt(8 * p + 1)) / 2) + 1)


FAMILIES = (
    Family(
        "ReducedRank",
        "reduced_rank",
        Command(
            "reduced-rank",
            "the rank of a regression",
            "rank",
            lambda inputs, outputs: range(min(inputs, outputs) + 1),
            {
                "--prior-sd": {
                    "type": float,
                    "metavar": "SD",
                    "help": "of the entries of A and B, in the data's units",
                },
                "--no-intercept": {
                    "dest": "intercept",
                    "action": "store_false",
                    "help": "fit no intercept",
                },
                **_NOISE_SD,
            },
            has_inputs=True,
        ),
    ),
    Family(
        "NormalMixture",
        "normal_mixture",
        Command(
            "normal-mixture",
            "the number of components",
            "components",
            lambda inputs, outputs: range(1, 5),
            {"--variance": {"choices": ["separate", "shared"]}, **_CONCENTRATION, **_NOISE_SD},
            is_open_ended=True,
        ),
    ),
    Family(
        "FactorModel",
        "factor_model",
        Command("factor", "the number of factors", "factors", _up_to_ledermanns_bound),
    ),
    Family("ExpNetwork", "exp_network"),
)

MODEL_HOMES = {
    "StanModel": "slt_stan.models.stan_model",
    **{family.name: f"slt_stan.models.{family.module}" for family in FAMILIES},
}
