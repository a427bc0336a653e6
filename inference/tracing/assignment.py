"""The handler that gives a program's latent sites their values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from contim_ppl.building.curves import SparseGP
from contim_ppl.distributions.process import EdgeProcess
from contim_ppl.support.arrays import Array, namespace

Message = dict[str, Any]
_STEP = "_scan_current_index"


class UnsupportedModelError(ValueError):
    """The program has something that `vi` and `gibbs` cannot honour."""


class Assign(Messenger):
    """Gives each latent site a value: one given, one given unconstrained, or a typical one.

    Attributes:
        latent: The sites that got theirs from here.
        log_jacobian: Of those that were given unconstrained.
        nested: The unconstrained value of each site inside a `scan` or `cond`. Its support may
            change from step to step, so this can only be worked out in there.
    """

    def __init__(self, fn: Callable, values: dict[str, Array], free: dict[str, Array]) -> None:
        super().__init__(fn)
        self.values, self.free = values, free
        self.latent: list[str] = []
        self.log_jacobian: Array = 0.0
        self.nested: dict[str, Array] = {}

    def process_message(self, msg: Message) -> None:
        name = msg.get("name")
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            raise UnsupportedModelError(f"Plate {name!r} subsamples. Leave subsample_size out.")
        is_open = msg["value"] is None or "_control_flow_done" in msg
        if msg["type"] in ("param", "mutable") and is_open:
            is_reparam = msg["name"].endswith("_centered")
            raise UnsupportedModelError(
                f"Site {name!r} is a numpyro.{msg['type']}, which has no posterior. "
                "Give it a prior with numpyro.sample, or make it a constant"
                + (", as in LocScaleReparam(centered=0)." if is_reparam else ".")
            )
        if msg["type"] == "control_flow":
            msg["fn"] = partial(self._control_flow, msg["fn"])
        elif msg["type"] == "sample" and "assigned_inside" in msg:
            self._take_from_body(msg)
        elif msg["type"] == "sample" and msg["value"] is None:
            msg["value"], log_jacobian = self._value(msg)
            msg["assigned"] = name, msg["value"], log_jacobian

    def postprocess_message(self, msg: Message) -> None:
        # A handler around the call to `vi` or `gibbs` comes after this one, and may fix the site.
        if "assigned" in msg and msg["assigned"][1] is msg["value"]:
            name, _, log_jacobian = msg["assigned"]
            self.latent.append(name)
            self.log_jacobian += log_jacobian

    def _value(self, msg: Message, step: Array = None) -> tuple[Array, Array]:
        """A site's value, or its value at one step of a scan; and the log Jacobian."""
        name, fn = msg["name"], msg["fn"]
        if isinstance(fn, EdgeProcess):
            raise UnsupportedModelError(f"Site {name!r} must be observed: add obs=events.")
        if any(isinstance(layer, dist.Delta) for layer in _layers(fn)):
            raise UnsupportedModelError(
                f"Site {name!r} is a latent Delta, which has no density. Use numpyro.deterministic."
            )
        if name.endswith("_unobserved"):
            fn = msg["fn"] = _without_obs_mask(name, fn)
        if name not in self.values and name not in self.free:
            return _as_jax(_typical(fn, fn.shape(msg["kwargs"].get("sample_shape", ())))), 0.0
        given = _as_jax(self.values[name] if name in self.values else self.free[name])
        given = given if step is None else given[step]
        if name in self.values:
            return given, 0.0
        transform = biject_to(fn.support)
        value = transform(given)
        return value, jnp.sum(transform.log_abs_det_jacobian(given, value))

    def _control_flow(self, run: Callable, *args: Any, **kwargs: Any) -> Any:
        """Run a `scan` or `cond`. No handler reaches its body but through its substitutions."""
        is_scan = "history" in kwargs
        substitute = partial(self._assign_in_body, is_scan, is_scan and args[4])
        stack = [*kwargs["substitute_stack"], ("substitute", substitute)]
        return run(*args, **kwargs | {"substitute_stack": stack})

    def _assign_in_body(self, is_scan: bool, is_reversed: bool, msg: Message) -> Array:
        if msg["type"] != "sample" or msg["value"] is not None:
            return None
        name, support, step = msg["name"], msg["fn"].support, msg["infer"].get(_STEP)
        if is_reversed or is_scan != (step is not None):
            raise _too_nested(name)
        value, log_jacobian = self._value(msg, step)
        free = value if support.is_discrete else biject_to(support).inv(value)
        # Of a site's fields, only a few such as this one can carry arrays out of the body.
        msg["intermediates"] = [jnp.asarray(log_jacobian, float), free]
        msg["assigned_inside"] = name, int(is_scan)
        return value

    def _take_from_body(self, msg: Message) -> None:
        """Record a site of a `scan` or `cond`, which comes by again once that has run."""
        (name, axes), (log_jacobian, free) = msg["assigned_inside"], msg["intermediates"]
        if name != msg["name"] or log_jacobian.ndim != axes:
            raise _too_nested(msg["name"])
        self.nested[name], msg["intermediates"] = free, []
        msg["assigned"] = name, msg["value"], log_jacobian.sum()


def _layers(fn: Any) -> list[Any]:
    """A distribution, and all those inside it that it only repeats or masks."""
    wrappers = dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution
    return [fn, *_layers(fn.base_dist)] if isinstance(fn, wrappers) else [fn]


def _without_obs_mask(name: str, fn: Any) -> Any:
    """The prior of the latent site that `obs_mask` adds, for its unused entries too.

    NumPyro gives those no density, so they would drift for ever. Nothing else depends on them.
    """
    masks = [layer for layer in _layers(fn) if isinstance(layer, dist.MaskedDistribution)]
    if len(masks) > 1:
        raise UnsupportedModelError(
            f"Site {name!r} comes from an obs_mask under another mask. Use one of the two."
        )
    return masks[0].base_dist.expand(fn.batch_shape) if masks else fn


def _too_nested(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Site {name!r} is in a scan or cond that is reversed, nested or under handlers.scope. "
        "Sample its noise beforehand as one site, and compute from that inside."
    )


def _as_jax(value: Array) -> Array:
    """A program may index a site by another or use `.at`, which NumPy's arrays cannot do."""
    if isinstance(value, jax.Array):
        return value
    with jax.ensure_compile_time_eval():
        return jax.device_put(value)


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
