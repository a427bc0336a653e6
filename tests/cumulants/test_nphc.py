import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from hawkes_oracles import CHAIN
from scipy import integrate, stats

import contim_ppl as cp
from contim_ppl.cumulants.bandwidth import bin_for
from contim_ppl.cumulants.moments import Linearized, implied, measure
from contim_ppl.cumulants.record import Record
from contim_ppl.cumulants.shrinkage import LadderPrior
from contim_ppl.cumulants.windows import Windows

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def streams():
    return cp.translate(cp.simulate_hawkes(CHAIN, 0.01, 2e6, seed=1), sd=2)


def sparse_matrix(rng, d):
    return 0.5 * (rng.random((d, d)) < 1 / d) * rng.uniform(0.4, 0.7, (d, d)) + 0.2 * np.eye(d)


def assert_recovers(fit, truth):
    assert (np.abs(fit.excitation - truth) < 4 * fit.excitation_sd).all()
    assert np.abs(fit.excitation - truth).max() < 0.06


def test_recovers_the_matrix_its_zeros_and_the_baseline(streams):
    fit = cp.nphc(streams)
    assert_recovers(fit, CHAIN)
    np.testing.assert_array_equal(fit.excitation > 0, CHAIN > 0)
    assert (np.abs(fit.baseline - 0.01) < 4 * fit.baseline_sd).all()
    assert not fit.offsets.any()
    (low, high), (inner_low, inner_high) = fit.interval(0.99), fit.interval(0.5)
    assert (np.diff([0 * low, low, inner_low, fit.excitation, inner_high, high], axis=0) >= 0).all()
    strongest = fit.to_frame().iloc[0]
    assert (strongest.source, strongest.target) == (0, 1)


@pytest.mark.parametrize(
    ("kernel", "noise"),
    [
        (stats.uniform(5, 3), {}),
        (stats.lomax(3), {"noise": stats.expon(scale=3)}),
        (None, {"sd": [0, 10, 3]}),
        (None, {"offset": [0, 40, -25]}),
        (None, {"offset": [0, 4000, -2500], "sd": 1}),
    ],
)
def test_kernels_and_clocks_do_not_matter(kernel, noise):
    streams = cp.simulate_hawkes(CHAIN, 0.005, 2e6, kernel=kernel, num_realizations=3, seed=2)
    assert_recovers(cp.nphc(cp.translate(streams, **noise)), CHAIN)


@pytest.mark.parametrize("d", [1, 30])
def test_one_stream_and_many(d):
    truth = sparse_matrix(np.random.default_rng(d), d)
    fit = cp.nphc(cp.simulate_hawkes(truth, 0.002, 5e6))
    assert np.linalg.norm(fit.excitation - truth) < 0.1 * np.linalg.norm(truth)


def test_a_dense_matrix_is_not_pruned():
    truth = np.random.default_rng(0).uniform(0.05, 0.15, (6, 6))
    fit = cp.nphc(cp.simulate_hawkes(truth, 0.005, 3e6))
    assert np.mean(fit.excitation > 0) > 0.9
    assert np.linalg.norm(fit.excitation - truth) < 0.3 * np.linalg.norm(truth)


def test_poisson_streams_have_no_edges():
    assert cp.nphc(cp.simulate_hawkes(np.zeros((4, 4)), 0.1, 1e5)).excitation.max() < 0.02


def test_many_short_realizations():
    streams = cp.simulate_hawkes(CHAIN, 0.02, 500, decay=2, num_realizations=1000)
    assert_recovers(cp.nphc(streams), CHAIN)


def test_a_coarse_clock_with_ties(streams):
    coarse = cp.EventStreams(streams.stream, (streams.time // 10).astype(int))
    assert_recovers(cp.nphc(coarse), CHAIN)


def test_units_labels_and_order_change_nothing(streams):
    times = pd.Timestamp("2021-03-01") + pd.to_timedelta(streams.time, unit="s")
    plain = cp.nphc(cp.EventStreams(streams.stream, streams.time))
    dated = cp.nphc(cp.EventStreams(np.array(["c", "b", "a"])[streams.stream], times))
    np.testing.assert_allclose(dated.excitation[::-1, ::-1], plain.excitation, atol=1e-3)
    np.testing.assert_allclose(dated.baseline[::-1], plain.baseline * 86400, rtol=0.01)
    given = cp.nphc(cp.EventStreams(streams.stream, times), bandwidth="30 s")
    assert given.bandwidth == pytest.approx(30 / 86400, rel=0.01)


def test_an_empty_stream_is_named_and_harms_nothing(streams):
    with pytest.warns(cp.DataWarning, match="streams -1 have under"):
        fit = cp.nphc(cp.EventStreams(streams.stream, streams.time, streams=[-1]))
    assert np.abs(fit.excitation[1:, 1:] - CHAIN).max() < 0.06
    assert not fit.excitation[0].any()
    assert np.isinf(fit.interval()[1][:, 0]).all()


@pytest.mark.parametrize(
    "keep", [lambda t: 0.3 + 0.7 * t / t.max(), lambda t: 0.6 + 0.4 * np.sin(t / 3000)]
)
def test_drifting_rates_are_named(streams, keep):
    kept = np.random.default_rng(0).random(len(streams)) < keep(streams.time)
    with pytest.warns(cp.DataWarning, match="non-stationary"):
        cp.nphc(cp.EventStreams(streams.stream[kept], streams.time[kept]))


def test_too_few_events_are_named():
    with pytest.warns(cp.DataWarning, match="Too few events to identify"):
        cp.nphc(cp.simulate_hawkes(np.full((8, 8), 0.08), 1.0, 100))


def test_a_process_that_is_not_hawkes_is_named():
    times = np.random.default_rng(0).uniform(0, 1e6, 20_000)
    with pytest.warns(cp.DataWarning, match="No Hawkes process"):
        cp.nphc(cp.EventStreams(np.zeros(60_000, int), np.repeat(times, 3)))


@pytest.mark.parametrize("seed", range(40))
def test_awkward_data_give_a_finite_stable_answer(seed):
    warnings.simplefilter("ignore", cp.DataWarning)
    rng = np.random.default_rng(seed)
    d, n = rng.choice([1, 2, 5, 26]), rng.choice([3, 20, 300, 3000])
    time = [
        rng.random(n),
        rng.integers(0, 50, n) * 2 + np.arange(n) % 2,
        np.arange(n),
        rng.pareto(0.5, n),
        np.repeat(rng.random(n), 4),
    ][seed % 5]
    stream = np.arange(len(time)) % d if seed % 2 else np.minimum(rng.geometric(0.4, len(time)), d)
    fit = cp.nphc(cp.EventStreams(stream, time, start=0, end=max(time.max(), 8 * (seed % 5 == 2))))
    assert fit.spectral_radius < 1
    assert (fit.excitation >= 0).all()
    assert (fit.baseline > 0).all()
    assert np.isfinite([fit.excitation_sd, *fit.interval()]).all()


def test_refusals(streams):
    with pytest.raises(ValueError, match="at most 300 streams"):
        cp.nphc(cp.EventStreams(np.arange(301), np.arange(301)))
    with pytest.raises(TypeError, match="from_tick"):
        cp.nphc(streams.to_tick())
    with pytest.raises(ValueError, match="two or more"):
        cp.nphc(cp.EventStreams([0, 1], [5, 5]))
    for bandwidth, message in [(-1, "positive"), (1e-6, "larger"), (1e9, "smaller")]:
        with pytest.raises(ValueError, match=message):
            cp.nphc(streams, bandwidth)


def test_whitened_moments_and_their_derivatives(streams):
    rng = np.random.default_rng(0)
    moments = measure(Windows(bin_for(Record.of(streams), 20)), CHAIN)
    rate, basis = moments.rate, moments.basis
    rows, columns = np.triu_indices(3)
    for ours, full in [
        (implied(CHAIN, rate, basis), cp.hawkes_cumulants(CHAIN, rate - CHAIN @ rate)),
        (moments.value, cp.estimate_cumulants(streams, 20)),
    ]:
        second = basis @ full.covariance @ basis.T
        third = np.einsum("ai,aj,ck,ijk->ac", basis, basis, basis, full.skewness)
        expected = [second[rows, columns], third[rows, columns], third[columns, rows]]
        np.testing.assert_allclose(ours, expected, atol=1e-4)

    linear, step, error = Linearized(moments, CHAIN), rng.random((3, 3)), rng.random((3, 6))
    change = linear.residual - Linearized(moments, CHAIN + 1e-7 * step).residual
    np.testing.assert_allclose(linear.jvp(step), change / 1e-7, rtol=1e-4, atol=1e-4)
    assert np.vdot(linear.jvp(step), error) == pytest.approx(np.vdot(step, linear.vjp(error)))


def test_pair_posterior_agrees_with_quadrature():
    prior = LadderPrior(0.1, 0.8, 0.3)
    prior.variance[0] = 0.004**2  # a spike that a grid can resolve
    prior.in_use = np.ones(len(prior.weight), bool)
    precision = np.array([[400.0, 350.0], [350.0, 500.0]])
    shift = precision @ [0.2, 0.1]
    belief = prior.of_pairs(np.diag(precision)[:, None], precision[0, 1:], shift[:, None])

    grid = np.linspace(-0.3, 1, 1301)
    marginal = stats.norm(prior.location, prior.variance**0.5).pdf(grid[:, None]) @ prior.weight
    x = np.stack(np.meshgrid(grid, grid, indexing="ij"), axis=-1)
    density = np.outer(marginal, marginal) * np.exp(x @ shift - (x @ precision * x).sum(-1) / 2)
    for axis in range(2):
        along = integrate.trapezoid(density, axis=1 - axis)
        mean = np.average(grid, weights=along)
        assert belief.mean[axis, 0] == pytest.approx(mean, rel=1e-4)
        variance = np.average((grid - mean) ** 2, weights=along)
        assert belief.variance[axis, 0] == pytest.approx(variance, rel=1e-4)


def test_fitting_loads_no_heavy_library():
    code = "import sys, contim_ppl.cumulants.fit; print({'scipy', 'jax'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "set()"


@pytest.mark.slow
def test_intervals_cover():
    covered = []
    for seed in range(200):
        streams = cp.translate(cp.simulate_hawkes(CHAIN, 0.01, 2e6, seed=seed), sd=2, seed=seed)
        lower, upper = cp.nphc(streams).interval()
        covered.append(((lower <= CHAIN) & (upper >= CHAIN))[CHAIN > 0])
    assert 0.92 < np.mean(covered) < 0.98  # four Monte Carlo errors either side of 0.95
