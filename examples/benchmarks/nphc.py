"""Measure `nphc` and the simulator, beside tick where the `benchmark` extra is installed.

python examples/benchmarks/nphc.py paper | designs | speed | offsets
"""

import argparse
import subprocess
import sys
import time
import warnings
from importlib.util import find_spec

import noise_designs as designs
import numpy as np

import contim_ppl as cp

HAS_TICK = find_spec("tick") is not None
FIRST_SEED = 1000  # the defaults were chosen on other seeds


def generators(count):
    return [np.random.default_rng(FIRST_SEED + seed) for seed in range(count)]


def scores(truth, streams, with_tick):
    fit = cp.nphc(streams)
    lower, upper = fit.interval()
    covered = (lower <= truth) & (truth <= upper)
    row = {
        "error": designs.relative_error(fit.excitation, truth),
        "Frobenius": designs.frobenius_error(fit.excitation, truth),
        "PR-AUC": designs.pr_auc(fit.excitation, truth),
        "edges covered": covered[truth > 0].mean(),
        "all covered": covered.mean(),
    }
    if with_tick:
        theirs = designs.tick_nphc(streams.to_tick(), designs.best_bandwidth(streams, truth))
        row["tick error"] = designs.relative_error(theirs, truth)
        row["tick Frobenius"] = designs.frobenius_error(theirs, truth)
    return row


def report(name, rows):
    means = [f"{key} {np.mean([row[key] for row in rows]):.3f}" for key in rows[0]]
    print(f"{name:30}", *means, f"worst error {max(row['error'] for row in rows):.3f}", sep=" | ")


def paper(seeds, with_tick):
    for variance in (0, 1, 5, 25):
        rows = [scores(*designs.paper(rng, variance), with_tick) for rng in generators(seeds)]
        report(f"σ² = {variance}", rows)


def other_designs(seeds, with_tick):
    for name, design in designs.DESIGNS.items():
        count = 1 if "d=100" in name else seeds
        report(name, [scores(*design(rng), with_tick) for rng in generators(count)])


def offsets(seeds, with_tick):
    for spread in (1, 10, 1000):
        errors = []
        for rng in generators(seeds):
            late = rng.normal(0, spread, 10)
            streams = cp.translate(designs.paper(rng, 0)[1], offset=late)
            error = cp.clock_offsets(streams).offsets - late
            errors.append(np.abs(error - np.median(error)))
        print(
            f"offsets of sd {spread}: mean error {np.mean(errors):.3f}, most {np.max(errors):.3f}"
        )


def speed(seeds, with_tick):
    """Each figure is the median over fresh processes, so every first call is a cold one."""
    for job in ("simulate", "d=10", "d=100"):
        for tool in ("contim_ppl", "tick")[: 1 + with_tick]:
            command = [sys.executable, __file__, "speed", "--one", tool, job]
            runs = [subprocess.run(command, capture_output=True, check=True) for _ in range(seeds)]
            first, second = np.median(
                [np.array(r.stdout.split()[-2:], float) for r in runs], axis=0
            )
            print(f"{job:9} {tool:11} first call {first:.3f} s, second call {second:.3f} s")


def time_one(tool, job):
    """Print the CPU seconds of a first and a second call. Libraries are already imported."""
    (rng,) = generators(1)
    _, streams = designs.DESIGNS["sparse, d=100"](rng) if job == "d=100" else designs.paper(rng, 1)
    end = 2 * (streams.t_end - streams.t_start).sum()  # a million events
    if tool == "tick":
        import tensorflow  # noqa: F401
        from tick.hawkes import SimuHawkesExpKernels

        timestamps = streams.to_tick()

    def call():
        if job != "simulate":
            return designs.tick_nphc(timestamps, 10.0) if tool == "tick" else cp.nphc(streams)
        if tool == "tick":
            options = {"baseline": np.full(10, 0.01), "end_time": end, "verbose": False}
            return SimuHawkesExpKernels(designs.PAPER, 1.0, **options).simulate()
        return cp.simulate_hawkes(designs.PAPER, 0.01, end)

    for _ in range(2):
        start = time.process_time()
        call()
        print(time.process_time() - start)


if __name__ == "__main__":
    parts = {"paper": paper, "designs": other_designs, "speed": speed, "offsets": offsets}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=5, help="data sets, or runs, per row")
    parser.add_argument("--no-tick", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cp.DataWarning)
    if arguments.one:
        time_one(*arguments.one)
    else:
        parts[arguments.part](arguments.seeds, HAS_TICK and not arguments.no_tick)
