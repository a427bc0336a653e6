"""Turns a fit into JSON that points at arrays, and back. No array is stored twice."""

import dataclasses
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from contim_ppl.building.clocks import Clock
from contim_ppl.building.partners import Partners
from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Relation
from contim_ppl.building.terms import Slots, TermSpec
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.data.timeline import Timeline
from contim_ppl.results.alignment import Family

# A file can name these classes and no others.
_OF_EVENTS = EdgeEvents, EventStreams, Timeline
_PARTS = *_OF_EVENTS, Clock, Family, Partners, Rate, Relation, Slots, TermSpec
_POOL_OF_KIND = {"b": "uint8", "M": "int64", "m": "int64"}  # netCDF lacks these types
_PROBES = 8  # entries by which a draw is recognised, before it is compared in full


class Encoder:
    """Describes values, and gathers the arrays that the posterior does not hold already.

    Args:
        draws: The posterior's variables, each of shape (chain, draw, ...).
    """

    def __init__(self, draws: dict[str, np.ndarray]) -> None:
        self._draws = draws
        self._pools: dict[str, list[np.ndarray]] = defaultdict(list)
        self._stored: dict[tuple[str, int], list[tuple[np.ndarray, int]]] = defaultdict(list)

    def pools(self) -> dict[str, np.ndarray]:
        """The gathered arrays of each type, end to end."""
        return {kind: np.concatenate(parts) for kind, parts in self._pools.items()}

    def record(self, value: Any) -> dict[str, Any]:
        """The description of a dataclass or named tuple, under the name of its class."""
        names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
        fields = {name: self._value(getattr(value, name)) for name in names}
        return {"class": type(value).__name__, "fields": fields}

    def _value(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, _PARTS):
            return self.record(value)
        if isinstance(value, tuple | list):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {"mapping": {key: self._value(item) for key, item in value.items()}}
        if isinstance(value, xr.Dataset):
            parts = {"variables": value.data_vars, "coords": value.coords}
            return {
                part: self._value({name: (v.dims, v.to_numpy()) for name, v in own.items()})
                for part, own in parts.items()
            }
        return self._array(np.asarray(value))

    def _array(self, array: np.ndarray) -> dict[str, Any]:
        if array.dtype.kind in "OU":
            return {"labels": self._value(array.tolist()), "dtype": array.dtype.str}
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        distinct = distinct if array.size and array.ndim else array
        place = self._in_posterior(distinct) or self._in_pool(distinct)
        shapes = {"shape": distinct.shape, "broadcast_to": array.shape}
        return place | shapes | {"dtype": array.dtype.str}

    def _in_posterior(self, array: np.ndarray) -> dict[str, Any] | None:
        """Which variable the array is, or which of a variable's draws."""
        if not array.size or not array.ndim:
            return None
        alike = {name: own for name, own in self._draws.items() if own.dtype == array.dtype}
        for name, draws in alike.items():
            if draws.shape == array.shape and _is_same(draws, array):
                return {"variable": name}
        for name, draws in alike.items():
            count, size = math.prod(draws.shape[:2]), math.prod(draws.shape[2:])
            if len(array) <= count and array[0].size == size:
                rows = draws.reshape(count, size)
                place = {_probe(row): number for number, row in enumerate(rows)}
                found = [place.get(_probe(row), 0) for row in array]
                if all(map(_is_same, (rows[number] for number in found), array)):
                    return {"variable": name, "draws": found}
        return None

    def _in_pool(self, array: np.ndarray) -> dict[str, Any]:
        kind = _POOL_OF_KIND.get(array.dtype.kind, array.dtype.name)
        flat = array.ravel().view(kind)
        alike = self._stored[kind, zlib.crc32(flat.data)]
        start = next((start for other, start in alike if _is_same(other, flat)), None)
        if start is None:
            start = sum(map(len, self._pools[kind]))
            self._pools[kind].append(flat)
            alike.append((flat, start))
        return {"pool": kind, "start": start}


class Decoder:
    """Rebuilds what an `Encoder` described. Arrays that were shared are shared again."""

    def __init__(
        self, draws: dict[str, np.ndarray], pools: dict[str, np.ndarray], kinds: Sequence[type]
    ) -> None:
        self._draws, self._pools = draws, pools
        self._classes: dict[str, Any] = {kind.__name__: kind for kind in (*_PARTS, *kinds)}
        self._arrays: dict[str, np.ndarray] = {}

    def value(self, node: Any) -> Any:
        """The value that some JSON describes."""
        if isinstance(node, list):
            return tuple(map(self.value, node))
        if not isinstance(node, dict):
            return node
        if "class" in node:
            kind = self._classes[node["class"]]
            return getattr(kind, "from_fields", kind)(**self.value({"mapping": node["fields"]}))
        if "mapping" in node:
            return {key: self.value(item) for key, item in node["mapping"].items()}
        if "variables" in node:
            return xr.Dataset(self.value(node["variables"]), self.value(node["coords"]))
        if "labels" in node:
            return np.array(node["labels"], node["dtype"])
        if (key := json.dumps(node)) not in self._arrays:
            self._arrays[key] = self._array(node)
        return self._arrays[key]

    def _array(self, node: dict[str, Any]) -> np.ndarray:
        if "pool" in node:
            array = self._pools[node["pool"]][node["start"] :][: math.prod(node["shape"])]
        else:
            array = self._draws[node["variable"]]
        if rows := node.get("draws"):
            step = max(rows[1] - rows[0], 1) if len(rows) > 1 else 1
            is_even = rows == list(range(rows[0], rows[-1] + 1, step))
            array = array.reshape(-1, *array.shape[2:])
            array = array[rows[0] : rows[-1] + 1 : step] if is_even else array[rows]
        array = array.view(node["dtype"]).reshape(node["shape"])
        is_whole = node["shape"] == node["broadcast_to"]
        return array if is_whole else np.broadcast_to(array, node["broadcast_to"])


def _probe(row: np.ndarray) -> bytes:
    return np.ravel(row)[:: -(-np.size(row) // _PROBES)].tobytes()


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays hold the same entries in the same order."""
    if np.size(first) != np.size(second):
        return False
    if np.size(first) and first.flat[0] != second.flat[0]:
        return False
    return np.array_equal(first, np.reshape(second, np.shape(first)))
