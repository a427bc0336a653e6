"""Which column of a table is the sender, the receiver, the time and so on."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from contim_ppl.data.columns import as_column
from contim_ppl.data.table import CLOCK, DATE, HEAD_ROWS, MIDNIGHT, Table, joined, mostly

_USUAL_NAMES = {
    "sender": "sender source src from caller actor author origin ego tail i u node1",
    "receiver": "receiver recipient target dst dest destination to callee alter head j v node2",
    "time": "time timestamp date datetime t ts when created sent epoch",
    "stream": "stream type mark dimension dim channel process node label category kind",
    "realization": "realization realisation run trial replicate",
}
# Words that leave a name's meaning as it is: "from_user", "SenderID", "time (ms)".
_FILLERS = re.compile(
    "id|name|node|user|address|email|number|no|event|at|utc|local|unix"
    "|s|ms|us|ns|secs?|seconds|minutes|hours|days"
)
_OPTIONAL = "realization"
_SAMPLE = 2_000


def count_names(cells: list[str], choices: dict[str, Any]) -> int:
    """How many of the roles some cell names, by the user's choice or by a usual name."""
    return sum(
        bool(_usual(cells, role) or any(_named(cells, name) for name in _as_tuple(choice)))
        for role, choice in choices.items()
    )


def pick_columns(table: Table, choices: dict[str, Any]) -> dict[str, Any]:
    """The column of each role, given the user's name or position for it, or None."""
    places = {
        role: [_locate(table, role, part) for part in _as_tuple(choice)]
        for role, choice in choices.items()
        if choice is not None
    }
    taken = [place for parts in places.values() for place in parts]
    if len(set(taken)) < len(taken):
        raise _ask(table, list(places), "One column is given two roles.")
    wanted = [role for role in choices if role not in places]
    if table.names is None:
        places |= _by_position(table, [role for role in wanted if role != _OPTIONAL], taken)
    else:
        places |= _by_name(table, wanted, taken)
    return {
        role: table.column(parts[0]) if len(parts) == 1 else joined(*_columns(table, parts))
        for role, parts in places.items()
    }


def _as_tuple(choice: Any) -> tuple:
    return (
        () if choice is None else tuple(choice) if isinstance(choice, tuple | list) else (choice,)
    )


def _columns(table: Table, places: list[int]) -> list[pa.ChunkedArray]:
    return [as_column(table.column(place), "column") for place in places]


def _named(names: list[Any], name: Any) -> list[int]:
    exact = [place for place, have in enumerate(names) if have == name]
    key = str(name).strip().casefold()
    return exact or [p for p, have in enumerate(names) if str(have).strip().casefold() == key]


def _usual(names: list[Any], role: str) -> list[int]:
    usual = _USUAL_NAMES[role].split()
    places = []
    for place, name in enumerate(names):
        words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())
        core = [word for word in words if not _FILLERS.fullmatch(word)]
        if "".join(words) in usual or "".join(core) in usual:
            places.append(place)
    return places


def _locate(table: Table, role: str, choice: Any) -> int:
    if isinstance(choice, int | np.integer) and not isinstance(choice, bool):
        if choice in (table.names or []):
            return (table.names or []).index(choice)
        if -table.width <= choice < table.width:
            return int(choice) % table.width
    elif not isinstance(choice, str):
        raise TypeError(f"{role}= takes a column's name or position, not {type(choice).__name__}.")
    elif len(places := _named(table.names or [], choice)) == 1:
        return places[0]
    elif places:
        raise _ask(table, [role], f"Several columns are called {choice!r}.")
    raise _ask(table, [role], f"There is no column {choice!r}.")


def _by_name(table: Table, wanted: list[str], taken: list[int]) -> dict[str, list[int]]:
    places, unclear = {}, []
    for role in wanted:
        found = [place for place in _usual(table.names or [], role) if place not in taken]
        if role == "time" and (pair := _date_and_clock(table, found)):
            places[role] = pair
        elif len(found) == 1:
            if role == "time":
                _check_no_clock_beside(table, found[0])
            places[role] = found
        elif found or role != _OPTIONAL:
            unclear.append(role)
    if unclear:
        raise _ask(table, unclear, f"Cannot tell which column is the {' or the '.join(unclear)}.")
    return places


def _date_and_clock(table: Table, places: list[int]) -> list[int] | None:
    """Two columns as [date, time of day], if that is what they hold."""
    if len(places) != 2:
        return None
    is_clock = [_looks_like(table, place, CLOCK) for place in places]
    return None if sum(is_clock) != 1 else places if is_clock[1] else places[::-1]


def _check_no_clock_beside(table: Table, place: int) -> None:
    """Refuse to take bare dates for the times when another column may complete them."""
    if table.names and _looks_like(table, place, rf"{DATE}|{MIDNIGHT}"):
        for other, name in enumerate(table.names):
            if other != place and _looks_like(table, other, CLOCK):
                date = table.names[place]
                raise ValueError(
                    f"{date!r} holds only dates, and {name!r} may be their time of day. "
                    f"Pass time=({date!r}, {name!r}) to join them, or time={date!r}."
                )


def _looks_like(table: Table, place: int, pattern: str) -> bool:
    try:
        first = as_column(table.column(place)[:HEAD_ROWS], "column").cast(pa.string())
    except (ValueError, pa.ArrowException):  # a column of anything else is no concern of ours
        return False
    return mostly(first, pattern)


def _by_position(table: Table, wanted: list[str], taken: list[int]) -> dict[str, list[int]]:
    """With no header, the free columns in order; but the time is wherever the times are."""
    free = [place for place in range(table.width) if place not in taken]
    if not wanted:
        return {}
    if len(free) < len(wanted):
        raise ValueError(
            f"There are too few columns for {', '.join(wanted)}: {_listed(table)}. "
            'If they were split wrongly, pass delimiter=; " " stands for any spaces and tabs.'
        )
    if len(free) > len(wanted):
        raise _ask(table, wanted, f"There are {table.width} columns and no header.")
    if "time" in wanted and len(free) > 1:
        time = _time_among([_sample(column) for column in _columns(table, free)])
        if time is None:
            raise _ask(table, wanted, "There is no header, and the last column is unlike times.")
        free.append(free.pop(time))
    return {role: [place] for role, place in zip(wanted, free, strict=True)}


def _sample(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Evenly spaced values, as text."""
    rows = np.linspace(0, len(column) - 1, min(len(column), _SAMPLE)).astype(int)
    parts, start = [], 0
    for chunk in column.chunks:  # taking from the whole column would first copy it
        low, high = np.searchsorted(rows, [start, start + len(chunk)])
        parts.append(chunk.take(rows[low:high] - start))
        start += len(chunk)
    return pa.chunked_array(parts, column.type).cast(pa.string())


def _time_among(samples: list[pa.ChunkedArray]) -> int | None:
    """Position of the time: the only column that can be one, or else the last if that is likely."""
    last = len(samples) - 1
    dated = [place for place, sample in enumerate(samples) if mostly(sample, rf"{DATE}|\d:\d\d")]
    if last in dated or len(dated) == 1:
        return dated[-1]
    numbers = {
        place: pd.to_numeric(sample.to_pandas(), errors="coerce").dropna().to_numpy(float)
        for place, sample in enumerate(samples)
    }
    numbers = {place: x for place, x in numbers.items() if len(x) > len(samples[place]) / 2}
    if last not in numbers:
        # Dates in a form that is not known must not pass for labels.
        return (
            next(iter(numbers)) if len(numbers) == 1 and not mostly(samples[last], r"\d") else last
        )
    rivals = [place for place in numbers if place != last]
    return None if any(_rivals_last(place, numbers, len(samples)) for place in rivals) else last


def _rivals_last(place: int, numbers: dict[int, np.ndarray], width: int) -> bool:
    """Whether a numeric column is at least as much like times as the last one."""
    rival, last = numbers[place], numbers[width - 1]
    if (rival % 1).any() and not (last % 1).any():
        return True
    if width == 2:
        return len(np.unique(rival)) > len(np.unique(last))
    others = [x for other, x in numbers.items() if other not in (place, width - 1)]
    stands_apart = rival.min() > max(x.max() for x in [last, *others])
    if stands_apart and (np.diff(rival) >= 0).all() and (np.diff(last) < 0).any():
        return True
    if not others:
        return False
    # Senders and receivers are drawn from the same ids, and times are not.
    contrast = _distance(rival, others[0]) - _distance(last, others[0])
    return contrast > (0 if stands_apart else 0.3 + len(last) ** -0.5)


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference between two empirical distribution functions."""
    both = np.concatenate([a, b])
    below_a, below_b = (np.searchsorted(np.sort(x), both, "right") / len(x) for x in (a, b))
    return float(np.abs(below_a - below_b).max())


def _listed(table: Table) -> str:
    if table.names is not None:
        return ", ".join(map(repr, table.names))
    first = [column[:1].to_pylist() for column in _columns(table, list(range(table.width)))]
    return ", ".join(f"{place} (starting {row[0]!r})" for place, row in enumerate(first) if row)


def _ask(table: Table, roles: list[str], problem: str) -> ValueError:
    return ValueError(
        f"{problem} The columns are {_listed(table)}. "
        f"Pass {', '.join(role + '=' for role in roles)} with a name, or a position from 0."
    )
