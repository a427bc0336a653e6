"""Holds the rate that the engine puts together to the one that the program computes."""

from collections.abc import Iterator

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Slots
from contim_ppl.inference.tracing.dataflow import sites_of
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.program import UnsupportedModelError
from contim_ppl.support.arrays import Array

_TOLERANCE = 1e-5  # the draws of large sites are kept in float32
_UNDERFLOW = 1e-30


def check_rate(plan: Plan, rate: Rate, sites: dict[str, Array], when: str) -> None:
    """Refuse to go on unless `rate` is the program's own at these values of its sites."""
    for term, slot in differences(rate, plan.graph.rate(sites)):
        if term is None:
            what, sources = f"the {slot}", plan.graph.rhythm if slot == "rhythm" else None
        else:
            what = f"the {slot} of term {plan.specs[term].name!r}"
            sources = getattr(plan.graph.terms[term], slot)
        raise UnsupportedModelError(
            f"{when}, the engine and the program disagree on {what}, which is made from the sites "
            f"{sorted(sites_of(sources))}. A program must compute the same each time that it runs, "
            "so draw any random constants outside it. If it does, please report this as a bug."
        )


def differences(first: Rate, second: Rate) -> Iterator[tuple[int | None, str]]:
    """The term and slot of each factor in which two rates differ."""
    for term, both in enumerate(zip(first.factors, second.factors, strict=True)):
        yield from (
            (term, s) for s, *own in zip(Slots._fields, *both, strict=True) if _differ(*own)
        )
    for name in ("rhythm", "label_probs"):
        if _differ(getattr(first, name), getattr(second, name)):
            yield None, name


def _differ(first: Array, second: Array) -> bool:
    if first is None or second is None:
        return first is not second
    return np.shape(first) != np.shape(second) or not np.allclose(
        first, second, _TOLERANCE, _UNDERFLOW, equal_nan=True
    )
