"""The systematic Gibbs scan over the nodes, for a Gamma site that feeds both ends of a term.

Such a term's integral is Σ over links of (a sum over senders) × (a sum over receivers), without the
products of a node with itself. The scan keeps those sums. It takes a node out of its own, reads its
exposure off the opposite ones, draws its weights, and puts it back.
"""

from collections.abc import Sequence

import numpy as np

from contim_ppl.inference.blocks.state import SMALLEST, TermState
from contim_ppl.inference.tracing.plan import Binding
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.support.arrays import Array, slices, stable_order
from contim_ppl.support.compiling import compiled_in_place, inner

# A busy pair pins down only wᵢ·wⱼ, so short scans are repeated: up to so many summands and times.
_FREE_SUMMANDS, _MOST_REPEATS = 20_000, 12


class NodeScan:
    """The layout of the sums.

    Args:
        bindings: Each term's sender, and then its receiver.
        exposures: The terms' rows.
        size: How many entries the site has.
    """

    def __init__(self, bindings: Sequence[Binding], exposures: Exposures, size: int) -> None:
        self._bindings, nodes = bindings, exposures.risk.events.num_nodes
        self._entries = np.full((len(bindings), nodes, max(b.shape[1] for b in bindings)), size)
        columns, first = [], 0
        for slot, binding in enumerate(bindings):
            self._entries[slot, :, : binding.shape[1]] = binding.entries
            links = exposures.pairs[binding.term].links
            node, link = links.summands[slot % 2]
            columns.append([node, np.full(len(node), slot), 2 * (first + link) + slot % 2])
            first += links.size * (slot % 2)
        self._parts, self._num_sums = slices(len(own[0]) for own in columns), 2 * first
        node, slots, sums = np.concatenate(columns, axis=1)
        order = stable_order(node)
        self._summands = np.stack([order, slots[order], sums[order]], axis=1).astype(np.int32)
        self._starts = np.searchsorted(node[order], np.arange(nodes + 1))
        work = len(order) * self._entries.shape[2] + 8 * size  # a Gamma variable costs as much
        self.repeats = int(np.clip(_FREE_SUMMANDS // work, 1, _MOST_REPEATS))

    def run(
        self, terms: Sequence[TermState], beside: list[Array], old: Array, units: Array, rate: Array
    ) -> np.ndarray:
        """The weights after one scan for each of the Gamma variables of rate one in `units`."""
        width = self._entries.shape[2]
        coefficients, others = np.zeros((len(self._summands), width)), np.ones(self._entries.shape)
        for slot, (binding, part) in enumerate(zip(self._bindings, self._parts, strict=True)):
            term, own = terms[binding.term], slice(binding.shape[1])
            pairs = term.exposure.pairs
            coefficients[part, own] = pairs.coefficients(binding.slot, term.factors, term.load())
            others[slot, :, own] = 1 if beside[slot] is None else beside[slot]
        # The last entry stands for the places in a slot that the site does not feed.
        weights, rates = np.append(old, 1.0), np.append(rate + np.zeros(old.shape), 1.0)
        layout = self._starts, self._summands, self._entries, coefficients, others
        sums, exposure = np.zeros((self._num_sums, width)), np.zeros(len(weights))
        _scan(*layout, weights, units.reshape(len(units), -1), rates, sums, exposure)
        return np.maximum(units[-1] / (rate + exposure[:-1].reshape(old.shape)), SMALLEST)


@inner
def _add(node: int, sign: float, layout: tuple, weights: Array, sums: Array) -> None:
    starts, summands, entries, coefficients, others = layout
    for place in range(starts[node], starts[node + 1]):
        row, slot, own = summands[place, 0], summands[place, 1], summands[place, 2]
        for k in range(sums.shape[1]):
            factor = others[slot, node, k] * weights[entries[slot, node, k]]
            sums[own, k] += sign * coefficients[row, k] * factor


@compiled_in_place
def _scan(
    starts: Array,
    summands: Array,
    entries: Array,
    coefficients: Array,
    others: Array,
    weights: Array,
    units: Array,
    rates: Array,
    sums: Array,
    exposure: Array,
) -> None:
    """Leaves in `exposure` what each entry met in the last scan."""
    layout, (slots, nodes, width) = (starts, summands, entries, coefficients, others), entries.shape
    for node in range(nodes):
        _add(node, 1.0, layout, weights, sums)
    for repeat in range(len(units)):
        for place in range(len(exposure)):
            exposure[place] = 0.0
        for node in range(nodes):
            _add(node, -1.0, layout, weights, sums)
            for place in range(starts[node], starts[node + 1]):
                row, slot, opposite = summands[place, 0], summands[place, 1], summands[place, 2] ^ 1
                for k in range(width):
                    met = coefficients[row, k] * max(sums[opposite, k], 0.0)
                    exposure[entries[slot, node, k]] += met * others[slot, node, k]
            for slot in range(slots):
                for k in range(width):
                    entry = entries[slot, node, k]
                    if entry < len(weights) - 1:
                        weights[entry] = units[repeat, entry] / (rates[entry] + exposure[entry])
            _add(node, 1.0, layout, weights, sums)
