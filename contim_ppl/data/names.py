"""Names of nodes, streams and realizations, and their indices."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data import columns as arrow
from contim_ppl.data.messages import RowError, some

_CANONICAL_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_WIDENED_INTEGER = r"^(0|-?[1-9][0-9]*)\.0$"
_ROUNDED_ID = r"^\d([.,]\d+)?E\+[1-9]\d$"


def as_names(values: Any, name: str) -> pa.ChunkedArray:
    """A column of names: integers if all are written as integers, else text; blanks are null."""
    column = arrow.as_column(values, name)
    if pa.types.is_floating(column.type):
        column = _from_floats(column, name)
    if pa.types.is_integer(column.type):
        fits = column.type != pa.uint64() or (pc.max(column).as_py() or 0) < 2**63
        return column.cast(pa.int64()) if fits and column.type != pa.int32() else column
    if not arrow.is_text(column):
        column = column.cast(pa.large_string())
    if not _all_plain_digits(column):
        column = _composed(arrow.trimmed(column))
        if not arrow.all_match(column, _CANONICAL_INTEGER):
            return column
    integers = arrow.cast_or_none(column, pa.int32(), pa.int64(), pa.uint64())
    return column if integers is None else integers


def index_names(*columns: pa.ChunkedArray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted distinct names of columns with no nulls, and each column's int32 indices."""
    # A table that once had a blank cell writes that column's ids as 1.0, 2.0.
    if all(arrow.all_match(text, _WIDENED_INTEGER) for text in filter(arrow.is_text, columns)):
        columns = tuple(
            as_names(pc.utf8_slice_codeunits(c, 0, -2), "labels") if arrow.is_text(c) else c
            for c in columns
        )
    filled = [column for column in columns if len(column)]
    if filled and all(pa.types.is_signed_integer(column.type) for column in filled):
        bounds = [bound.as_py() for column in filled for bound in pc.min_max(column).values()]
        if max(bounds) - min(bounds) <= 4 * sum(map(len, filled)):
            return _index_dense(columns, min(bounds), max(bounds))
    joined = _concatenate(columns)
    encoded = joined.dictionary_encode().combine_chunks()
    if arrow.is_text(joined):
        _check_names(encoded.dictionary)
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    ends = np.cumsum([len(column) for column in columns])
    names = encoded.dictionary.to_numpy(zero_copy_only=False)[order]
    return names, np.split(rank[encoded.indices.to_numpy()], ends[:-1])


def listed_names(values: Any, name: str) -> pa.ChunkedArray:
    """Names that the user lists, or 0 to n - 1 for a count n."""
    if values is None or isinstance(values, int | np.integer):
        return pa.chunked_array([np.arange(values or 0)])
    column = as_names(values, name)
    if len(blank := arrow.null_rows(column)):
        raise ValueError(str(RowError(f"{name} has no label in {{rows}}.", blank)))
    return column


def find_names(known: np.ndarray, wanted: Any) -> np.ndarray:
    """Position in `known` of each name in the flat `wanted`, or -1."""
    have, want = arrow.as_column(known, "labels"), as_names(wanted, "labels")
    joined = _concatenate([have, want])
    found = pc.index_in(joined[len(have) :], joined[: len(have)].combine_chunks())
    return found.fill_null(-1).to_numpy()


def name_index(known: np.ndarray, wanted: Any, noun: str) -> np.ndarray:
    """Positions of names, in the shape of `wanted`; an unknown one is an error."""
    if isinstance(wanted, set | frozenset | Mapping) or not np.isscalar(wanted):
        wanted = wanted if hasattr(wanted, "__array__") else list(wanted)
    array = np.asarray(wanted, dtype=None if hasattr(wanted, "__array__") else object)
    index = find_names(known, array.ravel())
    if (index < 0).any():
        unknown = pd.unique(array.ravel()[index < 0])
        raise ValueError(
            f"Unknown {noun} {some(unknown)}. The {noun}s are {some(known)}; "
            f"add others with {noun}s= when you build the events."
        )
    return index.reshape(array.shape)


def extend_names(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`first` followed by what only `second` has, and the place of `second` in that."""
    place = find_names(first, second).astype(np.int32)
    is_new = place < 0
    if not is_new.any():
        return first, place
    place[is_new] = len(first) + np.arange(is_new.sum())
    parts = [arrow.as_column(first, "labels"), arrow.as_column(second[is_new], "labels")]
    return _concatenate(parts).to_numpy(), place


def values_by_name(known: np.ndarray, values: Any, noun: str) -> np.ndarray:
    """Reorder a mapping, series or frame indexed by name; extra names are ignored."""
    if isinstance(values, Mapping):
        names, table = list(values), np.asarray(list(values.values()))
    elif isinstance(values, pd.Series | pd.DataFrame):
        names, table = values.index, values.to_numpy()
    else:
        raise TypeError(
            f"Give a dict, or a pandas Series or DataFrame indexed by {noun} label, "
            f"not {type(values).__name__}."
        )
    place = find_names(known, names)
    rows = np.flatnonzero(place >= 0)
    repeated = np.bincount(place[rows], minlength=len(known)) > 1
    if repeated.any():
        raise ValueError(f"More than one value for {noun} {some(known[repeated])}. Keep one each.")
    rows = rows[~pd.isna(table[rows]).any(axis=tuple(range(1, table.ndim)))]
    if len(rows) < len(known):
        raise ValueError(
            f"No value for {noun} {some(np.delete(known, place[rows]))}. Give every {noun} one; "
            "a frame must have the labels as its index (set_index)."
        )
    return table[rows[np.argsort(place[rows])]]


def _all_plain_digits(text: pa.ChunkedArray) -> bool:
    """A quick test for the commonest names: digits with no leading zero."""
    if text.null_count or not arrow.made_of(text, "0", "9"):
        return False
    for data, offsets in arrow.text_bytes(text):
        lengths = np.diff(offsets)
        if not lengths.all() or (lengths[data.take(offsets[:-1]) == ord("0")] > 1).any():
            return False
    return True


def _composed(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spell one way what looks the same: accents as macOS stores them, and no-break spaces."""
    if arrow.made_of(text, "\0", "\x7f"):
        return text
    encoded = text.dictionary_encode().combine_chunks()
    spaced = pc.replace_substring(encoded.dictionary, "\N{NO-BREAK SPACE}", " ")
    names = [unicodedata.normalize("NFC", name) for name in spaced.to_pylist()]
    return pa.chunked_array([pa.array(names, pa.large_string()).take(encoded.indices)])


def _check_names(names: pa.Array) -> None:
    if len(rounded := names.filter(arrow.matches(names, _ROUNDED_ID))):
        raise ValueError(
            f"Labels like {rounded[0].as_py()!r} are long ids that a spreadsheet has rounded, so "
            "different ids may have merged. Export them again with the column formatted as text."
        )


def _from_floats(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Whole floats are integers that pandas widened to hold a missing value."""
    numbers = column.drop_null().to_numpy()
    if np.abs(numbers).max(initial=0) > 2 ** (np.finfo(numbers.dtype).nmant + 1):
        raise ValueError(
            f"{name} holds floating-point ids too large to be exact, so different ids may have "
            "merged. Load the column as integers or text."
        )
    return column.cast(pa.int64()) if (numbers == np.rint(numbers)).all() else column


def _concatenate(columns: Any) -> pa.ChunkedArray:
    """Join columns of names: as integers if one type holds them all, else as text."""
    filled = [column for column in columns if len(column)]
    kinds = {column.type for column in filled}
    if all(map(pa.types.is_signed_integer, kinds)):
        kind = pa.int64()
    elif len(kinds) == 1:
        kind = kinds.pop()
    elif all(pa.types.is_integer(c.type) and (pc.min(c).as_py() or 0) >= 0 for c in filled):
        kind = pa.uint64()
    else:
        kind = pa.large_string()
    return pa.chunked_array([part for c in filled for part in c.cast(kind).chunks], kind)


def _index_dense(
    columns: tuple[pa.ChunkedArray, ...], low: int, high: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Index integers of a narrow range by table look-up, which is far quicker than hashing."""
    is_used = np.zeros(high - low + 1, bool)
    for column in columns:
        for block in arrow.blocks(column):
            is_used[np.subtract(block, low, dtype=np.intp)] = True
    rank = np.cumsum(is_used, dtype=np.int32) - np.int32(1)

    def look_up(block: np.ndarray) -> np.ndarray:
        return rank.take(np.subtract(block, low, dtype=np.intp))

    indices = [arrow.map_blocks(look_up, column, np.int32) for column in columns]
    return np.flatnonzero(is_used) + low, indices
