"""What a built-in family does with the keys of its data, and with their rows' labels."""

import re
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from slt_stan.dataset import Dataset, row_labels
from slt_stan.doubts import Code, Doubt, Doubts
from slt_stan.families import answers, covariates
from slt_stan.posterior.observations import OBSERVATION
from slt_stan.results import InputError

if TYPE_CHECKING:
    from slt_stan.families.base import BuiltIn

_STORED_KEYS = (answers.LEVELS, covariates.LEVELS)  # that a fit adds to its data

# Other programs' words. A key is matched in lower case, with only its letters.
_WEIGHTS = (
    r"(sample|sampling|case|obs|observation|row|survey|design|freq|frequency|prior|[afp])weights?"
    r"|weights|wts|freqs?|frequency|frequencies|ncases|repeats|multiplicity"
)
_MAYBE_WEIGHTS = r"weight|w|wt|wgt|counts?|n"  # in a whole table, these are often measurements
# A name such as pspwght or birth_wt. A survey's own words, or a mean of 1, tell which kind it is.
_ANY_WEIGHT = r".*(weight|wght|wgt).*|wt.*|.*wts?"
_OF_SURVEYS = (
    r"svy|surv|sa?mpl?|design|strat|psp|rak(e|ing)|calib|ipt?w|prob|freq|panel|xsec|^wt(mec|int|ss)"
    r"|^(an|d|p|per|pers|person|hh|fin|final|pop|rep|llcp)(weight|wght|wgt|wt)[sp]?$"
)
_MOST_CELLS = 10  # of all possible answers for each row: people would then repeat some by chance
_SCALED_MEAN = 0.02  # how near to 1 the mean of weights is, if they were scaled to add up to n
_MOST_NAMED = 8  # keys in a message
_COVARIATES = r"covariates?|predictors?|regressors?|concomitants?|exog"
_SYNONYMS = {
    "exposure": (
        r"(log)?(expos(ure)?s?|offsets?)|(person|patient)(years|time)|(time)?atrisk",
        "Give it as 'exposure', and not as its log.",
    ),
    "sequence": (
        r"(seq|sequence|series)?(lengths?|lens)|(seqs?|sequences?|series)(ids?)?|ntimes",
        "Give 'sequence', a label for each row; from lengths, that is "
        "numpy.repeat(range(len(lengths)), lengths).",
    ),
    "x": (_COVARIATES, "Give all inputs as the columns of 'x'."),
}


def check(model: "BuiltIn", data: Dataset) -> Doubts:
    """Refuse keys that are plainly meant to change the model, and doubt any other unread ones."""
    known = model.data_keys
    require_no_change(model, data)
    _require_one_role(data, known)
    unread = [key for key in data if key not in (*known, *_STORED_KEYS)]
    return _doubt_unread(model, unread, known) + _doubt_frequencies(data, known)


def require_no_change(model: "BuiltIn", data: Dataset) -> None:
    """Raise if the data have a key that the model ignores, though it is meant for the model."""
    known = model.data_keys
    for key in data:
        remedy = "" if key in known else _find_remedy(key, data, known)
        if remedy:
            raise InputError(
                f"{type(model).__name__} does not read the data key {key!r}, and would give the "
                f"result without it. {remedy} If it is not meant for the model, remove it."
            )


def _require_one_role(data: Dataset, known: Sequence[str]) -> None:
    """Raise if a column of y is also given under another key."""
    y = data[known[0]]
    if not isinstance(y, pd.DataFrame) or not y.columns.is_unique:
        return
    for key in {"weights", "covariates", "exposure", "sequence"}.intersection(known, data):
        value = data[key]
        if isinstance(value, pd.Series | pd.DataFrame):
            for name, column in pd.DataFrame(value).items():
                if isinstance(name, str) and name in y and y[name].equals(column):
                    raise InputError(
                        f"The column {name!r} is in both 'y' and {key!r}. Leave it out of one."
                    )


def _doubt_frequencies(data: Dataset, known: Sequence[str]) -> Doubts:
    """Return a doubt if y has a column of counts, and no two rows have the same answers."""
    y = data[known[0]]
    if "weights" in data or "weights" not in known or not isinstance(y, pd.DataFrame):
        return ()
    for name in y.columns[y.dtypes.map(pd.api.types.is_integer_dtype).to_numpy(bool)]:
        is_named = re.fullmatch(f"{_WEIGHTS}|counts?|n", _keep_letters(name))
        rest = y.drop(columns=name)
        is_coarse = rest.shape[1] > 1 and _count_cells(rest) <= _MOST_CELLS * len(y)
        if is_named and is_coarse and not rest.duplicated().any():
            return (
                Doubt(
                    Code.FREQUENCY_TABLE,
                    f"y looks like a frequency table, and its column {name!r} was taken as an "
                    "item. If that counts the people in each row, move it to the data key "
                    "'weights'.",
                ),
            )
    return ()


def _count_cells(table: pd.DataFrame) -> float:
    """Return how many different rows the columns' values could make."""
    return float(table.nunique().astype(float).prod())


def _keep_letters(name: Any) -> str:
    """Return a name in lower case, with only its letters."""
    return re.sub("[^a-z]", "", str(name).lower())


def _find_remedy(key: Any, data: Dataset, known: Sequence[str]) -> str:
    """Return the remedy for an unread key that is plainly meant for the model, or else nothing."""
    word, value = _keep_letters(key), data[key]
    for name, (pattern, remedy) in _SYNONYMS.items():
        if name in known and (name == "x" or name not in data) and re.fullmatch(pattern, word):
            return remedy
    if isinstance(value, Mapping):
        value = list(value.values()) if all(map(np.isscalar, value.values())) else None
    if not (np.iterable(value) and isinstance(value, Sized)) or isinstance(value, str):
        return ""
    y = data[known[0]]
    if isinstance(y, Mapping):
        y = pd.DataFrame(y)
    if len(value) != len(y):
        return ""
    if _is_weights(word, value) or (re.fullmatch(_MAYBE_WEIGHTS, word) and not data.is_frame):
        remedy = (
            "If it counts the people in each row, give it as 'weights'. Sampling weights cannot "
            "be used."
            if "weights" in known
            else "Each row counts once, so repeat those of a frequency table, as in "
            "frame.loc[frame.index.repeat(counts)]; other weights need a StanModel."
        )
        return remedy if np.any(np.asarray(value, dtype=object) != 1) else ""
    if re.fullmatch(_COVARIATES, word):
        if "covariates" in known:
            return "Give all that predict the class as the columns of 'covariates'."
        return "It has no covariates; a model with them needs a StanModel."
    if "x" in known and re.fullmatch("offsets?", word):
        return "Subtract the offset from 'y', if it adds to the mean."
    return ""


def _is_weights(word: str, value: Any) -> bool:
    """Tell whether a key's letters, and its values, show that it holds weights."""
    if re.fullmatch(_WEIGHTS, word):
        return True
    if not re.fullmatch(_ANY_WEIGHT, word):
        return False
    try:
        numbers = pd.Series(np.asarray(value, dtype=float))
    except (TypeError, ValueError):
        return False
    is_scaled = abs(numbers.mean() - 1) < _SCALED_MEAN
    return bool(numbers.min() >= 0 and (is_scaled or re.search(_OF_SURVEYS, word)))


def _doubt_unread(model: Any, keys: list[Any], known: Sequence[str]) -> Doubts:
    """Return a doubt that names the keys which the model does not read, if there are any."""
    if not keys:
        return ()
    name = type(model).__name__
    more = f" and {len(keys) - _MOST_NAMED} more" if len(keys) > _MOST_NAMED else ""
    settings = [key for key in keys if key in model.settings()]
    return (
        Doubt(
            Code.UNREAD_KEY,
            f"{name} reads only {', '.join(map(repr, known))}, so the data's "
            f"{', '.join(map(repr, keys[:_MOST_NAMED]))}{more} had no effect. "
            + (
                f"Give {settings[0]} as a keyword of {name}."
                if settings
                else "If that is as meant, leave out such keys."
            ),
        ),
    )


def find_row_labels(model: "BuiltIn", data: Dataset) -> dict[str, Any]:
    """Return the first pandas index among the data, as the coordinate of the observations."""
    values = (data[key] for key in model.data_keys if key in data)
    frames = (pd.DataFrame(value) if isinstance(value, Mapping) else value for value in values)
    for frame in frames:
        labels = row_labels(frame)
        if labels is not None:
            return {OBSERVATION: labels}
    return {}
