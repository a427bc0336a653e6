"""Pólya-Gamma draws and densities, and the two processes built on them, against closed forms."""

from decimal import Decimal, localcontext

import jax
import numpy as np
import pytest
from sampler_programs import tiny_events
from scipy import stats

import contim_ppl as cp
from contim_ppl.distributions import polya_gamma

DRAWS, LIMIT = 100_000, 5.0
# Where the `polyagamma` library's defaults go wrong, and both sides of each switch of method.
HARD = [(1, 0), (1, 169), (1, 171), (1, 178), (1, -500), (1, 10_000), (3, 200), (2, 1.5), (3, 1.5)]
HARD += [(2.7, 0), (0.3, 2), (8, 3), (16, 25), (17, 25), (20, 40), (50, 30), (51, 1), (100, 40)]
HARD += [(100, 1e-8), (100, 800), (1e6, -4)]


def cumulants(h, z):
    """The first four, from the definition: a sum of Gamma(h, 1) variables with these weights."""
    terms = 200_000
    weights = 1 / (2 * np.pi**2 * (np.arange(terms) + 0.5) ** 2 + z**2 / 2)
    first = weights.sum() + 1 / (2 * np.pi**2 * terms)  # with the rest of the sum
    return h * np.array([first, (weights**2).sum(), 2 * (weights**3).sum(), 6 * (weights**4).sum()])


def assert_moments(draws, h, z):
    mean, variance, _, fourth = cumulants(h, z)
    assert abs(draws.mean() - mean) < LIMIT * np.sqrt(variance / len(draws))
    assert abs(draws.var() - variance) < LIMIT * np.sqrt((fourth + 2 * variance**2) / len(draws))


@pytest.mark.parametrize(("h", "z"), HARD)
def test_draws_have_the_exact_mean_and_variance(h, z):
    assert_moments(polya_gamma.draw(np.full(DRAWS, h), z, np.random.default_rng(0)), h, z)
    process = cp.PolyaGamma(h, z)
    np.testing.assert_allclose([process.mean, process.variance], cumulants(h, z)[:2], 1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_moments_work_under_jit_and_grad(x64):
    def moments(z):
        marked = cp.MarkedPoisson(3.0, z)
        return cp.PolyaGamma(3.0, z).mean, cp.PolyaGamma(3.0, z).variance, marked.mean[..., 1]

    z = np.array([0.0, 0.011, -0.49, 0.51, 3.0, 200.0])
    mean, variance = np.transpose([cumulants(3.0, each)[:2] for each in z])
    with jax.enable_x64(x64):
        found, slope = jax.jit(moments)(z), jax.jit(jax.grad(lambda z: moments(z)[0].sum()))(z)
    np.testing.assert_allclose(found, [mean, variance, mean], 1e-8 if x64 else 2e-5)
    np.testing.assert_allclose(slope, -z * variance, 1e-4, 1e-4)


@pytest.mark.parametrize(("h", "z"), [(1, np.nan), (1, np.inf), (-1, 0), (np.nan, 0)])
def test_bad_parameters_are_refused_and_do_not_hang(h, z):
    with pytest.raises(ValueError, match="finite"):
        polya_gamma.draw(h, z, np.random.default_rng(0))


def exact_log_density(x, h):
    """The alternating series for a whole h, with digits to spare for its cancellation."""
    with localcontext(prec=250):
        total, binomial = Decimal(0), Decimal(1)
        for n in range(400):
            total += (
                (-1) ** n * binomial * (2 * n + h) * (-((2 * n + h) ** 2) / (8 * Decimal(x))).exp()
            )
            binomial = binomial * (n + h) / (n + 1)
        return float(total.ln()) + (h - 1) * np.log(2) - np.log(2 * np.pi * x**3) / 2


def test_the_density_is_the_exact_series_far_into_both_tails():
    h = np.repeat([1, 2, 7, 60], 5)
    x = h * np.tile([0.002, 0.05, 0.25, 0.6, 1.0], 4) + np.tile([0, 0, 0, 0, 20], 4)
    exact = [exact_log_density(*each) for each in zip(x.tolist(), h.tolist(), strict=True)]
    with jax.enable_x64(True):
        np.testing.assert_allclose(cp.PolyaGamma(h).log_prob(x), exact, 1e-9, 1e-9)
    np.testing.assert_allclose(cp.PolyaGamma(h).log_prob(x), exact, 1e-4, 1e-4)


@pytest.mark.parametrize(("h", "z"), [(0.3, 2), (1, 0), (2.7, -5), (17, 25), (100, 800), (1e5, 1)])
def test_the_density_has_mass_one_and_the_draws_follow_it(h, z, x64):
    draws = np.sort(polya_gamma.draw(np.full(DRAWS, h), z, np.random.default_rng(0)))
    logs = np.linspace(
        *(np.log(draws[[0, -1]]) + np.log(draws[-1] / draws[0]) * np.array([-0.5, 0.5])), 4001
    )
    mass = np.exp(np.asarray(cp.PolyaGamma(h, z).log_prob(np.exp(logs))) + logs) * (
        logs[1] - logs[0]
    )
    np.testing.assert_allclose([mass.sum(), mass @ np.exp(logs)], [1, cumulants(h, z)[0]], 1e-6)
    uniform = np.interp(np.log(draws), logs, np.cumsum(mass) - mass / 2)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-6


def test_gradients_match_differences_and_stay_finite_at_a_count_of_zero(x64):
    def log_prob(point):
        return cp.PolyaGamma(point[1], point[2], validate_args=False).log_prob(point[0])

    both = jax.jit(jax.value_and_grad(log_prob))
    for point in np.array([[0.3, 1.0, 0.0], [2.0, 12.5, -3.0]]):
        slopes = [
            (both(point + step)[0] - both(point - step)[0]) / 2e-6 for step in np.eye(3) * 1e-6
        ]
        np.testing.assert_allclose(both(point)[1], slopes, 1e-5, 1e-6)
    value, gradient = both(np.array([0.0, 0.0, 1.0]))
    assert value == 0
    assert np.isfinite(gradient).all()
    assert both(np.array([0.1, 0.0, 1.0]))[0] == both(np.array([0.0, 1.0, 1.0]))[0] == -np.inf


@pytest.mark.parametrize("x64", [False, True])
def test_sampling_works_under_jit_and_vmap_as_a_pytree(x64):
    with jax.enable_x64(x64):
        process, keys = (
            cp.PolyaGamma(np.array([0.0, 3.0]), 1.5),
            jax.random.split(jax.random.key(0)),
        )
        sample = jax.jit(jax.vmap(lambda key, fn: fn.sample(key, (DRAWS,)), (0, None)))
        draws = np.asarray(sample(keys, process))
        np.testing.assert_array_equal(draws[1], process.sample(keys[1], (DRAWS,)))
    assert (draws.shape, draws.dtype) == ((2, DRAWS, 2), np.float64 if x64 else np.float32)
    assert not draws[..., 0].any()
    assert (draws[0] != draws[1]).any()
    assert_moments(draws[0, :, 1].astype(float), 3, 1.5)


def test_the_marked_process_obeys_campbells_theorem(x64):
    """E Π exp(h(ω, −f)) = exp(−exposure·σ(f)), and that product is the density's change."""
    exposure, f = np.array([0.0, 0.7, 2.0]), np.array([1.0, -0.8, 0.5])
    prior, given_f = cp.MarkedPoisson(exposure), cp.MarkedPoisson(exposure / (1 + np.exp(f)), f)
    draws = np.asarray(prior.sample(jax.random.key(0), (DRAWS,)))
    log_product = draws[..., 0] * (-f / 2 - np.log(2)) - draws[..., 1] * f**2 / 2
    log_mean, product = -exposure / (1 + np.exp(-f)), np.exp(log_product)
    assert (abs(product.mean(0) - np.exp(log_mean)) <= LIMIT * stats.sem(product)).all()
    change = given_f.log_prob(draws[:50]) - prior.log_prob(draws[:50])
    np.testing.assert_allclose(change, log_product[:50] - log_mean, atol=1e-10)
    exact = stats.poisson.logpmf(2, 0.7) + exact_log_density(0.4, 2)
    np.testing.assert_allclose(cp.MarkedPoisson(0.7).log_prob(np.array([2, 0.4])), exact, 1e-9)
    draws = np.asarray(given_f.sample(jax.random.key(1), (DRAWS,)))
    assert (abs(draws.mean(0) - given_f.mean) <= LIMIT * stats.sem(draws)).all()


@pytest.mark.parametrize("make_clock", [cp.clocks.calendar, cp.clocks.log_lag])
def test_the_sigmoid_cox_process_draws_and_scores_its_rate(make_clock, x64):
    clock, bound = make_clock(tiny_events(), 6), np.array([0.5, 1.0])
    gp = cp.SparseGP(clock, cp.kernels.RBF(2.0, 0.2))
    curve = gp.curve(np.random.default_rng(0).standard_normal((2, *gp.event_shape)))
    process, widths = cp.SigmoidCoxProcess(curve, bound, room=40), np.diff(clock.edges)
    rate = bound[:, None] * curve.values * clock.envelope
    draws = np.asarray(jax.jit(lambda fn: fn.sample(jax.random.key(0), (20_000,)))(process))
    assert draws.shape == (20_000, 2, 40)
    halves = np.sort([*clock.edges, *clock.centres])
    for row in range(2):
        expected = np.repeat(rate[row] * widths / 2, 2) * len(draws)
        found = np.histogram(draws[:, row], halves)[0]
        assert (abs(found - expected) < LIMIT * np.sqrt(expected)).all()
    times = np.array([clock.centres[1], clock.centres[4], np.inf])
    np.testing.assert_allclose(
        process.log_prob(times), np.log(rate[:, [1, 4]]).sum(1) - rate @ widths
    )
    assert (process.log_prob(clock.edges[:1] - 1) == -np.inf).all()
    np.testing.assert_allclose(process.thinned.expected + rate * widths, process.exposure)


def test_a_cox_draw_with_no_room_is_refused():
    gp = cp.SparseGP(cp.clocks.calendar(tiny_events()), cp.kernels.RBF())
    process = cp.SigmoidCoxProcess(gp.curve(np.zeros(gp.event_shape)), 100.0, room=5)
    with pytest.raises(Exception, match="Raise room"):
        np.asarray(process.sample(jax.random.key(0)))
