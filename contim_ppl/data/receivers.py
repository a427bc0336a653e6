"""Cells that name several receivers: one message, and an event for each of them."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from contim_ppl.data.columns import ListsError, all_match, distinct, is_text, matches, text_bytes
from contim_ppl.data.names import as_names

_LIST_JOINT = "\x01"  # stands between the items of a real list
_ADDRESS = r"[^\s;,|@]+@[^\s;,|@]+"
_ADDRESSES = rf"^{_ADDRESS}([\s;,|]+{_ADDRESS})*[\s;,|]*$"
# Splitting a list finds the same people again, and splitting a name makes new ones. Cells may be
# lists if each brings at most this many new labels; names seldom hold the first two marks at all.
_NEW_NAMES_PER_CELL = {";": math.inf, "\n": math.inf, ",": 1, "|": 1, " ": 0}
_PROBE = 1_000


def receiver_cells(values: Any) -> pa.ChunkedArray:
    """A column of labels, in which a list of receivers is one text."""
    try:
        return as_names(values, "receiver")
    except ListsError:
        cells = values.to_pylist() if hasattr(values, "to_pylist") else values
        return as_names([_as_one_text(cell) for cell in cells], "receiver")


def split_receivers(
    sender: pa.ChunkedArray, receiver: pa.ChunkedArray, separator: str | bool | None
) -> tuple[pa.ChunkedArray, np.ndarray | None]:
    """Each receiver by itself, and the row that it came from, or None if nothing was split.

    Args:
        sender: The senders' labels, which show what a single name looks like.
        receiver: Cells from `receiver_cells`, with no nulls.
        separator: What separates receivers; False for nothing, and None to judge by the cells.
    """
    if separator is True or not isinstance(separator, str | bool | None):
        raise TypeError(f'receiver_separator is text such as ";", or False, not {separator!r}.')
    if not is_text(receiver):
        return receiver, None
    marks = _marks_in(receiver)
    if _LIST_JOINT in marks:
        pattern: str | None = _LIST_JOINT
    elif separator is None:
        pattern = _evident_separator(sender, receiver, marks) if marks else None
    else:
        pattern = re.escape(separator or "")
    if not pattern:
        return receiver, None
    cells, rows = distinct(receiver)
    lists = pa.array([_items(cell, pattern) for cell in cells.to_pylist()]).take(rows)
    return as_names(lists.flatten(), "receiver"), pc.list_parent_indices(lists).to_numpy()


def _as_one_text(cell: Any) -> Any:
    if isinstance(cell, dict):
        raise ListsError("receiver")
    if isinstance(cell, str | tuple) or not np.iterable(cell):
        return cell
    return _LIST_JOINT.join(str(item) for item in map(_as_one_text, cell) if item is not None)


def _items(cell: str, pattern: str) -> list[str]:
    """The distinct names in a cell. A separator inside quotation marks is part of a name."""
    is_printed_list = cell.startswith("[") and cell.endswith("]") and pattern == ","
    text, quotes = (cell[1:-1], "\"'") if is_printed_list else (cell, '"')
    quoted = "|".join(f"{quote}[^{quote}]*{quote}" for quote in quotes)
    parts = re.findall(rf"(?s)(?:^|{pattern})((?:{quoted}|(?!{pattern}).)*)", text)
    names = (part.strip() for part in parts)
    names = (name[1:-1].strip() if re.fullmatch(quoted, name) else name for name in names)
    return list(dict.fromkeys(filter(None, names))) or [cell]


def _marks_in(text: pa.ChunkedArray) -> list[str]:
    """The possible separators that occur at all."""
    marks = [_LIST_JOINT, *_NEW_NAMES_PER_CELL]
    parts = (data[offsets[0] : offsets[-1]].tobytes() for data, offsets in text_bytes(text))
    found = {mark for part in parts for mark in marks if ord(mark) in part}
    return [mark for mark in marks if mark in found]


def _evident_separator(
    sender: pa.ChunkedArray, receiver: pa.ChunkedArray, marks: list[str]
) -> str | None:
    """A pattern for lists of email addresses, None for single names, and an error if in doubt."""
    if all_match(receiver, _ADDRESSES):
        return r"[\s;,|]"
    probe = sender[:_PROBE].cast(pa.string())
    marks = [mark for mark in marks if matches(probe, re.escape(mark)).mean() < 0.5]
    if not marks:
        return None
    senders, cells = (pc.unique(column).cast(pa.large_string()) for column in (sender, receiver))
    cells = cells.filter(pc.invert(pc.is_in(cells, senders)))  # whoever sends is one node
    known = pa.concat_arrays([senders, cells])
    for mark in marks:
        lists = cells.filter(pc.match_substring(cells, mark))
        names = pc.split_pattern(lists, mark).flatten()
        names = pc.unique(pc.utf8_trim(names, " \r\t[]'\""))
        names = names.filter(pc.not_equal(names, ""))
        num_new = len(names) - pc.sum(pc.is_in(names, known), min_count=0).as_py()
        has_several = matches(lists, rf"[^{mark}\s]\s*[{mark}]+\s*[^{mark}\s]").any()
        most_new = _NEW_NAMES_PER_CELL[mark] * len(lists) if has_several else 0
        if len(names) and num_new <= most_new:
            raise ValueError(
                f"The receiver {lists[0].as_py()[:80]!r} may be one name or several. Pass "
                f"receiver_separator={mark!r} for one message to each of them, or "
                "receiver_separator=False to keep such names whole."
            )
    return None
