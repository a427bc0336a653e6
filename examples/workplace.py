"""How much more do colleagues meet when they share a department? An undirected network.

The data are two weeks of face-to-face contacts in an office building, from SocioPatterns
(Génois et al., 2015).

    CONTIM_PPL_DATA=folder python examples/workplace.py
"""

import os
import sys
from pathlib import Path

import numpyro
import numpyro.distributions as dist
import pandas as pd

import contim_ppl as cp

SLOT = 20  # the badges report every so many seconds while a contact lasts


def model(events, department):
    rhythm, level = cp.priors.sample_rhythm("rhythm_curve", events, "1 day")
    scale = numpyro.sample("scale", dist.Exponential(level / cp.priors.pair_rate(events)))
    ratio = numpyro.sample("same_department", dist.LogNormal(0.0, 2.0))
    sociability = cp.priors.sample_weights("sociability", events)
    repeats = numpyro.sample("repeats", cp.priors.offspring_prior(0.5 / level))
    g = cp.priors.sample_lag_curve("g", cp.clocks.log_lag(events))
    pair = cp.same_group(department, ratio)
    terms = [
        cp.background(scale, sender=sociability, receiver=sociability, pair=pair),
        cp.excitation(cp.relations.REPEAT, repeats, g),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms, rhythm=rhythm), obs=events)


folder = Path(os.environ.get("CONTIM_PPL_DATA", "."))
path = folder / "workplace_InVS_tij.dat.zip"
if not path.exists():
    sys.exit(f"Set CONTIM_PPL_DATA to the folder that holds {path.name} and its metadata.")
slots = pd.read_csv(path, sep=" ", names=["t", "i", "j"])
# A long conversation fills many slots in a row. Its start is the event.
starts = slots[slots.groupby(["i", "j"])["t"].diff() != SLOT]
events = cp.EdgeEvents.from_frame(starts, unit="s", directed=False)
staff = pd.read_csv(folder / "workplace_InVS_metadata.txt", sep="\t", header=None, index_col=0)

fit = cp.gibbs(model, events, department=events.node_values(staff[1]), num_chains=2)
print(fit.summary())
low, median, high = fit.posterior["same_department"].quantile([0.05, 0.5, 0.95]).values
print(
    f"\nSharing a department multiplies the rate of unprompted contacts by {median:.1f} "
    f"(90% interval {low:.1f} to {high:.1f})."
)
