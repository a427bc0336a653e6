"""For any program, the engine's log density is NumPyro's, or the program is refused by name."""

import jax
import numpy as np
import pytest
from networks import tiny_network
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import log_density
from random_programs import NODES, Writer
from scipy import stats

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.hypers import Hyper

EVENTS = tiny_network(size=40, nodes=NODES)
SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed >= 8 else ()) for seed in range(110)]


def engine_log_density(engine, state, trace):
    """Put together from what the blocks sample by, and from nothing else."""
    plan, value = engine.plan, engine.sites(state)
    total = engine.factor_map.constant + engine.allocate(state).log_sum
    total -= sum(state.terms[term].expected().sum() for term in range(len(plan.specs)))
    for block in engine.weights:
        shape, rate = block.prior(state)
        total += stats.gamma.logpdf(value[block.name], shape, scale=1 / rate).sum()
    total += sum(stats.norm.logpdf(value[name]).sum() for name in plan.curves)
    for name, log in engine.hyper_logs(state).items():
        total += Hyper(engine.factor_map, [name]).log_prior(state, log.ravel()).sum() - log.sum()
    total += state.gradient.log_density if engine.gradient else 0
    for site in map(trace.get, plan.gradient):
        transform = biject_to(site["fn"].support)
        total -= np.sum(transform.log_abs_det_jacobian(transform.inv(site["value"]), site["value"]))
    return total


def check(seed):
    """The program's plan, or None if it is refused."""
    writer = Writer(seed)
    model = writer.model()
    print(writer.text)
    if writer.culprit:
        with pytest.raises(cp.UnsupportedModelError, match=repr(writer.culprit)):
            Engine.of(model, EVENTS, {})
        return None
    engine = Engine.of(model, EVENTS, {})
    theirs = jax.jit(jax.value_and_grad(lambda at: log_density(model, (EVENTS,), {}, at)[0]))
    for key in range(3):
        trace = handlers.trace(handlers.seed(model, key)).get_trace(EVENTS)
        drawn = [n for n, s in trace.items() if s.get("kwargs", {}).get("rng_key") is not None]
        assert set(drawn) <= set(engine.plan.shapes)
        values = {name: np.asarray(trace[name]["value"]) for name in engine.plan.shapes}
        state, (wanted, slopes) = engine.state_at(values), theirs(values)
        assert np.isfinite(wanted)
        assert engine_log_density(engine, state, trace) == pytest.approx(float(wanted), rel=1e-9)
        # A closed form must also be the right conditional, whose slope the density gives.
        counts = engine.allocate(state).counts
        for block in engine.weights:
            (shape, rate), own = block.prior(state), values[block.name]
            load = own * (rate + block.exposure(state, block.bindings))
            ours = shape - 1 + block.count(counts) - load
            np.testing.assert_allclose(
                ours, own * slopes[block.name], 1e-7, 1e-9 * (1 + load.max())
            )
    return engine.plan


@pytest.mark.parametrize("seed", SEEDS)
def test_the_engines_log_density_is_numpyros_at_draws_from_the_prior(seed, x64):
    check(seed)
    if seed % 8 == 7:
        jax.clear_caches()  # no two programs share compiled code, and it adds up
