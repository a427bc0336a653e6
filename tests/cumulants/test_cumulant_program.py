import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hawkes_oracles import CHAIN
from numpyro.infer.util import log_density
from scipy import stats

import contim_ppl as cp
from contim_ppl.cumulants.program import _Softplus


def noisy_chain(end):
    plain = cp.translate(cp.simulate_hawkes(CHAIN, 0.01, end, seed=1), sd=2)
    return cp.EventStreams(np.array(["a", "b", "c"])[plain.stream], plain.time)


@pytest.fixture(scope="module")
def streams():
    return noisy_chain(2e6)


@pytest.fixture(scope="module")
def observed(streams):
    return cp.observe_cumulants(streams)


def test_residuals_at_the_truth_are_standard_normal():
    residuals = []
    for seed in range(40):
        streams = cp.simulate_hawkes(CHAIN, 0.01, 1e6, seed=seed)
        observed = cp.observe_cumulants(streams, bandwidth=25)
        residuals.append(observed.value - cp.CumulantLikelihood(CHAIN, observed).mean)
    assert np.abs(np.mean(residuals, axis=0)).max() < 4 / np.sqrt(40)
    assert abs(np.var(residuals) - 1) < 4 * np.sqrt(2 / np.size(residuals))


def test_density_batches_and_survives_jit(observed):
    likelihood = cp.CumulantLikelihood(np.stack([CHAIN, CHAIN.T, 4 * CHAIN]), observed)
    assert likelihood.sample(jax.random.key(0), (5,)).shape == (5, 3, 15)
    right, mirrored, explosive = jax.jit(lambda d: d.log_prob(observed.value))(likelihood)
    assert right == pytest.approx(stats.norm(likelihood.mean[0]).logpdf(observed.value).sum(), 1e-4)
    assert mirrored < right - 50
    assert explosive == -np.inf


def test_the_sampling_scale_leaves_the_posterior_unchanged(observed):
    options = {"prior": dist.HalfNormal(0.3)}
    rescaled = numpyro.handlers.reparam(cp.cumulant_hawkes, {"excitation": _Softplus(observed.sd)})
    gaps = []
    with jax.enable_x64(True):
        for raw in np.random.default_rng(0).normal(0, 3, (2, 3, 3)):
            value = observed.sd * np.logaddexp(0, raw)
            ours, _ = log_density(rescaled, (observed,), options, {"excitation_raw": raw})
            plain, _ = log_density(cp.cumulant_hawkes, (observed,), options, {"excitation": value})
            gaps.append(float(ours - plain) - np.log(stats.logistic.cdf(raw)).sum())
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


@pytest.mark.arviz
def test_nuts_recovers_the_matrix_with_labelled_dims():
    import arviz as az

    # A shorter record leaves a small mode with a reversed edge, in which a short chain can linger.
    streams = noisy_chain(1e7)
    idata = cp.sample_cumulants(
        streams, num_chains=1, num_warmup=300, num_samples=300, progress_bar=False
    )
    draws = idata.posterior["excitation"]
    assert draws.dims == ("chain", "draw", "target", "source")
    assert np.abs(draws.mean(["chain", "draw"]).values - CHAIN).max() < 0.06
    assert {"excitation[b, a]", "baseline[c]", "density"} <= set(az.summary(idata).index)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
@pytest.mark.arviz
def test_a_program_of_ones_own_agrees_with_quadrature(streams, observed):
    def model(observed, pattern):
        gain = numpyro.sample("gain", dist.Uniform(0, 2))
        numpyro.sample("k", cp.CumulantLikelihood(gain * pattern, observed), obs=observed.value)

    idata = cp.sample_cumulants(streams, model, pattern=CHAIN, progress_bar=False)
    draws, grid = idata.posterior["gain"].values, np.linspace(0.9, 1.1, 2001)
    density = cp.CumulantLikelihood(grid[:, None, None] * CHAIN, observed).log_prob(observed.value)
    weights = np.exp(np.asarray(density - density.max(), float))
    mean, sd = np.average(grid, weights=weights), np.sqrt(np.cov(grid, aweights=weights, ddof=0))
    effective = numpyro.diagnostics.effective_sample_size(draws)
    assert abs(draws.mean() - mean) < 4 * sd / np.sqrt(effective)
    assert abs(draws.std() / sd - 1) < 4 / np.sqrt(effective)


def test_refusals(observed):
    with pytest.raises(ValueError, match="at most 30 streams"):
        cp.observe_cumulants(cp.EventStreams(np.arange(31), np.arange(31)))
    with pytest.raises(ValueError, match="'b' have no events"):
        cp.observe_cumulants(cp.EventStreams(["a", "a"], [0, 1], streams=["b"]))
    with pytest.raises(ValueError, match="3×3"):
        cp.CumulantLikelihood(np.zeros((2, 2)), observed)
