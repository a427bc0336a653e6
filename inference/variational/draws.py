"""Draws from a variational fit.

Mean-field factors take the allocations and the thinned events as known, so their intervals are
too narrow. The curves, their kernels and the scales are instead drawn from the linear response,
which has both summed out. Node weights keep their mean-field factors.
"""

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri

from contim_ppl.building.terms import Factors
from contim_ppl.inference.assembly.draws import Draws, cells_of, empty_draws, rate_of
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.hypers import Hyper
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock
from contim_ppl.inference.blocks.state import State
from contim_ppl.inference.variational.gradient_response import draw_gradient_sites
from contim_ppl.inference.variational.response import Response
from contim_ppl.support.arrays import Array, product

_KERNEL_DRAWS = 6  # each costs a Cholesky factor


def variational_draws(
    engine: Engine, state: State, counts: list[Factors], size: int, rng: np.random.Generator
) -> tuple[Draws, list[np.ndarray]]:
    """Draws of every site, and each term's exposures at them."""
    draws, response = (
        _mean_field_draws(engine, state, size, rng),
        Response(engine, state, counts, rng),
    )
    kernels = _draw_hypers(engine, response.with_best_kernels(), draws, rng)
    if engine.gradient:
        scales = [block for block, _ in response.scales]
        draw_gradient_sites(engine, state, counts, scales, draws, rng)
    changes = response.draw(size, kernels, rng)
    for curve in engine.curves:
        widened = {h.name: _widened(draws[h.name], curve) for h in curve.hypers}
        weights = (state.value[curve.name] + changes[curve.name]) * curve.scales(state)
        draws[curve.name][:] = weights / curve.scales(state, **widened)
    rates = rate_of(engine.wiring, draws, size)
    cells = cells_of(engine, rates, state.labels)
    _resize(state, response, changes, rates.factors, cells, draws)
    return draws, cells


def _resize(
    state: State,
    response: Response,
    changes: Draws,
    factors: tuple[Factors, ...],
    cells: list[np.ndarray],
    draws: Draws,
) -> None:
    """Draw the scales so that sizes vary as the Gaussian says, whatever else was drawn.

    A component's size is a mean of logs, so that an uncertain cell can rise without sinking the
    rest. Components trade off, and their sum is far better known than each. So each term's size,
    and then the expected events of all terms together, are held as the counts hold them.
    """
    total, drawn_total, change = 0.0, 0.0, 0.0
    for block, term in response.scales:
        centre, expected = state.factors(term), state.expected(term)
        mass = product(state.cells(term), centre.curve) + 1e-300
        drawn = product(cells[term], factors[term].curve) + 1e-300
        growth = (mass * (np.log(drawn) - np.log(mass))).sum(axis=2) / mass.sum(axis=1)
        shape, freedom = block.prior(state)[0], response.freedom(term)
        size = _gamma_like(changes[block.name], shape, freedom)
        whole, own = expected.sum() + 1e-300, changes[block.name] @ expected
        pooled = np.broadcast_to(shape, block.shape).sum(), np.sum(freedom * expected) / whole
        size *= (whole * _gamma_like(own / whole, *pooled) / (size @ expected + 1e-300))[:, None]
        scale = centre.scale * size * np.exp(-growth)
        draws[block.name][:] *= (scale / factors[term].scale).reshape(-1, *block.shape)
        total += expected.sum()
        drawn_total += (scale * drawn.sum(axis=2)).sum(axis=1)
        change += own
    if total > 1:
        ratio = total * _gamma_like(np.divide(change, total), 1.0) / drawn_total
        for block, _ in response.scales:
            draws[block.name] *= ratio.reshape(-1, *(1,) * len(block.shape))


def _widened(values: np.ndarray, curve: CurveBlock) -> np.ndarray:
    return values.reshape(len(values), *(values.shape[1:] or (1,) * len(curve.batch)))


def _gamma_like(change: np.ndarray, least_shape: Array, freedom: Array = 0.0) -> np.ndarray:
    """Gamma variables about one, with the ranks and spread of Gaussian changes in their logs.

    The mode overstates a size, since its curve has been fitted to noise. Integrating out a curve
    with d degrees of freedom multiplies the density by size⁻ᵈ, which lowers and flattens it.
    """
    deviation, least_shape = change.std(axis=0) + 1e-12, np.ravel(least_shape)
    precision = np.maximum(deviation**-2, least_shape)
    mean = np.maximum(precision - freedom, least_shape) / precision
    shape = np.maximum(mean**2 * precision - freedom, least_shape)
    return mean * gammaincinv(shape, ndtr(np.clip(change / deviation, -6, 6))) / shape


def _mean_field_draws(engine: Engine, state: State, size: int, rng: np.random.Generator) -> Draws:
    draws = empty_draws(engine.plan, size)
    for block in engine.weights:
        shape, kind = state.spread[block.name], draws[block.name].dtype
        shape, unit = (np.asarray(x, kind) for x in (shape, state.value[block.name] / shape))
        step = 1_000_000 // unit.size + 1
        for start in range(0, size, step):
            part = draws[block.name][start : start + step]
            rng.standard_gamma(shape, dtype=part.dtype, out=part)
            np.maximum(part * unit, 1e-37, out=part)
    if name := engine.plan.label_probs:  # type: ignore[assignment]
        draws[name][:] = rng.dirichlet(state.spread[name], size)
    return draws


def _draw_hypers(
    engine: Engine, state: State, draws: Draws, rng: np.random.Generator
) -> list[Draws]:
    """Draw the hyperparameters by Laplace's method, each draw close to one of a few centres."""
    centres: list[Draws] = [{} for _ in range(_KERNEL_DRAWS)]
    quantiles = ndtri((np.arange(_KERNEL_DRAWS) + 0.5) / _KERNEL_DRAWS)
    for name in engine.plan.hypers:
        shape = draws[name].shape
        coarse = rng.permuted(np.multiply.outer(quantiles, np.ones(shape[1:])), axis=0)
        fine = np.resize(coarse, shape) + rng.standard_normal(shape) * np.sqrt(1 - quantiles.var())
        values = np.exp(Hyper(name).logs_at(state, np.concatenate([coarse, fine])))
        draws[name][:] = values[_KERNEL_DRAWS:]
        for centre, value in zip(centres, values, strict=False):
            centre[name] = value
    return centres
