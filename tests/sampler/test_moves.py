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
from contim_ppl.inference.blocks import hypers
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.rescaling import Rescaling
from contim_ppl.inference.blocks.state import StepSize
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


def curves(events, kernel):
    """The kernel is "fixed", or its sites are each curve's "own", or one of them is "shared"."""
    amplitude = (
        numpyro.sample("f_amplitude", dist.LogNormal(0.7, 0.3)) if kernel == "shared" else 1.5
    )
    with numpyro.plate("component", 2 if kernel == "shared" else REPLICATES):
        scale = numpyro.sample("scale", dist.Gamma(1.5, 5.0))
        given = None if kernel == "own" else cp.kernels.Matern(amplitude, 0.2)
        f = cp.sample_curve("f", cp.clocks.calendar(events, 6), given, mean=-0.5)
    numpyro.sample("events", cp.EdgeProcess(events, [cp.background(scale, f)]), obs=events)


def moved_curves(engine, rng, step=0.5, miscount=0.0, tuned=None):
    """Exact posterior draws given cell counts, before and after five ridge moves; and the state."""
    block, shapes = block_of(engine, "f"), engine.plan.shapes
    values = {"scale": rng.gamma(1.5, 0.2, shapes["scale"]), "f": rng.standard_normal(shapes["f"])}
    for name in engine.plan.hypers:
        prior = engine.factor_map.reading.priors[name]
        values[name] = rng.lognormal(prior.loc[0], prior.scale[0], shapes[name])
    state = engine.state_at(values)
    exposure, leapfrog = state.terms[0].cells(), StepSize(np.full(block.size, step))
    count = rng.poisson(exposure * values["scale"][:, None] * state.mean["f"]) * 1.0
    counts = [Slots(count.sum(axis=1), None, None, None, count)]

    def statistics():
        expected, sites = (
            exposure * state.mean["scale"][:, None] * state.mean["f"],
            engine.sites(state),
        )
        found = {name: sites[name] for name in values} | {"latent": state.curves["f"].latent}
        found["norm"] = (sites["f"] ** 2).sum(axis=1)
        return found | {"likelihood": (count * np.log(expected) - expected).sum(axis=1)}

    before = statistics()
    for _ in range(5):
        own, data = state.curves["f"]._replace(leapfrog=leapfrog), block.data(state, counts)
        own = own._replace(proposals=tuned.curves["f"].proposals if tuned else {})
        data = data._replace(shape=data.shape + miscount)
        own, multiplier = block.move_along_ridge(state, own, data, rng, adapting=True)
        state = block.own_scales["f"].rescaled(block.at(state, own), multiplier)
    return before, statistics(), state


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize(("kernel", "step"), [("fixed", 0.5), ("own", 0.0), ("own", 0.5)])
def test_the_ridge_moves_are_invariant_until_they_miscount_the_scale(kernel, step, is_tuned):
    """A step of zero holds Hamiltonian Monte Carlo still. Proposals are tuned on other data."""
    engine, rng = Engine.of(curves, EVENTS, {"kernel": kernel}), np.random.default_rng(0)
    tuned = moved_curves(engine, rng)[2] if is_tuned else None
    before, after, _ = moved_curves(engine, rng, step, tuned=tuned)
    assert not failures(before, after)
    for name in engine.plan.shapes:
        assert np.mean(before[name] != after[name]) > 0.8, name
    assert failures(*moved_curves(engine, rng, step, 0.5, tuned)[:2])


def test_the_move_of_a_kernel_site_that_curves_share_is_invariant():
    engine, rng = Engine.of(curves, EVENTS, {"kernel": "shared"}), np.random.default_rng(0)
    runs = [moved_curves(engine, rng)[:2] for _ in range(1000)]
    before, after = (
        {n: np.array([r[n] for r in side]) for n in side[0]} for side in zip(*runs, strict=True)
    )
    assert not failures(before, after)
    assert np.mean(before["f_amplitude"] != after["f_amplitude"]) > 0.8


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
    expected = [state.terms[term].expected() for term in (0, 1)]

    def changes():
        return failures(*({n: side[n].T for n in before} for side in (before, state.mean)))

    state = move.draw(state, rng)
    np.testing.assert_allclose([state.terms[term].expected() for term in (0, 1)], expected, 1e-6)
    assert np.mean(before["first"] != state.mean["first"]) > 0.8
    assert not changes()
    state = move.update(move.update(state))  # to the mode, which is no valid move
    assert changes()


def learned_shapes(events):
    with numpyro.plate("component", REPLICATES):
        terms = [cp.background(0.2, sender=sample_weights("weights", events, 1.5))]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)


@pytest.mark.parametrize("with_jacobian", [True, False])
def test_the_collapsed_shape_walk_is_invariant_with_its_jacobian(with_jacobian, monkeypatch):
    engine, rng = Engine.of(learned_shapes, EVENTS, {}), np.random.default_rng(0)
    prior = engine.factor_map.reading.priors["weights_shape"]
    shape = rng.lognormal(prior.loc[0], prior.scale[0], REPLICATES)
    weights = rng.gamma(shape, 1 / shape, (EVENTS.num_nodes, REPLICATES))
    state = engine.state_at({"weights": weights, "weights_shape": shape})
    count = rng.poisson(weights * 0.2 * (EVENTS.num_nodes - 1) * 12) * 1.0

    def statistics():
        shape, weights = engine.sites(state)["weights_shape"], state.mean["weights"].T
        return {"shape": shape, "weights": weights, "spread": weights.var(axis=1) * shape}

    if not with_jacobian:
        log_prior = hypers.Hyper.log_prior
        monkeypatch.setattr(hypers.Hyper, "log_prior", lambda *a: log_prior(*a) - a[-1])
    before = statistics()
    for _ in range(3):
        state = block_of(engine, "weights").draw(state, [Slots(None, count, None, None, None)], rng)
    assert bool(failures(before, statistics())) != with_jacobian
    assert np.mean(shape != engine.sites(state)["weights_shape"]) > 0.8


def test_integrating_weights_out_divides_the_joint_by_their_conditional():
    engine, rng = Engine.of(covariates, EVENTS, {}), np.random.default_rng(0)
    assert [[block.name for block in group] for group in engine.collapsible] == [
        ["talk"],
        ["popular"],
    ]
    gradient = engine.gradient
    state = engine.state_at({name: rng.gamma(2.0, 0.5, 4) for name in ("talk", "popular")})
    counts = engine.allocate(state, rng).counts
    density = jax.jit(gradient.log_density)
    for (block,) in engine.collapsible:
        gaps = []
        for point in rng.normal(0, 0.7, (4, gradient.size)):
            state = gradient.at(state, point)
            shape, rate = block.prior(state)
            exposure = block.exposure(state, block.bindings)
            conditional = stats.gamma(shape + block.count(counts), scale=1 / (rate + exposure))
            joint, marginal = (
                density(point[None], gradient.collapsing(state, counts, own))
                for own in ([], [block])
            )
            gaps.append(joint - marginal - conditional.logpdf(state.mean[block.name]).sum())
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
        return sum(state.terms[term].expected() for term in range(4))

    literal = start.copy()
    for node in range(
        7
    ):  # the integral is linear in one node's weight, and that slope is its exposure
        literal[node] = unit[node] / (0.5 + integral(literal, node, 2) - integral(literal, node, 1))
    scanned = GammaBlock.scan(
        block_of(engine, "weights"), engine.state_at({"weights": start}), unit[None], 0.5
    )
    np.testing.assert_allclose(scanned, literal, 1e-8)
