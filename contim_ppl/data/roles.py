"""Which column of a table is the sender, the receiver, the time and so on."""

import functools
import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from contim_ppl.data.columns import as_column
from contim_ppl.data.table import Table
from contim_ppl.data.time_parts import DATE, joined, mostly, time_columns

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


def count_names(cells: list[str], choices: dict[str, Any]) -> int:
    """How many of the roles some cell names, by the user's choice or by a usual name."""
    return sum(
        bool(_usual(cells, role) or any(_named(cells, name) for name in _as_list(choice)))
        for role, choice in choices.items()
    )


def pick_columns(table: Table, choices: dict[str, Any]) -> dict[str, Any]:
    """The column of each role, given the user's name or position for it, or None."""
    chosen = {role: _as_list(choice) for role, choice in choices.items() if choice is not None}
    places = {role: [_locate(table, role, part) for part in chosen[role]] for role in chosen}
    taken = [place for parts in places.values() for place in parts]
    if len(set(taken)) < len(taken):
        raise _ask(table, list(places), "One column is given two roles.")
    wanted = [role for role in choices if role not in places]
    free = [place for place in range(table.width) if place not in taken]
    if wanted:
        places |= (_by_position if table.names is None else _by_name)(table, wanted, free)
    columns = {role: [*map(table.column, parts)] for role, parts in places.items() if parts}
    return {role: joined(parts) if parts[1:] else parts[0] for role, parts in columns.items()}


def _as_list(choice: Any) -> list:
    return [] if choice is None else list(choice) if isinstance(choice, tuple | list) else [choice]


def _named(names: list[Any], name: Any) -> list[int]:
    exact = [place for place, have in enumerate(names) if have == name]
    key = str(name).strip().casefold()
    return exact or [p for p, have in enumerate(names) if str(have).strip().casefold() == key]


def _usual(names: list[Any], role: str) -> list[int]:
    usual = _USUAL_NAMES.get(role, "").split()
    return [place for place, name in enumerate(names) if _spellings(str(name)) & {*usual}]


@functools.lru_cache
def _spellings(name: str) -> set[str]:
    words = re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {"".join(words), "".join(word for word in words if not _FILLERS.fullmatch(word))}


def _locate(table: Table, role: str, choice: Any) -> int:
    if isinstance(choice, bool) or not isinstance(choice, str | int | np.integer):
        raise TypeError(f"{role}= takes a column's name or position, not {type(choice).__name__}.")
    if not isinstance(choice, str) and choice not in (table.names or []):
        places = [int(choice) % table.width] if -table.width <= choice < table.width else []
    else:
        places = _named(table.names or [], choice)
    if len(places) != 1:
        problem = "Several columns are called" if places else "There is no column"
        raise _ask(table, [role], f"{problem} {choice!r}.")
    return places[0]


def _by_name(table: Table, wanted: list[str], free: list[int]) -> dict[str, list[int]]:
    names = table.names or []
    usual = {role: [place for place in _usual(names, role) if place in free] for role in wanted}
    places = {role: found for role, found in usual.items() if len(found) == 1}
    if "time" in wanted:
        places["time"] = free if table.width == 1 else time_columns(table, usual["time"])
    used = [place for parts in places.values() for place in parts]
    optional = _optional([place for place in free if place not in used and names[place] != ""])
    if unclear := [r for r in wanted if not places.get(r) and (usual[r] or r not in optional)]:
        raise _ask(table, unclear, f"Cannot tell which column is the {' or the '.join(unclear)}.")
    return places


def _optional(spare_columns: list[int]) -> list[str]:
    """The roles that need no column: a table of nothing but times is one stream."""
    return ["realization"] if spare_columns else ["realization", "stream"]


def _by_position(table: Table, wanted: list[str], free: list[int]) -> dict[str, list[int]]:
    """With no header, the free columns in order; but the time is wherever the times are."""
    optional = _optional(free[1:] if "time" in wanted else free)
    if not (wanted := [role for role in wanted if role not in optional]):
        return {}
    if len(free) != len(wanted):
        amount = table.width if len(free) > len(wanted) else "too few"
        raise _ask(table, wanted, f"There are {amount} columns and no header.")
    if "time" in wanted and len(free) > 1:
        time = _time_among([_sample(table.column(place)) for place in free])
        if time is None:
            raise _ask(table, wanted, "There is no header, and the last column is unlike times.")
        free.append(free.pop(time))
    return {role: [place] for role, place in zip(wanted, free, strict=True)}


def _sample(values: Any) -> pa.ChunkedArray:
    """Short runs from all through a column, as text."""
    column = as_column(values, "column")
    runs = [column[start:][:50] for start in range(0, len(column), max(len(column) // 10, 50))]
    return pa.chunked_array([c for run in runs for c in run.chunks], column.type).cast(pa.string())


def _time_among(samples: list[pa.ChunkedArray]) -> int | None:
    """Position of the only column that can be the time, or else the last unless it is like ids."""
    last = len(samples) - 1
    dated = [place for place, sample in enumerate(samples) if mostly(sample, rf"{DATE}|\d:\d\d")]
    if len(dated) > 1 and any(mostly(sample, DATE) for sample in samples[:last]):
        return None  # a date and its time of day, perhaps
    if last in dated or len(dated) == 1:
        return dated[-1]
    parsed = [pd.to_numeric(sample.to_pandas(), errors="coerce") for sample in samples]
    numbers = {place: x.dropna() for place, x in enumerate(parsed) if x.notna().mean() > 0.5}
    if last not in numbers:  # dates in a form that is not known must not pass for labels
        return min(numbers) if len(numbers) == 1 and not mostly(samples[last], r"\d") else last
    time = numbers.pop(last)
    for place, rival in numbers.items():
        is_likelier = rival.nunique() > time.nunique()
        if last > 1:  # senders and receivers are numbered alike, so the time is the odd one out
            ids = numbers.get(1 - place, rival).mean()
            is_odd = abs(rival.mean() - ids) > abs(time.mean() - ids)
            is_likelier = is_odd and (is_likelier or not time.is_monotonic_increasing)
        if is_likelier or ((rival % 1).any() and not (time % 1).any()):
            return None
    return last


def _ask(table: Table, roles: list[str], problem: str) -> ValueError:
    listed = [repr(name) for name in table.names or []] or [
        f"{place} (starting {''.join(_sample(table.column(place))[:1].drop_null().to_pylist())!r})"
        for place in range(table.width)
    ]
    return ValueError(
        f"{problem} The columns are {', '.join(listed)}. "
        f"Pass {', '.join(role + '=' for role in roles)} with a name, or a position from 0."
        + " If all events are one stream, pass stream=False." * ("stream" in roles)
        + " If the lines were split wrongly, pass delimiter=." * bool(table.delimiter)
    )
