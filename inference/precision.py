"""Keeps a caller's float32 traces from reaching the engine's float64 ones.

While a trace lives, JAX remembers by identity what it made of each NumPy array in it. After a run
of NUTS in float32 that is a rounded copy, of the wrong type here and blind to changes in place.
"""

import gc
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")
_SYMPTOMS = ("to have the same dtypes", "jaxpr with verifier errors")


def unseen(argument: Any) -> Any:
    """A NumPy array as an object that JAX has not met, and anything else as it is."""
    return argument.view() if isinstance(argument, np.ndarray) else argument


def forget_traces() -> None:
    """Make JAX look afresh at global arrays too. The price is that it compiles again."""
    jax.clear_caches()
    gc.collect()


def retried_afresh(function: Callable[P, T]) -> Callable[P, T]:
    """The function, with a second try after `forget_traces` if JAX finds its types at odds."""

    @wraps(function)
    def retried(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if not any(symptom in str(error) for symptom in _SYMPTOMS):
                raise
        forget_traces()  # out here, since the traceback holds on to the trace
        return function(*args, **kwargs)

    return retried
