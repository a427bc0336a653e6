"""The tables, the rate at points and the compensator, on the paths that save work."""

import pickle

import jax
import numpy as np
import pytest
from known_fits import fit_of
from networks import KINDS, every_term, random_process, tiny_network
from oracle import Oracle

import contim_ppl as cp
from contim_ppl.building import rate as rates
from contim_ppl.building.partners import ContactIndex, shares
from contim_ppl.building.relations import Edges, Triggers
from contim_ppl.building.risk import RiskSet
from contim_ppl.inspection import pointwise
from contim_ppl.likelihood import point_rates
from contim_ppl.likelihood.prediction import Prediction

pytestmark = pytest.mark.usefixtures("x64")


def rate_of(events, seed=0):
    return jax.tree.map(np.asarray, random_process(every_term, events, seed)[0].rate)


@pytest.mark.parametrize("stride", [1, 10**9], ids=["small keys", "large keys"])
def test_lag_counts_and_runs_are_those_of_every_pair_of_point_and_trigger(stride):
    rng, clock = np.random.default_rng(0), cp.clocks.Clock("lag", (0.0, 0.5, 1.0, 4.0, 30.0))
    key = rng.choice([0, 1, 4], 900, p=[0.9, 0.09, 0.01]) * stride
    t = np.sort(rng.integers(200, size=900)) / 4  # so that lags tie, and fall on edges
    wanted, when = rng.integers(7, size=300) * stride, rng.integers(-4, 340, size=300) / 4
    cell = np.digitize(when[:, None] - t, clock.edges, right=True) - 1
    cell[wanted[:, None] != key] = -1
    triggers, counts = Triggers(key, t), (cell[..., None] == np.arange(clock.size)).sum(axis=1)
    np.testing.assert_array_equal(triggers.lag_counts(wanted, when, clock), counts)
    runs = triggers.runs(wanted, when, clock)
    assert len(runs[0]) == np.count_nonzero(counts)
    for point, own, first, stop in zip(*runs, strict=True):
        assert list(triggers.order[first:stop]) == list(np.flatnonzero(cell[point] == own))


@pytest.mark.parametrize("kind", KINDS)
def test_shares_agree_with_the_oracle_for_points_in_any_order(kind):
    events, rng = tiny_network(kind, size=70, nodes=7), np.random.default_rng(0)
    rules, risk = cp.partners.usual(events), RiskSet(events)
    points = Edges(*rng.integers(events.num_nodes, size=(2, 150)), rng.integers(50, size=150) / 4)
    points, oracle = points.at(risk.allows(points)), Oracle(rates.Rate((), ()), events)
    contacts = ContactIndex(Edges.of(events), events.num_nodes)
    for end, way in [("receiver", points), ("sender", points.flipped())]:
        asked = list(zip(*way, strict=True))
        wanted = [[oracle.share(r, i, j, risk.able[end], t) for r in rules] for i, j, t in asked]
        np.testing.assert_allclose(shares(rules, contacts, risk, end, points), wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_all_receivers_in_chunks_and_batches_agree_with_the_oracle(kind, monkeypatch):
    monkeypatch.setattr(point_rates, "_ENTRIES_AT_ONCE", 1)
    monkeypatch.setattr(rates, "_MOST_MEMBERS", 2)
    events = tiny_network(kind)
    prediction = Prediction([rate_of(events, seed) for seed in range(3)], events)
    nodes = np.arange(events.num_nodes)
    t, sender, receiver = np.meshgrid([0.1, 3.25, 7.9, 9.0, 11.7], nodes, nodes, indexing="ij")
    points = Edges(sender.ravel(), receiver.ravel(), t.ravel())
    oracles = [Oracle(member, events) for member in prediction.members]
    wanted = [np.mean([o.intensity(*p) for o in oracles]) for p in zip(*points, strict=True)]
    np.testing.assert_allclose(prediction.intensity(points), wanted, rtol=1e-10)
    assert prediction.intensity(points.at(slice(0))).shape == (0,)


@pytest.mark.parametrize("kind", ["undirected", "stays"])
def test_each_draws_blocks_add_up_to_the_oracles_log_likelihood(kind, monkeypatch, capsys):
    monkeypatch.setattr(rates, "_MOST_MEMBERS", 2)
    monkeypatch.setattr(pointwise, "_PATIENCE", 0)
    events = tiny_network(kind, size=6)
    fit = fit_of(random_process(every_term, events)[0], events, num_draws=3)
    blocks = fit.pointwise_log_likelihood(3).log_likelihood["events"].to_numpy()[0]
    wanted = [Oracle(fit.rates.draw(draw), events).log_likelihood() for draw in range(3)]
    np.testing.assert_allclose(blocks.sum(axis=1), wanted, rtol=1e-10)
    assert "3/3" in capsys.readouterr().err
    fit.pointwise_log_likelihood(3, progress_bar=False)
    assert not capsys.readouterr().err


def test_a_loop_of_queries_sees_the_events_that_each_one_gives():
    first, second = tiny_network(seed=1), tiny_network(seed=2)
    fit = fit_of(random_process(every_term, first)[0], first)
    oracles = {own: Oracle(fit.rates.draw(0), own) for own in (first, second)}
    size = len(pickle.dumps(fit))
    for events in (first, first, second, first):
        assert fit.intensity(events, 0, 1, 9.1) == pytest.approx(
            oracles[events].intensity(0, 1, 9.1)
        )
    assert len(pickle.dumps(fit)) < 1.01 * size
