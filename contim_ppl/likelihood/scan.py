"""The pass over the events, in JAX: one chunk's rates, and the allocation of events to causes.

All terms' components sit side by side on one axis, so an event gathers its nodes' weights once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from contim_ppl.likelihood.tables import TermLayout
from contim_ppl.support.arrays import Array, slices

Layout = tuple[TermLayout, ...]
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Packed(NamedTuple):
    """Factors as the pass reads them, and counts as it returns them.

    Attributes:
        sender: Shape (nodes, all components). So is `receiver`.
        heights: For each term, scale × curve × envelope, shape (K, cells).
        pairs: For each term, None or shape (groups², K).
    """

    sender: Array
    receiver: Array
    heights: tuple[Array, ...]
    pairs: tuple[Array, ...]


class Chunk(NamedTuple):
    """Per-event inputs. `uniform` turns expected allocations into drawn ones.

    `boost` multiplies each component's rate and `outside` is one more cause: both serve labels.
    """

    sender: Array
    receiver: Array
    valid: Array
    columns: list[list[Array]]
    uniform: Array = None
    boost: Array = None
    outside: Array = None


class _Way(NamedTuple):
    """One way round of a chunk's events: rate = weight × kernel."""

    sender: Array
    receiver: Array
    columns: list[Array]
    weight: Array
    rate: Array


def component_slices(layout: Layout) -> list[slice]:
    """Where each term's components are."""
    return slices(term.components for term in layout)


def _rows(table: Array, index: Array) -> Array:
    return table.at[index].get(**_IN_BOUNDS)


def _by_sender(counts: Array, heights: Array) -> Array:
    """Σ over cells of counts (events, K, cells) × heights. Written out, it fuses into one loop."""
    return sum(counts[..., cell] * heights[:, cell] for cell in range(heights.shape[1]))


def _ways(layout: Layout, packed: Packed, chunk: Chunk) -> list[_Way]:
    ways, size = [], len(chunk.sender)
    ends = chunk.sender, chunk.receiver
    for columns, (sender, receiver) in zip(chunk.columns, [ends, ends[::-1]], strict=False):
        extras, kernels = [], []
        for term, heights, pair in zip(layout, packed.heights, packed.pairs, strict=True):
            extra = jnp.ones((size, term.components), heights.dtype)
            if term.shares is not None:
                extra = extra * columns[term.shares]
            if term.groups is not None:
                extra = extra * _rows(pair, columns[term.groups])
            if term.lag_counts is not None:
                counts = columns[term.lag_counts].astype(heights.dtype)
                kernel = counts @ heights.T if counts.ndim == 2 else _by_sender(counts, heights)
            elif term.cell is not None:
                kernel = _rows(heights.T, columns[term.cell])
            else:
                kernel = jnp.broadcast_to(heights.T, extra.shape)
            extras.append(extra)
            kernels.append(kernel)
        weight = _rows(packed.sender, sender) * _rows(packed.receiver, receiver)
        weight = weight * jnp.concatenate(extras, axis=1)
        if chunk.boost is not None:
            weight = weight * chunk.boost
        ways.append(_Way(sender, receiver, columns, weight, weight * jnp.concatenate(kernels, 1)))
    return ways


def allocate(layout: Layout, packed: Packed, chunks: Chunk) -> tuple[Array, Packed, Array]:
    """Σ log rate, every factor's counts and, with labels, each event's shares of the causes."""

    def step(index: Array, carry: tuple[Array, Packed, Array]) -> tuple[Array, Packed, Array]:
        log_sum, counts, kept = carry
        chunk = jax.tree.map(
            lambda column: jax.lax.dynamic_index_in_dim(column, index, 0, False), chunks
        )
        ways = _ways(layout, packed, chunk)
        causes = [way.rate for way in ways]
        if chunk.outside is not None:
            causes.append(chunk.outside[:, None])
        total = jnp.where(chunk.valid, sum(cause.sum(axis=1) for cause in causes), 1)
        if chunk.uniform is None:
            inverse = (chunk.valid / total)[:, None]
            shares = [cause * inverse for cause in causes]
            heights = _expected_cells(layout, packed, ways, inverse, counts.heights)
        else:
            shares, heights = _drawn_cells(layout, packed, ways, causes, chunk, counts.heights)
        counts = counts._replace(heights=heights)
        for way, share in zip(ways, shares, strict=False):
            counts = _add_shares(layout, way, share, counts)
        if kept is not None:
            kept = kept.at[index].set(jnp.concatenate(shares, axis=1))
        return log_sum + jnp.log(total).sum(), counts, kept

    width = len(chunks.columns) * packed.sender.shape[1] + 1
    kept = None if chunks.outside is None else jnp.zeros((*chunks.valid.shape, width))
    start = jnp.zeros((), packed.sender.dtype), jax.tree.map(jnp.zeros_like, packed), kept
    # Chunks of nothing but padding come last, and are skipped.
    return jax.lax.fori_loop(0, jnp.sum(chunks.valid[:, 0]), step, start)


def _add_shares(layout: Layout, way: _Way, share: Array, counts: Packed) -> Packed:
    """Add the counts that need no lag cell."""
    heights, pairs = list(counts.heights), list(counts.pairs)
    for index, (term, part) in enumerate(zip(layout, component_slices(layout), strict=True)):
        own = share[:, part]
        if term.groups is not None:
            pairs[index] = pairs[index].at[way.columns[term.groups]].add(own, **_IN_BOUNDS)
        if term.cell is not None:
            by_cell = heights[index].T.at[way.columns[term.cell]].add(own, **_IN_BOUNDS)
            heights[index] = by_cell.T
        elif term.lag_counts is None:
            heights[index] += own.sum(axis=0)[:, None]
    return Packed(
        counts.sender.at[way.sender].add(share, **_IN_BOUNDS),
        counts.receiver.at[way.receiver].add(share, **_IN_BOUNDS),
        tuple(heights),
        tuple(pairs),
    )


def _expected_cells(
    layout: Layout, packed: Packed, ways: list[_Way], inverse: Array, so_far: tuple[Array, ...]
) -> tuple[Array, ...]:
    result = list(so_far)
    for index, (term, part) in enumerate(zip(layout, component_slices(layout), strict=True)):
        if term.lag_counts is None:
            continue
        for way in ways:
            weight = way.weight[:, part] * inverse
            counts = way.columns[term.lag_counts].astype(weight.dtype)
            summed = weight.T @ counts if counts.ndim == 2 else (weight[..., None] * counts).sum(0)
            result[index] += summed * packed.heights[index]
    return tuple(result)


def _drawn_cells(
    layout: Layout,
    packed: Packed,
    ways: list[_Way],
    causes: list[Array],
    chunk: Chunk,
    so_far: tuple[Array, ...],
) -> tuple[list[Array], tuple[Array, ...]]:
    """Draw each event's cause and then, with what is left of its uniform, its lag cell."""
    rate, width = jnp.concatenate(causes, axis=1), ways[0].rate.shape[1]
    below = rate @ np.triu(np.ones((rate.shape[1],) * 2))  # faster than cumsum on a CPU
    target = chunk.uniform * below[:, -1]
    cause = (below[:, :-1] < target[:, None]).sum(axis=1)
    chosen = ((cause[:, None] == np.arange(rate.shape[1])) & chunk.valid[:, None]) * 1.0
    shares = jnp.split(chosen, [width * (way + 1) for way in range(len(causes) - 1)], axis=1)
    lagged = [
        (index, term.lag_counts, part)
        for index, (term, part) in enumerate(zip(layout, component_slices(layout), strict=True))
        if term.lag_counts is not None
    ]
    if not lagged:
        return shares, so_far

    size = max(packed.heights[index].shape[1] for index, _, _ in lagged)
    which, component = cause // width, cause % width
    heights, parents = jnp.zeros((width, size)), jnp.zeros((len(cause), size), np.uint8)
    for index, column, part in lagged:
        cells = packed.heights[index].shape[1]
        heights = heights.at[part, :cells].set(packed.heights[index])
        for number, way in enumerate(ways):
            counts = way.columns[column]
            if counts.ndim == 3:
                own = jnp.clip(component - part.start, 0, counts.shape[1] - 1)
                counts = counts[np.arange(len(own)), own]
            mine = (which == number) & (component >= part.start) & (component < part.stop)
            parents = jnp.where(
                mine[:, None], jnp.pad(counts, [(0, 0), (0, size - cells)]), parents
            )

    def at_cause(table: Array) -> Array:
        return jnp.take_along_axis(table, cause[:, None], axis=1, mode="clip")[:, 0]

    weight = jnp.concatenate([way.weight for way in ways], axis=1)
    left = (target - at_cause(jnp.pad(below, [(0, 0), (1, 0)]))) / at_cause(weight)
    # Written out cell by cell, this fuses into one loop over the events.
    spent, found = 0.0, 0
    for cell in range(size):
        spent = spent + parents[:, cell] * _rows(heights[:, cell], component)
        found = found + (spent < left)
    # An event with no parent has run past the last cell, and is dropped.
    drawn = jnp.zeros((width, size)).at[component, found].add(chunk.valid * 1.0, mode="drop")
    result = list(so_far)
    for index, _, part in lagged:
        result[index] += drawn[part, : result[index].shape[1]]
    return shares, tuple(result)
