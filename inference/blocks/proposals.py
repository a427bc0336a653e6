"""Adaptive multiple-proposal Metropolis for many independent points of a few dimensions.

A step of the preconditioned Crank-Nicolson chain, x → μ + √(1 − β²)(x − μ) + β·N(0, C), leaves
N(μ, C) as it is. One such step leads to a *centre*, and further ones from there to the candidates.
Under N(μ, C) those are exchangeable with the present point. C is first multiplied by a draw of the
mixing variable of a Student t, without whose tails a point far out would stick. So one of them all
is chosen in proportion to target / t. Warm-up fits μ, C and β. Before it, this is a random walk.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from contim_ppl.inference.blocks.state import Proposal, StepSize
from contim_ppl.support.arrays import Array

_ACCEPTANCE, _FREEDOM = 0.45, 5
_INFLATION = 1.25  # of the standard deviations, since targets are skewed
_FIRST_STEP, _LONGEST_STEP = 0.3, 1.5


class Choice(NamedTuple):
    """The new points, which candidate each is (0 for the present one), and the next proposal."""

    points: Array
    chosen: Array
    proposal: Proposal | None


def multiple_proposal(
    points: Array,
    proposal: Proposal | None,
    log_density: Callable[[Array], Array],
    rng: np.random.Generator,
    adapting: bool,
    candidates: int = 3,
) -> Choice:
    """One step of points of shape (entries, dimensions).

    `log_density` maps an array of shape (1 + candidates + 1, entries, dimensions), which has the
    present points first and the centres last, to the log densities of all but the centres.
    """
    noise = rng.standard_normal((candidates + 2, *points.shape))
    weights = rng.gumbel(size=(candidates + 1, len(points)))
    if proposal is None:
        noise[-1] = 0
        tried = points + _FIRST_STEP * (noise - noise[0])
    else:
        # Some short steps keep a point moving where the target has drifted away from μ.
        step = np.minimum(proposal.step.size * rng.uniform(0.4, 1.6), 1)[:, None]
        kept, present = np.sqrt(1 - step**2), np.matvec(proposal.whitening, points - proposal.mean)
        mixing = rng.chisquare(_FREEDOM + points.shape[1], len(points))
        noise *= np.sqrt((_FREEDOM + np.vecdot(present, present)) / mixing)[:, None]
        centre = kept * present + step * noise[0]
        whitened = kept * centre + step * noise
        whitened[0], whitened[-1] = present, centre
        tried = points + np.matvec(proposal.root, whitened - present)
        weights += (
            (_FREEDOM + points.shape[1]) / 2 * np.log(_FREEDOM + np.vecdot(whitened, whitened)[:-1])
        )
    chosen = np.fmax(weights + log_density(tried), -np.inf).argmax(axis=0)
    points = tried[chosen, np.arange(len(points))]
    return Choice(points, chosen, _adapted(proposal, points, chosen > 0) if adapting else proposal)


def _adapted(old: Proposal | None, points: Array, has_moved: Array) -> Proposal:
    """Running moments that forget, since a chain starts far from where it settles."""
    identity = np.eye(points.shape[1])
    if old is None:
        step, mean = StepSize(np.full(len(points), 0.7)), points
        covariance = _FIRST_STEP**2 * identity + np.zeros((len(points), 1, 1))
    else:
        step, weight = old.step.adapted(has_moved - _ACCEPTANCE), 2 / (old.step.updates + 10)
        change = points - old.mean
        mean, outer = old.mean + weight * change, change[:, :, None] * change[:, None, :]
        covariance = (1 - weight) * old.root @ old.root.mT + weight * _INFLATION**2 * outer
    root = np.linalg.cholesky(covariance + 1e-12 * identity)
    return Proposal(
        step._replace(size=np.minimum(step.size, _LONGEST_STEP)), mean, root, np.linalg.inv(root)
    )
