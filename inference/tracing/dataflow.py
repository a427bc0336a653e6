"""Reads off a jaxpr how its outputs depend on its inputs, which are called sites here.

Every answer is proved by rules on the operations, for all values of the sites. An operation with no
rule is taken to depend on all its inputs in any way at all.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from contim_ppl.support.arrays import Array

_CALLS = {"jit", "pjit", "closed_call", "checkpoint", "remat2"}
_DIFFERENTIABLE_CALLS = {"custom_jvp_call", "custom_vjp_call"}
_RESHAPES = {"reshape", "broadcast_in_dim", "copy", "copy_p", "convert_element_type", "slice"}
_ROUNDINGS = {"floor", "ceil", "round", "sign", "rem"}
_ALMOST_CONSTANT = {"eq", "ne", "is_finite"}
# JAX compiles each operation that it meets outside `jit`. The commonest need not wait for that.
_IN_NUMPY: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("add", "exp", "expm1", "log", "log1p", "sqrt")},
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
}
_order = itertools.count()


@dataclasses.dataclass(eq=False)
class Source:
    """An array of a traced function, and where it comes from.

    Attributes:
        sites: Those that it depends on.
        steps: Those of them in which it may jump, as at a comparison. No gradient shows a jump.
        same_as: The site that it is, at most with leading axes of size one added.
        operation: What computes it; None for a site or a constant.
        constant: Its value, if it is a constant of the jaxpr.
    """

    shape: tuple[int, ...]
    dtype: Any
    sites: frozenset[str] = frozenset()
    steps: frozenset[str] = frozenset()
    same_as: str | None = None
    operation: "Operation | None" = dataclasses.field(default=None, repr=False)
    constant: Array = dataclasses.field(default=None, repr=False)

    @property
    def is_real(self) -> bool:
        """Whether it holds floating-point numbers."""
        return jnp.issubdtype(self.dtype, jnp.inexact)


@dataclasses.dataclass(eq=False)
class Operation:
    """One equation of a jaxpr whose calls have been inlined."""

    primitive: Any
    params: dict[str, Any]
    inputs: list[Source]
    outputs: list[Source] = dataclasses.field(default_factory=list)
    order: int = dataclasses.field(default_factory=_order.__next__)

    def apply(self, *arrays: Array, **params: Any) -> list[Array]:
        """Its results on some arrays, perhaps with other parameters."""
        name, output = self.primitive.name, self.outputs[0]
        if self.is_identity or name == "squeeze":
            return [np.reshape(arrays[0], output.shape)]
        if name == "broadcast_in_dim":
            new = np.setdiff1d(range(len(output.shape)), self.params["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(arrays[0], new.tolist()), output.shape)]
        if name in _IN_NUMPY and output.dtype == np.float64:
            with np.errstate(all="ignore"):
                return [_IN_NUMPY[name](*map(np.asarray, arrays))]
        results = self.primitive.bind(*arrays, **self.params | params)
        return list(results) if self.primitive.multiple_results else [results]

    @property
    def is_identity(self) -> bool:
        """Whether it returns its input, at most with leading axes of size one added."""
        if self.primitive.name not in _RESHAPES or self.params.get("dimensions"):
            return False
        before, after = self.inputs[0], self.outputs[0]
        widened = (1,) * (len(after.shape) - len(before.shape)) + before.shape
        return after.shape == widened and after.dtype == before.dtype


class Signature(NamedTuple):
    """All that some sources compute: functions with equal signatures are the same function."""

    structure: Any
    constants: np.ndarray

    def matches(self, other: "Signature") -> bool:
        """Whether the two are equal up to rounding."""
        return (
            self.structure == other.structure
            and self.constants.shape == other.constants.shape
            and np.allclose(self.constants, other.constants, 1e-12, 0, equal_nan=True)
        )


def trace(function: Callable[[dict[str, Array]], Any], shapes: dict[str, Any]) -> Any:
    """What `function(sites)` returns, with a `Source` in place of each array."""
    traced, results = jax.make_jaxpr(function, return_shape=True)(shapes)
    sites = [
        Source(shape.shape, shape.dtype, frozenset([name]), same_as=name)
        for name, shape in sorted(shapes.items())
    ]
    return jax.tree.unflatten(jax.tree.structure(results), _inline(traced, sites))


def sites_of(sources: Any) -> frozenset[str]:
    """The sites that a tree of sources depends on."""
    return frozenset().union(*(source.sites for source in jax.tree.leaves(sources)))


def steps_of(sources: Any) -> frozenset[str]:
    """The sites in which a tree of sources may jump."""
    return frozenset().union(*(source.steps for source in jax.tree.leaves(sources)))


def operations(sources: Any) -> list[Operation]:
    """The operations that a tree of sources needs, each after those that it needs."""
    needed = {source.operation for source in _ancestors(sources)}
    return sorted(filter(None, needed), key=lambda operation: operation.order)


def evaluate(sources: Any, sites: dict[str, Array]) -> Any:
    """A tree of sources in NumPy, given the sites. Simple ones compile nothing."""
    known: dict[Source, Array] = {}

    def value(source: Source) -> Array:
        if source.operation:
            return known[source]
        return (
            np.asarray(sites[source.same_as], source.dtype) if source.same_as else source.constant
        )

    for operation in operations(sources):
        results = operation.apply(*map(value, operation.inputs))
        known.update(zip(operation.outputs, results, strict=True))
    return jax.tree.map(lambda source: np.asarray(value(source)), sources)


def signature(sources: Any) -> Signature:
    """The signature of a tree of sources, in whatever order they were computed."""
    number = {source: place for place, source in enumerate(_ancestors(sources))}
    leaves, tree = jax.tree.flatten(sources)
    lines: list[Any] = [tree, [number[leaf] for leaf in leaves]]
    constants = [np.empty(0)]
    for source in number:
        lines.append((source.shape, source.dtype, source.same_as))
        if own := source.operation:
            inputs = [number[each] for each in own.inputs]
            lines.append((own.primitive, own.outputs.index(source), inputs, own.params))
            constants += _inner_constants(own.params)
        elif source.constant is not None:
            constants.append(source.constant)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", str(lines))  # addresses differ between processes
    return Signature(text, np.concatenate([_numbers(each).ravel() for each in constants]))


def _inline(jaxpr: Any, inputs: list[Source], is_smooth: bool = False) -> list[Source]:
    """The sources of a jaxpr's outputs. `is_smooth` is for one that declares its own derivative."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= {v: _constant(v.aval, x) for v, x in zip(jaxpr.constvars, constants, strict=True)}

    def source(atom: Any) -> Source:
        return _constant(atom.aval, atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        name, given = equation.primitive.name, list(map(source, equation.invars))
        if name in _CALLS | _DIFFERENTIABLE_CALLS:
            (body,) = _inner_jaxprs(equation.params)
            outputs = _inline(body, given, is_smooth or name in _DIFFERENTIABLE_CALLS)
        else:
            operation = Operation(equation.primitive, equation.params, given)
            outputs, sites = operation.outputs, sites_of(given)
            for variable in equation.outvars:
                outputs.append(Source(*_type_of(variable.aval), sites, operation=operation))
            for output in outputs if sites else ():
                output.steps = steps_of(given) if is_smooth else _steps(operation, output)
                output.same_as = given[0].same_as if operation.is_identity else None
        known.update(zip(equation.outvars, outputs, strict=True))
    return list(map(source, jaxpr.outvars))


def _steps(operation: Operation, output: Source) -> frozenset[str]:
    name, inputs = operation.primitive.name, operation.inputs
    if name == "select_n" and any(map(_is_undefined, inputs[1:])):  # the edge of a support
        return steps_of(inputs[1:])
    steps = steps_of(inputs)
    if name in _ROUNDINGS or not (output.is_real or name in _ALMOST_CONSTANT):
        return steps | output.sites
    for body in _inner_jaxprs(operation.params):  # a loop or a branch
        blurred = [Source(*_type_of(v.aval)) for v in getattr(body, "jaxpr", body).invars]
        for source in blurred:
            source.sites = output.sites if source.is_real else frozenset()
        steps |= steps_of(_inline(body, blurred))
    return steps


def _is_undefined(source: Source) -> bool:
    """Whether it is a constant infinity or NaN."""
    while source.operation and source.operation.primitive.name in _RESHAPES:
        source = source.operation.inputs[0]
    return source.constant is not None and not np.isfinite(_numbers(source.constant)).any()


def _ancestors(sources: Any) -> list[Source]:
    found: dict[Source, None] = {}
    waiting = jax.tree.leaves(sources)
    while waiting:
        if (source := waiting.pop()) not in found:
            found[source] = None
            waiting += source.operation.inputs if source.operation else ()
    return list(found)


def _inner_jaxprs(params: dict[str, Any]) -> Iterator[Any]:
    for value in params.values():
        for item in value if isinstance(value, tuple | list) else [value]:
            if hasattr(item, "eqns"):
                yield item


def _inner_constants(params: dict[str, Any]) -> Iterator[Array]:
    for body in _inner_jaxprs(params):
        yield from getattr(body, "consts", ())
        for equation in body.eqns:
            yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
            yield from _inner_constants(equation.params)


def _type_of(aval: Any) -> tuple[tuple[int, ...], Any]:
    return getattr(aval, "shape", ()), getattr(aval, "dtype", bool)  # a token has neither


def _constant(aval: Any, value: Array) -> Source:
    is_key = jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return Source(*_type_of(aval), constant=value if is_key else np.asarray(value, aval.dtype))


def _numbers(constant: Array) -> np.ndarray:
    if jnp.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            constant = jax.random.key_data(constant)
    array = np.asarray(constant)
    return np.stack([array.real, array.imag]) if np.iscomplexobj(array) else array.astype(float)
