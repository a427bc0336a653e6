"""`PolyaGammaGibbs` under `numpyro.infer.MCMC`."""

import importlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from invariance import LIMIT
from numpyro.infer import MCMC
from sampler_programs import regression, tiny_events

import contim_ppl as cp
from contim_ppl.inference.sampling.mcmc import as_program

pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")
EVENTS = tiny_events()
slow = pytest.mark.slow


def constant(events, shape=2.0):
    rate = numpyro.sample("rate", dist.Gamma(shape, 30.0))
    numpyro.deterministic("twice", 2 * rate)
    numpyro.sample("events", cp.EdgeProcess(events, [cp.background(rate)]), obs=events)


def sampler(model, num_samples=20, **settings):
    kernel = cp.PolyaGammaGibbs(model)
    return MCMC(
        kernel, num_warmup=10, num_samples=num_samples, **{"progress_bar": False} | settings
    )


def assert_is_the_posterior(draws, shape=2.0):
    """Draws of `constant` are independent Gamma variables: 12 pairs are at risk for 12 units."""
    shape, rate, draws = shape + len(EVENTS), 30.0 + 12 * 12, np.ravel(draws)
    assert len(np.unique(draws)) > 0.99 * len(draws)
    assert abs(draws.mean() * rate - shape) < LIMIT * np.sqrt(shape / len(draws))
    assert abs(draws.var() * rate**2 / shape - 1) < LIMIT * np.sqrt((2 + 6 / shape) / len(draws))


def test_draws_follow_the_posterior_and_the_key_alone():
    mcmc = sampler(constant, 150, num_chains=2, chain_method="vectorized")
    runs = []
    for key in (0, 1, 0):
        mcmc.run(jax.random.key(key), EVENTS)
        runs.append(mcmc.get_samples(group_by_chain=True))
    assert (runs[0]["rate"].shape, runs[0]["rate"].dtype) == ((2, 150), np.float32)
    assert_is_the_posterior([runs[0]["rate"], runs[1]["rate"]])
    np.testing.assert_array_equal(runs[0]["rate"], runs[2]["rate"])
    np.testing.assert_allclose(runs[0]["twice"], 2 * runs[0]["rate"])
    fit = cp.to_fit(mcmc)
    assert (fit.method, fit.converged) == ("gibbs", True)
    np.testing.assert_array_equal(fit.sites["rate"], runs[0]["rate"])


@slow
def test_other_arguments_reach_the_model_however_they_are_passed(x64):
    mcmc = sampler(constant, 150, num_chains=2, chain_method="sequential", jit_model_args=True)
    for shape, args, kwargs in [
        (40.0, (EVENTS, 40.0), {}),
        (9.0, (), {"events": EVENTS, "shape": 9.0}),
    ]:
        mcmc.run(jax.random.key(0), *args, **kwargs)
        assert mcmc.get_samples()["rate"].dtype == np.float64
        assert_is_the_posterior(mcmc.get_samples()["rate"], shape)


@slow
@pytest.mark.arviz
def test_a_clustered_model_goes_on_from_its_warm_up_and_reaches_arviz():
    import arviz as az

    mcmc = sampler(cp.models.np_hp_c, num_chains=2, chain_method="sequential")
    mcmc.warmup(jax.random.key(0), EVENTS, components=2)
    with pytest.raises(ValueError, match="no draws"):
        cp.to_fit(mcmc)
    runs = []
    for _ in range(2):
        mcmc.run(jax.random.key(1), EVENTS, components=2)
        runs.append(mcmc.get_samples())
    jax.tree.map(np.testing.assert_array_equal, *runs)
    fit = cp.to_fit(pickle.loads(pickle.dumps(mcmc)))
    np.testing.assert_allclose(fit.labels.sum(axis=1), np.ones(len(EVENTS)))
    assert np.isfinite(fit.log_likelihood(EVENTS))
    for data in (fit.idata, az.from_numpyro(mcmc)):
        assert np.isfinite(az.summary(data, var_names=list(fit.sites), round_to=6)["mean"]).all()


@slow
def test_a_chain_with_gradient_sites_starts_from_init_params(x64):
    mcmc = sampler(regression)
    mcmc.warmup(jax.random.key(0), EVENTS, collect_warmup=True, init_params={"decay": np.log(0.25)})
    assert (np.diff(mcmc.get_samples()["decay"]) != 0).any()
    kernel = mcmc.sampler
    assert kernel.init(jax.random.key(0), 0, {"decay": np.log(0.25)}, (EVENTS,)).z["decay"] == 0.25
    with pytest.raises(ValueError, match="speed"):
        kernel.init(jax.random.key(0), 0, {"speed": 0.0}, (EVENTS,))


@slow
def test_a_program_that_gibbs_refuses_is_refused_with_its_site():
    def model(events):
        numpyro.sample("coin", dist.Bernoulli(0.5))
        constant(events)

    with pytest.raises(cp.UnsupportedModelError, match="coin"):
        sampler(model).run(jax.random.key(0), EVENTS)


EDITABLE = """
import numpyro, numpyro.distributions as dist, contim_ppl as cp
SHAPE = 2.0
def model(events, extra):
    rate = numpyro.sample("rate", dist.Gamma(SHAPE + extra[0], 30.0))
    numpyro.deterministic("shape", SHAPE + extra[0] + 0 * rate)
    numpyro.sample("events", cp.EdgeProcess(events, [cp.background(rate)]), obs=events)
"""


@slow
def test_each_run_samples_the_model_as_the_caller_holds_it(tmp_path, monkeypatch):
    path, extra = tmp_path / "edited_model.py", np.zeros(1)
    path.write_text(EDITABLE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(path.stem)
    mcmc = sampler(module.model, 200)

    def check(shape):
        mcmc.run(jax.random.key(0), EVENTS, extra=extra)
        assert_is_the_posterior(mcmc.get_samples()["rate"], shape)
        assert (mcmc.get_samples()["shape"] == shape).all()
        return mcmc.sampler._worker

    assert check(2.0) is check(2.0)
    extra[0] = 20.0
    with pytest.raises(ValueError, match="changed since"):
        cp.to_fit(mcmc)
    check(22.0)
    module.SHAPE = 50.0
    check(70.0)
    path.write_text("raise ImportError")
    extra[0] = 0.0
    check(50.0)


@slow
def test_a_model_that_cannot_reach_the_worker_as_it_is_here_is_refused():
    with (
        numpyro.handlers.condition(data={"decay": 0.3}),
        pytest.raises(cp.UnsupportedModelError, match="'regression' as it is here"),
    ):
        sampler(regression).run(jax.random.key(0), EVENTS)


def test_the_events_are_found_among_several_arguments():
    def model(other, events):
        constant(events)

    assert as_program(model, (tiny_events(30), EVENTS), {})[1] is EVENTS


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, numpyro
numpyro.set_host_device_count({chains})
import contim_ppl as cp
from sampler_programs import tiny_events
kernel = cp.PolyaGammaGibbs(cp.models.np_hp)
mcmc = numpyro.infer.MCMC(kernel, num_warmup=5, num_samples=5, num_chains={chains})
mcmc.run(jax.random.key(0), tiny_events(20_000, 300), components=2)
for draws in mcmc.get_samples().values():
    assert len(np.unique(draws, axis=0)) > {chains}
"""


@slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.parametrize("chains", [1, 2])
def test_one_core_is_enough_even_for_parallel_chains(chains):
    """With a progress bar and this many events, sweeps inside the callback would deadlock."""
    paths = [Path(__file__).parent, Path(cp.__file__).parents[1]]
    environment = {k: v for k, v in os.environ.items() if k not in ("CI", "PYTEST_XDIST_WORKER")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-c", ON_ONE_CORE.format(chains=chains)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
