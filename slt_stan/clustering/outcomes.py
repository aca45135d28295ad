"""Each class's mean of variables that had no part in finding the classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from slt_stan import dataset, resources
from slt_stan.clustering import aligning, summary
from slt_stan.core import Array, outcomes
from slt_stan.results import InputError

MAX_LEVELS = 50
_MOST_DRAWS = 600
_FEWEST_PEOPLE = 2  # in a class, for any scatter to be seen


def table(
    draws: aligning.Aligned, values: Any, weights: pd.Series, items: pd.Index
) -> pd.DataFrame:
    """Each draw of the classes gives means and their sampling covariance, which Rubin's rule joins.
    The outcome never feeds back into the classes."""
    twin = aligning.twin_of(posterior := draws.fit.posterior())
    fitted = {*items, *posterior.observations.coords.get("covariate_column", ())}
    stride = -(-draws.positions[..., 0].size // _MOST_DRAWS)
    positions, parts = draws.positions[:, ::stride], {}
    for name, column in _for_rows(values, weights.index).items():
        if isinstance(name, str) and name in fitted:
            raise InputError(
                f"{name!r} had a part in finding the classes, so it is no outcome. For its mean in "
                "each class, average it with that class's memberships as weights."
            )
        is_seen = column.notna().to_numpy() & (weights.to_numpy() > 0)
        labels, y = _as_numbers(name, column[is_seen])
        rows, counts = twin.rows.of_observation[is_seen], weights.to_numpy()[is_seen]

        def memberships(rows: Array = rows) -> Iterator[Array]:
            return (twin.memberships(x[None])[0].T[rows] for x in np.concatenate(positions))

        with resources.one_thread():
            _require_people(name, np.median([counts @ each for each in memberships()], axis=0))
            found = [outcomes.class_means(each, y, counts) for each in memberships()]
        means, covariances = map(np.array, zip(*found, strict=True))
        for k, label in enumerate(labels):
            by_chain = means[:, k].reshape(*positions.shape[:2], -1)
            parts[label] = _joined(by_chain, covariances[:, k].mean(axis=0))
    return pd.concat(parts, names=["outcome", summary.COMPONENT])


def _joined(means: Array, within: Array) -> pd.DataFrame:
    """From (chain, draw, class), and the mean sampling covariance."""
    flat = np.concatenate(means)
    mean, covariance = flat.mean(axis=0), within + np.atleast_2d(np.cov(flat.T))
    sd = np.sqrt(np.diag(covariance))
    columns = {
        "mean": mean,
        "mcse": list(map(summary.error_of, means.transpose(2, 0, 1))),
        "sd": sd,
    }
    columns |= {name: mean + ndtri(level) * sd for name, level in summary.INTERVAL.items()}
    columns["p_equal"] = outcomes.p_of_equality(mean, covariance)
    return pd.DataFrame(columns, range(1, len(mean) + 1))


def _for_rows(values: Any, rows: pd.Index) -> pd.DataFrame:
    if isinstance(values, pd.Series):
        values = values.to_frame("outcome" if values.name is None else values.name)
    elif not isinstance(values, pd.DataFrame | Mapping) and np.ndim(values) == 1:
        values = {"outcome": values}
    is_labelled = isinstance(values, pd.DataFrame) or (
        isinstance(values, Mapping) and any(isinstance(v, pd.Series) for v in values.values())
    )
    try:
        frame = pd.DataFrame(values).infer_objects()
    except (TypeError, ValueError):
        frame = pd.DataFrame()
    if frame.empty or frame.columns.has_duplicates:
        raise InputError("Give the outcome as a column, or as a table of differently named ones.")
    # Rows 0, 1, 2 and so on may be those of a plain array, and so name nobody in the frame.
    is_plain = rows.equals(pd.RangeIndex(len(rows)))
    if is_labelled and not is_plain and frame.index.is_unique and rows.isin(frame.index).all():
        return frame.loc[rows]
    if len(frame) != len(rows):
        raise InputError(
            f"The outcome has {len(frame)} rows, and the fitted data have {len(rows)}. Give a "
            "value for each, with a gap where it is unknown."
        )
    if is_labelled:
        dataset.require_same_rows("the fitted data", rows.to_series(), "the outcome", frame)
    return frame


def _as_numbers(name: Any, column: pd.Series) -> tuple[list[str], Array]:
    """Words and categories become a flag for each answer, whose mean is that answer's share."""
    if (count := column.nunique()) < 2:
        raise InputError(f"The outcome {name!r} has fewer than two different values.")
    if column.dtype.kind in "biuf":
        if not np.isfinite(y := column.to_numpy(float)).all():
            raise InputError(f"The outcome {name!r} has an infinite value.")
        return [str(name)], y[:, None]
    if count > MAX_LEVELS:
        raise InputError(
            f"The outcome {name!r} is not all numbers, and has {count} different answers; the "
            f"limit is {MAX_LEVELS}. Make it numeric, or merge some answers."
        )
    flags = pd.get_dummies(column.astype("category").cat.remove_unused_categories())
    return [f"{name}: {answer}" for answer in flags], flags.to_numpy(float)


def _require_people(name: Any, people: Array) -> None:
    if people.min() < _FEWEST_PEOPLE:
        raise InputError(
            f"Component {people.argmin() + 1} has only about {people.min():.1f} observations whose "
            f"{name!r} is known, too few for a mean and its error. Use a smaller size."
        )
