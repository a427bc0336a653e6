"""Time-rescaling residuals: under a right model, the rate's integral between events is Exp(1)."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import kolmogorov

from contim_ppl.data.labels import label_index
from contim_ppl.inspection.compensator import Compensator
from contim_ppl.inspection.rows import Scored, draw_labels, own_rng
from contim_ppl.partners import ContactIndex
from contim_ppl.relations import Edges, End
from contim_ppl.simulation import Brood, Simulator

_MARKERS_PER_EVENT = 8
_FILLED_AT_ONCE = 20_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Residuals:
    """Rescaled gaps between events, which a right model makes independent and Exp(1).

    Attributes:
        values: The residuals in time order; by node, one node after another.
        owner: Each residual's row in `counts`.
        counts: The observed and expected events of each node, or of the whole network.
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
        return self.counts.assign(
            **{name: pd.arrays.FloatingArray(own, sizes == 0) for name, own in columns.items()}
        )

    def of(self, node: Any) -> "Residuals":
        """The residuals of one node or stream."""
        if self.counts.index.name is None:
            raise ValueError('These residuals are not by node. Use fit.residuals(by="node").')
        row = int(label_index(self.counts.index.to_numpy(), node, str(self.counts.index.name)))
        if not len(values := self.values[self.owner == row]):
            raise ValueError(f"{node!r} has no events in this window. Choose another.")
        return Residuals(values, np.zeros(len(values), int), self.counts.iloc[[row]])

    def plot(self, ax: Any = None, label: str | None = None) -> Any:
        """A QQ plot against Exp(1), with the band in which the KS test passes at 5%."""
        from contim_ppl.inspection.check_plots import plot_residuals

        return plot_residuals(self, ax, label)


def residuals(scored: Scored, by: str | None, seed: int) -> Residuals:
    """See `Fit.residuals`."""
    choices = ["node", "stream"] if scored.is_streams else ["node", "sender", "receiver"]
    if by not in [None, *choices]:
        raise ValueError(f"by={by!r} must be None or one of {choices}.")
    rng = own_rng(seed)
    points = _untied(scored, rng)
    if by is not None:
        return _by_node(scored, points, "receiver" if by == "receiver" else "sender", rng)
    marks = np.append(np.sort(points.t), scored.events.t_end)
    steps = Compensator(scored).at(marks, scored.members).steps
    counts = pd.DataFrame({"events": len(points.t), "expected": steps.sum()}, index=["all"])
    return Residuals(steps[:-1], np.zeros(len(points.t), int), counts)


def _untied(scored: Scored, rng: np.random.Generator) -> Edges:
    """The events; if any are tied, each moved to a random time within its timestamp's step.

    It moves back, because the rate in that stretch has just the history that the event had.
    """
    points = scored.points
    if np.diff(points.t).all():
        return points
    step = scored.given.resolution if scored.is_streams else scored.events.resolution
    t = points.t - step * rng.random(len(points.t))
    return points._replace(t=np.maximum(t, scored.events.t_start))


def _by_node(scored: Scored, points: Edges, end: End, rng: np.random.Generator) -> Residuals:
    """Measure each node's gaps by counting markers: Poisson points at c times the model's rate.

    Partner rules leave a node's integral with no closed form, but the simulator can draw from
    it. Under a right model the count in a gap is exactly geometric, whatever c is.
    """
    directed, size = scored.events.directed, len(scored.nodes)
    own = points.as_triggers(directed)
    node = getattr(own, end)
    # A mark at infinity closes each node's last gap.
    marks = np.sort(np.append(node + 1j * own.t, [complex(n, np.inf) for n in range(size)]))
    count = np.zeros(len(marks), np.int64)
    for markers in _markers(scored, end, rng):
        markers = markers.as_triggers(directed)
        place = np.searchsorted(marks, np.sort(getattr(markers, end) + 1j * markers.t))
        count += np.bincount(place, minlength=len(marks))
    owner, is_last = marks.real.astype(int), np.isinf(marks.imag)
    counts = {
        "events": np.bincount(node, minlength=size),
        "expected": np.bincount(owner, count, size) / _MARKERS_PER_EVENT,
    }
    # Dropping the unfinished last gaps would favour short ones, so each is finished at random.
    # One with no marker would be all chance, and can go.
    kept = ~is_last | (count > 0)
    chance = np.where(is_last, 1.0, 1 / (1 + _MARKERS_PER_EVENT))[kept]
    rest = -np.log1p(-rng.random(len(chance)) * chance)
    values = count[kept] * np.log1p(1 / _MARKERS_PER_EVENT) + rest
    table = pd.DataFrame(counts, index=scored.nodes)
    return Residuals(values, owner[kept], table, 1 if directed else 2)


def _markers(scored: Scored, end: End, rng: np.random.Generator) -> Any:
    """Batches of background events and of the observed events' direct offspring."""
    events, edges = scored.events, Edges.of(scored.events)
    has_rules = any(spec.partners for spec in scored.specs)
    contacts = ContactIndex(edges, events.num_nodes) if has_rules else None
    batches = scored.members * -(-_MARKERS_PER_EVENT // len(scored.members))
    for member in batches:
        boost = _MARKERS_PER_EVENT / len(batches)
        factors = tuple(own._replace(scale=own.scale * boost) for own in member.factors)
        simulator = Simulator(dataclasses.replace(member, factors=factors), scored.risk, rng)
        labels = np.zeros(len(edges.t), int)
        if member.labelled_reply is not None:
            labels = draw_labels(scored.prediction.labels, rng)
        brood = Brood.join([simulator.immigrants(), simulator.offspring(edges, labels)])
        needed = getattr(brood, end) if events.directed else np.minimum(*brood[:2])
        parts, unfilled = [brood.at(needed >= 0)], np.flatnonzero(needed < 0)
        for start in range(0, len(unfilled), _FILLED_AT_ONCE):
            assert contacts is not None
            rows = unfilled[start : start + _FILLED_AT_ONCE]
            parts.append(simulator.fill(brood.at(rows), contacts))
        yield Brood.join(parts).edges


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
