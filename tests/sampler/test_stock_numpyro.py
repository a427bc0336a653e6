"""NumPyro's own tools run on the built-in programs, and `to_fit` takes their results."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide, init_to_mean
from numpyro.infer.svi import SVIRunResult
from numpyro.infer.util import log_density
from sampler_programs import PAPER_MODELS, regression, tiny_events
from scipy import stats

import contim_ppl as cp
from contim_ppl.distributions.process import PaddedEvents
from contim_ppl.inference.tracing.program import Program
from contim_ppl.support.arrays import numerics

EVENTS = tiny_events(40)
ACTIVITY = np.array([0.1, 0.2, 0.3, 0.7])
slow = pytest.mark.slow
both_precisions = pytest.mark.parametrize("x64", [False, True])
NAMES = [*PAPER_MODELS, "exponential_hawkes", "relational"]


def senders(events):
    """Its posterior is Gamma(2 + sent, 1 + 36) for each of the four nodes."""
    rates = numpyro.sample("rates", dist.Gamma(2.0, 1.0).expand([events.num_nodes]))
    numpyro.sample("events", cp.EdgeProcess(events, [cp.background(sender=rates)]), obs=events)


POSTERIOR = stats.gamma(2 + np.bincount(EVENTS.source), scale=1 / 37)


def typical(model):
    """The prior means, labels of zero, and curves that are not flat."""
    with numerics():
        program = Program(model, EVENTS, {})
        values = program.evaluate(lambda run: {n: run.sites[n]["value"] for n in run.latent}, {})
    return {n: x + 0.3 if x.dtype.kind == "f" and not x.any() else x for n, x in values.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "np_hp_c" else slow) for n in NAMES]
)
def test_log_density_is_the_same_in_both_precisions(name):
    model = getattr(cp.models, name)
    values, found = typical(model), []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            found.append(jax.jit(lambda at: log_density(model, (EVENTS,), {}, at)[0])(values))
    assert [value.dtype for value in found] == [np.float32, np.float64]
    assert np.isfinite(float(found[1]))
    np.testing.assert_allclose(*found, 1e-5)


@slow
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_render_model_draws_the_edges_into_the_events(name):
    model = getattr(cp.models, name)
    source = numpyro.render_model(model, (EVENTS,), render_distributions=True).source
    assert "EdgeProcess" in source
    for site, value in typical(model).items():
        assert value.dtype.kind == "i" or f"\t{site} -> " in source


@slow
@both_precisions
def test_predictive_gives_events_for_one_draw_and_padded_events_for_many(x64):
    model = handlers.uncondition(senders)
    rates = np.tile([0.1, 0.2, 0.3, 0.4], (300, 1))
    with jax.enable_x64(x64):
        one = Predictive(model, num_samples=1)(jax.random.key(0), EVENTS)["events"]
        many = Predictive(model, {"rates": rates})(jax.random.key(0), EVENTS)["events"]
    assert isinstance(many, PaddedEvents)
    draws = many.unpack(EVENTS)
    assert len(draws) == 300
    sent = sum(np.bincount(draw.source, minlength=4) for draw in draws)
    assert (np.abs(sent - 36 * rates.sum(0)) < 5 * np.sqrt(36 * rates.sum(0))).all()
    for draw in [*draws, *(one.unpack(EVENTS) if isinstance(one, PaddedEvents) else [one])]:
        assert (draw.start, draw.end) == (EVENTS.start, EVENTS.end)
        assert (np.diff(draw.t) > 0).all()


@slow
@pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")
@pytest.mark.parametrize(("name", "x64"), [("np_hp", False), ("np_hp_c", True)])
def test_a_posterior_predictive_of_a_built_in_program(name, x64):
    model = getattr(cp.models, name)
    fit = cp.vi(model, EVENTS, components=2, num_samples=40, progress_bar=False)
    sites = {name: site.data.reshape(-1, *site.shape[2:]) for name, site in fit.sites.items()}
    with jax.enable_x64(x64):
        draws = Predictive(handlers.uncondition(model), sites)(
            jax.random.key(0), EVENTS, components=2
        )
    assert 20 < np.median([len(draw) for draw in draws["events"].unpack(EVENTS)]) < 80


@slow
@pytest.mark.parametrize(("name", "x64"), [("np_hp", False), ("exponential_hawkes", True)])
def test_nuts_and_svi_fit_a_built_in_program_alike(name, x64):
    model = getattr(cp.models, name)
    with jax.enable_x64(x64):
        mcmc = MCMC(
            NUTS(model, max_tree_depth=6), num_warmup=150, num_samples=150, progress_bar=False
        )
        mcmc.run(jax.random.key(0), EVENTS, components=2)
        guide = autoguide.AutoNormal(model, init_loc_fn=init_to_mean)
        svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO(), components=2)
        result = svi.run(jax.random.key(0), 1500, EVENTS, progress_bar=False)
        with warnings.catch_warnings(action="ignore", category=cp.ConvergenceWarning):
            fits = cp.to_fit(mcmc), cp.to_fit(svi, result, EVENTS)
    assert [fit.method for fit in fits] == ["nuts", "svi"]
    assert abs(fits[0].log_likelihood(EVENTS) - fits[1].log_likelihood(EVENTS)) < 0.15 * len(EVENTS)
    assert 30 < fits[0].derived["expected_events"].mean() < 50


@pytest.mark.parametrize(
    "guide", [autoguide.AutoNormal, pytest.param(autoguide.AutoMultivariateNormal, marks=slow)]
)
def test_svi_converts_to_a_fit_that_warns_until_it_has_settled(guide):
    svi = SVI(
        senders, guide(senders), numpyro.optim.Adam(lambda i: 0.05 / (1 + i / 200)), Trace_ELBO()
    )
    result = svi.run(jax.random.key(0), 3000, EVENTS, progress_bar=False)
    fit = cp.to_fit(svi, result, EVENTS)
    rates = fit.sites["rates"]
    assert fit.converged
    assert rates.dims == ("chain", "draw", "node")
    assert (np.abs(rates.mean(("chain", "draw")) - POSTERIOR.mean()) < 0.5 * POSTERIOR.std()).all()
    np.testing.assert_allclose(rates.std(("chain", "draw")), POSTERIOR.std(), 0.35)
    np.testing.assert_allclose(fit.intensity(EVENTS, 0, 1, 5), rates[..., 0].mean(), 0.15)
    with pytest.warns(cp.ConvergenceWarning, match="still falling"):
        assert not cp.to_fit(svi, result._replace(losses=-np.arange(100.0)), EVENTS).converged
    with pytest.raises(ValueError, match="NaN"):
        cp.to_fit(
            svi, result._replace(params=jax.tree.map(lambda x: x * np.nan, result.params)), EVENTS
        )


def test_an_endless_number_of_draws_is_refused_at_once():
    svi = SVI(senders, autoguide.AutoDelta(senders), numpyro.optim.Adam(0.1), Trace_ELBO())
    result = SVIRunResult({}, None, np.zeros(1))
    for method, arguments in [
        (cp.vi, [senders]),
        (cp.gibbs, [senders]),
        (cp.to_fit, [svi, result]),
    ]:
        with pytest.raises(ValueError, match="num_samples="):
            method(*arguments, EVENTS, num_samples=10**10)


@slow
def test_a_program_with_a_global_array_converts_from_float32():
    def model(events):
        rate = numpyro.sample("rate", dist.LogNormal())
        terms = [cp.background(sender=rate + ACTIVITY)]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    mcmc = MCMC(NUTS(model), num_warmup=10, num_samples=10, progress_bar=False)
    mcmc.run(jax.random.key(0), EVENTS)
    with pytest.warns(cp.ConvergenceWarning):
        fit = cp.to_fit(mcmc)
    rate = fit.sites["rate"].mean()
    np.testing.assert_allclose(fit.intensity(EVENTS, 3, 0, 5), rate + ACTIVITY[3], 1e-6)


def test_to_fit_says_what_it_takes():
    mcmc = MCMC(NUTS(regression), num_warmup=1, num_samples=1)
    with pytest.raises(ValueError, match="no draws"):
        cp.to_fit(mcmc)
    with pytest.raises(TypeError, match="alone"):
        cp.to_fit(mcmc, EVENTS)
    with pytest.raises(TypeError, match="to_fit"):
        cp.to_fit({"slope": np.zeros(3)})
