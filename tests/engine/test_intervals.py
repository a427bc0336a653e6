"""What `vi` does to its intervals after the ascent."""

import dataclasses

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import truths
from networks import tiny_network
from scipy import stats

import contim_ppl as cp


def faint_curve(events):
    """A curve with 40 events among 40,000. Its expected counts are smooth, and say nothing."""
    clock = cp.clocks.calendar(events, 48)
    with numpyro.plate("component", 1):
        scale = numpyro.sample("scale", dist.Gamma(1e4, 1e4 / 0.01))
        f = cp.sample_curve("f", clock)
    terms = [cp.background(scale, f), cp.background(5.0, name="known")]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


def test_a_kernel_that_the_events_cannot_see_keeps_its_prior():
    window = cp.EdgeEvents.empty(5, 0.0, 400.0)
    events = cp.EdgeProcess(window, [cp.background(5.005)]).simulate(0)
    fit = cp.vi(faint_curve, events, progress_bar=False)
    for name, median, deviation in [("f_amplitude", 2.0, 0.3), ("f_length_scale", 0.2, 0.5)]:
        logs = np.log(fit.sites[name].to_numpy() / median) / deviation
        # The Monte Carlo error of 400 stratified draws is under 0.05.
        assert abs(logs.mean()) < 0.2, name
        assert abs(logs.std() - 1) < 0.2, name


def test_a_bounded_kernel_site_that_the_events_cannot_see_keeps_its_prior():
    def model(events):
        with numpyro.plate("component", 2):
            length = numpyro.sample("length", dist.Uniform(0.1, np.array([0.2, 0.5])))
            f = cp.sample_curve("f", cp.clocks.calendar(events, 12), cp.kernels.RBF(0.01, length))
        terms = [cp.background(np.full(2, 0.25), f)]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    draws = cp.vi(model, tiny_network(size=60, nodes=5), progress_bar=False).sites["length"]
    ranks = (draws.to_numpy().reshape(-1, 2) - 0.1) / [0.1, 0.4]
    assert (stats.kstest(ranks, "uniform").pvalue > 0.001).all()


@pytest.mark.filterwarnings("ignore::contim_ppl.DataWarning")
@pytest.mark.parametrize("seed", range(3))
def test_draws_of_a_curve_that_switches_on_and_off_still_fit_the_events(seed):
    rng = np.random.default_rng(seed)
    burst = rng.integers(12, size=1500)
    time = rng.uniform(0, 100, 12)[burst] + rng.exponential(0.3, 1500)
    sender = (burst + rng.integers(3, size=1500)) % 10
    events = cp.EdgeEvents(sender, (sender + rng.integers(1, 3, 1500)) % 10, time)
    fit = cp.vi(cp.models.np_pp, events, num_samples=12, progress_bar=False)
    draws = (dataclasses.replace(fit, mean_rate=fit.rates.draw(d)) for d in range(12))
    losses = [fit.log_likelihood(events) - draw.log_likelihood(events) for draw in draws]
    # A draw loses half a nat for each parameter that the events decide, and there are 300 in all.
    assert np.median(losses) < 300


def test_kernels_of_components_that_trade_off_stay_near_their_mode():
    events, truth = truths.network("ties that open and close", 0.2, 2 / 24, seed=101)
    posterior = cp.vi(cp.models.np_hp, events, progress_bar=False).posterior
    assert posterior["f_length_scale"].median(("chain", "draw")).min() > 0.2 / np.exp(3 * 0.5)
    assert posterior["branching_ratio"].mean() == pytest.approx(truth, abs=0.05)


# Two sites of which the events see one function alone: their priors, and that function.
RIDGES = {
    "sum": (dist.LogNormal(-2.0), dist.LogNormal(-2.0), lambda a, b: a + b),
    "bound": (dist.LogNormal(1.0, 0.5), dist.Uniform(), lambda a, b: a * b),
    "share of a scale": (dist.Gamma(2.0, 2.0), dist.Beta(2.0, 2.0), lambda a, b: a * b),
}


@pytest.mark.parametrize(("name", "size"), [("sum", 60), ("bound", 600), ("share of a scale", 60)])
def test_draws_follow_a_bent_ridge(name, size):
    first, second, rate_of = RIDGES[name]

    def model(events):
        rate = rate_of(numpyro.sample("a", first), numpyro.sample("b", second))
        terms = [cp.background(numpyro.deterministic("rate", rate))]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    a, b = np.geomspace(1e-3, 30, 2000)[:, None], np.linspace(0.0005, 0.9995, 1000)
    weights = a * np.exp(np.asarray(first.log_prob(a)) + np.asarray(second.log_prob(b)))
    weights *= stats.poisson.pmf(size, 240 * rate_of(a, b))
    sites = cp.vi(model, tiny_network(size=size, nodes=5), progress_bar=False).sites
    for site, grid in {"a": a, "b": b, "rate": rate_of(a, b)}.items():
        mean = np.average(grid + 0 * weights, weights=weights)
        deviation = np.sqrt(np.average((grid - mean) ** 2 + 0 * weights, weights=weights))
        assert abs(sites[site].mean() - mean) < 0.35 * deviation, site
        assert 0.6 * deviation < sites[site].std() < 1.4 * deviation, site


def test_weights_that_make_up_for_a_site_keep_the_rates_mean():
    def model(events):
        level = numpyro.sample("level", dist.LogNormal())
        weights = numpyro.sample("weights", dist.Exponential(2.0).expand([5]))
        terms = [cp.background(sender=numpyro.deterministic("rates", level * weights))]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    sites = cp.vi(model, tiny_network(size=600, nodes=5), progress_bar=False).sites
    # So many events leave the priors no say: the count has mean 600 and deviation √600.
    expected = 48 * sites["rates"].to_numpy().sum(axis=-1)
    assert abs(expected.mean() - 600) < 0.35 * np.sqrt(600)
