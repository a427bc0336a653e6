"""Properties that every fit must have."""

import _thread
import importlib
import itertools
import signal
import threading
import warnings

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from networks import KINDS, every_term, tiny_network

import contim_ppl as cp
from contim_ppl import relations
from contim_ppl.inference.sampling import fitting as sampling
from contim_ppl.inference.sampling import parallel_chains
from contim_ppl.inference.tracing.graph import Graph
from contim_ppl.inference.tracing.program import Program
from contim_ppl.likelihood.periods import strongest_period

models = cp.models
PAPER = [models.np_pp, models.np_hp, models.np_hp_c, models.constant_background]
pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.DataWarning")


def fit(model, events, **options):
    return cp.vi(model, events, progress_bar=False, **options)


def sample(model, events, **options):
    settings = {"num_chains": 2, "num_warmup": 5, "num_samples": 10, "progress_bar": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp.ConvergenceWarning)
        return cp.gibbs(model, events, **settings | options)


def simulated(seed=0, nodes=12, end=200.0, rate=0.02, excitations=None, rhythm=None, unit=None):
    """Two communities, with replies by default."""
    window = cp.EdgeEvents.empty(nodes, 0.0, end, unit)
    member = np.eye(2)[np.arange(nodes) % 2] * [1.5, 1] + 0.02
    kernel = cp.exponential_curve(cp.clocks.log_lag(window), 5.0)
    terms = [cp.background(rate, sender=member, receiver=member)]
    for relation, scale in (excitations or {relations.REPLY: 0.5}).items():
        rules = [cp.partners.anyone()] if relation.free else []
        terms.append(cp.excitation(relation, scale, kernel, partners=rules))
    rhythm = rhythm and cp.Curve(cp.clocks.periodic(window, "1 day", len(rhythm)), np.array(rhythm))
    return cp.EdgeProcess(window, terms, rhythm=rhythm).simulate(seed)


EVENTS = simulated()


def mean(result, name):
    return result.posterior[name].mean(("chain", "draw"))


@pytest.mark.parametrize("model", [*PAPER, models.relational, models.exponential_hawkes])
def test_the_elbo_never_falls(model):
    result = fit(model, EVENTS.window(start=20.0), components=3)
    assert result.converged
    assert np.diff(result.elbo).min() > -1e-9 * abs(result.elbo[-1])
    assert result.elbo[-1] > result.elbo[0]


@pytest.mark.parametrize("kind", KINDS)
def test_the_elbo_never_falls_with_every_term(kind):
    elbo = fit(every_term, tiny_network(kind), tolerance=1e-7).elbo
    assert np.diff(elbo).min() > -1e-9


@pytest.mark.parametrize("model", [models.np_hp, models.np_hp_c, models.relational])
def test_later_events_never_change_an_earlier_intensity(model):
    result, frame = fit(model, EVENTS, components=2), EVENTS.to_frame()
    early = frame[frame.time <= frame.time[300]]
    later = frame.time >= frame.time[300]
    frame.loc[later, ["sender", "receiver"]] = frame.loc[later, ["receiver", "sender"]].to_numpy()
    changed = cp.EdgeEvents.from_frame(frame[~later | (frame.index % 3 == 0)], start=0, end=200)
    points = early.sender, early.receiver, early.time
    np.testing.assert_allclose(
        result.intensity(changed, *points), result.intensity(EVENTS, *points), rtol=1e-8
    )


@pytest.mark.parametrize("model", [*PAPER, models.relational])
def test_a_change_of_unit_and_origin_shifts_the_score_by_its_jacobian(model):
    seconds = np.round(EVENTS.time * 3600)
    scores = []
    for time in (seconds, (seconds + 1e6) / 60):
        train, test = cp.EdgeEvents(EVENTS.sender, EVENTS.receiver, time).split(0.7)
        scores.append(fit(model, train, components=2).log_likelihood(test))
    assert scores[1] == pytest.approx(scores[0] + len(test) * np.log(60), abs=1e-4)


def test_relabelling_and_shuffling_change_no_more_than_the_seed_does():
    rng = np.random.default_rng(0)
    names, order = rng.permutation(list("abcdefghijkl")), rng.permutation(len(EVENTS))
    columns = names[EVENTS.sender], names[EVENTS.receiver], EVENTS.time
    other = cp.EdgeEvents(*(column[order] for column in columns), start=0, end=200)

    def score(events, seed):
        train, test = events.split(0.7)
        return fit(models.np_hp, train, components=2, seed=seed).log_likelihood(test)

    seeds = [score(EVENTS, seed) for seed in range(4)]
    assert abs(score(other, 0) - np.mean(seeds)) < 4 * np.std(seeds) + 0.5


@pytest.mark.parametrize("method", [fit, sample])
def test_a_seed_decides_the_result_and_jax_is_left_as_it_was(method):
    first, again, other = (method(models.np_hp_c, EVENTS, components=2, seed=s) for s in (1, 1, 2))
    assert first.posterior.equals(again.posterior)
    assert not first.posterior.equals(other.posterior)
    assert jax.numpy.ones(1).dtype == np.float32


@pytest.mark.arviz
def test_chains_find_both_communities_in_one_order():
    import arviz as az

    result = sample(models.np_hp, EVENTS, components=2, num_chains=6, num_samples=40)
    strongest = result.sites["pi"].mean("draw").argmax("component")
    assert (strongest == np.arange(12) % 2).all()
    summary = az.summary(result.idata, var_names=["pi", "f", "v", "g", "branching_ratio"])
    assert "pi[11, 1]" in summary.index
    assert np.isfinite(summary["r_hat"].astype(float)).all()


def test_relational_finds_the_relations_that_are_there():
    truth = {relations.REPLY: 0.3, relations.SENDER_RECEIVED: 0.3}
    share = mean(fit(models.relational, simulated(1, 40, 600.0, 0.004, truth)), "share")
    for relation in relations.possible_in(EVENTS):
        assert abs(share.sel(term=relation.name) - truth.get(relation, 0)) < 0.02, relation.name


def test_a_rhythm_is_learned_where_there_is_one_and_costs_nothing_elsewhere():
    gains = []
    for rhythm in ([0.2, 0.2, 2.0, 1.6], None):
        train, test = simulated(2, rate=0.1, rhythm=rhythm, unit="days").split(0.7)
        fits = [fit(models.relational, train, period=period) for period in ("auto", None)]
        gains.append((fits[0].log_likelihood(test) - fits[1].log_likelihood(test)) / len(test))
    assert gains[0] > 0.08
    assert gains[1] > -0.01


def test_the_day_is_found_in_times_of_unknown_unit():
    daily = simulated(3, rate=0.1, rhythm=[0.2, 0.2, 2.0, 1.6], unit="days")
    unknown = cp.EdgeEvents(daily.sender, daily.receiver, daily.time * 3.7)
    assert strongest_period(unknown) == pytest.approx(3.7, rel=1e-3)
    assert not any(strongest_period(simulated(seed, rate=0.1)) for seed in range(10))


def test_a_node_first_seen_after_training_gets_the_mean_weights():
    result = fit(models.np_pp, EVENTS, components=1)
    later = cp.EdgeEvents([0, 99], [99, 1], [201.0, 202.0], start=200, end=210)
    known = result.intensity(later, 0, np.arange(1, 12), 205.0)
    pi = result.mean_rate.factors[0].receiver[:, 0]
    assert result.intensity(later, 0, 99, 205.0) == pytest.approx(known[0] / pi[1] * pi.mean())
    assert np.isfinite(result.log_likelihood(later))


def test_multivariate_hawkes_recovers_the_excitation():
    excitation = np.array([[0.3, 0, 0], [0.4, 0, 0], [0, 0.3, 0.2]])
    streams = cp.simulate_hawkes(
        excitation, np.full(3, 0.05), end=20_000, num_realizations=2, seed=0
    )
    train, test = streams.split(0.8)
    for result in (
        fit(models.multivariate_hawkes, train),
        sample(models.multivariate_hawkes, train, num_samples=60),
    ):
        assert (np.abs(result.excitation - excitation) < 4 * result.excitation_sd + 0.01).all()
    poisson = sum(
        n * (np.log(n / (test.t_end - test.t_start).sum()) - 1) for n in np.bincount(test.stream)
    )
    assert result.log_likelihood(test) > poisson + 0.1 * len(test)


def test_draws_are_thinned_to_their_memory():
    result = sample(models.np_pp, EVENTS, components=1, num_samples=40, memory_for_draws=180_000)
    assert result.sites.sizes["draw"] == 10


def test_chains_side_by_side_give_the_draws_of_chains_in_turns(monkeypatch):
    options = {"components": 2, "num_chains": 3}
    monkeypatch.setattr(parallel_chains, "usable_cores", lambda: 2)
    apart = sample(models.np_hp_c, EVENTS, **options)
    monkeypatch.setattr(parallel_chains, "usable_cores", lambda: 1)
    together = sample(models.np_hp_c, EVENTS, **options)
    assert apart.posterior.equals(together.posterior)
    np.testing.assert_array_equal(apart.labels, together.labels)


def test_a_program_may_hold_a_lock_or_be_changed_by_a_handler_around_the_call():
    lock = threading.Lock()

    def unpicklable(events):
        with lock:
            models.np_pp(events, 1)

    assert sample(unpicklable, EVENTS, ridge_moves=False).sites.sizes["draw"] == 10
    with numpyro.handlers.condition(data={"pi_scale": np.array([0.1])}):
        result = sample(models.np_pp, EVENTS, components=1, ridge_moves=False)
    assert "pi_scale" not in result.sites


EDITABLE = """
import numpyro, numpyro.distributions as dist, contim_ppl as cp
RELATION, PRIOR, NU, END = cp.relations.REPLY, (2.0, 5.0), 1.5, "sender"
def model(events):
    g = cp.sample_curve("g", cp.clocks.log_lag(events), cp.kernels.Matern(nu=NU))
    w = numpyro.sample("w", dist.Gamma(*PRIOR).expand([events.num_nodes]))
    terms = [cp.background(0.02), cp.excitation(RELATION, 1.0, g, name="x", **{END: w})]
    numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)
"""


def test_a_change_to_a_module_since_its_import_shows_in_the_signature(tmp_path, monkeypatch):
    (tmp_path / "editable.py").write_text(EDITABLE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("editable")

    def signature():
        layout, numbers = Graph(Program(module.model, EVENTS, {})).signature()
        return layout, numbers.tolist()

    before = signature()
    assert signature() == before
    edits = {"RELATION": relations.REPEAT, "PRIOR": (5.0, 2.0), "NU": 2.5, "END": "receiver"}
    for name, value in edits.items():
        monkeypatch.setattr(module, name, value)
        assert before != (before := signature()), name


@pytest.fixture
def ctrl_c():
    """A shell has its background jobs ignore Ctrl-C, and a test run may be one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
def test_an_interrupted_run_keeps_its_draws_and_can_go_on(monkeypatch):
    add, calls = sampling._Record.add, itertools.count()

    def interrupting(record, *arguments):
        add(record, *arguments)
        if min(record.kept) >= 30 and next(calls) == 0:
            _thread.interrupt_main()

    monkeypatch.setattr(sampling._Record, "add", interrupting)
    first = sample(models.np_pp, EVENTS, components=1, num_samples=20_000, ridge_moves=False)
    kept = first.sites.sizes["draw"]
    assert 30 <= kept < 20_000
    longer = sample(models.np_pp, EVENTS, components=1, resume=first)
    assert longer.sites.sizes["draw"] == kept + 10
    assert longer.sites.isel(draw=slice(kept)).equals(first.sites)
    with pytest.raises(ValueError, match="same model"):
        sample(models.np_pp, EVENTS, components=2, resume=first)


def test_a_fit_that_has_not_settled_says_so():
    with pytest.warns(cp.ConvergenceWarning, match="max_iterations"):
        assert not fit(models.np_hp, EVENTS, max_iterations=2).converged
    with pytest.warns(cp.ConvergenceWarning, match="max_iterations"):
        assert not fit(models.relational, EVENTS, components=1, max_iterations=1).converged
    with pytest.warns(cp.ConvergenceWarning, match="resume="):
        result = cp.gibbs(models.np_pp, EVENTS, num_warmup=0, num_samples=8, progress_bar=False)
    assert not result.converged


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fit(models.np_hp, EVENTS, components=0), ValueError, "components=0"),
        (lambda: fit(models.np_hp, EVENTS, lag="cubic"), ValueError, "lag='cubic'"),
        (lambda: fit(models.np_hp, EVENTS, componets=2), TypeError, "componets"),
        (lambda: fit(models.np_hp, EVENTS.to_frame()), TypeError, "from_frame"),
        (lambda: fit(models.relational, EVENTS.to_frame()), TypeError, "from_frame"),
        (lambda: fit(EVENTS, models.np_hp), TypeError, "model comes first"),
        (lambda: fit(models.multivariate_hawkes, EVENTS), TypeError, "from_edges"),
        (lambda: fit(models.np_hp, cp.EdgeEvents.empty(3, 0, 1)), ValueError, "no events"),
        (lambda: fit(models.np_hp, cp.EdgeEvents([0], [1], [5])), ValueError, "no length"),
        (
            lambda: fit(models.relational, cp.EdgeEvents([0, 1], [1, 2], [5, 5])),
            ValueError,
            "no length",
        ),
        (lambda: fit(models.np_hp, EVENTS, components=10**7), MemoryError, "Lower components"),
        (lambda: fit(models.np_hp_c, tiny_network("undirected")), ValueError, "directed"),
        (lambda: sample(models.np_hp, EVENTS, num_chains=0), ValueError, "num_chains=0"),
        (
            lambda: fit(models.np_pp, EVENTS).intensity(EVENTS, 0, "zed", 1.0),
            (KeyError, ValueError),
            "zed",
        ),
        (lambda: simulated(excitations={relations.REPLY: 1e9}), cp.ExplosionError, "explodes"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def degenerate(case):
    rng, count = np.random.default_rng(0), np.arange(40)
    dates = pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(60, size=40), "D")
    century = np.append(rng.uniform(0, 30, 39), 36_500)
    return {
        "one event": lambda: cp.EdgeEvents([0], [1], [5], start=0, end=10),
        "two nodes": lambda: cp.EdgeEvents(count % 2, 1 - count % 2, rng.random(40)),
        "all times equal": lambda: cp.EdgeEvents(
            count % 5, count % 3 + 5, [5] * 40, start=0, end=9
        ),
        "no pair repeated": lambda: cp.EdgeEvents(count, count + 1, rng.random(40)),
        "dates only": lambda: cp.EdgeEvents(count % 5, (count + 1 + count % 3) % 5, dates),
        "a century away": lambda: cp.EdgeEvents(count % 3, (count + 1) % 3, century, unit="days"),
        "one busy pair": lambda: cp.EdgeEvents([0] * 10**5, [1] * 10**5, rng.random(10**5)),
    }[case]()


CASES = ["one event", "two nodes", "all times equal", "no pair repeated", "dates only"]
LARGE_CASES = ["a century away", "one busy pair"]


@pytest.mark.parametrize("model", [models.np_hp, models.np_hp_c, models.relational])
@pytest.mark.parametrize(
    "case", CASES + [pytest.param(c, marks=pytest.mark.slow) for c in LARGE_CASES]
)
def test_degenerate_data_fit_and_expect_as_many_events_as_came(case, model):
    events = degenerate(case)
    result = fit(model, events, components=2)
    assert all(np.isfinite(variable).all() for variable in result.posterior.values())
    assert np.isfinite(result.log_likelihood(events))
    assert abs(mean(result, "expected_events") - len(events)) < 3 * np.sqrt(len(events))
