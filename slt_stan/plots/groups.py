"""Where one model predicts better than another."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from slt_stan.estimators import Loss
from slt_stan.plots import text
from slt_stan.plots.common import STYLES, drop_line, prepare_panel
from slt_stan.results import InputError

_MOST_LABELS = 40  # with more groups than this, only those at the ends are named
_NAMED_AT_EACH_END = 3


def differences(losses: Mapping[Any, Loss], ax: Axes | None = None) -> Axes:
    """Where one model predicts better than another, by group or by observation.

    losses: two results of `loo` or `waic`, as {"a": one, "b": other}.
    """
    is_pair = isinstance(losses, Mapping) and len(losses) == 2
    if not is_pair or not all(isinstance(loss, Loss) for loss in losses.values()):
        raise InputError('Give two results of slt.loo or slt.waic, as {"a": one, "b": other}.')
    first, second = losses
    first_losses, second_losses = (
        pd.Series(loss.terms) if loss.by_group is None else loss.by_group["loss"]
        for loss in losses.values()
    )
    if (
        len(first_losses) != len(second_losses)
        or not first_losses.index.isin(second_losses.index).all()
    ):
        raise InputError("The two results are not for the same groups or observations.")
    gains = (second_losses - first_losses).sort_values()
    ax = prepare_panel(ax)
    places = np.arange(len(gains))
    ax.axhline(0, color="grey", linewidth=0.8)
    ax.plot(places, gains, **drop_line(STYLES[0], markersize=4))
    if len(gains) <= _MOST_LABELS:
        text.name_ticks(ax.xaxis, places, gains.index, rotation=90, fontsize="x-small")
    else:
        ax.set_xticks([])
        for place in (*places[:_NAMED_AT_EACH_END], *places[-_NAMED_AT_EACH_END:]):
            side = 1 if place < _NAMED_AT_EACH_END else -1
            text.annotate(
                ax,
                gains.index[place],
                (place, gains.iloc[place]),
                xytext=(6 * side, 0),
                textcoords="offset points",
                ha="left" if side > 0 else "right",
                va="center",
                fontsize="x-small",
            )
    error = gains.std() * np.sqrt(len(gains))
    text.label(
        ax,
        x=f"{gains.index.name or 'observation'}, in order of the difference",
        y=f"nats by which {first} predicts better",
        title=f"{first} against {second}: {gains.sum():+z.1f} ± {error:.1f} nats (SE)",
    )
    return ax
