"""Nodes that come and go. The kind "stays" of the other oracle tests covers the rest."""

import itertools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from networks import STAYS, every_term, random_process, tiny_network
from oracle import Oracle

import contim_ppl as cp
from contim_ppl.building.risk import RiskSet
from contim_ppl.forecasting.scores import LinkTask
from contim_ppl.likelihood.compensator import Compensator
from contim_ppl.likelihood.exposure import Exposures

pytestmark = pytest.mark.usefixtures("x64")


def rate_of(events):
    return jax.tree.map(np.asarray, random_process(every_term, events)[0].rate)


def three_events(presence, times=(0, 3, 9)):
    return cp.EdgeEvents(list("aab"), list("bca"), times, presence=presence)


@pytest.mark.parametrize(
    "presence",
    [
        {"a": [(None, 3), (7, 12)], "c": (2, 4)},
        {"c": [(3, 4), (2, 3)], "a": np.array([[8, 12], [np.nan, 3], [7, 9]])},
        pd.DataFrame({"node": list("aca"), "join": [7, 2, None], "leave": [12, 4, 3]}),
    ],
)
def test_stays_are_sorted_and_merged(presence):
    events = three_events(presence)
    assert events.t_join.tolist() == [-np.inf, -np.inf, 2]
    assert events.t_leave.tolist() == [12, np.inf, 4]
    assert np.transpose(events.absences).tolist() == [[0, 3, 7]]


def test_stays_take_dates():
    days = pd.date_range("2024-01-01", periods=10)
    events = three_events({"a": [(None, "2024-01-04"), (days[7], None)]}, days[[0, 3, 9]])
    assert np.transpose(events.absences).tolist() == [[0, 3, 7]]


@pytest.mark.parametrize(
    ("stays", "message"),
    [
        ([(0, 2), (4, 9)], "'a' has events outside its presence, the first at 3"),
        ([(0, 3), (9, 7)], "ends before it starts"),
        ([(0, 3), 7], "pair of times"),
        ([], "pair of times"),
    ],
)
def test_bad_stays_name_their_cause(stays, message):
    with pytest.raises(ValueError, match=message):
        three_events({"a": stays})


def test_absences_follow_their_nodes_to_other_events():
    stays = {"b": [(0, 60), (120, 180)], "z": [(0, 1), (2, 3)]}
    other = cp.EdgeEvents.empty(list("bcz"), 0, 9, "minutes", presence=stays)
    own = cp.EdgeEvents(["a"], ["b"], [1], unit="hours", presence={"a": [(0, 2), (4, 5)]})
    aligned = own.aligned_to(other)
    assert aligned.nodes[aligned.absent_node].tolist() == ["z", "a"]
    assert (aligned.t_away.tolist(), aligned.t_back.tolist()) == ([1, 120], [2, 240])


def test_the_risk_set_is_what_the_stays_say():
    risk, t = RiskSet(tiny_network("stays")), np.arange(121) / 10
    there = [
        np.any([((low or 0) <= t) & (t <= (high or 12)) for low, high in stays], axis=0)
        for stays in [*STAYS.values(), [(0, 12)]]
    ]
    np.testing.assert_array_equal(risk.present("sender", np.arange(4)[:, None], t), there)
    np.testing.assert_array_equal(risk.count("receiver", t), np.sum(there, axis=0))
    np.testing.assert_array_equal(risk.periods, [(0, 5.1), (5.6, 6.9), (7.4, 12)])


def test_pairs_that_never_meet_are_not_scored():
    events = tiny_network("stays", size=3).window(3, 8)
    came = set(zip(events.sender, events.receiver, strict=True))
    quiet = set(zip(*LinkTask(events, np.random.default_rng(0))._quiet, strict=True))
    assert quiet == set(itertools.permutations(range(4), 2)) - {(0, 1), (1, 0)} - came


def test_the_compensator_agrees_with_the_oracle():
    events = tiny_network("stays", size=8).window(start=1.5)
    rate, times = rate_of(events), np.array([3.3, 7.0, 11.9])
    totals, oracle = (
        Compensator(rate, RiskSet(events), None).at(times, [rate]),
        Oracle(rate, events),
    )
    expected = [Oracle(rate, events.window(end=t)).integral() for t in times]
    np.testing.assert_allclose(np.cumsum(totals.steps), expected, rtol=1e-10)
    level = sum(oracle.intensity(i, j, 3.3) for i, j in itertools.permutations(range(4), 2))
    assert totals.level[0] * rate.rhythm_at(times, events.timeline)[0] == pytest.approx(level)


@pytest.mark.parametrize("term", [0, 1, 4])
def test_the_gibbs_scan_agrees_with_the_oracle(term):
    """The scan's links add up to the integral of each pair's rate."""
    events = tiny_network("stays", size=8)
    rate = rate_of(events)
    factors = rate.factors[term]
    exposure = Exposures(rate.specs, RiskSet(events), rate.rhythm_clock).under(rate.rhythm)[term]
    oracle = Oracle(rate, events)
    expected = np.zeros((4, 4, 2))
    for (low, high), (i, j) in itertools.product(oracle.pieces(), np.ndindex(4, 4)):
        if oracle.at_risk(i, j, t := (low + high) / 2):
            expected[i, j] += (high - low) * oracle.by_term(i, j, t)[term]
    links, sums = exposure.pairs.links, []
    load = exposure.unit_load(factors.curve) * factors.scale
    for end, (node, link) in zip(("sender", "receiver"), links.summands, strict=True):
        own = exposure.pairs.coefficients(end, factors, load) * getattr(factors, end)[node]
        np.add.at(total := np.zeros((4, links.size, 2)), (node, link), own)
        sums.append(total)
    found = np.einsum("ilk,jlk,ij->ijk", *sums, 1 - np.eye(4)) * exposure.share
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_week_of_shifts_is_forecast_exactly_and_survives_saving(tmp_path):
    hours = {0: (8, 16), 1: (8, 16), 2: (12, 20), 3: (16, 24)}
    stays = {n: [(24 * d + a, 24 * d + b) for d in range(14)] for n, (a, b) in hours.items()}
    shared = [[max(min(b, d) - max(a, c), 0) for c, d in hours.values()] for a, b in hours.values()]
    empty = cp.EdgeEvents.empty(4, 0, 168, presence=stays)
    events = cp.EdgeProcess(empty, [cp.background(0.5)]).simulate(0)

    def constant(events):
        rate = numpyro.sample("rate", dist.Gamma(1.0, 1.0))
        numpyro.sample("events", cp.EdgeProcess(events, [cp.background(rate)]), obs=events)

    cp.vi(constant, events, progress_bar=False).save(tmp_path / "fit.nc")
    fit = cp.load(tmp_path / "fit.nc")
    exposure = 7 * np.array(shared) * (1 - np.eye(4))
    rate = fit.mean_rate.factors[0].scale
    assert rate == pytest.approx((1 + len(events)) / (1 + exposure.sum()))
    expected = fit.forecast(fit.events, 168, 336).expected(np.arange(4)[:, None], np.arange(4))
    np.testing.assert_allclose(expected / expected.sum(), exposure / exposure.sum(), atol=1e-12)
    assert expected.sum() == pytest.approx(rate * exposure.sum(), rel=0.05)
