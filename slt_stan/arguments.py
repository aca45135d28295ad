"""Checks of scalar arguments, with errors that name the argument."""

import math
import numbers
import secrets

from slt_stan.results import InputError

MAX_SEED = 2**32 - 1


def whole(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not minimum <= int(value) <= maximum
    ):
        span = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be a whole number, {span}; got {brief(value)}.")
    return int(value)


def positive(name: str, value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise InputError(f"{name} must be a positive, finite number; got {brief(value)}.")
    return float(value)


def finite(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {brief(value)}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise InputError(f"{name} must be True or False; got {brief(value)}.")
    return bool(value)


def brief(value: object) -> str:
    """For a message: a value that prints at length is named by its type."""
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"a {type(value).__name__}"


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(map(repr, choices))}; got {brief(value)}."
        )
    return value


def seed_or_random(seed: object) -> int:
    if isinstance(seed, float) and seed.is_integer():  # as R passes a number
        seed = int(seed)
    return secrets.randbelow(MAX_SEED) if seed is None else whole("seed", seed, 0, MAX_SEED)
