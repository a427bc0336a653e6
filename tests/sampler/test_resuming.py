"""What `resume=` pools is of one model, and a run that diverged says so."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from sampler_programs import tiny_events

import contim_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")
EVENTS = tiny_events()
X = (1.0, 2.0, 3.0, 4.0)


def sample(model, events=EVENTS, **options):
    settings = {"num_chains": 2, "num_warmup": 0, "num_samples": 4, "progress_bar": False}
    return cp.gibbs(model, events, **settings | options)


def senders(events, shape=2.0, x=X, end="sender", name="background", note=""):
    w = numpyro.sample("w", dist.Gamma(shape, 1.0).expand([4]))
    terms = [cp.background(name=name, **{end: w * np.array(x)})]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("fits") / "fit.nc"
    sample(senders, note="first").save(path)
    return cp.load(path)


def test_the_same_model_goes_on_however_it_is_spelled(saved):
    longer = sample(lambda events: senders(events, 2), tiny_events(), resume=saved)
    longest = sample(senders, x=np.array(X), note="first", resume=longer)
    assert longest.sites.sizes["draw"] == 12
    assert longest.sites.isel(draw=slice(4)).equals(saved.sites)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"shape": 2.01}, "density of site 'w'"),
        ({"x": X[::-1]}, "term 'background'"),
        ({"end": "receiver"}, "receiver of term 'background'"),
        ({"name": "other"}, "term"),
        ({"note": "second"}, "option note"),
    ],
)
def test_another_model_is_refused(saved, options, named):
    with pytest.raises(ValueError, match=f"differs in .*{named}"):
        sample(senders, resume=saved, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"source": EVENTS.target, "target": EVENTS.source},
        {"t_end": 13.0},
        {"t_gaps": [[5.2, 5.7]]},
        {"nodes": np.arange(1, 5)},
    ],
)
@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_other_events_are_refused(saved, change, has_fingerprint):
    fit = saved if has_fingerprint else dataclasses.replace(saved, fingerprint=None)
    with pytest.raises(ValueError, match=f"the events .*{next(iter(change))}"):
        sample(senders, EVENTS.replace(**change), resume=fit)


def test_a_fit_that_was_saved_without_a_fingerprint_goes_on_and_gains_one(saved):
    longer = sample(senders, resume=dataclasses.replace(saved, fingerprint=None))
    assert longer.sites.sizes["draw"] == 8
    assert longer.divergences is None
    with pytest.raises(ValueError, match="differs"):
        sample(senders, shape=3.0, resume=longer)


def cliff(events, height=1e5):
    """Mixes well, but a trajectory that passes x = 1.5 diverges."""
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("cliff", -height * jnp.maximum(x - 1.5, 0))
    senders(events)


def test_divergences_inside_gibbs_are_counted_through_thinning_and_resuming():
    settings = {"num_chains": 1, "num_warmup": 100, "num_samples": 400}
    with pytest.warns(cp.ConvergenceWarning, match="diverged"):
        fit = sample(cliff, **settings)
    assert not fit.converged
    assert 0 < fit.divergences < 400
    assert sample(cliff, **settings, thinning=4).divergences == fit.divergences
    assert sample(cliff, **settings, resume=fit).divergences > fit.divergences


@pytest.mark.parametrize("kernel", [NUTS, pytest.param(cp.PolyaGammaGibbs, marks=pytest.mark.slow)])
def test_divergences_reach_to_fit_also_from_a_run_that_is_set_to_go_on(kernel):
    mcmc = MCMC(kernel(cliff), num_warmup=150, num_samples=1000, progress_bar=False)
    mcmc.warmup(jax.random.key(0), EVENTS, collect_warmup=True)
    with pytest.raises(ValueError, match="no draws"):
        cp.to_fit(mcmc)
    mcmc.run(jax.random.key(1), EVENTS)
    mcmc.post_warmup_state = mcmc.last_state
    count = int(mcmc.get_extra_fields()["diverging"].sum())
    with pytest.warns(cp.ConvergenceWarning, match=f"diverged in {count} "):
        fit = cp.to_fit(mcmc)
    assert (fit.converged, fit.divergences) == (False, count)
    assert count


@pytest.mark.slow
def test_a_smooth_posterior_has_no_divergences():
    fit = sample(cliff, height=0.0, num_warmup=150, num_samples=400)
    assert (fit.converged, fit.divergences) == (True, 0)
