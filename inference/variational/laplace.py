"""A nested Laplace approximation of the curves and scales, with the causes summed out.

Given the kernels' sites θ, the parameters are Gaussian about the mode, with the precision
prior + information + `_expected_curvature`. Integrating them out gives the posterior of θ.
"""

from functools import partial
from itertools import pairwise

import jax
import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.lapack import dtrtri

from contim_ppl.inference.blocks.state import CurveState, State
from contim_ppl.inference.variational.information import CurveJacobian, Parameters

_KERNEL_STEPS, _CURVATURE_STEPS = 2, 12
_TRUSTED_CHANGE = 1.2  # in the log of a kernel's site


class Laplace:
    """The approximation about a state's mode.

    Attributes:
        kernels: For each block of curves, its state with θ near that posterior's mode.
        freedom: By term, how many coefficients of each of its curves the events decide.
    """

    def __init__(self, parameters: Parameters, state: State, rng: np.random.Generator) -> None:
        self._parameters, self._state = parameters, state
        self._precision = parameters.information(rng) + np.diag(parameters.prior_precision())
        root = self._precision
        if parameters.size:
            root = dtrtri(cholesky(root, lower=True, check_finite=False), lower=1)[0]
        self.kernels, self.freedom = [], dict[int, np.ndarray]()
        for own, part in zip(parameters.curves, parameters.curve_parts, strict=True):
            places = np.cumsum([part.start, *own.is_informed.sum(axis=1)])
            blocks = [np.ix_(informed, informed) for informed in own.is_informed]
            covariance = np.tile(np.eye(own.is_informed.shape[1]), (len(blocks), 1, 1))
            for row, (start, stop) in enumerate(pairwise(places)):
                columns = root[start:, start:stop]
                covariance[row][blocks[row]] = columns.T @ columns
            marginal = np.linalg.inv(covariance)
            self.kernels.append(best := self._best_kernel(own, marginal))
            prior = (state.curves[own.block.name].scales / best.scales) ** 2
            extra = _expected_curvature(own, marginal + _diagonal(prior - 1))
            variance = np.diagonal(np.linalg.inv(marginal + extra), axis1=1, axis2=2)
            for name, rows in own.block.rows.items():
                decided = np.maximum(1 - variance, 0)[rows].sum(axis=1)
                self.freedom |= dict.fromkeys(own.block.terms[name], decided)
            for row, (start, stop) in enumerate(pairwise(places)):
                self._precision[start:stop, start:stop] += extra[row][blocks[row]]

    def draw(
        self, size: int, scales: list[np.ndarray], rng: np.random.Generator
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each block's changes of its coefficients, and the changes of all parameters.

        The coefficients are those of the state's own kernel. The draws are given other prior
        standard deviations, `scales`, which change the precision. The centre stays, since the
        Gaussian does not hold as far out as it would move.
        """
        parameters, precision = self._parameters, self._precision.copy()
        changes = []
        for own, part, other in zip(parameters.curves, parameters.curve_parts, scales, strict=True):
            centre = self._state.curves[own.block.name]
            ratio = np.minimum(other / centre.scales, 1e3)
            extra, diagonal = ratio[own.is_informed] ** -2 - 1, np.arange(part.start, part.stop)
            precision[diagonal, diagonal] += extra
            changes.append(ratio * rng.standard_normal((size, *ratio.shape)))
        factor = cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        noise = rng.standard_normal((size, parameters.size))
        flat = solve_triangular(factor, noise.T, "T", lower=True, check_finite=False).T
        for own, part, change in zip(
            parameters.curves, parameters.curve_parts, changes, strict=True
        ):
            change[:, own.is_informed] = flat[:, part]
        return changes, flat

    def _best_kernel(self, own: CurveJacobian, marginal: np.ndarray) -> CurveState:
        """Steps of θ under each curve's marginal precision less its prior, the events' part of it.

        The ascent fitted θ to expected counts, which lack the noise of real ones and so pass for
        evidence that a curve is smooth. But curves that trade off may each run away to take up all
        of their sum, and one that goes far keeps the ascent's θ.
        """
        curve = self._state.curves[own.block.name]
        gram = marginal - np.eye(marginal.shape[1])
        gram /= curve.scales[:, :, None] * curve.scales[:, None, :]
        # At the mode, the likelihood's slope balances the prior's.
        shift = np.vecdot(marginal, curve.coefficients[:, None]) * own.is_informed / curve.scales
        block, best = own.block, curve
        for _ in range(_KERNEL_STEPS):
            best = block.update_kernel(self._state, best, gram, shift)
        is_far = sum(
            (np.abs(best.kernel[place].log - old.log) > _TRUSTED_CHANGE)[block.owners[place]]
            for place, old in curve.kernel.items()
        )
        kernel = {
            place: jax.tree.map(
                partial(np.where, block.by_entry(place, is_far)), old, best.kernel[place]
            )
            for place, old in curve.kernel.items()
        }
        return curve._replace(kernel=kernel, scales=block.scales(kernel))


def _diagonal(rows: np.ndarray) -> np.ndarray:
    return rows[..., None] * np.eye(rows.shape[1])


def _expected_curvature(own: CurveJacobian, precision: np.ndarray) -> np.ndarray:
    """What a curve's information gains if it is averaged over the Gaussian, not taken at the mode.

    Let δ be the change in the log of a cell's share, λ its expected count and n its count. Then
    (λ − n)₊·(E exp δ − 1)·∇δ∇δᵀ keeps empty cells low, and λ·(∂²δ/∂f²)²·Var f·∇f∇fᵀ keeps draws off
    the bend of the ridge. Both are solved with the variances, as in Gaussian variational inference.
    """
    bases = np.concatenate([own.log_height - own.log_size[..., None], own.latent], axis=2)
    bend, deficit = own.slope * (1 - own.slope), np.maximum(own.expected - own.count, 0)
    bend = own.expected * (bend - np.vecdot(bend, own.shares)[:, None]) ** 2
    weights = np.tile(np.sqrt(own.expected), 2)
    for _ in range(_CURVATURE_STEPS):
        covariance = np.linalg.inv(precision + (bases * weights[:, None]) @ bases.mT)
        share, latent = np.split(np.einsum("rbc,rbc->rc", covariance @ bases, bases), 2, axis=1)
        wanted = np.hstack([deficit * np.expm1(np.minimum(share / 2, 20)), bend * latent])
        weights = np.sqrt(weights * wanted)  # undamped, the iteration would swing
    return (bases * weights[:, None]) @ bases.mT
