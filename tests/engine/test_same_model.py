"""The posterior that comes back is that of the program as it is written."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from networks import tiny_network
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats
from small_fits import EVENTS, GAMMA, by_nuts, fit, observe, sample

import contim_ppl as cp
from contim_ppl.building.curves import SigmoidCurve
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.tracing import plan as planning
from contim_ppl.support.arrays import numerics

pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")
SENT, EXPOSURE = np.bincount(EVENTS.source), 4 * 12  # of each sender
LIMIT = 4.5  # Monte Carlo errors


def engine_of(model):
    with numerics():
        return Engine.of(model, EVENTS, {})


def moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid + 0 * weights, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2 + 0 * weights, weights=weights))


def assert_has_moments(draws, mean, deviation):
    draws = np.asarray(draws)
    for values, wanted in [(draws, mean), ((draws - mean) ** 2, deviation**2)]:
        size = effective_sample_size(values)
        assert size > 30
        assert abs(values.mean() - wanted) < LIMIT * values.std() / np.sqrt(size)


def assert_is_close(draws, mean, deviation):
    """What a Gaussian factor can do. Its own error is larger than that of its draws."""
    assert abs(draws.mean() - mean) < 0.35 * deviation
    assert 0.6 * deviation < draws.std() < 1.4 * deviation


AGE = np.linspace(22, 58, 10)


def threshold(events):
    cut = numpyro.sample("cut", dist.Normal(40.0, 5.0))
    boost = numpyro.sample("boost", dist.Gamma(2.0, 0.5))
    observe(events, cp.background(0.02, sender=jnp.where(cut < AGE, boost, 1.0)))


@pytest.mark.parametrize(
    ("method", "check"), [(fit, assert_is_close), (sample, assert_has_moments)]
)
def test_a_threshold_far_from_zero_has_the_posterior_of_a_grid(method, check):
    terms = [cp.background(0.02, sender=np.where(AGE > 48, 5.0, 1.0))]
    events = cp.EdgeProcess(cp.EdgeEvents.empty(10, 0.0, 40.0), terms).simulate(0)
    cut, boost = np.arange(15.01, 65, 0.02)[:, None], np.linspace(0.01, 15, 1500)
    is_boosted = cut < AGE
    count, size = is_boosted @ np.bincount(events.source, minlength=10), is_boosted.sum(1)
    log_density = stats.norm.logpdf(cut, 40, 5) + stats.gamma.logpdf(boost, 2, scale=2)
    log_density += count[:, None] * np.log(boost) - 0.02 * 9 * 40 * size[:, None] * (boost - 1)
    sites = method(threshold, events, num_samples=3000).sites
    check(sites["boost"], *moments(boost, log_density))
    check(sites["cut"], *moments(cut, log_density))


def test_vi_says_when_a_site_with_steps_is_too_large_to_search():
    def model(events):
        noise = numpyro.sample("noise", dist.Normal().expand([5, 8]))
        observe(events, cp.background(0.25, sender=1.0 + (noise > 0).mean(1)))

    with pytest.warns(cp.ConvergenceWarning, match="noise"):
        assert not fit(model).converged


def test_smooth_functions_that_compare_inside_have_no_steps():
    def model(events):
        x = numpyro.sample("x", dist.Normal().expand([5]))
        numpyro.factor("penalty", dist.HalfNormal().log_prob(jnp.exp(x)).sum())
        observe(events, cp.background(sender=jax.nn.softplus(x), receiver=jax.nn.softmax(x)))

    assert not engine_of(model).plan.stepped


def bounded(events):
    top = numpyro.sample("top", dist.Gamma(3.0, 6.0))
    observe(events, cp.background(numpyro.sample("rate", dist.Uniform(0.0, top))))


@pytest.mark.parametrize(
    ("method", "check"),
    [(fit, assert_is_close), pytest.param(sample, assert_has_moments, marks=pytest.mark.slow)],
)
def test_a_bound_may_be_latent(method, check):
    top, rate = np.linspace(0.001, 4, 4000)[:, None], np.linspace(0.0005, 0.6005, 601)
    log_density = stats.gamma.logpdf(top, 3, scale=1 / 6) - np.log(top)
    log_density = np.where(rate < top, log_density + 60 * np.log(rate) - 240 * rate, -np.inf)
    result = method(bounded)
    sites = result.sites
    assert (sites["rate"] < sites["top"]).all()
    check(sites["top"], *moments(top, log_density))
    check(sites["rate"], *moments(rate, log_density))
    mean, deviation = moments(rate, log_density)
    assert abs(result.intensity(EVENTS, 0, 1, 5.0) - mean) < 0.35 * deviation


def scanned(events, **options):
    """Each sender's rate is Gamma(2 + sent, 2 + exposure) after the events."""
    _, rates = scan(lambda *_: (0, numpyro.sample("rates", GAMMA)), 0, None, length=5, **options)
    observe(events, cp.background(sender=rates))


@pytest.mark.parametrize(
    ("method", "check"),
    [(fit, assert_is_close), pytest.param(sample, assert_has_moments, marks=pytest.mark.slow)],
)
def test_sites_inside_scan_are_fitted_even_under_a_seed(method, check):
    rates = method(handlers.seed(scanned, 0)).sites["rates"]
    for node, shape in enumerate(2 + SENT):
        check(rates[:, :, node], shape / (2 + EXPOSURE), np.sqrt(shape) / (2 + EXPOSURE))


def test_a_site_inside_scan_can_be_fixed_from_within_or_around_the_call():
    data = {"rates": jnp.linspace(0.1, 0.5, 5)}
    engines = [engine_of(handlers.condition(scanned, data))]
    with handlers.substitute(data=data):
        engines.append(engine_of(scanned))
    for engine in engines:
        assert not engine.plan.shapes
        np.testing.assert_array_equal(engine.factor_map.reading.rest[0, "sender"][0], data["rates"])


def test_a_site_inside_cond_is_fitted():
    def model(events):
        ways = [
            lambda _, shape=shape: numpyro.sample("rate", dist.Gamma(shape, 2.0))
            for shape in (40.0, 2.0)
        ]
        observe(events, cp.background(cond(True, *ways, None)))

    assert_is_close(fit(model).sites["rate"], 100 / 242, 10 / 242)


def test_a_site_may_index_another():
    def model(events):
        score = numpyro.sample("score", dist.Normal(np.array([0.0, 9.0]), 1.0))
        rates = numpyro.sample("rates", GAMMA.expand([2]))
        own = numpyro.sample("own", dist.Gamma(1e6, 1e6).expand([5]))
        observe(
            events, cp.background(rates[score.argmax()], sender=own[jnp.arange(5)].at[0].set(1))
        )

    assert list(engine_of(model).plan.bindings) == ["own"]
    assert_is_close(fit(model).sites["rates"][:, :, 1], 62 / 242, np.sqrt(62) / 242)


@pytest.mark.parametrize(
    ("method", "check"),
    [(fit, assert_is_close), pytest.param(sample, assert_has_moments, marks=pytest.mark.slow)],
)
def test_a_missing_covariate_is_filled_in(method, check):
    is_known = np.arange(5) > 0

    def model(events):
        with numpyro.plate("node", 5):
            known = np.where(is_known, np.log(SENT / EXPOSURE), np.nan)
            x = numpyro.sample("x", dist.Normal(), obs=known, obs_mask=is_known)
        observe(events, cp.background(sender=jnp.exp(x)))

    x = np.linspace(-4, 1, 1000)
    wanted = moments(x, SENT[0] * x - EXPOSURE * np.exp(x) - x**2 / 2)
    result = method(model)
    assert result.converged
    check(result.sites["x"][:, :, 0], *wanted)
    check(result.sites["x_unobserved"][:, :, 1], 0.0, 1.0)


def test_a_shape_whose_mode_is_on_its_bound_has_the_posterior_of_a_grid():
    def model(events):
        shape = numpyro.sample("shape", dist.Uniform(1.0, 4.0))
        weights = numpyro.sample("weights", dist.Gamma(shape, shape).expand([5]))
        observe(events, cp.background(0.25, sender=weights))

    shape = np.linspace(1, 4, 1000)
    log_density = stats.nbinom.logpmf(SENT[:, None], shape, shape / (shape + EXPOSURE / 4))
    assert_is_close(fit(model).sites["shape"], *moments(shape, log_density.sum(axis=0)))


class WithHelper(cp.EdgeProcess):
    def names(self):
        return [term.spec.name for term in self.terms]


class Tempered(cp.EdgeProcess):
    def log_prob(self, value):
        return 0.1 * super().log_prob(value)


def one_rate(events, **options):
    observe(events, cp.background(numpyro.sample("rate", GAMMA)), **options)


def test_a_subclass_that_only_adds_helpers_is_fitted_and_so_is_a_copy_of_the_events():
    plain = fit(one_rate).sites
    assert fit(one_rate, process=WithHelper).sites.equals(plain)
    assert fit(lambda events: one_rate(events.replace())).sites.equals(plain)


def nested_scans(events):
    def outer(carry, _):
        return scan(lambda *_: (0, numpyro.sample("culprit", GAMMA)), carry, None, length=2)

    observe(events, cp.background(sender=scan(outer, 0, None, length=5)[1]))


def other_label_probabilities(events):
    probs = numpyro.sample("culprit", dist.Dirichlet(np.ones(2)))
    labels = cp.priors.sample_labels("z", events, probs[::-1])._replace(probs=probs)
    kernel = cp.exponential_curve(cp.clocks.log_lag(events), 1.0)
    terms = [
        cp.background(np.ones(2), labelled=True),
        cp.excitation(cp.relations.REPLY, np.ones(2), kernel, labelled=True),
    ]
    numpyro.sample("events", cp.EdgeProcess(events, terms, labels=labels), obs=events)


def fixed_at_a_point(events):
    observe(events, cp.background(numpyro.sample("culprit", dist.Delta(0.25))))


def one_normal(events):
    observe(events, cp.background(jnp.exp(numpyro.sample("x", dist.Normal()))))


def looked_up(table):
    def model(events):
        choice = numpyro.sample("culprit", dist.Categorical(np.ones(2) / 2))
        observe(events, cp.background(table()[choice]))

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda events: one_rate(events, process=Tempered), "'events' is a Tempered.*log_prob"),
        (lambda events: one_rate(events.window(end=6)), "'events' observes other events"),
        (
            lambda events: one_rate(tiny_network(size=60, nodes=5, seed=1)),
            "'events' observes other",
        ),
        (lambda events: scanned(events, reverse=True), "'rates'.*reversed"),
        (handlers.scope(scanned, "in"), "'in/rates'.*scope"),
        (fixed_at_a_point, "'culprit'.*Delta"),
        (handlers.reparam(one_normal, {"x": LocScaleReparam()}), r"'x_centered'.*centered=0"),
        (nested_scans, "'culprit'.*nested"),
        (other_label_probabilities, "culprit"),
        (looked_up(lambda: numpyro.sample("rates", GAMMA.expand([2]))), "'culprit' is discrete"),
        (looked_up(lambda: np.ones(2)), "NumPy.*culprit"),
    ],
)
def test_what_would_be_another_model_is_refused_by_name(model, message):
    with pytest.raises(cp.UnsupportedModelError, match=message):
        fit(model)


class Undeclared(dist.Distribution):
    """Holds its parameter where JAX does not see it."""

    support = dist.constraints.positive

    def __init__(self, rate):
        self.own = rate
        super().__init__()

    def log_prob(self, value):
        return jnp.log(self.own) - self.own * value


class Squared(SigmoidCurve):
    @property
    def values(self):
        return self.latent**2 + 0.1


def seen_by_a_custom_density(events):
    rate = numpyro.sample("culprit", GAMMA)
    numpyro.sample("seen", Undeclared(rate), obs=3.0)
    observe(events, cp.background(rate))


def with_curves(make):
    def model(events):
        curves = make(cp.clocks.calendar(events, 6))
        observe(events, *(cp.background(1.0, f, name=str(n)) for n, f in enumerate(curves)))

    return model


def two_kernels(clock):
    curve = cp.sample_curve("culprit", clock, cp.kernels.RBF(1.0))
    return [curve, cp.SparseGP(clock, cp.kernels.RBF(3.0)).curve(curve.coefficients)]


def own_link(clock):
    return [Squared(**vars(cp.sample_curve("culprit", clock, cp.kernels.RBF())))]


def amplitude_from(prior):
    def make(clock):
        return [cp.sample_curve("f", clock, cp.kernels.RBF(numpyro.sample("culprit", prior())))]

    return with_curves(make)


@pytest.mark.parametrize(
    "model",
    [
        seen_by_a_custom_density,
        with_curves(two_kernels),
        with_curves(own_link),
        amplitude_from(lambda: dist.Normal(0.5, 1.0)),
        amplitude_from(lambda: dist.Uniform(0.0, numpyro.sample("top", GAMMA))),
        amplitude_from(lambda: Undeclared(1.0)),
    ],
)
def test_a_site_that_only_looks_conjugate_moves_by_gradient(model):
    assert "culprit" in engine_of(model).plan.gradient


def test_a_kernel_site_that_is_all_but_surely_positive_keeps_its_block():
    assert not engine_of(amplitude_from(lambda: dist.Normal(1.0, 0.2))).plan.gradient


def test_a_node_with_a_fixed_weight_anchors_the_scale():
    def model(events):
        scale, w = numpyro.sample("scale", GAMMA), numpyro.sample("w", GAMMA.expand([4]))
        observe(events, cp.background(scale, sender=jnp.append(w, 1.0)))

    scale = np.linspace(0.001, 2, 4000)
    log_density = 61 * np.log(scale) - (2 + EXPOSURE) * scale
    log_density -= (2 + SENT[:4]).sum() * np.log(2 + EXPOSURE * scale)
    assert_has_moments(sample(model).sites["scale"], *moments(scale, log_density))


@pytest.mark.parametrize(
    ("terms", "is_symmetric"),
    [
        (lambda w: [cp.background(sender=w)], True),
        (
            lambda w: [cp.background(numpyro.sample("s", dist.HalfNormal().expand([2])), sender=w)],
            True,
        ),
        (lambda w: [cp.background(sender=w), cp.background(receiver=w[:, 0], name="b")], False),
        (
            lambda w: [
                cp.background(2 ** (numpyro.sample("s", dist.Normal()) * np.arange(2)), sender=w)
            ],
            False,
        ),
        (
            lambda w: [
                cp.background(
                    jnp.exp(numpyro.sample("s", dist.Normal(0, np.array([1, 9])))), sender=w
                )
            ],
            False,
        ),
    ],
)
def test_components_are_reordered_only_if_the_program_treats_them_alike(terms, is_symmetric):
    def model(events):
        observe(events, *terms(numpyro.sample("w", GAMMA.expand([5, 2]))))

    assert bool(fit(model).families) == is_symmetric


def test_the_guard_refuses_a_program_that_changes_from_run_to_run():
    runs = itertools.count(1)

    def model(events):
        observe(events, cp.background(sender=numpyro.sample("w", GAMMA.expand([5])) / next(runs)))

    with pytest.raises(cp.UnsupportedModelError, match=r"At the start.*sender.*'background'.*'w'"):
        fit(model)


def converted(model):
    return cp.to_fit(by_nuts(model))


@pytest.mark.parametrize(
    "method",
    [fit, lambda model: sample(model, num_warmup=0, num_samples=4), converted],
    ids=["vi", "gibbs", "to_fit"],
)
def test_the_guard_catches_a_false_proof_that_shows_only_in_the_posterior(method, monkeypatch):
    def model(events):
        rate = numpyro.sample("rate", GAMMA)
        observe(events, cp.background(jnp.where(rate < 0.45, 1.1 * rate, rate)))

    monkeypatch.setattr(planning, "factor_index", lambda source, site: np.array(0))
    with pytest.raises(cp.UnsupportedModelError, match=r"At the final draws.*scale.*'rate'"):
        method(model)
