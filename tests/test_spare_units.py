"""A network's spare units lie along thin ridges, which its chains must fill."""

import numpy as np
import pytest
from scipy.special import softmax

import slt_stan as slt
from slt_stan.dataset import Dataset
from tests.oracles import spare_unit

pytestmark = pytest.mark.usefixtures("interpreted")


@pytest.mark.parametrize(
    "settings",
    [{"bias": False}, {"bias": True}, {"bias": True, "noise_sd": [1, 2], "prior_sd": 0.7}],
)
def test_redrawing_the_units_keeps_the_tempered_posterior(settings):
    truth = slt.truths.TanhNetworkTruth([[2, 1], [-1, 0]], [[1, 0], [1, 2]], noise_sd=0.5)
    numpy_density = slt.TanhNetwork(2, **settings).bind(Dataset(truth.simulate(6, 1).data)).density
    rng, inv_temp = np.random.default_rng(1), 0.3
    prior = numpy_density.draw(300_000, rng)
    before = rng.choice(prior, 3000, p=softmax(inv_temp * numpy_density.likelihood(prior)[0]))
    after = numpy_density.refresh(before, inv_temp, rng)
    change = np.c_[
        after**2 - before**2,
        numpy_density.likelihood(after)[0] - numpy_density.likelihood(before)[0],
    ]
    assert (np.abs(change.mean(axis=0)) <= 4.5 * change.std(axis=0) / len(change) ** 0.5).all()
    assert (
        np.mean(numpy_density.layout.split(after)["b"] != numpy_density.layout.split(before)["b"])
        > 0.5
    )


@pytest.mark.full
def test_the_free_energy_has_no_bias():
    data = spare_unit.simulated(300, 1)
    exact, error = spare_unit.free_energy(data)
    runs = [slt.free_energy(spare_unit.MODEL, data, seed=seed) for seed in range(12)]
    values, errors = np.transpose([(found.value, found.mcse) for found in runs])
    assert abs(values.mean() - exact) < 3 * np.hypot(np.linalg.norm(errors) / len(runs), error)
