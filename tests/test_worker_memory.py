"""The limit on the memory that one program may add to a worker."""

import subprocess
import sys

import pytest

from slt_stan.engines.stanli import worker

SCRIPT = """
import runpy, sys, time
limit_memory = runpy.run_path(sys.argv[1])["_limit_memory"]
earlier = b"x" * 120_000_000
with limit_memory(200e6):
    added = b"x" * int(sys.argv[2])
    time.sleep(1)
"""


@pytest.mark.parametrize(("added", "code"), [(120_000_000, 0), (260_000_000, worker.OVER_MEMORY)])
def test_what_earlier_programs_left_does_not_count(added, code):
    run = subprocess.run([sys.executable, "-c", SCRIPT, worker.__file__, str(added)], check=False)
    assert run.returncode == code
