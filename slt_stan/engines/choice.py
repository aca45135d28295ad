"""Which engine runs a program. The choice follows from the program, the data and the options."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from slt_stan import arguments, progress
from slt_stan.core import Array
from slt_stan.engines.cmdstan import files
from slt_stan.engines.cmdstan.engine import CmdStan
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Density, Engine, Miscompiled, Refused
from slt_stan.engines.source import Source
from slt_stan.engines.stanli import limits
from slt_stan.engines.stanli.engine import Stanli
from slt_stan.results import InputError, RunError

T = TypeVar("T")

ENGINES = ("auto", "cmdstan", "stanli")
_INTERPRETER = Stanli()
_COMPILER = CmdStan(lender=Stanli())


@dataclass(frozen=True)
class Choice:
    """A program, and the engine that is to run it."""

    engine: Engine
    source: Source
    may_change: bool = False  # whether CmdStan may take over from the interpreter

    def run(self, job: Callable[[Engine], T]) -> T:
        """Return the job's result on this engine, or on the one that takes over.

        A job that the interpreter miscompiles starts afresh with less optimisation. Under "auto",
        one that it gives up starts afresh on CmdStan.
        """
        try:
            return job(self.engine)
        except Refused as refusal:
            if isinstance(refusal, Miscompiled) and self.source.optimiser.level != "compiled":
                return self.run(job)
            if not self.may_change:
                raise RunError(_explain_refusal(self.source, str(refusal), self.engine)) from None
            return _fall_back_on_cmdstan(self.source, str(refusal)).run(job)

    def request_after(self, engine: Engine) -> str:
        """Return the engine to ask for in further work on the results that `engine` gave."""
        return "auto" if self.may_change and engine is self.engine else engine.name


def check_name(engine: object) -> str:
    """Return the name of the engine, or raise if it is none of `ENGINES`."""
    return arguments.one_of("engine", engine, ENGINES)


def choose(
    engine: str, source: Source, data: Mapping[str, Any], options: Options | None = None
) -> Choice:
    """Return the engine that was asked for or, under "auto", the one that suits the job."""
    if check_name(engine) == "cmdstan":
        return Choice(_COMPILER, source)
    reason = interpreter_fault() or limits.find_objection(source, options)
    if engine == "stanli":
        if reason:
            raise InputError(_explain_refusal(source, reason, _INTERPRETER))
        return Choice(_INTERPRETER, source)
    if not reason and limits.estimate_bytes(source, data) > limits.MAX_BYTES:
        reason = "the job is large enough for compiling to pay"
    if reason:
        return _fall_back_on_cmdstan(source, reason)
    return Choice(frugal_interpreter(), source, may_change=True)


def interpreted_size(source: Source, data: Mapping[str, Any]) -> float:
    """Return roughly the bytes that the program takes once unrolled. Time goes with them."""
    return limits.estimate_bytes(source, data)


def is_interpreted(source: Source, data: Mapping[str, Any]) -> bool:
    """Tell whether "auto" would begin on the interpreter."""
    objection = interpreter_fault() or limits.find_objection(source, None)
    return not objection and limits.estimate_bytes(source, data) <= limits.MAX_BYTES


def frugal_interpreter() -> Engine:
    """Return an interpreter that gives up on a program that takes much memory."""
    return Stanli(is_frugal=True)


def is_compiled(engine: Engine) -> bool:
    """Tell whether each new program costs it a compile, and each batch of points a process.

    Such an engine runs a program as it is written, so a wrong density is never its doing.
    """
    return engine is _COMPILER


def verbatim_density(source: Source, data: Mapping[str, Any], positions: Array) -> Density:
    """Return the interpreter's density, with no block left out. Raise Refused if it cannot."""
    fault = interpreter_fault()
    if fault:
        raise Refused(fault)
    return _INTERPRETER.verbatim_density(source, data, positions)


def rejections(source: Source, data: Mapping[str, Any], positions: Array) -> list[str]:
    """Return Stan's reason for rejecting each position, or "" where it accepts one."""
    return _INTERPRETER.rejections(source, data, positions)


def prepare(choices: Iterable[Choice]) -> None:
    """Compile, side by side, the programs that are to run on CmdStan."""
    sources = [choice.source for choice in choices if choice.engine is _COMPILER]
    if sources:
        _COMPILER.prepare(sources)


def interpreter_fault() -> str:
    """Return why the interpreter cannot run on this machine, or "" if it can."""
    try:
        _INTERPRETER.version()
    except Refused as refusal:
        return str(refusal)
    return ""


def complaint_of_file(text: str, include_paths: Sequence[Path]) -> str:
    """Return what Stan's front end has against a program that may include files, or ""."""
    if not interpreter_fault():
        with contextlib.suppress(Refused):
            return _INTERPRETER.complaint(text, include_paths)
    return _COMPILER.complaint(text, include_paths)


def meaning(text: str, include_paths: Sequence[Path] = ()) -> str:
    """Return Stan's translation of a program that it accepts, in which layout plays no part."""
    if not interpreter_fault():
        with contextlib.suppress(Refused):
            return _INTERPRETER.meaning(text, include_paths)
    return _COMPILER.meaning(text, include_paths)


@functools.lru_cache(maxsize=1024)
def complaint(text: str) -> str:
    """Return what Stan's front end has against a program that includes no file, or ""."""
    return complaint_of_file(text, ())


def read_draws(path: Path) -> dict[str, Array]:
    """Return one chain from a CSV file that CmdStan wrote, whichever engine is to work on it."""
    return files.read_draws(path)


def versions(engine: Engine) -> dict[str, str]:
    """Return the attributes that tell a result's reader what ran."""
    blank = {"cmdstan_version": "", "stanli_version": ""}
    return {"engine": engine.name, **blank, f"{engine.name}_version": engine.version()}


def _fall_back_on_cmdstan(source: Source, reason: str) -> Choice:
    """Return the choice of CmdStan, and tell the user why."""
    progress.say_once(f"{source.name} runs on CmdStan, not the interpreter: {reason}.")
    return Choice(_COMPILER, source)


def _explain_refusal(source: Source, reason: str, engine: Engine) -> str:
    """Return the message for a job that the interpreter refused while `engine` ran it."""
    if engine is _COMPILER:
        return (
            f"This needs the interpreter to read the parameters of {source.name}, and it cannot: "
            f'{reason}. Plain sampling and method="ladder" do without it.'
        )
    return f'The interpreter cannot run {source.name}: {reason}. Pass engine="cmdstan".'
