"""A prior's constant is read from the text only where integration confirms it."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import slt_stan as slt
from slt_stan.core import quadrature
from slt_stan.dataset import Dataset
from slt_stan.posterior import prior_constant
from slt_stan.split import terms
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")

OTHERS = "vector[45] t;"
LEVEL = "real<lower=0> level = 4 + a;"
TWICE = "normal_lpdf(b[1] | 0, 1) + normal_lpdf(b[1] | 1, 1)"


def source(parameters, prior, transformed=""):
    return f"""data {{ real y; }} parameters {{ real m; {parameters} }}
    transformed parameters {{ {transformed} }}
    model {{ target += std_normal_lpdf(m) + {prior}; y ~ normal(m, 1); }}"""


def constant(model):
    own = model.bind(Dataset({"y": 1.0})).program
    bound = own.choose("stanli").engine.bind(own.prior, own.data_at(0.0), 0, 1)
    return prior_constant.read(own, bound.density)


@pytest.mark.parametrize(
    ("parts", "mass"),
    [
        (("real tau;" + OTHERS, "normal_lpdf(tau | 0, 1) + normal_lpdf(t | 0, tau)"), 0.5),
        (
            ("real a;" + OTHERS, "normal_lpdf(a | 0, 10) + normal_lpdf(t | 0, 1)", LEVEL),
            stats.norm.cdf(0.4),
        ),
        (
            (
                "real a; real b;",
                "normal_lpdf(a | 0, 1) + normal_lpdf(b | 0, 1)",
                "real<lower=0> gap = a - b;",
            ),
            0.5,
        ),
        (("array[2] simplex[3] b; simplex[4] c;", "dirichlet_lpdf(b | [1, 2, 3]')"), 1 / 6),
        (
            (
                "real<lower=0> p; vector[5] t;",
                "gamma_lpdf(p | .001, .001) + normal_lpdf(t | 0, inv_sqrt(p))",
            ),
            1,
        ),
        (
            (
                "real a; real b; real c;",
                "uniform_lpdf(a | 3, 7) + lognormal_lpdf(b | 0, 1) + normal_lpdf(c | 1e6, .001)",
            ),
            1,
        ),
        # Half of this prior overflows, which is no part of what it means.
        (("real a; vector[3] t;", "normal_lpdf(a | 0, 1000) + normal_lpdf(t | 0, exp(a))"), 1),
        (
            (
                "real<lower=0> a; matrix[3, 4] t; real<upper=2> u; real<offset=3, multiplier=a> v;",
                "cauchy_lpdf(a | 0, 5) + double_exponential_lpdf(to_vector(t) | m, a) "
                "+ normal_lpdf(u | 2, 1) + student_t_lpdf(v | 1, 3, a)",
            ),
            1 / 4,
        ),
        (
            (
                "ordered[3] c; cholesky_factor_corr[3] R; array[4] vector[3] z; cov_matrix[2] S;",
                "normal_lpdf(c | 0, 1) + lkj_corr_cholesky_lpdf(R | 2) "
                "+ wishart_lpdf(S | 4, identity_matrix(2)) "
                "+ multi_normal_cholesky_lpdf(z | rep_vector(m, 3), R)",
            ),
            1 / 6,
        ),
        (("vector<lower=0, upper=3>[2] b;", TWICE), None),
        (("vector<lower=0, upper=3>[2] b;", "normal_lpdf(b[{1, 1}] | 0, 1)"), None),
        (
            (
                "array[2] simplex[2] b;",
                "dirichlet_lpdf(b[1] | [1, 2]') + dirichlet_lpdf(b[1] | [3, 1]')",
            ),
            None,
        ),
        (
            ("real<lower=0> s; real a;", "normal_lpdf(s | 0, 1) + normal_lpdf(a | 0, s)", LEVEL),
            None,
        ),
    ],
)
def test_the_constant_is_the_priors_mass_or_is_not_read(program, parts, mass):
    expected = None if mass is None else pytest.approx(math.log(mass), abs=0.01)
    assert constant(program(source(*parts))) == expected


def test_a_fault_in_reading_it_is_caught(program, monkeypatch):
    monkeypatch.setattr(terms, "_truncated", lambda density, *_: density)
    assert constant(program(source("real<lower=1.25> a;", "normal_lpdf(a | 0, 1)"))) is None


@pytest.mark.parametrize(
    "parts",
    [
        (
            "real tau; vector[3] t;",
            "normal_lpdf(tau | 2, 2) + normal_lpdf(t | 0, 1 + tau) ",
            "real<lower=0> s = tau;",
        ),
        ("real a;" + OTHERS, "normal_lpdf(a | 0, 10) + normal_lpdf(t | 0, 1)", LEVEL),
        ("vector<lower=0, upper=3>[2] b;" + OTHERS, TWICE + "+ normal_lpdf(t | 0, 1)"),
    ],
)
def test_parameters_that_the_likelihood_ignores_leave_the_free_energy_alone(program, parts):
    estimate = slt.free_energy(program(source(*parts)), {"y": 1.0}, seed=1)
    assert_agrees(estimate, -stats.norm.logpdf(1, 0, math.sqrt(2)), 0.003, mcse_below=0.06)


@given(st.floats(-1e4, 1e4), st.floats(-2, 4), st.floats(1, 30))
def test_quadrature_finds_any_peak(centre, log_width, freedom):
    density = stats.t(freedom, centre, 10**log_width)
    table = quadrature.tabulate(density.logpdf, np.array([1e12]))
    assert abs(table.log_integrals()[0]) < 0.002
    shares = special.expit(np.arange(-5.0, 6))[:, None]
    np.testing.assert_allclose(density.cdf(table.quantiles(shares)), shares, atol=0.001)
