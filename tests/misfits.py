"""Data that the plain form of a family can fit only with sizes to spare."""

import numpy as np
import pandas as pd

import slt_stan as slt

SKEWED = np.array([0.3, 0.9, 1.4, 1.9])  # thresholds, of which 62% of people are below the first


def copied_item(rng, n=500):
    """Two classes and eight yes-or-no items. The second copies the first 70% of the time."""
    y = rng.uniform(size=(n, 8)) < np.where(rng.uniform(size=(n, 1)) < 0.4, 0.8, 0.2)
    y[:, 1] = np.where(rng.uniform(size=n) < 0.7, y[:, 0], y[:, 1])
    return pd.DataFrame(y.astype(int), columns=list("abcdefgh"))


def lognormal(rng, n=300):
    """One cluster of one or two columns, whose logs have an sd from 0.7 to 1.2."""
    width = rng.integers(1, 3)
    z = np.sqrt(0.7) * rng.normal(size=(n, width)) + np.sqrt(0.3) * rng.normal(size=(n, 1))
    y = np.exp(rng.normal(0, 2, width) + rng.uniform(0.7, 1.2, width) * z)
    return pd.DataFrame(y, columns=["income", "wealth"][:width])


def correlated_rows(rng, n=200):
    """Independent rows of two columns that correlate 0.8."""
    return pd.DataFrame(rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], n), columns=[*"ab"])


def skewed_items(rng, n=500, loadings=((0.8,),) * 8):
    """Five-point items, of which half are skewed each way. By default, eight of one factor."""
    loadings = np.array(loadings)
    z = rng.normal(size=(n, loadings.shape[1])) @ loadings.T
    z += np.sqrt(1 - (loadings**2).sum(axis=1)) * rng.normal(size=z.shape)
    thresholds = [SKEWED if item % 2 else -SKEWED[::-1] for item in range(len(loadings))]
    return pd.DataFrame(1 + (z[..., None] > thresholds).sum(axis=2)).add_prefix("q")


# The family, the data, the true size, and the settings of the plain form.
MISFITS = {
    "an item copies another": (slt.LatentClass, copied_item, 2, {"joined": None}),
    "a lognormal cluster": (slt.NormalMixture, lognormal, 1, {"transform": None}),
    "correlated rows as a series": (
        slt.HiddenMarkov,
        correlated_rows,
        1,
        {"covariance": "diagonal"},
    ),
    "skewed five-point items": (slt.FactorModel, skewed_items, 1, {"ordinal": False}),
}
