"""Array helpers for formulas that run on NumPy in the samplers and on JAX under `log_prob`."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, cached_property
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

Array = Any  # a NumPy or JAX array


@contextmanager
def numerics() -> Iterator[None]:
    """Float64 in JAX, and one BLAS thread since the matrices are small; both only for a while."""
    with jax.enable_x64(True), _SHARED_LIMIT, _one_blas_thread():
        yield


def _one_blas_thread() -> AbstractContextManager:
    return _thread_pools().limit(limits=1, user_api="blas")


class _SharedLimit:
    """Where BLAS has one limit for all threads, holds it until the last fit is done.

    Only the thread that set such a limit can lift it, so it is set by a thread of its own.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                is_set, self._is_done = threading.Event(), threading.Event()
                arguments = is_set, self._is_done
                self._keeper = threading.Thread(target=self._keep, args=arguments, daemon=True)
                self._keeper.start()
                is_set.wait()
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._is_done.set()
                self._keeper.join()

    @staticmethod
    def _keep(is_set: threading.Event, is_done: threading.Event) -> None:
        try:
            with _one_blas_thread():
                is_set.set()
                is_done.wait()
        finally:
            is_set.set()


_SHARED_LIMIT = _SharedLimit()


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (it brings a BLAS of its own, which must be found too)

    return ThreadpoolController()


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any argument is a JAX array or tracer, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def sigmoid(x: Array) -> Array:
    """The logistic function, accurate in both tails."""
    if isinstance(x, jax.Array):
        return jax.nn.sigmoid(x)
    return 1 / (1 + np.exp(-np.maximum(x, -700)))


def take(table: Array, index: Array) -> Array:
    """Rows of a table; several times faster than fancy indexing in NumPy."""
    if isinstance(table, np.ndarray) and isinstance(index, np.ndarray):
        return table.take(index, axis=0)
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def product(*arrays: Array) -> Array:
    """The product of those arguments that are not None; None if all are."""
    result = None
    for array in arrays:
        if array is not None:
            result = array if result is None else result * array
    return result


def sum_to(array: Array, shape: tuple[int, ...], leading: int = 0) -> Array:
    """Undo broadcasting from `shape` by summing, leaving the first `leading` axes alone."""
    extra = array.ndim - leading - len(shape)
    spread = [leading + extra + axis for axis, size in enumerate(shape) if size == 1]
    summed = array.sum((*range(leading, leading + extra), *spread))
    return summed.reshape(array.shape[:leading] + shape)


def bucket(size: int) -> int:
    """A padded size that similar sizes share, so that they share compiled code too."""
    power = 1 << max(size - 1, 0).bit_length()
    step = power if power <= 4096 else power // 8
    return -(-size // step) * step


def padded(array: Array, size: int) -> Array:
    """The array with zero rows appended up to `size`."""
    xp = namespace(array)
    if len(array) == size:
        return array
    return xp.concatenate([array, xp.zeros((size - len(array), *array.shape[1:]), array.dtype)])


def stable_order(key: np.ndarray) -> np.ndarray:
    """The stable `argsort` of integers. Sorting them with their places attached is far quicker."""
    bits = len(key).bit_length()
    if int(np.abs(key).max(initial=0)).bit_length() + bits > 62:
        return np.argsort(key, kind="stable")
    return np.sort((key.astype(np.int64) << bits) | np.arange(len(key))) & ((1 << bits) - 1)


def slices(sizes: Iterable[int]) -> list[slice]:
    """Where parts of these sizes lie when they are laid end to end."""
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of `arange(start, start + length)`, end to end."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


class Grouping:
    """Sums rows into `size` groups by a fixed index."""

    def __init__(self, index: np.ndarray, size: int) -> None:
        self.index, self.size = index, size

    @cached_property
    def _matrix(self) -> sparse.csc_array:
        rows = len(self.index)
        parts = np.ones(rows), self.index, np.arange(rows + 1, dtype=np.int32)
        return sparse.csc_array(parts, shape=(self.size, rows))

    def sum(self, values: Array) -> Array:
        """Shape (rows,) or (rows, K) to (size,) or (size, K)."""
        if isinstance(values, jax.Array):
            return jax.ops.segment_sum(values, self.index, self.size)
        return self._matrix @ values
