"""One Markov chain: its start, its warm-up, and its sweeps."""

from typing import Any

import numpy as np

from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.variational.ascent import ascend
from contim_ppl.inference.variational.start import start

_ASCENT_SWEEPS = 60


class Chain:
    """A chain that adapts its step sizes over its first `num_warmup` sweeps.

    Args:
        engine: The model on its events.
        rng: The chain's own source of randomness.
        num_warmup: How long to adapt.
        values: The continuous sites to start from; by default, a short variational fit of its own.
        ridge_moves: False leaves plain Pólya-Gamma Gibbs.
    """

    def __init__(
        self,
        engine: Engine,
        rng: np.random.Generator,
        num_warmup: int,
        values: dict[str, Any] | None = None,
        ridge_moves: bool = True,
    ) -> None:
        self.engine, self.rng, self.num_warmup, self._ridge_moves = (
            engine,
            rng,
            num_warmup,
            ridge_moves,
        )
        fitted = None if values else ascend(engine, start(engine, rng), _ASCENT_SWEEPS, 1e-4).state
        self.state = engine.state_at(fitted.value if fitted else values or {})
        if block := engine.gradient:
            deviation = fitted.spread[block.name][0] if fitted else None
            counts, seed = engine.allocate(self.state, rng), int(rng.integers(2**31))
            block.start_sampling(self.state, counts, num_warmup, seed, deviation)

    def step(self) -> None:
        """One sweep."""
        self.state.adapting = self.state.iteration < self.num_warmup
        self.engine.sweep(self.state, self.rng, self._ridge_moves)
