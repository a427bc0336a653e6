"""Whole `vi` calls and single sweeps on the public networks, each in a new process on one core."""

import subprocess
import sys
import time

import numpy as np
import protocol
from fresh import fresh, one_core
from protocol import print_table, timed

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.inference.variational.ascent import ascend
from contim_ppl.inference.variational.start import start
from contim_ppl.support.arrays import numerics

# The authors' code on College's training set with K=5. These were measured separately, on the same
# kind of machine, and extrapolated from a few iterations.
AUTHORS_SECONDS = {"np_pp": 70, "np_hp": 6000, "np_hp_c": 2750}


def vi_seconds(model, name, whole=False):
    events = protocol.whole(name) if whole else protocol.load(name)[0]
    program = getattr(cp.models, model)
    return timed(lambda: cp.vi(program, events, progress_bar=False))[1]


def sweep_seconds(sweeps=24):
    with numerics():
        engine = Engine.of(cp.models.np_hp, protocol.whole("email"), {})
        rng = np.random.default_rng(0)
        state = start(engine, rng)
        ascent, seconds = timed(lambda: ascend(engine, state, sweeps, -np.inf))
        chain = Chain(engine, rng, sweeps, engine.sites(ascent.state))
        chain.step()
        sampling = timed(lambda: [chain.step() for _ in range(sweeps)])[1]
    return len(engine.events), seconds / sweeps, sampling / sweeps


def import_seconds(statement):
    def once():
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", statement], check=True)
        return time.perf_counter() - began

    return min(once() for _ in range(5))


def main():
    one_core()
    rows = []
    for model, theirs in AUTHORS_SECONDS.items():
        ours, _ = fresh(vi_seconds, model, "college")
        row = {"model": model, "CPU s": f"{ours:.1f}", "authors' code": theirs}
        rows.append(row | {"ratio": f"{theirs / ours:.0f}"})
    print_table(rows)

    (events, ascent, sampling), _ = fresh(sweep_seconds)
    print_table(
        [
            {"sweep": name, "ms": f"{1e3 * own:.0f}", "events/s": f"{events / own / 1e6:.1f}M"}
            for name, own in [("vi", ascent), ("gibbs", sampling)]
        ]
    )

    rows = []
    for name, whole in [("college", False), ("email", True), ("overflow", True), ("ubuntu", True)]:
        row = {"data": name}
        for model in ("np_hp", "relational"):
            seconds, memory = fresh(vi_seconds, model, name, whole)
            row |= {f"{model}, CPU s": f"{seconds:.1f}", f"{model}, GB": f"{memory:.2f}"}
        rows.append(row)
    print_table(rows)

    calls = {}
    for statement in ("import numpyro", "import contim_ppl", "from contim_ppl import vi, models"):
        calls[statement] = import_seconds(statement)
    print_table([{"call": name, "s": f"{seconds:.2f}"} for name, seconds in calls.items()])


if __name__ == "__main__":
    main()
