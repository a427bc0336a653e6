"""The augmented joint averages to the likelihood, and the sampler's blocks are its conditionals."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from oracle import Oracle
from sampler_programs import NETWORKS, every_term, labels_and_more, regression, tiny_events
from scipy import stats

import contim_ppl as cp
from contim_ppl.building.terms import Slots
from contim_ppl.distributions import polya_gamma
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.support.arrays import numerics

slow = pytest.mark.slow
CASES = [
    pytest.param(cp.models.np_hp, "directed"),
    pytest.param(cp.models.np_pp, "undirected", marks=slow),
    pytest.param(cp.models.np_hp_c, "directed", marks=slow),
    pytest.param(labels_and_more, "presence and gaps", marks=slow),
    pytest.param(every_term, "undirected", marks=slow),
    pytest.param(regression, "directed", marks=slow),
]


class Point:
    """A state of the sampler, with a draw of the latent sites of the augmented joint at it."""

    def __init__(self, model, events):
        self.model, self.events = model, events
        self.engine = engine = Engine.of(model, events, {})
        typical = engine.sites(engine.state_at({}))
        rng, plan = np.random.default_rng(0), engine.plan
        self.values = {n: typical[n] * rng.uniform(0.5, 1.5, plan.shapes[n]) for n in plan.bindings}
        self.values |= {name: rng.standard_normal(plan.shapes[name]) for name in plan.curves}
        self.values = {n: typical[n] for n in plan.shapes if n != plan.labels} | self.values
        self.state = engine.state_at(self.values)
        if plan.labels:
            self.state = engine.allocate(self.state, rng).state
            self.values[plan.labels] = self.state.labels.labels.argmax(axis=1)
        self.latents = jax.tree.map(np.asarray, jax.jit(self._draw)(self.values))
        self.counts = self._counts()

    def _draw(self, values):
        model = handlers.seed(handlers.substitute(cp.augment(self.model), values), 0)
        trace = handlers.trace(model).get_trace(self.events)
        sites = {n: s for n, s in trace.items() if s["type"] == "sample" and not s["is_observed"]}
        return {name: site["value"] for name, site in sites.items() if name not in values}

    def _counts(self):
        """What the drawn causes give each factor, counted one event at a time."""
        events, rate, counts = self.events, self.state.rate(), []
        causes = zip(
            self.engine.risk.scored, self.latents["cause"], self.latents["lag_cell"], strict=True
        )
        for spec in rate.specs:
            counts.append(np.zeros((spec.components, spec.clock.size if spec.clock else 1)))
        terms = [(term, k) for term, spec in enumerate(rate.specs) for k in range(spec.components)]
        for row, cause, cell in causes:
            term, k = terms[cause]
            if (spec := rate.specs[term]).clock and not spec.relation:
                cell = spec.clock.cell_at(events.t[row], events.timeline)
            counts[term][k, cell] += 1
        return counts

    def joint(self, values):
        return log_density(cp.augment(self.model), (self.events,), {}, values | self.latents)

    def collapsed(self, values):
        """The joint over the conditionals of the marks and thinned events: those summed out."""
        total, trace = self.joint(values)
        process = self.engine.plan.program.run(values).process
        for term, count in zip(process.terms, self.counts, strict=True):
            if (name := f"{term.spec.name}_thinned") in trace:
                f = term.spec.expand("curve", term.slots.curve.latent)
                thinned = cp.MarkedPoisson(
                    trace[name]["fn"].base_dist.expected / (1 + jnp.exp(f)), f
                )
                total -= thinned.log_prob(self.latents[name]).sum()
                total -= (
                    cp.PolyaGamma(count, f).log_prob(self.latents[f"{term.spec.name}_marks"]).sum()
                )
        return total


@pytest.fixture(autouse=True)
def _numerics():
    with numerics():
        yield


def log_probability_of_causes(point, oracle):
    """From the oracle's rates, with all curves but one cell blanked for each lag cell."""
    rate, total = oracle.rate, 0.0
    terms = [(term, k) for term, spec in enumerate(rate.specs) for k in range(spec.components)]
    causes = zip(oracle.scored(), point.latents["cause"], point.latents["lag_cell"], strict=True)
    for (number, row), cause, cell in causes:
        (term, k), factors = terms[cause], list(rate.factors)
        spec = rate.specs[term]
        if spec.relation:
            only = factors[term].curve * (np.arange(spec.clock.size) == cell)
            factors[term] = factors[term]._replace(curve=only)
        blanked = type(oracle)(
            dataclasses.replace(rate, factors=factors), oracle.events, oracle.labels
        )
        own = blanked.by_term(*row)[term][k]
        if oracle.labels is None:
            total += np.log(own / oracle.intensity(*row))
        else:
            label = oracle.labels[number]
            with_label = (
                label[k] if spec.labelled and not spec.relation else label @ rate.label_probs
            )
            total += np.log(own * with_label / (oracle.by_label(*row) @ label))
    return total


@pytest.mark.parametrize(("model", "network"), CASES)
def test_the_joint_is_the_plain_density_times_the_conditionals_of_the_latent_sites(model, network):
    """Those conditionals integrate to one, so summing those sites out gives the plain density."""
    point = Point(model, tiny_events(start=1, **NETWORKS[network]))
    plain = jax.jit(lambda values: log_density(model, (point.events,), {}, values)[0])(point.values)
    causes = log_probability_of_causes(
        point,
        Oracle(point.state.rate(), point.events, point.state.labels and point.state.labels.labels),
    )
    np.testing.assert_allclose(jax.jit(point.collapsed)(point.values), plain + causes, 1e-10)


@slow
def test_the_mean_weight_of_draws_is_the_likelihood():
    events = cp.EdgeEvents([0, 1, 0], [1, 0, 1], [1, 2, 4], start=0, end=5)

    def model(events):
        gps = [
            cp.SparseGP(clock(events, 3), cp.kernels.RBF(0.7))
            for clock in (cp.clocks.calendar, cp.clocks.log_lag)
        ]
        f, g = (gp.curve(np.array([0.5, -1.0, 1.0])) for gp in gps)
        terms = [cp.background(0.15, f), cp.excitation(cp.relations.REPLY, np.array([0.2, 0.3]), g)]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    def weight(key):
        site = handlers.trace(handlers.seed(cp.augment(model), key)).get_trace(events)["events"]
        return jnp.exp(site["fn"].log_prob(events) - log_density(model, (events,), {}, {})[0])

    weights = np.asarray(jax.jit(jax.vmap(weight))(jax.random.split(jax.random.key(0), 2500)))
    assert stats.sem(weights) < 0.03
    assert abs(weights.mean() - 1) < 5 * stats.sem(weights)


class Scripted:
    """A random generator that returns what it is told to, and records what it was asked for."""

    def __init__(self, **results):
        self.results, self.asked = results, {}

    def __getattr__(self, name):
        def draw(parameter, size=None):
            self.asked[name] = parameter
            return self.results[name]

        return draw


@pytest.fixture(scope="module")
def point():
    with numerics():
        return Point(cp.models.np_hp, tiny_events(start=1))


def slot_counts(point):
    """`Point.counts` with the nodes' counts too, as the blocks take them."""
    events, rows, stops = (
        point.events,
        point.engine.risk.scored,
        np.cumsum([len(c) for c in point.counts]),
    )
    ends = np.zeros((2, events.num_nodes, stops[-1]))
    for side, node in zip(ends, (events.source, events.target), strict=True):
        np.add.at(side, (node[rows], point.latents["cause"]), 1)
    own = zip(point.counts, np.split(ends, stops[:-1], axis=2), strict=True)
    return [Slots(cells.sum(axis=1), *nodes, None, cells) for cells, nodes in own]


def test_each_gamma_draw_is_the_conditional_with_thinned_events_summed_out(point):
    """A Gamma(a, b) density has the slope (a − 1)/w − b. Coupled nodes are drawn in turn."""
    gradient = jax.jit(jax.grad(point.collapsed))
    for block in point.engine.weights:
        unit = np.random.default_rng(0).uniform(1, 2, block.shape)
        rng = Scripted(standard_gamma=unit if block.is_scale else unit[None])  # one scan
        state = block.draw(point.state, slot_counts(point), rng)
        shape, drawn = rng.asked["standard_gamma"], state.mean[block.name]
        for row in range(len(drawn)):
            for own in (0.5 * drawn[row], 2 * drawn[row]):
                value = np.concatenate([drawn[:row], [own], point.values[block.name][row + 1 :]])
                slope = np.asarray(gradient(point.values | {block.name: value})[block.name])[row]
                wanted = (shape[row] - 1) / own - unit[row] / drawn[row]
                np.testing.assert_allclose(slope, wanted, 1e-7)


def test_each_curve_draw_is_the_conditional_of_the_augmented_joint(point, monkeypatch):
    """The log density is quadratic, so its slope at the draw with noise ε must be −R⁻¹ε."""
    both = jax.jit(jax.grad(lambda values: point.joint(values)[0]))
    trace = point.engine.plan.program.run(point.values).process
    for block in point.engine.curves:
        (term,) = block.terms[block.name]
        name, f = trace.terms[term].spec.name, np.asarray(trace.terms[term].slots.curve.latent)
        thinned, marks = np.moveaxis(point.latents[f"{name}_thinned"], -1, 0)

        def scripted_marks(h, z, rng, name=name, term=term, f=f, thinned=thinned, marks=marks):
            np.testing.assert_allclose([h, z], [point.counts[term] + thinned, f], atol=1e-12)
            return marks + point.latents[f"{name}_marks"]

        monkeypatch.setattr(polya_gamma, "draw", scripted_marks)
        shape, draws, slopes = point.values[block.name].shape, [], []
        for noise in np.eye(shape[-1] + 1, shape[-1], -1):
            rng = Scripted(poisson=thinned, standard_normal=np.broadcast_to(noise, shape)[:, None])
            state, data = point.state, block.data(point.state, slot_counts(point))
            own = block.draw_given_marks(state, state.curves[block.name], data, rng)
            draws.append(own.coefficients)
            slopes.append(both(point.values | {block.name: draws[-1]})[block.name])
        np.testing.assert_allclose(slopes[0], 0, atol=1e-9)
        whitened = np.einsum("akb,ckb->kac", np.array(draws[1:]) - draws[0], np.array(slopes[1:]))
        np.testing.assert_allclose(
            whitened, -np.broadcast_to(np.eye(shape[-1]), whitened.shape), atol=1e-9
        )
        exposure = jax.jit(
            lambda v, name=name: point.joint(v)[1][f"{name}_thinned"]["fn"].base_dist.expected
        )
        np.testing.assert_allclose(
            rng.asked["poisson"], exposure(point.values) / (1 + np.exp(f)), 1e-9
        )


@slow
def test_drawn_causes_have_the_probabilities_of_the_oracle(point):
    rng, rate = np.random.default_rng(0), point.state.rate()
    draws = [point.engine.allocate(point.state, rng).counts for _ in range(1000)]
    oracle = Oracle(rate, point.events)
    for term, (spec, factors) in enumerate(zip(rate.specs, rate.factors, strict=True)):
        expected = np.zeros(factors.curve.shape)
        for cell, only in enumerate(np.eye(spec.clock.size)):
            blanked = [factors._replace(curve=factors.curve * only)] * len(rate.specs)
            own = Oracle(dataclasses.replace(rate, factors=blanked), point.events)
            expected[:, cell] = sum(
                own.one_way(term, *row) / oracle.intensity(*row) for _, row in oracle.scored()
            )
        found = sum(draw[term].curve for draw in draws)
        # Sums of Bernoulli variables have lighter tails than the Poisson of the same mean.
        low, high = stats.poisson.interval(1 - 1e-8, expected * len(draws))
        assert ((low <= found) & (found <= high)).all()


@slow
def test_predictive_draws_the_latent_sites_of_a_scoped_program_in_float32():
    events = tiny_events()
    with jax.enable_x64(False):
        model = cp.augment(handlers.scope(regression, "a"))
        draws = Predictive(model, num_samples=3)(jax.random.key(0), events)
    assert draws["a/cause"].shape == draws["a/lag_cell"].shape == (3, len(events))


def test_a_process_with_no_events_is_refused():
    def model(events):
        numpyro.sample("events", cp.EdgeProcess(events, [cp.background(1.0)]))

    with pytest.raises(ValueError, match="obs=events"):
        handlers.seed(cp.augment(model), 0)(tiny_events())
