"""`explain`: which update each site of a program gets."""

from collections.abc import Callable
from typing import Any

from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.precision import leaves_no_trace
from contim_ppl.inference.tracing.program import Program
from contim_ppl.support.arrays import numerics


def updates(plan: Plan) -> dict[str, tuple[str, str]]:
    """For each site, what `vi` and what `gibbs` do with it."""
    shapes = [hyper for hyper, _ in plan.shapes_of.values()]
    kinds = [
        (plan.bindings, "Gamma factor, closed form", "Gamma draw"),
        (plan.curves, "Gaussian factor, Pólya-Gamma", "Pólya-Gamma draw and ridge HMC"),
        (shapes, "Newton, weights integrated out", "Metropolis, weights integrated out"),
        (plan.hypers, "Newton, curve integrated out", "Metropolis, curve carried along"),
        ([plan.labels], "categorical factor, closed form", "categorical draw"),
        ([plan.label_probs], "Dirichlet factor, closed form", "Dirichlet draw"),
        (plan.gradient, "Gaussian factor, by gradient", "NUTS"),
        (plan.program.outline.sites, "given; its density counts", "given; its density counts"),
    ]
    return {
        name: next((vi, gibbs) for names, vi, gibbs in kinds if name in names)  # type: ignore[operator]
        for name in plan.program.outline.sites
    }


@leaves_no_trace
def explain(model: Callable[..., Any], events: Any, **options: Any) -> None:
    """Print which update each site gets under `vi` and under `gibbs`, without fitting.

    A program that they would refuse is refused here with the same message.
    """
    with numerics():
        plan = Plan(Program(model, events, options))
    rows = [("site", "shape", "vi", "gibbs")]
    for name, kinds in updates(plan).items():
        rows.append((name, str(plan.shapes.get(name, "")), *kinds))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
