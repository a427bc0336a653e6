"""The current values of all sites, and the factors that they make."""

import copy
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import digamma, gammaln

from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Factors, Slots
from contim_ppl.inference.tracing.dataflow import evaluate
from contim_ppl.inference.tracing.graph import gamma_parameters
from contim_ppl.inference.tracing.plan import RHYTHM, Binding, Plan
from contim_ppl.inference.tracing.program import Run, UnsupportedModelError
from contim_ppl.likelihood.exposure import TermExposure
from contim_ppl.support.arrays import Array, product

Place = tuple[int, str]  # a term's number and a slot
SMALLEST = 1e-100  # keeps products of weights clear of underflow
_LOWEST_LOG = np.log(SMALLEST)


class Reading(NamedTuple):
    """What the program computes, given its gradient sites, with a leading axis of their draws.

    Attributes:
        rest: For each slot that has one, the factor that is left with closed-form sites at one.
        priors: Shape and rate of each Gamma site, and the distribution of each hyperparameter.
    """

    rest: dict[Place, Array]
    priors: dict[str, Any]


class Wiring:
    """How sites make factors, and the numbers that the program gives for everything else.

    Attributes:
        typical: A typical value of each site under its prior.
        curves: Each Pólya-Gamma site's curve, at typical values.
        label_prior: The labels' probabilities, or their Dirichlet concentration.
        constant: The log density of the given sites, unless the gradient block counts it. One
            that is infinite is left out, since it changes no posterior.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.specs, process = plan, plan.specs, plan.program.outline.process
        self.rhythm_clock = process.rhythm_clock
        self.ones = {name: np.ones(plan.shapes[name]) for name in plan.bindings}
        self.bound: dict[Place, list[Binding]] = {}
        for binding in (binding for own in plan.bindings.values() for binding in own):
            self.bound.setdefault((binding.term, binding.slot), []).append(binding)
        self.curve_of = {term: name for name, site in plan.curves.items() for term in site.terms}
        small = [name for name in plan.shapes if name not in (plan.labels, *plan.bindings)]

        def read(run: Run) -> tuple[Any, ...]:
            curves = {name: _curve(run, site.terms[0]) for name, site in plan.curves.items()}
            label_prior = None
            if plan.labels:
                given = run.process.labels.probs, run.prior(plan.labels).probs  # type: ignore[union-attr]
                label_prior = (
                    (run.prior(plan.label_probs).concentration,) if plan.label_probs else given
                )
            return {n: run.sites[n]["value"] for n in small}, curves, label_prior, self.read(run)

        self.typical, self.curves, label_prior, reading = plan.program.evaluate(read, self.ones)
        self.reading = jax.tree.map(lambda leaf: leaf[None], reading)
        self.label_prior = label_prior and label_prior[0].ravel()
        if label_prior and not np.allclose(label_prior[0], label_prior[-1]):
            raise UnsupportedModelError(
                f"Site {plan.labels!r} and Labels(values, probs) must have the same probabilities."
            )
        self._check_numbers(reading)
        densities = {} if plan.gradient else plan.graph.densities
        given = evaluate([d.log_prob for n, d in densities.items() if n not in plan.shapes], {})
        self.constant = float(sum(filter(np.isfinite, given)))

    def read(self, run: Run) -> Reading:
        """The reading of one run in which the Gamma sites are `ones`."""
        rest = {}
        for term, slot in self.plan.other_slots:
            if slot == "curve":
                rest[term, slot] = _curve(run, term).values
            else:
                rest[term, slot] = getattr(run.process.terms[term].slots, slot)
        priors = {name: gamma_parameters(run.prior(name)) for name in self.plan.bindings}
        return Reading(rest, priors | {name: run.prior(name) for name in self.plan.hypers})

    def curve(self, name: str, values: dict[str, Array]) -> SigmoidCurve:
        """A Pólya-Gamma site's curve at these values of it and of its kernel's sites."""
        template, (leaves, structure) = self.curves[name], self._kernels[name]
        hypers = self.plan.curves[name].hypers
        leaves = [values[hypers[i]] if i in hypers else leaf for i, leaf in enumerate(leaves)]
        return SigmoidCurve(
            template.clock, structure.unflatten(leaves), values[name], template.mean
        )

    def factor(
        self, place: Place, values: dict[str, Array], rest: dict[Place, Array], skip: str = ""
    ) -> Array:
        """One factor, from the Gamma sites' values, the curves' cell values and the rest."""
        term, slot = place
        if slot == "curve":
            curve = values[self.curve_of[term]] if term in self.curve_of else rest.get(place)
            if term == RHYTHM:
                return None if curve is None else curve.reshape(-1)
            return self.specs[term].expand(slot, curve)
        sites = (b.spread(values[b.site]) for b in self.bound.get(place, ()) if b.site != skip)
        return product(self.specs[term].expand(slot, rest.get(place)), *sites)

    def factors(self, term: int, values: dict[str, Array], rest: dict[Place, Array]) -> Factors:
        """All of a term's factors."""
        return Slots(*(self.factor((term, slot), values, rest) for slot in Slots._fields))

    @cached_property
    def _kernels(self) -> dict[str, Any]:
        return {name: jax.tree.flatten(curve.kernel) for name, curve in self.curves.items()}

    def _check_numbers(self, reading: Reading) -> None:
        for (term, slot), value in reading.rest.items():
            if not (np.isfinite(value) & (value >= 0)).all():
                owner = "the rhythm" if term == RHYTHM else f"term {self.specs[term].name!r}"
                raise ValueError(f"The {slot} of {owner} is negative, infinite or NaN.")
        positive = {name: reading.priors[name] for name in self.plan.bindings}
        positive |= {name: [self.typical[name]] for name in self.plan.hypers}
        positive |= {name: leaves for name, (leaves, _) in self._kernels.items()}
        for name, values in positive.items():
            if not all((np.isfinite(value) & (value > 0)).all() for value in values):
                raise ValueError(f"The parameters of site {name!r} must be positive and finite.")


def _curve(run: Run, term: int) -> Any:
    return run.process.rhythm if term == RHYTHM else run.process.terms[term].slots.curve


class State:
    """One chain's draw, or a variational distribution. Arrays are replaced, never changed.

    Attributes:
        value: Each site's draw or mean.
        spread: Under `vi`, the rest of each site's variational factor.
        mean: What each Gamma or curve site gives the rate's integral.
        geometric: What each site but the Gamma ones gives the events' log rates, exponentiated.
        labels: Each event's label probabilities, one-hot in a draw.
        label_counts: How many events drew each label from the label probabilities.
        children: For each direction, the replies allocated to each possible parent.
        tangents: Under `vi`, each hyperparameter's log, and its evidence's slope and bend there.
        tuning: The sampler's step sizes and metrics.
        scales: Each curve's prior scales, with the kernel sites that they were worked out from.
        adapting: Whether those may still change.
        divergences: How many transitions of NUTS have diverged since then.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.iteration, self.adapting = wiring, 0, False
        self.divergences = 0
        self.value: dict[str, Array] = dict(wiring.typical)
        self.spread: dict[str, Any] = {}
        self.mean: dict[str, Array] = {}
        self.geometric: dict[str, Array] = {}
        self.tangents: dict[str, tuple[Array, Array, Array]] = {}
        self.tuning: dict[str, Any] = {}
        self.scales: dict[str, tuple[list[Array], Array]] = {}
        self.labels: Array = None
        self.label_counts: Array = None
        self.children: tuple[Array, ...] = ()
        self.exposures: list[TermExposure] = []
        self._cells: dict[int, Array] = {}
        self._factors: dict[int, Factors] = {}
        self._logs: dict[str, tuple[Array, Array]] = {}
        self.set_reading(wiring.reading)

    def copy(self) -> "State":
        """A snapshot."""
        other = copy.copy(self)
        vars(other).update({n: dict(own) for n, own in vars(self).items() if isinstance(own, dict)})
        return other

    def set_factor(self, name: str, mean: Array, geometric: Array = None) -> None:
        """Record what a site now gives the rate."""
        plan, self.mean[name] = self.wiring.plan, mean
        self._logs.pop(name, None)
        if name not in plan.bindings:
            self.geometric[name] = mean if geometric is None else geometric
        for term in plan.curves[name].terms if name in plan.curves else ():
            self._factors.pop(term, None)
        for binding in plan.bindings.get(name, ()):
            self._factors.pop(binding.term, None)
            if binding.slot != "scale":
                self._cells.pop(binding.term, None)

    def logs(self, name: str) -> tuple[Array, Array]:
        """A Gamma site's mean log and, unless it is a draw, the digamma of its shape.

        They are worked out when asked for: on a sparse network they cost as much as the pass.
        """
        if name not in self._logs:
            mean, shape = self.mean[name], self.spread.get(name)
            psi = None if shape is None else digamma(shape)
            self._logs[name] = np.log(mean) if psi is None else psi + np.log(mean / shape), psi
        return self._logs[name]

    def set_reading(self, reading: Reading) -> None:
        """Record what the program computes from the gradient sites, averaged over their draws."""
        self.priors = reading.priors
        self.rest = {place: draws.mean(axis=0) for place, draws in reading.rest.items()}
        with np.errstate(divide="ignore"):
            self.rest_geometric = {
                place: np.exp(np.log(draws).mean(axis=0)) for place, draws in reading.rest.items()
            }
        self.gamma_priors = {}
        for name in self.wiring.plan.bindings:
            shape, rate = np.broadcast_arrays(
                *(np.moveaxis(p, 0, -1) for p in reading.priors[name])
            )
            normaliser = shape * np.log(rate) - gammaln(shape)
            self.gamma_priors[name] = tuple(x.mean(axis=-1) for x in (shape, rate, normaliser))
        self._cells, self._factors = {}, {}

    def set_exposures(self, exposures: list[TermExposure]) -> None:
        """Record the terms' exposures under the present rhythm."""
        self.exposures, self._cells = exposures, {}

    def set_labels(self, labels: Array, term: int) -> None:
        """Record the labels, which are the weights of the labelled excitation's rows."""
        self.labels = labels
        self._cells.pop(term, None)

    def factors(self, term: int) -> Factors:
        """A term's factors at their means."""
        if term not in self._factors:
            self._factors[term] = self.wiring.factors(term, self.mean, self.rest)
        return self._factors[term]

    def rate(self, geometric: bool = False) -> Rate:
        """All factors, at their means or their geometric means."""
        wiring, plan = self.wiring, self.wiring.plan
        values, rest = self.mean, self.rest
        if geometric:
            logs = {name: np.maximum(self.logs(name)[0], _LOWEST_LOG) for name in plan.bindings}
            values = self.geometric | {name: np.exp(log) for name, log in logs.items()}
            rest = self.rest_geometric
        return Rate(
            wiring.specs,
            tuple(wiring.factors(term, values, rest) for term in range(len(wiring.specs))),
            wiring.rhythm_clock,
            wiring.factor((RHYTHM, "curve"), values, rest),
            values[plan.label_probs] if plan.label_probs else wiring.label_prior,
        )

    def row_weights(self, term: int) -> Array:
        """The weights of a term's rows, shape (rows, K)."""
        spec = self.wiring.specs[term]
        if spec.labelled and spec.relation:
            return self.labels
        return self.exposures[term].pairs.weights(self.factors(term))

    def cells(self, term: int) -> Array:
        """The exposure of a term's scale × curve, shape (K, cells)."""
        if term not in self._cells:
            self._cells[term] = self.exposures[term].of_cells(None, self.row_weights(term))  # type: ignore[arg-type]
        return self._cells[term]

    def expected(self, term: int) -> Array:
        """Each component's expected number of events."""
        factors = self.factors(term)
        return factors.scale * product(self.cells(term), factors.curve).sum(axis=1)

    def tuned_step(self, name: str, start: float) -> Array:
        """A move's present step size."""
        return self.tuning.get(name, (start, 0))[0]

    def tune(self, name: str, step: Array, error: Array) -> None:
        """While adapting, grow a step by its acceptance rate's excess, by less and less."""
        if self.adapting:
            times = self.tuning.get(name, (step, 0))[1] + 1
            self.tuning[name] = (
                np.clip(step * np.exp(error * 2 / (times + 3) ** 0.6), 1e-4, 4),
                times,
            )
