"""Fit a network by vi() and by gibbs(), score held-out events, and overlay the two posteriors.

python examples/quickstart.py                 a simulated network whose truth is known
python examples/quickstart.py messages.csv    your own file of sender, receiver and time
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import contim_ppl as cp

REPLY_RATIO, MEDIAN_LAG_HOURS = 0.4, 2.0


def simulated_network() -> cp.EdgeEvents:
    """Two teams over 60 days, one busy early and one late."""
    window = cp.EdgeEvents.empty(80, "2024-01-01", "2024-03-01")
    calendar, lags = cp.clocks.calendar(window), cp.clocks.log_lag(window)
    teams = np.repeat(np.eye(2), 40, axis=0) + 0.05
    weights = teams * np.random.default_rng(0).gamma(4, 1 / 4, (80, 1))
    busy = 0.3 + 0.7 * np.exp(-(((calendar.centres - np.array([[10], [30]])) / 8) ** 2))
    answered = 1 - 0.5 ** (lags.edges / (MEDIAN_LAG_HOURS / 24))
    kernel = cp.Curve(lags, lags.size * np.diff(answered))
    terms = [
        cp.background(0.02, cp.Curve(calendar, busy), sender=weights, receiver=weights),
        cp.excitation(cp.relations.REPLY, REPLY_RATIO, kernel),
    ]
    return cp.EdgeProcess(window, terms).simulate(seed=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="an edge list; by default, a simulated network")
    parser.add_argument("--unit", help='what numeric times are in, such as "s" or "days"')
    parser.add_argument("--components", type=int, default=2)
    parser.add_argument("--figure", type=Path, default=Path("quickstart.png"))
    arguments = parser.parse_args()

    try:
        if arguments.file:
            events = cp.read_edges(arguments.file, unit=arguments.unit)
        else:
            events = simulated_network()
            print(f"Truth: branching ratio {REPLY_RATIO}, typical lag {MEDIAN_LAG_HOURS:g} hours.")
        train, test = events.split(0.7)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(events)

    model = cp.models.np_hp
    options = {"components": arguments.components, "progress_bar": sys.stderr.isatty()}
    fits = {
        "vi": cp.vi(model, train, **options),
        "gibbs": cp.gibbs(model, train, num_chains=2, num_warmup=150, num_samples=900, **options),
    }
    for fit in fits.values():
        print(f"\n{fit.summary()}")
        print(f"Held-out log-likelihood per event: {fit.log_likelihood(test) / len(test):.3f}")

    cp.compare_posteriors(fits).plot().savefig(arguments.figure, dpi=100)
    print(f"\nThe two posteriors are overlaid in {arguments.figure}.")


if __name__ == "__main__":
    main()
