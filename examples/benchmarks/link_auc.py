"""Link AUC of the recommended model on Reality, Enron and MID, under MULCH's protocol.

For each of 100 published starts, every cell of the N × N matrix is scored by the probability of an
event in the window, given the events up to the start. The diagonal counts, with the score zero.
"""

import argparse
import warnings

import numpy as np
import protocol

import contim_ppl as cp
from contim_ppl.forecasting.scores import auc

TARGETS = {"reality": 0.955, "enron": 0.875, "mid": 0.985}
DRAWS = 200


def window_aucs(fit: cp.Fit, test: cp.EdgeEvents, start: float, end: float) -> tuple[float, float]:
    """The AUC of the forecast, and of each pair's past count in both directions."""
    window = test.window(start, end)
    past, came = np.zeros((2, test.num_nodes, test.num_nodes))
    np.add.at(past, (test.source[: window.num_history], test.target[: window.num_history]), 1)
    came[window.source[window.num_history :], window.target[window.num_history :]] = 1
    forecast = fit.forecast(test, start, end, num_samples=DRAWS, point_estimate=True)
    probability = forecast.probability(test.nodes[:, None], test.nodes)
    model, counts = (
        auc(score[came > 0], score[came == 0]) for score in (probability, past + past.T)
    )
    return model, counts


def measure(name: str) -> dict[str, str]:
    """One data set's row."""
    train, test = protocol.load(name)
    starts, length = protocol.auc_windows(name)
    fit = cp.vi(cp.models.relational, train, progress_bar=False)
    aucs, seconds = protocol.timed(
        lambda: np.array([window_aucs(fit, test, start, start + length) for start in starts])
    )
    return {
        "data": name,
        "relational": f"{aucs[:, 0].mean():.4f}",
        "sd over windows": f"{aucs[:, 0].std():.3f}",
        "target": f"{TARGETS[name]:.3f}",
        "past counts": f"{aucs[:, 1].mean():.4f}",
        "CPU s per window": f"{seconds / len(starts):.2f}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", choices=TARGETS, default=list(TARGETS))
    warnings.simplefilter("ignore", cp.ExplosionWarning)
    protocol.print_table([measure(name) for name in parser.parse_args().data])
