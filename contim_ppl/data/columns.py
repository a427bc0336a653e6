"""Whatever a user calls a column, as an Arrow array."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_PROBE = 100  # a test is tried on this many values first, which is where most fail


def as_column(values: Any, name: str) -> pa.ChunkedArray:
    """Convert a list, array or series; NaN, NaT and None become nulls.

    Python objects of mixed types become their text.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray):
        column = values
    elif hasattr(values, "__arrow_c_stream__") and not isinstance(values, pd.Series | pd.DataFrame):
        column = pa.chunked_array(values)
    else:
        column = _from_python(values, name)
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    if pa.types.is_dictionary(column.type):
        column = column.cast(pa.dictionary(pa.int32(), _plain(column.type.value_type)))
        column = column.cast(column.type.value_type)
    column = column.cast(_plain(column.type))
    if pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py():
        column = pc.if_else(pc.is_nan(column), None, column)
    return column


def is_text(column: pa.ChunkedArray | pa.Array) -> bool:
    """Whether the column holds strings."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text without surrounding spaces; cells with nothing else become nulls."""
    column = pc.utf8_trim_whitespace(column)
    blank = pc.equal(pc.binary_length(column), 0)
    return pc.if_else(blank, None, column) if pc.any(blank).as_py() else column


def matches(text: pa.ChunkedArray | pa.Array, pattern: str) -> np.ndarray:
    """Whether each value contains the regular expression; nulls do not."""
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def all_match(text: pa.ChunkedArray, pattern: str) -> bool:
    """Whether every value that is present contains the regular expression."""
    return all(
        pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py()
        for part in (text[:_PROBE], text)
    )


def cast_or_none(text: pa.ChunkedArray, *kinds: pa.DataType) -> pa.ChunkedArray | None:
    """The text as the first of these types that holds every value, or None."""
    for kind in kinds:
        try:
            text[:_PROBE].cast(kind)
            return text.cast(kind)
        except pa.ArrowInvalid:
            continue
    return None


def null_rows(column: pa.ChunkedArray) -> np.ndarray:
    """Positions of the nulls."""
    return np.flatnonzero(column.is_null().to_numpy())


def _plain(kind: pa.DataType) -> pa.DataType:
    is_textual = pa.types.is_string_view(kind) or pa.types.is_binary(kind) or pa.types.is_null(kind)
    return pa.large_string() if is_textual else kind


def _from_python(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, str | bytes) or not np.iterable(values):
        raise TypeError(
            f"{name} must be a column of values, not {values!r}. "
            "To pick columns of a data frame by name, use from_frame."
        )
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must be one-dimensional, but has shape {values.shape}.")
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = np.asarray(values) if hasattr(values, "__array__") else list(values)
    if isinstance(values, list) or values.dtype == object:
        values = pd.Series(values, dtype=object)
        if pd.api.types.infer_dtype(values).startswith(("datetime", "timedelta", "mixed")):
            # Arrow would drop nanoseconds, and take naive times among aware ones as UTC.
            values = values.infer_objects()
            values = values.map(str, na_action="ignore") if values.dtype == object else values
    elif isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = pd.Series(values)
    try:
        column = pa.array(values, from_pandas=True)
        if not pa.types.is_nested(column.type):
            return column
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    return pa.array(pd.Series(values).map(str, na_action="ignore"), from_pandas=True)
