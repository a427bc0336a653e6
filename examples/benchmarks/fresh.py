"""Runs a benchmark's function in a new process, so that it has only what is cached on disk."""

import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def one_core() -> None:
    """Keep this process, and all that it starts, to one core."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def fresh(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and its process's peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, arguments).result()


def _measured(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, float]:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
