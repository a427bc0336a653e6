"""The built-in models. Each is an ordinary NumPyro program: copy one and change a line.

The first four are those of "Continuous-time edge modelling using non-parametric point processes".
Node weights have prior mean one, and each component has its own scale. Every prior is scaled from
the events, so the unit and origin of time change nothing.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from contim_ppl import clocks, partners, relations
from contim_ppl.building.curves import exponential_curve, sample_curve
from contim_ppl.building.terms import background, excitation
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.distributions.process import EdgeProcess
from contim_ppl.distributions.stream_process import StreamProcess
from contim_ppl.priors import (
    component_plate,
    covariance_range,
    lag_clock,
    offspring_prior,
    pair_rate,
    sample_labels,
    sample_lag_curve,
    sample_rhythm,
    sample_weights,
    stream_rate,
)


def np_pp(events: EdgeEvents, components: int = 5) -> None:
    """A Poisson process: the pair i→j has the rate Σₖ πᵢₖ πⱼₖ σ(fₖ(t))."""
    with component_plate(components):
        scale = numpyro.sample("pi_scale", dist.Exponential(components / pair_rate(events) / 4))
        f = sample_curve("f", clocks.calendar(events))
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(0.5, 0.5))
    terms = [background(scale, f, sender=pi, receiver=pi)]
    numpyro.sample("events", EdgeProcess(events, terms), obs=events)


def np_hp(events: EdgeEvents, components: int = 5, lag: str = "log", max_lag: Any = None) -> None:
    """`np_pp`, and each event j→i adds Σₖ vᵢₖ vⱼₖ σ(gₖ(lag)) to the rate of its reply i→j.

    `lag` is "log", or "linear" for the paper's even cells. Kernels end at `max_lag`.
    """
    with component_plate(components):
        pi_scale = numpyro.sample("pi_scale", dist.Exponential(components / pair_rate(events) / 4))
        v_scale = numpyro.sample("v_scale", offspring_prior(0.7 / components))
        f = sample_curve("f", clocks.calendar(events))
        g = sample_lag_curve("g", lag_clock(events, lag, max_lag))
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(0.5, 0.5))
            v = numpyro.sample("v", dist.Gamma(2.0, 2.0))
    terms = [
        background(pi_scale, f, sender=pi, receiver=pi),
        excitation(relations.REPLY, v_scale, g, sender=v, receiver=v),
    ]
    numpyro.sample("events", EdgeProcess(events, terms), obs=events)


def np_hp_c(events: EdgeEvents, components: int = 5, lag: str = "log", max_lag: Any = None) -> None:
    """`np_pp`, and an event with latent label z adds v_z σ(g_z(lag)) to the rate of its reply."""
    with component_plate(components):
        scale = numpyro.sample("pi_scale", dist.Exponential(components / pair_rate(events) / 4))
        v = numpyro.sample("v", offspring_prior(0.7))
        f = sample_curve("f", clocks.calendar(events))
        g = sample_lag_curve("g", lag_clock(events, lag, max_lag))
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(0.5, 0.5))
    labels = sample_labels("z", events, numpyro.sample("rho", dist.Dirichlet(np.ones(components))))
    terms = [
        background(scale, f, sender=pi, receiver=pi, labelled=True),
        excitation(relations.REPLY, v, g, labelled=True),
    ]
    numpyro.sample("events", EdgeProcess(events, terms, labels=labels), obs=events)


def constant_background(
    events: EdgeEvents, components: int = 5, lag: str = "log", max_lag: Any = None
) -> None:
    """`np_hp_c` with the background Σₖ πᵢₖ πⱼₖ, which does not change over time."""
    with component_plate(components):
        scale = numpyro.sample("pi_scale", dist.Exponential(components / pair_rate(events)))
        v = numpyro.sample("v", offspring_prior(0.7))
        g = sample_lag_curve("g", lag_clock(events, lag, max_lag))
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(0.5, 0.5))
    labels = sample_labels("z", events, numpyro.sample("rho", dist.Dirichlet(np.ones(components))))
    terms = [
        background(scale, sender=pi, receiver=pi, labelled=True),
        excitation(relations.REPLY, v, g, labelled=True),
    ]
    numpyro.sample("events", EdgeProcess(events, terms, labels=labels), obs=events)


def exponential_hawkes(events: EdgeEvents, components: int = 5, max_lag: Any = None) -> None:
    """The classical baseline: a constant background, and replies that decay exponentially.

    Three fixed, slow decays hold the lasting ties, which would otherwise capture the learned one.
    """
    lags = clocks.log_lag(events, max_lag=max_lag)
    slow = np.array([1.5, 6, 30]) * max((events.t_end - events.t_start) / 100, 1.5 * lags.tick)
    with component_plate(components):
        scale = numpyro.sample("pi_scale", dist.Exponential(components / pair_rate(events)))
        with numpyro.plate("node", events.num_nodes):
            pi = numpyro.sample("pi", dist.Gamma(0.5, 0.5))
    v = numpyro.sample("v", dist.Exponential(1.0))
    quick = lags.centres[lags.edges[:-1] < slow[0]]
    log_decay = numpyro.sample("log_decay", dist.Normal(-np.log(quick).mean(), 3.0))
    with component_plate(len(slow), "slow_decay"):
        ties = numpyro.sample("ties_scale", dist.Gamma(0.5, 2.0))
    terms = [
        background(scale, sender=pi, receiver=pi),
        excitation(relations.REPLY, v, exponential_curve(lags, jnp.exp(log_decay))),
        excitation(relations.REPLY, ties, exponential_curve(lags, 1 / slow), name="ties"),
    ]
    numpyro.sample("events", EdgeProcess(events, terms), obs=events)


def relational(
    events: EdgeEvents,
    components: int = 5,
    period: Any = "auto",
    rules: Sequence[partners.Partners] = (),
    max_lag: Any = None,
) -> None:
    """The recommended model: a directed background, six relations and a rhythm.

    For the pair i→j, the triggers are earlier events j→i, i→j, and those that i or j sent or
    received. A node that is stirred picks its partner by one of several rules: a recent contact,
    a contact's contact, a node that is active now, or anyone. Each relation and rule has its own
    kernel, and those that the data do not need shrink away.

    Args:
        events: Directed, undirected or bipartite.
        components: The rank of the background.
        period: That of the rhythm. See `cp.priors.sample_rhythm`.
        rules: The partner rules. By default, `cp.partners.usual(events)`.
        max_lag: Where the kernels end. Twice the window by default.
    """
    rhythm, level = sample_rhythm("rhythm_curve", events, period)
    lags, scale_prior = clocks.log_lag(events, max_lag=max_lag), offspring_prior(0.1 / level, 0.5)
    with component_plate(components):
        scale = numpyro.sample("pi_scale", dist.Gamma(0.5, components * level / pair_rate(events)))
        f = sample_curve("f", clocks.calendar(events))
        sender, receiver = sample_weights("pi_out", events), sample_weights("pi_in", events)
    terms = [background(scale, f, sender=sender, receiver=receiver)]

    rules = rules or partners.usual(events)
    for relation in relations.possible_in(events):
        name, is_pair = relation.name, not relation.free
        with component_plate(2, "speed") if is_pair else component_plate(len(rules), "rule"):
            scale = numpyro.sample(f"{name}_scale", scale_prior)
            g = sample_lag_curve(f"{name}_g", lags)
            weights = {end: sample_weights(f"{name}_{end}", events, 2.0) for end in relation.target}
        terms.append(excitation(relation, scale, g, partners=[] if is_pair else rules, **weights))
    numpyro.sample("events", EdgeProcess(events, terms, rhythm=rhythm), obs=events)


def multivariate_hawkes(streams: EventStreams, max_lag: Any = None) -> None:
    """A Hawkes process on streams, with one sigmoid-GP kernel for each exciting stream.

    Args:
        streams: At most 200.
        max_lag: Where the kernels end. By default, the lag past which the events show no more
            covariance: slower influence cannot be told from the baseline.
    """
    rate = stream_rate(streams)
    lags = clocks.log_lag(streams, 12, max_lag=max_lag or covariance_range(streams))
    with numpyro.plate("source", streams.num_streams):
        scale = numpyro.sample("scale", offspring_prior(0.7 / streams.num_streams))
        g = sample_lag_curve("g", lags)
        with numpyro.plate("stream", streams.num_streams):
            weights = numpyro.sample("weights", dist.Gamma(0.3, 0.3))
    baseline = numpyro.sample("baseline", dist.Gamma(0.5, 0.5 / rate).expand([streams.num_streams]))
    numpyro.sample("events", StreamProcess(streams, baseline, weights, g, scale), obs=streams)
