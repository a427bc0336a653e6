"""A user's table before its columns have roles, and what its cells look like."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

NameCounter = Callable[[list[str]], int]  # how many cells of a row name a column that is wanted

HEAD_ROWS = 60  # the table must start within this many rows, comments aside
_TIME_LIKE = re.compile(r"[-+]?[.,]?\d[\d.,eE+\s-]*$|.*\d(:\d\d|[/. -]\w+,?[/. -]\d)")


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns that are fetched only if they are used."""

    names: list[Any] | None  # None if there is no header
    width: int
    column: Callable[[int], Any]
    numbering: tuple[str, np.ndarray] | None = None  # what the source calls a row; their numbers
    delimiter: str | None = None


def table_of_frame(frame: Any) -> Table:
    """View a pandas, Polars or Arrow table, or a dict of columns."""
    if isinstance(frame, pd.DataFrame):
        names, columns = list(frame.columns), [column.array for _, column in frame.items()]
        is_timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
        for level, name in enumerate(frame.index.names):
            if (name is not None and name not in names) or (name is None and is_timed):
                names.append("time" if name is None else name)
                columns.append(frame.index.get_level_values(level))
    elif isinstance(frame, Mapping):
        names, columns = list(frame), list(frame.values())
    elif hasattr(frame, "__arrow_c_stream__"):
        arrow = pa.table(frame)
        names, columns = arrow.column_names, arrow.columns
    else:
        raise TypeError(f"Give a pandas, Polars or Arrow table, not {type(frame).__name__}.")
    has_header = names != list(range(len(names)))
    return Table(names if has_header else None, len(names), columns.__getitem__)


def has_time(row: list[str]) -> bool:
    """Whether some cell could be a time, as in an event and not in a header."""
    return any(_TIME_LIKE.match(cell.strip()[:40]) for cell in row)
