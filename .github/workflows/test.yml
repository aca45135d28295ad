name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    defaults:
      run:
        shell: bash
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest]
        python: ["3.11", "3.13"] # they get different major versions of ArviZ
        include:
          - { os: macos-latest, python: "3.13" }
          - { os: windows-latest, python: "3.13" }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Read the CmdStan version
        id: cmdstan
        run: |
          version=$(sed -n 's/^INSTALLED_VERSION = "\(.*\)".*/\1/p' slt_stan/engines/cmdstan/toolchain.py)
          echo "version=$version" >> "$GITHUB_OUTPUT"
      - name: Cache CmdStan
        uses: actions/cache@v6
        with:
          path: ${{ runner.temp }}/slt-stan/toolchain
          key: cmdstan-${{ runner.os }}-${{ runner.arch }}-${{ steps.cmdstan.outputs.version }}
      - name: Cache the compiled programs
        uses: actions/cache@v6
        with:
          path: ${{ runner.temp }}/slt-stan/programs
          key: programs-${{ runner.os }}-${{ runner.arch }}-${{ steps.cmdstan.outputs.version }}-${{ hashFiles('**/*.stan', 'slt_stan/split/*.py') }}
          restore-keys: programs-${{ runner.os }}-${{ runner.arch }}-${{ steps.cmdstan.outputs.version }}-
      - if: runner.os != 'Windows'
        run: bash .ci/run
        env:
          SLT_STAN_CACHE: ${{ runner.temp }}/slt-stan
      - if: runner.os == 'Windows' # it has no make, nor the signals that the other tests send
        run: |
          pip install ".[dev]"
          pytest -n 2 -m "not full" tests/test_{stan_model,evidence,reduced_rank,released,cli}.py
        env:
          SLT_STAN_CACHE: ${{ runner.temp }}/slt-stan
