"""Expectation propagation for the excitation matrix.

The misfit is linearized (Gauss-Newton) and combined with a learned prior. A normal *site* stands
in for the prior of each entry, and is refitted so that the normal approximation has the mean and
variance that the true prior would give. An entry's *cavity distribution* is what the data and all
other sites say about it.
"""

import numpy as np

from contim_ppl.cumulants.moments import Linearized, Moments
from contim_ppl.cumulants.shrinkage import Belief, LadderPrior
from contim_ppl.cumulants.solvers import DenseSolver, PairSolver

_MAX_DENSE_STREAMS = 24
_DAMPING = 0.6
_SETTLED = 0.02  # root mean square move, in standard errors


class Propagation:
    """The sites, the priors, and the point at which the misfit is linearized."""

    solver: DenseSolver | PairSolver

    def __init__(self, moments: Moments, excitation: np.ndarray) -> None:
        # The first sites are vague on the scale at which the streams have equal variance.
        self.precision = 10 * moments.rate / moments.rate[:, None]
        self.centre = np.maximum(excitation, 0)
        self.linear = Linearized(moments, excitation)
        is_self = np.eye(len(excitation), dtype=bool)
        self.groups = [is_self, ~is_self][: len(excitation)]
        self.priors: list[LadderPrior] = []

    def restart(self, moments: Moments) -> None:
        """Keep the sites, and match other moments from now on."""
        self.linear = Linearized(moments, self.linear.excitation)

    def run(self, sweeps: int) -> None:
        """Sweep until the sites hold still, but at most this many times."""
        change = np.inf
        for sweep in range(sweeps):
            if len(self.centre) <= _MAX_DENSE_STREAMS and (change > 0.2 or sweep % 4 == 0):
                self.solver = DenseSolver(self.linear)
            elif sweep == 0:
                self.solver = PairSolver(self.linear)
            # Shorter moves late on let entries that compete for one edge come to rest.
            change = self._sweep(_DAMPING / (1 + sweep // 12))
            if change < _SETTLED and sweep > 1:
                break

    def _sweep(self, damping: float) -> float:
        """Refit every site once; returns how far the normal approximation was from the belief."""
        linear, precision, centre = self.linear, self.precision, self.centre
        force = linear.vjp(linear.residual) + precision * (centre - linear.excitation)
        step, own, mutual = self.solver.solve(linear, precision, force)
        mean = linear.excitation + step
        cavity = np.maximum(own - mutual**2 / (own + precision).T, 1e-6 * precision)
        self.cavity_mean = mean + precision * (mean - centre) / cavity
        self.cavity_precision = cavity
        # Without their own sites, G[i, j] and G[j, i] have a likelihood with this linear term.
        shift = own * mean + mutual * mean.T + precision * (mean - centre)
        self.belief = self._believe(own, mutual, shift)
        self._descend(step)

        target = mean + damping * (self.belief.mean - mean)
        variance = (1 - damping) / (cavity + precision) + damping * self.belief.variance
        self.precision = cavity * np.clip(1 / (variance * cavity) - 1, 0.02, 30)
        self.centre = target + (own * target + mutual * target.T - shift) / self.precision
        return float(np.sqrt(np.mean((self.belief.mean - mean) ** 2 * cavity)))

    def _believe(self, own: np.ndarray, mutual: np.ndarray, shift: np.ndarray) -> Belief:
        """Each entry's posterior. Self-excitation and cross-excitation have a prior each."""
        d, mean, variance = len(own), self.cavity_mean, 1 / self.cavity_precision
        if not self.priors:
            self.priors = [
                LadderPrior.spanning(mean[g], variance[g] ** 0.5, g.sum() // d) for g in self.groups
            ]
        belief = np.empty((3, d, d))
        for group, prior in zip(self.groups, self.priors, strict=True):
            belief[:, group] = prior.update(mean[group], variance[group])
        # Which way a link points is the hard part, so both directions are weighed together.
        absent = Belief(*belief).absent
        rows, columns = np.nonzero(np.triu(absent * absent.T < 0.98, 1))
        both = np.array([rows, columns]), np.array([columns, rows])
        belief[:, *both] = self.priors[-1].of_pairs(own[both], mutual[rows, columns], shift[both])
        return Belief(*belief)

    def _descend(self, step: np.ndarray) -> None:
        """Take as much of the step as lowers the objective and keeps the process stable."""

        def objective(at: Linearized) -> float:
            sites = self.precision * (at.excitation - self.centre) ** 2
            return np.sum(at.residual**2) + np.sum(sites)

        before = objective(self.linear)
        for length in 0.5 ** np.arange(10):
            moved = self.linear.excitation + length * step
            if np.linalg.slogdet(np.eye(len(moved)) - moved)[0] > 0:
                trial = Linearized(self.linear.moments, moved)
                if objective(trial) <= before + 1:
                    self.linear = trial
                    return
