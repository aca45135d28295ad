"""Draws made elsewhere: rounded, packed, among other files, or not the posterior's at all."""

import gzip

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats

import slt_stan as slt
from slt_stan.draws import foreign, rounding, stationarity
from slt_stan.engines import columns
from tests.helpers import assert_agrees

pytestmark = pytest.mark.usefixtures("interpreted")

LINE = """data { int N; matrix[N, 2] X; vector[N] y; real s; real noise; }
    parameters { vector[2] b; } model { b ~ normal(0, s); y ~ normal(X * b, noise); }"""


class Line:
    """A regression with known noise, whose posterior is normal."""

    def __init__(self, x, slope=0.5, noise=1.0, s=3000.0):
        design = np.column_stack([np.ones(len(x)), x])
        y = slope * (x - x.mean()) + np.random.default_rng(1).normal(0, noise, len(x))
        self.data = {"N": len(x), "X": design, "y": y, "s": s, "noise": noise}
        self.precision = design.T @ design / noise**2 + np.eye(2) / s**2
        self.mean = np.linalg.solve(self.precision, design.T @ y / noise**2)
        self.root = np.linalg.inv(np.linalg.cholesky(self.precision)).T
        peak = stats.norm.logpdf(y, design @ self.mean, noise).sum()
        peak += stats.norm.logpdf(self.mean, 0, s).sum()
        self.free_energy = -peak - np.log(2 * np.pi * np.linalg.det(self.root))

    def draws(self, root=None, shift=0.0):
        white = np.random.default_rng(2).normal(size=(4, 500, 2)) + shift
        return self.mean + white @ (self.root if root is None else root).T

    def lp(self, b):
        return -0.5 * ((b - self.mean) @ self.precision * (b - self.mean)).sum(axis=-1)

    def tree(self, b, has_lp):
        groups = {"posterior": xr.Dataset({"b": (("chain", "draw", "k"), b)})}
        if has_lp:
            groups["sample_stats"] = xr.Dataset({"lp": (("chain", "draw"), self.lp(b))})
        return xr.DataTree.from_dict(groups)


def write(folder, digits, **variables):
    for chain in range(4):
        own = {name: values[chain] for name, values in variables.items()}
        header = "# method = sample\n" + ",".join(columns.labels_of(own))
        table, file = columns.table_of(own), folder / f"run-{chain}.csv"
        np.savetxt(file, table, f"%.{digits}g", ",", header=header, comments="")
    return folder


@pytest.mark.parametrize("has_lp", [False, pytest.param(True, marks=pytest.mark.full)])
def test_draws_of_an_approximation_are_refused(program, has_lp):
    model, line = program(LINE), Line(np.linspace(0.3, 2, 40))
    found = slt.free_energy(model, line.data, fit=line.tree(line.draws(), has_lp), seed=1)
    assert_agrees(found, line.free_energy, mcse_below=0.02)
    mean_field = np.diag(np.diag(line.precision) ** -0.5)
    uncorrelated = np.diag(np.linalg.norm(line.root, axis=1))
    for b in (
        line.draws(0.4 * line.root),
        line.draws(1.3 * line.root),
        line.draws(mean_field),
        line.draws(uncorrelated),
        line.draws(shift=0.4),
    ):
        with pytest.raises(slt.InputError, match="approximation such as ADVI"):
            slt.free_energy(model, line.data, fit=line.tree(b, has_lp), seed=1)
    with pytest.raises(slt.InputError, match="too wide or too narrow"):
        slt.from_draws(model, line.data, line.tree(line.draws(0.4 * line.root), has_lp))


def funnel(x):
    v, z = x[:, 0], x[:, 1:]
    squares, count = (z**2).sum(axis=1) * np.exp(-v), z.shape[1]
    score = np.c_[-v / 9 + (squares - count) / 2, -z * np.exp(-v)[:, None]]
    return -(v**2) / 18 - (squares + count * v) / 2, score


def two_modes(x):
    wide, narrow = -0.5 * ((x - 5) ** 2).sum(axis=1), -50 * ((x + 5) ** 2).sum(axis=1)
    share = np.exp(wide - np.logaddexp(wide, narrow))[:, None]
    return np.logaddexp(wide, narrow), -share * (x - 5) - 100 * (1 - share) * (x + 5)


# Each density, and what turns standard normal draws into its own.
HARD = [
    (funnel, lambda e: np.dstack([3 * e[..., :1], e[..., 1:] * np.exp(1.5 * e[..., :1])])),
    (two_modes, lambda e: np.concatenate([5 + e[:3], -5 + 0.1 * e[3:]])),
    (
        lambda x: (np.where((x > 0).all(axis=1), -x.sum(axis=1), -np.inf), -np.ones_like(x)),
        lambda e: -stats.norm.logcdf(e),
    ),
    (
        lambda x: (-np.log1p(x**2).sum(axis=1), -2 * x / (1 + x**2)),
        lambda e: stats.cauchy.ppf(stats.norm.cdf(e)),
    ),
]


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from(HARD), st.sampled_from([0, 0.5, 0.95]))
def test_true_draws_of_funnels_modes_walls_and_heavy_tails_pass(seed, case, memory):
    rng, (density, transform) = np.random.default_rng(seed), case
    noise = rng.normal(0, np.sqrt(1 - memory**2), (4, 600, 2 + seed % 7))
    chains = signal.lfilter([1], [1, -memory], noise, axis=1)[:, 200:]
    assert stationarity.find_fault(density, transform(chains), rng) == ""


def test_modes_in_the_wrong_proportions_are_caught():
    def density(x):
        return np.logaddexp(*(-0.5 * (x[:, 0] - c) ** 2 for c in (-9, 9))), 9 * np.tanh(9 * x) - x

    rng = np.random.default_rng(1)
    for share, is_wrong in ((0.5, False), (0.8, True)):
        x = rng.normal(rng.choice([-9, 9], (4, 1000, 1), p=[share, 1 - share]))
        assert ("modes" in stationarity.find_fault(density, x, rng)) == is_wrong


def test_the_best_normal_fit_to_a_skewed_density_is_told_from_it():
    """Its score has the right mean and the right product with the position."""
    rng = np.random.default_rng(1)
    x = rng.normal(np.log(3) - 1 / 6, 3**-0.5, (4, 1000, 2))
    assert stationarity.find_fault(
        lambda x: ((3 * x - np.exp(x)).sum(axis=1), 3 - np.exp(x)), x, rng
    )


@pytest.mark.parametrize(("n", "noise"), [(60, 1.0), (600, 0.1)])
def test_six_digits_do_for_a_regression_on_calendar_year(program, tmp_path, n, noise):
    model, line = program(LINE), Line(np.linspace(1970, 2020, n), slope=0.9, noise=noise)
    folder = write(tmp_path, 6, lp__=line.lp(line.draws()), b=line.draws())
    found = slt.free_energy(model, line.data, fit=folder, seed=1)
    assert found.warnings == ()
    assert_agrees(found, line.free_energy, mcse_below=0.02)
    with pytest.raises(slt.InputError, match=r"inverse temperature|another program"):
        slt.from_draws(model, line.data | {"y": line.data["y"] + 3 * noise}, folder)


@given(st.integers(3, 9), st.integers(-8, 8))
def test_the_digits_of_rounded_values_are_found(digits, power):
    rng = np.random.default_rng(1)
    exact = rng.uniform(2, 9, 300) * 10.0**power
    values = np.array([float(f"{value:.{digits}g}") for value in exact])
    moved = np.abs(rounding.jitter(values, rng) - values).max()
    assert moved == pytest.approx(np.abs(exact - values).max(), rel=0.1)
    assert (rounding.jitter(exact, rng) == exact).all()


@pytest.mark.parametrize("digits", [6, pytest.param(8, marks=pytest.mark.full)])
def test_rounded_draws_of_constrained_parameters(program, tmp_path, digits):
    model = program(
        "data { real y; } parameters { sum_to_zero_matrix[3, 4] m; sum_to_zero_vector[3] v; "
        "corr_matrix[3] c; simplex[3] p; } model { to_vector(m) ~ normal(0, 50); "
        "v ~ normal(0, 5000); c ~ lkj_corr(3); y ~ normal(m[1, 1] + c[1, 2] + p[1], 30); }"
    )
    fit = slt.sample(model, {"y": 1}, seed=1, iter_warmup=200, iter_sampling=100)
    variables = {name: fit["posterior"][name].values for name in "mvcp"}
    folder = write(tmp_path, digits, lp__=fit["sample_stats"]["lp"].values, **variables)
    again = slt.from_draws(model, {"y": 1}, folder)
    assert again["posterior"]["m"].values == pytest.approx(variables["m"], abs=1e-3)


def test_a_runs_folder_as_people_keep_it(tmp_path, capsys):
    line = Line(np.arange(9.0))
    write(tmp_path, 17, lp__=line.lp(line.draws()), b=line.draws())
    first, second, third = (tmp_path / f"run-{k}.csv" for k in range(3))
    for file in (first, second):
        file.with_suffix(".csv.gz").write_bytes(gzip.compress(file.read_bytes()))
    first.unlink()
    third.write_bytes(b"\xef\xbb\xbf" + third.read_bytes().replace(b"\n", b"\r\n") + b"# Done")
    (tmp_path / "profile.csv").write_text("name,thread_id,total_time\nlikelihood,0x1,0.2\n")
    (tmp_path / "advi.csv").write_text("# method = variational\nlp__,b.1,b.2\n0,1,2\n")
    (tmp_path / "data.csv").write_text("x,y\n1,2\n")
    (tmp_path / "diagnostic.csv").write_text(
        "lp__,b.1,b.2,p_b.1,p_b.2,g_b.1,g_b.2\n0,1,2,3,4,5,6\n"
    )
    for form in (tmp_path, sorted(tmp_path.iterdir()), tmp_path / "*"):
        assert foreign.read(form).variables["b"] == pytest.approx(line.draws())
        assert (
            "advi.csv, data.csv, diagnostic.csv, profile.csv, run-1.csv.gz"
            in capsys.readouterr().err
        )
    with pytest.raises(slt.InputError, match="holds no draws"):
        foreign.read(tmp_path / "profile.csv")
    third.write_bytes(third.read_bytes()[:-20])
    with pytest.raises(slt.InputError, match=r"run-2\.csv.*cut short"):
        foreign.read(tmp_path)


@given(st.permutations(range(7)), st.sampled_from([",", ", ", ";", "\t"]))
def test_columns_are_placed_by_their_names(tmp_path_factory, order, separator):
    names = np.array(["lp__", *(f"m.{i}.{j}" for j in (1, 2, 3) for i in (1, 2))])[order]
    path = tmp_path_factory.getbasetemp() / "draws.csv"
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in (names, order)))
    assert foreign.read(path).variables["m"].tolist() == [[[[1, 3, 5], [2, 4, 6]]]]


def test_few_draws_that_are_a_little_narrow_are_refused_or_mended(program):
    model, line = program(LINE), Line(np.linspace(0.3, 2, 40))
    white = np.random.default_rng(1).normal(size=(4, 125, 2))
    white /= white.std()

    def width(scale):
        tree = line.tree(line.mean + scale * white @ line.root.T, has_lp=True)
        return np.sqrt(
            -line.lp(slt.from_draws(model, line.data, tree)["posterior"]["b"].values).mean()
        )

    with pytest.raises(slt.InputError, match="another posterior"):
        width(0.84)
    assert width(0.91) == pytest.approx(1, abs=0.05)
    assert width(1) == pytest.approx(np.sqrt((white**2).mean()))  # true draws stay as they are
