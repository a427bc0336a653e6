"""Simulated designs, error measures and tick's estimators, for the noisy-timestamp scripts."""

from collections.abc import Callable

import numpy as np
from scipy import stats

import contim_ppl as cp
from contim_ppl.cumulants.bandwidth import bin_for
from contim_ppl.cumulants.record import Record
from contim_ppl.cumulants.windows import Windows

_ROWS = (
    "1111100001 0111100010 0011100000 0001100000 0000100000 "
    "0000010000 0100011000 1000011100 0000011110 0000011111"
)
PAPER = 0.23 * np.array([list(row) for row in _ROWS.split()], dtype=float)


def simulate(excitation, baseline, events, rng, realizations=1, **options):
    """Streams with about this many events in all."""
    d = len(excitation)
    rate = np.linalg.solve(np.eye(d) - excitation, np.broadcast_to(baseline, d)).sum()
    end = events / realizations / rate
    return cp.simulate_hawkes(
        excitation, baseline, end, num_realizations=realizations, seed=rng, **options
    )


def paper(rng, variance):
    """The design of Trouleau et al.: five realizations of 10⁵ events, with Gaussian jitter."""
    streams = simulate(PAPER, 0.01, 500_000, rng, realizations=5)
    return PAPER, cp.translate(streams, sd=variance**0.5, seed=rng)


def random_design(
    rng, d=10, events=200_000, parents=2, radius=0.7, baseline=0.01, kernel=None, offset_sd=0.0
):
    """A random G with jitter of sd 1; `parents=None` fills the whole matrix."""
    if parents is None:
        excitation = rng.uniform(0.2, 1, (d, d))
    else:
        edges = rng.random((d, d)) < parents / d
        np.fill_diagonal(edges, rng.random(d) < 0.7)
        edges[0, 0] = True  # a cycle, so that there is a spectral radius to scale
        excitation = edges * rng.uniform(0.5, 1, (d, d))
    excitation *= radius / np.abs(np.linalg.eigvals(excitation)).max()
    streams = simulate(excitation, baseline, events, rng, kernel=kernel)
    return excitation, cp.translate(streams, sd=1, offset=rng.normal(0, offset_sd, d), seed=rng)


DESIGNS: dict[str, Callable] = {
    "sparse": random_design,
    "sparse, d=3": lambda rng: random_design(rng, d=3, events=50_000, parents=1),
    "sparse, d=30": lambda rng: random_design(rng, d=30, events=500_000),
    "sparse, d=100": lambda rng: random_design(rng, d=100, events=1_000_000, parents=3),
    "sparse, unequal rates": lambda rng: random_design(rng, baseline=rng.lognormal(-4.6, 1.5, 10)),
    "sparse, rates 30 times higher": lambda rng: random_design(rng, baseline=0.3),
    "sparse, 5,000 events": lambda rng: random_design(rng, events=5000),
    "sparse, radius 0.9": lambda rng: random_design(rng, radius=0.9),
    "dense": lambda rng: random_design(rng, parents=None),
    "dense, d=30": lambda rng: random_design(rng, d=30, events=500_000, parents=None),
    "delayed kernel": lambda rng: random_design(rng, kernel=stats.gamma(6, scale=0.5)),
    "power-law kernel": lambda rng: random_design(rng, kernel=stats.lomax(1.5)),
    "offsets, sd 3": lambda rng: random_design(rng, offset_sd=3),
    "offsets, sd 100": lambda rng: random_design(rng, offset_sd=100),
}


def relative_error(estimate, truth):
    """The paper's measure: Σ|Ĝ-G|/G over d, with the smallest edge as the divisor at zeros."""
    divisor = np.where(truth > 0, truth, truth[truth > 0].min())
    return (np.abs(estimate - truth) / divisor).sum() / len(truth)


def frobenius_error(estimate, truth):
    return np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


def pr_auc(estimate, truth):
    """Average precision of ranking entries by size; tied entries enter together."""
    scores, is_edge = estimate.ravel(), truth.ravel() > 0
    chosen = scores >= scores[is_edge, None]
    return np.mean((chosen & is_edge).sum(axis=1) / chosen.sum(axis=1))


def precision_at(estimate, truth, n):
    """The share of true edges among the n largest entries."""
    return np.mean(truth.ravel()[np.argsort(-estimate, axis=None)[:n]] > 0)


def tick_nphc(timestamps, bandwidth):
    from tick.hawkes import HawkesCumulantMatchingTf

    learner = HawkesCumulantMatchingTf(bandwidth)
    learner.fit(timestamps)
    return learner.adjacency


def best_bandwidth(streams, truth):
    """As in the paper, the H whose covariance is nearest the true one. Users cannot know it."""
    record, reach = Record.of(streams), np.linalg.inv(np.eye(len(truth)) - truth)

    def distance(bandwidth):
        windows = Windows(bin_for(record, bandwidth))
        return np.linalg.norm(windows.covariance() - reach * windows.rate @ reach.T)

    return min(2.0 ** np.arange(2, 10, 0.5), key=distance)


def tick_adm4(timestamps):
    """Exponential-kernel maximum likelihood, given the true decay."""
    from tick.hawkes import HawkesADM4

    learner = HawkesADM4(decay=1.0)
    learner.fit(timestamps)
    return learner.adjacency


def tick_wiener_hopf(timestamps):
    from tick.hawkes import HawkesConditionalLaw

    learner = HawkesConditionalLaw(max_support=10.0, n_quad=20)
    learner.fit(timestamps)
    return learner.get_kernel_norms()
