"""One Markov chain: its start, its warm-up, and its sweeps."""

from typing import Any

import numpy as np

from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.gradient import gradient_of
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
        self.engine, self.rng, self.num_warmup = engine, rng, num_warmup
        self._ridge_moves = ridge_moves
        fitted = None if values else ascend(engine, start(engine, rng), _ASCENT_SWEEPS, 1e-4).state
        self.state = engine.state_at(engine.sites(fitted) if fitted else values or {})
        if engine.gradient:
            deviation = gradient_of(fitted).deviation if fitted else None
            (state, _, counts), seed = engine.allocate(self.state, rng), int(rng.integers(2**31))
            self.state = engine.gradient.with_nuts(state, counts, num_warmup, seed, deviation)

    @property
    def divergences(self) -> int:
        """How many transitions of NUTS have diverged since warm-up."""
        return self.state.gradient.divergences if self.state.gradient else 0

    def step(self) -> None:
        """One sweep."""
        adapting = self.state.iteration < self.num_warmup
        self.state = self.engine.sweep(self.state, self.rng, adapting, self._ridge_moves)
