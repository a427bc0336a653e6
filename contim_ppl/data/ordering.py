"""The stored order of events."""

from typing import Any

import numpy as np


def sort_edges(
    source: np.ndarray, target: np.ndarray, t: np.ndarray, directed: bool = True
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort by (t, source, target); if undirected, make each source less than its target.

    The result is that of `np.lexsort`, but sorted times cost almost nothing.
    """
    if not directed:
        source, target = np.minimum(source, target), np.maximum(source, target)
    if (t[1:] < t[:-1]).any():
        order, t = _sort_times(t)
        source, target = source.take(order), target.take(order)
    is_tied = t[1:] == t[:-1]
    if not is_tied.any():
        return source, target, t
    follows, precedes = np.append(False, is_tied), np.append(is_tied, False)
    rows = np.flatnonzero(follows | precedes)
    group = np.cumsum(~follows[rows], dtype=np.uint64)
    source, target = source.copy(), target.copy()
    source[rows], target[rows] = _sort_within(group, source[rows], target[rows])
    return source, target, t


def sort_edge_rows(rows: dict[str, Any], directed: bool) -> dict[str, Any]:
    """Sort "source", "target" and "t" as `sort_edges` does, with other columns or Nones."""
    source, target, t = rows["source"], rows["target"], rows["t"]
    if sum(column is not None for column in rows.values()) == 3:
        source, target, t = sort_edges(source, target, t, directed)
        return rows | {"source": source, "target": target, "t": t}
    if not directed:
        source, target = np.minimum(source, target), np.maximum(source, target)
    return take_rows(rows | {"source": source, "target": target}, np.lexsort((target, source, t)))


def take_rows(rows: dict[str, Any], index: Any) -> dict[str, Any]:
    """The same rows of every column that is not None."""
    return {name: None if column is None else column[index] for name, column in rows.items()}


def sort_streams(
    stream: np.ndarray, realization: np.ndarray, t: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort by (realization, t, stream)."""
    stream, realization, t = sort_edges(stream, realization, t)
    if not (realization[1:] < realization[:-1]).any():
        return stream, realization, t
    # NumPy sorts the narrowest integers by radix.
    order = np.argsort(realization.astype(np.min_scalar_type(realization.max())), kind="stable")
    return stream[order], realization[order], t[order]


def _sort_times(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the times, and the times in it. `sort` is several times as fast as `argsort`."""
    row_bits = len(t).bit_length()
    low = t.min()
    key = ((t - low) / (t.max() - low) * 2.0 ** (62 - row_bits)).astype(np.int64)
    key <<= row_bits
    key |= np.arange(len(t))
    key.sort()
    key &= 2**row_bits - 1
    t = t.take(key)
    if (t[1:] < t[:-1]).any():  # times too close for the key to tell apart
        order = np.argsort(t, kind="stable")
        return key.take(order), t.take(order)
    return key, t


def _sort_within(
    group: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sort pairs of indices within ascending groups, as one packed key where that fits."""
    bits = int(max(first.max(), second.max())).bit_length()
    if int(group[-1]).bit_length() + 2 * bits > 64:
        order = np.lexsort((second, first, group))
        return first[order], second[order]
    key = (group << bits | first.astype(np.uint64)) << bits | second.astype(np.uint64)
    key.sort()
    mask = 2**bits - 1
    return key >> bits & mask, key & mask


def group_numbers(*keys: np.ndarray) -> np.ndarray:
    """Numbers from 0 that are equal where all the keys are."""
    order = np.lexsort(keys[::-1])
    changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    groups = np.empty(len(order), np.int64)
    groups[order] = np.append(0, np.cumsum(changes))
    return groups
