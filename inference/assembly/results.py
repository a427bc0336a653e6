"""Turns draws of the sites into a `Fit`: aligned, labelled, and with derived variables."""

import dataclasses
from typing import Any

import numpy as np
import xarray as xr

from contim_ppl.building.curves import SparseGP
from contim_ppl.building.rate import Rate
from contim_ppl.data.streams import EventStreams
from contim_ppl.fit import Fit
from contim_ppl.inference.assembly.draws import Draws, cells_of, per_draw, rate_of
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.tracing.families import NODE_PLATES, find_families
from contim_ppl.inference.tracing.fingerprint import fingerprint
from contim_ppl.inference.tracing.guard import check_rate
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.results import alignment
from contim_ppl.results.derived import derived_variables, with_chains
from contim_ppl.results.tick_scoring import scoring_multipliers
from contim_ppl.results.triggering import split_kernels
from contim_ppl.stream_fit import StreamFit

MOST_RATES = 256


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
    factor_map, events, (chains, length) = engine.factor_map, engine.plan.program.events, shape
    size, last = chains * length, range(length - 1, chains * length, length)

    def draw(index: int) -> Draws:
        return {name: np.asarray(own[index], float) for name, own in draws.items()}

    families = find_families(engine.plan, [draw(0), draw(-1)])
    rates = rate_of(factor_map, draws, size)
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
    rates = rate_of(factor_map, draws, size) if families and reorder else rates
    for index in last:
        check_rate(engine.plan, rates.draw(index), draw(index), "At the final draws")
    fit = (StreamFit if isinstance(events, EventStreams) else Fit)(
        model=engine.plan.program.name,
        method=method,
        events=events,
        sites=_sites(engine, draws, chains),
        derived=derived_variables(rates, cells, engine.exposures, chains),
        rates=rates.draw(slice(None, None, -(-size // MOST_RATES))).continued(),
        mean_rate=mean_rate and mean_rate.continued(),
        families=families,
        labels=engine.order.as_recorded(np.mean(labels, axis=0)) if labels else None,
        fingerprint=fingerprint(engine.plan, list(map(draw, last))) if method == "gibbs" else None,
        **details,
    )
    return split_kernels(dataclasses.replace(fit, scoring=scoring_multipliers(fit)))


def variable_name(site: str) -> str:
    """What a site is called in results. NetCDF forbids the slash that `handlers.scope` adds."""
    return site.replace("/", ".")


def _sites(engine: Engine, draws: Draws, chains: int) -> xr.Dataset:
    plan, outline = engine.plan, engine.plan.program.outline
    values = dict(draws)
    if outline.deterministic and draws:
        values |= per_draw(
            engine.factor_map,
            lambda run: {n: s["value"] for n, s in run.deterministic.items()},
            draws,
            {},
        )
    events, variables = plan.program.events, {}
    nodes = events.streams if isinstance(events, EventStreams) else events.nodes
    rules = {len(spec.partners): [str(rule) for rule in spec.partners] for spec in plan.specs}
    coords: dict[str, Any] = {}
    for name, value in values.items():
        dims = _dimensions(plan, name, value.shape[1:], len(nodes))
        for dim, size in zip(dims, value.shape[1:], strict=True):
            if dim.rpartition(".")[2] in NODE_PLATES and size == len(nodes):
                coords[dim] = nodes
            elif dim == "rule" and size in rules:
                coords[dim] = rules[size]
        variables[variable_name(name)] = tuple(dims), value
    return with_chains(variables, coords, chains)


def _dimensions(plan: Plan, name: str, shape: tuple[int, ...], num_nodes: int) -> list[str]:
    """Names for a site's axes: its plates' where it has them, else by what the axis is for."""
    outline, own = plan.program.outline, variable_name(name)
    site = outline.sites.get(name) or outline.deterministic[name]
    dims = [f"{own}_dim_{axis}" for axis in range(len(shape))]
    slots = {binding.slot for binding in plan.bindings.get(name, ())}
    if slots & {"sender", "receiver"} and shape[:1] == (num_nodes,):
        dims[0] = "stream" if isinstance(plan.program.events, EventStreams) else "node"
    if name == plan.label_probs:
        dims[-1] = "label"
    if name in outline.sites and isinstance(outline.prior(name), SparseGP):
        dims[-1] = f"{own}_basis"
    batch = len(shape) - (site["fn"].event_dim if name in outline.sites else 0)
    for frame in site.get("cond_indep_stack", ()):
        if batch + frame.dim >= 0 and shape[batch + frame.dim] == frame.size:
            dims[batch + frame.dim] = variable_name(frame.name)
    return dims
