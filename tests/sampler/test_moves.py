"""Each move alone leaves its target as it is. Thousands of components are the replicates."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from invariance import failures
from sampler_programs import NETWORKS, covariates, tiny_events
from scipy import stats

import contim_ppl as cp
from contim_ppl.building.terms import Slots
from contim_ppl.inference.blocks import hypers, ridge, sigmoid_gp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.jump import jump
from contim_ppl.inference.blocks.rescaling import Rescaling
from contim_ppl.inference.blocks.weights import Exposure, GammaBlock
from contim_ppl.priors import sample_weights
from contim_ppl.support.arrays import numerics

REPLICATES = 4000
EVENTS = tiny_events()


@pytest.fixture(autouse=True)
def _numerics():
    with numerics():
        yield


def block_of(engine, name):
    return next(block for block in [*engine.weights, *engine.curves] if block.name == name)


def curves(events, learned):
    with numpyro.plate("component", REPLICATES):
        scale = numpyro.sample("scale", dist.Gamma(1.5, 5.0))
        kernel = None if learned else cp.kernels.Matern(1.5, 0.2)
        f = cp.sample_curve("f", cp.clocks.calendar(events, 6), kernel, mean=-0.5)
    numpyro.sample("events", cp.EdgeProcess(events, [cp.background(scale, f)]), obs=events)


def moved_curves(learned, step, by_jumps=False):
    """Exact posterior draws given cell counts, before and after two ridge moves or two jumps."""
    engine, rng = Engine.of(curves, EVENTS, {"learned": learned}), np.random.default_rng(0)
    block, values = block_of(engine, "f"), {"scale": rng.gamma(1.5, 0.2, REPLICATES)}
    values["f"] = rng.standard_normal(engine.plan.shapes["f"])
    for name in engine.plan.hypers:
        prior = engine.wiring.reading.priors[name]
        values[name] = rng.lognormal(prior.loc[0], prior.scale[0], REPLICATES)
    state = engine.state_at(values)
    # The metric may be anything that does not depend on the present curve.
    state.tuning = {"f slope": np.full(state.mean["f"].shape, 0.5), "f": (step, 0)}
    state.tuning["f jump"] = step, 0
    exposure = state.cells(0)
    count = rng.poisson(exposure * values["scale"][:, None] * state.mean["f"]) * 1.0
    counts = [Slots(count.sum(axis=1), None, None, None, count)]

    def statistics():
        expected = exposure * state.value["scale"][:, None] * state.mean["f"]
        found = {name: state.value[name] for name in values} | {"latent": block.latent(state)}
        found["norm"] = (state.value["f"] ** 2).sum(axis=1)
        return found | {"likelihood": (count * np.log(expected) - expected).sum(axis=1)}

    before = statistics()
    for _ in range(2):
        if by_jumps:
            block.jump(state, *block.data(state, counts), rng)
        else:
            block.move(state, *block.data(state, counts), rng)
            block.scale.draw(state, counts, rng)
    return before, statistics()


def test_ridge_hmc_is_invariant():
    before, after = moved_curves(learned=False, step=0.5)
    assert not failures(before, after)
    assert np.mean(before["f"] != after["f"]) > 0.8


def test_the_walk_of_the_kernel_sites_is_invariant():
    before, after = moved_curves(learned=True, step=0.0)  # which holds HMC still
    assert not failures(before, after)
    assert np.mean(before["f_amplitude"] != after["f_amplitude"]) > 0.8
    assert np.mean(before["f_length_scale"] != after["f_length_scale"]) > 0.8


def test_a_ridge_move_that_miscounts_the_scale_is_caught(monkeypatch):
    move = ridge.move

    def miscounting(curve, places, priors, data, *rest):
        return move(curve, places, priors, data._replace(shape=data.shape + 0.5), *rest)

    monkeypatch.setattr(ridge, "move", miscounting)
    assert failures(*moved_curves(learned=False, step=0.5))


def test_the_jump_is_invariant_until_it_miscounts_the_scale(monkeypatch):
    before, after = moved_curves(learned=True, step=0.6, by_jumps=True)
    assert not failures(before, after)
    assert np.mean(before["scale"] != after["scale"]) > 0.8
    assert np.mean(before["f"] != after["f"]) > 0.8

    def miscounting(basis, level, coefficients, data, *rest):
        return jump(basis, level, coefficients, data._replace(shape=data.shape + 0.5), *rest)

    monkeypatch.setattr(sigmoid_gp, "jump", miscounting)
    assert failures(*moved_curves(learned=True, step=0.6, by_jumps=True))


def shared_weights(events):
    """One site in three slots of two terms, so that the trade is with two scales."""
    with numpyro.plate("component", REPLICATES):
        first = numpyro.sample("first", dist.Gamma(0.7, 2.0))
        second = numpyro.sample("second", dist.Gamma(3.0, 1.0))
        with numpyro.plate("node", events.num_nodes):
            weights = numpyro.sample("weights", dist.Gamma(0.5, 0.8))
    terms = [
        cp.background(first, sender=weights, receiver=weights),
        cp.background(second, sender=weights, name="other"),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


def test_rescaling_keeps_the_rate_and_the_prior():
    """A move that keeps the likelihood is right for the posterior if it is right for the prior."""
    engine, rng = Engine.of(shared_weights, EVENTS, {}), np.random.default_rng(0)
    before = {
        "first": rng.gamma(0.7, 1 / 2.0, REPLICATES),
        "second": rng.gamma(3.0, 1.0, REPLICATES),
        "weights": rng.gamma(0.5, 1 / 0.8, (EVENTS.num_nodes, REPLICATES)),
    }
    state, move = (
        engine.state_at(before),
        Rescaling.find(block_of(engine, "weights"), engine.weights, engine.events),
    )
    expected = [state.expected(term) for term in (0, 1)]

    def changes():
        return failures(*({n: side[n].T for n in before} for side in (before, state.value)))

    move.apply(state, rng)
    np.testing.assert_allclose([state.expected(term) for term in (0, 1)], expected, 1e-6)
    assert np.mean(before["first"] != state.value["first"]) > 0.8
    assert not changes()
    move.apply(state)  # to the mode, which is no valid move
    assert changes()


def learned_shapes(events):
    with numpyro.plate("component", REPLICATES):
        terms = [cp.background(0.2, sender=sample_weights("weights", events, 1.5))]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


@pytest.mark.parametrize("with_jacobian", [True, False])
def test_the_collapsed_shape_walk_is_invariant_with_its_jacobian(with_jacobian, monkeypatch):
    engine, rng = Engine.of(learned_shapes, EVENTS, {}), np.random.default_rng(0)
    prior = engine.wiring.reading.priors["weights_shape"]
    shape = rng.lognormal(prior.loc[0], prior.scale[0], REPLICATES)
    weights = rng.gamma(shape, 1 / shape, (EVENTS.num_nodes, REPLICATES))
    state = engine.state_at({"weights": weights, "weights_shape": shape})
    count = rng.poisson(weights * 0.2 * (EVENTS.num_nodes - 1) * 12) * 1.0

    def statistics():
        shape, weights = state.value["weights_shape"], state.value["weights"].T
        return {"shape": shape, "weights": weights, "spread": weights.var(axis=1) * shape}

    if not with_jacobian:
        log_prior = hypers.Hyper.log_prior
        monkeypatch.setattr(hypers.Hyper, "log_prior", lambda *a: log_prior(*a) - a[-1])
    before = statistics()
    for _ in range(3):
        block_of(engine, "weights").draw(state, [Slots(None, count, None, None, None)], rng)
    assert bool(failures(before, statistics())) != with_jacobian
    assert np.mean(shape != state.value["weights_shape"]) > 0.8


def test_integrating_weights_out_divides_the_joint_by_their_conditional():
    engine, rng = Engine.of(covariates, EVENTS, {}), np.random.default_rng(0)
    assert [[block.name for block in group] for group in engine.collapsible] == [
        ["talk"],
        ["popular"],
    ]
    gradient = engine.gradient
    state = engine.state_at({name: rng.gamma(2.0, 0.5, 4) for name in ("talk", "popular")})
    counts = engine.allocate(state, rng)
    density = jax.jit(gradient.log_density)
    for (block,) in engine.collapsible:
        gaps = []
        for point in rng.normal(0, 0.7, (4, gradient.size)):
            gradient.set(state, point)
            shape, rate, _ = block.prior(state)
            exposure = Exposure(state, block, block.bindings).at()
            conditional = stats.gamma(shape + block.count(counts), scale=1 / (rate + exposure))
            joint, marginal = (
                density(point[None], gradient.collapsing(state, counts, own))
                for own in ([], [block])
            )
            gaps.append(joint - marginal - conditional.logpdf(state.value[block.name]).sum())
        assert np.ptp(gaps) < 1e-9


def coupled(events):
    """One site at both ends of a background, a pair relation and a node relation."""
    with numpyro.plate("component", 2), numpyro.plate("node", events.num_nodes):
        weights = numpyro.sample("weights", dist.Gamma(0.5, 0.5))
    ends = {"sender": weights, "receiver": weights}
    pair = cp.GroupEffect(np.arange(events.num_nodes) % 2, np.array([[1.0, 3.0], [0.4, 2.0]]))
    kernel = cp.exponential_curve(cp.clocks.log_lag(events, 5), np.array([0.3, 2.0]))
    terms = [
        cp.background(0.3, **ends, pair=pair),
        cp.excitation(cp.relations.REPEAT, 0.5, kernel, **ends, pair=pair),
        cp.excitation(cp.relations.SENDER_SENT, 0.2, kernel, **ends),
        cp.excitation(cp.relations.RECEIVER_RECEIVED, 0.1, kernel, **ends, pair=pair),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_coupled_scan_is_a_scan_node_by_node(network):
    engine = Engine.of(coupled, tiny_events(40, 7, **NETWORKS[network]), {})
    rng = np.random.default_rng(0)
    start, unit = rng.gamma(1.0, 1.0, (7, 2)), rng.gamma(4.0, 1.0, (7, 2))

    def integral(weights, node, value):
        state = engine.state_at(
            {"weights": np.where(np.arange(7)[:, None] == node, value, weights)}
        )
        return sum(state.expected(term) for term in range(4))

    literal = start.copy()
    for node in range(
        7
    ):  # the integral is linear in one node's weight, and that slope is its exposure
        literal[node] = unit[node] / (0.5 + integral(literal, node, 2) - integral(literal, node, 1))
    scanned = GammaBlock.scan(
        block_of(engine, "weights"), engine.state_at({"weights": start}), unit, 0.5
    )
    np.testing.assert_allclose(scanned, literal, 1e-8)
