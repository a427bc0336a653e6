"""Events from tables in memory, and from graphs. `build` is the class of the events."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import as_column, is_text
from contim_ppl.data.messages import RowError, warn
from contim_ppl.data.roles import pick_columns
from contim_ppl.data.table import Table
from contim_ppl.data.times import as_times, check_decimal_mark

AnyEvents = TypeVar("AnyEvents")

_SPREADSHEET_DAYS = (32_874, 54_789)  # 1990 to 2050
_COMPACT_DATES = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def from_graph(
    build: Callable[..., AnyEvents], graph: Any, time: str | None, options: dict[str, Any]
) -> AnyEvents:
    """Build events from the edges of a networkx graph."""
    edges = list(graph.edges(data=True))
    if not edges:
        raise ValueError("There are no events: the graph has no edges.")
    senders, receivers, attributes = zip(*edges, strict=True)
    names = list({name: None for found in attributes for name in found})
    if not names:
        raise ValueError("The edges have no attributes. Give each its time, as time=...")
    table = Table(names, len(names), lambda place: [a.get(names[place]) for a in attributes])
    defaults = {"directed": graph.is_directed(), "nodes": list(graph)}
    return build(senders, receivers, **pick_columns(table, {"time": time}), **defaults | options)


def from_table(
    build: Callable[..., AnyEvents],
    table: Table,
    choices: dict[str, Any],
    decimal: str | None,
    options: dict[str, Any],
) -> AnyEvents:
    """Build events from the chosen columns of a table."""
    if isinstance(options.get("message"), str | int):  # a column, not its values
        choices = choices | {"message": options.pop("message")}
    is_streams = "stream" in choices
    if choices.get("stream") is False:
        choices = {role: choice for role, choice in choices.items() if role != "stream"}
    columns = pick_columns(table, choices)
    time = as_column(columns.pop("time"), "time")
    if is_streams and "stream" not in columns:
        columns["stream"] = np.zeros(len(time), int)
    if table.delimiter == ";" and is_text(time) and decimal is None:
        check_decimal_mark(time, ".")
    try:
        time = as_times(
            time,
            dayfirst=options.get("dayfirst"),
            time_format=options.get("time_format"),
            decimal=decimal,
            keep_local_time=options.get("timezone") is None,
        )
        if options.get("unit") is None:
            _check_not_dates(time)
        return build(time=time, **columns, **options)
    except RowError as error:
        if table.numbering is None:
            raise
        noun, numbers = table.numbering
        raise ValueError(RowError(error.template, numbers[error.rows]).numbered(noun)) from None


def _check_not_dates(time: pa.ChunkedArray) -> None:
    """Point out numbers that look like dates.

    Integers like 20240131 are refused: as numbers, the next day would come 70 days later.
    """
    if time.type not in (pa.int64(), pa.float64()) or time.null_count == len(time):
        return
    first, last = (bound.as_py() for bound in pc.min_max(time).values())
    if _SPREADSHEET_DAYS[0] <= first and last <= _SPREADSHEET_DAYS[1]:
        warn(
            f"Times like {first} were read as plain numbers. If they are a spreadsheet's dates, "
            'pass time_format="excel"; otherwise state their unit=.'
        )
    low, high = (str(bound).removesuffix(".0") for bound in (first, last))
    layout = _COMPACT_DATES.get(len(low))
    if layout and low.isdigit() and len(high) == len(low) and low >= "19" and high < "21":
        probe = time.drop_null()[:1_000].cast(pa.int64(), safe=False).cast(pa.string()).to_pandas()
        if pd.to_datetime(probe, format=layout, errors="coerce").notna().all():
            raise ValueError(
                f"Times like {low} may be dates or numbers. For dates pass "
                f'time_format="{layout}"; for numbers state their unit, such as unit="s".'
            )
