"""Times simulation, and what is built on it, in CPU seconds. It uses public names only.

"first" is a call's first time in this process, with any compiling or loading that it needs. Set
NUMBA_CACHE_DIR to an empty folder to see the compiling. "later" is the mean over further seeds.
Draws differ in size, so versions are best compared by the microseconds for each event.

    python examples/benchmarks/simulation.py --fits /tmp/fits --only simulate
"""

import argparse
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
from protocol import print_table, timed
from synthetic import network

import contim_ppl as cp

DAY = 86_400.0
SECONDS, MOST_CALLS = 0.5, 30  # for the later calls of each row; there is always one
PROCESSES = [(1_000, 20), (10_000, 1_000), (200_000, 50_000)]  # events and nodes
NETWORKS = {"busy": (5_000, 10), "sparse": (5_000, 2_500), "large": (100_000, 20_000)}


def process(events, nodes, with_rules):
    """About so many events in a year: 30% replies, and 30% to partners picked by rules or not."""
    window = cp.EdgeEvents.empty(nodes, 0.0, 365 * DAY, unit="s")
    kernel = cp.exponential_curve(cp.clocks.log_lag(window), 1 / DAY)
    rules = cp.partners.usual(window) if with_rules else []
    terms = [
        cp.background(0.4 * events / (nodes * (nodes - 1) * 365 * DAY)),
        cp.excitation(cp.relations.REPLY, 0.3, kernel),
        cp.excitation(
            cp.relations.SENDER_RECEIVED, 0.3 / (len(rules) or nodes - 1), kernel, partners=rules
        ),
    ]
    return cp.EdgeProcess(window, terms)


@cache
def fitted(folder, name, model):
    """The fit of one of the `NETWORKS`, which is kept in the folder for later runs."""
    path = folder / f"{name}-{model}.nc"
    if not path.exists():
        cp.vi(getattr(cp.models, model), network(*NETWORKS[name]), progress_bar=False).save(path)
    return cp.load(path)


def week(fit):
    return fit.events, fit.events.end, fit.events.end + 7 * DAY


# Each takes a fit and a seed, and returns the number of events that it simulated.
CALLS = {
    "simulate": lambda fit, seed: len(fit.simulate(seed=seed)),
    "continue": lambda fit, seed: len(fit.simulate(*week(fit), seed=seed)),
    "forecast": lambda fit, seed: fit.forecast(*week(fit), seed=seed).total.sum(),
    "check": lambda fit, seed: checked(fit, seed, one_step=False),
    "one-step": lambda fit, seed: checked(fit, seed, one_step=True),
}


def checked(fit, seed, one_step):
    check = fit.predictive_check(num_draws=2, one_step=one_step, seed=seed, progress_bar=False)
    return check.simulated["events"].sum()


def measure(call):
    first, sizes, seconds = timed(partial(call, 0))[1], [], []
    while sum(seconds) < SECONDS and len(sizes) < MOST_CALLS:
        size, spent = timed(partial(call, len(sizes) + 1))
        sizes.append(size)
        seconds.append(spent)
    return {
        "events": f"{np.mean(sizes):,.0f}",
        "first": f"{first:.3f}",
        "later": f"{np.mean(seconds):.4f}",
        "µs an event": f"{1e6 * sum(seconds) / sum(sizes):.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fits", type=Path, help="a folder in which to keep the fits")
    parser.add_argument("--only", nargs="+", choices=["process", *CALLS])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--models", nargs="+", default=["relational", "np_hp_c"])
    options, rows = parser.parse_args(), []
    only = options.only or ["process", *CALLS]
    warnings.simplefilter("ignore")
    for with_rules in (True, False) if "process" in only else ():
        for events, nodes in PROCESSES:
            simulate = process(events, nodes, with_rules).simulate
            row = {"call": "process", "model": "rules" if with_rules else "no rules"}
            rows.append(
                row
                | {"network": f"{nodes:,} nodes"}
                | measure(lambda seed, f=simulate: len(f(seed)))
            )
    with tempfile.TemporaryDirectory() as scratch:
        for call in filter(only.__contains__, CALLS):
            for model in options.models:
                for name in options.networks:
                    fit = fitted(options.fits or Path(scratch), name, model)
                    row = {"call": call, "model": model, "network": name}
                    rows.append(row | measure(partial(CALLS[call], fit)))
    print_table(rows)


if __name__ == "__main__":
    main()
