"""Draws from a variational fit.

Mean-field factors take the causes and the thinned events as known, so their intervals are too
narrow. The curves, their kernels and the scales are instead drawn from a Laplace approximation
that has both summed out. Node weights keep their mean-field factors.
"""

import numpy as np
from scipy.special import gammaincinv, ndtr

from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Factors
from contim_ppl.inference.assembly.draws import Draws, cells_of, empty_draws, rate_of
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.state import State
from contim_ppl.inference.variational.gradient_response import draw_gradient_sites
from contim_ppl.inference.variational.information import Parameters
from contim_ppl.inference.variational.laplace import Laplace
from contim_ppl.support.arrays import Array, product, slices

_STRATA = 6  # of the kernels' sites; each costs a Cholesky factor


def variational_draws(
    engine: Engine, state: State, counts: list[Factors], size: int, rng: np.random.Generator
) -> tuple[Draws, list[np.ndarray]]:
    """Draws of every site, and each term's exposures at them."""
    draws, parameters = (
        _mean_field_draws(engine, state, size, rng),
        Parameters(engine, state, counts),
    )
    if engine.gradient:
        draw_gradient_sites(engine, state, counts, list(parameters.scales.values()), draws, rng)
    laplace = Laplace(parameters, state, rng)
    log_sizes = _draw_curves(parameters, laplace, state, draws, size, rng)
    rates = rate_of(engine.factor_map, draws, size)
    cells = cells_of(engine, rates, state.labels and state.labels.labels)
    if parameters.scales:
        _draw_scales(parameters, laplace, state, log_sizes, rates, cells, draws)
    return draws, cells


def _mean_field_draws(engine: Engine, state: State, size: int, rng: np.random.Generator) -> Draws:
    draws = empty_draws(engine.plan, size)
    for block in engine.weights:
        (shape, _, hyper, _), kind = state.weights[block.name], draws[block.name].dtype
        shape, unit = (np.asarray(x, kind) for x in (shape, state.mean[block.name] / shape))
        step = 1_000_000 // unit.size + 1
        for start in range(0, size, step):
            part = draws[block.name][start : start + step]
            rng.standard_gamma(shape, dtype=part.dtype, out=part)
            np.maximum(part * unit, 1e-37, out=part)
        if block.hyper and hyper:
            ranks = rng.random((size, len(hyper.log)))
            draws |= block.hyper.split(np.exp(block.hyper.quantiles(state, hyper, ranks)))
    if state.labels and engine.plan.label_probs:
        draws[engine.plan.label_probs] = rng.dirichlet(state.labels.concentration, size)
    return draws


def _draw_curves(
    parameters: Parameters,
    laplace: Laplace,
    state: State,
    draws: Draws,
    size: int,
    rng: np.random.Generator,
) -> dict[int, np.ndarray]:
    """Draw the kernels' sites from a Latin hypercube, and the curves given each stratum's centre.

    Returns the changes in the logs of the components' expected counts, by term.
    """
    stratum, centres, scales = np.arange(size) % _STRATA, [], []
    for own, best in zip(parameters.curves, laplace.kernels, strict=True):
        logs = {}
        for place, hyper in own.block.hypers.items():
            order = rng.random((_STRATA, len(best.kernel[place].log))).argsort(axis=0)
            ranks = np.vstack([order + 0.5, order[stratum] + rng.random(order[stratum].shape)])
            logs[place] = hyper.quantiles(state, best.kernel[place], ranks / _STRATA)
            draws |= hyper.split(np.exp(logs[place][_STRATA:]))
        both = own.block.scales(best.kernel, logs) + np.zeros((_STRATA + size, 1, 1))
        centres.append(both[:_STRATA])
        scales.append(both[_STRATA:])
    changes, flat = [np.empty(own.shape) for own in scales], np.empty((size, parameters.size))
    for number in range(min(_STRATA, size)):
        rows = stratum == number
        drawn, flat[rows] = laplace.draw(rows.sum(), [own[number] for own in centres], rng)
        for change, part in zip(changes, drawn, strict=True):
            change[rows] = part
    log_sizes = {term: flat[:, part] for term, part in parameters.scale_parts.items()}
    for own, change, scale in zip(parameters.curves, changes, scales, strict=True):
        centre = state.curves[own.block.name]
        draws |= own.block.split((centre.coefficients + change) * centre.scales / scale)
        for name, rows in own.block.rows.items():
            for term in log_sizes.keys() & own.block.terms[name]:
                log_sizes[term] += np.vecdot(change[:, rows], own.log_size[rows])
    return log_sizes


def _draw_scales(
    parameters: Parameters,
    laplace: Laplace,
    state: State,
    log_sizes: dict[int, np.ndarray],
    rates: Rate,
    cells: list[np.ndarray],
    draws: Draws,
) -> None:
    """Set the scales so that the components' sizes are Gamma variables with the Gaussian's copula.

    A size is the expected count times exp(mean change in the log of its cells), which the Gaussian
    holds exactly. Components trade off, and a sum of them is far better known than each. So sizes
    are raked to such a variable for each term, and the expected counts to one for all terms.
    """
    drawn, by_term = {}, []
    for term, block in parameters.scales.items():
        own, factors = state.terms[term], rates.factors[term]
        before = product(own.cells(), own.factors.curve, own.factors.scale[:, None]) + 1e-300
        after = product(cells[term], factors.curve, factors.scale[..., None]) + 1e-300
        expected, drawn[block] = before.sum(axis=1), after.sum(axis=2)
        size = expected * np.exp(np.vecdot(np.log(after) - np.log(before), before) / expected)
        least, free = np.ravel(block.prior(state)[0]), laplace.freedom.get(term, 0.0)
        sizes = _raked(1.0, np.eye(len(expected)), expected, log_sizes[term], least, free)
        sizes = _raked(sizes, np.ones((len(expected), 1)), expected, log_sizes[term], least, free)
        by_term.append((sizes * drawn[block] / size, expected, log_sizes[term]))
    counts, expected, changes = map(np.hstack, zip(*by_term, strict=True))
    counts = _raked(counts, np.ones((len(expected), 1)), expected, changes, 1 / len(expected), 0.0)
    parts = slices(own.shape[1] for own in drawn.values())
    for (block, own), part in zip(drawn.items(), parts, strict=True):
        ratio = np.divide(counts[:, part], own, np.ones(own.shape), where=own > 1e-200)
        draws[block.name] *= ratio.reshape(-1, *block.shape)


def _raked(
    counts: Array, member: Array, expected: Array, changes: Array, least: Array, freedom: Array
) -> Array:
    """The counts, rescaled so that each group's sum is `_gamma_like`; `member` has the groups."""
    totals, ones = expected @ member, np.ones(len(expected))
    shares = member * expected[:, None] / totals
    wanted = totals * _gamma_like(changes @ shares, least * ones @ member, freedom * ones @ shares)
    return counts * ((wanted / (counts * ones @ member + 1e-300)) @ member.T)


def _gamma_like(change: np.ndarray, least_shape: Array, freedom: Array) -> np.ndarray:
    """Gamma variables about one, with the ranks and spread of Gaussian changes in their logs.

    The mode overstates a count, since its curve has been fitted to noise. Integrating out a curve
    with d degrees of freedom multiplies the density by count⁻ᵈ, which lowers and flattens it.
    """
    deviation = change.std(axis=0) + 1e-12
    precision = np.maximum(deviation**-2, least_shape)
    mean = np.maximum(precision - freedom, least_shape) / precision
    shape = np.maximum(mean**2 * precision - freedom, least_shape)
    return mean * gammaincinv(shape, ndtr(np.clip(change / deviation, -6, 6))) / shape + 1e-100
