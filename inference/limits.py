"""Refuses, before the work starts, a fit that cannot be done."""

import math
from pathlib import Path

import psutil

from contim_ppl.inference.program import Program

_CONTAINER = Path("/sys/fs/cgroup")
_BYTES_OF_A_PROCESS = 700_000_000  # JAX with compiled code


def estimated_bytes(program: Program) -> int:
    """Roughly the peak memory of the tables, exposures and working arrays, stored draws aside."""
    process = program.outline.process
    events, specs = process.events, [term.spec for term in process.terms]
    rows = len(events.t) * (1 if events.directed else 2)
    total = 100 * rows + 120 * sum(site.size for site in program.shapes.values())
    total += 50 * events.num_nodes * sum(spec.components for spec in specs)
    for relation, clock in {(spec.relation, spec.clock) for spec in specs}:
        if relation and clock:
            total += rows * clock.size * 3 * (events.num_nodes if relation.by_sender else 1)
    for trigger, clock in {(s.relation.trigger, s.clock) for s in specs if s.relation}:
        keys = rows if process.labels else min(rows, events.num_nodes ** len(trigger))
        total += 40 * rows + 8 * keys * (clock.size if clock else 1)
    for spec in specs:
        total += 8 * rows * spec.components * (12 if spec.labelled else 1 if spec.relation else 0)
        total += 500_000 * spec.components * (spec.clock is not None)
    return total


def check_size(program: Program) -> None:
    """Raise MemoryError if the fit needs more than this machine has."""
    needed, available = (
        estimated_bytes(program),
        min(psutil.virtual_memory().total, _container("max")),
    )
    if needed > available:
        raise MemoryError(
            f"This fit needs about {needed / 1e9:,.1f} GB of the machine's {available / 1e9:.1f}. "
            "Lower components, fit a shorter window, or use fewer relations or lag cells."
        )


def room_for_copies(program: Program) -> int:
    """How many further processes could each hold this fit, in half of the free memory."""
    free = min(psutil.virtual_memory().available, _container("max") - _container("current", 0))
    return int(free / 2 / (estimated_bytes(program) + _BYTES_OF_A_PROCESS))


def _container(measure: str, default: float = math.inf) -> float:
    """A Linux container's "max" or "current" memory in bytes."""
    path = _CONTAINER / f"memory.{measure}"
    text = path.read_text().strip() if path.exists() else ""
    return int(text) if text.isdigit() else default
