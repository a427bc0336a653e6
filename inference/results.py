"""Turns draws of the sites into a `Fit`: aligned, labelled, and with derived variables."""

from typing import Any

import jax
import numpy as np
import xarray as xr

from contim_ppl import alignment
from contim_ppl.alignment import Family
from contim_ppl.arrays import Array
from contim_ppl.data.streams import EventStreams
from contim_ppl.derived import derived_variables, with_chains
from contim_ppl.fit import Fit
from contim_ppl.inference.draws import Draws, cells_of, per_draw, rate_of
from contim_ppl.inference.engine import Engine
from contim_ppl.inference.state import Wiring
from contim_ppl.rate import Rate
from contim_ppl.stream_fit import StreamFit

MOST_RATES = 256
_NODE_PLATES = {"node", "nodes", "sender", "receiver", "stream", "source", "target"}


def build_fit(
    engine: Engine,
    method: str,
    draws: Draws,
    shape: tuple[int, int],
    *,
    cells: list[np.ndarray] | None = None,
    labels: list[np.ndarray] | None = None,
    mean_rate: Rate | None = None,
    reorder: bool = True,
    **details: Any,
) -> Fit:
    """The fit of some draws, which are reordered in place.

    Args:
        engine: What they are draws of.
        method: How they were made.
        draws: One chain after another.
        shape: The number of chains and of draws in each.
        cells: Each term's exposures at the draws, if known.
        labels: Each chain's mean labels.
        mean_rate: The factors' means, if the factors are independent.
        reorder: Whether to put components in order of size and align the chains.
        details: Further fields of the fit.
    """
    wiring, events, (chains, length) = engine.wiring, engine.plan.program.events, shape
    size, families = chains * length, find_families(wiring)
    rates = rate_of(wiring, draws, size)
    cells = cells or cells_of(engine, rates, labels and np.mean(labels, axis=0))
    for family in families if reorder else ():
        # The chains of a variational fit are all draws of one distribution.
        runs = (
            [slice(None)]
            if mean_rate
            else [slice(c * length, (c + 1) * length) for c in range(chains)]
        )
        marks = [
            alignment.signatures([rates.draw(run).factors[t] for t in family.terms]) for run in runs
        ]
        reference = marks[0][alignment.by_size(marks[0])]
        for number, (run, mark) in enumerate(zip(runs, marks, strict=True)):
            order = alignment.matching(reference, mark)
            for name, axis in family.axes.items():
                draws[name][run] = draws[name][run].take(order, axis)
            for term in family.terms:
                cells[term][run] = cells[term][run][:, order]
            if labels and rates.labelled_reply in family.terms:
                labels[number] = labels[number][:, order]
            mean_rate = mean_rate and mean_rate.reordered(family.terms, order)
    rates = rate_of(wiring, draws, size) if families and reorder else rates
    return (StreamFit if isinstance(events, EventStreams) else Fit)(
        model=engine.plan.program.name,
        method=method,
        events=events,
        sites=_sites(engine, draws, chains),
        derived=derived_variables(rates, cells, engine.plain_exposures, engine.risk, chains),
        rates=rates.draw(slice(None, None, -(-size // MOST_RATES))).continued(),
        mean_rate=mean_rate and mean_rate.continued(),
        families=families,
        labels=labels and np.mean(labels, axis=0),
        **details,
    )


def variable_name(site: str) -> str:
    """What a site is called in results. NetCDF forbids the slash that `handlers.scope` adds."""
    return site.replace("/", ".")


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
    axis = -2 if hasattr(wiring.plan.program.outline.prior(name), "clock") else -1
    plate = next((f.name for f in site["cond_indep_stack"] if f.dim == -1), None)
    is_long_enough = len(shape) >= -axis and shape[axis] == components > 1
    return axis if is_long_enough and plate not in _NODE_PLATES else None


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
        if term in family.terms:
            if not is_even(plan.specs[term].expand(slot, rest[0]), -2 if slot == "curve" else -1):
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


def _sites(engine: Engine, draws: Draws, chains: int) -> xr.Dataset:
    plan, outline = engine.plan, engine.plan.program.outline
    values = dict(draws)
    if outline.deterministic and draws:
        values |= per_draw(
            engine.wiring,
            lambda run: {n: s["value"] for n, s in run.deterministic.items()},
            draws,
            {},
        )
    events = plan.program.events
    is_streams = isinstance(events, EventStreams)
    nodes, variables, coords = events.streams if is_streams else events.nodes, {}, {}
    rules = {len(spec.partners): [str(rule) for rule in spec.partners] for spec in plan.specs}
    for name, value in values.items():
        site, shape = outline.sites.get(name) or outline.deterministic[name], value.shape[1:]
        dims = [f"{variable_name(name)}_dim_{axis}" for axis in range(len(shape))]
        if any(b.slot in ("sender", "receiver") for b in plan.bindings.get(name, ())):
            dims[:1] = (
                ["stream" if is_streams else "node"] if shape[:1] == (len(nodes),) else dims[:1]
            )
        if name in outline.sites and hasattr(outline.prior(name), "clock"):
            dims[-1] = f"{variable_name(name)}_basis"
        if name == plan.label_probs:
            dims[-1] = (
                f"{variable_name(name)}_label"
                if "component" in coords and len(coords["component"]) != shape[-1]
                else "component"
            )
        batch = len(shape) - (site["fn"].event_dim if name in outline.sites else 0)
        for frame in site.get("cond_indep_stack", ()):
            if batch + frame.dim >= 0 and shape[batch + frame.dim] == frame.size:
                dims[batch + frame.dim] = variable_name(frame.name)
        for dim, size in zip(dims, shape, strict=True):
            if dim.rpartition(".")[2] in _NODE_PLATES and size == len(nodes):
                coords[dim] = nodes
            elif dim == "rule" and size in rules:
                coords[dim] = rules[size]
            coords.setdefault(dim, np.arange(size))
        variables[variable_name(name)] = tuple(dims), value
    return with_chains(variables, coords, chains)
