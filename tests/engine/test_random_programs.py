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
from contim_ppl.inference.blocks.weights import Exposure

EVENTS = tiny_network(size=40, nodes=NODES)
SEEDS = [pytest.param(seed, marks=pytest.mark.slow if seed >= 8 else ()) for seed in range(110)]


def engine_log_density(engine, state, trace):
    """Put together from what the blocks sample by, and from nothing else."""
    plan, value = engine.plan, state.value
    total = engine.wiring.constant + engine.allocator.allocate(state, state.rate())[0]
    total -= sum(state.expected(term).sum() for term in range(len(plan.specs)))
    for block in engine.weights:
        shape, rate, _ = block.prior(state)
        total += stats.gamma.logpdf(value[block.name], shape, scale=1 / rate).sum()
    total += sum(stats.norm.logpdf(value[name]).sum() for name in plan.curves)
    total += sum(Hyper(name).bound(state) - np.log(value[name]).sum() for name in plan.hypers)
    total += state.spread[engine.gradient.name][1] if engine.gradient else 0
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
        counts = engine.allocator.allocate(state, state.rate())[1]
        for block in engine.weights:
            (shape, rate, _), own = block.prior(state), values[block.name]
            load = own * (rate + Exposure(state, block, block.bindings).at())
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
