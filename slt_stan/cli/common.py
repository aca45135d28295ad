"""What the commands share: their flags, and their printing."""

import json
import re
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from slt_stan.report import format_warning

if TYPE_CHECKING:
    import pandas as pd

SAMPLER_FLAGS = (
    "engine",
    "chains",
    "iter_warmup",
    "iter_sampling",
    "adapt_delta",
    "max_treedepth",
)
EVIDENCE_FLAGS = ("method", "fraction", "precision", "max_draws")

_KEYWORD = re.compile(
    r"\b(fraction|method|sampler|engine|criterion|covariance|noise_prior|whiten|bias)="
    r'(?!"variance")(?:True|"([a-z_]+)"|([0-9.]*[0-9]))?'  # the RLCT's method has no flag
)
_BARE = re.compile(
    r"(?<![\w'-])(?:(adapt_delta|iter_warmup|iter_sampling|max_draws|max_treedepth)\b"
    r"|(likelihood|prior|log_lik|inv_temp)=(?=[ .,]))"
)


def as_flags(message: str) -> str:
    """With a remedy's Python keywords as the command takes them."""
    for pattern in (_KEYWORD, _BARE):
        message = pattern.sub(
            lambda found: f"--{' '.join(filter(None, found.groups()))}".replace("_", "-"), message
        )
    return message


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def warn(warnings: Iterable[str]) -> None:
    for text in warnings:
        print(format_warning(as_flags(text)), file=sys.stderr)


def unsaid(warnings: Iterable[str], table: "pd.DataFrame") -> list[str]:
    """Return the warnings that no row of a printed table has."""
    said = {text for cell in table["warnings"] for text in cell.splitlines()}
    return [text for text in warnings if text not in said]


def print_json(content: Any) -> None:
    # JSON has no NaN or infinity; they become null.
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2))


def json_rows(table: "pd.DataFrame") -> list[dict[str, Any]]:
    """Each with its warnings as a list."""
    return [row | {"warnings": row["warnings"].splitlines()} for row in table.to_dict("records")]


def print_ranking(args: Namespace, table: "pd.DataFrame", title: str, unit: str) -> None:
    if args.json:
        print_json(
            json_rows(table.rename_axis("model" if unit == "model" else "size").reset_index())
        )
    else:
        table.index.name = unit
        print(title, table.without_warnings(), sep="\n")
    warn(table.notes())
