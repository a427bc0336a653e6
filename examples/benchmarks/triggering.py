"""How near each edge model's branching ratio is to the truth, on networks that none contains."""

import argparse
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from protocol import print_table

import contim_ppl as cp

sys.path.append(str(Path(__file__).parents[2] / "tests"))
import truths

MODELS = ["np_hp", "np_hp_c", "constant_background", "exponential_hawkes", "relational"]
REPLIES = [(0.2, 2), (0.4, 0.1), (0.6, 1)]  # per event, and their mean lag in hours
FIRST_SEED = 200  # lower ones served to choose the method


def errors(seeds: int) -> pd.DataFrame:
    """One row for each fit: its error, and whether its 90% interval holds the truth."""
    networks = {kind: partial(truths.network, kind) for kind in truths.KINDS}
    networks["College, shuffled"] = partial(truths.shuffled, cp.datasets.college())
    designs = [("none", 0, 1, "s"), *(("replies", *own, "s") for own in REPLIES)]
    designs += [("dates", 0.5, 1, "D")]
    rows = []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        for name, network in networks.items():
            for design, replies, hours, tick in designs:
                events, truth = network(replies, hours / 24, seed, tick=tick)
                for model in MODELS:
                    fit = cp.vi(getattr(cp.models, model), events, progress_bar=False)
                    draws = fit.posterior["branching_ratio"]
                    if design == "dates":
                        draws = fit.posterior["share"].sel(term="reply")
                    low, high = np.quantile(draws, [0.05, 0.95])
                    found = {"error": float(draws.mean()) - truth, "covers": low <= truth <= high}
                    rows.append({"design": design, "network": name, "model": model, **found})
                    print(seed, replies, *rows[-1].values(), sep=",", file=sys.stderr)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    warnings.simplefilter("ignore", cp.DataWarning)
    for design, fits in errors(parser.parse_args().seeds).groupby("design", sort=False):
        rows = []
        for name, own in fits.groupby("network", sort=False):
            by_model = own.groupby("model", sort=False).error
            cells = {m: f"{e.mean():+.3f} ({e[e.abs().idxmax()]:+.3f})" for m, e in by_model}
            rows.append({design: name, **cells})
        coverage = fits.groupby("model", sort=False).covers.mean().map("{:.0%}".format)
        print_table([*rows, {design: "90% interval covers", **coverage}])


if __name__ == "__main__":
    main()
