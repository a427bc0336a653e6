"""Simulated networks of any size, for timing."""

import numpy as np

import contim_ppl as cp


def network(events: int, nodes: int, seed: int = 0, resolution: float = 1.0) -> cp.EdgeEvents:
    """About this many events over a year, in seconds: five communities, replies and repeats."""
    rng, year = np.random.default_rng(seed), 365 * 86_400.0
    window = cp.EdgeEvents.empty(nodes, 0.0, year, unit="s")
    weights = rng.gamma(0.5, 1, (nodes, 1)) * (np.eye(5)[np.arange(nodes) % 5] + 0.02) + 1e-3
    pairs = (weights.sum(axis=0) ** 2 - (weights**2).sum(axis=0)).sum()
    lags = cp.clocks.log_lag(window)
    terms = [
        cp.background(0.4 * events / pairs / year, sender=weights, receiver=weights),
        cp.excitation(cp.relations.REPLY, 0.4, cp.exponential_curve(lags, 1 / 3_600)),
        cp.excitation(cp.relations.REPEAT, 0.2, cp.exponential_curve(lags, 1 / 86_400)),
    ]
    drawn = cp.EdgeProcess(window, terms).simulate(seed)
    time = np.floor(drawn.time / resolution) * resolution
    return cp.EdgeEvents(drawn.sender, drawn.receiver, time, unit="s", nodes=nodes)
