"""Calls NumPy code from JAX, traced or not, with no loss of precision."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.experimental import io_callback

from contim_ppl.support.arrays import Array


def on_host(
    function: Callable[..., Any], like: Any, key: Array, *arrays: Array, pure: bool = True
) -> Any:
    """Run `function(rng, *arrays)` in NumPy, with a generator seeded from `key`.

    Args:
        function: Gets its arrays as float64.
        like: A tree of `jax.ShapeDtypeStruct`, which the results are cast to.
        key: One random key.
        arrays: Further arguments.
        pure: False if the function has effects, so that it must run once for each call.
    """
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, canonicalize_dtype(x.dtype)), like)
    arrays = tuple(jnp.asarray(array, float) for array in arrays)
    given = jnp.result_type(float)

    # Bytes travel both ways. The callback may run on a thread that `jax.enable_x64` does not reach,
    # where JAX would round float64 arguments and refuse float64 results.
    def run(seed: Array, *packed: Array) -> Any:
        values = (np.ascontiguousarray(x).view(given)[..., 0].astype(float) for x in packed)
        results = function(np.random.default_rng(np.asarray(seed)), *values)
        return jax.tree.map(
            lambda to, x: np.array(x, to.dtype, order="C")[..., None].view(np.uint8), like, results
        )

    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape, x.dtype.itemsize), np.uint8), like
    )
    arguments = [jax.random.bits(key, (4,), np.uint32)]
    arguments += [jax.lax.bitcast_convert_type(array, np.uint8) for array in arrays]
    if pure:
        packed = jax.pure_callback(run, shapes, *arguments, vmap_method="sequential")
    else:
        packed = io_callback(run, shapes, *arguments)
    return jax.tree.map(_unpacked, like, packed)


def _unpacked(to: Any, packed: Array) -> Array:
    if to.dtype.itemsize == 1:  # a bit cast refuses bool, and would keep the axis of bytes
        return packed[..., 0].astype(to.dtype)
    return jax.lax.bitcast_convert_type(packed, to.dtype)
