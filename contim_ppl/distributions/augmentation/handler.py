"""`augment`: any program's likelihood as the paper's augmented joint."""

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
from contim_ppl.distributions.process import EdgeProcess
from contim_ppl.likelihood.compensator import expected_events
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
        self.window, rate, self.labels = process.observed(value)
        self.latents = {
            number: term.spec.expand("curve", term.slots.curve.latent)
            for number, term in enumerate(process.terms)
            if isinstance(term.slots.curve, SigmoidCurve)
        }
        self.rate = _with_curves(rate, {n: jnp.ones_like(f) for n, f in self.latents.items()})

    def sample_latents(self) -> Array:
        """Sample the latent sites, and return the log density of the events given them."""
        rate, window = self.rate, self.window
        rates, timeline = window.joint_rates(rate, self.labels), window.risk.events.timeline
        with numpyro.plate("scored_event", len(rates)):
            cause = numpyro.sample("cause", _in_proportion(rates))
            lag_cell = numpyro.sample("lag_cell", _in_proportion(self._by_lag_cell(cause)))
        total = jnp.log(rates.sum(axis=1)).sum() + window.log_rhythm(rate)
        expected = expected_events(window.exposures(rate.rhythm), rate, self.labels)
        first = np.cumsum([0, *(spec.components for spec in rate.specs)])
        for term, spec in enumerate(rate.specs):
            if term not in self.latents or spec.clock is None:
                total -= expected[term].sum()
                continue
            latent = self.latents[term]
            cell = lag_cell if spec.relation else spec.clock.cell_at(window.points.t, timeline)
            chosen = jax.nn.one_hot(cause - first[term], spec.components)
            count = jax.ops.segment_sum(chosen, cell, spec.clock.size).T
            marks = numpyro.sample(f"{spec.name}_marks", PolyaGamma(count).to_event())
            unthinned = MarkedPoisson(jnp.maximum(expected[term], 0))
            thinned = numpyro.sample(f"{spec.name}_thinned", unthinned.to_event())
            total += _log_weight(count, marks, latent)
            total += _log_weight(thinned[..., 0], thinned[..., 1], -latent)
        return total

    def _by_lag_cell(self, cause: Array) -> Array:
        """The rate of each event's cause from each lag cell; a background's is all in cell 0."""
        rate = self.rate
        sizes = {n: s.clock.size for n, s in enumerate(rate.specs) if s.relation and s.clock}
        is_lagged = np.concatenate([np.full(s.components, bool(s.relation)) for s in rate.specs])

        def one(cell: Array) -> Array:
            curves = {n: rate.factors[n].curve * (np.arange(c) == cell) for n, c in sizes.items()}
            rates = self.window.joint_rates(_with_curves(rate, curves), self.labels)
            rates *= is_lagged | (cell == 0)
            return jnp.take_along_axis(rates, cause[:, None], axis=1)[:, 0]

        return jax.lax.map(one, np.arange(max(sizes.values(), default=1))).T


def _with_curves(rate: Rate, curves: dict[int, Array]) -> Rate:
    for term, curve in curves.items():
        rate = rate.with_term(term, curve=curve)
    return rate


def _in_proportion(weights: Array) -> dist.Distribution:
    """A categorical distribution whose impossible outcomes leave the gradient finite."""
    logits = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)
    return dist.CategoricalLogits(logits, validate_args=False)


def _log_weight(count: Array, marks: Array, latent: Array) -> Array:
    """The paper's h(ω, f), summed over the events of all cells."""
    return jnp.sum(count * (latent / 2 - np.log(2)) - marks * latent**2 / 2)
