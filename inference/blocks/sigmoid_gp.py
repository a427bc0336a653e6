"""The block of sigmoid Gaussian processes, conjugate given thinned events and Pólya-Gamma marks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from contim_ppl.distributions import polya_gamma
from contim_ppl.inference.blocks.curve_batch import CellData, CurveBatch
from contim_ppl.inference.blocks.proposals import multiple_proposal
from contim_ppl.inference.blocks.ridge import Cells, hamiltonian, transport
from contim_ppl.inference.blocks.state import SMALLEST, CurveState, State, StepSize
from contim_ppl.support.arrays import Array, sigmoid
from contim_ppl.support.newton import newton_step

_HMC_ACCEPTANCE = 0.8
_MARKS_PERIOD = 4  # sweeps; beside the ridge moves, the draw given the marks adds little
_FREE_WORK = 260_000  # candidates are added until they take about as long as Python's part
_CHEAP = 6  # a block with time for so many candidates moves twice in a sweep
_SCALE = -1  # stands for a place among the kernel's leaves where the scale moves with those


class Bounds(NamedTuple):
    """Lower bounds on E log σ(f) and on log E σ(−f), and the marks' tilt c = √E f²."""

    kept: Array
    thinned: Array
    tilt: Array

    @property
    def height(self) -> Array:
        """The upper bound on E σ(f)."""
        return -np.expm1(self.thinned)


def bounds(latent: Array, variance: Array) -> Bounds:
    """The Jaakkola-Jordan bounds: log σ(±f) ≥ (±E f − c)/2 − log(1 + exp(−c))."""
    tilt = np.sqrt(latent**2 + variance)
    # The first part is (tilt − |latent|)/2, in a form that does not cancel.
    gap = (variance / 2) / (tilt + np.abs(latent) + 1e-300) + np.log1p(np.exp(-tilt))
    kept = np.minimum(latent, 0) - gap
    return Bounds(kept, kept - latent, tilt)


def gram_of(features: Array, weights: Array) -> Array:
    """Φᵀ diag(weights) Φ for each row of weights, where `features` is Φᵀ."""
    weighted = (features * weights[:, None, :]).reshape(-1, features.shape[1])
    return (weighted @ features.T).reshape(len(weights), len(features), -1)


def precision_of(scales: Array, gram: Array) -> Array:
    """I + D·gram·D: the coefficients', if `gram` is the likelihood's in the basis weights."""
    precision = gram * scales[..., :, None]
    precision *= scales[..., None, :]
    np.einsum("...ii->...i", precision)[...] += 1
    return precision


def conditional(scales: Array, gram: Array, shift: Array) -> tuple[Array, Array]:
    """The coefficients' mean under a Gaussian likelihood, and R with covariance RᵀR."""
    root = np.linalg.cholesky(precision_of(scales, gram))
    for each in root:
        dtrtri(each.T, overwrite_c=1)
    return ((root @ (scales * shift)[..., None]).mT @ root)[:, 0], root


class CurveBlock(CurveBatch):
    """A batch of curves with their kernels' sites. Their own scales must be updated next."""

    def init(self, state: State, values: dict[str, Array]) -> State:
        """The sites at these values."""
        kernel = {place: hyper.init(values) for place, hyper in self.hypers.items()}
        step = StepSize(np.full(self.size, 0.25))
        own = CurveState(self.stacked(values), kernel, self.scales(kernel), step, {})
        return self.at(state, own)

    def hyper_logs(self, state: State) -> dict[str, Array]:
        """The logs of the kernels' sites."""
        kernel = state.curves[self.name].kernel
        parts = (hyper.split(kernel[place].log) for place, hyper in self.hypers.items())
        return {name: log for part in parts for name, log in part.items()}

    def at(self, state: State, own: CurveState) -> State:
        """The state with these coefficients, scales and variance, and what follows from them."""
        own = self._completed(own)
        height = sigmoid(own.latent) if own.variance is None else own.bounds.height
        means = self.split(np.maximum(height, SMALLEST))
        return state.with_means(means, curves=state.curves | {self.name: own})

    def geometric_means(self, state: State) -> dict[str, Array]:
        """Each site's bound on exp E log σ(f)."""
        return self.split(np.maximum(np.exp(state.curves[self.name].bounds.kept), SMALLEST))

    def update(self, state: State, data: CellData, with_hypers: bool) -> State:
        """Raise the ELBO over the thinned events and marks, the kernel, and the coefficients."""
        own = state.curves[self.name]
        gram, shift = self._given_marks(*_expected_marks(own.bounds, data.count, data.exposure))
        own = self.update_kernel(state, own, gram, shift) if with_hypers else own
        mean, root = conditional(own.scales, gram, shift)
        at_cells = (root * own.scales[:, None, :]).reshape(-1, root.shape[1]) @ self.features
        at_cells = at_cells.reshape(self.size, root.shape[1], -1)
        diagonal = np.diagonal(root, axis1=1, axis2=2)
        own = own._replace(
            coefficients=mean,
            variance=np.einsum("rbc,rbc->rc", at_cells, at_cells),
            divergence=np.einsum("rab,rab->r", root, root) - (2 * np.log(diagonal) + 1).sum(axis=1),
        )
        own = self._completed(own)
        return self._newton_step(state, own, data, *self._derivatives(own, data))

    def draw(
        self,
        state: State,
        data: CellData,
        rng: np.random.Generator,
        adapting: bool = False,
        ridge_moves: bool = True,
    ) -> State:
        """Move the curves and their kernels' sites, given the counts."""
        own = state.curves[self.name]
        if not ridge_moves or state.iteration % _MARKS_PERIOD == 0:
            own = self.draw_given_marks(state, own, data, rng, adapting, not ridge_moves)
        for _ in range(ridge_moves * (2 if self._candidates() >= _CHEAP else 1)):
            own, by = self.move_along_ridge(state, own, data, rng, adapting)
            data = data._replace(exposure=data.exposure * by[:, None], rate=data.rate * by)
        return self.at(state, own)

    def draw_given_marks(
        self,
        state: State,
        own: CurveState,
        data: CellData,
        rng: np.random.Generator,
        adapting: bool = False,
        with_hypers: bool = False,
    ) -> CurveState:
        """Draw the thinned events, the marks, if asked the kernel's sites, and the coefficients."""
        thinned = rng.poisson(data.exposure * sigmoid(-own.latent))
        marks = polya_gamma.draw(np.rint(data.count) + thinned, own.latent, rng)
        gram, shift = self._given_marks((data.count - thinned) / 2, marks)

        def evidence(scales: Array, _: Array) -> Array:
            return _marginal_likelihood(gram, shift, scales[:-1])

        for places in self._together(with_scale=False) if with_hypers else ():
            own, *_ = self._move_kernel(state, own, data, places, evidence, rng, adapting)
        mean, root = conditional(own.scales, gram, shift)
        noise = rng.standard_normal((self.size, 1, mean.shape[1]))
        return own._replace(coefficients=mean + (noise @ root)[:, 0])

    def move_along_ridge(
        self,
        state: State,
        own: CurveState,
        data: CellData,
        rng: np.random.Generator,
        adapting: bool = False,
    ) -> tuple[CurveState, Array]:
        """The moves of `ridge`. Also returns what each curve's own scale has been multiplied by."""
        carried, rows, total = [], np.arange(self.size), np.ones(self.size)

        def cells() -> Cells:
            return Cells(self.features, self.level, data.count, data.exposure * total[:, None])

        def evidence(scales: Array, multipliers: Array) -> Array:
            carried.append(transport(cells(), scales, multipliers, own.coefficients))
            return carried[-1].log_density

        # The scale moves in the last group alone, so the data hold until then.
        for places in self._together(with_scale=bool(self.own_scales)) or [()]:
            own, chosen, total = self._move_kernel(
                state, own, data, places, evidence, rng, adapting
            )
            own = own._replace(coefficients=carried[-1].coefficients[chosen, rows])
        start = own.scales, own.coefficients, carried[-1].factor[chosen, rows]
        coefficients, acceptance = hamiltonian(cells(), *start, own.leapfrog.size, rng)
        step = own.leapfrog.adapted(acceptance - _HMC_ACCEPTANCE) if adapting else own.leapfrog
        return own._replace(coefficients=coefficients, leapfrog=step), total

    def update_kernel(self, state: State, own: CurveState, gram: Array, shift: Array) -> CurveState:
        """A step of each of the kernel's sites, given the basis weights' Gaussian likelihood."""
        for place, hyper in self.hypers.items():
            evidence = partial(self._evidence, own, place, gram, shift)
            new = hyper.update(state, own.kernel[place], evidence)
            own = own._replace(kernel=own.kernel | {place: new})
        return own._replace(scales=self.scales(own.kernel))

    def seek_mode(self, state: State, data: CellData, with_hypers: bool) -> State:
        """Step towards the mode with nothing augmented, and the kernel by Laplace's method."""
        own = state.curves[self.name]
        own = self._completed(own._replace(variance=0 * own.latent, divergence=0 * own.divergence))
        gradient, gram = self._derivatives(own, data)
        if with_hypers and self.hypers:
            weights = own.scales * own.coefficients
            own = self.update_kernel(state, own, gram, gradient + np.vecdot(gram, weights[:, None]))
            own = own._replace(coefficients=weights / own.scales)
        return self._newton_step(state, own, data, gradient, gram)

    def bound(self, state: State) -> float:
        """Minus the divergence from the prior."""
        own = state.curves[self.name]
        priors = sum(
            h.log_prior(state, own.kernel[place].log).sum() for place, h in self.hypers.items()
        )
        return float(priors - (own.divergence.sum() + (own.coefficients**2).sum()) / 2)

    def _completed(self, own: CurveState) -> CurveState:
        latent = self.level + (own.scales * own.coefficients) @ self.features
        return own._replace(
            latent=latent, bounds=None if own.variance is None else bounds(latent, own.variance)
        )

    def _given_marks(self, surplus: Array, marks: Array) -> tuple[Array, Array]:
        """The precision and shift of the basis weights' likelihood."""
        return gram_of(self.features, marks), (surplus - marks * self.level) @ self.features.T

    def _evidence(
        self, own: CurveState, place: int, gram: Array, shift: Array, logs: Array
    ) -> Array:
        scales = self.scales(own.kernel, {place: logs})
        return self.by_entry(place, _marginal_likelihood(gram, shift, scales))

    def _candidates(self) -> int:
        basis, cells = self.features.shape
        return min(max(_FREE_WORK // (self.size * basis * (cells + 8 * basis)), 3), 16)

    def _together(self, with_scale: bool) -> list[tuple[int, ...]]:
        """The places of the sites that rows share, and of those that each row has for itself."""
        shared = tuple(place for place, owner in self.owners.items() if owner[-1] < self.size - 1)
        own = tuple(place for place in self.owners if place not in shared) + (_SCALE,) * with_scale
        return [places for places in (shared, own) if places]

    def _move_kernel(
        self,
        state: State,
        own: CurveState,
        data: CellData,
        places: tuple[int, ...],
        evidence: Callable[[Array, Array], Array],
        rng: np.random.Generator,
        adapting: bool,
    ) -> tuple[CurveState, Array, Array]:
        """One step of some sites under `evidence(scales, multipliers of the exposures)`.

        Also returns the candidate and the multiplier that each row has chosen.
        """
        sites, rows = [place for place in places if place != _SCALE], np.arange(self.size)
        found: list[Array] = []
        columns = [own.kernel[place].log for place in sites]
        if _SCALE in places:  # about −log mean σ, which stays put as the node weights trade with it
            columns.append(np.log((data.exposure.sum(axis=1) + data.rate) / data.shape))

        def density(tried: Array) -> Array:
            logs = {place: tried[..., index] for index, place in enumerate(sites)}
            growth, prior = np.zeros((len(tried), self.size)), 0.0
            if _SCALE in places:
                growth = tried[..., -1] - columns[-1]
                prior = (data.shape * growth - data.rate * np.exp(growth))[:-1]
            found[:] = self.scales(own.kernel, logs) + np.zeros((len(tried), 1, 1)), np.exp(growth)
            total = evidence(*found) + prior
            priors = sum(self.hypers[place].log_prior(state, logs[place][:-1]) for place in sites)
            return (self.by_entry(sites[0], total) if sites else total) + priors

        points = np.reshape(columns, (len(columns), -1 if columns else self.size)).T
        proposal = own.proposals.get(places)
        step = multiple_proposal(points, proposal, density, rng, adapting, self._candidates())
        chosen = step.chosen[self.owners[sites[0]]] if sites else step.chosen
        moved = {
            p: own.kernel[p]._replace(log=x) for p, x in zip(sites, step.points.T, strict=False)
        }
        proposals, scales = own.proposals | {places: step.proposal}, found[0][chosen, rows]
        own = own._replace(kernel=own.kernel | moved, scales=scales, proposals=proposals)
        return own, chosen, found[1][chosen, rows]

    def _derivatives(self, own: CurveState, data: CellData) -> tuple[Array, Array]:
        """Gradient and curvature of the bound in the basis weights, with the scale at its best."""
        height = own.bounds.height
        best = (
            data.exposure * (data.shape / (data.rate + np.vecdot(data.exposure, height)))[:, None]
        )
        surplus, marks = _expected_marks(own.bounds, data.count, best)
        # The Fisher information, less what a free scale takes of it.
        slopes = best * height * (1 - height)
        cross = slopes @ self.features.T / np.sqrt(data.shape)[:, None]
        gram = gram_of(self.features, slopes * (1 - height)) - cross[:, :, None] * cross[:, None]
        return (surplus - marks * own.latent) @ self.features.T, gram

    def _newton_step(
        self, state: State, own: CurveState, data: CellData, gradient: Array, gram: Array
    ) -> State:
        """Thinned events make the closed-form step short wherever σ is small; this one is not."""

        def objective(points: Array, known: Bounds | None = None) -> Array:
            known = known or bounds(
                self.level + (own.scales * points) @ self.features, own.variance
            )
            return data.log_likelihood(known.kept, known.height) - np.vecdot(points, points) / 2

        mean, precision = own.coefficients, precision_of(own.scales, gram)
        value, gradient = objective(mean, own.bounds), own.scales * gradient - mean
        mean = newton_step(objective, mean, value, gradient, precision)
        return self.at(state, own._replace(coefficients=mean))


def _marginal_likelihood(gram: Array, shift: Array, scales: Array) -> Array:
    """|L⁻¹D·shift|²/2 − log det L, for each of some D on a leading axis."""
    size = shift.shape[1]
    # Bordering the precision with the shift makes one Cholesky factor solve for it too.
    bordered = np.full((len(shift), size + 1, size + 1), 1e100)
    bordered[:, :size, :size], bordered[:, size, :size], bordered[:, :size, size] = (
        gram,
        shift,
        shift,
    )
    scales = np.concatenate([scales, np.ones((*scales.shape[:2], 1))], axis=2)
    factor = np.linalg.cholesky(precision_of(scales, bordered))
    diagonal = np.diagonal(factor, axis1=2, axis2=3)[..., :size]
    return (factor[..., size, :size] ** 2 / 2 - np.log(diagonal)).sum(axis=2)


def _expected_marks(known: Bounds, count: Array, exposure: Array) -> tuple[Array, Array]:
    """(events − thinned events)/2 and the sum of all their marks, in each cell."""
    thinned = exposure * np.exp(known.thinned)
    return (count - thinned) / 2, polya_gamma.mean(count + thinned, known.tilt)
