"""A program's rate and densities as functions of its latent sites, traced once."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import gammaln, xlogy

from contim_ppl.building.curves import Curve, SigmoidCurve, SparseGP
from contim_ppl.building.rate import Rate
from contim_ppl.building.terms import Term
from contim_ppl.inference.tracing import dataflow
from contim_ppl.inference.tracing.program import Program, Run
from contim_ppl.support.arrays import Array

GAMMA_FAMILIES = (dist.Gamma, dist.Exponential)


class Density(NamedTuple):
    """What a site's density is made from.

    Attributes:
        parameters: Shape and rate for the Gamma families; otherwise the distribution's arrays.
        log_prob: None for the families that the engine knows by their parameters. Any other may
            hold arrays that it does not declare, which only its `log_prob` shows.
        bounds: Those of a latent site's support.
        below_zero: At least the prior probability that it is negative; None unless its entries are
            independent real numbers, with a prior that can be taken apart and rebuilt.
    """

    parameters: list[Any]
    log_prob: Any = None
    bounds: Any = None
    below_zero: Any = None


class Graph:
    """All that a program computes, with a `dataflow.Source` for each array.

    Attributes:
        terms: Each term's slots.
        rhythm: The rhythm's curve, or None.
        labels: The events' labels and their probabilities, or None.
        deterministic: The deterministic sites.
        densities: Of every sample site but the events'.
    """

    def __init__(self, program: Program) -> None:
        self._outline = program.outline
        sources = dataflow.trace(lambda sites: _read(program.run(sites)), program.shapes)
        self.terms, self.rhythm, self.labels, self.deterministic, self.densities = sources

    def parents(self, name: str) -> frozenset[str]:
        """The sites that a site's distribution depends on."""
        density = self.densities[name]
        declared = dataflow.sites_of([density.parameters, density.bounds])
        return declared | (dataflow.sites_of(density.log_prob) - {name})

    def rate(self, sites: dict[str, Array]) -> Rate:
        """The program's own rate at one value of its continuous sites, in NumPy."""
        labels = self.labels and self.labels._replace(values=None)
        process = copy.copy(self._outline.process)
        slots, process.rhythm, process.labels = dataflow.evaluate(
            (self.terms, self.rhythm, labels), sites
        )
        both = zip(process.terms, slots, strict=True)
        process.terms = tuple(dataclasses.replace(term, slots=own) for term, own in both)
        return process.rate

    def log_densities(self, sites: dict[str, Array]) -> dict[str, float]:
        """The log density of each site but the events and their labels, up to a constant."""
        names = [n for n in self.densities if not (self.labels and n == self.labels.values.same_as)]
        needed = {n: self.densities[n].log_prob or self.densities[n].parameters for n in names}
        totals = {}
        for name, own in dataflow.evaluate(needed, sites).items():
            if self.densities[name].log_prob is None:
                own = _FORMULAS[type(self._outline.prior(name))](sites[name], *own)
            totals[name] = float(np.sum(own))
        return totals

    def signature(self) -> dataflow.Signature:
        """Equal for two programs, in any two processes, only if they are the same model."""
        # A distribution lists its arrays in an order that differs between processes.
        densities = {
            name: (own.log_prob or own.parameters, own.bounds)
            for name, own in self.densities.items()
        }
        sources = self.terms, self.rhythm, self.labels, self.deterministic, densities
        outline, (text, constants) = self._outline, dataflow.signature(sources)
        specs = [term.spec for term in outline.process.terms], outline.process.rhythm_clock
        families = {name: type(outline.prior(name)).__name__ for name in outline.latent}
        return dataflow.Signature((specs, families, text), constants)


def gamma_parameters(prior: Any) -> list[Array]:
    """Shape and rate of a Gamma or Exponential distribution."""
    return [getattr(prior, "concentration", 1.0), prior.rate]


def _gamma(x: Array, shape: Array, rate: Array) -> Array:
    return shape * np.log(rate) - gammaln(shape) + xlogy(shape - 1, x) - rate * x


# The built-in programs' priors. In NumPy they need neither tracing nor compiling.
_FORMULAS: dict[type, Any] = {
    **dict.fromkeys(GAMMA_FAMILIES, _gamma),
    dist.LogNormal: lambda x, loc, sd: -(((np.log(x) - loc) / sd) ** 2) / 2 - np.log(sd * x),
    dist.Dirichlet: lambda x, concentration: xlogy(concentration - 1, np.maximum(x, 1e-300)),
    SparseGP: lambda x: -(x**2) / 2,  # whitened, so the kernel is no part of its density
}


def _read(run: Run) -> tuple[Any, ...]:
    process = run.process
    return (
        [_slots(term) for term in process.terms],
        _plain(process.rhythm),
        process.labels,
        {name: site["value"] for name, site in run.deterministic.items()},
        {name: _density(run, name) for name in run.sites},
    )


def _slots(term: Term) -> Any:
    return term.slots._replace(curve=_plain(term.slots.curve))


def _plain(curve: Any) -> Any:
    """A curve of a subclass by its values alone, since it may work them out in its own way."""
    is_ours = curve is None or type(curve) is SigmoidCurve
    return curve if is_ours else Curve(curve.clock, curve.values)


def _density(run: Run, name: str) -> Density:
    site, prior = run.sites[name], run.prior(name)
    if run.is_plain(name):
        if type(prior) in GAMMA_FAMILIES:
            return Density(gamma_parameters(prior), below_zero=0.0)
        if type(prior) is dist.LogNormal:
            return Density([prior.loc, prior.scale], below_zero=0.0)
        if type(prior) in (dist.Dirichlet, dist.CategoricalProbs):
            return Density(jax.tree.leaves(prior))
        if type(prior) is SparseGP:
            return Density([])
    is_latent = name in run.latent
    declared = jax.tree.leaves([prior, site["scale"], None if is_latent else site["value"]])
    return Density(
        [leaf for leaf in declared if isinstance(leaf, jax.Array | np.ndarray | int | float)],
        run.log_prob(name),
        jax.tree.leaves(prior.support) if is_latent else None,
        _below_zero(prior, site["value"]) if run.is_plain(name) else None,
    )


def _below_zero(prior: Any, value: Array) -> Array:
    if prior.event_shape or prior.support.is_discrete or isinstance(prior, dist.MaskedDistribution):
        return None
    try:
        jax.tree.map(lambda leaf: leaf, prior).log_prob(value)
    except Exception:  # it worked whole, so something was lost on the way
        return None
    lowest = getattr(prior.support, "lower_bound", -np.inf)
    if not isinstance(lowest, jax.Array) and np.all(np.asarray(lowest) >= 0):
        return 0.0
    try:
        return jnp.where(lowest >= 0, 0.0, prior.cdf(jnp.maximum(0.0, lowest)))
    except Exception:  # no inference needs a cdf, so it may be missing in any way
        return jnp.where(lowest >= 0, 0.0, 1.0)
