"""The realizations of some streams: which there are, their windows, and their gaps."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from contim_ppl.data.intervals import Intervals
from contim_ppl.data.messages import counted, some
from contim_ppl.data.names import listed_names, name_index, values_by_name
from contim_ppl.data.risk import encode_gaps
from contim_ppl.data.timeline import Timeline

_OWN_BOUND = {"start": "first", "end": "last"}
_TOLERATED_BIAS = 0.02
# A wait for the first event is no chance if it is this many times the longest later one, which
# takes more the fewer the events. It does no harm under this share of the window.
_LONG_WAIT, _LONG_WAIT_FOR_ONE_EVENT, _HARMLESS_WAIT = 10, 1000, 0.05


def named_realizations(realizations: Any, start: Any, end: Any) -> list[pa.ChunkedArray]:
    """The columns of labels that these arguments name, whether or not they have events."""
    keyed = [bound for bound in (start, end) if isinstance(bound, Mapping | pd.Series)]
    named = [realizations, *(list(bound.keys()) for bound in keyed)]
    return [listed_names(names, "realizations") for names in named]


def per_realization(value: Any, name: str, realizations: np.ndarray) -> Any:
    """One time for each realization, from one for all, a list, or a dict by label."""
    if isinstance(value, Mapping | pd.Series):
        return values_by_name(realizations, value, "realization")
    if np.ndim(value) == 0:
        return [value] * len(realizations)
    if len(value) != len(realizations):
        raise ValueError(
            f"{name} has {counted(len(value), 'time')} for "
            f"{counted(len(realizations), 'realization')}. Give one for all, or one for each. "
            "A realization with no events must be named, in realizations= or in a dict of times."
        )
    return value


def encode_bounds(
    value: Any, name: str, realizations: np.ndarray, timeline: Timeline
) -> np.ndarray:
    """`per_realization` in model time."""
    t = timeline.encode(per_realization(value, name, realizations))
    if not np.isfinite(t).all():
        raise ValueError(f"{name} must be finite, not {value!r}.")
    return t


def windows(
    run: np.ndarray, t: np.ndarray, realizations: np.ndarray, timeline: Timeline, **bounds: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each realization's `start` and `end` in model time, given its sorted events."""
    rows = np.searchsorted(run, np.arange(len(realizations) + 1))
    words = {name: value for name, value in bounds.items() if isinstance(value, str | None)}
    own = [name for name, word in words.items() if word in (None, _OWN_BOUND[name])]
    if own and (is_empty := np.diff(rows) == 0).any():
        raise ValueError(
            f"Realization {some(realizations[is_empty])} has no events, so its window is unknown. "
            f"Give {' and '.join(f'{name}=' for name in own)}."
        )
    missing = [name for name in own if bounds[name] is None]
    _check_bias(missing, len(realizations), t, timeline)
    t_start, t_end = (
        t[row] if name in own else encode_bounds(bounds[name], name, realizations, timeline)
        for name, row in (("start", rows[:-1]), ("end", rows[1:] - 1))
    )
    return t_start, t_end


def check_order(t_start: np.ndarray, t_end: np.ndarray, realizations: np.ndarray) -> None:
    """Refuse a window that ends before it starts."""
    if (t_end < t_start).any():
        raise ValueError(
            f"Realization {some(realizations[t_end < t_start])} ends before it starts. "
            "Give start and end for each realization, with start first."
        )


def counts_from_zero(runs: list[np.ndarray]) -> bool:
    """Whether some realizations, each an array of times, may have been watched since time 0."""
    runs = [np.sort(times) for times in runs if len(times)]
    if sum(map(len, runs)) <= len(runs):  # there is no later wait to compare with
        return True
    wait, last = np.median([times[[0, -1]] for times in runs], axis=0)
    longest = max(np.diff(times).max(initial=0) for times in runs)
    factor = max(_LONG_WAIT, _LONG_WAIT_FOR_ONE_EVENT / sum(map(len, runs)))
    return not wait > max(factor * longest, _HARMLESS_WAIT * last)


def encode_stream_gaps(gaps: Any, realizations: np.ndarray, timeline: Timeline) -> Intervals:
    """Periods with no recording, from one list for all realizations or a dict of lists by label."""
    if isinstance(gaps, Mapping):
        owners = name_index(realizations, list(gaps), "realization")
        lists = [encode_gaps(own, timeline) for own in gaps.values()]
        owner = np.repeat(owners, [len(own) for own in lists] or 0)
        return Intervals.union(owner, *np.concatenate([np.empty((0, 2)), *lists]).T)
    common, size = encode_gaps(gaps, timeline), len(realizations)
    return Intervals(np.repeat(np.arange(size), len(common)), *np.tile(common.T, size))


def _check_bias(missing: list[str], size: int, t: np.ndarray, timeline: Timeline) -> None:
    """Refuse to guess bounds where that would overstate the rates by more than their noise.

    A bound that is put at an event cuts off about one event's worth of time.
    """
    cut_off = len(missing) * (size - 1)
    if cut_off > max(_TOLERATED_BIAS * len(t), math.sqrt(len(t))):
        raise ValueError(
            f"The {size:,} realizations average {len(t) / size:.3g} events each: too few to tell "
            "when each was watched, and bounds at their own events would overstate the rates. "
            f"Give {' and '.join(f'{name}=' for name in missing)}, as one time for all or a dict "
            f"by label (the events run from {timeline.decode(t.min())} to "
            f"{timeline.decode(t.max())}), and list any realizations with no events in "
            "realizations=. If each really is bounded by its own events, pass "
            f"{', '.join(f'{name}={_OWN_BOUND[name]!r}' for name in missing)}."
        )
