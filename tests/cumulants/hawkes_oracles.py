"""Slow, plain versions of what the cumulant code does, and a few shared designs."""

from itertools import permutations, product
from types import SimpleNamespace

import numpy as np

CHAIN = np.array([[0.3, 0.0, 0.0], [0.4, 0.2, 0.0], [0.0, 0.35, 0.25]])


def symmetric(tensor):
    orders = list(permutations(range(tensor.ndim)))
    return sum(tensor.transpose(order) for order in orders) / len(orders)


def cumulants_by_loops(realizations, total_time, h):
    """The estimators as sums over events and over pairs of events."""
    d = len(realizations[0])
    rate = np.array([sum(len(run[i]) for run in realizations) for i in range(d)]) / total_time
    second, third = np.zeros((d, d)), np.zeros((d, d, d))
    for run, (i, j, k) in product(realizations, np.ndindex(d, d, d)):
        for t in run[i]:
            near = [np.sum((s > t - h) & (s <= t + h)) for s in run] - 2 * h * rate
            second[i, j] += near[j] / d
            third[i, j, k] += near[j] * near[k]
        gaps = np.abs(np.subtract.outer(run[j], run[k]))
        third[i, j, k] -= rate[i] * np.maximum(2 * h - gaps, 0).sum()
    third = third / total_time + 4 * h**2 * np.einsum("i,j,k->ijk", rate, rate, rate)
    return rate, symmetric(second) / total_time, symmetric(third)


def binned_cumulants_by_loops(realizations, end, h):
    edges = np.arange(int(end / (h / 2.5)) + 1) * h / 2.5
    x, y = [], []
    for run in realizations:
        counts = np.array([np.histogram(times, edges)[0] for times in run]).T
        for at in range(2, len(counts) - 2):
            x.append(counts[at])
            y.append(counts[at - 2 : at + 3].sum(axis=0))
    mean, time = np.mean(x, axis=0), len(x) * h / 2.5
    x, y = x - mean, y - 5 * mean
    second = symmetric(x.T @ y) / (time - 2 * h)
    return mean * 2.5 / h, second, symmetric(np.einsum("ni,nj,nk->ijk", x, y, y)) / (time - 6 * h)


def exponential_em(streams, decay=1.0, iterations=300):
    """Maximum likelihood for exponential kernels, with standard errors from the information."""
    d, time, stream = streams.num_streams, streams.t, streams.stream_index
    features = np.ones((len(time), d + 1))
    state = np.zeros(d)
    for n, gap in enumerate(np.diff(time, prepend=time[0])):
        state *= np.exp(-decay * gap)
        features[n, :d] = state
        state[stream[n]] += decay
    exposure = np.append(np.bincount(stream), streams.t_end[0] - streams.t_start[0])
    estimate, sd = np.empty((2, d, d + 1))
    for i in range(d):
        x, weights = features[stream == i], np.full(d + 1, 0.1)
        for _ in range(iterations):
            weights *= (1 / (x @ weights)) @ x / exposure
        score = x / (x @ weights)[:, None]
        estimate[i], sd[i] = weights, np.sqrt(np.diag(np.linalg.inv(score.T @ score)))
    return SimpleNamespace(excitation=estimate[:, :d], excitation_sd=sd[:, :d])
