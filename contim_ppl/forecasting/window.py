"""The stretch of time that a forecast is about, and all that may be known before it."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.tick_order import order_within, stamped
from contim_ppl.data.base import encode_bound
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.names import name_index
from contim_ppl.data.silence import silences
from contim_ppl.data.streams import EventStreams
from contim_ppl.distributions.simulation import with_window
from contim_ppl.distributions.stream_process import as_streams
from contim_ppl.results.posterior import Posterior

_NODE_FIELDS = ("nodes", "can_send", "can_receive", "t_join", "t_leave")


@dataclasses.dataclass(frozen=True)
class ForecastWindow:
    """A window with history and no events of its own.

    Attributes:
        events: Their window is what is simulated. It begins before `t_start` if the record does
            not reach that far.
        t_start: Where the forecast begins, in model time.
        everyone: The same with any further nodes, of which nothing is known at `t_start`.
        streams: For a fit of streams, gives the labels and the windows.
        recorded: On a coarse clock, `events` as they were before being fitted into its ticks.
        earlier: How much earlier the history then is than its timestamps; see `_into_ticks`.
    """

    events: EdgeEvents
    t_start: float
    everyone: EdgeEvents
    streams: EventStreams | None = None
    recorded: EdgeEvents | None = None
    earlier: float = 0.0

    @classmethod
    def of(
        cls, fit: Posterior, events: Any, start: Any, end: Any, realization: Any = None
    ) -> "ForecastWindow":
        """The window (start, end] with the events up to `start`, all in the user's terms."""
        if isinstance(events, EventStreams):
            events = _one_realization(events, realization)
        elif realization is not None:
            raise ValueError("Only event streams have realizations. Leave realization= out.")
        edges = fit.as_edges(events)
        t_start, t_end = (
            float(events.timeline.convert(encode_bound(events.timeline, *bound), edges.timeline))
            for bound in ((start, "start"), (end, "end"))
        )
        if t_end <= t_start:
            raise ValueError(f"end={end} must be after start={start}.")
        stop = int(np.searchsorted(edges.t, t_start, "right"))
        source, target, t = Edges.of(edges).at(slice(stop))
        past = edges.replace(source=source, target=target, t=t, num_history=stop)
        origin = edges.t_end if _is_unrecorded(past, t_start) else t_start
        window = past.replace(t_start=origin, t_end=t_end)
        known, everyone, streams = window, window, None
        if isinstance(fit.events, EdgeEvents):
            known, everyone = _by_acquaintance(window, fit.events.num_nodes)
        else:
            streams = events.aligned_to(fit.events).replace(t_start=[t_start], t_end=[t_end])
        if not (tick := fit.rates.tick):
            return cls(known, t_start, everyone, streams)
        moved = _into_ticks(known, tick), t_start, _into_ticks(everyone, tick)
        return cls(*moved, streams, known, tick / 2)

    @classmethod
    def replicating(cls, fit: Posterior, events: Any) -> "ForecastWindow":
        """The events' own window and history. Here alone, `events` keeps what the window held."""
        edges = fit.as_edges(events)
        streams = events.aligned_to(fit.events) if isinstance(fit.events, EventStreams) else None
        whole = fit.in_ticks(events)
        return cls(whole, whole.t_start, whole, streams, edges)

    def filled(self, edges: Edges, rate: Rate) -> EdgeEvents | EventStreams:
        """The history and some simulated events, as the fit's kind of events."""
        events = self.events if self.recorded is None else self.recorded
        if not self.earlier:  # a replicate is stamped by the events' own clock
            edges = edges._replace(t=stamped(edges.t, events, rate.tick))
        start = self.t_start if self.earlier or self.recorded is None else events.t_start
        events = with_window(events, edges)
        lead_in = np.count_nonzero(edges.t < self.t_start)
        events = events.replace(t_start=start, num_history=events.num_history + lead_in)
        return events if self.streams is None else as_streams(events, self.streams, rate.reach)

    def observed(self, fit: Posterior, events: Any) -> tuple[np.ndarray, float]:
        """The model times of some events in the window, and how far into it their record goes."""
        if self.streams is not None and getattr(events, "num_realizations", 1) > 1:
            events = _one_realization(events, self.streams.realizations[0])
        edges = fit.as_edges(events)
        t_end = float(np.clip(edges.t_end, self.t_start, self.events.t_end))
        return edges.t[(edges.t > self.t_start) & (edges.t <= t_end)], t_end

    @cached_property
    def simulated(self) -> RiskSet:
        """Who is at risk while events are simulated."""
        return RiskSet(self.events)

    def reported(self, everyone: bool = False) -> RiskSet:
        """Who is at risk in the forecast's own window."""
        return RiskSet((self.everyone if everyone else self.events).replace(t_start=self.t_start))


def _into_ticks(window: EdgeEvents, tick: float) -> EdgeEvents:
    """The history in its order within ticks, and half a tick earlier.

    A window (start, end] holds the ticks stamped after `start`, so each tick ends at its stamp.
    What the latest events caused within their own tick has then already happened.
    """
    if not len(window.t):
        return window
    past = order_within(window.replace(num_history=0, t_start=window.t[0]), tick).events
    return window.replace(source=past.source, target=past.target, t=past.t - tick / 2)


def _is_unrecorded(past: EdgeEvents, t_start: float) -> bool:
    """Whether the record ends before `t_start`, so long before that it cannot be a silence.

    Events built with no `end=` end at the last one, so a short stretch after it is taken as seen.
    """
    if t_start <= past.t_end or len(past.t) < 2:
        return False
    lengths = silences(past.t, past.t[0], t_start, past.t_gaps)[1]
    return bool(lengths[-1] > 2 * lengths[:-1].max())


def _by_acquaintance(window: EdgeEvents, known: int) -> tuple[EdgeEvents, EdgeEvents]:
    """The window without the new nodes that only later events reveal, and with those last."""
    is_known = np.isfinite(window.t_join) | (np.arange(window.num_nodes) < known)
    is_known[window.source] = is_known[window.target] = is_known[window.absent_node] = True
    if is_known.all():
        return window, window
    order = np.argsort(~is_known, kind="stable")
    place = np.argsort(order)
    everyone = window.replace(
        source=place[window.source],
        target=place[window.target],
        absent_node=place[window.absent_node],
        **{name: getattr(window, name)[order] for name in _NODE_FIELDS},
    )
    kept = {name: getattr(everyone, name)[: is_known.sum()] for name in _NODE_FIELDS}
    return everyone.replace(**kept), everyone


def _one_realization(streams: EventStreams, realization: Any) -> EventStreams:
    if realization is None:
        if streams.num_realizations > 1:
            raise ValueError("These events have several realizations. Say which with realization=.")
        return streams
    run = int(name_index(streams.realizations, realization, "realization"))
    rows = streams.realization_index == run
    gaps = streams.gaps.at(streams.gaps.owner == run)
    return streams.with_gaps(gaps._replace(owner=np.zeros_like(gaps.owner))).replace(
        realization_index=np.zeros(rows.sum()),
        **{name: getattr(streams, name)[rows] for name in ("stream_index", "t", "is_history")},
        **{name: getattr(streams, name)[[run]] for name in ("realizations", "t_start", "t_end")},
    )
