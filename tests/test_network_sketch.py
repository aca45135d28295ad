"""A network with many rows is steered by a sketch of them, which must change no answer."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import slt_stan as slt
from slt_stan.dataset import Dataset
from slt_stan.families.densities import sketch
from slt_stan.inference.labels import Labelled
from tests.helpers import assert_agrees


def guided(model, data):
    numpy_density = model.bind(Dataset(data)).density
    with np.errstate(all="ignore"):
        target, tops = Labelled(numpy_density, numpy_density.layout.dimension).find_optima(
            1, np.random.default_rng(1)
        )
    return numpy_density, target.model, tops[0]


@pytest.mark.parametrize(("inputs", "outputs", "noise"), [(1, 2, 0.5), (2, 1, 1e-4), (8, 1, 0.5)])
def test_a_guided_density_has_the_likelihood_of_all_the_rows(inputs, outputs, noise):
    rng = np.random.default_rng(inputs)
    a, b = rng.uniform(1, 2, (1, outputs)), rng.uniform(0.4, 0.8, (1, inputs))
    data = slt.truths.TanhNetworkTruth(a, b, noise_sd=noise).simulate(1100, seed=1).data
    numpy_density, near, top = guided(slt.TanhNetwork(1, bias=True), data)
    x = top + 0.02 * noise * rng.normal(size=(20, len(top)))
    exact, slope = numpy_density.likelihood(x)
    assert near.likelihood(x)[0] == pytest.approx(exact, abs=0.005)
    assert np.linalg.norm(near.guide.likelihood(x)[1] - slope) < 0.2 * np.linalg.norm(slope)


@pytest.mark.parametrize("seed", range(3))
def test_cells_share_out_the_rows_even_where_they_are_tied(seed):
    x = np.random.default_rng(seed).integers(0, 2 + 9 * seed, (300, 2)) / 10
    groups = sketch.cells(x, 50)
    assert sorted(np.concatenate(groups)) == list(range(300))
    assert len(groups) <= 50 and min(50, len(np.unique(x, axis=0))) <= len(groups)


@pytest.mark.full
@pytest.mark.parametrize("height", [1.0, 0.0])
def test_the_free_energy_of_many_rows_is_the_exact_integral(height):
    """Given b, the output weight is normal and integrates out."""
    data = slt.truths.TanhNetworkTruth([height], [1.0]).simulate(2000, seed=1).data
    model = slt.TanhNetwork(1, bias=False, noise_sd=1, prior_sd=1)
    assert guided(model, data)[1].guide
    b, step = np.linspace(-6, 6, 3001, retstep=True)
    hidden, y = np.tanh(np.outer(b, data["x"])), data["y"][:, 0]
    precision = 1 + np.vecdot(hidden, hidden)
    gain = (hidden @ y) ** 2 / (2 * precision) - np.log(precision) / 2
    exact = -stats.norm.logpdf(y).sum() - logsumexp(gain + stats.norm.logpdf(b), b=step)
    found = slt.free_energy(model, data, seed=1)
    assert_agrees(found, exact, mcse_below=0.03)
    assert found.warnings == ()
