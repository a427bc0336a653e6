"""What `EdgeEvents` and `EventStreams` have in common."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import null_rows
from contim_ppl.data.messages import RowError, counted, warn
from contim_ppl.data.names import as_names
from contim_ppl.data.timeline import Timeline
from contim_ppl.data.times import as_times

MAX_EVENTS = 100_000_000


@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Events:
    """An immutable record of arrays, compared by identity, that NumPyro takes as one scalar."""

    shape: ClassVar[tuple[()]] = ()
    ndim: ClassVar[int] = 0
    _dtypes: ClassVar[dict[str, type]] = {}

    timeline: Timeline
    t: np.ndarray
    t_start: Any
    t_end: Any

    @property
    def unit(self) -> str | None:
        """The unit of model time, which rates are per; None if unknown."""
        return self.timeline.unit

    @property
    def start(self) -> Any:
        """Start of the window as the user tells time; one per realization if there are several."""
        return self.timeline.decode(np.squeeze(self.t_start))

    @property
    def end(self) -> Any:
        """End of the window as the user tells time; one per realization if there are several."""
        return self.timeline.decode(np.squeeze(self.t_end))

    def fields(self) -> dict[str, Any]:
        """Every stored field by name, as `from_fields` takes them."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_fields(cls, **fields: Any) -> Self:
        """Build from stored fields, which are neither checked nor sorted."""
        events = object.__new__(cls)
        events._store(**fields)
        return events

    def replace(self, **fields: Any) -> Self:
        """A copy with some stored fields changed. They are neither checked nor sorted."""
        return self.from_fields(**(self.fields() | fields))

    def _store(self, **fields: Any) -> None:
        declared = dataclasses.fields(self)
        defaults = {f.name: f.default for f in declared if f.default is not dataclasses.MISSING}
        fields = defaults | fields
        if wrong := fields.keys() ^ {field.name for field in declared}:
            raise TypeError(f"Unknown or missing fields of {type(self).__name__}: {sorted(wrong)}")
        for name, value in fields.items():
            if name in self._dtypes and value is not None:
                value = np.asarray(value, self._dtypes[name])
            if isinstance(value, np.ndarray):
                value = value.view() if value.ndim else value.item()
            if isinstance(value, np.ndarray):
                value.flags.writeable = False
            object.__setattr__(self, name, value)


def timed_rows(
    names: dict[str, Any],
    time: Any,
    unit: str | None,
    timezone: Any,
    drop_missing: bool,
    **date_options: Any,
) -> tuple[list[pa.ChunkedArray], np.ndarray, Timeline, int]:
    """Check a user's columns of names and times.

    Returns:
        The complete rows' columns of names and model times, their timeline, and the number of
        incomplete rows.
    """
    columns = {role: as_names(own, role) for role, own in names.items()}
    columns["time"] = as_times(time, keep_local_time=timezone is None, **date_options)
    (*kept, time), dropped = _complete_rows(columns, drop_missing)
    timeline = Timeline.for_times(time, unit, timezone)
    try:
        return kept, timeline.encode(time), timeline, len(dropped)
    except RowError as error:
        positions = np.delete(np.arange(len(columns["time"])), dropped)
        raise RowError(error.template, positions[error.rows]) from None


def _complete_rows(
    columns: dict[str, pa.ChunkedArray], drop_missing: bool
) -> tuple[list[pa.ChunkedArray], np.ndarray]:
    """The columns without their incomplete rows, and the positions of those rows."""
    size = len(columns["time"])
    if any(len(column) != size for column in columns.values()):
        lengths = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
        raise ValueError(f"The columns differ in length: {lengths}. Give one value per event.")
    check_size(size)
    time = columns["time"]
    if pa.types.is_floating(time.type) and pc.any(pc.is_inf(time)).as_py():
        infinite = np.flatnonzero(np.isinf(time.to_numpy()))
        raise RowError("The time is infinite in {rows}. Correct or remove those events.", infinite)
    lacking = {name: null_rows(column) for name, column in columns.items() if column.null_count}
    dropped = np.unique(np.concatenate([np.empty(0, int), *lacking.values()]))
    kept = list(columns.values())
    if lacking:
        what = " or ".join(lacking)
        if not drop_missing:
            raise RowError(
                f"The {what} is missing (blank or NaN) in {{rows}}. Fill it in, "
                "or pass drop_missing=True to leave such rows out.",
                dropped,
            )
        warn(f"Dropped {counted(len(dropped), 'row')} of {size:,} with no {what}.")
        is_complete = np.ones(size, bool)
        is_complete[dropped] = False
        kept = [column.filter(is_complete) for column in kept]
    if len(dropped) == size:
        raise ValueError("There are no events. Give at least one, or use .empty() for a window.")
    return kept, dropped


def check_size(num_events: int) -> None:
    """Refuse more events than the stated limit."""
    if num_events > MAX_EVENTS:
        raise ValueError(
            f"{num_events:,} events are more than the limit of {MAX_EVENTS:,}. "
            "Take a shorter period or fewer nodes."
        )


def encode_bound(timeline: Timeline, value: Any, name: str) -> float:
    """Model time of one finite time that the user gave as argument `name`."""
    try:
        t = timeline.encode(value)
    except ValueError as error:
        raise ValueError(f"{name}={value!r} is not usable. {error}") from None
    if np.ndim(t) or not np.isfinite(t):
        raise ValueError(f"{name} must be one finite time, not {value!r}.")
    return float(t)


def check_window(t: np.ndarray, t_start: Any, t_end: Any, timeline: Timeline) -> np.ndarray:
    """Refuse a window that holds no event; return which events are not past its end.

    The bounds are scalars, or one per event.
    """
    is_kept = t <= t_end
    if not (is_kept & (t >= t_start)).any():
        bounds = np.min(t_start), np.max(t_end), t.min(), t.max()
        start, end, first, last = map(timeline.decode, bounds)
        raise ValueError(
            f"The window from start={start} to end={end} excludes every event: they run from "
            f"{first} to {last}. Put start before end and around the events, or leave them out."
        )
    if not is_kept.all():
        warn(f"Left out {counted(int((~is_kept).sum()), 'event')} later than end.")
    return is_kept


def check_split(share: float | None, at: Any) -> None:
    """Refuse arguments of `split` that do not name one cut."""
    if (share is None) == (at is None):
        raise ValueError("Give either a share of the events, as in split(0.7), or split(at=time).")
    if share is not None and not (isinstance(share, float | np.floating) and 0 < share < 1):
        raise ValueError(f"The share must be between 0 and 1, not {share!r}. For a time use at=.")


def time_at_share(t: np.ndarray, share: float) -> float:
    """The time of the last event in the first `share` of sorted times."""
    return float(t[max(int(share * len(t) + 1e-6), 1) - 1])


def check_parts(train: Any, test: Any) -> None:
    """Refuse a split that leaves one side with no events."""
    for name, part in (("training", train), ("test", test)):
        if not len(part):
            raise ValueError(
                f"This split leaves no {name} events (events with equal times stay together). "
                "Move the cut towards the middle of the events."
            )
