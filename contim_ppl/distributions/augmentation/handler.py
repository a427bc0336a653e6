"""`augment`: any program's likelihood as the paper's augmented joint."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.building.rate import Rate
from contim_ppl.distributions.augmentation.distributions import MarkedPoisson, PolyaGamma
from contim_ppl.distributions.process import EdgeProcess, window_of
from contim_ppl.likelihood.event_pass import heights
from contim_ppl.support.arrays import Array


class augment(Messenger):
    """A handler that gives an observed `EdgeProcess` the latent sites that make it conjugate.

    `cp.augment(model)` is a program with the same arguments and these further sites:

    | site | shape | what it is |
    |---|---|---|
    | `cause` | (events,) | each scored event's component, counting through all terms in order |
    | `lag_cell` | (events,) | the cell of its parent's lag; 0 for a background event |
    | `{term}_marks` | (K, cells) | the summed PG(1, 0) marks of the events in each cell |
    | `{term}_thinned` | (K, cells, 2) | the number of thinned events, and their summed marks |

    The last two exist for each term with a sigmoid curve. All are drawn as if σ were 1, and the
    observed site weighs them by exp(f/2 − ωf²/2)/2 for each event, with −f for a thinned one.
    So its density, averaged over them, is the likelihood. A rhythm stays in the rate as it is.

    It serves `log_density`, `Predictive` and samplers of your own. `vi` and `gibbs` take the plain
    program and augment it themselves.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "sample" or not isinstance(msg["fn"], EdgeProcess):
            return
        if msg["value"] is None or not len(msg["value"]):
            raise ValueError(f"Site {msg['name']!r} has no events to augment. Give obs=events.")
        msg["fn"] = _Weight(_Augmentation(msg["fn"], msg["value"]).sample_latents())


class _Weight(dist.Distribution):
    """The events' density given the latent sites, which is known for the observed events alone."""

    support = constraints.dependent
    pytree_data_fields = ("log_weight",)

    def __init__(self, log_weight: Array) -> None:
        self.log_weight = log_weight
        super().__init__(validate_args=False)

    def log_prob(self, value: Any) -> Array:
        return self.log_weight


class _Augmentation:
    """A process on its events, with each sigmoid curve set apart from the rate before thinning."""

    def __init__(self, process: EdgeProcess, value: Any) -> None:
        rate, self.events = jax.tree.map(jnp.asarray, process.rate), process.as_edges(value)
        if rate.rhythm is not None and rate.rhythm.dtype != np.float64:
            process.log_prob(value)  # refuses, and says why
        self.window = window_of(self.events, rate.specs, rate.rhythm_clock)
        self.latents = {
            number: term.spec.expand("curve", term.slots.curve.latent)
            for number, term in enumerate(process.terms)
            if isinstance(term.slots.curve, SigmoidCurve)
        }
        self.rate = _with_curves(rate, {n: jnp.ones_like(f) for n, f in self.latents.items()})
        self.labels: Array = process.labels and jax.nn.one_hot(
            jnp.asarray(process.labels.values)[self.window.rows], len(rate.label_probs)
        )

    def sample_latents(self) -> Array:
        """Sample the latent sites, and return the log density of the events given them."""
        rate, window, timeline = self.rate, self.window, self.events.timeline
        rates = self._rates(rate)
        with numpyro.plate("scored_event", len(rates)):
            cause = numpyro.sample("cause", _in_proportion(rates))
            lag_cell = numpyro.sample("lag_cell", _in_proportion(self._by_lag_cell(cause)))
        total = jnp.log(rates.sum(axis=1) * rate.rhythm_at(window.points.t, timeline)).sum()
        exposures = window.plain if rate.rhythm is None else window.exposures.under(rate.rhythm)
        first = np.cumsum([0, *(spec.components for spec in rate.specs)])
        for term, (spec, factors) in enumerate(zip(rate.specs, rate.factors, strict=True)):
            weights = self.labels if term == rate.labelled_reply else None
            if term not in self.latents or spec.clock is None:
                total -= exposures[term].expected(factors, weights).sum()
                continue
            latent = self.latents[term]
            cell = lag_cell if spec.relation else spec.clock.cell_at(window.points.t, timeline)
            chosen = jax.nn.one_hot(cause - first[term], spec.components)
            count = jax.ops.segment_sum(chosen, cell, spec.clock.size).T
            exposure = factors.scale[:, None] * exposures[term].of_cells(factors, weights)
            marks = numpyro.sample(f"{spec.name}_marks", PolyaGamma(count).to_event())
            thinned = numpyro.sample(
                f"{spec.name}_thinned", MarkedPoisson(jnp.maximum(exposure, 0)).to_event()
            )
            total += _log_weight(count, marks, latent)
            total += _log_weight(thinned[..., 0], thinned[..., 1], -latent)
        return total

    def _rates(self, rate: Rate) -> Array:
        """Each event's rate from each component, with its label, relative to that label's prior."""
        window, reply = self.window, rate.labelled_reply
        whole = window.event_pass.rates(rate.unlabelled(rate.factors))
        if reply is None:
            return whole
        source = rate.label_source(window.event_pass.slices)
        whole = whole.at[:, source].multiply(self.labels[window.risk.scored] / rate.label_probs)
        kernels = heights(rate.specs[reply], rate.factors[reply])
        ones = np.ones((1, kernels.shape[1]))
        parents = jax.vmap(
            lambda own: window.parents.run_totals(own[:, None], ones, False)[1], 1, 1
        )
        parts = [whole[:, part] for part in window.event_pass.slices]
        parts.insert(reply, window.parents.rates_by_label(parents(self.labels), kernels))
        return jnp.concatenate(parts, axis=1)

    def _by_lag_cell(self, cause: Array) -> Array:
        """The rate of each event's cause from each lag cell; a background's is all in cell 0."""
        rate = self.rate
        sizes = {n: s.clock.size for n, s in enumerate(rate.specs) if s.relation and s.clock}
        is_lagged = np.repeat(
            [spec.relation is not None for spec in rate.specs], [s.components for s in rate.specs]
        )

        def one(cell: Array) -> Array:
            curves = {n: rate.factors[n].curve * (np.arange(c) == cell) for n, c in sizes.items()}
            rates = self._rates(_with_curves(rate, curves)) * (is_lagged | (cell == 0))
            return jnp.take_along_axis(rates, cause[:, None], axis=1)[:, 0]

        return jax.lax.map(one, np.arange(max(sizes.values(), default=1))).T


def _with_curves(rate: Rate, curves: dict[int, Array]) -> Rate:
    factors = (own._replace(curve=curves.get(n, own.curve)) for n, own in enumerate(rate.factors))
    return dataclasses.replace(rate, factors=tuple(factors))


def _in_proportion(weights: Array) -> dist.Distribution:
    """A categorical distribution whose impossible outcomes leave the gradient finite."""
    logits = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)
    return dist.CategoricalLogits(logits, validate_args=False)


def _log_weight(count: Array, marks: Array, latent: Array) -> Array:
    """The paper's h(ω, f), summed over the events of all cells."""
    return jnp.sum(count * (latent / 2 - np.log(2)) - marks * latent**2 / 2)
