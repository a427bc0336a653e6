"""Runs a user's NumPyro program, and refuses one whose events the engine cannot take."""

import threading
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions.transforms import biject_to

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.distributions.process import EdgeProcess
from contim_ppl.distributions.stream_process import StreamProcess
from contim_ppl.inference.tracing.assignment import Assign, UnsupportedModelError
from contim_ppl.inference.tracing.precision import forget_other_precision, unseen
from contim_ppl.support.arrays import Array

# NumPyro has one stack of handlers for all threads, so only one of them may run a program at once.
HANDLER_STACK = threading.RLock()
_LIKELIHOOD = ("log_prob", "rate", "rhythm_clock", "as_edges")  # the engine calls none of these
_READING_COUNTS = ("num_dropped", "num_self_loops")


class Run(NamedTuple):
    """One run of a program.

    Attributes:
        sites: NumPyro's trace of every sample site but the events'.
        latent: The names of those that the program leaves open.
        deterministic: The trace of the deterministic sites.
        process: The events' distribution.
        log_jacobian: Of the sites that were given unconstrained.
        nested: The unconstrained value of each latent site inside a `scan` or `cond`.
    """

    sites: dict[str, dict[str, Any]]
    latent: list[str]
    deterministic: dict[str, dict[str, Any]]
    process: EdgeProcess
    log_jacobian: Array
    nested: dict[str, Array]

    def prior(self, name: str) -> Any:
        """A site's distribution without the wrappers that only repeat it."""
        fn = self.sites[name]["fn"]
        while isinstance(fn, dist.ExpandedDistribution | dist.Independent):
            fn = fn.base_dist
        return fn

    def is_plain(self, name: str) -> bool:
        """Whether a site is latent, with just the density of its `prior`."""
        return name in self.latent and name not in self.nested and self.sites[name]["scale"] is None

    def log_prob(self, name: str) -> Array:
        """A site's log density, as NumPyro counts it."""
        site = self.sites[name]
        scale = 1.0 if site["scale"] is None else site["scale"]
        return jnp.sum(scale * site["fn"].log_prob(site["value"]))

    def log_density(self, names: Iterable[str]) -> Array:
        """The log density of some sites, with the Jacobian."""
        return sum(map(self.log_prob, names), self.log_jacobian)

    def unconstrained(self, name: str) -> Array:
        """A continuous latent site's value, unconstrained."""
        if name in self.nested:
            return self.nested[name]
        return biject_to(self.sites[name]["fn"].support).inv(self.sites[name]["value"])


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
        forget_other_precision()
        self.model, self.events = model, events
        self.options = {name: unseen(value) for name, value in options.items()}

        def latent_values() -> dict[str, Array]:
            self.outline = self.run({})
            return {name: self.outline.sites[name]["value"] for name in self.outline.latent}

        shapes = jax.eval_shape(latent_values)
        self.shapes = {name: shapes[name] for name in self.outline.latent}

    def run(self, values: dict[str, Array], free: dict[str, Array] | None = None) -> Run:
        """Run the program with some latent sites given, and typical values for the others."""
        assign = Assign(self.model, values, free or {})
        try:
            with HANDLER_STACK:
                trace = handlers.trace(assign).get_trace(self.events, **self.options)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise UnsupportedModelError(
                f"The program hands a JAX value to NumPy or to Python, which cannot be traced. Its "
                f"last sites before that were {assign.latent[-5:]}. Use jax.numpy's functions, "
                "jnp.where for if, and jnp.asarray on a table that is indexed by a site or a scan."
            ) from error
        sites = {name: site for name, site in trace.items() if site["type"] == "sample"}
        fixed = {name: site for name, site in trace.items() if site["type"] == "deterministic"}
        process = _pop_process(sites, self.events)
        return Run(sites, assign.latent, fixed, process, assign.log_jacobian, assign.nested)

    def evaluate(
        self,
        read: Callable[[Run], Any],
        values: dict[str, Array],
        free: dict[str, Array] | None = None,
    ) -> Any:
        """What `read` returns of a run, in NumPy.

        Constants are read off a trace. The rest is compiled at once, which beats doing so op by op.
        """
        result: list[Any] = []

        def computed() -> list[Array]:
            result[:] = jax.tree.flatten(read(self.run(values, free)))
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


def event_differences(first: Any, second: Any) -> list[str]:
    """The stored fields in which two records of events differ."""
    if first is second:
        return []
    if type(first) is not type(second):
        return ["type"]
    return [
        name
        for name, value in first.fields().items()
        if name not in _READING_COUNTS and not np.array_equal(value, getattr(second, name))
    ]


def _pop_process(sites: dict[str, dict[str, Any]], events: Any) -> EdgeProcess:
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
    ours = StreamProcess if isinstance(process, StreamProcess) else EdgeProcess
    for method in _LIKELIHOOD:
        if method in vars(process) or getattr(type(process), method) is not getattr(ours, method):
            raise UnsupportedModelError(
                f"Site {names[0]!r} is a {type(process).__name__} with its own {method}, which the "
                "engine would not call. Put the change in the terms or in a numpyro.factor."
            )
    if event_differences(getattr(process, "streams", process.events), site["value"]):
        raise UnsupportedModelError(
            f"Site {names[0]!r} observes other events than its process was built from. "
            "Pass the same events to both."
        )
    if event_differences(events, site["value"]):
        raise UnsupportedModelError(
            f"Site {names[0]!r} observes other events than the model was given. Observe its "
            "argument, and take any window or split before the call."
        )
    return process
