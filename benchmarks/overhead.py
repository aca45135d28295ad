"""What tempering adds to Stan's own time."""

import numpy as np

from benchmarks.common import header, program, row, timed
from slt_stan.dataset import Dataset
from slt_stan.engines.options import Options
from slt_stan.engines.protocol import Chain
from slt_stan.engines.source import Source
from tests.oracles import conjugate


def gradients():
    """Both programs take the same tiny leapfrog steps, 255 to a draw."""
    data, _ = conjugate.simulate(1000, seed=1)
    options = Options(chains=1, iter_warmup=0, iter_sampling=60, max_treedepth=8)
    header("program, n = 1,000", "original (µs)", "tempered (µs)", "ratio")
    for label, name in (("vectorised regression", "regression"), ("looped mixture", "mixture")):
        model = program(name)
        tempered = model.bind(Dataset(data)).program
        engine = tempered.choose("cmdstan").engine
        sources = [Source(name, model.settings()["source"]), tempered.source]
        engine.prepare(sources)
        chain = Chain(tempered.data_at(0.5), 1, 1, options, inits=0.0, step_size=1e-7)

        def per_gradient(source, engine=engine, chain=chain):
            (steps,), seconds = timed(
                engine.run_chains,
                source,
                [chain],
                lambda _, output: output.variables["n_leapfrog__"].sum(),
            )
            return 1e6 * seconds / steps

        before, after = np.min([list(map(per_gradient, sources)) for _ in range(7)], axis=0)
        row(label, before, after, after / before)


PARTS = (gradients,)
