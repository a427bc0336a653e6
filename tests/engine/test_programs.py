"""What a program says is honoured, or refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from networks import every_term, random_process, tiny_network
from numpyro import handlers
from numpyro.infer.util import log_density

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.program import Program

EVENTS = tiny_network(size=60, nodes=5)
GAMMA = dist.Gamma(2.0, 2.0)
X = np.linspace(-1, 1, 5)
pytestmark = pytest.mark.usefixtures("x64")


def observe(events, *terms, **options):
    numpyro.sample("events", cp.EdgeProcess(events, terms, **options), obs=events)


def with_weights(slots):
    """A background whose slots are some function of the site w, of shape (5, 2)."""

    def model(events):
        observe(events, cp.background(**slots(numpyro.sample("w", GAMMA.expand([5, 2])))))

    return model


def plan_of(model, **options):
    return Plan(Program(model, EVENTS, options))


def fit(model, events=EVENTS, **options):
    return cp.vi(model, events, progress_bar=False, **options)


def beta():
    return numpyro.sample("beta", dist.Normal())


def factor_on(w):
    numpyro.factor("penalty", -w.sum())
    return {"sender": w}


CONJUGATE = {
    "both ends": lambda w: {"sender": w, "receiver": w},
    "columns": lambda w: {"sender": w[:, 0], "receiver": w[:, 1]},
    "one column at both ends": lambda w: {"sender": w[:, 0], "receiver": w[:, 0]},
    "by group": lambda w: {"sender": w[np.array([0, 0, 1, 1, 1])]},
    "times a constant": lambda w: {"sender": 3 * w},
    "times covariates": lambda w: {"sender": w * jnp.exp(beta() * X)[:, None]},
    "in jit": lambda w: {"sender": jax.jit(lambda w: w[::-1] / 3)(w)},
    "masked": lambda w: {"sender": jnp.where((X > 0)[:, None], w, 1.0)},
    "masked by arithmetic": lambda w: {"sender": (X > 0) * w[:, 0] + (X <= 0)},
    "with a reference": lambda w: {"sender": jnp.asarray(w).at[0].set(1.0)},
    "one-hot": lambda w: {"sender": np.eye(5)[[0, 0, 1, 1, 4]] @ w},
    "times a step": lambda w: {"sender": jnp.where(beta() > 40, 2 * w, w)},
    "times a site": lambda w: {"sender": w * numpyro.sample("s", GAMMA)},
}
NOT_CONJUGATE = {
    "squared": lambda w: {"sender": w**2},
    "shifted": lambda w: {"sender": w + 1e-3},
    "capped": lambda w: {"sender": jnp.minimum(w, 1000)},
    "normalised": lambda w: {"sender": w / w.sum(0)},
    "by group at both ends": lambda w: dict.fromkeys(["sender", "receiver"], w[np.arange(5) // 2]),
    "scale and weight": lambda w: {"scale": w[0], "sender": w},
    "past a threshold": lambda w: {"sender": jnp.where(beta() > 40, 1.0, w)},
    "capped far out": lambda w: {"sender": jnp.where(w > 1e30, 1.0, w)},
    "mixed": lambda w: {"sender": (np.eye(5) + 1e-12) @ w},
    "product of columns": lambda w: {"sender": w[:, 0] * w[:, 1]},
    "applied": lambda w: {"sender": w.at[0].apply(jnp.sqrt)},
    "in a factor": factor_on,
}


@pytest.mark.parametrize("case", [*CONJUGATE, *NOT_CONJUGATE])
def test_a_gamma_site_is_closed_form_just_where_the_rate_is_linear_in_it(case):
    plan = plan_of(with_weights((CONJUGATE | NOT_CONJUGATE)[case]))
    assert ("w" in plan.bindings) == (case in CONJUGATE)
    assert ("w" in plan.gradient) == (case in NOT_CONJUGATE)


@pytest.mark.parametrize("slots", [*CONJUGATE.values(), NOT_CONJUGATE["squared"], None])
def test_the_engine_rebuilds_the_programs_own_rate(slots):
    model = with_weights(slots) if slots else every_term
    process, values = random_process(model, EVENTS)
    rebuilt = Engine.of(model, EVENTS, {}).state_at(values).rate()
    jax.tree.map(np.testing.assert_allclose, rebuilt, process.rate)


def hierarchical(events):
    shape, pull = numpyro.sample("shape", dist.HalfNormal(3.0)), numpyro.sample("pull", GAMMA)
    w = numpyro.sample("w", dist.Gamma(shape, shape * jnp.exp(-beta() * X)))
    u = numpyro.sample("u", dist.LogNormal(0.0, 0.5).expand([5]))
    length = numpyro.sample("length", dist.LogNormal(-pull, 0.3))
    f = cp.sample_curve("f", cp.clocks.calendar(events, 6), cp.kernels.RBF(1.0, length))
    with handlers.scale(scale=2.0):
        numpyro.sample("seen", dist.Normal(pull), obs=0.5)
    numpyro.factor("penalty", -(u**2).sum())
    numpyro.deterministic("ratio", w[0] / u[0])
    observe(events, cp.background(0.5, f, sender=w, receiver=u))


def test_gradient_sites_get_the_gradient_of_the_programs_log_density():
    _, values = random_process(hierarchical, EVENTS)
    engine = Engine.of(hierarchical, EVENTS, {})
    assert engine.plan.gradient == ["shape", "pull", "beta", "u"]
    state, block = engine.state_at(values), engine.gradient
    given = block.given(state, engine.allocate(state).counts)

    def whole(point):
        own = {"shape": jnp.exp(point[0]), "pull": jnp.exp(point[1]), "beta": point[2]}
        sites = values | own | {"u": jnp.exp(point[3:])}
        return log_density(hierarchical, (EVENTS,), {}, sites)[0] + point.sum() - point[2]

    point = state.gradient.point
    ours = jax.jit(jax.grad(lambda point: block.log_density(point[None], given)))(point)
    np.testing.assert_allclose(ours, jax.jit(jax.grad(whole))(point), rtol=1e-8)


def test_a_hierarchical_program_fits_with_its_deterministic_site():
    result = fit(hierarchical)
    assert np.diff(result.elbo).min() > -1e-8
    sites = result.sites
    np.testing.assert_allclose(sites["ratio"], sites["w"][:, :, 0] / sites["u"].values[:, :, 0])


def test_one_rate_has_its_closed_form_posterior_and_evidence():
    def model(events):
        observe(events, cp.background(numpyro.sample("any name", dist.Gamma(7.0, 300.0))))

    result, exact = fit(model, num_samples=4000), dist.Gamma(67.0, 300.0 + 20 * 12)
    draws = result.sites["any name"].values
    assert abs(draws.mean() - exact.mean) < 4 * np.sqrt(exact.variance / 4000)
    assert draws.var() == pytest.approx(exact.variance, rel=4 * np.sqrt(2 / 4000))
    evidence = 60 * np.log(0.1) - 24 + dist.Gamma(7.0, 300.0).log_prob(0.1) - exact.log_prob(0.1)
    assert result.elbo[-1] == pytest.approx(float(evidence))


@pytest.mark.parametrize("handler", [handlers.condition, handlers.substitute])
def test_fixed_sites_stay_fixed(handler):
    pi = np.linspace(0.5, 2, 5)[:, None]
    result = fit(handler(cp.models.np_pp, {"pi": pi, "f_length_scale": 0.3}), components=1)
    assert set(result.sites) == {"pi_scale", "f", "f_amplitude"}
    np.testing.assert_array_equal(result.mean_rate.factors[0].sender, pi)


def test_a_scope_renames_sites_and_nothing_else():
    plain, scoped = fit(cp.models.np_hp), fit(handlers.scope(cp.models.np_hp, "inner"))
    np.testing.assert_allclose(scoped.elbo, plain.elbo)
    assert list(scoped.sites["inner.pi"]["inner.node"]) == list(EVENTS.nodes)


def test_a_bounded_prior_on_a_kernel_site_keeps_the_curve_conjugate():
    def model(events):
        kernel = cp.kernels.Matern(1.0, numpyro.sample("length", dist.Uniform(0.1, 0.15)))
        curve = cp.sample_curve("f", cp.clocks.calendar(events), kernel + cp.kernels.Periodic())
        observe(events, cp.background(0.5, curve))

    assert not plan_of(model).gradient
    draws = fit(model).sites["length"]
    assert 0.1 <= draws.min() < draws.max() <= 0.15


def refused(extra):
    def model(events):
        extra()
        cp.models.np_pp(events)

    return model


def subsampled():
    with numpyro.plate("culprit", 10, subsample_size=2):
        pass


def shared_rhythm_site(events):
    kernel = cp.kernels.Periodic(2 * numpyro.sample("culprit", GAMMA))
    rhythm = cp.sample_curve("r", cp.clocks.periodic(events, 3), kernel)
    observe(events, cp.background(), rhythm=rhythm)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (refused(lambda: numpyro.sample("culprit", dist.Bernoulli(0.5))), "culprit"),
        (refused(lambda: numpyro.param("culprit", 1.0)), "culprit"),
        (refused(subsampled), "culprit"),
        (shared_rhythm_site, "culprit"),
        (handlers.scale(cp.models.np_pp, 0.5), "events"),
        (handlers.mask(cp.models.np_pp, mask=np.True_), "events"),
        (handlers.condition(cp.models.np_hp_c, {"z": np.zeros(60, int)}), "labels"),
        (lambda events: beta(), "EdgeProcess"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, named):
    with pytest.raises(cp.UnsupportedModelError, match=named):
        fit(model)


def test_explain_prints_each_sites_update(capsys):
    cp.explain(hierarchical, EVENTS)
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    expected = {
        "w": "Gamma draw",
        "u": "NUTS",
        "f": "Pólya",
        "length": "Metropolis",
        "seen": "given",
    }
    assert all(update in rows[site] for site, update in expected.items())


@pytest.mark.parametrize(
    ("kernel", "formula"),
    [
        (cp.kernels.RBF(1.3, 0.1), lambda r: np.exp(-(r**2) / 2)),
        (cp.kernels.Matern(1.3, 0.1, 80), lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)),
    ],
)
def test_kernels_match_their_closed_forms(kernel, formula):
    clock = cp.clocks.Clock("calendar", tuple(np.linspace(0, 1, 301)))
    distance = np.abs(clock.centres[:, None] - clock.centres) / 0.1
    np.testing.assert_allclose(kernel.covariance(clock), 1.69 * formula(distance), atol=0.004)
