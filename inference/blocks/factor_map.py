"""How a program's sites make the factors of its terms."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import gammaln

from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.building.terms import Factors, Slots
from contim_ppl.inference.tracing.dataflow import evaluate
from contim_ppl.inference.tracing.graph import gamma_parameters
from contim_ppl.inference.tracing.plan import RHYTHM, Binding, Plan
from contim_ppl.inference.tracing.program import Run, UnsupportedModelError
from contim_ppl.support.arrays import Array, product

Place = tuple[int, str]  # a term's number and a slot


class Reading(NamedTuple):
    """What the program computes, given its gradient sites, with a leading axis of their draws.

    Attributes:
        rest: For each slot that has one, the factor that is left with closed-form sites at one.
        priors: Shape and rate of each Gamma site, and the distribution of each hyperparameter.
    """

    rest: dict[Place, Array]
    priors: dict[str, Any]


class MeanReading(NamedTuple):
    """A `Reading`, averaged over its draws.

    Attributes:
        rest: Its mean. `geometric` is its geometric mean.
        gamma_priors: The mean shape, rate and log normaliser of each Gamma site's prior.
        priors: As they were read.
    """

    rest: dict[Place, Array]
    geometric: dict[Place, Array]
    gamma_priors: dict[str, tuple[Array, ...]]
    priors: dict[str, Any]


class FactorMap:
    """How sites make factors, and the numbers that the program gives for everything else.

    Attributes:
        places: The slots that each closed-form site feeds.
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
        self.places = {n: [(b.term, b.slot) for b in own] for n, own in plan.bindings.items()}
        self.places |= {n: [(t, "curve") for t in own.terms] for n, own in plan.curves.items()}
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

    def averaged(self, reading: Reading) -> MeanReading:
        """The means of a reading."""
        with np.errstate(divide="ignore"):
            logs = {place: np.log(draws).mean(axis=0) for place, draws in reading.rest.items()}
        gamma_priors = {}
        for name in self.plan.bindings:
            shape, rate = np.broadcast_arrays(
                *(np.moveaxis(p, 0, -1) for p in reading.priors[name])
            )
            normaliser = shape * np.log(rate) - gammaln(shape)
            gamma_priors[name] = tuple(x.mean(axis=-1) for x in (shape, rate, normaliser))
        return MeanReading(
            {place: draws.mean(axis=0) for place, draws in reading.rest.items()},
            {place: np.exp(log) for place, log in logs.items()},
            gamma_priors,
            reading.priors,
        )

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
        sites = [b.gather(values[b.site]) for b in self.bound.get(place, ()) if b.site != skip]
        return product(self.specs[term].expand(slot, rest.get(place)), *sites)

    def factors(self, term: int, values: dict[str, Array], rest: dict[Place, Array]) -> Factors:
        """All of a term's factors."""
        return Slots(*[self.factor((term, slot), values, rest) for slot in Slots._fields])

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
