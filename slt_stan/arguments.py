"""Checks of scalar arguments, with errors that name the argument."""

import math
import numbers
import secrets

from slt_stan.results import InputError

MAX_SEED = 2**32 - 1
_LONGEST_QUOTE = 80  # characters of a value that a message shows


def whole(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int, and raise unless it is a whole number within the limits."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not minimum <= int(value) <= maximum
    ):
        span = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise InputError(f"{name} must be a whole number, {span}; got {brief(value)}.")
    return int(value)


def positive(name: str, value: object) -> float:
    """Return `value` as a float, and raise unless it is positive and finite."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise InputError(f"{name} must be a positive, finite number; got {brief(value)}.")
    return float(value)


def finite(name: str, value: object) -> float:
    """Return `value` as a float, and raise unless it is a finite number."""
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number; got {brief(value)}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool, and raise unless it equals True or False."""
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise InputError(f"{name} must be True or False; got {brief(value)}.")
    return bool(value)


def brief(value: object) -> str:
    """Return `value` as text for a message. One that prints at length is named by its type."""
    text = repr(value)
    is_short = len(text) <= _LONGEST_QUOTE and "\n" not in text
    return text if is_short else f"a {type(value).__name__}"


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    """Return `value`, and raise unless it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(map(repr, choices))}; got {brief(value)}."
        )
    return value


def seed_or_random(seed: object) -> int:
    """Return the checked seed, or a random one for None."""
    if isinstance(seed, float) and seed.is_integer():  # as R passes a number
        seed = int(seed)
    return secrets.randbelow(MAX_SEED) if seed is None else whole("seed", seed, 0, MAX_SEED)
