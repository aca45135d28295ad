"""A family as version 0.1's docs told people to write one. It must keep working unchanged."""

import dataclasses
from pathlib import Path

from slt_stan.dataset import Dataset
from slt_stan.models import protocol
from slt_stan.models.protocol import OBSERVATION, Problem, Program, Variable
from slt_stan.stan.compiler import Source, packaged


@dataclasses.dataclass(frozen=True)
class Level:
    prior_sd: float = 2.0

    def __post_init__(self):
        protocol.store(self, prior_sd=protocol.checked_per_column("prior_sd", self.prior_sd))

    def settings(self):
        return dataclasses.asdict(self)

    def bind(self, data: Dataset):
        (y,) = data.tables("y")

        def log_lik(posterior, seed, new_data):
            (values,) = protocol.values_of(new_data, y)
            return protocol.in_blocks(
                len(values),
                posterior,
                lambda rows: protocol.normal_log_density(values[rows] - posterior["level"], 1).T,
            )

        return Problem(
            n=len(y.values),
            observed={"y": Variable((OBSERVATION,), y.values[:, 0])},
            covariates={},
            coords={},
            program=Program(
                Source("family.stan", Path(__file__).with_suffix(".stan").read_text()),
                {"n": len(y.values), "y": y.values[:, 0], "prior_sd": self.prior_sd},
                smooth_dimension=1,
            ),
            posterior=lambda output: {"level": Variable((), output["level"])},
            log_lik=log_lik,
            values_per_draw=1,
            warnings=("A caution of the family's own.",),
        )


@dataclasses.dataclass(frozen=True)
class OwnChain:
    """A family whose program samples by itself."""

    def settings(self):
        return {}

    def bind(self, data: Dataset):
        x, y = (table.values[:, 0] for table in data.tables("x", "y"))
        values = {"n": len(x), "H": 2, "x": x, "y": y, "bound": 10, "noise_sd": 1}
        return Problem(
            n=len(x),
            observed={"y": Variable((OBSERVATION,), y)},
            covariates={},
            coords={},
            program=Program(
                packaged("exp_network_metropolis.stan"),
                values | {"a_is_ordered": 1},
                whole_chain=True,
            ),
            posterior=lambda output: {"a": Variable(("unit",), output["a"])},
            log_lik=None,
            why_no_log_lik="It keeps no terms.",
        )
