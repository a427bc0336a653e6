"""`vi`: mean-field variational inference by coordinate ascent."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from contim_ppl.fit import ConvergenceWarning, Fit
from contim_ppl.inference.assembly.draws import MEMORY_FOR_DRAWS, bytes_of_draws, draws_that_fit
from contim_ppl.inference.assembly.results import build_fit
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.tracing.limits import check_run, check_size
from contim_ppl.inference.tracing.precision import leaves_no_trace
from contim_ppl.inference.variational.ascent import ascend, recentre
from contim_ppl.inference.variational.draws import variational_draws
from contim_ppl.inference.variational.start import start
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import numerics

_CHAINS = 4  # ArviZ wants several; they are independent draws of one distribution


@leaves_no_trace
def vi(
    model: Callable[..., Any],
    events: Any,
    *,
    seed: int = 0,
    max_iterations: int = 1000,
    tolerance: float = 3e-5,
    num_samples: int = 400,
    memory_for_draws: float = MEMORY_FOR_DRAWS,
    progress_bar: bool = True,
    **options: Any,
) -> Fit:
    """Fit a model by closed-form coordinate ascent on its Pólya-Gamma augmentation.

    Args:
        model: A NumPyro program `model(events, **options)` that observes an `EdgeProcess`.
        events: The training events.
        seed: Decides the start and the draws. Another seed may find other components.
        max_iterations: The most sweeps. If they run out, `fit.converged` is False and it warns.
        tolerance: Stop when a sweep gains less ELBO than this per event.
        num_samples: Draws from the fitted distribution, for `fit.idata` and for intervals.
        memory_for_draws: In bytes. For a large network, fewer draws are kept to stay within it.
        progress_bar: Whether to show one.
        options: Go to the model, such as `components=5`.
    """
    check_counts(max_iterations=max_iterations, num_samples=num_samples)
    check_run(num_samples)
    with numerics():
        engine, rng = Engine.of(model, events, options), np.random.default_rng(seed)
        room = draws_that_fit(engine.plan, _CHAINS, memory_for_draws)
        length = min(-(-num_samples // _CHAINS), room)
        check_size(engine.plan.program, bytes_of_draws(engine.plan, _CHAINS * length))
        with tqdm(desc="vi", unit=" sweeps", disable=not progress_bar) as bar:

            def report(elbo: float) -> None:
                bar.set_postfix_str(f"ELBO {elbo:,.1f}", refresh=False)
                bar.update()

            state, counts, elbo, converged = ascend(
                engine, start(engine, rng), max_iterations, tolerance, report
            )
        problem = None
        if not converged:
            problem = (
                f"The ELBO was still rising after {max_iterations} sweeps. Raise max_iterations."
            )
        elif engine.gradient and engine.gradient.unsearched:
            problem = (
                f"The program compares or rounds the large sites {engine.gradient.unsearched}, and "
                "vi cannot see any step that this makes. Use gibbs, or smooth it with a sigmoid."
            )
        if problem:
            warnings.warn(problem, ConvergenceWarning, stacklevel=3)
        state, counts = recentre(engine, state)
        draws, cells = variational_draws(engine, state, counts, _CHAINS * length, rng)
        return build_fit(
            engine,
            "vi",
            draws,
            (_CHAINS, length),
            cells=cells,
            labels=None if state.labels is None else [state.labels.labels],
            mean_rate=state.rate(),
            converged=not problem,
            problem=problem,
            elbo=elbo,
        )
