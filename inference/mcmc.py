"""The Gibbs sampler as a kernel for `numpyro.infer.MCMC`.

`MCMC` compiles its loop, so a sweep has to be a callback. A sweep runs compiled code of its own,
and with one core that would wait for ever on the thread that the callback holds. So the chains live
in a second process, and the callback only passes messages.
"""

import copy
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from contim_ppl.arrays import Array, numerics
from contim_ppl.augmentation.host import on_host
from contim_ppl.inference.chain import Chain
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.program import Program
from contim_ppl.inference.worker import Worker

Sites = dict[str, Array]


class GibbsState(NamedTuple):
    """A chain as `MCMC` sees it.

    Attributes:
        i: How many sweeps it has made.
        z: The value of each latent site, labels included. They are not unconstrained.
        chain: A random number that tells it from the other chains.
        rng_key: The key of its next sweep.
    """

    i: Array
    z: Sites
    chain: Array
    rng_key: Array


class PolyaGammaGibbs(MCMCKernel):
    """The sampler of `cp.gibbs`, for `numpyro.infer.MCMC`.

        mcmc = MCMC(cp.PolyaGammaGibbs(cp.models.np_hp), num_warmup=500, num_samples=1000)
        mcmc.run(jax.random.key(0), events, components=3)
        fit = cp.to_fit(mcmc)

    Sweeps run in a worker process, in float64 whatever JAX's setting is here. Every `chain_method`
    works, but the chains take turns, where `cp.gibbs` runs them side by side. Each starts from a
    short variational fit, or from `init_params`, which are unconstrained as they are for NUTS.

    Args:
        model: A NumPyro program `model(events, ...)` that observes an `EdgeProcess`.
        ridge_moves: False leaves plain Pólya-Gamma Gibbs, which mixes far more slowly.
    """

    sample_field = "z"

    def __init__(self, model: Callable[..., Any], *, ridge_moves: bool = True) -> None:
        self.model, self._ridge_moves = model, ridge_moves
        self._worker: Any = None
        self._arguments: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_worker": None, "_arguments": None}

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Sites | None = None,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> GibbsState:
        """The state before the first sweep. It refuses the programs that `cp.gibbs` refuses."""
        arguments = model_args, model_kwargs or {}
        program = Program(*as_program(self.model, *arguments))
        if unknown := sorted(set(init_params or ()) - set(program.shapes)):
            raise ValueError(f"init_params has {unknown}, which are no latent sites of the model.")
        self._prepare(arguments, num_warmup, has_start=init_params is not None)

        def start(key: Array, free: Sites | None) -> GibbsState:
            (key, own), run = jax.random.split(key), program.run({}, free)
            z = {
                name: run.sites[name]["value"].astype(x.dtype) for name, x in program.shapes.items()
            }
            return GibbsState(jnp.int32(0), z, jax.random.bits(own, (), np.uint32) >> 8, key)

        return jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)

    def sample(self, state: GibbsState, model_args: Any, model_kwargs: Any) -> GibbsState:
        """One sweep, on the model's arguments that `init` was given."""
        if state.i.ndim:
            return jax.lax.map(lambda one: self.sample(one, model_args, model_kwargs), state)
        types = {name: value.dtype for name, value in state.z.items()}

        def sweep(rng: np.random.Generator, i: Array, chain: Array, *values: Array) -> Sites:
            z = {name: value.astype(types[name]) for name, value in zip(types, values, strict=True)}
            return self._worker.call(_Chains.sweep, rng, int(i), int(chain), z)

        key, own = jax.random.split(state.rng_key)
        z = on_host(sweep, state.z, own, state.i, state.chain, *state.z.values(), pure=False)
        return GibbsState(state.i + 1, z, state.chain, key)

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Sites], Sites]:
        """Adds the deterministic sites."""
        program = Program(*as_program(self.model, model_args, model_kwargs or {}))
        if not program.outline.deterministic:
            return lambda z: z
        return lambda z: z | {n: site["value"] for n, site in program.run(z).deterministic.items()}

    def _prepare(self, arguments: Any, num_warmup: int, has_start: bool) -> None:
        """Make the worker ready for a run. It keeps its chains until the arguments change."""
        jax.effects_barrier()
        if not (self._worker and self._worker.is_alive and _are_same(arguments, self._arguments)):
            self._worker = Worker(_Chains, *as_program(self.model, *arguments), self._ridge_moves)
            self._arguments = arguments
        self._worker.call(_Chains.begin_run, num_warmup, has_start)


def as_program(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    """Model, events and options as `vi` and `gibbs` take them, from NumPyro's arguments."""
    if len(args) == 1:
        return model, args[0], kwargs
    events = next((x for x in (*args, *kwargs.values()) if hasattr(x, "timeline")), None)
    if events is None:
        raise TypeError("The events must be an argument of the model, as in mcmc.run(key, events).")

    def bound(_: Any) -> Any:
        return model(*args, **kwargs)

    bound.__name__ = getattr(model, "__name__", "model")
    return bound, events, {}


def _are_same(first: Any, second: Any) -> bool:
    structures = {jax.tree.structure(first), jax.tree.structure(second)}
    return len(structures) == 1 and all(map(np.array_equal, *map(jax.tree.leaves, (first, second))))


class _Chains:
    """What the worker process holds: the engine, and each chain behind a state of `MCMC`.

    A chain is more than its sites: it has step sizes, and under labels each reply's parent. It is
    found again by its number and sites, so a state that was edited or loaded starts a new one.
    """

    @numerics()
    def __init__(
        self, model: Callable[..., Any], events: Any, options: dict[str, Any], ridge_moves: bool
    ) -> None:
        self.engine, self.ridge_moves = Engine.of(model, events, options), ridge_moves
        self.running: dict[bytes, Chain] = {}
        self.finished: dict[bytes, Chain] = {}

    def begin_run(self, num_warmup: int, has_start: bool) -> None:
        """Keep the chains at which earlier runs ended, since any number of runs may start there."""
        self.num_warmup, self.has_start = num_warmup, has_start
        self.finished, self.running = self.finished | self.running, {}

    @numerics()
    def sweep(self, rng: np.random.Generator, i: int, number: int, z: Sites) -> Sites:
        plan = self.engine.plan
        key = _fingerprint(number, z)
        if i and (known := self.running.pop(key, None) or self.finished.get(key)):
            chain = copy.copy(known)
            chain.state, chain.rng = known.state.copy(), rng
        else:
            values = {n: z[n] for n in z if n != plan.labels} if i or self.has_start else None
            chain = Chain(self.engine, rng, max(self.num_warmup - i, 0), values, self.ridge_moves)
        chain.step()
        for name, before in z.items():
            value = chain.state.labels.argmax(1) if name == plan.labels else chain.state.value[name]
            if name in plan.bindings or name == plan.label_probs:
                value = np.maximum(value, np.finfo(before.dtype).tiny)
            z[name] = np.asarray(value, before.dtype)
        self.running[_fingerprint(number, z)] = chain
        return z


def _fingerprint(number: int, z: Sites) -> bytes:
    return hashlib.sha256(b"%d " % number + b"".join(z[n].tobytes() for n in sorted(z))).digest()
