import os
from types import SimpleNamespace

import matplotlib
import pandas as pd
import pytest
from hypothesis import settings

import slt_stan as slt
from slt_stan import arguments
from slt_stan.engines.cmdstan import compiler
from slt_stan.engines.stanli.engine import Stanli
from slt_stan.families import simulation
from tests.helpers import PROGRAMS, PUBLIC_DATA

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def other_seeds():
    """OTHER_SEEDS=1, 2, … gives every sampler other draws, as another machine's rounding would."""
    shift, checked = 1000 * int(os.environ.get("OTHER_SEEDS", 0)), arguments.seed_or_random

    def shifted(seed):
        # A seed that one call hands to another is shifted only once.
        seed = checked(seed)
        return seed + shift if seed < 1000 else seed

    with pytest.MonkeyPatch.context() as patch:
        # Simulated data stay as they are, since many tests are about those very data.
        patch.setattr(simulation, "arguments", SimpleNamespace(**vars(arguments)))
        patch.setattr(arguments, "seed_or_random", shifted)
        yield checked


@pytest.fixture
def given_seeds(other_seeds, monkeypatch):
    """For a comparison with a result whose seed was not shifted, as a stored study's was not."""
    monkeypatch.setattr(arguments, "seed_or_random", other_seeds)


@pytest.fixture(scope="session")
def regression():
    return slt.StanModel(PROGRAMS / "regression.stan", observed="y")


@pytest.fixture(scope="session")
def styles():
    return slt.StanModel(PROGRAMS / "styles.stan", observed=["count", "wait", "pair"])


@pytest.fixture
def public_data():
    def read(name):
        path = PUBLIC_DATA / f"{name}.csv"
        if not path.exists():
            pytest.skip(f"set PUBLIC_DATA to a folder with {name}.csv")
        return pd.read_csv(path)

    return read


@pytest.fixture
def no_compile(monkeypatch):
    """For bad input, which must be refused before anything compiles or samples."""

    def fail(*arguments):
        pytest.fail("a program was about to compile or run")

    monkeypatch.setattr(compiler, "executables", fail)
    monkeypatch.setattr(Stanli, "run_chains", fail)


@pytest.fixture
def interpreted(monkeypatch, request):
    """A program that slips over to CmdStan would cost its user a minute, and us too."""
    if not request.node.get_closest_marker("full"):
        monkeypatch.setattr(compiler, "executables", lambda _: pytest.fail("it was compiled"))


@pytest.fixture
def program(tmp_path):
    def build(text, observed="y", **options):
        path = tmp_path / "mine.stan"
        path.write_text(text, encoding="utf-8")
        return slt.StanModel(path, observed=observed, **options)

    return build
