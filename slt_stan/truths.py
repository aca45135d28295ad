"""True models. Each has `simulate(n, seed)`, which gives `(data, true_log_lik)`."""

import importlib
from typing import Any

from slt_stan.catalogue import FAMILIES, MODEL_HOMES

__all__ = sorted(f"{family.name}Truth" for family in FAMILIES)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(MODEL_HOMES[name.removesuffix("Truth")]), name)


def __dir__() -> list[str]:
    return __all__
