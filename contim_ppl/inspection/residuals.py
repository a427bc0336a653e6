"""Time-rescaling residuals: under a right model, the rate's integral between events is Exp(1)."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import kolmogi, kolmogorov

from contim_ppl.building.relations import PAIR, Edges
from contim_ppl.data.names import name_index
from contim_ppl.inspection.predictive import draw_one_step
from contim_ppl.inspection.rows import Scored, own_rng

_MARKERS_PER_EVENT = 8


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Residuals:
    """Rescaled gaps between events, which a right model makes independent and Exp(1).

    Attributes:
        values: The residuals in time order; by node, one node after another.
        owner: Each residual's row in `counts`.
        counts: The observed and expected events of each node or pair, or of the whole network.
        repeats: In how many nodes' residuals each event takes part.
    """

    values: np.ndarray
    owner: np.ndarray
    counts: pd.DataFrame
    repeats: int = 1

    def __repr__(self) -> str:
        return (
            f"<Residuals: {len(self.values):,} with mean {self.values.mean():.3f}; "
            f"KS distance {self.statistic:.4f}, p = {self.p_value:.2g}>"
        )

    @cached_property
    def statistic(self) -> float:
        """The Kolmogorov-Smirnov distance between all the residuals and Exp(1)."""
        return float(_distances(np.sort(self.values), np.array([len(self.values)]))[0])

    @property
    def p_value(self) -> float:
        """The p-value of `statistic`. A small one says that the model is wrong."""
        return float(_p_values(self.statistic, len(self.values) / self.repeats))

    @cached_property
    def table(self) -> pd.DataFrame:
        """Each node's events, expected events, KS distance and p-value (NA with no residual)."""
        sizes = np.bincount(self.owner, minlength=len(self.counts))
        ordered = self.values[np.lexsort((self.values, self.owner))]
        distance = np.zeros(len(sizes))
        distance[sizes > 0] = _distances(ordered, sizes[sizes > 0])
        columns = {"statistic": distance, "p_value": _p_values(distance, np.maximum(sizes, 1))}
        masked = {name: pd.arrays.FloatingArray(own, sizes == 0) for name, own in columns.items()}
        return self.counts.assign(**masked)

    def of(self, node: Any) -> "Residuals":
        """The residuals of one node or stream."""
        if self.counts.index.name is None:
            raise ValueError('These residuals are not by node. Use fit.residuals(by="node").')
        row = int(name_index(self.counts.index.to_numpy(), node, str(self.counts.index.name)))
        if not len(values := self.values[self.owner == row]):
            raise ValueError(f"{node!r} has no events in this window. Choose another.")
        return Residuals(values, np.zeros(len(values), int), self.counts.iloc[[row]])

    def plot(self, ax: Any = None, label: str | None = None) -> Any:
        """A QQ plot against Exp(1), with the band in which the KS test passes at 5%."""
        from contim_ppl.inspection.check_plots import plot_residuals

        margin = kolmogi(0.05) / ks_scale(len(self.values) / self.repeats)
        verdict = f"KS {self.statistic:.3f}, p = {self.p_value:.2g}"
        return plot_residuals(self.values, margin, f"{label}: {verdict}" if label else verdict, ax)


def residuals(scored: Scored, by: str | None, seed: int) -> Residuals:
    """See `Fit.residuals`."""
    choices = ["node", "stream"] if scored.is_streams else ["node", "sender", "receiver", "pair"]
    if by not in [None, *choices]:
        raise ValueError(f"by={by!r} must be None or one of {choices}.")
    rng = own_rng(seed)
    points = _untied(scored, rng)
    if by is not None:
        return _by_group(scored, points, "sender" if scored.is_streams else by, rng)
    marks = np.append(np.sort(points.t), scored.events.t_end)
    steps = scored.prediction.compensator.at(marks, scored.members).steps
    counts = pd.DataFrame({"events": len(points.t), "expected": steps.sum()}, index=["all"])
    return Residuals(steps[:-1], np.zeros(len(points.t), int), counts)


def _untied(scored: Scored, rng: np.random.Generator) -> Edges:
    """The events; if any are tied, each moved to a random time within its timestamp's step.

    It moves within the stretch whose rate has just the history that the event had: the step before
    it or, for a fit that knows the clock's tick, the step around it.
    """
    points = scored.points
    if np.diff(points.t).all():
        return points
    step = scored.given.resolution if scored.is_streams else scored.events.resolution
    tick = scored.members[0].tick
    t = points.t + tick / 2 - (tick or step) * rng.random(len(points.t))
    return points._replace(t=np.clip(t, scored.events.t_start, scored.events.t_end))


def _by_group(scored: Scored, points: Edges, by: str, rng: np.random.Generator) -> Residuals:
    """Measure each group's gaps by counting markers: Poisson points at c times the model's rate.

    Partner rules leave a node's integral with no closed form, but the simulator can draw from
    it. Under a right model the count in a gap is exactly geometric, whatever c is.
    """
    size, index = scored.events.num_nodes, scored.actors
    ends = [by] if by in PAIR and scored.events.directed else PAIR

    def keyed(edges: Edges) -> np.ndarray:
        """Key + i·time, which NumPy orders by key first."""
        if by == "pair":
            return np.minimum(*edges[:2]) * np.int64(size) + np.maximum(*edges[:2]) + 1j * edges.t
        return np.concatenate([getattr(edges, end) + 1j * edges.t for end in ends])

    own = keyed(points)
    keys = np.unique(own.real) if by == "pair" else np.arange(len(index))
    marks = np.sort(np.append(own, keys + complex(0, np.inf)))  # infinity closes each last gap
    count = np.zeros(len(marks), np.int64)
    for markers in _markers(scored, rng):
        place = np.searchsorted(marks, np.sort(keyed(markers)))
        count += np.bincount(place, minlength=len(marks) + 1)[:-1]
    owner, is_last = np.searchsorted(keys, marks.real), np.isinf(marks.imag)
    if by == "pair":
        # A pair is watched from its first event on, which leaves out the N² that have none.
        watched = np.append(False, ~is_last[:-1])
        owner, is_last, count = owner[watched], is_last[watched], count[watched]
        nodes = [scored.events.nodes[node] for node in np.divmod(keys.astype(np.int64), size)]
        index = pd.MultiIndex.from_arrays(nodes, names=["one", "other"])
    counts = {
        "events": np.bincount(owner[~is_last], minlength=len(keys)),
        "expected": np.bincount(owner, count, len(keys)) / _MARKERS_PER_EVENT,
    }
    # Dropping the unfinished last gaps would favour short ones, so each is finished at random.
    # One with no marker would be all chance, and can go.
    kept = ~is_last | (count > 0)
    if not kept.any():
        raise ValueError('No pair has a second event or is expected to. Use by="node".')
    chance = np.where(is_last, 1.0, 1 / (1 + _MARKERS_PER_EVENT))[kept]
    rest = -np.log1p(-rng.random(len(chance)) * chance)
    values = count[kept] * np.log1p(1 / _MARKERS_PER_EVENT) + rest
    return Residuals(values, owner[kept], pd.DataFrame(counts, index), len(own) // len(points.t))


def _markers(scored: Scored, rng: np.random.Generator) -> Iterator[Edges]:
    """The markers, in batches that are each about as many as the events, or fewer."""
    batches = scored.members * -(-_MARKERS_PER_EVENT // len(scored.members))
    boost = _MARKERS_PER_EVENT / len(batches)
    for member in batches:
        yield draw_one_step(scored, member.scaled(boost), rng)


def _distances(ordered: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The KS distance from Exp(1) of each of some sorted samples, which lie end to end."""
    starts, size = np.cumsum(sizes) - sizes, np.repeat(sizes, sizes)
    middle = (np.arange(len(ordered)) - np.repeat(starts, sizes) + 0.5) / size
    return np.maximum.reduceat(np.abs(-np.expm1(-ordered) - middle) + 0.5 / size, starts)


def ks_scale(size: Any) -> Any:
    """What makes a KS distance follow Kolmogorov's limit law, with a small-sample correction."""
    return np.sqrt(size) + 0.12 + 0.11 / np.sqrt(size)


def _p_values(distance: Any, size: Any) -> Any:
    return kolmogorov(distance * ks_scale(size))
