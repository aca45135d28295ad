"""What was found on this machine, and what to fix."""

import os
import platform
import shutil
from importlib import metadata
from typing import NamedTuple

from slt_stan import resources
from slt_stan.engines import choice
from slt_stan.engines.cmdstan import toolchain
from slt_stan.results import StanError


class Finding(NamedTuple):
    """What was found of one subject, and how to fix it."""

    subject: str
    found: str
    fix: str = ""  # empty when all is well


def examine() -> list[Finding]:
    """Return the findings, without downloading or compiling anything."""
    packages = ("slt-stan", "cmdstanpy", "arviz-base", "arviz-stats")
    return [
        Finding("Python", platform.python_version()),
        Finding("packages", ", ".join(f"{name} {metadata.version(name)}" for name in packages)),
        Finding("cores", str(resources.cores())),
        _examine_cache(),
        _examine_interpreter(),
        *_examine_cmdstan(),
    ]


def _examine_interpreter() -> Finding:
    """Return the interpreter's version, or why it cannot be used."""
    fault = choice.interpreter_fault()
    if fault:
        return Finding("stanli", f"not usable, so CmdStan compiles every program: {fault}")
    return Finding("stanli", metadata.version("stanli"))


def _examine_cache() -> Finding:
    """Return where the cache is and what it holds, or that it cannot be written to."""
    folder = toolchain.cache_folder()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        fix = "Set SLT_STAN_CACHE to a folder that you can write to."
        return Finding("cache", f"{folder} is not writable", fix)
    compiled = sum(path.suffix == toolchain.EXE for path in folder.glob("programs/model-*"))
    free = shutil.disk_usage(nearest).free / 1e9
    return Finding("cache", f"{folder} ({compiled} compiled programs, {free:.0f} GB free)")


def _examine_cmdstan() -> list[Finding]:
    """Return what was found of CmdStan, and of the tools that it compiles with."""
    try:
        cmdstan = toolchain.find()
    except StanError as error:
        return [Finding("CmdStan", "not usable", str(error))]
    if cmdstan is None and toolchain.may_install():
        return [Finding("CmdStan", "not found; the first compile fetches it (about 210 MB)")]
    if cmdstan is None:
        return [
            Finding("CmdStan", "not found", f"Unset SLT_STAN_NO_INSTALL. {toolchain.OWN_CMDSTAN}")
        ]
    findings = [Finding("CmdStan", f"{cmdstan.version} at {cmdstan.path}, from {cmdstan.origin}")]
    if toolchain.lacks_apple_tools():
        findings.append(Finding("Xcode", "not found", toolchain.APPLE_TOOLS))
    env = cmdstan.build_environment()
    for subject, variable, default in (("make", "MAKE", "make"), ("compiler", "CXX", "c++")):
        program = (env.get(variable) or default).split()[0]
        path = shutil.which(program, path=env.get("PATH"))
        fix = "" if path else f"Install {program}, or set {variable} to the one to use."
        findings.append(Finding(subject, path or f"{program} not found", fix))
    return findings
