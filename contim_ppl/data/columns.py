"""Whatever a user calls a column, as an Arrow array."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_BLOCK = 2**15
_PROBE = 100  # a test is tried on this many values first, which is where most fail


class ListsError(ValueError):
    """A column holds lists or objects where plain values are needed."""

    def __str__(self) -> str:
        return (
            f"The {self.args[0]} column holds lists or objects. Give one row per event, with "
            "plain values; DataFrame.explode makes a row for each item of a list."
        )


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
        encoded = column.combine_chunks()
        return as_column(encoded.dictionary, name).take(encoded.indices)
    if isinstance(column.type, pa.BaseExtensionType):  # such as the intervals of `pd.cut`
        return as_column(column.to_pandas().astype(object).map(str, na_action="ignore"), name)
    if pa.types.is_nested(column.type):
        raise ListsError(name)
    column = column.cast(_plain(column.type))
    if pa.types.is_floating(column.type) and pc.any(pc.is_nan(column)).as_py():
        column = pc.if_else(pc.is_nan(column), None, column)
    return column


def is_text(column: pa.ChunkedArray | pa.Array) -> bool:
    """Whether the column holds strings."""
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text without surrounding spaces; cells with nothing else become nulls."""
    if not made_of(column, "!", "~"):
        column = pc.utf8_trim_whitespace(column)
    lengths = pc.binary_length(column)
    return nulled(column, pc.equal(lengths, 0)) if pc.min(lengths).as_py() == 0 else column


def nulled(text: pa.ChunkedArray | pa.Array, where: Any) -> pa.ChunkedArray | pa.Array:
    """Text with nulls in some places."""
    # Given one null instead of a column of them, Arrow 19 garbles text that is a slice.
    return pc.if_else(where, pa.nulls(len(text), text.type), text)


def text_bytes(text: pa.ChunkedArray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each chunk's UTF-8 bytes and the offsets of its values in them, uncopied.

    NumPy tests these bytes about ten times as fast as Arrow tests the values.
    """
    offset_type = np.int32 if pa.types.is_string(text.type) else np.int64
    for chunk in filter(len, text.chunks):
        _, offsets, data = chunk.buffers()
        offsets = np.frombuffer(offsets, offset_type, chunk.offset + len(chunk) + 1)
        yield np.frombuffer(data or b"", np.uint8), offsets[chunk.offset :]


def made_of(text: pa.ChunkedArray, first: str, last: str) -> bool:
    """Whether every character is in a range of ASCII."""
    parts = (data[offsets[0] : offsets[-1]] for data, offsets in text_bytes(text))
    return all(ord(first) <= part.min() and part.max() <= ord(last) for part in parts if len(part))


def map_blocks(
    function: Callable[[np.ndarray], np.ndarray], column: pa.ChunkedArray, dtype: type
) -> np.ndarray:
    """Apply an elementwise function to numbers with no nulls, in blocks that stay in the cache."""
    result: np.ndarray = np.empty(len(column), dtype)
    stop = 0
    for block in blocks(column):
        result[stop : stop + len(block)] = function(block)
        stop += len(block)
    return result


def blocks(column: pa.ChunkedArray) -> Iterator[np.ndarray]:
    """Successive short views of numbers with no nulls."""
    for chunk in column.chunks:
        values = chunk.to_numpy()
        yield from (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))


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


def distinct(column: pa.ChunkedArray | pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, null among them, and each row's position in those."""
    encoded = pa.chunked_array(column if isinstance(column, pa.ChunkedArray) else [column])
    encoded = encoded.dictionary_encode("encode").combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy()


def null_rows(column: pa.ChunkedArray) -> np.ndarray:
    """Positions of the nulls."""
    return np.flatnonzero(column.is_null().to_numpy())


def _plain(kind: pa.DataType) -> pa.DataType:
    is_textual = pa.types.is_string_view(kind) or pa.types.is_binary(kind) or pa.types.is_null(kind)
    return pa.large_string() if is_textual else kind


def _from_python(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise TypeError(
            f"{name} must be a column of values, not {values!r}. "
            "To pick columns of a data frame by name, use from_frame."
        )
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must be one-dimensional, but has shape {np.shape(values)}.")
    if not isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        values = np.asarray(values) if hasattr(values, "__array__") else list(values)
    if isinstance(values, list) or values.dtype == object:
        values = pd.Series(values, dtype=object)
        if pd.api.types.infer_dtype(values).startswith(("datetime", "timedelta", "mixed")):
            if any(isinstance(value, list | set | dict | np.ndarray) for value in values):
                raise ListsError(name)
            # Arrow would drop nanoseconds, and take naive times among aware ones as UTC.
            values = values.infer_objects()
            values = values.map(str, na_action="ignore") if values.dtype == object else values
    elif isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = pd.Series(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        return pa.array(pd.Series(values).map(str, na_action="ignore"), from_pandas=True)
