"""Writes the saved fit, and its score, that the tests keep for the present format version.

Run it when `FORMAT_VERSION` goes up, and keep the files of the older versions.
"""

import json
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import contim_ppl as cp
from contim_ppl.results.archive import FORMAT_VERSION


def model(events):
    """A little of everything that a file can hold."""
    lags = cp.clocks.log_lag(events, 6)
    with numpyro.plate("component", 2):
        scale = numpyro.sample("scale", dist.Exponential(1.0))
        f = cp.sample_curve("f", cp.clocks.calendar(events, 6), cp.kernels.Matern())
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(1.0, 1.0))
    kernel, rules = cp.exponential_curve(lags, 2.0), [cp.partners.recent(2)]
    terms = [
        cp.background(scale, f, sender=pi, receiver=pi),
        cp.excitation(cp.relations.REPLY, 0.3, kernel, pair=cp.same_group([0, 0, 1], 2.0)),
        cp.excitation(cp.relations.SENDER_SENT, 0.1, kernel, partners=rules),
    ]
    rhythm = cp.Curve(cp.clocks.periodic(events, "1 day", 2), np.array([0.5, 1.5]))
    numpyro.sample("events", cp.EdgeProcess(events, terms, rhythm=rhythm), obs=events)


if __name__ == "__main__":
    rng, names = np.random.default_rng(0), np.array(["a", "é", "名"])
    sender = rng.integers(3, size=30)
    minutes = pd.to_timedelta(rng.integers(10_000, size=30), "min")
    time = pd.Timestamp("2024-03-28", tz="Europe/Paris") + minutes
    events = cp.EdgeEvents(names[sender], names[(sender + rng.integers(1, 3, 30)) % 3], time)
    fit = cp.vi(model, events, num_samples=8, progress_bar=False)
    path = Path(__file__).with_name(f"format_{FORMAT_VERSION}.nc")
    fit.save(path)
    path.with_suffix(".json").write_text(json.dumps(fit.log_likelihood(events)) + "\n")
