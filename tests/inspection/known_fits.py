"""Networks with a known rate, and fits that hold that rate, so that no inference is needed."""

import dataclasses
from functools import cache

import jax
import numpy as np
import xarray as xr

import contim_ppl as cp
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.tick_order import order_within
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.results.derived import derived_variables
from contim_ppl.results.tick_scoring import scoring_multipliers
from contim_ppl.stream_fit import StreamFit

KINDS = ["relational", "undirected", "bipartite", "presence", "labelled", "streams"]


def fit_of(process, events, num_draws=1, spread=0.3, horizon=None):
    """A fit of the events whose one draw is the process's rate; or whose draws scatter round it."""
    rng = np.random.default_rng(0)

    def scattered(array):
        noise = rng.normal(size=(num_draws, *np.shape(array))) * spread * (num_draws > 1)
        return np.asarray(array, float) * np.exp(noise)

    rates = jax.tree.map(scattered, process.rate)
    if rates.label_probs is not None:
        probs = rates.label_probs / rates.label_probs.sum(axis=1, keepdims=True)
        rates = dataclasses.replace(rates, label_probs=probs)
    risk = RiskSet(order_within(process.as_edges(events), rates.tick).events)
    exposures = Exposures(rates.specs, risk, rates.rhythm_clock)
    by_draw = [exposures.under(rates.draw(draw).rhythm) for draw in range(num_draws)]

    def cells(term, draw):
        size = rates.specs[term].components
        even = np.full((len(risk.events.t), size), 1 / size)
        labels = even if term == rates.labelled_reply else None
        return by_draw[draw][term].of_cells(rates.draw(draw).factors[term], labels)

    terms = [np.array([cells(t, d) for d in range(num_draws)]) for t in range(len(rates.specs))]
    derived = derived_variables(rates, terms, exposures, 1)
    fit = (StreamFit if isinstance(events, cp.EventStreams) else cp.Fit)(
        model="known",
        method="gibbs",
        events=events,
        sites=xr.Dataset(),
        derived=derived,
        rates=rates.continued(),
        mean_rate=None,
        families=(),
        converged=True,
    )
    return dataclasses.replace(fit, scoring=scoring_multipliers(fit)).with_horizon(horizon)


def process_of(kind, level=1.0, excitation=1.0, nodes=6):
    """A process of one of the `KINDS`, with some 40 events for each unit of `level`."""
    rng = np.random.default_rng(KINDS.index(kind))
    lags = cp.clocks.Clock("lag", (0.0, 0.013, 0.05, 0.21, 0.8, 3.1))

    def curve(clock, components):
        return cp.Curve(clock, rng.uniform(0.1, 1, (components, clock.size)))

    def weights(components=2):
        return rng.gamma(3, 1 / 3, (nodes, components))

    if kind == "streams":
        window = cp.EventStreams.empty(["a", "b", "c"], [0.0, 2.0], [6.0, 7.0])
        baseline, matrix = level * np.array([0.4, 0.8, 1.2]), rng.uniform(0, 0.6, (3, 3))
        return cp.StreamProcess(window, baseline, matrix, curve(lags, 3), excitation)
    names = [f"n{number:02}" for number in range(nodes)]
    options = {
        "relational": {"timezone": "Europe/Paris"},
        "undirected": {"directed": False},
        "bipartite": {"bipartite": True},
        "presence": {
            "presence": {"n00": ("2024-03-28", None), "n01": (None, "2024-04-01")},
            "gaps": [("2024-03-29", "2024-03-30")],
        },
    }.get(kind, {})
    if kind == "bipartite":
        names = {"senders": names[: nodes // 2], "receivers": names[nodes // 2 :]}
    window = cp.EdgeEvents.empty(names, "2024-03-25", "2024-04-04", **options)
    scale = level * 2.5 / nodes**2 * (3 if kind in ("undirected", "bipartite") else 1)
    calendar = curve(cp.clocks.calendar(window, 4), 2)
    if kind == "labelled":
        terms = [
            cp.background(scale, calendar, sender=weights(), receiver=weights(), labelled=True),
            cp.excitation(
                cp.relations.REPLY, excitation * np.array([0.2, 1]), curve(lags, 2), labelled=True
            ),
        ]
        return cp.EdgeProcess(window, terms, labels=cp.Labels(np.empty(0, int), np.ones(2) / 2))
    groups = cp.GroupEffect(np.arange(nodes) % 2, rng.uniform(0.5, 1.5, (2, 2, 2)))
    terms = [cp.background(scale, calendar, sender=weights(), receiver=weights(), pair=groups)]
    rules = [cp.partners.recent(2), cp.partners.active(4)]
    for relation in cp.relations.possible_in(window):
        fixed, size = {end: weights() for end in relation.target}, 0.08 * excitation
        if relation is cp.relations.RECEIVER_RECEIVED:
            fixed, size = fixed | {"sender": weights(), "pair": groups}, size / nodes
        elif relation.free:
            fixed["partners"] = rules
        terms.append(cp.excitation(relation, size, curve(lags, 2), **fixed))
    network = 0.1 * excitation / nodes**2
    terms.append(cp.excitation(cp.relations.NETWORK, network, curve(lags, 1)))
    rhythm = cp.Curve(cp.clocks.periodic(window, "1 day", 24), np.repeat([0.3, 1.2, 1.6, 0.9], 6))
    return cp.EdgeProcess(window, terms, rhythm=rhythm if kind != "bipartite" else None)


@cache
def known_fit(kind, level=1.0, num_draws=1, nodes=6):
    """`fit_of` a network that was simulated from `process_of`."""
    process = process_of(kind, level, nodes=nodes)
    return fit_of(process, process.simulate(seed=1), num_draws)
