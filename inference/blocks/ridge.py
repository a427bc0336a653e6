"""Moves of a curve given its cell counts, with the thinned events summed out.

The events decide scale × σ(f) alone, and Pólya-Gamma draws crawl along the ridge that this leaves
between the scale, the kernel's sites and the coefficients u. Given a scale and a kernel, u has a
Laplace approximation N(m, (LLᵀ)⁻¹), made from the counts.

1. `transport` carries u to other scales and kernels, at its whitened place Lᵀ(u − m). If the
   approximation were exact, Metropolis would then see their marginal posterior.
2. `hamiltonian` is Hamiltonian Monte Carlo on u, with LLᵀ as its metric.
"""

import math
from typing import NamedTuple

import numpy as np

from contim_ppl.inference.blocks.cell_algebra import (
    dot,
    factorise,
    heights,
    log_likelihood,
    project,
    solve_lower,
    solve_upper,
    times_upper,
)
from contim_ppl.support.arrays import Array
from contim_ppl.support.compiling import compiled_in_place

_LEAPFROGS, _CENTRE_STEPS = 6, 2
_PSEUDO_COUNT, _HIGHEST = 0.3, 0.95  # keep the first guess of σ off 0, and every guess off 1


class Cells(NamedTuple):
    """Φᵀ of shape (basis, cells), the prior mean of f, and each curve's counts and exposures."""

    features: Array
    level: Array
    count: Array
    exposure: Array


class Carried(NamedTuple):
    """For each candidate and curve: u, L, and the log of u's density and likelihood over det L."""

    coefficients: Array
    factor: Array
    log_density: Array


def transport(cells: Cells, scales: Array, multipliers: Array, coefficients: Array) -> Carried:
    """Carry the coefficients from the first candidate to each one but the last.

    The last is a centre, whose fitted rates all the Laplace approximations are expanded about.

    Args:
        cells: The data.
        scales: The basis weights' prior standard deviations, shape (candidates, curves, basis).
        multipliers: Of the exposures, shape (candidates, curves).
        coefficients: Shape (curves, basis).
    """
    carried = coefficients + np.zeros(scales.shape)
    factor, density = np.empty((*scales.shape, scales.shape[2])), np.empty(multipliers.shape)
    scratch = np.empty((2, scales.shape[2])), np.empty((5, len(cells.level)))
    _transport(*cells, scales, multipliers, *scratch, carried, factor, density)
    return Carried(carried[:-1], factor[:-1], density[:-1])


def hamiltonian(
    cells: Cells, scales: Array, start: Array, factor: Array, step: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Each curve's coefficients after one trajectory, and its probability of acceptance."""
    end, gain, height = start.copy(), np.empty(len(start)), np.empty(len(cells.level))
    momenta, step = rng.standard_normal(start.shape), step * rng.uniform(0.5, 1.5, len(step))
    _leapfrog(*cells, scales, factor, step, np.empty(start.shape[1]), height, momenta, end, gain)
    acceptance = np.exp(np.minimum(np.fmax(gain, -np.inf), 0))
    return np.where((rng.random(len(gain)) < acceptance)[:, None], end, start), acceptance


@compiled_in_place
def _transport(
    features: Array,
    level: Array,
    counts: Array,
    exposures: Array,
    scales: Array,
    multipliers: Array,
    by_basis: Array,
    by_cell: Array,
    carried: Array,
    factors: Array,
    density: Array,
) -> None:
    mode, place, centre = by_basis[0], by_basis[1], len(scales) - 1
    height, fitted, weight, response = by_cell[0], by_cell[1], by_cell[2], by_cell[3]
    for row in range(len(counts)):
        count, exposure = counts[row], exposures[row]
        for turn in range(-_CENTRE_STEPS, centre):
            own = centre if turn < 0 else turn
            d, u, factor = scales[own, row], carried[own, row], factors[own, row]
            # One step of iteratively reweighted least squares, from the fitted expected counts.
            for c in range(len(count)):
                bound = exposure[c] * multipliers[own, row] + 1e-300
                is_first = turn == -_CENTRE_STEPS
                guess = (count[c] + _PSEUDO_COUNT if is_first else fitted[c]) / bound
                guess = min(max(guess, 1e-100), _HIGHEST)
                surplus = 0.0 if is_first else count[c] - bound * guess
                weight[c] = (1 - guess) * (bound * guess * (1 - guess) + max(surplus, 0.0) * guess)
                response[c] = weight[c] * (math.log(guess / (1 - guess)) - level[c])
                response[c] += surplus * (1 - guess)
            volume = factorise(features, weight, d, by_cell[4], factor)
            project(features, d, response, mode)
            solve_lower(factor, mode)
            solve_upper(factor, mode)
            if turn == 0:
                for b in range(len(u)):
                    mode[b] = u[b] - mode[b]
                times_upper(factor, mode, place)
            else:
                for b in range(len(u)):
                    u[b] = 0.0 if turn < 0 else place[b]
                solve_upper(factor, u)
                for b in range(len(u)):
                    u[b] += mode[b]
            heights(features, level, d, u, height)
            likelihood = log_likelihood(count, exposure, multipliers[own, row], height)
            density[own, row] = likelihood - dot(u, u) / 2 - volume
            for c in range(len(count) if turn < 0 else 0):
                fitted[c] = exposure[c] * multipliers[own, row] * height[c]


@compiled_in_place
def _leapfrog(
    features: Array,
    level: Array,
    counts: Array,
    exposures: Array,
    scales: Array,
    factors: Array,
    steps: Array,
    change: Array,
    height: Array,
    momenta: Array,
    points: Array,
    gain: Array,
) -> None:
    """Moves the points and their whitened momenta. `gain` is the fall in each one's energy."""
    for row in range(len(steps)):
        count, exposure, u, momentum = counts[row], exposures[row], points[row], momenta[row]
        gain[row] = dot(momentum, momentum) / 2
        for leap in range(_LEAPFROGS + 1):
            heights(features, level, scales[row], u, height)
            is_end = leap == 0 or leap == _LEAPFROGS
            if is_end:
                density = log_likelihood(count, exposure, 1.0, height) - dot(u, u) / 2
                gain[row] += density if leap else -density
            for c in range(len(height)):
                height[c] = (count[c] - exposure[c] * height[c]) * (1 - height[c])
            project(features, scales[row], height, change)
            for b in range(len(u)):
                change[b] -= u[b]
            solve_lower(factors[row], change)
            for b in range(len(u)):
                momentum[b] += change[b] * (steps[row] / 2 if is_end else steps[row])
                change[b] = momentum[b] * (steps[row] if leap < _LEAPFROGS else 0.0)
            solve_upper(factors[row], change)
            for b in range(len(u)):
                u[b] += change[b]
        gain[row] -= dot(momentum, momentum) / 2
