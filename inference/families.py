"""Finds the components that a program treats alike, which may therefore be reordered."""

import jax
import numpy as np

from contim_ppl.alignment import Family
from contim_ppl.arrays import Array
from contim_ppl.curves import SparseGP
from contim_ppl.inference.state import Wiring

NODE_PLATES = {"node", "nodes", "sender", "receiver", "stream", "source", "target"}


def find_families(wiring: Wiring) -> tuple[Family, ...]:
    """The groups of terms whose components the program treats alike."""
    plan, specs = wiring.plan, wiring.specs
    groups: list[tuple[set[int], dict[str, int]]] = []
    for term, spec in enumerate(specs):
        axes = {
            name: axis
            for name in plan.feeding([term])
            if (axis := _component_axis(wiring, name, spec.components)) is not None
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
    return tuple(family for family in families if _is_symmetric(wiring, family))


def _component_axis(wiring: Wiring, name: str, components: int) -> int | None:
    """A site's last batch axis, or its last axis, if that is as long as the components are many."""
    site, shape = wiring.plan.program.outline.sites[name], wiring.plan.shapes[name]
    axis = -2 if isinstance(wiring.plan.program.outline.prior(name), SparseGP) else -1
    plate = next((f.name for f in site["cond_indep_stack"] if f.dim == -1), None)
    is_long_enough = len(shape) >= -axis and shape[axis] == components > 1
    return axis if is_long_enough and plate not in NODE_PLATES else None


def _is_symmetric(wiring: Wiring, family: Family) -> bool:
    """Whether nothing that the program fixes tells the family's components apart."""
    plan, specs = wiring.plan, [wiring.specs[term] for term in family.terms]
    if not family.axes or any(s.partners or (s.relation and s.relation.by_sender) for s in specs):
        return False
    if len({spec.components for spec in specs}) > 1:
        return False

    def is_even(array: Array, axis: int = -1) -> bool:
        return np.ndim(array) < -axis or bool(np.allclose(np.ptp(array, axis), 0, atol=1e-300))

    for (term, slot), rest in wiring.reading.rest.items():
        axis = -2 if slot == "curve" else -1
        if term in family.terms and not is_even(plan.specs[term].expand(slot, rest[0]), axis):
            return False
    for name, axis in family.axes.items():
        constants = [leaf[0] for leaf in jax.tree.leaves(wiring.reading.priors.get(name))]
        constants += jax.tree.leaves(wiring.curves[name].kernel) if name in plan.curves else []
        if not (all(map(is_even, constants)) and is_even(wiring.typical.get(name, 0.0), axis)):
            return False
        for binding in plan.bindings.get(name, ()):
            size, entries = np.prod(plan.shapes[name]), binding.entries
            if (
                (entries % binding.shape[-1] != np.arange(binding.shape[-1])) & (entries < size)
            ).any():
                return False
    return not any(spec.labelled for spec in specs) or is_even(wiring.label_prior)
