"""The move along the ridge between node weights and their terms' scales."""

import numpy as np

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.state import State
from contim_ppl.support.newton import newton_step

_FREEDOM = 8  # of the proposal


class Rescaling:
    """Trades node weights against their terms' scales, which leaves every rate as it is.

    Only the priors decide this direction, and the blocks alone would crawl along it. If each site
    is multiplied by exp(p·x), then x has the log density Σ shape·p·x − rate·site·exp(p·x).
    """

    def __init__(self, weights: GammaBlock, scales: list[tuple[GammaBlock, int]]) -> None:
        self._blocks = [weights, *(block for block, _ in scales)]
        self._powers = np.array([1.0, *(-degree for _, degree in scales)])
        self._columns = (*weights.shape, 1)[1]

    @classmethod
    def find(
        cls, weights: GammaBlock, blocks: list[GammaBlock], events: EdgeEvents
    ) -> "Rescaling | None":
        """The move, if each of the weights' terms has a scale site of its own to make up for it."""
        if len(weights.shape) not in (1, 2):
            return None
        size, columns = int(np.prod(weights.shape)), (*weights.shape, 1)[1]
        for binding in weights.bindings:
            if binding.slot not in ("sender", "receiver") or binding.shape[1] != columns:
                return None
            # Every node that can act must have its weights from the site, column by column.
            used = binding.entries[
                events.can_send if binding.slot == "sender" else events.can_receive
            ]
            if (used == size).any() or (used % columns != np.arange(columns)).any():
                return None
        scales = []
        for term, degree in weights.degree.items():
            own = [b for b in blocks if b.is_scale and list(b.degree) == [term]]
            if not own or own[0].bindings[0].places is not None:
                return None
            scales.append((own[0], degree))
        return cls(weights, scales)

    def update(self, state: State) -> State:
        """A Newton step towards the best trade."""
        return self._moved(state, _Line(self._powers, *self._sums(state)).mode()[0])

    def draw(self, state: State, rng: np.random.Generator) -> State:
        """Independence Metropolis, from a Student t that is the same all along the line."""
        line = _Line(self._powers, *self._sums(state))
        mode, curvature = line.mode(line.mode(np.log(line.shapes[0] / line.masses[0]))[0])
        both = np.zeros((2, self._columns))
        both[1] = mode + rng.standard_t(_FREEDOM, self._columns) / np.sqrt(curvature)
        proposal = -(_FREEDOM + 1) / 2 * np.log1p((both - mode) ** 2 * (curvature / _FREEDOM))
        here, there = line.log_density(both) - proposal
        return self._moved(
            state, both[1] * (rng.standard_exponential(self._columns) > here - there)
        )

    def _sums(self, state: State) -> np.ndarray:
        """Σ shape and Σ rate × site over the nodes, shape (2, sites, components)."""
        sums = np.empty((2, len(self._blocks), self._columns))
        for index, block in enumerate(self._blocks):
            (shape, rate), mean = block.prior(state), state.mean[block.name]
            both = np.empty((2, *mean.shape))
            both[0], both[1] = shape, rate * mean
            both = both.reshape(2, -1, self._columns)
            sums[:, index] = np.ones(both.shape[1]) @ both
        return sums

    def _moved(self, state: State, x: np.ndarray) -> State:
        for block, factor in zip(self._blocks, np.exp(np.outer(self._powers, x)), strict=True):
            state = block.rescaled(state, factor.reshape(block.shape) if block.is_scale else factor)
        return state


class _Line:
    """The log density of x."""

    def __init__(self, powers: np.ndarray, shapes: np.ndarray, masses: np.ndarray) -> None:
        self.powers, self.shapes, self.masses, self._slope = powers, shapes, masses, powers @ shapes

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return self._slope * x - self._masses_at(x).sum(axis=-2)

    def mode(self, start: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """One Newton step from a start, or from zero; and the curvature there."""
        x = 0 * self._slope if start is None else start
        masses = self._masses_at(x)
        value, curvature = self._slope * x - masses.sum(axis=0), self.powers**2 @ masses
        gradient = self._slope - self.powers @ masses
        return newton_step(self.log_density, x, value, gradient, curvature), curvature

    def _masses_at(self, x: np.ndarray) -> np.ndarray:
        return self.masses * np.exp(self.powers[:, None] * x[..., None, :])
