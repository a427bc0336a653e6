"""Finds the components that a program treats alike, which may therefore be reordered."""

import numpy as np

from contim_ppl.building.curves import SparseGP
from contim_ppl.inference.tracing.guard import differences
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.results.alignment import Family
from contim_ppl.support.arrays import Array

NODE_PLATES = {"node", "nodes", "sender", "receiver", "stream", "source", "target"}


def find_families(plan: Plan, points: list[dict[str, Array]]) -> tuple[Family, ...]:
    """The groups of terms whose components the program treats alike at some draws of its sites."""
    specs = plan.specs
    groups: list[tuple[set[int], dict[str, int]]] = []
    for term, spec in enumerate(specs):
        axes = {
            name: axis
            for name in plan.feeding([term])
            if (axis := _component_axis(plan, name, spec.components)) is not None
        }
        axes |= {plan.label_probs: -1} if spec.labelled and plan.label_probs else {}
        linked = [
            group
            for group in groups
            if group[1].keys() & axes
            or (spec.labelled and any(specs[t].labelled for t in group[0]))
        ]
        groups = [group for group in groups if group not in linked]
        terms = {term}.union(*(group[0] for group in linked))
        groups.append(
            (terms, {name: a for own in (axes, *(g[1] for g in linked)) for name, a in own.items()})
        )
    families = [Family(tuple(sorted(terms)), dict(sorted(axes.items()))) for terms, axes in groups]
    return tuple(family for family in families if _is_symmetric(plan, family, points))


def _component_axis(plan: Plan, name: str, components: int) -> int | None:
    """A site's last batch axis, or its last axis, if that is as long as the components are many."""
    site, shape = plan.program.outline.sites[name], plan.shapes[name]
    axis = -2 if isinstance(plan.program.outline.prior(name), SparseGP) else -1
    plate = next((f.name for f in site["cond_indep_stack"] if f.dim == -1), None)
    is_long_enough = len(shape) >= -axis and shape[axis] == components > 1
    return axis if is_long_enough and plate not in NODE_PLATES else None


def _is_symmetric(plan: Plan, family: Family, points: list[dict[str, Array]]) -> bool:
    """Whether reordering the family's sites reorders its components and changes nothing else."""
    specs = [plan.specs[term] for term in family.terms]
    if not family.axes or any(s.partners or (s.relation and s.relation.by_sender) for s in specs):
        return False
    if len({spec.components for spec in specs}) > 1:
        return False
    size = specs[0].components
    # A rotation and one swap generate every order.
    orders = {(*range(1, size), 0), (1, 0, *range(2, size))}
    for point in points:
        rate, density = plan.graph.rate(point), sum(plan.graph.log_densities(point).values())
        for order in map(np.array, orders):
            moved = point | {name: point[name].take(order, a) for name, a in family.axes.items()}
            if any(differences(plan.graph.rate(moved), rate.reordered(family.terms, order))):
                return False
            if not np.isclose(sum(plan.graph.log_densities(moved).values()), density, 1e-11, 1e-6):
                return False
    return True
