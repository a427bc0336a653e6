"""Runs a user's NumPyro program, and finds out what depends on which site."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.extend.core import Literal
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from contim_ppl.arrays import Array, namespace
from contim_ppl.curves import SparseGP
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.process import EdgeProcess


class UnsupportedModelError(ValueError):
    """The program has something that `vi` and `gibbs` cannot honour."""


class Source(NamedTuple):
    """The latent sites that a value depends on, and the one that it is, if any."""

    sites: frozenset[str] = frozenset()
    same_as: str | None = None


class Run(NamedTuple):
    """One run of a program.

    Attributes:
        sites: NumPyro's trace of every sample site but the events'.
        latent: The names of those that the program leaves open.
        deterministic: The trace of the deterministic sites.
        process: The events' distribution.
        log_jacobian: Of the sites that were given unconstrained.
    """

    sites: dict[str, dict[str, Any]]
    latent: list[str]
    deterministic: dict[str, dict[str, Any]]
    process: EdgeProcess
    log_jacobian: Array

    def prior(self, name: str) -> Any:
        """A site's distribution without the wrappers that only repeat it."""
        fn = self.sites[name]["fn"]
        while isinstance(fn, dist.ExpandedDistribution | dist.Independent):
            fn = fn.base_dist
        return fn

    def log_density(self, names: Iterable[str]) -> Array:
        """The log density of some sites, as NumPyro counts it."""
        total = self.log_jacobian
        for site in map(self.sites.__getitem__, names):
            scale = 1.0 if site["scale"] is None else site["scale"]
            total += jnp.sum(scale * site["fn"].log_prob(site["value"]))
        return total


class _Assign(Messenger):
    """Gives each latent site a value: one given, one given unconstrained, or a typical one."""

    def __init__(self, fn: Callable, values: dict[str, Array], free: dict[str, Array]) -> None:
        super().__init__(fn)
        self.values, self.free = values, free
        self.latent: list[str] = []
        self.log_jacobian: Array = 0.0

    def process_message(self, msg: dict[str, Any]) -> None:
        name, fn = msg.get("name"), msg.get("fn")
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise UnsupportedModelError(f"Plate {name!r} subsamples. Leave subsample_size out.")
        if msg["type"] in ("param", "mutable") and msg["value"] is None:
            raise UnsupportedModelError(
                f"Site {name!r} is a numpyro.{msg['type']}, which has no posterior. "
                "Give it a prior with numpyro.sample, or make it a constant."
            )
        if msg["type"] != "sample" or msg["value"] is not None:
            return
        if isinstance(fn, EdgeProcess):
            raise UnsupportedModelError(f"Site {name!r} must be observed: add obs=events.")
        if name in self.values:
            msg["value"] = self.values[msg["name"]]
        elif name in self.free:
            transform, free = biject_to(msg["fn"].support), self.free[msg["name"]]
            msg["value"] = transform(free)
            self.log_jacobian += jnp.sum(transform.log_abs_det_jacobian(free, msg["value"]))
        else:
            msg["value"] = _typical(fn, fn.shape(msg["kwargs"].get("sample_shape", ())))  # type: ignore[union-attr]
        msg["assigned"] = name, msg["value"]

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        # A handler around the call to `vi` or `gibbs` comes after this one, and may fix the site.
        if "assigned" in msg and msg["assigned"][1] is msg["value"]:
            self.latent.append(msg["assigned"][0])


def _typical(fn: Any, shape: tuple[int, ...]) -> Array:
    """A central value of the prior. Nothing is sampled, since samplers compile slowly."""
    if fn.support.is_discrete:
        return jnp.zeros(shape, int)
    base = fn.base_dist if isinstance(fn, dist.ExpandedDistribution) else fn
    if type(base) is SparseGP:
        return np.zeros(shape)
    if type(base) is dist.LogNormal:
        xp = namespace(base.loc)
        return xp.broadcast_to(xp.exp(base.loc), shape).astype(float)
    transform = biject_to(fn.support)
    centre = transform(jnp.zeros(transform.inverse_shape(shape)))
    try:
        mean = jnp.broadcast_to(fn.mean, shape)
    except NotImplementedError:
        return centre
    return jnp.where(jnp.isfinite(mean).all(), mean, centre)


class Program:
    """A model with its arguments.

    Attributes:
        outline: A run under tracing, good for types, shapes and names but not for values.
        shapes: The shape and type of each latent site.
    """

    def __init__(self, model: Callable[..., Any], events: Any, options: dict[str, Any]) -> None:
        if not callable(model):
            raise TypeError("The model comes first and the events second: vi(model, events).")
        if not isinstance(events, EdgeEvents | EventStreams):
            raise TypeError(
                f"A model is fitted to EdgeEvents or EventStreams, not {type(events).__name__}. "
                "Build them with cp.read_edges(path) or cp.EdgeEvents.from_frame(frame)."
            )
        self.model, self.events, self.options = model, events, options

        def latent_values() -> dict[str, Array]:
            self.outline = self.run({})
            return {name: self.outline.sites[name]["value"] for name in self.outline.latent}

        shapes = jax.eval_shape(latent_values)
        self.shapes = {name: shapes[name] for name in self.outline.latent}

    def run(self, values: dict[str, Array], free: dict[str, Array] | None = None) -> Run:
        """Run the program with some latent sites given, and typical values for the others."""
        assign = _Assign(self.model, values, free or {})
        trace = handlers.trace(assign).get_trace(self.events, **self.options)
        sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        fixed = {name: site for name, site in trace.items() if site["type"] == "deterministic"}
        return Run(sites, assign.latent, fixed, _pop_process(sites), assign.log_jacobian)

    def sources(self, read: Callable[[Run], Any]) -> Any:
        """What `read` returns of a run, with a `Source` in place of each array."""
        traced, shapes = jax.make_jaxpr(lambda v: read(self.run(v)), return_shape=True)(self.shapes)
        known = {
            variable: Source(frozenset([name]), name)
            for variable, name in zip(traced.jaxpr.invars, sorted(self.shapes), strict=True)
        }

        def source(atom: Any) -> Source:
            return Source() if isinstance(atom, Literal) else known.get(atom, Source())

        for equation in traced.jaxpr.eqns:
            inputs = [source(atom) for atom in equation.invars]
            result = Source(frozenset().union(*(each.sites for each in inputs)))
            known.update(
                dict.fromkeys(equation.outvars, inputs[0] if _is_noop(equation) else result)
            )
        return jax.tree.unflatten(jax.tree.structure(shapes), map(source, traced.jaxpr.outvars))

    def evaluate(self, read: Callable[[Run], Any], values: dict[str, Array]) -> Any:
        """What `read` returns of a run, in NumPy.

        Constants are read off a trace. The rest is compiled at once, which beats doing so op by op.
        """
        result: list[Any] = []

        def computed() -> list[Array]:
            result[:] = jax.tree.flatten(read(self.run(values)))
            return [leaf for leaf in result[0] if isinstance(leaf, jax.core.Tracer)]

        traced = jax.jit(computed).trace()
        found = iter(traced.lower().compile()() if traced.out_info else ())
        leaves = [next(found) if isinstance(x, jax.core.Tracer) else x for x in result[0]]
        return result[1].unflatten(map(np.asarray, leaves))

    @cached_property
    def name(self) -> str:
        """What the model is called."""
        model: Any = self.model
        while not hasattr(model, "__name__") and (hasattr(model, "fn") or hasattr(model, "func")):
            model = getattr(model, "fn", None) or model.func
        return getattr(model, "__name__", "model")


def _is_noop(equation: Any) -> bool:
    """Whether an operation returns its input, at most with leading axes of size one added."""
    name = equation.primitive.name
    if name not in (
        "reshape",
        "broadcast_in_dim",
        "copy",
        "copy_p",
        "convert_element_type",
        "slice",
    ):
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    widened = (1,) * (after.ndim - before.ndim) + before.shape
    return after.shape == widened and after.dtype == before.dtype


def _pop_process(sites: dict[str, dict[str, Any]]) -> EdgeProcess:
    def base(fn: Any) -> Any:
        return base(fn.base_dist) if hasattr(fn, "base_dist") else fn

    names = [name for name, site in sites.items() if isinstance(base(site["fn"]), EdgeProcess)]
    if len(names) != 1:
        raise UnsupportedModelError(
            f"The program has {len(names)} EdgeProcess sites {names or ''}, and needs exactly one: "
            'numpyro.sample("events", EdgeProcess(events, terms), obs=events).'
        )
    site = sites.pop(names[0])
    process = site["fn"]
    if not isinstance(process, EdgeProcess) or site["scale"] is not None:
        raise UnsupportedModelError(
            f"Site {names[0]!r} is scaled, masked or inside a plate. Move it outside of those."
        )
    if site["value"] is not getattr(process, "streams", process.events):
        raise UnsupportedModelError(
            f"Site {names[0]!r} observes other events than its process was built from. "
            "Pass the same events to both."
        )
    return process
