"""What a fit calls triggering is triggering, also where the truth lies outside the model."""

import numpy as np
import numpyro
import pytest
import truths
from known_fits import fit_of

import contim_ppl as cp

slow = pytest.mark.slow
MODELS = ["np_hp", "np_hp_c", "constant_background", "exponential_hawkes", "relational"]


def cases(*quick):
    """Every model on every kind of network, of which a few run by default."""
    return [
        pytest.param(model, kind, marks=() if (model, kind) in quick else slow)
        for model in MODELS
        for kind in truths.KINDS
    ]


def vi(model, events, **options):
    model = getattr(cp.models, model) if isinstance(model, str) else model
    return cp.vi(model, events, num_samples=100, progress_bar=False, **options)


def ratio(fit, name="branching_ratio"):
    return float(fit.posterior[name].mean())


def known_kernel(*parts, name=None, **options):
    """A fit over 1,000 days whose reply kernel has parts of (offspring, mean lag)."""
    window = cp.EdgeEvents.empty(8, 0.0, 1000.0)
    lags, (offspring, lag) = cp.clocks.log_lag(window, 96), np.transpose(parts)
    kernel = cp.Curve(lags, offspring @ cp.exponential_curve(lags, 1 / lag).values)
    terms = [cp.background(0.01), cp.excitation(cp.relations.REPLY, 1.0, kernel, name=name)]
    process = cp.EdgeProcess(window, terms)
    return fit_of(process, process.simulate(0), **options)


@pytest.mark.parametrize("slow_lag", [20.0, 100.0, 1000.0])
def test_a_quick_exponential_is_told_from_a_slow_one(slow_lag):
    fit = known_kernel((0.3, 0.5), (0.6, slow_lag))
    assert ratio(fit) == pytest.approx(0.3, abs=0.005)
    whole = 0.3 - 0.6 * np.expm1(-2000 / slow_lag)
    assert ratio(fit, "whole_branching_ratio") == pytest.approx(whole)


def test_the_default_horizon_waits_for_a_kernel_that_is_dying_away():
    assert known_kernel((0.4, 0.1)).horizon >= 10
    fit = known_kernel((0.4, 6.0))
    assert fit.horizon == pytest.approx(40)
    assert ratio(fit) == pytest.approx(0.4, abs=0.01)
    # So near to one, the same decay keeps a pair busy for months.
    assert known_kernel((0.95, 6.0)).horizon == pytest.approx(10)


def test_the_horizon_can_be_set_and_changes_no_rate(tmp_path):
    fit = known_kernel((0.3, 0.5), (0.5, 30.0), num_draws=4, spread=0.01)
    wide = fit.with_horizon(400)
    assert ratio(wide) == pytest.approx(ratio(fit, "whole_branching_ratio"), abs=0.001)
    assert wide.log_likelihood(fit.events) == fit.log_likelihood(fit.events)
    assert wide.summary()["horizon"] == 400
    assert "horizon          400;" in repr(wide.summary())
    assert fit.summary()["terms"].lag["lasting"] == pytest.approx(30 * np.log(2), rel=0.1)
    assert wide.with_horizon().derived.identical(fit.derived)
    wide.save(tmp_path / "fit.nc")
    assert cp.load(tmp_path / "fit.nc").attribution().equals(wide.attribution())
    for bad in (0, -1, np.inf, "soon"):
        with pytest.raises(ValueError, match=str(bad)):
            fit.with_horizon(bad)


def test_a_term_may_be_called_lasting():
    fit = known_kernel((0.3, 0.5), (0.5, 100.0), name="lasting")
    assert list(fit.summary()["terms"].index) == ["background", "lasting", "lasting_"]
    np.testing.assert_allclose(fit.attribution().filter(like="p_").sum(axis=1), 1)


@pytest.mark.parametrize(
    ("model", "kind"),
    cases(*(("np_hp", kind) for kind in truths.KINDS), ("relational", "fixed ties")),
)
def test_a_network_with_no_excitation_shows_next_to_none(model, kind):
    fit = vi(model, truths.network(kind)[0])
    assert ratio(fit) < 0.1
    assert ratio(fit, "whole_branching_ratio") > 0.5
    assert fit.attribution().background.mean() > 0.9


@pytest.mark.parametrize(
    ("model", "kind"),
    cases(("np_hp_c", "office hours"), ("exponential_hawkes", "fixed ties")),
)
def test_replies_are_found_beside_what_lasts(model, kind):
    events, truth = truths.network(kind, 0.4)
    fit = vi(model, events)
    assert ratio(fit) == pytest.approx(truth, abs=0.05)
    terms, table = fit.summary()["terms"], fit.attribution()
    assert terms.share.sum() == pytest.approx(1)
    assert terms.share["reply"] == pytest.approx(truth, abs=0.06)
    assert table.p_reply.mean() == pytest.approx(terms.share["reply"], abs=0.02)
    assert table.p_lasting.mean() == pytest.approx(terms.share["lasting"], abs=0.03)
    assert terms.lag["reply"] == pytest.approx(np.log(2) / 24, rel=0.25)


def test_relations_that_are_absent_do_not_add_up_and_a_weak_one_that_is_there_stays():
    assert ratio(vi("relational", truths.network("office hours", seed=5)[0])) < 0.045
    events, truth = truths.network("fixed ties", 0.3, seed=5)
    rng = np.random.default_rng(0)
    again = np.flatnonzero(rng.random(len(events)) < 0.08)
    ends = (np.append(own, own[again]) for own in (events.source, events.target))
    t = np.append(events.t, events.t[again] + rng.exponential(0.02, len(again)))
    by_term = vi("relational", cp.EdgeEvents(*ends, t)).posterior["branching_ratio_by_term"]
    found = by_term.mean(("chain", "draw")).to_series()
    assert found["repeat"] == pytest.approx(len(again) / len(t), abs=0.03)
    assert found["reply"] == pytest.approx(truth * len(events) / len(t), abs=0.05)
    assert found.drop(["repeat", "reply"]).sum() < 0.03


@slow
def test_a_slow_level_with_a_flat_top_is_not_taken_off_the_replies():
    events, truth = truths.network("drifting nodes", 0.5, seed=5, tick="D")
    share = vi("relational", events).summary()["terms"].share
    assert share["reply"] == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("model", MODELS)
@slow
def test_real_events_with_their_times_shuffled_show_next_to_none(model, data_folder):
    college = cp.read_edges(data_folder / "CollegeMsg.txt.gz", unit="s")
    assert ratio(vi(model, truths.shuffled(college)[0])) < 0.1


@pytest.mark.parametrize("replies", [0.0, 0.4])
@pytest.mark.parametrize("options", [{"max_lag": "1 day"}, {"max_lag": "8 hours"}], ids=str)
def test_a_kernel_that_is_cut_short_does_not_turn_ties_into_triggers(options, replies):
    events, truth = truths.network("fixed ties", replies)
    assert ratio(vi("np_hp", events, **options)) == pytest.approx(truth, abs=0.05)


def test_even_cells_wider_than_the_usual_horizon_still_show_replies():
    events, truth = truths.network("fixed ties", 0.4)
    assert ratio(vi("np_hp", events, lag="linear")) == pytest.approx(truth, abs=0.05)


def test_a_term_with_one_long_cell_does_not_stretch_the_horizon():
    def model(events):
        scale, replies, ties = (numpyro.sample(n, cp.priors.offspring_prior(0.2)) for n in "abc")
        kernel = cp.priors.sample_lag_curve("g", cp.clocks.log_lag(events))
        for_ever = cp.Curve(cp.clocks.linear_lag(events, 1), np.ones(1))
        terms = [
            cp.background(scale),
            cp.excitation(cp.relations.REPLY, replies, kernel),
            cp.excitation(cp.relations.REPEAT, ties, for_ever),
        ]
        numpyro.sample("events", cp.EdgeProcess(events, terms), obs=events)

    assert ratio(vi(model, truths.network("fixed ties", size=2000)[0])) < 0.05


def test_realizations_of_uneven_pace_show_no_triggering_in_any_order():
    rng = np.random.default_rng(0)
    run = np.repeat(np.arange(100), rng.poisson(rng.gamma(2, 15, 100)))
    t, by_size = rng.uniform(0, 20, len(run)), np.argsort(np.argsort(np.bincount(run)))
    ratios = [
        ratio(
            vi(
                "multivariate_hawkes",
                cp.EventStreams(0 * run, t, realization=own, start=0, end=20),
                max_lag=5,
            )
        )
        for own in (run, by_size[run])
    ]
    assert ratios[0] == pytest.approx(ratios[1], abs=0.005)
    assert ratios[0] < 0.1


def test_posteriors_are_compared_at_one_horizon():
    fit = known_kernel((0.3, 0.5), (0.5, 30.0), num_draws=8, spread=0.01)
    table = cp.compare_posteriors({"one": fit, "two": fit.with_horizon(400)}).table
    assert table.largest_difference.max() < 1e-9


def test_a_rhythm_does_not_inflate_the_ratio():
    """People work from 08 to 16 h. Each event has 0.6 replies, in working hours of two days."""
    rng, days = np.random.default_rng(0), 200
    t = rng.integers(days, size=2000) + rng.uniform(*truths.OFFICE, 2000)
    sender = rng.integers(40, size=2000)
    generations = [(sender, (sender + rng.integers(1, 40, 2000)) % 40, t)]
    while len(generations[-1][2]):
        sender, receiver, t = generations[-1]
        parent = np.repeat(np.arange(len(t)), rng.poisson(1.8, len(t)))
        t = t[parent] + rng.uniform(0, 2, len(parent))
        keep = truths.in_office(t) & (t < days)
        generations.append((receiver[parent][keep], sender[parent][keep], t[keep]))
    events = cp.EdgeEvents(*map(np.concatenate, zip(*generations, strict=True)), unit="days")

    def model(events):
        rhythm, level = cp.priors.sample_rhythm("rhythm_curve", events, "1 day")
        scale = numpyro.sample("scale", numpyro.distributions.Exponential(1.0))
        replies = numpyro.sample("replies", cp.priors.offspring_prior(0.5 / level))
        kernel = cp.priors.sample_lag_curve("g", cp.clocks.log_lag(events, max_lag="2 days"))
        terms = [cp.background(scale), cp.excitation(cp.relations.REPLY, replies, kernel)]
        numpyro.sample("events", cp.EdgeProcess(events, terms, rhythm=rhythm), obs=events)

    fit, error = vi(model, events), np.sqrt(0.6 / len(events))
    for name in ("branching_ratio", "whole_branching_ratio"):
        assert ratio(fit, name) == pytest.approx(0.6, abs=4 * error)


@pytest.mark.filterwarnings("ignore::contim_ppl.fit.ConvergenceWarning")
def test_the_sampler_agrees_and_keeps_its_horizon_when_it_goes_on():
    events, truth = truths.network("fixed ties", 0.4, size=3000)
    options = {"components": 1, "num_warmup": 30, "num_samples": 30, "progress_bar": False}
    fit = cp.gibbs(cp.models.np_hp, events, num_chains=1, **options).with_horizon("20 hours")
    fit = cp.gibbs(cp.models.np_hp, events, resume=fit, **options)
    assert (fit.horizon, fit.posterior.sizes["draw"]) == (pytest.approx(20 / 24), 60)
    assert ratio(fit) == pytest.approx(truth, abs=0.05)


def test_vis_draws_keep_the_size_of_a_term_whose_components_trade_off():
    events = truths.network("ties that open and close", 0.4, 0.1 / 24, seed=10)[0]
    fit = vi("relational", events)
    at_the_mean = [own.sum() for own in fit.prediction(events).expected()]
    drawn = fit.posterior["whole_share"].mean(("chain", "draw"))[:-1]
    np.testing.assert_allclose(drawn, np.divide(at_the_mean, sum(at_the_mean)), atol=0.03)
