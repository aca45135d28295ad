"""Each is refused before anything compiles, in words that name the cause."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import slt_stan as slt

pytestmark = pytest.mark.usefixtures("no_compile")

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(8, 2)), columns=["u", "v"], index=range(10, 18))
Y = pd.DataFrame(RNG.normal(size=(8, 2)), columns=["p", "q"], index=X.index)
DATA = {"x": X, "y": Y}


def with_cell(value, dtype=object):
    frame = X.astype(dtype)
    frame.loc[13, "v"] = value
    return frame


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"x": with_cell(np.nan, float)}, "x, column 'v', row 13 is missing"),
        ({"x": with_cell(pd.NA, "Float64")}, "x, column 'v', row 13 is missing"),
        ({"x": with_cell(None)}, "x, column 'v', row 13 is missing"),
        ({"x": with_cell(np.inf, float)}, "row 13 is infinite"),
        ({"x": with_cell("1.5")}, "column 'v', row 13 is '1.5', which is not a number"),
        ({"x": np.ma.masked_greater(X.to_numpy(), 1)}, "is missing"),
        ({"x": X.to_numpy() * 1j}, "not a number"),
        ({"x": pd.date_range("2020", periods=8).to_numpy()}, "not a number"),
        ({"x": [[1, 2], [3]]}, "ragged"),
        ({"x": X[:5]}, "x has 5 rows but y has 8"),
        ({"x": X[::-1]}, "different orders"),
        ({"x": X.drop(11), "y": Y.drop(15)}, "different rows: only x has 15"),
        ({"x": X.drop(11).to_xarray()["u"], "y": Y.drop(15)}, "different rows"),
        ({"x": X[["u", "u"]]}, "'u' twice"),
        ({"x": X[[]]}, "at least one column"),
        ({"x": np.zeros((8, 2001))}, "limit is 2000"),
        ({"y": Y.assign(q=0.1)}, "y, column 'q' is constant"),
        ({"x": X[:2], "y": Y[:2]}, "n of 3 or more"),
    ],
)
def test_bad_data(changes, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.sample(slt.ReducedRank(1), DATA | changes, inv_temp="wbic")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(
            ({"inv_temp": value}, "inv_temp")
            for value in (0, -1, np.inf, np.nan, "hot", None, True)
        ),
        ({"seed": -1}, "seed"),
        ({"sampler": "gibbs"}, "sampler"),
        ({"chains": 0}, "chains"),
        ({"sampler": "nuts", "adapt_engaged": "no"}, "adapt_engaged must be True or False"),
        ({"sampler": "nuts", "inits": {"A": "high"}}, "must be a number"),
        *(
            ({"sampler": "nuts", "inv_metric": metric}, "inv_metric must be")
            for metric in (np.array([1, -1]), np.ones((2, 3)), {"metric": [1]}, np.ones((2, 2)))
        ),
        ({"draws": 10}, "Unknown option 'draws'"),
        ({"adapt_delta": 0.9}, 'sampler="nuts"'),
        ({"iter_sampling": 10**8, "chains": 1000}, "GB of memory"),
    ],
)
def test_bad_options(options, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        slt.sample(slt.ReducedRank(1), DATA, **options)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: slt.ReducedRank(-1), "rank"),
        (lambda: slt.ReducedRank(1.5), "rank"),
        (lambda: slt.ReducedRank(1, noise_sd=0), "noise_sd"),
        (lambda: slt.ReducedRank(1, noise_prior=3), "pair"),
        (lambda: slt.sample(slt.ReducedRank(1, noise_sd=[1, 2, 3]), DATA), "3 entries"),
        (lambda: slt.sample(slt.ReducedRank(1), {"x": X}), "no 'y'"),
        (lambda: slt.sample(slt.ReducedRank, DATA), "model must be"),
        (lambda: slt.sample(slt.ExpNetwork(), DATA), "one column"),
        (lambda: slt.sample(slt.ExpNetwork(), {"x": X["u"] * 100, "y": Y["p"]}), "overflows"),
        (lambda: slt.sample(slt.NormalMixture(3), {"y": [1, 1, 2, 2]}), "only 2 distinct"),
        (lambda: slt.sample(slt.NormalMixture(1), {"y": [1, 1, 1]}), "constant"),
        (lambda: slt.sample(slt.FactorModel(2), DATA), "too many"),
        (lambda: slt.sample(slt.FactorModel(1), {"y": Y.assign(p=3)}), "'p' is constant"),
        (lambda: slt.select({1: slt.ReducedRank(1), 2: slt.FactorModel(5)}, DATA), "too many"),
        (
            lambda: slt.select(
                {1: slt.ReducedRank(1), 2: slt.FactorModel(1)}, DATA, criterion="sbic"
            ),
            "one nested family",
        ),
        (lambda: slt.select([slt.ReducedRank(1)], DATA), "mapping"),
        (lambda: slt.select({1: slt.ReducedRank(1)}, DATA, criterion="aic"), "criterion"),
        (lambda: slt.free_energy(slt.ReducedRank(1), DATA, precision=0), "precision"),
        (lambda: slt.sample(xr.DataTree(X.to_xarray()), DATA), r"got a DataTree\.$"),
        (lambda: slt.wbic(np.zeros(3)), "from_log_lik"),
    ],
)
def test_bad_calls(call, complaint):
    with pytest.raises(slt.InputError, match=complaint):
        call()
