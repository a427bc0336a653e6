"""Runs chains side by side: each core takes a *crew* of them, in turns.

Much of a sweep is Python, which threads cannot share out. So a long run gives each crew a process,
and threads only serve short runs and programs that cannot be sent to another process.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax

from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.inference.sampling.worker import Worker
from contim_ppl.inference.tracing.dataflow import Signature
from contim_ppl.inference.tracing.limits import room_for_copies, usable_cores
from contim_ppl.support.arrays import Array, numerics

_FEWEST_SWEEPS_FOR_PROCESSES = 2000  # of all chains together; a process takes seconds to start


class Sweep(NamedTuple):
    """What is kept of a sweep.

    Attributes:
        cells: Each term's exposure of scale × curve.
        divergences: How many its chain has had since warm-up.
    """

    sites: dict[str, Array]
    cells: list[Array]
    labels: Array
    divergences: int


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
        return Sweep(state.value, cells, state.labels, state.divergences)

    def signature(self) -> Signature:
        """That of the program, as this process reads it."""
        return self._engine.plan.graph.signature()


def run_chains(
    engine: Engine,
    settings: list[tuple[Any, ...]],
    kept: range,
    kept_bytes: float,
    report: Callable[[int, Sweep | None], None],
) -> None:
    """Run the chains. Their draws do not depend on how they are shared out.

    Args:
        engine: The model on its events.
        settings: For each chain, the arguments that `Chain` takes after the engine.
        kept: The sweeps whose draws are wanted, from 0. It stops where the chains do.
        kept_bytes: The memory that those will take.
        report: Is called after each sweep with the chain's number, from any thread.
    """
    # Devices that sum their counts must all meet the chains in one order.
    cores = 1 if engine.is_sharded else min(len(settings), usable_cores())
    stop = threading.Event()

    def start(crew: Crew | Worker, numbers: range) -> None:
        for number in numbers:
            crew.call(Crew.add, number, settings[number])

    def drive(crew: Crew | Worker, numbers: range) -> None:
        if isinstance(crew, Worker):
            start(crew, numbers)
        for sweep in range(kept.stop):
            for number in numbers:
                if stop.is_set():
                    return
                report(number, crew.call(Crew.step, number, sweep in kept))

    is_long = len(settings) * kept.stop >= _FEWEST_SWEEPS_FOR_PROCESSES
    most = min(cores, room_for_copies(engine.plan.program, kept_bytes)) if is_long else 0
    with ThreadPoolExecutor(cores) as pool, _workers(engine, most) as workers:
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
def _workers(engine: Engine, size: int) -> Iterator[list[Worker]]:
    """Processes for some crews; or none, if they would not help or might fit something else."""
    program = engine.plan.program
    with ExitStack() as stack:
        workers = []
        if size > 1 and jax.default_backend() == "cpu":
            try:
                for _ in range(size):
                    workers.append(
                        Worker(_new_crew, program.model, program.events, program.options)
                    )
                    stack.callback(workers[-1].close)
                # A handler around the call, or a module changed since its import, stays behind.
                here = engine.plan.graph.signature()
                is_same = all(here.matches(worker.call(Crew.signature)) for worker in workers)
            except Exception:  # the program ran here, so it is the journey that failed
                is_same = False
            if not is_same:
                stack.close()
                workers = []
        yield workers


@numerics()
def _new_crew(model: Any, events: Any, options: dict[str, Any]) -> Crew:
    return Crew(Engine.of(model, events, options))
