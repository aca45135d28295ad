"""Which maxima of a normal mixture's likelihood are artefacts of its being unbounded.

A component can shrink onto a point, where the likelihood is infinite. Short of that, it can sit on
a few observations that lie close by chance: a spurious maximum (McLachlan and Peel 2000, Finite
Mixture Models, section 3.10). Any large sample has many, and BIC would take them for clusters.
"""

import math

import numpy as np

from slt_stan.core import Array
from slt_stan.families.densities.latent import Latent
from slt_stan.families.densities.layout import Raw
from slt_stan.families.densities.missing import WithGaps
from slt_stan.families.densities.normal import SMALLEST_VARIANCE, Normal

# A component is narrow if, in some direction, it has under this share of the components' pooled
# variance. That is a tenth of their sd.
_NARROW = 0.01
_POINT = 10 * SMALLEST_VARIANCE  # a variance that cannot be told from zero
_SHARED_AWAY = 0.1  # of one observation, which other components may hold of those that it needs
_MOST_MEMBERS = 0.5  # a component that keeps this share of its members when widened stands apart


def has_collapsed(density: Latent, position: Array) -> bool:
    """Tell whether a component has shrunk to a point, or has too few members for its variances."""
    normal = density.find_normal()
    if normal is None:
        return False
    log_variance = normal.log_variance(density.layout.split(position[None]))
    if log_variance.min() < math.log(_POINT):
        return True
    if normal.n_variances == 1:
        return False
    sums = density.memberships(position[None]) * density.rows.counts @ density.rows.features
    fewest = min(
        part.count_values(part_sums).min()
        for part, part_sums in density.emission.each(sums)
        if isinstance(part, Normal | WithGaps)
    )
    return bool(fewest < _count_points_in_a_plane(normal) + 1 - _SHARED_AWAY)


def is_spurious(density: Latent, position: Array) -> bool:
    """Tell whether a narrow component gains no more than chance allows.

    One that stands apart is real, since it would keep most of its members at the usual width.
    """
    normal = density.find_normal()
    if normal is None or normal.n_variances == 1:
        return False
    raw = density.layout.split(position[None])
    people = density.memberships(position[None])[0] * density.rows.counts
    root = normal.root(raw)[0]
    inverse = np.linalg.inv(root)
    covariances = inverse.mT @ inverse
    pooled = np.average(covariances, axis=0, weights=people.sum(axis=1))
    widths = 1 / np.linalg.eigvalsh(root.mT @ pooled @ root)  # over the pooled variance
    narrowest, widest = widths[:, -1], widths[:, 0]
    # The best of the n^d planes through d observations gains about d log n, and the component's
    # other parameters up to a nat each. Two more log n cover the spread of that.
    n_parameters = density.layout.parts(position[None]).shape[2]
    in_a_plane = _count_points_in_a_plane(normal)
    by_chance = (in_a_plane + 2) * math.log(people.sum()) + n_parameters
    for component in np.flatnonzero(narrowest < _NARROW):
        has_fewest = people[component].sum() < in_a_plane + 2 - _SHARED_AWAY
        if has_fewest and narrowest[component] < _NARROW * widest[component]:
            return True  # outliers that line up: its width is one chance distance between them
        widened = _widen(density, raw, int(component), normal.fit_variances(pooled))
        shares = density.memberships(widened)[0, component]
        members = people[component]
        if members.sum() < 2 * in_a_plane - _SHARED_AWAY:
            # So few are flat in some direction wherever they lie. Only their distance can count.
            evidence = -members @ np.log(np.maximum(1 - shares, np.finfo(float).eps))
        elif np.average(shares, weights=members) < _MOST_MEMBERS:
            # A streak may keep its length, or an outlier at its end would count for its narrowness.
            variances = normal.fit_variances(pooled + covariances[component])
            as_long = _widen(density, raw, int(component), variances)
            narrow, *wide = density.log_lik(np.vstack([position, widened, as_long]))
            evidence = narrow - max(wide)
        else:
            continue
        if evidence < by_chance:
            return True
    return False


def _widen(density: Latent, raw: Raw, component: int, variances: Raw) -> Array:
    """Return the one point of `raw` as (1, coordinate), with these variances for one component."""
    changed = {name: values.copy() for name, values in raw.items()}
    for name, values in variances.items():
        changed[name][0, component] = values
    return density.layout.join(changed)


def _count_points_in_a_plane(normal: Normal) -> int:
    """Return how many observations a component can always fit with a variance of zero."""
    return len(normal.mean_centre) if normal.is_full else 1
