import numpy as np
import pytest
from hawkes_oracles import CHAIN, binned_cumulants_by_loops, cumulants_by_loops
from scipy import stats

import contim_ppl as cp


def test_one_stream_has_the_cumulants_of_borel_clusters():
    g, baseline = 0.4, 2.0
    expected = baseline * np.array([1 / (1 - g), 1 / (1 - g) ** 3, (1 + 2 * g) / (1 - g) ** 5])
    np.testing.assert_allclose([c.item() for c in cp.hawkes_cumulants(g, baseline)], expected)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("has_ties", [False, True])
def test_exact_estimator_equals_the_sums_it_stands_for(seed, has_ties):
    runs = cp.simulate_hawkes(CHAIN, [0.3, 0.1, 0.2], 40, num_realizations=2, seed=seed).to_tick()
    runs = [[*(np.round(t) if has_ties else t for t in run), np.empty(0)] for run in runs]
    found = cp.estimate_cumulants(cp.EventStreams.from_tick(runs, end=40), 2.0, "exact")
    for ours, oracle in zip(found, cumulants_by_loops(runs, 80, 2.0), strict=True):
        np.testing.assert_allclose(ours, oracle, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_binned_estimator_equals_the_sums_it_stands_for(seed):
    streams = cp.simulate_hawkes(CHAIN, 0.5, 1000.5, num_realizations=3, seed=seed)
    oracles = binned_cumulants_by_loops(streams.to_tick(), 1000.5, 5.0)
    for ours, oracle in zip(cp.estimate_cumulants(streams, 5.0), oracles, strict=True):
        np.testing.assert_allclose(ours, oracle, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["binned", "exact"])
@pytest.mark.parametrize(
    "noise", [{}, {"sd": 2}, {"noise": stats.expon(scale=2)}, {"offset": [0, 4, -3]}]
)
def test_estimates_converge_to_closed_forms_whatever_the_noise(method, noise):
    estimates = []
    for seed in range(12):
        streams = cp.translate(cp.simulate_hawkes(CHAIN, 0.01, 3e5, seed=seed), seed=seed, **noise)
        estimates.append(np.concatenate(cp.estimate_cumulants(streams, 25, method), axis=None))
    truth = np.concatenate(cp.hawkes_cumulants(CHAIN, 0.01), axis=None)
    error = stats.sem(estimates)
    assert (error < 0.06 * truth).all()
    assert (np.abs(np.mean(estimates, axis=0) - truth) < 4.5 * error).all()


def test_third_cumulant_tells_apart_matrices_with_one_covariance():
    rate, forward = np.array([0.1, 0.1]), np.array([[0.3, 0.0], [0.3, 0.3]])
    ahead = cp.hawkes_cumulants(forward, rate - forward @ rate)
    # Factor C⁻¹ = (I - G)ᵀ Λ⁻¹ (I - G) again, with G upper instead of lower triangular.
    factor = np.linalg.cholesky(np.linalg.inv(ahead.covariance)).T
    backward = np.eye(2) - np.sqrt(rate)[:, None] * factor
    behind = cp.hawkes_cumulants(backward, rate - backward @ rate)
    np.testing.assert_allclose(ahead.covariance, behind.covariance)
    assert np.abs(ahead.skewness / behind.skewness - 1).max() > 0.1
    for truth in (forward, backward):
        streams = cp.simulate_hawkes(truth, (np.eye(2) - truth) @ rate / 10, 1e7)
        fit = cp.nphc(cp.translate(streams, sd=2))
        np.testing.assert_allclose(fit.excitation, truth, atol=0.03)


def test_covariance_density_of_one_exponential_stream():
    g, decay, lag = 0.5, 2.0, np.linspace(0.1, 5, 246)
    process = cp.TranslatedHawkes(g, 1.0, decay=decay)
    height = process.mean * g * decay * (2 - g) / (2 * (1 - g))
    expected = height * np.exp(-decay * (1 - g) * lag)
    np.testing.assert_allclose(process.covariance_density(lag)[:, 0, 0], expected, rtol=2e-3)


def test_translated_kernel_is_the_law_of_the_observed_delay():
    lag = np.linspace(-15, 25, 401)
    kernel = cp.TranslatedHawkes(CHAIN, 1, sd=[0.6, 0.8, 0], offset=[-1, 2.03, 0]).kernel(lag)
    np.testing.assert_allclose(kernel.sum(axis=0) * 0.1, CHAIN, atol=1e-6)
    np.testing.assert_allclose(kernel[:, 1, 0], 0.4 * stats.exponnorm(1, 3.03).pdf(lag), atol=3e-4)


def test_covariance_density_matches_the_pairs_of_a_translated_simulation():
    kernel = stats.gamma(2, scale=0.5)
    noise = {"sd": [0.5, 1.5, 0], "offset": [0, 0, 2], "noise": [None, None, stats.expon()]}
    end, lag = 1e7, np.arange(-8.0, 9)
    streams = cp.translate(cp.simulate_hawkes(CHAIN, 0.005, end, kernel=kernel), **noise)
    process = cp.TranslatedHawkes(CHAIN, 0.005, kernel=kernel, **noise)
    expected = end * (process.covariance_density(lag) + np.outer(process.mean, process.mean))
    (times,) = streams.to_tick()
    for i, j in np.ndindex(3, 3):
        below = [np.searchsorted(times[i], times[j] + edge).sum() for edge in np.arange(-8.5, 9)]
        pairs = np.diff(below) - (i == j) * (lag == 0) * len(times[i])
        # Pairs come in clusters, which about doubles the Poisson standard deviation.
        assert (np.abs(pairs - expected[:, i, j]) < 4 * 2 * np.sqrt(expected[:, i, j])).all()


def test_bad_requests_are_refused():
    streams = cp.simulate_hawkes(CHAIN, 1, 50)
    with pytest.raises(ValueError, match="method"):
        cp.estimate_cumulants(streams, method="fast")
    with pytest.raises(ValueError, match="100 streams"):
        cp.hawkes_cumulants(np.zeros((101, 101)), 1)
    with pytest.raises(ValueError, match="even, rising grid"):
        cp.TranslatedHawkes(CHAIN, 1).kernel([0, 1, 3])
    with pytest.raises(TypeError, match="cdf"):
        cp.TranslatedHawkes(CHAIN, 1, noise=lambda rng, size: 0)
