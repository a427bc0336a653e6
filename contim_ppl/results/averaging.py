"""One rate that stands for many draws."""

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Factors, Slots
from contim_ppl.support.arrays import product

_TINY = 1e-300


def average_rate(draws: Rate) -> Rate:
    """One rate that stands for the mean of some draws.

    Draws trade a scale against weights and curves, so their plain means would not do. Here each
    factor's shape is averaged with the component's size as weight, which keeps all its margins.
    """
    level = None if draws.rhythm is None else draws.rhythm.mean(axis=1, keepdims=True)
    rhythm = None if level is None else (draws.rhythm / level).mean(axis=0)
    probs = None if draws.label_probs is None else draws.label_probs.mean(axis=0)
    factors = tuple(_average_factors(own, level) for own in draws.factors)
    return Rate(draws.specs, factors, draws.rhythm_clock, rhythm, probs)


def _average_factors(draws: Factors, level: np.ndarray | None) -> Factors:
    indices = {"sender": "nk", "receiver": "nk", "pair": "ghk", "curve": "kc"}
    tables = {slot: getattr(draws, slot) for slot in indices if getattr(draws, slot) is not None}
    means = {
        slot: np.einsum(f"d{indices[slot]}->dk", table, dtype=float) * draws.scale.size / table.size
        for slot, table in tables.items()
    }
    size = np.maximum(product(draws.scale, level, *means.values()), _TINY)
    shapes = {}
    for slot, table in tables.items():
        weight = size / size.sum(axis=0) / np.maximum(means[slot], _TINY)
        shapes[slot] = np.einsum(f"d{indices[slot]},dk->{indices[slot]}", table, weight)
    return Slots(size.mean(axis=0), *map(shapes.get, indices))
