"""Execute the notebooks. `python -m tests.notebooks` stores their fresh outputs."""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from slt_stan.engines.cmdstan import toolchain

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


def executed(path):
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=1200, record_timing=False, resources={"metadata": {"path": path.parent}}
    )
    # The python3 kernel must be this interpreter, and stored outputs should hold no progress bars.
    env = dict(os.environ)
    if "cmdstanpy" in path.read_text(encoding="utf-8"):  # it compiles with our CmdStan
        env |= toolchain.require().build_environment()
        env["PYTHONWARNINGS"] = "ignore:IProgress not found"  # importing it asks for ipywidgets
    env.pop("MPLBACKEND", None)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    return client.execute(env=env | {"PATH": search_path, "SLT_STAN_QUIET": "1"})


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        nbformat.write(executed(path), path)
