"""Multivariate Hawkes processes, as edge processes in which every stream sends to one sink."""

from functools import lru_cache
from typing import Any

import numpy as np

from contim_ppl.building.curves import Curve, SigmoidCurve
from contim_ppl.building.relations import Relation
from contim_ppl.building.terms import background, excitation
from contim_ppl.cumulants.record import many_streams_advice
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.distributions.process import EdgeProcess
from contim_ppl.support.arrays import Array, namespace

MAX_STREAMS = 200
BY_STREAM = Relation("influence", (), (), by_sender=True)


class StreamProcess(EdgeProcess):
    """Stream i has the rate baselineᵢ + Σⱼ Σₘ scaleⱼ · weightsᵢⱼ · kernelⱼ(t − tₘ), m in j.

    Its value is an `EventStreams`.

    Args:
        streams: Gives the streams, the windows and the history.
        baseline: Events per unit of model time, shape (d,).
        weights: Shape (d, d), with the excited stream first.
        curve: On a lag clock; one for all, or one for each exciting stream.
        scale: A number or shape (d,).
    """

    pytree_aux_fields = ("streams",)

    def __init__(
        self,
        streams: EventStreams,
        baseline: Array,
        weights: Array,
        curve: Curve | SigmoidCurve,
        scale: Array = 1.0,
    ) -> None:
        if not isinstance(streams, EventStreams):
            raise TypeError(f"StreamProcess takes EventStreams, not {type(streams).__name__}.")
        size, self.streams = streams.num_streams, streams
        if size > MAX_STREAMS:
            raise ValueError(
                f"There are {size:,} streams, and the likelihood takes at most {MAX_STREAMS}. "
                + many_streams_advice(size)
            )
        if np.shape(baseline) != (size,) or np.shape(weights) != (size, size):
            raise ValueError(f"Give baseline the shape ({size},) and weights ({size}, {size}).")
        terms = [
            background(sender=_with_sink(baseline)),
            excitation(BY_STREAM, scale, curve, sender=_with_sink(weights)),
        ]
        super().__init__(as_edges(streams, curve.clock.span), terms)

    def as_edges(self, value: Any) -> EdgeEvents:
        if value is self.streams:
            return self.events
        return as_edges(value.aligned_to(self.streams), self.rate.reach)

    def _from_edges(self, events: EdgeEvents) -> EventStreams:
        return as_streams(events, self.streams, self.rate.reach)


def offsets(streams: EventStreams, reach: float) -> np.ndarray:
    """What is added to each realization's times to lay them end to end, out of reach."""
    first = streams.t_start.copy()
    np.minimum.at(first, streams.realization_index, streams.t)
    return np.append(0, np.cumsum(streams.t_end[:-1] + 2 * reach - first[1:]))


@lru_cache(maxsize=2)
def as_edges(streams: EventStreams, reach: float) -> EdgeEvents:
    """Streams as a bipartite network whose last node is the sink, with gaps between realizations.

    `reach` is the longest lag at which an event excites.
    """
    size, shift = streams.num_streams, offsets(streams, reach)
    start, end = streams.t_start + shift, streams.t_end + shift
    t = streams.t + shift[streams.realization_index]
    # History exactly at a window's start must fall inside the gap before it, to go unscored.
    at_start = streams.is_history & (t == start[streams.realization_index])
    t = np.where(at_start & (streams.realization_index > 0), np.nextafter(t, -np.inf), t)
    is_stream = np.arange(size + 1) < size
    return EdgeEvents.from_fields(
        timeline=streams.timeline,
        nodes=np.array([*streams.streams, None], object),
        source=streams.stream_index,
        target=np.full(len(t), size),
        t=t,
        num_history=np.count_nonzero(streams.is_history & (streams.realization_index == 0)),
        t_start=start[0],
        t_end=end[-1],
        directed=True,
        can_send=is_stream,
        can_receive=~is_stream,
        t_join=np.full(size + 1, -np.inf),
        t_leave=np.full(size + 1, np.inf),
        t_gaps=_unrecorded(streams, shift),
        num_self_loops=0,
        num_dropped=streams.num_dropped,
    )


def as_streams(events: EdgeEvents, like: EventStreams, reach: float) -> EventStreams:
    """The inverse of `as_edges(like, reach)`, for other events in the same windows."""
    shift = offsets(like, reach)
    run = np.searchsorted((like.t_end + shift)[:-1], events.t)
    is_history = events.t < (like.t_start + shift)[run]
    is_history[: events.num_history] = True
    return like.replace(
        stream_index=events.source,
        realization_index=run,
        t=events.t - shift[run],
        is_history=is_history,
    )


def _unrecorded(streams: EventStreams, shift: np.ndarray) -> np.ndarray:
    """The periods between realizations and the realizations' own gaps, shape (G, 2)."""
    # Only the outermost gaps may reach past their window, where a forecast will want them.
    first, last = np.append(-np.inf, streams.t_start[1:]), np.append(streams.t_end[:-1], np.inf)
    run, low, high = streams.gaps.intersect(np.arange(len(shift)), first, last)[1]
    between = np.column_stack([(last + shift)[:-1], (first + shift)[1:]])
    gaps = np.vstack([between, np.column_stack([low, high]) + shift[run, None]])
    return gaps[np.lexsort(gaps.T[::-1])]


def _with_sink(weights: Array) -> Array:
    xp = namespace(weights)
    return xp.concatenate([xp.asarray(weights), xp.ones((1, *np.shape(weights)[1:]))])
