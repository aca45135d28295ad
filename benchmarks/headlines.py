"""Every figure of the README, within an hour. Two tables are measured at a time."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

# Each with the settings of its run. The longest come first.
TABLES = {
    "generated:free_energies": {},
    "corpus_evidence:beside_the_floor": {"SAMPLE": "220:340", "SEEDS": "1"},
    "mixed:peers": {},
    "sizes:true_size": {"CASES": "^classes|Drton"},
    "speed:rank_selection": {"CASES": "slt_stan|nutpie"},
    "evidence_speed:beside_peers": {},
    "surveys:peers": {"CASES": "poLCA"},
    "mixed:sizes": {"CASES": "300x24|^5000x5"},
    "factors:survey": {"CASES": "bfi"},
    "surveys:election": {},
}


def _measured(table):
    command = [sys.executable, "-m", "benchmarks", table]
    done = subprocess.run(
        command, env=os.environ | TABLES[table], stdout=subprocess.PIPE, text=True, check=False
    )
    print(done.stdout, flush=True)
    return done.returncode


def run():
    start = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        codes = dict(zip(TABLES, pool.map(_measured, TABLES), strict=True))
    print(f"In all: {(time.monotonic() - start) / 60:.0f} minutes.")
    if failed := [table for table, code in codes.items() if code]:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    run()
