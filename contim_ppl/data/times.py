"""Columns of times: numbers, datetimes or durations, possibly written as text."""

from typing import Any

import pandas as pd
import pyarrow as pa

from contim_ppl.data.columns import as_column, is_text, trimmed


def as_times(
    values: Any, name: str = "time", *, dayfirst: bool | None = None, time_format: str | None = None
) -> pa.ChunkedArray:
    """A column of int64, float64, timestamps or durations; blanks are null."""
    column = as_column(values, name)
    if is_text(column):
        text = trimmed(column).to_pandas()
        try:
            column = as_column(pd.to_numeric(text), name)
        except ValueError:
            column = as_column(pd.to_datetime(text, format=time_format or "ISO8601"), name)
    kind = column.type
    if pa.types.is_integer(kind):
        return column.cast(pa.int64())
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.float64())
    if pa.types.is_date(kind):
        return column.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return column
    raise TypeError(f"{name} must hold numbers, dates or durations, not {kind}.")
