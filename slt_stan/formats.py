"""The formats of stored fits, ladders and studies, and how older files are brought up to date.

A stored file means what it meant when it was written. So whatever an older one omits is filled in
here, with the value that it then had, and no other module needs to know of older files.
"""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.results import InputError

FIT, LADDER, STUDY = 1, 2, 1
LOCALISED_FIT = 2  # so that a version which knows of no localiser refuses such a fit too

# The one warning stored without a code that the estimators must know, since it can become moot.
_LATENT_WARNING = "There is a latent parameter for each observation"

_OF_NORMAL_ITEMS = {
    "variance": "separate",
    "noise_sd": None,
    "mean_prior": None,
    "noise_prior": None,
    "transform": None,
}
# Each setting's value in a file that does not name it. These never follow a change of the defaults.
# A new setting is listed with the value under which the family behaves as it did before.
UNNAMED_SETTINGS: dict[str, dict[str, Any]] = {
    "ExpNetwork": {"units": 2, "ordered": True, "bound": 10, "noise_sd": 1},
    "FactorModel": {
        "mean": True,
        "mean_prior": None,
        "sd_prior": None,
        "loading_sd": 2.0,
        "ordinal": False,
    },
    "HiddenMarkov": {
        **_OF_NORMAL_ITEMS,
        "covariance": "diagonal",
        "concentration": 1.0,
        "kinds": None,
        "joined": None,
        "answer_concentration": 1.0,
        "rate_prior": None,
    },
    "LatentClass": {
        **_OF_NORMAL_ITEMS,
        "concentration": 1.0,
        "answer_concentration": 1.0,
        "kinds": None,
        "joined": None,
        "covariate_sd": 1.5,
        "rate_prior": None,
    },
    "NormalMixture": {
        **_OF_NORMAL_ITEMS,
        "covariance": "diagonal",
        "concentration": 1.0,
        "covariate_sd": 1.5,
    },
    "PoissonMixture": {"concentration": 1.0, "rate_prior": None, "covariate_sd": 1.5},
    "ReducedRank": {
        "noise_sd": None,
        "prior_sd": None,
        "whiten": False,
        "intercept": True,
        "intercept_prior": None,
        "noise_prior": None,
    },
    "TanhNetwork": {"bias": False, "noise_sd": None, "prior_sd": None},
}

# The editions of the families' defaults. A study that names none began under the first.
FIRST_DEFAULTS, DEFAULTS = 1, 2
# Those of the first that have changed.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "LatentClass": {"concentration": 1.0, "answer_concentration": 1.0},
    "NormalMixture": {"covariance": "diagonal", "noise_prior": "fixed"},
    "ReducedRank": {"whiten": False},
    "TanhNetwork": {"bias": False},
}


def require_readable(what: str, version: int, newest: int) -> None:
    """Raise if a later version of this package wrote the file. `what` names it in the error."""
    if version > newest:
        raise InputError(
            f"{what} has format {version}, and this slt_stan reads up to {newest}. "
            "Upgrade slt_stan."
        )


def encode_doubts(key: str, doubts: Sequence[Doubt]) -> dict[str, str]:
    """Return the attributes that store these doubts: their texts under `key`, and their codes."""
    return {key: json.dumps(doubts), f"{key}_codes": json.dumps([each.code for each in doubts])}


def decode_doubts(key: str, attrs: Mapping[Any, Any]) -> Doubts:
    """Return the doubts that `encode_doubts` stored, or that version 0.3 stored as text alone."""
    texts = json.loads(attrs.get(key, "[]"))
    stored_codes = dict(enumerate(json.loads(attrs.get(f"{key}_codes", "[]"))))
    known_codes = {code.value: code for code in Code}
    doubts = []
    for place, text in enumerate(texts):
        code = known_codes.get(stored_codes.get(place, ""), Code.UNKNOWN)
        if code == Code.UNKNOWN and text.startswith(_LATENT_WARNING):
            code = Code.LATENT_PARAMETERS
        doubts.append(Doubt(code, text))
    return tuple(doubts)


def complete_settings(model: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's stored settings, with those that did not exist when they were stored."""
    settings = {**UNNAMED_SETTINGS.get(model, {}), **stored}
    if model == "NormalMixture" and not (settings["noise_prior"] or settings["noise_sd"]):
        # Up to version 0.3, the prior that None stood for went by the covariance.
        settings["noise_prior"] = "learned" if settings["covariance"] == "full" else "fixed"
    return settings


def find_former_defaults(model: str, defaults: int) -> dict[str, Any]:
    """Return a model's settings under that edition of the defaults, where they have changed."""
    return _FORMER_DEFAULTS.get(model, {}) if defaults == FIRST_DEFAULTS else {}


def complete_ladder(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a ladder's stored attributes, with those that format 1 lacks."""
    if "method" in stored:
        return dict(stored)
    return {**stored, "method": "ladder", "fewest_rungs_for_slope": 3}


def find_study_choices(study: Mapping[str, Any]) -> dict[str, Any]:
    """Return the engine, and the method for any free energy, that a stored study keeps to."""
    only_choices = {"engine": "cmdstan"}  # of a study that names none
    if "free_energy" in study["quantities"]:
        only_choices["method"] = "ladder"
    return {name: study["options"].get(name, value) for name, value in only_choices.items()}


def compute_first_fingerprint(function: Callable[..., Any]) -> str:
    """Return the digest that version 0.1 stored for a study's function."""
    if isinstance(function, functools.partial):
        return compute_first_fingerprint(function.func) + repr((function.args, function.keywords))
    if not inspect.isfunction(function):
        return type(function).__qualname__
    try:
        # A lambda's source is its whole line, which may also hold the sizes and replicates.
        code = inspect.getsource(function) if function.__name__ != "<lambda>" else ""
    except OSError:
        code = ""
    compiled = function.__code__
    constants = [
        repr(value) for value in compiled.co_consts if isinstance(value, int | float | str)
    ]
    outer = inspect.getclosurevars(function)
    captured = {
        **outer.globals,
        **outer.nonlocals,
        **{str(k): value for k, value in enumerate(function.__defaults__ or ())},
    }
    plain = [
        (key, value) for key, value in captured.items() if isinstance(value, int | float | str)
    ]
    parts = ["".join(code.split()) or [compiled.co_names, constants], sorted(map(repr, plain))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
