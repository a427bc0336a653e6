"""Refuses, before the work starts, a fit that cannot be done."""

import math
import os

from contim_ppl.inference.tracing.program import Program
from contim_ppl.support.machine import check_memory, cpu_quota

_MOST_DRAWS = 100_000_000  # days of sweeps, even for the smallest model
_PEAK_OVER_KEPT = 1.5  # aligning the draws and deriving variables from them takes copies
_BYTES_AT_REST = 300_000_000  # Python with the libraries imported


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


def check_run(num_samples: int, num_warmup: int = 0, num_chains: int = 1) -> None:
    """Raise ValueError, naming the argument, if a run asks for more draws than could ever end."""
    if int(num_chains) * (int(num_warmup) + int(num_samples)) > _MOST_DRAWS:
        counts = {"num_samples": num_samples, "num_warmup": num_warmup, "num_chains": num_chains}
        name = max(counts, key=counts.__getitem__)
        raise ValueError(
            f"{name}={counts[name]:,} is too many: a run makes at most {_MOST_DRAWS:,} draws in "
            "all. A few thousand are usually enough."
        )


def check_size(program: Program, kept_bytes: float = 0) -> None:
    """Raise MemoryError if the fit, with kept draws of this size, needs more than there is."""
    needed = _BYTES_AT_REST + estimated_bytes(program)
    remedy = "Lower components, fit a shorter window, or use fewer relations or lag cells."
    check_memory(needed, "This fit", remedy)
    remedy = "Lower num_samples, or memory_for_draws in gibbs and vi."
    check_memory(needed + _PEAK_OVER_KEPT * kept_bytes, "With its kept draws, this fit", remedy)


def usable_cores() -> int:
    """How many cores this process can keep busy, given its affinity and any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cpu_quota()))
