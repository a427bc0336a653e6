"""A start from which the components find different parts of the data."""

import numpy as np
from scipy import sparse

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.state import State

_SOFT_SWEEPS = 9
_TIME_BINS = 16
_MOST_EVENTS = 500_000


def start(engine: Engine, rng: np.random.Generator) -> State:
    """A variational state after a few sweeps from a spectral clustering of the nodes.

    Those sweeps allocate by mean rates. Geometric means would starve whichever component starts
    behind, before it has found its nodes.
    """
    state, specs = engine.state_at({}), engine.factor_map.specs
    if engine.gradient:
        point = engine.gradient.centre + rng.normal(0, 0.1, engine.gradient.size)
        state = engine.gradient.at(state, point, np.full(len(point), 0.1))
    memberships: dict[int, np.ndarray] = {}
    for block in engine.weights:
        binding = block.bindings[0]
        pattern, spec = np.ones(binding.shape), specs[binding.term]
        if binding.slot in ("sender", "receiver") and spec.relation is None:
            if spec.components not in memberships:
                memberships[spec.components] = _memberships(engine.events, spec.components, rng)
            pattern = memberships[spec.components]
        used = binding.scatter(np.ones(binding.shape), block.shape)
        pattern = np.where(used > 0, binding.scatter(pattern, block.shape) / np.maximum(used, 1), 1)
        state = block.rescaled(state, pattern)
    for curves in engine.curves:
        own = state.curves[curves.name]
        state = curves.at(state, own._replace(variance=0 * own.latent, divergence=np.zeros(1)))
        for name, terms in curves.terms.items():
            spec, (*batch, cells) = specs[terms[0]], state.mean[name].shape
            if spec.relation and not (curves.is_rhythm or spec.partners or spec.relation.by_sender):
                state = state.with_means({name: _bumps(tuple(batch), cells, rng)})
    for block in engine.scales:  # so that each term expects an equal share of the events
        expected = block.expected(state)
        wanted = max(len(engine.risk.scored), 1) / len(specs) / expected.size
        ratio = np.divide(wanted, expected, np.ones(block.shape), where=expected > 0)
        state = block.rescaled(state, ratio)
    for _ in range(_SOFT_SWEEPS if any(size > 1 for size in memberships) else 2):
        state, _, counts = engine.allocate(state)
        state = engine.maximise(state, counts)
    return state


def _bumps(batch: tuple[int, ...], cells: int, rng: np.random.Generator) -> np.ndarray:
    """Kernels that each favour another stretch of lags."""
    rows = int(np.prod(batch))
    centres = (rng.permutation(rows) + 0.5) / rows
    distance = (np.arange(cells) + 0.5) / cells - centres[:, None]
    return (0.1 + 0.8 * np.exp(-((distance * rows) ** 2) / 2)).reshape(*batch, cells)


def _memberships(events: EdgeEvents, components: int, rng: np.random.Generator) -> np.ndarray:
    """Node weights of mean one: activity, shared out by who a node deals with and when."""
    size, rows = events.num_nodes, slice(None, None, len(events.t) // _MOST_EVENTS + 1)
    activity = np.bincount(np.concatenate([events.source, events.target]), minlength=size) + 1.0
    source, target = events.source[rows], events.target[rows]
    period = size + np.arange(len(source)) * _TIME_BINS // max(len(source), 1)
    ends = np.concatenate([source, source, target]), np.concatenate([target, period, period])
    graph = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size + _TIME_BINS,) * 2)
    graph = (graph + graph.T).log1p()
    degree = graph.sum(axis=1)[:, None]
    # Adding the mean degree keeps tiny islands from taking the leading eigenvectors.
    damping = 1 / np.sqrt(degree + degree.mean() + 1e-9)
    embedding = rng.standard_normal((len(degree), components))
    for _ in range(12):
        embedding = damping * (graph @ (damping * embedding)) + 0.3 * embedding
        embedding /= np.linalg.norm(embedding, axis=0)
        embedding = np.linalg.qr(embedding)[0] if components <= len(degree) else embedding
    points = embedding[:size] / (np.linalg.norm(embedding[:size], axis=1, keepdims=True) + 1e-300)
    centres = np.empty((0, components))
    for _ in range(components):
        odds = np.sqrt(activity) * ((1 - (points @ centres.T).max(axis=1, initial=-1)) ** 2 + 1e-9)
        centres = np.vstack([centres, points[rng.choice(size, p=odds / odds.sum())]])
    for _ in range(8):
        share = np.exp(8 * points @ centres.T)
        share /= share.sum(axis=1, keepdims=True)
        centres = (share.T * np.sqrt(activity)) @ points
        centres /= np.linalg.norm(centres, axis=1, keepdims=True) + 1e-300
    weights = activity[:, None] * (share + 0.1 / components) * rng.uniform(0.7, 1.3, share.shape)
    return weights / weights.mean(axis=0)
