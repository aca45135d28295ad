"""A script that serves stanli's calls: pickles in on standard input, and out on standard output.

It imports nothing of slt_stan, so that it starts quickly, and it ends when its input does.
"""

import contextlib
import os
import pickle
import queue
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

OVER_MEMORY = 77  # the exit code
IDLE_SECONDS = 300  # after this long without a call, the worker ends
# Beyond either of these, the models that were used longest ago are dropped.
_MOST_MODELS = 12
_MOST_BYTES = 300e6
_PASSES = "PARTITION REROLL ISLAND CSE CONSTFOLD COPY_PROP FILL_SINK COLLAPSE"
_MINIMAL = {f"STANLI_NO_{name}": "1" for name in [*_PASSES.split(), "DENSITY_MASK"]}
# Loops stay loops, and outputs come from a plain walk of the program: neither is then unrolled.
_LOOPED = _MINIMAL | {"STANLI_STRUCTURED_LOOPS": "1", "STANLI_WA_FORCE_INTERP": "1"}
# For the levels of `engines/optimiser.py`. stanli reads these each time it binds a program.
_SWITCHES = {
    "unpartitioned": {"STANLI_NO_PARTITION": "1"},
    "minimal": _MINIMAL,
    "looped": _LOOPED,
    "compiled": _LOOPED,
    "off": _LOOPED | {"STANLI_NO_INPLACE": "1"},
}


class Server:
    """The models that this process holds, and the methods that a request may name."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        self._models: dict[Any, tuple[Any, float]] = {}
        self._echo = False
        # Stan's print writes to the descriptor, and stanli's progress to sys.stdout.
        printed, sink = os.pipe()
        os.dup2(sink, 1)
        sys.stdout = os.fdopen(sink, "w", buffering=1)
        threading.Thread(target=self._relay, args=[printed], daemon=True).start()

    def serve(self, requests: "queue.SimpleQueue[Any]") -> None:
        """Answer each request, and return once none has come for `IDLE_SECONDS`."""
        while True:
            try:
                method, key, arguments = requests.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                return
            try:
                if key is not None and key not in self._models:
                    self._send("unbound", None)
                    continue
                if key is not None:
                    self._models[key] = self._models.pop(key)  # the newest goes last
                    arguments = (self._models[key][0], *arguments)
                self._send("result", getattr(self, method)(*arguments))
            except Exception as error:
                self._send("error", f"{error}" or type(error).__name__)

    def version(self) -> str:
        """Load stanli's library, and return its version."""
        import stanli

        stanli.build_id()
        return str(stanli.__version__)

    def translate(self, text: str, include_paths: list[str], fast_math: bool) -> Any:
        """Return the program in stanc's intermediate representation, MIR."""
        import stanli

        return stanli.stan_to_mir(text, include_paths, fast_math=fast_math)

    def bind(self, key: Any, mir: str, data: str, seed: int, size: float, limit: float) -> None:
        """Build a model of about `size` bytes within `limit` bytes, and keep it under `key`.

        The key says whether outputs are wanted, which takes another interface, and how far to
        optimise.
        """
        import stanli

        for_outputs, level, _ = key
        _set_switches(level)
        self._make_room(size)
        with _limit_memory(limit), warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            if for_outputs:
                model = stanli.bridgestan_model(mir=mir, data=data, name="model", seed=seed)
            else:
                model = stanli.Model(mir=mir, data=data, seed=seed, fast_math=level == "fast")
        lacks = [str(note.message) for note in notes if "are unavailable" in str(note.message)]
        model.missing_outputs = lacks[0] if lacks else ""
        self._models[key] = model, size

    def dimension(self, model: Any) -> int:
        """Return the number of unconstrained coordinates."""
        return int(model.n_unconstrained)

    def start(self, model: Any, values: str) -> Any:
        """Return the position of initial values that are given as JSON."""
        return model.unconstrain(values)

    def sample(self, model: Any, options: dict[str, Any], echo: bool) -> Any:
        """Run one chain, and return its header, table, step size and inverse metric."""
        import stanli

        self._echo = echo
        fit = model.sample(chains=1, parallel_chains=1, **options)
        if model.missing_outputs:
            raise RuntimeError(f"unsupported: {model.missing_outputs}")
        names = (name.replace(",", ".") for name in fit.names)
        header = ",".join([*stanli.SAMPLER_COLUMNS, *names]).replace("[", ".").replace("]", "")
        table = np.hstack([fit.sampler_stats[0], fit.draws()[0]])
        return header, table, float(fit.step_size[0]), fit.inv_metric[0]

    def density(self, model: Any, positions: Any) -> Any:
        """Return a row for each position: its log density, then the gradient."""
        evaluate = model.log_prob_grad
        rejected = (-np.inf, np.zeros(positions.shape[1]))
        results = []
        for position in positions:
            try:
                results.append(evaluate(position))
            except RuntimeError:
                results.append(rejected)
        if not results:
            return np.empty((0, 1 + positions.shape[1]))
        return np.column_stack([np.array(part) for part in zip(*results, strict=True)])

    def rejections(self, model: Any, positions: Any) -> list[str]:
        """Return Stan's reason for rejecting each position, or "" where it accepts one."""
        reasons = []
        for position in np.ascontiguousarray(positions):
            try:
                model.log_density(position)
                reasons.append("")
            except RuntimeError as error:
                reasons.append(str(error) or "rejected")
        return reasons

    def header(self, model: Any, everything: bool) -> str:
        """Return the names of the columns that `constrain` gives, joined by commas."""
        return ",".join(model.param_names(include_tp=everything, include_gq=everything))

    def constrain(self, model: Any, rows: Any, everything: bool) -> Any:
        """Return the parameters, or with `everything` all outputs, and NaN where they fail.

        Each row is a seed for the generated quantities, then a position.
        """
        wanted = {"include_tp": everything, "include_gq": everything}
        table = np.empty((len(rows), model.param_num(**wanted)))
        rng = current_seed = None
        for out, seed, position in zip(table, rows[:, 0], rows[:, 1:].copy(), strict=True):
            if everything and seed != current_seed:
                rng = model.new_rng(int(seed))
                current_seed = seed
            try:
                model.param_constrain(position, out=out, rng=rng, **wanted)
            except RuntimeError:
                out[:] = np.nan
        return table

    def unconstrain(self, model: Any, rows: Any) -> Any:
        """Return the position of each row of parameters, or NaN if it breaks a constraint."""
        table = np.full((len(rows), model.param_unc_num()), np.nan)
        for out, point in zip(table, np.ascontiguousarray(rows), strict=True):
            with contextlib.suppress(RuntimeError):
                out[:] = model.param_unconstrain(point)
        return table

    def _make_room(self, size: float) -> None:
        """Drop the models that were used longest ago, until one of `size` bytes fits."""
        while self._models and (
            len(self._models) >= _MOST_MODELS
            or size + sum(held for _, held in self._models.values()) > _MOST_BYTES
        ):
            del self._models[next(iter(self._models))]

    def _relay(self, printed: int) -> None:
        """Pass on Stan's progress, and all else that it prints if that was asked for."""
        for line in os.fdopen(printed, errors="replace"):
            if self._echo or "Iteration:" in line:
                self._send("line", line.removeprefix("Chain [1] "))

    def _send(self, kind: str, content: Any) -> None:
        """Write one reply to the caller."""
        with self._lock:
            pickle.dump((kind, content), self._replies, pickle.HIGHEST_PROTOCOL)
            self._replies.flush()


def _set_switches(level: str) -> None:
    """Replace stanli's environment variables with those of this level of the optimiser."""
    for name in [name for name in os.environ if name.startswith("STANLI_")]:
        del os.environ[name]
    os.environ.update(_SWITCHES.get(level, {}))


@contextlib.contextmanager
def _limit_memory(limit: float) -> Iterator[None]:
    """End this process if, within this context, it takes more than `limit` bytes.

    As much again may be left over from earlier programs, which must not decide this one's fate.
    """
    import psutil

    process, done = psutil.Process(), threading.Event()
    ceiling = limit + min(process.memory_info().rss, limit)

    def watch() -> None:
        """Check the memory until the context ends."""
        while not done.wait(0.05):
            if process.memory_info().rss > ceiling:
                os._exit(OVER_MEMORY)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def main() -> None:
    """Serve requests until the input ends or falls idle."""
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    # Where stanli starts its compiler as a child, that must not inherit the pipe that we read.
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def listen() -> None:
        """Queue each request, and end the process when the input ends."""
        with contextlib.suppress(Exception):
            while True:
                requests.put(pickle.load(pipe))
        os._exit(0)

    server = Server()
    # Loading a library while another thread reads the input can hang on Windows.
    with contextlib.suppress(Exception):
        server.version()
    threading.Thread(target=listen, daemon=True).start()
    server.serve(requests)
    os._exit(0)


if __name__ == "__main__":
    main()
