"""The move along the ridge between node weights and their terms' scales."""

import numpy as np

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inference.blocks.state import State
from contim_ppl.inference.blocks.weights import GammaBlock


class Rescaling:
    """Trades node weights against their terms' scales, which leaves every rate as it is.

    Only the priors decide this direction, and the blocks alone would crawl along it.
    """

    def __init__(self, weights: GammaBlock, scales: list[tuple[GammaBlock, int]]) -> None:
        self.weights, self.scales = weights, scales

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

    def apply(self, state: State, rng: np.random.Generator | None = None) -> None:
        """Go to the best trade, or with an `rng` make a Metropolis move along it."""
        # The log density of u = log(factor) is Σ power·shape·u − rate·value·exp(power·u).
        parts = []
        for block, power in [(self.weights, 1), *((b, -degree) for b, degree in self.scales)]:
            (shape, rate, _), value = block.prior(state), state.value[block.name]
            rows = len(value) if power > 0 else 1
            sums = [
                np.einsum("nk->k", np.broadcast_to(x, value.shape).reshape(rows, -1))
                for x in (shape, rate * value)
            ]
            parts.append((power, *sums))
        mode = np.log(parts[0][1] / parts[0][2])
        for _ in range(30):
            bend = sum(power**2 * mass * np.exp(power * mode) for power, _, mass in parts)
            slope = sum(
                power * (shape - mass * np.exp(power * mode)) for power, shape, mass in parts
            )
            mode = mode + np.clip(slope / bend, -1, 1)
            if np.abs(slope / bend).max() < 1e-10:
                break
        move = mode
        if rng is not None:
            # The proposal is a Student t on the mode, the same from every point of the line.
            def log_ratio(u: np.ndarray) -> np.ndarray:
                target = sum(
                    power * shape * u - mass * np.exp(power * u) for power, shape, mass in parts
                )
                return target + 4.5 * np.log1p((u - mode) ** 2 * bend / 8)

            move = mode + rng.standard_t(8, mode.shape) / np.sqrt(bend)
            move = move * (
                rng.standard_exponential(mode.shape) > log_ratio(0 * mode) - log_ratio(move)
            )
        self.weights.rescale(state, np.exp(move))
        for block, degree in self.scales:
            block.rescale(state, np.exp(-degree * move).reshape(block.shape))
