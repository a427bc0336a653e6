"""Events that share a timestamp may trigger each other, though no score sees that."""

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
import truths
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import KINDS, every_term, random_process, tiny_network
from oracle import Oracle

import contim_ppl as cp
from contim_ppl.building.risk import RiskSet
from contim_ppl.building.tick_order import order_within, whole_ticks
from contim_ppl.data.ticks import tick_of

slow = pytest.mark.slow


def vi(model, events, **options):
    return cp.vi(model, events, num_samples=100, progress_bar=False, **options)


def crowded(kind="directed", size=60, seed=0):
    """`tiny_network` on a clock of four ticks, or as it is if people come and go."""
    events = tiny_network(kind, size, seed=seed)
    return events if kind in ("presence", "stays") else floored(events, 3.0)


def floored(events, step):
    options = {"directed": events.directed, "bipartite": events.bipartite}
    return cp.EdgeEvents(events.sender, events.receiver, events.time // step * step, **options)


@pytest.fixture(scope="module")
def dated():
    events, truth = truths.network("fixed ties", 0.5, tick="D")
    return vi(cp.models.np_hp, events), truth


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(KINDS), st.integers(0, 1000))
def test_ordering_moves_no_event_out_of_its_tick_or_its_window(kind, seed):
    events = crowded(kind, seed=seed).split(0.2)[seed % 2]
    ordered, rows = order_within(events, tick := events.resolution)
    np.testing.assert_array_equal(np.sort(rows), np.arange(len(events.t)))
    np.testing.assert_array_equal(ordered.source, events.source[rows])
    np.testing.assert_array_equal(ordered.target, events.target[rows])
    assert (np.diff(ordered.t) >= 0).all()
    assert (np.abs(ordered.t - events.t[rows]) < tick / 2).all()
    np.testing.assert_array_equal(np.sort(rows[RiskSet(ordered).scored]), RiskSet(events).scored)


def test_the_order_favours_neither_a_busy_sender_nor_a_quiet_one():
    rng = np.random.default_rng(0)
    busy, quiet = 3 * rng.integers(4000, size=20_000), 3 * rng.integers(4000, size=2000)
    busy[0] += 1
    sender = np.repeat([0, 1], [len(busy), len(quiet)])
    events = order_within(cp.EdgeEvents(sender, 1 - sender, np.r_[busy, quiet]), 1.0).events
    theirs, own = events.t[events.source == 0], events.t[events.source == 1]
    first, now, last = (
        np.searchsorted(theirs, t) for t in (own.round() - 0.5, own, own.round() + 0.5)
    )
    lead = (now - first) - (last - now)
    assert abs(lead.mean()) < 4 * lead.std() / np.sqrt(len(lead))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("model", "options"), [(every_term, {}), (cp.models.np_hp_c, {"components": 2})]
)
def test_log_prob_is_that_of_the_ordered_events(model, options):
    events = floored(tiny_network(size=48), 2.0)
    process, values = random_process(model, events, **options)
    assert process.rate.tick == 2
    ordered, rows = order_within(events, 2.0)
    rate, found = jax.tree.map(np.asarray, process.rate), float(process.log_prob(events))
    if "z" in values:
        wanted = Oracle(rate, ordered, np.eye(2)[values["z"][rows]]).log_joint()
        found += np.log(values["rho"][values["z"]]).sum()
    else:
        wanted = Oracle(rate, ordered).log_likelihood()
    assert found == pytest.approx(wanted, rel=1e-10)


def test_dates_alone_show_replies_that_came_within_the_hour(dated):
    fit, truth = dated
    assert fit.summary()["terms"].share["reply"] == pytest.approx(truth, abs=0.1)
    table = fit.attribution()
    assert table.p_reply.mean() == pytest.approx(truth, abs=0.1)
    replies = table[table.term == "reply"]
    parents = table.loc[replies.parent]
    assert list(parents.sender) == list(replies.receiver)
    assert (parents.time.to_numpy() == replies.time.to_numpy()).mean() > 0.9


@slow
@pytest.mark.parametrize("replies", [0.0, 0.5])
@pytest.mark.parametrize(
    "model", ["np_hp", "np_hp_c", "constant_background", "exponential_hawkes", "relational"]
)
def test_every_model_finds_the_reply_share_from_dates(model, replies):
    events, truth = truths.network("fixed ties", replies, tick="D")
    fit = vi(getattr(cp.models, model), events)
    assert fit.summary()["terms"].share["reply"] == pytest.approx(truth, abs=0.1)
    assert fit.summary()["branching_ratio"] == pytest.approx(truth, abs=0.1)


def test_dates_in_a_time_zone_have_ticks_of_a_day(dated):
    events = dated[0].events
    spring = events.time + np.timedelta64(60, "D")
    local = cp.EdgeEvents(events.sender, events.receiver, spring, timezone="Europe/Paris")
    assert tick_of(local) == pytest.approx(1)


@pytest.mark.parametrize("tick", ["s", pytest.param("D", marks=slow)])
def test_a_message_to_several_people_is_no_cascade(tick):
    events = truths.network("fixed ties", size=1500, tick=tick)[0]
    receivers = (events.receiver[:, None] + np.arange(4)) % truths.PEOPLE
    rows = np.repeat(events.sender, 4), receivers.ravel(), events.time.repeat(4)
    events = cp.EdgeEvents(*(column[rows[0] != rows[1]] for column in rows))
    assert vi(cp.models.relational, events).summary()["branching_ratio"] < 0.1


def test_duplicate_rows_on_a_fine_clock_are_not_taken_for_a_coarse_one():
    events = truths.network("fixed ties", size=1000)[0]
    twice = cp.EdgeEvents(*(x.repeat(2) for x in (events.sender, events.receiver, events.time)))
    assert tick_of(twice) == 0


@pytest.mark.parametrize("lag", [0.1, 5.0])
def test_streams_floored_to_whole_numbers_give_what_exact_times_do(lag):
    rng = np.random.default_rng(0)
    first = np.zeros((2, 4000), int)
    t = truths.with_replies(*first, rng.uniform(0, 20_000, 4000), 0.41, lag, rng, end=20_000)[2]
    exact, coarse = (
        vi(cp.models.multivariate_hawkes, cp.EventStreams(np.zeros(len(t), int), times))
        for times in (t, np.floor(t).astype(int))
    )
    sd = 0.027  # of the estimate from exact times, over data sets
    assert coarse.excitation.item() == pytest.approx(exact.excitation.item(), abs=sd)
    assert coarse.excitation.item() == pytest.approx(0.41, abs=2 * sd)


def one_stream(rate, lag, seed=0):
    rng, first = np.random.default_rng(seed), np.zeros((2, int(rate * 1500)), int)
    t = rng.uniform(0, 1500, first.shape[1])
    return truths.with_replies(*first, t, 0.45, lag, rng, end=1500)[2]


def test_ticks_with_many_events_each_keep_their_triggering():
    t = one_stream(10, 0.1)
    fit = vi(cp.models.multivariate_hawkes, cp.EventStreams(0 * t.astype(int), t.astype(int)))
    assert fit.excitation.item() == pytest.approx(0.45, abs=0.05)


@pytest.mark.parametrize(("step", "zone"), [("D", "Europe/Paris"), ("MS", None)])
def test_uneven_ticks_give_what_even_ones_do(step, zone):
    ticks = one_stream(0.5, 0.1).astype(int)
    dates = pd.date_range("1900-01-01" if step == "MS" else "2020-01-01", periods=1500, freq=step)
    even, uneven = (
        vi(cp.models.multivariate_hawkes, cp.EventStreams(0 * ticks, times, timezone=timezone))
        for times, timezone in [(ticks, None), (dates[ticks], zone)]
    )
    assert uneven.excitation.item() == pytest.approx(even.excitation.item(), abs=0.01)
    assert even.excitation.item() == pytest.approx(0.45, abs=0.06)


def test_a_kernel_of_whole_ticks_scores_the_same_in_any_unit():
    events, scores = crowded(size=200), []
    for unit in (1, 0.1, 1 / 7):
        own = cp.EdgeEvents(events.sender, events.receiver, events.time * unit)
        fit = vi(cp.models.np_hp, own, components=1, max_lag=6 * unit)
        scores.append(fit.log_likelihood(own) + len(own) * np.log(unit))
    np.testing.assert_allclose(scores, scores[0], rtol=1e-6)


def test_labelled_messages_of_one_sender_can_trigger_each_other():
    """Each message brings 0.4 more from its sender within the day, to anybody."""
    rng = np.random.default_rng(0)
    sender, t = rng.integers(60, size=1500), rng.uniform(0, 60, 1500)
    sender, _, t = truths.with_replies(sender, sender, t, 0.4, 0.01, rng)
    receiver = (sender + rng.integers(1, 60, len(t))) % 60
    fit = vi(cp.models.relational, cp.EdgeEvents(sender, receiver, t // 1, message=range(len(t))))
    assert fit.summary()["terms"].share["sender_sent"] == pytest.approx(0.4, abs=0.1)


def test_a_stay_and_a_window_hold_the_whole_of_their_last_tick():
    rows = [0, 1] * 20, [1, 0] * 20, np.repeat([0, 1, 2, 3], 10)
    events = whole_ticks(cp.EdgeEvents(*rows, nodes=3, presence={2: (1, 2)}), 1.0)
    assert (events.t_start, events.t_end) == (-0.5, 3.5)
    assert (events.t_join[2], events.t_leave[2]) == (0.5, 2.5)


def test_a_replicate_has_all_the_ticks_and_their_stamps():
    rng = np.random.default_rng(0)
    sender = rng.integers(40, size=2000)
    events = cp.EdgeEvents(sender, (sender + rng.integers(1, 40, 2000)) % 40, np.arange(2000) % 5)
    replicates = vi(cp.models.np_hp, events, components=1).simulate(num_samples=20)
    sizes = [len(own) for own in replicates]
    assert np.mean(sizes) == pytest.approx(2000, abs=4 * np.std(sizes) / np.sqrt(20))
    assert set(replicates[0].time) == set(range(5))


def test_a_rate_sees_nothing_of_its_own_tick_or_later(dated):
    fit, events = dated[0], dated[0].events
    day = events.time[len(events) // 2]
    before = events.window(end=day - np.timedelta64(1, "D"))
    points = events.sender[events.time == day], events.receiver[events.time == day]
    for time in (day, day + np.timedelta64(6, "h")):
        np.testing.assert_allclose(
            fit.intensity(events, *points, time), fit.intensity(before, *points, time), rtol=1e-12
        )


def test_the_scored_rate_expects_the_events_of_a_tick_that_it_cannot_see(dated):
    fit = dated[0]
    expected = sum(own.sum() for own in fit.prediction(fit.events).expected())
    assert expected == pytest.approx(len(fit.events), rel=0.02)


def test_a_days_forecast_holds_that_days_own_replies_and_no_others():
    """With a steady background of 30 a day and 0.5 replies at once, a day has 60 events."""
    window = cp.EdgeEvents.empty(20, 0.0, 60.0)
    kernel = cp.exponential_curve(cp.clocks.log_lag(window), 1000.0)
    terms = [cp.background(30 / 380), cp.excitation(cp.relations.REPLY, 0.5, kernel)]
    events = floored(cp.EdgeProcess(window, terms).simulate(0), 1.0)

    def model(events):
        kernel = cp.exponential_curve(cp.clocks.log_lag(events), 1000.0)
        process = cp.EdgeProcess(events, [terms[0], cp.excitation(cp.relations.REPLY, 0.5, kernel)])
        numpyro.sample("events", process, obs=events)

    fit = vi(model, events)
    forecast = fit.forecast(events, 59, 60, num_samples=2000)
    error = forecast.total.std() / np.sqrt(2000)
    assert forecast.total.mean() == pytest.approx(60, abs=4 * error)
    assert forecast.top(380)["expected"].sum() == pytest.approx(60, rel=0.03)
    continued = fit.simulate(events, 59, 60)
    np.testing.assert_array_equal(continued.t[: continued.num_history], events.t)
    check = fit.predictive_check(progress_bar=False)
    assert (check.table.p_value > 0.05).mean() > 0.7
    assert check.simulated["median reply lag"].mod(0.5).eq(0).all()
