"""What scoring, attribution and residuals cost, in sweeps of vi() on the same events.

Each is one whole call on the training events, after a first call that compiles. Times are the
least CPU time of a few runs. "counting" is the part that every fit also pays once before its first
sweep: finding each event's possible parents and each pair's time at risk.
"""

import warnings
from functools import partial

import numpy as np
from protocol import load, print_table, timed

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.variational.start import start
from contim_ppl.support.arrays import numerics

CASES = [
    ("college", "np_hp"),
    ("college", "np_hp_c"),
    ("college", "relational"),
    ("email", "np_hp"),
]


def seconds(call, repeats=2):
    return min(timed(call)[1] for _ in range(repeats))


def sweep_and_counting_seconds(model, events):
    cycle = 12  # some updates come only every few sweeps
    with numerics():
        engine = Engine.of(model, events, {})
        state = start(engine, np.random.default_rng(0))

        def sweeps():
            for _ in range(cycle):
                engine.maximise(state, engine.expect(state)[1])

        return seconds(sweeps) / cycle, seconds(lambda: Engine(engine.factor_map), 1)


def main():
    warnings.simplefilter("ignore", cp.ConvergenceWarning)  # the cost is the same either way
    rows = []
    for data, name in CASES:
        train, model = load(data)[0], getattr(cp.models, name)
        fit = cp.vi(model, train, max_iterations=20, num_samples=16, progress_bar=False)
        sweep, counting = sweep_and_counting_seconds(model, train)
        calls = {
            "score": fit.log_likelihood,
            "attribution": fit.attribution,
            "residuals": fit.residuals,
            "residuals by node": partial(fit.residuals, by="node"),
        }
        costs = {"counting": counting} | {k: seconds(partial(f, train)) for k, f in calls.items()}
        rows.append({"data": data, "model": name, "sweep, ms": round(1000 * sweep)})
        rows[-1] |= {column: f"{cost / sweep:.1f}" for column, cost in costs.items()}
    print_table(rows)


if __name__ == "__main__":
    main()
