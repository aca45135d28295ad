"""What the families' priors and pointwise log likelihoods share."""

import functools
import hashlib
from collections.abc import Callable, Iterator

from slt_stan.core import BLOCK_VALUES, Array
from slt_stan.dataset import Dataset, Table
from slt_stan.engines.source import Source
from slt_stan.posterior.observations import Arrays
from slt_stan.split import slicing


@functools.cache
def prior_of(source: Source) -> Source:
    """Return the prior of a program whose model block uses inv_temp for the likelihood alone."""
    program = source.without("generated quantities").parse()
    model = tuple(stmt for stmt in program.block("model") if "inv_temp" not in stmt.reads())
    derived = slicing.only(program.block("transformed parameters"), [], slicing.reads(model))
    return source.rewritten(
        program.with_blocks({"transformed parameters": derived, "model": model})
    )


def count_draws(variables: Arrays) -> int:
    """Return the length of the first axis, which a fit's variables share."""
    return len(next(iter(variables.values())))


def as_one_draw(values: Arrays) -> dict[str, Array]:
    """Return one value of each variable, such as a truth's, with a first axis for the draws."""
    return {name: value[None] for name, value in values.items()}


def in_blocks(n: int, variables: Arrays, log_lik_of: Callable[[slice], Array]) -> Iterator[Array]:
    """Yield `log_lik_of` the n rows, so few at a time that memory stays bounded."""
    rows = max(1, BLOCK_VALUES // count_draws(variables))
    return (log_lik_of(slice(first, first + rows)) for first in range(0, n, rows))


def values_of(new_data: Dataset | None, *fitted: Table) -> list[Array]:
    """Return the tables' values, or those of the same variables and columns in new data."""
    if new_data is None:
        return [table.values for table in fitted]
    new = new_data.tables(*(table.name for table in fitted))
    return [table.ordered_like(old) for table, old in zip(new, fitted, strict=True)]


def digest(weights: Array) -> str:
    """Return `Observations.used` for rows with frequency weights."""
    return hashlib.sha256(weights.tobytes()).hexdigest() if (weights != 1).any() else ""
