"""Simulate a multivariate Hawkes process, and blur its timestamps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from contim_ppl.cumulants import parameters
from contim_ppl.data.ordering import sort_streams
from contim_ppl.data.streams import EventStreams

MAX_EVENTS = 50_000_000


def simulate_hawkes(
    excitation: Any,
    baseline: Any,
    end: float,
    *,
    decay: Any = None,
    kernel: Any = None,
    num_realizations: int = 1,
    seed: Any = 0,
    max_events: int = MAX_EVENTS,
) -> EventStreams:
    """Draw streams 0 to d-1 on [0, end], starting with no history, one generation at a time.

    Args:
        excitation: d×d; [i, j] is the mean number of events of i that one event of j causes.
        baseline: Rate of spontaneous events: one number, or one per stream.
        end: Length of each realization.
        decay: Rate of the exponential delay from parent to child: one number or d×d. Default 1.
        kernel: Instead of `decay`, any distribution of the delay, or a d×d nested list of them:
            a frozen `scipy.stats` distribution (`rv_histogram` takes a table), or a function
            `(rng, size) -> delays`.
        num_realizations: Number of independent realizations.
        seed: A seed or a NumPy generator.
        max_events: Refuse to make more events than this; each takes about 60 bytes at the peak.
    """
    excitation = parameters.stable_excitation(excitation)
    d, rng = len(excitation), np.random.default_rng(seed)
    baseline = parameters.numbers_per_stream(baseline, np.arange(d), "baseline")
    decay = parameters.decay_rates(decay, kernel, d)
    if not 0 < end < np.inf:
        raise ValueError(f"end must be a positive length of time, not {end!r}.")
    if not isinstance(num_realizations, int | np.integer) or num_realizations < 1:
        raise ValueError(f"num_realizations must be a positive integer, not {num_realizations!r}.")
    total_time = end * num_realizations
    _check_count(parameters.stationary_rate(excitation, baseline).sum() * total_time, max_events)
    child, parent = np.nonzero(excitation)  # sorted by child, so each generation is too
    kernels = None if kernel is None else parameters.laws(kernel, (d, d), "kernel")[child, parent]

    stream = np.repeat(np.arange(d, dtype=np.int32), rng.poisson(baseline * total_time))
    run = rng.integers(num_realizations, size=len(stream), dtype=np.int32)
    time = rng.uniform(0, end, len(stream))
    generations, total = [(stream, run, time)], len(stream)
    while len(stream):
        # A Poisson number of children along each edge, dealt evenly to the possible parents.
        bounds = np.searchsorted(stream, np.arange(d + 1))
        parents = np.diff(bounds)[parent]
        born = rng.poisson(excitation[child, parent] * parents)
        _check_count(total + born.sum(), max_events)
        edge = np.repeat(np.arange(len(born)), born)
        chosen = bounds[parent][edge] + (rng.random(len(edge)) * parents[edge]).astype(np.intp)
        if kernels is None:
            delay = rng.standard_exponential(len(edge)) / decay[child, parent][edge]
        else:
            delay = _draw(kernels, edge, rng, "kernel")
            if (delay < 0).any():
                raise ValueError("kernel drew a negative delay; a child cannot precede its parent.")
        time = time[chosen] + delay
        inside = np.flatnonzero(time <= end)
        stream, run, time = child.astype(np.int32)[edge[inside]], run[chosen[inside]], time[inside]
        generations.append((stream, run, time))
        total += len(stream)

    windows = EventStreams.empty(d, 0.0, float(end), realizations=num_realizations)
    return _filled(windows, *map(np.concatenate, zip(*generations, strict=True)))


def translate(
    streams: EventStreams, *, sd: Any = 0.0, offset: Any = 0.0, noise: Any = None, seed: Any = 0
) -> EventStreams:
    """Shift every event by an independent random amount, as a faulty clock or recorder would.

    The three kinds of shift add up. Each is one value for all streams, a list in the order of
    `streams.streams`, or a dict by label, in the streams' unit of time (days for datetimes).
    The windows stay: events pushed before one become history, and those pushed past its end or
    into a gap are counted in `num_dropped`.

    Args:
        streams: The true events.
        sd: Standard deviation of Gaussian jitter.
        offset: Constant lateness of the stream's clock.
        noise: Any other distribution, as a frozen `scipy.stats` one such as `expon(scale=2)`, a
            function `(rng, size) -> shifts`, or None.
        seed: A seed or a NumPy generator.
    """
    names, stream, rng = streams.streams, streams.stream_index, np.random.default_rng(seed)
    offset = parameters.numbers_per_stream(offset, names, "offset", signed=True)
    sd = parameters.numbers_per_stream(sd, names, "sd")
    shift = offset[stream] + sd[stream] * rng.standard_normal(len(stream))
    if isinstance(noise, Mapping):
        if unknown := set(noise) - set(names.tolist()):
            raise ValueError(f"noise names streams that do not exist: {sorted(unknown, key=str)}.")
        noise = [noise.get(label) for label in names.tolist()]
    if noise is not None:
        laws = parameters.laws(noise, names.shape, "noise")
        per_stream = [_no_shift if law is None else law for law in laws]
        shift += _draw(per_stream, stream, rng, "noise")
    return _filled(streams, stream, streams.realization_index, streams.t + shift)


def _no_shift(rng: np.random.Generator, size: int) -> np.ndarray:
    return np.zeros(size)


def _draw(choices: Any, which: np.ndarray, rng: np.random.Generator, name: str) -> np.ndarray:
    """One draw from `choices[k]` for each k in `which`, with one call per distinct law."""
    distinct = {id(law): law for law in choices}
    number = {key: place for place, key in enumerate(distinct)}
    which = np.array([number[id(law)] for law in choices], dtype=np.intp)[which]
    order = np.argsort(which, kind="stable")
    places = np.split(order, np.cumsum(np.bincount(which, minlength=len(distinct)))[:-1])
    values = np.empty(len(which))
    for law, at in zip(distinct.values(), places, strict=False):
        if not hasattr(law, "rvs") and not callable(law):
            raise TypeError(
                f"{name} must be a scipy.stats distribution or a function (rng, size), not {law!r}."
            )
        if size := len(at):
            drawn = law.rvs(size=size, random_state=rng) if hasattr(law, "rvs") else law(rng, size)
            if np.shape(drawn) != at.shape or not np.isfinite(drawn).all():
                raise ValueError(f"{name} must return `size` finite numbers.")
            values[at] = drawn
    return values


def _filled(
    windows: EventStreams, stream: np.ndarray, run: np.ndarray, time: np.ndarray
) -> EventStreams:
    """These events in the windows of `windows`."""
    is_recorded = (time <= windows.t_end[run]) & ~windows.gaps.contains(run, time)
    stream, run, time = sort_streams(stream[is_recorded], run[is_recorded], time[is_recorded])
    return windows.replace(
        stream_index=stream,
        realization_index=run,
        t=time,
        is_history=time < windows.t_start[run],
        num_dropped=windows.num_dropped + len(is_recorded) - len(time),
    )


def _check_count(events: float, max_events: int) -> None:
    if events > max_events:
        raise ValueError(
            f"This would make about {events:,.0f} events, more than max_events={max_events:,}. "
            "Shorten the realizations or lower the rates, or raise max_events."
        )
