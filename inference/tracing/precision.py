"""Keeps a caller's float32 traces and the engine's float64 ones apart.

While a trace lives, JAX remembers by identity what it made of each NumPy array in it, and hands
that out in either precision. After NUTS in float32 the engine would get a rounded copy of a global
array, blind to changes in place. After a fit the caller would get a type that JAX then fails on.
"""

import gc
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def unseen(argument: Any) -> Any:
    """A NumPy array as an object that JAX has not met, and anything else as it is."""
    return argument.view() if isinstance(argument, np.ndarray) else argument


def forget_other_precision() -> None:
    """Drop what JAX remembers in the precision not in use. At worst, it must compile again."""
    if _remembers_other_precision():
        gc.collect()
        if _remembers_other_precision():
            jax.clear_caches()
            gc.collect()


def leaves_no_trace(function: Callable[P, T]) -> Callable[P, T]:
    """A function that traces a program in float64, with its traces gone once it has returned."""

    @wraps(function)
    def tidied(*args: P.args, **kwargs: P.kwargs) -> T:
        result = function(*args, **kwargs)
        forget_other_precision()
        return result

    return tidied


def _remembers_other_precision() -> bool:
    # JAX holds such an array as one of its own subclass, by a weak reference.
    kinds = tuple(k for k in np.ndarray.__subclasses__() if k.__module__.startswith("jax."))
    other = ("f4", "i4", "u4") if jax.dtypes.result_type(float) == "f8" else ("f8", "i8", "u8")
    return any(
        isinstance(array, kinds) and array.dtype in other and weakref.getweakrefcount(array)
        for array in gc.get_referrers(*kinds)
    )
