"""The block of a sigmoid Gaussian process, conjugate given thinned events and Pólya-Gamma marks."""

import operator
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from contim_ppl.building.terms import Factors
from contim_ppl.distributions import polya_gamma
from contim_ppl.inference.blocks import ridge
from contim_ppl.inference.blocks.hypers import WALK_ACCEPTANCE, Evidence, Hyper
from contim_ppl.inference.blocks.jump import jump
from contim_ppl.inference.blocks.ridge import CellData
from contim_ppl.inference.blocks.state import SMALLEST, State, Wiring
from contim_ppl.inference.blocks.weights import GammaBlock
from contim_ppl.inference.tracing.plan import RHYTHM
from contim_ppl.support.arrays import Array, sigmoid, sum_to

_FIXED_SCALE = 1e30  # a Gamma(a, a) prior this tight holds a scale at one
_HMC_ACCEPTANCE = 0.8
_SATURATED_SLOPE = 0.75  # of log σ; above it, the ridge is straight enough for HMC
_TRIED_STEPS = np.array([0.0, 0.1, 0.35, 1.0])


class Spread(NamedTuple):
    """Of a Gaussian factor: the variance at the cells, and E|z − Ez|² − log det Cov z − size."""

    variance: np.ndarray
    divergence: np.ndarray


def bounds(latent: Array, variance: Array) -> tuple[Array, Array, Array]:
    """Lower bounds on E log σ(f) and on log E σ(−f), and the marks' tilt c = √E f²."""
    tilt = np.sqrt(latent**2 + variance)
    # The first part is (tilt − |latent|)/2, in a form that does not cancel.
    gap = variance / np.maximum(tilt + np.abs(latent), 1e-300) / 2 + np.log1p(np.exp(-tilt))
    return np.minimum(latent, 0) - gap, -np.maximum(latent, 0) - gap, tilt


class CurveBlock:
    """A `SparseGP` site with its kernel's sites.

    Attributes:
        scale: The block of the Gamma scale that multiplies this curve and nothing else, if any.
    """

    def __init__(self, wiring: Wiring, name: str, weights: list[GammaBlock]) -> None:
        self.name, self._wiring, site = name, wiring, wiring.plan.curves[name]
        self.terms, self._places = site.terms, tuple(site.hypers)
        self.hypers = [Hyper(hyper) for hyper in site.hypers.values()]
        template = wiring.curves[name]
        self.features, self.level = (
            template.kernel.features(template.clock),
            np.array(template.mean),
        )
        self.batch, self.is_rhythm = wiring.plan.shapes[name][:-1], self.terms == [RHYTHM]
        self._identity = np.eye(self.features.shape[1])
        self.scale = next((block for block in weights if self._is_own_scale(block)), None)

    def data(self, state: State, counts: list[Factors]) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's count and exposure, summed over the terms."""
        shape = (*self.batch, len(self.features))
        count = sum(sum_to(counts[term].curve, shape) for term in self.terms)
        exposures = (state.cells(term) * state.factors(term).scale[:, None] for term in self.terms)
        return count, sum(sum_to(exposure, shape) for exposure in exposures)  # type: ignore[return-value]

    def scales(self, state: State, **changed: Array) -> np.ndarray:
        """The prior standard deviation of each basis function's weight."""
        if changed:
            return self._wiring.curve(self.name, state.value | changed).kernel.scales()
        sites, known = (
            [state.value[hyper.name] for hyper in self.hypers],
            state.scales.get(self.name),
        )
        if known is None or any(map(operator.is_not, sites, known[0])):
            scales = self._wiring.curve(self.name, state.value).kernel.scales()
            known = state.scales[self.name] = sites, scales
        return known[1]

    def latent(self, state: State) -> np.ndarray:
        """The process at the cells."""
        return self.level + (self.scales(state) * state.value[self.name]) @ self.features.T

    def set(self, state: State, coefficients: np.ndarray, spread: Spread | None = None) -> None:
        """Record a draw; or with a spread, a Gaussian factor of that mean."""
        state.value[self.name] = coefficients
        if spread is None:
            state.set_factor(self.name, np.maximum(sigmoid(self.latent(state)), SMALLEST))
            return
        state.spread[self.name] = spread
        kept, thinned, _ = bounds(self.latent(state), spread.variance)
        state.set_factor(self.name, *np.maximum([-np.expm1(thinned), np.exp(kept)], SMALLEST))

    def gram(self, weights: np.ndarray) -> np.ndarray:
        """Φᵀ diag(weights) Φ."""
        return (self.features.T * weights[..., None, :]) @ self.features

    def conditional(
        self, scales: np.ndarray, gram: np.ndarray, shift: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients' mean given the marks, and R with covariance RᵀR."""
        factor = np.linalg.cholesky(self._precision(scales, gram))
        flat = factor.reshape(-1, *self._identity.shape)
        root = np.reshape([dtrtri(each, lower=1)[0] for each in flat], factor.shape)
        return (root.mT @ (root @ (scales * shift)[..., None]))[..., 0], root

    def update(self, state: State, count: Array, exposure: Array, with_hypers: bool) -> None:
        """Raise the ELBO over the thinned events and marks, the kernel, and the coefficients."""
        surplus, marks = self._expected_marks(state, count, exposure)
        gram, shift = self.gram(marks), (surplus - marks * self.level) @ self.features
        if with_hypers:
            self.fit_kernel(state, gram, shift)
        scales = self.scales(state)
        mean, root = self.conditional(scales, gram, shift)
        variance = (((root * scales[..., None, :]) @ self.features.T) ** 2).sum(axis=-2)
        log_determinant = 2 * np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(axis=-1)
        divergence = (root**2).sum(axis=(-2, -1)) - log_determinant - len(self._identity)
        state.value[self.name], state.spread[self.name] = mean, Spread(variance, divergence)
        self.set(state, self._newton(state, count, exposure), state.spread[self.name])

    def fit_kernel(self, state: State, gram: np.ndarray, shift: np.ndarray) -> None:
        """A step of each of the kernel's sites, given the basis weights' Gaussian likelihood."""
        for hyper in self.hypers:
            hyper.climb(state, self._evidence(state, hyper.name, gram, shift))

    def seek_mode(self, state: State, count: Array, exposure: Array, with_hypers: bool) -> None:
        """Step towards the mode with nothing augmented, and the kernel by Laplace's method."""
        exact = state.spread[self.name] = Spread(np.zeros(count.shape), np.zeros(self.batch))
        if with_hypers and self.hypers:
            gradient, gram = self._slope_and_curvature(state, count, exposure)
            weights = self.scales(state) * state.value[self.name]
            shift = gradient + (gram @ weights[..., None])[..., 0]
            self.fit_kernel(state, gram, shift)
            state.value[self.name] = weights / self.scales(state)
        self.set(state, self._newton(state, count, exposure), exact)

    def draw(
        self,
        state: State,
        count: Array,
        exposure: Array,
        rng: np.random.Generator,
        with_hypers: bool = False,
    ) -> None:
        """Draw the thinned events, the marks, if asked the kernel's sites, and the coefficients."""
        latent = self.latent(state)
        thinned = rng.poisson(exposure * sigmoid(-latent))
        marks = polya_gamma.draw(np.rint(count) + thinned, latent, rng)
        gram, shift = self.gram(marks), ((count - thinned) / 2 - marks * self.level) @ self.features
        for hyper in self.hypers if with_hypers else ():
            hyper.walk(state, self._evidence(state, hyper.name, gram, shift), rng)
        mean, root = self.conditional(self.scales(state), gram, shift)
        self.set(state, mean + (root.mT @ rng.standard_normal((*mean.shape, 1)))[..., 0])

    def move(self, state: State, count: Array, exposure: Array, rng: np.random.Generator) -> None:
        """The ridge moves. They integrate the scale out, so it must be drawn next."""
        key = f"{self.name} slope"
        if state.adapting or key not in state.tuning:
            # The memory grows with the warm-up, so that one excursion cannot set the metric.
            slope, weight = 1 - state.mean[self.name], 1 / (state.iteration + 2)
            state.tuning[key] = (1 - weight) * state.tuning.get(key, slope) + weight * slope
        names = [self.name, *(hyper.name for hyper in self.hypers)]
        steps = [np.broadcast_to(state.tuned_step(self.name, 0.2), self.batch)]
        steps += [
            np.broadcast_to(state.tuned_step(n, 0.4), np.shape(state.value[n])) for n in names[1:]
        ]
        values, accepted = ridge.move(
            self._wiring.curve(self.name, state.value),
            self._places,
            [state.priors[name] for name in names[1:]],
            self._collapsed(state, count, exposure),
            state.tuning[key],
            steps,
            rng,
        )
        targets = [_HMC_ACCEPTANCE] + [WALK_ACCEPTANCE] * len(self.hypers)
        for name, value, step, rate, target in zip(
            names, values, steps, accepted, targets, strict=True
        ):
            state.value[name] = value
            state.tune(name, step, rate - target)
        self.set(state, values[0])

    def jump(self, state: State, count: Array, exposure: Array, rng: np.random.Generator) -> None:
        """Move the scale and the curve together, if the warm-up found the curve near its top."""
        if self.scale is None or state.tuning[f"{self.name} slope"].min() > _SATURATED_SLOPE:
            return
        key, basis = f"{self.name} jump", self.scales(state)[..., None, :] * self.features
        step, data = state.tuned_step(key, 0.3), self._collapsed(state, count, exposure)
        coefficients, by, accepted = jump(
            basis, self.level, state.value[self.name], data, step, rng
        )
        state.tune(key, step, accepted - WALK_ACCEPTANCE)
        self.set(state, coefficients)
        self.scale.rescale(state, by.reshape(self.scale.shape))

    def bound(self, state: State) -> float:
        """Minus the divergence from the prior."""
        divergence = state.spread[self.name].divergence.sum() + (state.value[self.name] ** 2).sum()
        return float(sum(hyper.bound(state) for hyper in self.hypers) - divergence / 2)

    def _precision(self, scales: np.ndarray, gram: np.ndarray) -> np.ndarray:
        return self._identity + scales[..., :, None] * scales[..., None, :] * gram

    def _expected_marks(self, state: State, count: Array, exposure: Array) -> tuple[Array, Array]:
        """(events − thinned events)/2 and the sum of all their marks, in each cell."""
        _, thinned, tilt = bounds(self.latent(state), state.spread[self.name].variance)
        thinned = exposure * np.exp(thinned)
        return (count - thinned) / 2, polya_gamma.mean(count + thinned, tilt)

    def _evidence(self, state: State, name: str, gram: Array, shift: Array) -> Evidence:
        """The bound as a function of a kernel's site, with the coefficients at their best."""
        size = len(self._identity)

        def evidence(values: np.ndarray) -> np.ndarray:
            widened = values.reshape(len(values), *(values.shape[1:] or (1,) * len(self.batch)))
            scales = self.scales(state, **{name: widened})
            # Bordering the precision with the shift makes one Cholesky factor solve for it too.
            bordered = np.empty((len(values), *self.batch, size + 1, size + 1))
            bordered[..., :size, :size] = self._precision(scales, gram)
            bordered[..., size, :size] = bordered[..., :size, size] = scales * shift
            bordered[..., size, size] = 1e100
            factor = np.linalg.cholesky(bordered)
            diagonal = np.diagonal(factor, axis1=-2, axis2=-1)[..., :size]
            return ((factor[..., size, :size] ** 2) / 2 - np.log(diagonal)).sum(axis=-1)

        return evidence

    def _collapsed(self, state: State, count: Array, exposure: Array) -> CellData:
        """The cell data for a multiplier of the scale, whose prior is the scale's own."""
        shape = rate = np.full(self.batch, _FIXED_SCALE)
        if self.scale:
            (shape, rate, _), value = self.scale.prior(state), state.value[self.scale.name]
            shape, rate = (x.reshape(self.batch) for x in np.broadcast_arrays(shape, rate * value))
        return CellData(count, exposure, shape + count.sum(axis=-1), rate)

    def _slope_and_curvature(
        self, state: State, count: Array, exposure: Array
    ) -> tuple[Array, Array]:
        """Of the bound on the likelihood, in the basis weights, with the scale at its best."""
        data, latent = self._collapsed(state, count, exposure), self.latent(state)
        height = -np.expm1(bounds(latent, state.spread[self.name].variance)[1])
        best = exposure * (data.shape / (data.rate + (exposure * height).sum(axis=-1)))[..., None]
        surplus, marks = self._expected_marks(state, count, best)
        gram = ridge.curvature(self.features, best * height, 1 - height, data.shape)
        return (surplus - marks * latent) @ self.features, gram

    def _newton(self, state: State, count: Array, exposure: Array) -> np.ndarray:
        """A step of the mean with the bound's own curvature and the scale at its best.

        Thinned events make the closed-form step short wherever σ is small; this one is not.
        """
        data, scales = self._collapsed(state, count, exposure), self.scales(state)
        mean, variance = state.value[self.name], state.spread[self.name].variance
        gradient, gram = self._slope_and_curvature(state, count, exposure)
        gradient = scales * gradient - mean
        step = np.linalg.solve(self._precision(scales, gram), gradient[..., None])[..., 0]
        tried = mean + np.multiply.outer(_TRIED_STEPS, step)
        kept, thinned, _ = bounds(self.level + (scales * tried) @ self.features.T, variance)
        gain = data.log_likelihood(kept, -np.expm1(thinned)) - (tried**2).sum(axis=-1) / 2
        return mean + _TRIED_STEPS[gain.argmax(axis=0), None] * step

    def _is_own_scale(self, block: GammaBlock) -> bool:
        rows = int(np.prod(self.batch))
        return (
            block.is_scale
            and list(block.degree) == self.terms
            and np.prod(block.shape) == rows
            and all((b.entries == np.arange(b.shape[0]) % rows).all() for b in block.bindings)
        )
