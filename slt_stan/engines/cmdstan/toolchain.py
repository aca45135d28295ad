"""Find CmdStan, or install conda-forge's build of it into the user's cache."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock

from slt_stan import progress
from slt_stan.engines.processes import Workspace, open_workspace
from slt_stan.results import MachineError

INSTALLED_VERSION = "2.39"
OLDEST_VERSION = (2, 37)
EXE = ".exe" if os.name == "nt" else ""
_WINDOWS_BINARIES = ("Library/bin", "Library/mingw-w64/bin", "Library/usr/bin", "bin")
APPLE_TOOLS = "Compiling needs Apple's command line tools: run `xcode-select --install`."
OWN_CMDSTAN = (
    "To use your own, install CmdStan 2.37 or newer (for example `conda install -c conda-forge "
    "cmdstan`) and set the environment variable CMDSTAN to its folder."
)

# Run in a child: rattler needs an event loop of its own, and a notebook already runs one.
_INSTALL = """
import asyncio, os, pathlib, sys, rattler
async def main(prefix, spec, downloads):
    records = await rattler.solve(
        ["conda-forge"], [spec], gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
asyncio.run(main(sys.argv[1], sys.argv[2], pathlib.Path(sys.argv[3])))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
"""


@dataclass(frozen=True)
class CmdStan:
    """An installation of CmdStan. `origin` tells the user where it was found."""

    path: Path
    version: str
    origin: str

    @property
    def stanc(self) -> Path:
        """The path of Stan's front end."""
        return self.path / "bin" / f"stanc{EXE}"

    @property
    def conda_prefix(self) -> Path | None:
        """The conda environment that holds this CmdStan, if one does."""
        prefixes = self.path.parents[1:3]  # it is in bin/, or on Windows in Library/bin/
        return next((prefix for prefix in prefixes if (prefix / "conda-meta").is_dir()), None)

    def run_environment(self) -> dict[str, str]:
        """Return the environment in which a compiled program runs.

        Windows looks for tbb.dll, and for the compiler's own libraries, on the PATH.
        """
        folders = [self.path / "stan/lib/stan_math/lib/tbb"] if EXE else []
        prefix = self.conda_prefix
        if prefix:
            parts = _WINDOWS_BINARIES if EXE else ("bin",)
            folders += [prefix / part for part in parts]
        paths = [*map(str, folders), os.environ.get("PATH", os.defpath)]
        return {**os.environ, "PATH": os.pathsep.join(paths)}

    def build_environment(self) -> dict[str, str]:
        """Return the environment for a compile, in which a conda prefix needs no activating."""
        env = {**self.run_environment(), "CMDSTAN": str(self.path)}
        for inherited in ("MAKEFLAGS", "MFLAGS", "MAKELEVEL"):  # from a make that runs us
            env.pop(inherited, None)
        prefix = self.conda_prefix
        if prefix:
            compilers = [*prefix.glob("bin/*-conda-*-c++"), *prefix.glob("bin/*-apple-*-clang++")]
            if compilers:
                env["CXX"] = compilers[0].name
        return env

    def make_options(self) -> dict[str, str]:
        """Return the variables that make must be given."""
        # Conda's make/local gives this path in full and unquoted, which a space would break.
        return {"TBB_INC": "../../include"} if " " in str(self.conda_prefix or "") else {}


def cache_folder() -> Path:
    """Return the folder of the cache: $SLT_STAN_CACHE, or the platform's usual one."""
    chosen = os.environ.get("SLT_STAN_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("slt-stan")


def require_writable_cache(name: str) -> Path:
    """Return a folder of the cache, creating it if need be. Raise if it is not writable."""
    folder = cache_folder() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("no permission to write")
    except OSError as error:
        raise MachineError(
            f"Cannot write to the cache {folder} ({error}). Set SLT_STAN_CACHE to a folder that "
            "you can write to."
        ) from error
    return folder


def find() -> CmdStan | None:
    """Return the first usable CmdStan, or None. A bad $CMDSTAN is an error, never passed over."""
    chosen = os.environ.get("CMDSTAN")
    if chosen:
        outcome = _inspect(Path(chosen).expanduser(), "$CMDSTAN")
        if isinstance(outcome, str):
            raise MachineError(
                f"CMDSTAN is set to {chosen}, but {outcome}. Correct it or unset it."
            )
        return outcome
    inspected = (_inspect(path, origin) for path, origin in _list_usual_places())
    return next((cmdstan for cmdstan in inspected if isinstance(cmdstan, CmdStan)), None)


def require() -> CmdStan:
    """Return a usable CmdStan, installing one if none is found."""
    return find() or _install()


def may_install() -> bool:
    """Tell whether $SLT_STAN_NO_INSTALL allows CmdStan to be fetched."""
    return os.environ.get("SLT_STAN_NO_INSTALL", "0") in ("", "0")


def _list_usual_places() -> Iterator[tuple[Path, str]]:
    """Yield each folder that may hold CmdStan, with its origin, in order of preference."""
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        yield _locate_in_prefix(Path(prefix)), "the conda environment"
    in_home = (Path.home() / ".cmdstan").glob("cmdstan-*")
    for path in sorted(in_home, key=lambda path: _parse_version(path.name), reverse=True):
        yield path, "~/.cmdstan"
    if (_locate_managed_prefix() / "complete").exists():
        yield _locate_in_prefix(_locate_managed_prefix()), "the slt-stan cache"


def _locate_in_prefix(prefix: Path) -> Path:
    """Return where a conda environment keeps CmdStan."""
    return prefix / ("Library/bin/cmdstan" if EXE else "bin/cmdstan")


def lacks_apple_tools() -> bool:
    """Tell whether this is a Mac without Xcode's headers and linker, which conda's clang uses."""
    if platform.system() != "Darwin":
        return False
    finder = shutil.which("xcode-select")
    if not finder:
        return True
    return subprocess.run([finder, "-p"], capture_output=True, check=False).returncode != 0


def _locate_managed_prefix() -> Path:
    """Return the conda environment, in the cache, into which we install CmdStan."""
    return cache_folder() / "toolchain" / f"cmdstan-{INSTALLED_VERSION}"


def _parse_version(text: str) -> tuple[int, ...]:
    """Return the whole numbers in a text, by which versions are compared."""
    return tuple(map(int, re.findall(r"\d+", text)))


def _inspect(path: Path, origin: str) -> CmdStan | str:
    """Return the CmdStan at `path`, or what is wrong with it."""
    try:
        makefile = (path / "makefile").read_text(encoding="utf-8")
    except OSError:
        makefile = ""
    match = re.search(r"^CMDSTAN_VERSION := (\S+)", makefile, re.MULTILINE)
    if not match:
        return "that folder holds no CmdStan"
    if _parse_version(match[1]) < OLDEST_VERSION:
        return f"that is CmdStan {match[1]}, and 2.37 or newer is needed"
    cmdstan = CmdStan(path.resolve(), match[1], origin)
    if not cmdstan.stanc.exists():
        return "that CmdStan is not built (run `make build` there)"
    return cmdstan


def _install() -> CmdStan:
    """Install CmdStan and a C++ compiler in the cache, and return that CmdStan."""
    if not may_install():
        raise MachineError(
            f"No CmdStan was found, and SLT_STAN_NO_INSTALL forbids fetching one. {OWN_CMDSTAN}"
        )
    folder = require_writable_cache("toolchain")
    prefix = _locate_managed_prefix()
    with FileLock(folder / "install.lock"), open_workspace() as work:
        cmdstan = find()
        if cmdstan:  # another process installed it while we waited
            return cmdstan
        progress.say(
            f"No CmdStan found: fetching CmdStan {INSTALLED_VERSION} and a C++ compiler from "
            f"conda-forge (about 210 MB) into {folder}; set SLT_STAN_NO_INSTALL=1 to opt out."
        )
        shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
        _download(work, prefix, folder / "downloads")
        _escape_spaces(prefix)
        (prefix / "complete").touch()
    cmdstan = find()
    if cmdstan:
        return cmdstan
    raise MachineError(f"The CmdStan installed in {prefix} is not usable. {OWN_CMDSTAN}")


def _download(work: Workspace, prefix: Path, downloads: Path) -> None:
    """Fetch conda-forge's packages into `downloads`, and install them in `prefix`."""
    spec = f"cmdstan={INSTALLED_VERSION}"
    command = [sys.executable, "-c", _INSTALL, str(prefix), spec, str(downloads)]
    with progress.bar("Installing CmdStan") as advance:
        (finished,) = work.map([lambda: work.run(command)], 1, lambda: advance(0))
    if finished.code:
        cause = finished.console.rpartition("Traceback")[2].strip().splitlines()
        reason = " ".join(line for line in cause[1:] if not line.startswith(" "))
        raise MachineError(
            "No CmdStan was found, and fetching it from conda-forge failed. Check the network "
            f"and the free disk space, then try again. {OWN_CMDSTAN} The cause: {reason}"
        )
    shutil.rmtree(downloads, ignore_errors=True)


def _escape_spaces(prefix: Path) -> None:
    """Escape the spaces of the prefix in GCC's link rules, where conda writes it unquoted."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        location = os.fsencode(prefix)
        specs.write_bytes(specs.read_bytes().replace(location, location.replace(b" ", b"\\ ")))
