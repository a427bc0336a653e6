"""The simulator's partners, parents, cap and rhythm. `test_likelihood` has its counts."""

import sys

import numpy as np
import pandas as pd
import pytest
from networks import KINDS, tiny_network
from oracle import Oracle

import contim_ppl as cp
from contim_ppl import partners, relations
from contim_ppl.building.clocks import Clock
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.distributions.simulation import Simulator, contact_lists, with_window

ERRORS = 4.5  # Monte Carlo errors allowed
KERNEL = cp.Curve(Clock("lag", (0.0, 0.5, 3.0)), np.ones(2))
RULES = [partners.recent(1), partners.recent(5), partners.shared(2), partners.active(3)]
RULES += [partners.recent(200), partners.shared(9), partners.anyone()]


def with_rules(events):
    terms = [
        cp.background(1.5 / events.num_nodes**2),
        cp.excitation(relations.SENDER_SENT, 0.07, KERNEL, partners=RULES),
        cp.excitation(relations.RECEIVER_RECEIVED, 0.06, KERNEL, partners=RULES),
    ]
    return cp.EdgeProcess(events, terms)


def partner_errors(kind, is_free, past_is_simulated):
    """For each rule, how often each node and the likeliest one were picked, in standard errors."""
    events = tiny_network(kind, nodes=7)
    events = events.window(start=1.5) if is_free else events
    rate, rng, size = with_rules(events).rate, np.random.default_rng(0), events.num_nodes
    surplus, variance = np.zeros((2, len(RULES), size + 1))
    for _ in range(40 if is_free else 120):
        simulator, observed = Simulator(rate, RiskSet(events), rng), Edges.of(events)
        if is_free:
            drawn = simulator.run()
        else:
            drawn = simulator.offspring(observed, None, contact_lists(observed, size))
        oracle = Oracle(rate, with_window(events, drawn.edges) if past_is_simulated else events)
        for i, j, term, k, *_, t, _ in zip(*drawn.at(drawn.term > 0), strict=True):
            node, picked, side = (
                (i, j, events.can_receive) if term == 1 else (j, i, events.can_send)
            )
            chance = np.array([oracle.share(RULES[k], node, one, side, t) for one in range(size)])
            is_picked = np.append(np.arange(size) == picked, picked == chance.argmax())
            chance = np.append(chance, chance.max())
            surplus[k] += is_picked - chance
            variance[k] += chance * (1 - chance)
    assert variance.sum() > 100
    return np.abs(surplus) / np.sqrt(variance + 1e-9)


@pytest.mark.parametrize("is_free", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_partners_are_picked_as_the_oracle_says(kind, is_free):
    assert partner_errors(kind, is_free, past_is_simulated=is_free).max() < ERRORS


def test_picks_from_another_past_are_noticed():
    errors = partner_errors("directed", is_free=True, past_is_simulated=False)
    assert (errors[:4].max(axis=1) > ERRORS).all()


def test_a_run_that_outgrows_its_room_gives_the_same_events(monkeypatch):
    process = with_rules(cp.EdgeEvents.empty(6, 0.0, 300.0))
    roomy = process.simulate(0).to_frame()
    monkeypatch.setattr("contim_ppl.distributions.simulation._SPARE_ROWS", 1)
    assert len(roomy) > 500
    pd.testing.assert_frame_equal(process.simulate(0).to_frame(), roomy, check_exact=True)


def test_a_run_keeps_no_hold_on_its_generator():
    process, rng = with_rules(tiny_network()), np.random.default_rng(0)
    process.simulate(0)
    before = sys.getrefcount(rng)
    process.simulate(rng)
    assert sys.getrefcount(rng) == before


def test_the_cap_is_exact():
    process = with_rules(tiny_network().window(start=6))
    size = len(process.simulate(0))
    assert len(process.simulate(0, max_events=size)) == size
    with pytest.raises(cp.ExplosionError, match=f"cap of {size - 1} events"):
        process.simulate(0, max_events=size - 1)


@pytest.mark.parametrize("scale", [np.inf, np.nan, 1e300])
def test_a_rate_with_no_bound_is_refused_at_once(scale):
    process = cp.EdgeProcess(cp.EdgeEvents.empty(3, 0.0, 1.0), [cp.background(scale)])
    with pytest.raises(cp.ExplosionError):
        process.simulate(0)


def test_replies_name_their_parents_among_the_history_and_themselves():
    events = tiny_network().window(start=6)
    terms = [cp.background(1.0), cp.excitation(relations.REPLY, 0.9, KERNEL)]
    rate, risk = cp.EdgeProcess(events, terms).rate, RiskSet(events)
    drawn = Simulator(rate, risk, np.random.default_rng(0)).run()
    assert (np.diff(drawn.t) > 0).all()
    np.testing.assert_array_equal(drawn.parent == -1, drawn.term == 0)
    np.testing.assert_array_equal(np.isnan(drawn.parent_t), drawn.term == 0)
    replies = drawn.at(drawn.term == 1)
    parents = Edges.of(with_window(events, drawn.edges)).at(replies.parent)
    assert replies.parent.min() < events.num_history <= replies.parent.max()
    np.testing.assert_array_equal(parents, [replies.receiver, replies.sender, replies.parent_t])


@pytest.mark.parametrize("timezone", [None, "Europe/Paris"])
def test_the_rhythm_keeps_local_time_when_the_clocks_change(timezone):
    bounds = pd.Timestamp("2024-03-20 05:17"), pd.Timestamp("2024-04-10 05:17")
    window = cp.EdgeEvents.empty(2, *bounds, timezone=timezone)
    values = np.zeros(24)
    values[[9, 17]] = 1.0, 3.0
    rhythm = cp.Curve(Clock("periodic", tuple(np.arange(25) / 24)), values)
    hours = cp.EdgeProcess(window, [cp.background(240.0)], rhythm=rhythm).simulate(0).time.hour
    expected = 2 * 21 * 10 * values  # pairs, days, and events an hour
    assert (abs(np.bincount(hours, minlength=24) - expected) <= ERRORS * np.sqrt(expected)).all()
