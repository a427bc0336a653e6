"""Pieces that the built-in programs share, for use in your own."""

from functools import lru_cache
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist

from contim_ppl import clocks
from contim_ppl.building.curves import SigmoidCurve, sample_curve, sample_kernel
from contim_ppl.building.kernels import Kernel, Periodic
from contim_ppl.building.risk import RiskSet
from contim_ppl.cumulants.bandwidth import choose_bandwidth
from contim_ppl.cumulants.record import Record
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.ticks import step_of
from contim_ppl.distributions.process import Labels
from contim_ppl.likelihood.periods import rhythm_cells, usual_periods
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import Array, sigmoid

_LOW_MEAN = -2.0  # of a process: σ is nearly exponential there, so peaks can be sharp
_OWN_TICK_LEAD = 2.5
_LOW_LEVEL = float(sigmoid(_LOW_MEAN))


def pair_rate(events: EdgeEvents) -> float:
    """Events per pair and unit of model time: what a background's prior is scaled from."""
    if not isinstance(events, EdgeEvents):
        raise TypeError(f"This model takes EdgeEvents, not {type(events).__name__}.")
    senders, receivers = int(events.can_send.sum()), int(events.can_receive.sum())
    pairs = (senders * receivers - (0 if events.bipartite else senders)) / (2 - events.directed)
    return max(len(events), 1) / (pairs * (RiskSet(events).duration or 1.0))


def stream_rate(streams: EventStreams) -> float:
    """Events per stream and unit of model time: what a baseline's prior is scaled from."""
    if not isinstance(streams, EventStreams):
        raise TypeError(
            f"This model takes EventStreams, not {type(streams).__name__}. "
            "For a network, EventStreams.from_edges makes each node's sending a stream."
        )
    return max(len(streams), 1) / (streams.num_streams * (streams.duration or 1.0))


@lru_cache(maxsize=2)
def covariance_range(streams: EventStreams) -> float | None:
    """The lag past which streams show no more covariance; None if they are too few to say."""
    if len(streams) < 50 or np.all(streams.t_end <= streams.t_start):
        return None
    return max(choose_bandwidth(Record.of(streams)).value, 4 * step_of(streams))


def component_plate(components: int, name: str = "component") -> numpyro.plate:
    """The plate of the components, on the last axis."""
    check_counts(components=components)
    return numpyro.plate(name, int(components), dim=-1)


def lag_clock(events: EdgeEvents, lag: str, max_lag: Any = None) -> clocks.Clock:
    """`clocks.log_lag` for "log" and `clocks.linear_lag` for "linear"."""
    if lag not in ("log", "linear"):
        raise ValueError(f'lag={lag!r} must be "log" or "linear".')
    return (clocks.log_lag if lag == "log" else clocks.linear_lag)(events, max_lag=max_lag)


def sample_lag_curve(name: str, clock: clocks.Clock, kernel: Kernel | None = None) -> SigmoidCurve:
    """`sample_curve` for an excitation. Its scale takes the prior `offspring_prior`.

    The prior mean is low, and falls further over the longest lags. Few events are old enough to
    speak for those, and a curve that went back to ½ there would foretell a flood of late replies.
    """
    mean = _LOW_MEAN - np.log1p(20 * clock.centres / clock.span)
    if clock.tick:  # the first cell stands for all the short lags that a fine clock would resolve
        mean[0] += _OWN_TICK_LEAD
    return sample_curve(name, clock, kernel, mean=mean)


def offspring_prior(offspring: float, shape: float = 1.0) -> dist.Gamma:
    """A prior for the scale of a `sample_lag_curve`, with about this many offspring per trigger."""
    return dist.Gamma(shape, shape * 1.5 * _LOW_LEVEL / offspring)


def sample_labels(name: str, events: EdgeEvents, probs: Array) -> Labels:
    """Sample the site `name`, a latent label for each event."""
    if not len(events.t):  # a window to simulate into, and a plate cannot be empty
        return Labels(np.empty(0, int), probs)
    with numpyro.plate("event", len(events.t)):
        return Labels(numpyro.sample(name, dist.Categorical(probs)), probs)


def sample_weights(name: str, events: EdgeEvents, shape: float = 1.0) -> Array:
    """Sample node weights of mean one, whose spread is learned as the site `{name}_shape`.

    Inside a component plate they have shape (nodes, K). `shape` is the prior median of the Gamma
    shape: the higher, the more alike the nodes.
    """
    concentration = numpyro.sample(f"{name}_shape", dist.LogNormal(np.log(shape), 1.0))
    with numpyro.plate("node", events.num_nodes):
        return numpyro.sample(name, dist.Gamma(concentration, concentration))


def sample_rhythm(
    name: str, events: EdgeEvents, period: Any = "auto"
) -> tuple[SigmoidCurve | None, float]:
    """Sample a rhythm for `EdgeProcess`. Also returns its typical level, to scale priors by.

    Args:
        name: The site.
        events: The training events.
        period: A length of time; None for no rhythm; or "auto" for a day and a week together, as
            far as the window is long enough and the timestamps are fine enough. If the unit of
            time is unknown, a clear peak of the periodogram stands for the day.
    """
    periods, day = [] if period is None else [period], events.timeline.day
    if isinstance(period, str) and period == "auto":
        periods, day = usual_periods(events)
    if not periods:
        return None, 1.0
    cells = rhythm_cells(events.timeline.duration(periods[-1]), day)
    clock = clocks.periodic(events, periods[-1], cells)
    kernel = sample_kernel(name, Periodic, amplitude=0.7, harmonics=20)
    if len(periods) == 2:
        kernel += sample_kernel(f"{name}_daily", Periodic, amplitude=0.7, period=day)
    return sample_curve(name, clock, kernel, mean=_LOW_MEAN), _LOW_LEVEL
