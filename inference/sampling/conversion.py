"""`to_fit`: results of NumPyro's own inference as a `Fit`."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, SVI, Predictive

from contim_ppl.fit import ConvergenceWarning, Fit
from contim_ppl.inference.assembly.diagnostics import divergence_problem, mixing_problem
from contim_ppl.inference.assembly.draws import bytes_of_draws, stored_types
from contim_ppl.inference.assembly.results import build_fit, variable_name
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.mcmc import PolyaGammaGibbs, as_program
from contim_ppl.inference.tracing.limits import check_run, check_size
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.precision import leaves_no_trace
from contim_ppl.inference.tracing.program import HANDLER_STACK, Program
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import numerics

_CHAINS = 4  # ArviZ wants several; those of SVI are independent draws of one distribution
_REMEDY = "Call numpyro.enable_x64() and fit again, for SVI with a smaller step size."


@leaves_no_trace
def to_fit(
    inference: MCMC | SVI,
    result: Any = None,
    events: Any = None,
    *,
    num_samples: int = 400,
    seed: int = 0,
    **options: Any,
) -> Fit:
    """Convert what NumPyro inferred, so that it predicts, forecasts and plots like any other fit.

        fit = cp.to_fit(mcmc)
        fit = cp.to_fit(svi, svi.run(key, 2000, events, components=3), events, components=3)

    Components are put in order of size and aligned between chains. If the chains disagree or
    diverged, or the loss was still falling, `converged` is False and it warns.

    Args:
        inference: An `MCMC` that has run, with any kernel that was built from a model; or an `SVI`.
        result: For SVI, what its `run` returned.
        events: For SVI, the training events.
        num_samples: For SVI, how many draws to take from the guide.
        seed: Decides those draws.
        options: For SVI, the model's other arguments.
    """
    if isinstance(inference, MCMC):
        if result is not None or events is not None or options:
            raise TypeError("An MCMC knows its draws and arguments. Call to_fit(mcmc) alone.")
        fit, problem = _from_mcmc(inference)
    elif isinstance(inference, SVI) and hasattr(result, "losses") and events is not None:
        check_counts(num_samples=num_samples)
        check_run(num_samples)
        options = inference.static_kwargs | options
        fit, problem = _from_svi(inference, result, events, options, num_samples, seed)
    else:
        raise TypeError(
            "Call to_fit(mcmc) on a numpyro.infer.MCMC, or to_fit(svi, result, events, **options) "
            "with an SVI, what its run returned, and the model's arguments."
        )
    if problem:
        warnings.warn(problem, ConvergenceWarning, stacklevel=3)
    return dataclasses.replace(fit, converged=not problem, problem=problem)


def _from_mcmc(mcmc: MCMC) -> tuple[Fit, str | None]:
    if not _has_draws(mcmc):
        raise ValueError("This MCMC has no draws yet. Call mcmc.run(key, events) first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError("This kernel has no model. Build it from the program, as in NUTS(model).")
    is_ours = isinstance(mcmc.sampler, PolyaGammaGibbs)
    method = "gibbs" if is_ours else type(mcmc.sampler).__name__.lower()
    samples = jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))
    with numerics():
        arguments = as_program(mcmc.sampler.model, mcmc._args, mcmc._kwargs)
        if is_ours:
            mcmc.sampler.check_unchanged(arguments)
        engine = Engine.of(*arguments)
        has_nuts = not is_ours or engine.plan.gradient
        fit = _from_samples(
            engine, method, samples, divergences=_divergences(mcmc) if has_nuts else None
        )
    problem = mixing_problem(fit, [variable_name(name) for name in engine.plan.gradient])
    if problem and not is_ours:  # the remedies named are those of `gibbs`
        problem = (
            f"{problem.partition('. ')[0]}. Raise num_warmup and num_samples, or use cp.gibbs."
        )
    remedy = "Raise num_warmup" if is_ours else "Raise target_accept_prob"
    return fit, " ".join(filter(None, [divergence_problem(fit, remedy), problem]))


def _has_draws(mcmc: MCMC) -> bool:
    """Whether it got past warm-up. One set to go on also ends in its `post_warmup_state`."""
    state = mcmc.last_state
    if state is None or state is not mcmc.post_warmup_state:
        return state is not None
    return bool(np.max(getattr(getattr(state, "hmc_state", state), "i", 0)) > mcmc.num_warmup)


def _divergences(mcmc: MCMC) -> int | None:
    flags = [own for name, own in mcmc.get_extra_fields().items() if name.endswith("diverging")]
    return sum(int(np.sum(own)) for own in flags) if flags else None


def _from_svi(
    svi: SVI, result: Any, events: Any, options: dict[str, Any], num_samples: int, seed: int
) -> tuple[Fit, str | None]:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.params)):
        raise ValueError(f"The guide has infinite or NaN parameters. {_REMEDY}")
    size = _CHAINS * -(-num_samples // _CHAINS)
    _check_room(svi.model, events, options, size)
    guide = Predictive(svi.guide, params=result.params, num_samples=size)
    with HANDLER_STACK:
        draws = guide(jax.random.key(seed), events, **options)
    samples = {n: np.reshape(np.asarray(x), (_CHAINS, -1, *x.shape[1:])) for n, x in draws.items()}
    elbo = -np.asarray(result.losses, float)
    with numerics():
        fit = _from_samples(Engine.of(svi.model, events, options), "svi", samples, elbo=elbo)
    return fit, None if _has_settled(elbo) else "The loss of SVI was still falling. Run more steps."


@leaves_no_trace
@numerics()
def _check_room(model: Any, events: Any, options: dict[str, Any], size: int) -> None:
    """Its float64 trace ends here, since JAX fails if the guide meets its arrays in float32."""
    plan = Plan(Program(model, events, options))
    check_size(plan.program, bytes_of_draws(plan, size))


def _has_settled(elbo: np.ndarray) -> bool:
    """Whether the last fifth of the steps gained under one nat or three standard errors."""
    length = len(elbo) // 5
    if length < 2:
        return False
    before, last = elbo[-2 * length :].reshape(2, length)
    noise = np.diff(last).std() / np.sqrt(length)  # of differences, which a trend does not inflate
    return bool(last.mean() - before.mean() < max(3 * noise, 1))


def _from_samples(engine: Engine, method: str, samples: dict[str, Any], **details: Any) -> Fit:
    """The fit of draws whose first two axes are chain and draw."""
    plan = engine.plan
    for name, shape in plan.shapes.items():
        if name not in samples or samples[name].shape[2:] != shape:
            raise ValueError(
                f"There are no draws of site {name!r} with shape {shape}. Collect every latent "
                "site, and give the model the arguments that it was fitted with."
            )
        if not np.isfinite(samples[name]).all():
            raise ValueError(f"Site {name!r} has infinite or NaN draws. {_REMEDY}")
    if not plan.shapes:
        raise ValueError("The program has no latent sites, so there is nothing to convert.")
    draws = {
        name: samples[name].reshape(-1, *plan.shapes[name]).astype(kind)
        for name, kind in stored_types(plan).items()
    }
    for name in plan.bindings:
        np.maximum(draws[name], np.finfo(draws[name].dtype).tiny, out=draws[name])
    labels = None
    if plan.labels:
        kinds = range(len(engine.factor_map.label_prior))
        drawn = samples[plan.labels][..., engine.order.rows]
        labels = [np.column_stack([(z == k).mean(0) for k in kinds]) for z in drawn]
    chains = samples[next(iter(plan.shapes))].shape[:2]
    return build_fit(engine, method, draws, chains, labels=labels, converged=True, **details)
