"""The noise sweep of "Cumulants of Hawkes Processes are Robust to Observation Noise".

Ten streams are simulated, their timestamps are jittered more and more, and the excitation matrix
is estimated. With the `benchmark` extra installed, tick's estimators are drawn beside `nphc`.

    python examples/noise_sweep.py --seeds 2 --output noise-sweep.png
"""

import argparse
from importlib.util import find_spec

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from benchmarks import noise_designs as designs

import contim_ppl as cp

METHODS = {"contim_ppl nphc": lambda streams: cp.nphc(streams).excitation}
if find_spec("tick"):
    METHODS |= {
        "tick NPHC": lambda streams: designs.tick_nphc(
            streams.to_tick(), designs.best_bandwidth(streams, designs.PAPER)
        ),
        "tick ADM4": lambda streams: designs.tick_adm4(streams.to_tick()),
        "tick Wiener-Hopf": lambda streams: designs.tick_wiener_hopf(streams.to_tick()),
    }
EDGES = np.count_nonzero(designs.PAPER)
MEASURES = {
    "relative error": designs.relative_error,
    "PR-AUC": designs.pr_auc,
    f"precision@{EDGES}": lambda estimate, truth: designs.precision_at(estimate, truth, EDGES),
}


def sweep(variances, seeds):
    rows = []
    for variance in variances:
        for seed in range(seeds):
            truth, streams = designs.paper(np.random.default_rng(2000 + seed), variance)
            for method, estimator in METHODS.items():
                estimate = estimator(streams)
                scores = {name: measure(estimate, truth) for name, measure in MEASURES.items()}
                rows.append({"method": method, "variance": variance, **scores})
    return pd.DataFrame(rows).groupby(["method", "variance"]).mean()


def draw(table):
    figure, axes = plt.subplots(1, 3, figsize=(10, 3), layout="constrained")
    for ax, measure in zip(axes, MEASURES, strict=True):
        for method, marker in zip(METHODS, "os^v", strict=False):
            size = 9 if marker == "o" else 4  # ours stays visible where lines coincide
            ax.plot(table.loc[method, measure], marker=marker, markersize=size, label=method)
        ax.set(xscale="log", xlabel="variance of the jitter", ylabel=measure)
    axes[0].set_yscale("log")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variances", type=float, nargs="+", default=[0.1, 1, 5, 25])
    parser.add_argument("--seeds", type=int, default=1, help="data sets per variance")
    parser.add_argument("--output", default="noise-sweep.png")
    arguments = parser.parse_args()
    results = sweep(arguments.variances, arguments.seeds)
    print(results.round(3).to_string())
    draw(results).savefig(arguments.output, dpi=80)
