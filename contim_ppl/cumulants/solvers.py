"""Two ways to take a Gauss-Newton step in G, for few streams and for many."""

from typing import NamedTuple

import numpy as np

from contim_ppl.cumulants.moments import Linearized

_PROBES = 96
_CONJUGATE_STEPS = 12


class Solution(NamedTuple):
    """A step, and the precision of each pair (G[i, j], G[j, i]) without the pair's own sites."""

    step: np.ndarray
    own: np.ndarray
    mutual: np.ndarray


class DenseSolver:
    """Exact solves with the d²×d² curvature, which is kept from the point it was built at."""

    def __init__(self, linear: Linearized) -> None:
        d = len(linear.a)
        self.jacobian = linear.jvp(np.eye(d * d).reshape(-1, d, d)).reshape(d * d, -1)
        self.curvature = self.jacobian @ self.jacobian.T

    def solve(self, linear: Linearized, precision: np.ndarray, force: np.ndarray) -> Solution:
        """The step that `force` causes when sites of this `precision` hold the entries."""
        self.covariance = np.linalg.inv(self.curvature + np.diag(precision.ravel()))
        entry = np.arange(force.size).reshape(force.shape)
        variance, shared = self.covariance[entry, entry], self.covariance[entry, entry.T]
        np.fill_diagonal(shared, 0)
        determinant = variance * variance.T - shared**2
        step = (self.covariance @ force.ravel()).reshape(force.shape)
        return Solution(step, variance.T / determinant - precision, -shared / determinant)

    def noise_ratio(self, block_errors: np.ndarray) -> np.ndarray:
        """Variance of each entry over time blocks, relative to what the weights assume."""
        response = self.covariance @ self.jacobian
        measured = ((response @ block_errors.reshape(len(block_errors), -1).T) ** 2).sum(axis=1)
        ratio = measured / (response**2).sum(axis=1)
        return ratio.reshape(round(len(ratio) ** 0.5), -1)


class PairSolver:
    """Conjugate gradients at O(d³) a step; precisions treat all other pairs as known."""

    def __init__(self, linear: Linearized) -> None:
        self.built_at = linear
        # The curvature is the covariance of the gradient under unit noise.
        rng = np.random.default_rng(0)
        self.own, self.mutual = np.zeros((2, *linear.a.shape))
        for _ in range(_PROBES):
            gradient = linear.vjp(rng.integers(2, size=linear.residual.shape) * 2.0 - 1)
            self.own += gradient**2 / _PROBES
            self.mutual += gradient * gradient.T / _PROBES
        np.fill_diagonal(self.mutual, 0)

    def solve(self, linear: Linearized, precision: np.ndarray, force: np.ndarray) -> Solution:
        """The step that `force` causes when sites of this `precision` hold the entries."""
        own = self.own + precision
        determinant = own * own.T - self.mutual**2
        step, direction, size = np.zeros_like(force), np.zeros_like(force), 1.0
        for _ in range(_CONJUGATE_STEPS):
            guess = (own.T * force - self.mutual * force.T) / determinant
            size, previous = float(np.vdot(guess, force)), size
            if size < 1e-5 * force.size:
                break
            direction = guess + size / previous * direction
            response = linear.vjp(linear.jvp(direction)) + precision * direction
            length = size / np.vdot(direction, response)
            step, force = step + length * direction, force - length * response
        return Solution(step, self.own, self.mutual)

    def noise_ratio(self, block_errors: np.ndarray) -> np.ndarray:
        """Variance of each entry over time blocks, relative to what the weights assume."""
        return sum(self.built_at.vjp(error) ** 2 for error in block_errors) / self.own
