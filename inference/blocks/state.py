"""One chain's draw, or a variational distribution. Nothing here is ever changed in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Factors
from contim_ppl.inference.blocks.factor_map import FactorMap, MeanReading
from contim_ppl.inference.tracing.plan import RHYTHM
from contim_ppl.likelihood.exposure import TermExposure
from contim_ppl.support.arrays import Array, product

SMALLEST = 1e-100  # keeps products of weights clear of underflow


class Lazy:
    """A function's result, worked out when it is first asked for."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call: Any = function, arguments

    def __call__(self) -> Any:
        if call := self._call:
            self._result, self._call = call[0](*call[1]), None
        return self._result


class StepSize(NamedTuple):
    """A move's step size, and how often it has been adapted."""

    size: Array
    updates: int = 0

    def adapted(self, excess: Array) -> "StepSize":
        """A Robbins-Monro step on the log size, by the acceptance rate's excess over its target."""
        size = self.size * np.exp(excess * (2 / (self.updates + 4) ** 0.6))
        return StepSize(np.minimum(np.maximum(size, 1e-4), 4), self.updates + 1)


class Proposal(NamedTuple):
    """For each of some points: the step β, and the mean μ and the covariance root·rootᵀ."""

    step: StepSize
    mean: Array
    root: Array
    whitening: Array  # the inverse of the root


class HyperState(NamedTuple):
    """The entries of some positive hyperparameters, end to end.

    Attributes:
        log: Their logs.
        expansion: Under `vi`, some logs near those, and the evidence's slope and curvature there.
    """

    log: Array
    expansion: tuple[Array, Array, Array]


class GammaState(NamedTuple):
    """What a Gamma site has besides its mean, which is in `State.mean`.

    Attributes:
        shape: That of its variational factor; None in a draw.
        logs: Its mean log, and the digamma of that shape. They can cost as much as the pass.
        hyper: Its prior's parameter, if that has a collapsed update.
        proposal: The sampler's, for that parameter.
    """

    shape: Array
    logs: Lazy
    hyper: HyperState | None
    proposal: Proposal | None = None


class CurveState(NamedTuple):
    """Some sigmoid Gaussian processes, one in each row.

    Attributes:
        coefficients: The draw or the mean, shape (curves, basis).
        kernel: The kernel's sites, by their place among its leaves.
        scales: The prior standard deviation of each basis function's weight, given those.
        leapfrog: Each curve's step in Hamiltonian Monte Carlo.
        proposals: The sampler's, by the places of the sites that they move together.
        latent: The process f at the cells, shape (curves, cells).
        variance: Its variance under `vi`; None in a draw.
        divergence: Under `vi`, E|u − Eu|² − log det Cov u − basis, for the coefficients u.
        bounds: Under `vi`, what `sigmoid_gp.bounds` makes of f.
    """

    coefficients: Array
    kernel: dict[int, HyperState]
    scales: Array
    leapfrog: StepSize
    proposals: dict[tuple[int, ...], Proposal | None]
    latent: Array = None
    variance: Array = None
    divergence: Array = None
    bounds: Any = None


class LabelState(NamedTuple):
    """The events' latent labels.

    Attributes:
        labels: Each event's label probabilities, one-hot in a draw.
        children: For each direction, the replies allocated to each possible parent.
        probs: The draw or the mean of the probabilities that labels are drawn from.
        counts: How many events drew each label from those.
        concentration: Of their variational factor, if they are a site.
    """

    labels: Array
    children: tuple[Array, ...]
    probs: Array
    counts: Array = None
    concentration: Array = None


class GradientState(NamedTuple):
    """The gradient sites.

    Attributes:
        point: The draw or the mean of their unconstrained vector.
        deviation: Its standard deviations under `vi`; None in a draw.
        log_density: The mean of that of the gradient and observed sites.
        sites: Their mean values.
        nuts: The sampler's own state.
        divergences: How many of its transitions have diverged since warm-up.
    """

    point: Array
    deviation: Array = None
    log_density: float = 0.0
    sites: dict[str, Array] | None = None
    nuts: Any = None
    divergences: int = 0


class TermState(NamedTuple):
    """A term's mean factors, with the two products that its exposures are made from.

    Attributes:
        labels: The weights of a labelled excitation's rows.
        cells: The exposure of scale × curve, shape (K, cells).
        unit_load: Each row's integral of the curve, shape (rows, K).
    """

    exposure: TermExposure
    factors: Factors
    labels: Array
    cells: Lazy
    unit_load: Lazy

    @classmethod
    def of(cls, exposure: TermExposure, factors: Factors, labels: Array = None) -> "TermState":
        """The state of a term with these factors."""
        cells = Lazy(exposure.of_cells, factors, labels)
        return cls(exposure, factors, labels, cells, Lazy(exposure.unit_load, factors.curve))

    def with_factor(self, slot: str, value: Array) -> "TermState":
        """The state with one factor replaced. It keeps the products that do not depend on that."""
        new = TermState.of(self.exposure, self.factors._replace(**{slot: value}), self.labels)
        cells = self.cells if slot in ("scale", "curve") else new.cells
        return TermState(*new[:3], cells, new.unit_load if slot == "curve" else self.unit_load)

    def load(self) -> Array:
        """Each row's integral of scale × curve, shape (rows, K)."""
        return self.unit_load() * self.factors.scale

    def scale_exposure(self) -> Array:
        """Each component's expected number of events at a scale of one."""
        return product(self.cells(), self.factors.curve).sum(axis=1)

    def expected(self) -> Array:
        """Each component's expected number of events."""
        return self.factors.scale * self.scale_exposure()


class State(NamedTuple):
    """The states of all blocks, and the factors that they make.

    Attributes:
        reading: What the program computes from the gradient sites.
        mean: The draw or mean of each Gamma site, and of each curve site's values at its cells.
        terms: Follow from those two.
        weights: By site. `curves` are by their block's first site.
        iteration: How many sweeps led here.
    """

    factor_map: FactorMap
    reading: MeanReading
    mean: dict[str, Array]
    terms: tuple[TermState, ...]
    weights: dict[str, GammaState]
    curves: dict[str, CurveState]
    labels: LabelState | None = None
    gradient: GradientState | None = None
    iteration: int = 0

    def with_means(self, changed: dict[str, Array], **fields: Any) -> "State":
        """The state with some sites' means, and any other fields, replaced."""
        mean, terms = self.mean | changed, list(self.terms)
        for name in changed if terms else ():
            for term, slot in self.factor_map.places[name]:
                if term != RHYTHM:
                    factor = self.factor_map.factor((term, slot), mean, self.reading.rest)
                    terms[term] = terms[term].with_factor(slot, factor)
        return self._replace(mean=mean, terms=tuple(terms), **fields)

    def with_terms(self, exposures: list[TermExposure] | None = None) -> "State":
        """The state with its terms made anew, from their present exposures or others."""
        terms = []
        for term, exposure in enumerate(exposures or [own.exposure for own in self.terms]):
            is_labelled = self.labels and exposure.spec.labelled and exposure.spec.relation
            labels = self.labels.labels if self.labels and is_labelled else None
            factors = self.factor_map.factors(term, self.mean, self.reading.rest)
            terms.append(TermState.of(exposure, factors, labels))
        return self._replace(terms=tuple(terms))

    def rhythm(self) -> Array:
        """The rhythm's mean in each of its cells; None if there is none."""
        return self.factor_map.factor((RHYTHM, "curve"), self.mean, self.reading.rest)

    def rate(self) -> Rate:
        """All factors at their means."""
        specs, clock = self.factor_map.specs, self.factor_map.rhythm_clock
        factors = tuple(term.factors for term in self.terms)
        return Rate(specs, factors, clock, self.rhythm(), self.labels and self.labels.probs)
