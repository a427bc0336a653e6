"""Curve sites that share a basis, stacked so that one operation serves them all."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.factor_map import FactorMap
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.hypers import Hyper
from contim_ppl.inference.blocks.state import HyperState, State
from contim_ppl.inference.tracing.plan import RHYTHM, Plan
from contim_ppl.support.arrays import Array, slices

_FIXED_SCALE = 1e30  # a Gamma(a, a) prior this tight holds a multiplier at one


class CellData(NamedTuple):
    """Each curve's counts and exposures, and a multiplier's posterior shape and prior rate."""

    count: Array
    exposure: Array
    shape: Array
    rate: Array

    def log_likelihood(self, log_height: Array, height: Array) -> Array:
        """The Poisson log likelihood of each curve, with its multiplier integrated out."""
        expected = np.vecdot(self.exposure, height) / self.rate
        return np.vecdot(self.count, log_height) - self.shape * np.log1p(expected)


def own_scale(plan: Plan, name: str, weights: list[GammaBlock]) -> GammaBlock | None:
    """The Gamma scale that multiplies a site's curves and nothing else, if there is one."""
    size, terms = int(np.prod(plan.shapes[name][:-1])), plan.curves[name].terms
    for block in weights:
        is_alone = block.is_scale and list(block.degree) == terms and np.prod(block.shape) == size
        if is_alone and all(
            (b.entries == np.arange(b.shape[0]) % size).all() for b in block.bindings
        ):
            return block
    return None


def like_curves(factor_map: FactorMap, weights: list[GammaBlock]) -> list[list[str]]:
    """The curve sites in batches. No two share a term, so given the counts they are independent."""
    plan, batches = factor_map.plan, defaultdict(list)
    for name, site in plan.curves.items():
        curve, batch = factor_map.curves[name], plan.shapes[name][:-1]
        are_shared = tuple((place, plan.shapes[h] != batch) for place, h in site.hypers.items())
        kind = curve.clock, jax.tree.structure(curve.kernel), curve.mean, are_shared
        batches[site.terms == [RHYTHM], own_scale(plan, name, weights) is None, kind].append(name)
    return list(batches.values())


class CurveBatch:
    """Some `SparseGP` sites, with a row for each of their curves.

    Attributes:
        rows: Each site's.
        features: Φᵀ, shape (basis, cells). `level` is the prior mean at the cells.
        hypers: The kernel's sites, by their place among its leaves.
        owners: For each of those, the entry that each row has.
        own_scales: Each site's `own_scale`; or empty, if they have none.
    """

    def __init__(self, factor_map: FactorMap, names: list[str], weights: list[GammaBlock]) -> None:
        plan, first = factor_map.plan, factor_map.curves[names[0]]
        self.name, self._shapes = names[0], {name: plan.shapes[name][:-1] for name in names}
        sizes = [int(np.prod(shape)) for shape in self._shapes.values()]
        self.rows, self.size = dict(zip(names, slices(sizes), strict=True)), sum(sizes)
        self.terms = {name: plan.curves[name].terms for name in names}
        self.is_rhythm = self.terms[self.name] == [RHYTHM]
        self.features = np.ascontiguousarray(first.kernel.features(first.clock).T, float)
        self.level = np.array(first.mean)
        self._structure: Any = jax.tree.structure(first.kernel)
        leaves = zip(*(jax.tree.leaves(factor_map.curves[n].kernel) for n in names), strict=True)
        self._leaves = [
            np.concatenate([x.ravel() for x in map(np.broadcast_to, own, self._shapes.values())])
            for own in leaves
        ]
        self.hypers, self.owners = {}, {}
        for place, hyper in plan.curves[self.name].hypers.items():
            self.hypers[place] = Hyper(factor_map, [plan.curves[n].hypers[place] for n in names])
            is_shared = plan.shapes[hyper] != self._shapes[self.name]
            by_site = np.repeat(np.arange(len(names)), sizes)
            self.owners[place] = by_site if is_shared else np.arange(self.size)
        self.own_scales = {n: own for n in names if (own := own_scale(plan, n, weights))}

    def stacked(self, values: dict[str, Array]) -> np.ndarray:
        """The sites' arrays as rows."""
        return np.concatenate([np.reshape(values[n], (-1, values[n].shape[-1])) for n in self.rows])

    def split(self, rows: Array) -> dict[str, Array]:
        """The inverse of `stacked`, for an array that may have leading axes."""
        return {
            name: rows[..., own, :].reshape(*rows.shape[:-2], *self._shapes[name], -1)
            for name, own in self.rows.items()
        }

    def scales(self, kernel: dict[int, HyperState], logs: dict[int, Array] | None = None) -> Array:
        """The prior standard deviations of the basis weights; `logs` replace some kernel sites."""
        logs, leaves = (
            {place: own.log for place, own in kernel.items()} | (logs or {}),
            [*self._leaves],
        )
        for place, log in logs.items():
            leaves[place] = np.exp(log).take(self.owners[place], axis=-1)
        return np.asarray(self._structure.unflatten(leaves).scales()) + np.zeros((self.size, 1))

    def by_entry(self, place: int, values: Array) -> Array:
        """The sum over the rows, on the last axis, that share each entry of a kernel's site."""
        if (owner := self.owners[place])[-1] == self.size - 1:
            return values
        return np.add.reduceat(values, np.flatnonzero(np.diff(owner, prepend=-1)), axis=-1)

    def data(self, state: State, counts: list[Factors]) -> CellData:
        """Each cell's count and exposure, summed over the terms."""
        count, exposure = np.zeros((2, self.size, len(self.level)))
        for name, rows in self.rows.items():
            for term in self.terms[name]:
                own = state.terms[term]
                parts: Sequence[Array] = (
                    counts[term].curve,
                    own.cells() * own.factors.scale[:, None],
                )
                for total, part in zip((count, exposure), parts, strict=True):
                    total[rows] += part if rows.stop - rows.start > 1 else part.sum(axis=0)
        return self.with_priors(state, count, exposure)

    def with_priors(self, state: State, count: Array, exposure: Array) -> CellData:
        """The data for a multiplier of each curve's own scale, with that scale's prior."""
        shape, rate = np.full((2, self.size), _FIXED_SCALE)
        for name, block in self.own_scales.items():
            prior, rows = block.prior(state), self.rows[name]
            shape[rows], rate[rows] = (
                np.ravel(prior[0]),
                (prior[1] * state.mean[block.name]).ravel(),
            )
        return CellData(count, exposure, shape + count.sum(axis=1), rate)
