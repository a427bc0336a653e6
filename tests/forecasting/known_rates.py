"""Fits whose parameters are given, so that forecasts can be checked with no inference."""

import jax
import numpy as np
import xarray as xr

import contim_ppl as cp
from contim_ppl import partners, relations
from contim_ppl.building.clocks import Clock
from contim_ppl.stream_fit import StreamFit

NODES = 6
LAGS = Clock("lag", (0.0, 0.1, 0.5, 2.0, 8.0))
FALLING = cp.Curve(LAGS, np.array([1.6, 1.2, 0.8, 0.4]))  # its integral is one


def fit_of(events, *processes):
    """A fit to the events whose posterior draws are the processes' parameters."""
    draws = jax.tree.map(lambda *x: np.array(x, float), *(p.rate for p in processes))
    kind = StreamFit if isinstance(events, cp.EventStreams) else cp.Fit
    return kind(
        model="known",
        method="gibbs",
        events=events,
        sites=xr.Dataset(),
        derived=xr.Dataset(coords={"stream": getattr(events, "streams", [])}),
        rates=draws.continued(),
        mean_rate=None,
        families=(),
        converged=True,
    )


def known(kind, end=40.0):
    """The true fit of one of the `KINDS` of process, and its events up to `end`."""
    options = {
        "undirected": {"directed": False},
        "bipartite": {"bipartite": True, "nodes": {"senders": [0, 1, 2], "receivers": [3, 4, 5]}},
        "presence": {
            "presence": {0: (None, end + 1), 1: (end + 2, None)},
            "gaps": [(end + 2.5, end + 3)],
        },
        "stays": {
            "presence": {
                0: [(None, 10), (20, end + 0.5), (end + 1.5, end + 2), (end + 3, None)],
                1: [(None, end - 1), (end + 0.5, end + 1.5), (end + 2, end + 3)],
                2: [(None, end - 1), (end + 5, None)],
            },
            "gaps": [(end + 2.5, end + 2.8)],
        },
    }.get(kind, {})
    empty = cp.EdgeEvents.empty(**({"nodes": NODES} | options), start=0.0, end=end)
    process = _process(kind, empty)
    events = process.simulate(1)
    return fit_of(events, process), events


KINDS = ["relations", "undirected", "bipartite", "presence", "groups", "labels", "rules", "stays"]


def _process(kind, empty):
    rng = np.random.default_rng(0)

    def weights():
        return rng.gamma(4, 1 / 4, (NODES, 2))

    if kind == "labels":
        kernels = cp.Curve(LAGS, np.array([[4.0, 0, 0, 0], [0, 0, 2, 2]]) + 1e-3)
        terms = [
            cp.background(0.03, sender=weights(), receiver=weights(), labelled=True),
            cp.excitation(relations.REPLY, np.array([0.1, 0.9]), kernels, labelled=True),
        ]
        return cp.EdgeProcess(
            empty, terms, labels=cp.Labels(np.empty(0, int), np.array([0.6, 0.4]))
        )
    pair = None
    if kind == "groups":
        pair = cp.GroupEffect([0, 0, 0, 1, 1, 1], np.array([[1.5, 0.2], [0.8, 1.0]]))
    terms = [cp.background(0.02, sender=weights(), receiver=weights(), pair=pair)]
    possible = relations.possible_in(empty)
    for relation in possible:
        if kind == "rules" and relation.free:
            rules = [partners.recent(3), partners.shared(2), partners.active(4), partners.anyone()]
            terms.append(cp.excitation(relation, 0.015, FALLING, partners=rules))
        else:
            scale = 0.006 if relation.free else 0.09
            ends = {"sender": weights(), "receiver": weights()}
            terms.append(cp.excitation(relation, scale, FALLING, pair=pair, **ends))
    if kind == "relations":
        terms.append(cp.excitation(relations.NETWORK, 0.002, FALLING))
    rhythm = cp.Curve(Clock("periodic", (0.0, 1.0, 2.0, 3.0)), np.array([1.6, 0.3, 1.0]))
    return cp.EdgeProcess(empty, terms, rhythm=rhythm)


def pair_counts(events):
    """The window's count of each pair; both ways round if undirected."""
    counts = np.zeros((events.num_nodes,) * 2)
    np.add.at(counts, (events.source[events.num_history :], events.target[events.num_history :]), 1)
    return counts if events.directed else counts + counts.T
