"""`gibbs`: Pólya-Gamma Gibbs sampling, with several chains."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from contim_ppl.fit import ConvergenceWarning, Fit
from contim_ppl.inference.assembly.diagnostics import divergence_problem, mixing_problem
from contim_ppl.inference.assembly.draws import (
    MEMORY_FOR_DRAWS,
    bytes_of_draws,
    draws_that_fit,
    empty_draws,
)
from contim_ppl.inference.assembly.results import MOST_RATES, build_fit, variable_name
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.inference.sampling.parallel_chains import run_chains
from contim_ppl.inference.tracing.fingerprint import differences
from contim_ppl.inference.tracing.limits import check_run, check_size
from contim_ppl.inference.tracing.precision import leaves_no_trace
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import numerics


@leaves_no_trace
def gibbs(
    model: Callable[..., Any],
    events: Any,
    *,
    seed: int = 0,
    num_chains: int = 4,
    num_warmup: int = 500,
    num_samples: int = 1000,
    thinning: int = 1,
    ridge_moves: bool = True,
    resume: Fit | None = None,
    memory_for_draws: float = MEMORY_FOR_DRAWS,
    progress_bar: bool = True,
    **options: Any,
) -> Fit:
    """Draw from a model's posterior by Pólya-Gamma Gibbs sampling.

    Chains run side by side on the available cores. Ctrl-C stops them and returns the draws so far.
    If the chains disagree, diverge or hold too few effective draws,
    `converged` is False and it warns.

    Args:
        model: A NumPyro program `model(events, **options)` that observes an `EdgeProcess`.
        events: The training events.
        seed: The same seed gives the same draws.
        num_chains: Each starts from a short variational fit of its own.
        num_warmup: Sweeps of each chain that tune it and are not kept.
        num_samples: Sweeps of each chain after those.
        thinning: Keep every so many of them.
        ridge_moves: False leaves plain Pólya-Gamma Gibbs, which mixes far more slowly.
        resume: A fit of the same model, options and events, perhaps loaded from a file; any other
            is refused. Its chains go on from their last draws, tune again over `num_warmup`
            sweeps, and add to its draws.
        memory_for_draws: In bytes. For a large network, draws are thinned to stay within it.
        progress_bar: Whether to show one.
        options: Go to the model, such as `components=5`.
    """
    check_counts(num_chains=num_chains, num_samples=num_samples, thinning=thinning)
    check_counts(0, num_warmup=num_warmup)
    check_run(num_samples, num_warmup, num_chains)
    with numerics():
        engine = Engine.of(model, events, options)
        starts = _last_draws(resume, engine) if resume else [None] * num_chains
        room = draws_that_fit(engine.plan, len(starts), memory_for_draws)
        thinning = min(max(thinning, -(-num_samples // room)), num_samples)
        wanted = range(num_warmup + thinning - 1, num_warmup + num_samples, thinning)
        earlier = resume.derived.sizes["draw"] if resume else 0
        kept_bytes = bytes_of_draws(engine.plan, len(starts) * (len(wanted) + earlier))
        check_size(engine.plan.program, kept_bytes)
        record = _Record(engine, len(starts), len(wanted))
        rngs = np.random.default_rng([seed, earlier]).spawn(len(starts))
        total = wanted.stop * len(starts)
        with tqdm(desc="gibbs", total=total, unit=" sweeps", disable=not progress_bar) as bar:

            def report(number: int, chain: Chain) -> None:
                if chain.state.iteration - 1 in wanted:
                    record.add(number, chain)
                bar.update()

            both = zip(rngs, starts, strict=True)
            chains = [Chain(engine, rng, num_warmup, values, ridge_moves) for rng, values in both]
            try:
                run_chains(chains, wanted.stop, report)
            except KeyboardInterrupt:
                if not (kept := min(record.kept)):
                    raise
                message = f"Interrupted with {kept} draws per chain. To go on, pass resume=."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        fit = record.fit(reorder=not resume)
    fit = _joined(resume, fit, room) if resume else fit
    problems = [
        divergence_problem(fit, "Start again with a higher num_warmup"),
        mixing_problem(fit, [variable_name(name) for name in engine.plan.gradient]),
    ]
    if problem := " ".join(filter(None, problems)):
        warnings.warn(problem, ConvergenceWarning, stacklevel=3)
    return dataclasses.replace(fit, converged=not problem, problem=problem)


class _Record:
    """The kept draws of all chains."""

    def __init__(self, engine: Engine, chains: int, length: int) -> None:
        self._engine, self.kept = engine, [0] * chains
        self._draws = empty_draws(engine.plan, chains, length)
        self._cells = [
            np.empty((chains, length, spec.components, spec.clock.size if spec.clock else 1))
            for spec in engine.plan.specs
        ]
        self._labels: list[Any] = [0.0] * chains
        self._divergences = [0] * chains

    def add(self, number: int, chain: Chain) -> None:
        place, sites = (number, self.kept[number]), self._engine.sites(chain.state)
        for name, draws in self._draws.items():
            draws[place] = sites[name]
            if draws.dtype == np.float32:
                np.maximum(draws[place], 1e-37, out=draws[place])
        for cells, term in zip(self._cells, chain.state.terms, strict=True):
            cells[place] = term.cells()
        if chain.state.labels:
            self._labels[number] += chain.state.labels.labels
        self._divergences[number] = chain.divergences
        self.kept[number] += 1

    def fit(self, reorder: bool) -> Fit:
        length = min(self.kept)

        def flat(draws: np.ndarray) -> np.ndarray:
            return draws[:, :length].reshape(-1, *draws.shape[2:])

        labels = [total / kept for total, kept in zip(self._labels, self.kept, strict=True)]
        return build_fit(
            self._engine,
            "gibbs",
            {name: flat(draws) for name, draws in self._draws.items()},
            (len(self.kept), length),
            cells=[flat(cells) for cells in self._cells],
            labels=labels if self._engine.plan.labels else None,
            reorder=reorder,
            converged=True,
            divergences=sum(self._divergences) if self._engine.plan.gradient else None,
        )


def _last_draws(fit: Fit, engine: Engine) -> list[Any]:
    """Where each chain of a fit ended. A fit of anything else is refused."""
    plan, needs = (
        engine.plan,
        "resume= takes a fit by gibbs() of the same model, options and events",
    )
    if not isinstance(fit, Fit) or fit.method != "gibbs":
        raise ValueError(f"{needs}.")
    names = {name: variable_name(name) for name in plan.shapes if name != plan.labels}
    wrong = [
        f"site {site!r}"
        for site, name in names.items()
        if name not in fit.sites or fit.sites[name].shape[2:] != plan.shapes[site]
    ]
    if not wrong:
        points = [
            {site: fit.sites[name].data[chain, -1].astype(float) for site, name in names.items()}
            for chain in range(fit.derived.sizes["chain"])
        ]
        if not (wrong := list(differences(fit, plan, points))):
            return points
    raise ValueError(f"{needs}. This one differs in {', '.join(wrong[:4])}.")


def _joined(old: Fit, new: Fit, room: int) -> Fit:
    """The draws of both, thinned if they have outgrown their room."""
    lengths = np.array([fit.derived.sizes["draw"] for fit in (old, new)])
    kept = np.arange(lengths.sum())[:: -int(-(-lengths.sum() // room))][::-1]

    def join(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
        joined = xr.concat([first, second], "draw", data_vars="all", join="override")
        return joined.isel(draw=kept).assign_coords(draw=np.arange(len(kept)))

    share = lengths / lengths.sum()
    rates = [
        fit.rates.draw(
            np.unique(np.linspace(0, fit.num_rates - 1, int(own * MOST_RATES)).astype(int))
        )
        for fit, own in zip((old, new), share, strict=True)
    ]
    joined = dataclasses.replace(
        new,
        sites=join(old.sites, new.sites),
        derived=join(old.derived, new.derived),
        rates=jax.tree.map(lambda *both: np.concatenate(both), *rates),
        divergences=None if new.divergences is None else new.divergences + (old.divergences or 0),
        labels=None if new.labels is None else share[0] * old.labels + share[1] * new.labels,
    )
    return joined.with_horizon(old.horizon)
