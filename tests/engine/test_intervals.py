"""What `vi` does to its intervals after the ascent."""

import dataclasses

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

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
