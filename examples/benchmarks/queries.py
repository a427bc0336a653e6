"""CPU seconds of what is asked of a fit: rates, pointwise log-likelihoods, scores and checks.

It uses public names alone, so it also runs against an older version. A first call includes any
compiling, or the reading of compiled code from disk; set NUMBA_CACHE_DIR to an empty folder for a
cold start. A call that takes under three seconds is timed a second time.

    python queries.py --data reality college --calls intensity compare --fits /tmp/fits
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import arviz  # noqa: F401  (pointwise_log_likelihood would import it, which takes seconds)
import numpy as np
from protocol import load, print_table, timed

import contim_ppl as cp

POINTS = 500_000


def all_receivers(fit, test):
    """The rates from some test events' senders, at their times, to every node."""
    rows = np.linspace(0, len(test) - 1, min(len(test), POINTS // test.num_nodes)).astype(int)
    return fit.intensity(test, test.sender[rows, None], test.nodes, test.time[rows, None])


def one_sender_at_a_time(fit, test):
    """The same for 20 events, in a call each."""
    rows = np.linspace(0, len(test) - 1, 20).astype(int)
    asked = zip(test.sender[rows], test.time[rows], strict=True)
    return [fit.intensity(test, sender, test.nodes, time) for sender, time in asked]


CALLS = {
    "intensity": all_receivers,
    "intensity_loop": one_sender_at_a_time,
    "pointwise": lambda fit, test: fit.pointwise_log_likelihood(),
    "compare": lambda fit, test: cp.compare({"fit": fit}, test),
    "log_likelihood": lambda fit, test: fit.log_likelihood(test),
    "attribution": lambda fit, test: fit.attribution(),
    "residuals": lambda fit, test: fit.residuals(),
}


def fit_of(data, model, train, folder):
    """A fit by `vi`, read from the folder if it is there, and otherwise saved to it."""
    path = folder and folder / f"{data}-{model}.nc"
    if path and path.exists():
        return cp.load(path)
    fit = cp.vi(getattr(cp.models, model), train, progress_bar=False)
    if path:
        fit.save(path)
    return fit


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", default=["reality", "college", "email"])
    parser.add_argument("--models", nargs="+", default=["relational", "np_hp"])
    parser.add_argument("--calls", nargs="+", default=list(CALLS), choices=CALLS)
    parser.add_argument("--fits", type=Path, help="a folder in which fits are kept between runs")
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")  # the cost is the same whether or not a fit has converged
    for data in options.data:
        train, test = load(data)
        for model in options.models:
            fit = fit_of(data, model, train, options.fits)
            rows.append({"data": data, "model": model})
            for name in options.calls:
                call = partial(CALLS[name], fit, test)
                seconds = [timed(call)[1]]
                if seconds[0] < 3:
                    seconds.append(timed(call)[1])
                rows[-1][name] = ", then ".join(f"{own:.3g}" for own in seconds)
    print_table(rows)


if __name__ == "__main__":
    main()
