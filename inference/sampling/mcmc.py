"""The Gibbs sampler as a kernel for `numpyro.infer.MCMC`.

`MCMC` compiles its loop, so a sweep has to be a callback. A sweep runs compiled code of its own,
and with one core that would wait for ever on the thread that the callback holds. So the chains live
in a second process, and the callback only passes messages.
"""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from contim_ppl.distributions.augmentation.host import on_host
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.inference.sampling.worker import Worker, WorkerLostError, by_value
from contim_ppl.inference.tracing.dataflow import Signature, evaluate
from contim_ppl.inference.tracing.graph import Graph
from contim_ppl.inference.tracing.precision import forget_other_precision, unseen
from contim_ppl.inference.tracing.program import Program, Run, UnsupportedModelError
from contim_ppl.support.arrays import Array, numerics

Sites = dict[str, Array]
Arguments = tuple[Callable[..., Any], Any, dict[str, Any]]  # model, events and options


class GibbsState(NamedTuple):
    """A chain as `MCMC` sees it.

    Attributes:
        i: How many sweeps it has made.
        z: The value of each latent or deterministic site, labels included. They are not
            unconstrained.
        chain: A random number that tells it from the other chains.
        rng_key: The key of its next sweep.
        diverging: Whether the NUTS transition of its last sweep diverged.
    """

    i: Array
    z: Sites
    chain: Array
    rng_key: Array
    diverging: Array


class PolyaGammaGibbs(MCMCKernel):
    """The sampler of `cp.gibbs`, for `numpyro.infer.MCMC`.

        mcmc = MCMC(cp.PolyaGammaGibbs(cp.models.np_hp), num_warmup=500, num_samples=1000)
        mcmc.run(jax.random.key(0), events, components=3)
        fit = cp.to_fit(mcmc)

    Sweeps run in a worker process, in float64 whatever JAX's setting is here. Every `chain_method`
    works, but the chains take turns, where `cp.gibbs` runs them side by side. Each starts from a
    short variational fit, or from `init_params`, which are unconstrained as they are for NUTS.
    Each run samples the model as it is at that moment, with its globals and arguments.

    Args:
        model: A NumPyro program `model(events, ...)` that observes an `EdgeProcess`.
        ridge_moves: False leaves plain Pólya-Gamma Gibbs, which mixes far more slowly.
    """

    sample_field = "z"
    default_fields = ("z", "diverging")

    def __init__(self, model: Callable[..., Any], *, ridge_moves: bool = True) -> None:
        self.model, self._ridge_moves = model, ridge_moves
        self._worker: Any = None
        self._events: Any = None
        self._signature: Signature | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_worker": None, "_events": None, "_signature": None}

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Sites | None = None,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> GibbsState:
        """The state before the first sweep. It refuses the programs that `cp.gibbs` refuses."""
        with numerics():
            arguments = as_program(self.model, model_args, model_kwargs or {})
            signature, latent, deterministic = _read(arguments)
            if unknown := sorted(set(init_params or ()) - set(latent)):
                raise ValueError(
                    f"init_params has {unknown}, which are no latent sites of the model."
                )
            self._prepare(arguments, signature)
        forget_other_precision()
        self._worker.call(_Chains.begin_run, num_warmup, init_params is not None)

        def start(key: Array, free: Sites | None) -> GibbsState:
            given = free or {}

            def sites(_: np.random.Generator, *values: Array) -> Sites:
                return self._worker.call(_Chains.start, dict(zip(given, values, strict=True)))

            key, own = jax.random.split(key)
            z, chain = (
                on_host(sites, latent | deterministic, own, *given.values()),
                jax.random.bits(own, (), np.uint32),
            )
            return GibbsState(jnp.int32(0), z, chain >> 8, key, jnp.bool_(False))

        return jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)

    def sample(self, state: GibbsState, model_args: Any, model_kwargs: Any) -> GibbsState:
        """One sweep, on the model's arguments that `init` was given."""
        if state.i.ndim:
            return jax.lax.map(lambda one: self.sample(one, model_args, model_kwargs), state)
        types = {name: value.dtype for name, value in state.z.items()}

        def sweep(rng: np.random.Generator, i: Array, chain: Array, *values: Array) -> Any:
            z = {name: value.astype(types[name]) for name, value in zip(types, values, strict=True)}
            return self._worker.call(_Chains.sweep, rng, int(i), int(chain), z)

        key, own = jax.random.split(state.rng_key)
        like, arrays = (state.z, state.diverging), (state.i, state.chain, *state.z.values())
        z, diverging = on_host(sweep, like, own, *arrays, pure=False)
        return GibbsState(state.i + 1, z, state.chain, key, diverging)

    def check_unchanged(self, arguments: Arguments) -> None:
        """Refuse a program that is no longer the one of the last run."""
        if self._signature and not self._signature.matches(_read(arguments)[0]):
            raise ValueError(
                "The model or its arguments have changed since this MCMC ran. Run it again."
            )

    def _prepare(self, arguments: Arguments, signature: Signature) -> None:
        """Have a worker hold this very program. It keeps its chains until that changes."""
        jax.effects_barrier()
        is_kept = self._worker and self._worker.is_alive and self._events is arguments[1]
        if is_kept and self._signature and self._signature.matches(signature):
            return
        self._worker, cause = None, None
        # The worker imports a module as it is on disk. If that is not how it is here, send it.
        for pack in (lambda arguments: arguments, by_value):
            try:
                worker = Worker(_Chains, pack(arguments), self._ridge_moves)
                theirs = worker.call(_Chains.signature)
            except (WorkerLostError, MemoryError):
                raise
            except Exception as error:
                cause = error
                continue
            if theirs.matches(signature):
                self._worker, self._events, self._signature = worker, arguments[1], theirs
                return
            worker.close()
        with jax.core.eval_context():
            name = Engine.of(*arguments).plan.program.name  # raises if the program is at fault
        raise UnsupportedModelError(
            f"The worker process cannot rebuild the model {name!r} as it is here. It may hold "
            "something that cannot be pickled, draw random constants, or be changed by a handler "
            "around the run. cp.gibbs runs the same sampler in this process."
        ) from cause


def _read(arguments: Arguments) -> tuple[Signature, Sites, Sites]:
    """A program's signature, and the shapes of its latent and of its deterministic sites."""
    program = Program(*arguments)
    graph = Graph(program)
    shapes = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in graph.deterministic.items()}
    return graph.signature(), program.shapes, shapes


def as_program(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Model, events and options as `vi` and `gibbs` take them, from NumPyro's arguments."""
    candidates = [x for x in (*args, *kwargs.values()) if hasattr(x, "timeline")]
    if not candidates:
        raise TypeError("The events must be an argument of the model, as in mcmc.run(key, events).")

    def bound(_: Any) -> Any:
        return model(*map(unseen, args), **{name: unseen(x) for name, x in kwargs.items()})

    bound.__name__ = getattr(model, "__name__", "model")
    for events in candidates[1:]:
        with suppress(UnsupportedModelError):  # unless they are the ones that it observes
            Program(bound, events, {})
            return bound, events, {}
    is_usual = len(args) == 1 and args[0] is candidates[0]
    return (model, args[0], kwargs) if is_usual else (bound, candidates[0], {})


class _Chains:
    """What the worker process holds: the engine, and each chain behind a state of `MCMC`.

    A chain is more than its sites: it has step sizes, and under labels each reply's parent. It is
    found again by its number and sites, so a state that was edited or loaded starts a new one.
    """

    @numerics()
    def __init__(self, arguments: Arguments, ridge_moves: bool) -> None:
        self.engine, self.ridge_moves = Engine.of(*arguments), ridge_moves
        self.running: dict[bytes, Chain] = {}
        self.finished: dict[bytes, Chain] = {}

    def signature(self) -> Signature:
        return self.engine.plan.graph.signature()

    def begin_run(self, num_warmup: int, has_start: bool) -> None:
        """Keep the chains at which earlier runs ended, since any number of runs may start there."""
        self.num_warmup, self.has_start = num_warmup, has_start
        self.finished, self.running = self.finished | self.running, {}

    @numerics()
    def start(self, free: Sites) -> Sites:
        """Every site, given some latent ones unconstrained."""

        def read(run: Run) -> Sites:
            sites = {name: run.sites[name] for name in run.latent} | run.deterministic
            return {name: site["value"] for name, site in sites.items()}

        return self.engine.plan.program.evaluate(read, {}, free)

    @numerics()
    def sweep(self, rng: np.random.Generator, i: int, number: int, z: Sites) -> tuple[Sites, bool]:
        plan = self.engine.plan
        key = _chain_key(number, z)
        if i and (known := self.running.pop(key, None) or self.finished.get(key)):
            chain = copy.copy(known)
            chain.rng = rng
        else:
            values = (
                {n: z[n] for n in plan.shapes if n != plan.labels} if i or self.has_start else None
            )
            chain = Chain(self.engine, rng, max(self.num_warmup - i, 0), values, self.ridge_moves)
        divergences = chain.divergences
        chain.step()
        sites = self.engine.sites(chain.state)
        if plan.labels and chain.state.labels:
            sites[plan.labels] = self.engine.order.as_recorded(chain.state.labels.labels.argmax(1))
        for name in plan.shapes:
            value = sites[name]
            if name in plan.bindings or name == plan.label_probs:
                value = np.maximum(value, np.finfo(z[name].dtype).tiny)
            z[name] = np.asarray(value, z[name].dtype)
        # Not left to `postprocess_fn`, which `MCMC` compiles once for all runs of a model.
        for name, value in evaluate(plan.graph.deterministic, z).items():
            z[name] = value.astype(z[name].dtype)
        self.running[_chain_key(number, z)] = chain
        return z, chain.divergences > divergences


def _chain_key(number: int, z: Sites) -> bytes:
    return hashlib.sha256(b"%d " % number + b"".join(z[n].tobytes() for n in sorted(z))).digest()
