"""Matches components between chains or fits, which may each have them in another order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from contim_ppl.building.terms import Factors


class Family(NamedTuple):
    """Terms whose components can be reordered together, and each site's axis of those components.

    Axes count from the end, so they hold for draws too.
    """

    terms: tuple[int, ...]
    axes: dict[str, int]


def signatures(factors: Sequence[Factors]) -> np.ndarray:
    """One row per component of some terms, from draws of their factors: who, when, and how much."""
    parts = []
    for own in factors:
        level = own.scale.astype(float)
        profiles = []
        for weights in (own.sender, own.receiver):
            if weights is not None:
                level = level * weights.mean(axis=1)
                profiles.append(weights.mean(axis=0, dtype=float).T)
        curve = (level[..., None] * (1 if own.curve is None else own.curve)).mean(axis=0)
        share = curve.sum(axis=1, keepdims=True) / curve.sum()
        parts += [np.sqrt(share * p / p.sum(axis=1, keepdims=True)) for p in (*profiles, curve)]
    return np.hstack(parts)


def by_size(signature: np.ndarray) -> np.ndarray:
    """The order that puts the largest component first."""
    return np.argsort(-(signature**2).sum(axis=1), kind="stable")


def matching(reference: np.ndarray, signature: np.ndarray) -> np.ndarray:
    """The order in which the signature's components best resemble the reference's."""
    return linear_sum_assignment(reference @ signature.T, maximize=True)[1]
