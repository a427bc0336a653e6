"""Proves that each entry of an array is one entry of a site, times something free of that site.

This is what makes a Gamma site conjugate. The proof carries an *index* through the operations: for
each entry of an array, the site's flat entry that is its factor, or `FREE`, or `ZERO`.
"""

from collections.abc import Callable
from functools import reduce

import jax
import numpy as np

from contim_ppl.inference.tracing.dataflow import Operation, Source, evaluate, operations

FREE = -1  # the entry does not depend on the site
ZERO = -2  # it is zero whatever the sites are

# Operations that only move entries, and which of their inputs they move. The others say where to.
_MOVES: dict[str, Callable[[int], bool]] = {
    **dict.fromkeys(
        [
            *("broadcast_in_dim", "concatenate", "copy", "copy_p", "pad", "reshape", "rev"),
            *("slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
        ],
        lambda place: True,
    ),
    "gather": lambda place: place == 0,
    "dynamic_slice": lambda place: place == 0,
    "dynamic_update_slice": lambda place: place < 2,
    "scatter": lambda place: place != 1,
    "select_n": lambda place: place > 0,
}


class _NotLinear(Exception):
    """No rule shows that an operation keeps the site a factor."""


def factor_index(source: Source, site: str) -> np.ndarray | None:
    """The site's flat entry behind each of the source's, negative for none; None if unproved."""
    known: dict[Source, np.ndarray] = {}

    def index(of: Source) -> np.ndarray:
        if of.same_as == site:
            return np.arange(np.prod(of.shape, dtype=int)).reshape(of.shape)
        if site in of.sites:
            return known[of]
        return np.full(of.shape, FREE) if of.sites else np.where(evaluate(of, {}), FREE, ZERO)

    try:
        with jax.enable_x64(True):
            for operation in operations(source):
                if site in operation.outputs[0].sites:
                    results = _rule(operation, list(map(index, operation.inputs)))
                    for output, result in zip(operation.outputs, results, strict=True):
                        known[output] = np.broadcast_to(result, output.shape)
            return index(source)
    except _NotLinear:
        return None


def _rule(operation: Operation, given: list[np.ndarray]) -> list[np.ndarray]:
    """The indices of an operation's outputs, from those of its inputs."""
    name, inputs = operation.primitive.name, operation.inputs
    if all((index < 0).all() for index in given):
        return [np.array(FREE)] * len(operation.outputs)
    if name in _MOVES and not operation.params.get("update_jaxpr"):
        is_moved = list(map(_MOVES[name], range(len(inputs))))
        if not any(each.sites for each, moved in zip(inputs, is_moved, strict=True) if not moved):
            both = zip(given, inputs, is_moved, strict=True)
            arrays = [index if moved else evaluate(each, {}) for index, each, moved in both]
            params = {"fill_value": FREE} if name == "gather" else {}
            return list(map(np.asarray, operation.apply(*arrays, **params)))
    if operation.is_identity or name == "neg":
        return given
    if name == "integer_pow" and operation.params["y"] == 1:
        return given
    if name == "mul" and not ((given[0] >= 0) & (given[1] >= 0)).any():
        return [np.where(np.minimum(*given) == ZERO, ZERO, np.maximum(*given))]
    if name == "div" and (given[1] < 0).all():
        return given[:1]
    if name in ("add", "add_any", "sub"):
        return [_common(np.add, given)]
    if name == "select_n" and (given[0] < 0).all():  # another site decides which case it is
        return [_common(lambda *cases: reduce(np.add, cases), given[1:])]
    if name == "reduce_sum":
        return [_common(lambda array: array.sum(tuple(operation.params["axes"])), given)]
    if name == "dot_general" and any((index < 0).all() for index in given):
        return [_contracted(operation, given)]
    raise _NotLinear


def _common(total: Callable[..., np.ndarray], given: list[np.ndarray]) -> np.ndarray:
    """The index of a sum. Its non-zero terms must share one, so their indices have no variance."""
    count, first, second = (
        np.asarray(total(*((index != ZERO) * index**power for index in given)))
        for power in range(3)
    )
    mean = first // np.maximum(count, 1)
    if (first != count * mean).any() or (second != count * mean**2).any():
        raise _NotLinear
    return np.where(count, mean, ZERO)


def _contracted(operation: Operation, given: list[np.ndarray]) -> np.ndarray:
    """The index of a matrix product of which one side holds the site."""
    side = int((given[1] >= 0).any())
    other = (given[1 - side] != ZERO).astype(np.int64)

    def total(own: np.ndarray) -> np.ndarray:
        arrays = (other, own) if side else (own, other)
        return operation.apply(*arrays, preferred_element_type=np.dtype(np.int64))[0]

    return _common(total, [given[side]])
