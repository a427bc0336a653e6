"""Runs chains side by side: each core takes a *crew* of them, in turns.

Much of a sweep is Python, which threads cannot share out. So a long run gives each crew a process,
and threads only serve short runs and programs that cannot be sent to another process.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from contim_ppl.arrays import Array, numerics
from contim_ppl.inference.chain import Chain
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.hypers import Hyper
from contim_ppl.inference.limits import room_for_copies
from contim_ppl.inference.worker import Worker

_FEWEST_SWEEPS_FOR_PROCESSES = 2000  # of all chains together; a process takes seconds to start


class Sweep(NamedTuple):
    """What is kept of a sweep: the sites, each term's exposure of scale × curve, and the labels."""

    sites: dict[str, Array]
    cells: list[Array]
    labels: Array


class Crew:
    """Some chains on one engine, each known by its number."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._chains = engine, dict[int, Chain]()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """As `Worker.call`, for a crew in this process."""
        return function(self, *arguments)

    @numerics()
    def add(self, number: int, settings: tuple[Any, ...]) -> None:
        """Start a chain, with the arguments that `Chain` takes after the engine."""
        self._chains[number] = Chain(self._engine, *settings)

    @numerics()
    def step(self, number: int, is_kept: bool) -> Sweep | None:
        """One sweep of a chain."""
        self._chains[number].step()
        if not is_kept:
            return None
        state = self._chains[number].state
        cells = [state.cells(term) for term in range(len(state.exposures))]
        return Sweep(state.value, cells, state.labels)

    @numerics()
    def signature(self) -> tuple[Any, np.ndarray]:
        """The terms, and the densities at one arbitrary point: equal if two crews fit one model."""
        engine, rng = self._engine, np.random.default_rng(0)
        plan, wiring = engine.plan, engine.wiring
        values = {name: rng.uniform(0.5, 2, plan.shapes[name]) for name in plan.bindings}
        values |= {name: rng.normal(0, 0.3, plan.shapes[name]) for name in plan.curves}
        values |= {name: wiring.typical[name] * rng.uniform(1, 1.05) for name in plan.hypers}
        state, numbers = engine.state_at(values), [wiring.label_prior if plan.labels else 0]
        if block := engine.gradient:
            block.set(state, rng.normal(0, 0.1, block.size))
            numbers.append(state.spread[block.name][1])
        numbers += [part for block in engine.weights for part in block.prior(state)]
        numbers += [Hyper(name).bound(state) for name in plan.hypers]
        numbers += [state.expected(term) for term in range(len(plan.specs))]
        numbers.append(engine.allocator.allocate(state, state.rate())[0])
        layout = plan.specs, wiring.rhythm_clock, list(plan.shapes.items())
        return layout, np.concatenate([np.ravel(each) for each in numbers])


def run_chains(
    engine: Engine,
    settings: list[tuple[Any, ...]],
    is_kept: list[bool],
    report: Callable[[int, Sweep | None], None],
) -> None:
    """Run the chains. Their draws do not depend on how they are shared out.

    Args:
        engine: The model on its events.
        settings: For each chain, the arguments that `Chain` takes after the engine.
        is_kept: For each sweep, whether its draw is wanted.
        report: Is called after each sweep with the chain's number, from any thread.
    """
    # Devices that sum their counts must all meet the chains in one order.
    cores = 1 if engine.is_sharded else min(len(settings), _cores())
    stop = threading.Event()

    def start(crew: Crew | Worker, numbers: range) -> None:
        for number in numbers:
            crew.call(Crew.add, number, settings[number])

    def drive(crew: Crew | Worker, numbers: range) -> None:
        if isinstance(crew, Worker):
            start(crew, numbers)
        for keep, number in itertools.product(is_kept, numbers):
            if stop.is_set():
                return
            report(number, crew.call(Crew.step, number, keep))

    is_long = len(settings) * len(is_kept) >= _FEWEST_SWEEPS_FOR_PROCESSES
    with ThreadPoolExecutor(cores) as pool, _workers(engine, cores if is_long else 0) as workers:
        crews: list[Any] = workers or [Crew(engine) for _ in range(cores)]
        shares = [range(first, len(settings), len(crews)) for first in range(len(crews))]
        if not workers:  # a start may call batched LAPACK, which deadlocks from several threads
            list(map(start, crews, shares))
        try:
            running = {pool.submit(drive, *job) for job in zip(crews, shares, strict=True)}
            while running:  # a wait without end would not see Ctrl-C on every system
                done, running = wait(running, 0.05, FIRST_EXCEPTION)
                for job in done:
                    job.result()
        finally:
            stop.set()


@contextmanager
def _workers(engine: Engine, most: int) -> Iterator[list[Worker]]:
    """Processes for some crews; or none, if they would not help or might fit something else."""
    program = engine.plan.program
    with ExitStack() as stack:
        workers, size = [], min(most, room_for_copies(program))
        if size > 1 and jax.default_backend() == "cpu":
            try:
                for _ in range(size):
                    workers.append(
                        Worker(_new_crew, program.model, program.events, program.options)
                    )
                    stack.callback(workers[-1].close)
                # A handler around the call, or a module changed since its import, stays behind.
                here, there = Crew(engine).signature(), workers[0].call(Crew.signature)
                is_same = here[0] == there[0] and np.allclose(here[1], there[1], 1e-12, 0)
            except Exception:  # the program ran here, so it is the journey that failed
                is_same = False
            if not is_same:
                stack.close()
                workers = []
        yield workers


@numerics()
def _new_crew(model: Any, events: Any, options: dict[str, Any]) -> Crew:
    return Crew(Engine.of(model, events, options))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
