"""The paper's four models in JAX with every (event, parent) pair written out, for tiny events."""

import jax.numpy as jnp
import numpy as np


def expected_log_likelihood(events, specs, log_factors, factors, labels=None, log_probs=None):
    """The likelihood's part of the ELBO, with each event's cause at its best.

    With one value of the factors and one-hot labels, it is the log joint of events and labels.

    Args:
        events: Directed, with everybody always at risk.
        specs: A background, and perhaps a reply.
        log_factors: The expected logs of each term's factors.
        factors: Their means.
        labels: Each event's label probabilities, for a clustered model.
        log_probs: The expected logs of the label probabilities.
    """
    i, j, t, scored = events.source, events.target, events.t, slice(events.num_history, None)
    clock, (log, mean) = specs[0].clock, (log_factors[0], factors[0])
    edges = clock.edges if clock else np.array([events.t_start, events.t_end])
    cell = (t[:, None] > edges[1:-1]).sum(axis=1)
    background = jnp.exp(
        log.scale + log.sender[i] + log.receiver[j] + (log.curve.T[cell] if clock else 0)
    )
    others = 1 - np.eye(events.num_nodes)
    pairs = jnp.einsum("ik,ij,jk->k", mean.sender, others, mean.receiver)
    integral = (mean.scale * pairs) @ (
        (mean.curve if clock else jnp.ones((len(pairs), 1))) @ np.diff(edges)
    )
    if len(specs) == 1:
        return jnp.log(background.sum(axis=1))[scored].sum() - integral

    edges, (log, mean) = specs[1].clock.edges, (log_factors[1], factors[1])
    lag, density = t[:, None] - t, 1 / np.diff(edges) / (len(edges) - 1)
    is_parent = (i[:, None] == j) & (j[:, None] == i) & (lag > 0) & (lag <= edges[-1])
    cell = (lag[..., None] > edges[1:-1]).sum(axis=2)
    log_kernel = log.scale + (log.curve + np.log(density)).T[cell]  # event, parent, component
    left = np.diff(np.clip(t[:, None] + edges, events.t_start, events.t_end)) * density
    offspring = mean.scale * (left @ mean.curve.T)
    if labels is None:
        weights = (log.sender[i] + log.receiver[j])[:, None]
        replies = (jnp.exp(log_kernel + weights) * is_parent[..., None]).sum(axis=(1, 2))
        integral += (offspring * mean.sender[j] * mean.receiver[i]).sum()
        return jnp.log(background.sum(axis=1) + replies)[scored].sum() - integral
    replies = (jnp.exp((log_kernel * labels).sum(axis=2)) * is_parent).sum(axis=1)
    by_label = jnp.log(background + replies[:, None] * jnp.exp(log_probs))
    by_label = jnp.where(np.arange(len(t))[:, None] < events.num_history, log_probs, by_label)
    return (labels * (by_label - offspring)).sum() - integral
