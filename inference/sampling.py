"""`gibbs`: Pólya-Gamma Gibbs sampling, with several chains."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from contim_ppl.arguments import check_counts
from contim_ppl.arrays import numerics
from contim_ppl.fit import ConvergenceWarning, Fit
from contim_ppl.inference.chain import Chain
from contim_ppl.inference.diagnostics import mixing_problem
from contim_ppl.inference.draws import MEMORY_FOR_DRAWS, draws_that_fit, empty_draws
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.results import MOST_RATES, build_fit, variable_name

_ROUND = 20  # sweeps of each chain at a time, so that an interrupted run has all its chains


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

    Chains run side by side on the available cores. Ctrl-C stops them and returns the draws so
    far. If the chains disagree or hold too few effective draws, `converged` is False and it warns.

    Args:
        model: A NumPyro program `model(events, **options)` that observes an `EdgeProcess`.
        events: The training events.
        seed: The same seed gives the same draws.
        num_chains: Each starts from a short variational fit of its own.
        num_warmup: Sweeps of each chain that tune it and are not kept.
        num_samples: Sweeps of each chain after those.
        thinning: Keep every so many of them.
        ridge_moves: False leaves plain Pólya-Gamma Gibbs, which mixes far more slowly.
        resume: A fit of the same model and events, perhaps loaded from a file. Its chains go on
            from their last draws, tune again over `num_warmup` sweeps, and add to its draws.
        memory_for_draws: In bytes. For a large network, draws are thinned to stay within it.
        progress_bar: Whether to show one.
        options: Go to the model, such as `components=5`.
    """
    check_counts(num_chains=num_chains, num_samples=num_samples, thinning=thinning)
    check_counts(0, num_warmup=num_warmup)
    with numerics():
        engine = Engine.of(model, events, options)
        starts = _last_draws(resume, engine) if resume else [None] * num_chains
        room = draws_that_fit(engine.plan, len(starts), memory_for_draws)
        thinning = min(max(thinning, -(-num_samples // room)), num_samples)
        record = _Record(engine, len(starts), num_samples // thinning, thinning)
        entropy = [seed, resume.derived.sizes["draw"] if resume else 0]
        rngs = np.random.default_rng(entropy).spawn(len(starts))
        sweeps = num_warmup + num_samples
        with tqdm(
            desc="gibbs", total=sweeps * len(starts), unit=" sweeps", disable=not progress_bar
        ) as bar:
            chains = [
                Chain(engine, rng, num_warmup, values, ridge_moves)
                for rng, values in zip(rngs, starts, strict=True)
            ]
            bar.reset()  # the starts are no guide to the time left
            _run(chains, sweeps, record, bar)
        fit = record.fit(reorder=not resume)
    fit = _joined(resume, fit, room) if resume else fit
    problem = mixing_problem(fit, [variable_name(name) for name in engine.plan.gradient])
    if problem:
        warnings.warn(problem, ConvergenceWarning, stacklevel=2)
    return dataclasses.replace(fit, converged=not problem)


class _Record:
    """The kept draws of all chains."""

    def __init__(self, engine: Engine, chains: int, length: int, thinning: int) -> None:
        self._engine, self._thinning, self.kept = engine, thinning, [0] * chains
        self._draws = empty_draws(engine.plan, chains, length)
        self._cells = [
            np.empty((chains, length, spec.components, spec.clock.size if spec.clock else 1))
            for spec in engine.plan.specs
        ]
        self._labels: list[Any] = [0.0] * chains

    def add(self, number: int, chain: Chain) -> None:
        state, place = chain.state, (number, self.kept[number])
        past_warmup = state.iteration - chain.num_warmup
        if past_warmup <= 0 or past_warmup % self._thinning:
            return
        for name, draws in self._draws.items():
            draws[place] = state.value[name]
            if draws.dtype == np.float32:
                np.maximum(draws[place], 1e-37, out=draws[place])
        for term, cells in enumerate(self._cells):
            cells[place] = state.cells(term)
        if state.labels is not None:
            self._labels[number] += state.labels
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
        )


def _run(chains: list[Chain], sweeps: int, record: _Record, bar: tqdm) -> None:
    stop = threading.Event()

    def advance(number: int) -> None:
        chain = chains[number]
        with jax.enable_x64(True):  # the setting belongs to a thread
            for _ in range(min(_ROUND, sweeps - chain.state.iteration)):
                if not stop.is_set():
                    chain.step()
                    record.add(number, chain)
                    bar.update()

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Devices that sum their counts must all meet the chains in one order.
    workers = 1 if chains[0].engine.is_sharded else min(len(chains), cores or 1)
    try:
        with ThreadPoolExecutor(workers) as pool:
            try:
                for _ in range(0, sweeps, _ROUND):
                    list(pool.map(advance, range(len(chains))))
            finally:
                stop.set()
    except KeyboardInterrupt:
        if not min(record.kept):
            raise
        message = f"Interrupted with {min(record.kept)} draws per chain. To go on, pass resume=."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _last_draws(fit: Fit, engine: Engine) -> list[Any]:
    plan, events = engine.plan, engine.plan.program.events
    names = {name: variable_name(name) for name in plan.shapes if name != plan.labels}
    same_sites = all(
        name in fit.sites and fit.sites[name].shape[2:] == plan.shapes[site]
        for site, name in names.items()
    )
    if fit.method != "gibbs" or not same_sites or not np.array_equal(fit.events.t, events.t):
        raise ValueError("resume= takes a fit by gibbs() of the same model, options and events.")
    return [
        {site: fit.sites[name].to_numpy()[chain, -1] for site, name in names.items()}
        for chain in range(fit.sites.sizes["chain"])
    ]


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
    return dataclasses.replace(
        new,
        sites=join(old.sites, new.sites),
        derived=join(old.derived, new.derived),
        rates=jax.tree.map(lambda *both: np.concatenate(both), *rates),
        labels=None if new.labels is None else share[0] * old.labels + share[1] * new.labels,
    )
