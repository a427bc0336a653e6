"""Runs chains side by side on threads, which a sweep's compiled parts leave free to run."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from contim_ppl.inference.sampling.chain import Chain
from contim_ppl.inference.tracing.limits import usable_cores
from contim_ppl.support.arrays import numerics


def run_chains(chains: list[Chain], sweeps: int, report: Callable[[int, Chain], None]) -> None:
    """Each thread takes some chains in turns, so that all have draws whenever the run is stopped.

    `report` is called after each sweep with the chain's number, from any thread.
    """
    # Processes that sum their counts must all meet the chains in one order.
    threads = 1 if chains[0].engine.allocator.spans_processes else min(len(chains), usable_cores())
    stop = threading.Event()

    @numerics()
    def drive(first: int) -> None:
        for _ in range(sweeps):
            for number in range(first, len(chains), threads):
                if stop.is_set():
                    return
                chains[number].step()
                report(number, chains[number])

    with ThreadPoolExecutor(threads) as pool:
        try:
            running = {pool.submit(drive, first) for first in range(threads)}
            while running:  # a wait without end would not see Ctrl-C on every system
                done, running = wait(running, 0.05, FIRST_EXCEPTION)
                for job in done:
                    job.result()
        finally:
            stop.set()
