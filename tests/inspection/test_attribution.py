import numpy as np
import pandas as pd
import pytest
from known_fits import KINDS, fit_of, known_fit, process_of
from oracle import Oracle

import contim_ppl as cp
from contim_ppl.building.partners import ContactIndex, shares
from contim_ppl.building.relations import Edges
from contim_ppl.building.risk import RiskSet
from contim_ppl.distributions.simulation import Simulator, with_window
from contim_ppl.inspection.rows import Scored


def added_by_each_trigger(scored):
    """Triggering of shape (terms, scored events, all events), from the model's definition."""
    events, edges = scored.events, Edges.of(scored.events)
    contacts = ContactIndex(edges, events.num_nodes)
    added = np.zeros((len(scored.specs), len(scored.points.t), len(edges.t)))
    ways = [lambda x: x] if events.directed else [lambda x: x, Edges.flipped]
    for term, spec in enumerate(scored.specs):
        for point, trigger in [(a(scored.points), b(edges)) for a in ways for b in ways]:
            if not (relation := spec.relation):
                continue
            lag = point.t[:, None] - trigger.t
            excites = (lag > 0) & (lag <= spec.clock.span)
            for own, target in zip(relation.trigger, relation.target, strict=True):
                excites &= getattr(point, target)[:, None] == getattr(trigger, own)
            cell = np.clip(
                np.digitize(lag, spec.clock.edges, right=True) - 1, 0, spec.clock.size - 1
            )
            for member in scored.members:
                own = member.factors[term]
                for k in range(spec.components):
                    weight = np.full(len(point.t), own.scale[k])
                    weight *= 1 if own.sender is None else own.sender[point.sender, k]
                    weight *= 1 if own.receiver is None else own.receiver[point.receiver, k]
                    if spec.groups:
                        group = np.array(spec.groups)
                        weight *= own.pair[group[point.sender], group[point.receiver], k]
                    if spec.partners:
                        rule, end = spec.partners[k], relation.free[0]
                        weight *= shares([rule], contacts, scored.risk, end, point)[:, 0]
                    through = trigger.sender == k if relation.by_sender else 1
                    through = scored.prediction.labels[:, k] if spec.labelled else through
                    kernel = (own.curve * scored.triggering[term] * spec.clock.envelope)[k][cell]
                    added[term] += excites * weight[:, None] * kernel * through
    return added / len(ways) / len(scored.members)


@pytest.mark.parametrize("kind", KINDS)
def test_attribution_agrees_with_the_rate_and_with_every_pair_of_events(kind):
    fit = known_fit(kind, num_draws=3).with_horizon(0.5)
    test = fit.events.split(0.3)[1]
    table, scored = fit.attribution(test), Scored(fit, test)
    pd.testing.assert_frame_equal(table.iloc[:, :3], test.to_frame())
    oracles = [Oracle(own, scored.events, scored.prediction.labels) for own in scored.members]
    points = list(zip(*scored.points, strict=True))
    by_term = np.mean([[list(map(np.sum, o.by_term(*p))) for p in points] for o in oracles], axis=0)
    added = added_by_each_trigger(scored)
    rhythm = scored.members[0].rhythm_at(scored.points.t, scored.events.timeline)
    triggered = added.sum(axis=2).T[:, 1:] * rhythm[:, None]
    lasting = (by_term[:, 1:] - triggered).sum(axis=1)
    shares = np.column_stack([by_term[:, 0], triggered, lasting]) / by_term.sum(axis=1)[:, None]
    assert shares[:, 1:-1].sum() > 0.2
    assert shares[:, -1].sum() > 0.2
    names = [*(spec.name for spec in scored.specs), "lasting"]
    np.testing.assert_allclose(table[[f"p_{name}" for name in names]], shares, atol=1e-12)
    np.testing.assert_allclose(table.background, shares[:, 0] + shares[:, -1], atol=1e-12)
    assert list(table.term) == [names[term] for term in shares.argmax(axis=1)]
    assert list(table.component.isna()) == list(table.term == "lasting")

    chance = added.sum(axis=0) * (rhythm / by_term.sum(axis=1))[:, None]
    np.testing.assert_allclose(chance.sum(axis=1), 1 - table.background, atol=1e-12)
    assert list(table.parent.isna()) == list(chance.max(axis=1) == 0)
    found = table.dropna(subset="parent")
    rows = pd.Index(scored.numbers).get_indexer(found.parent)
    np.testing.assert_allclose(found.parent_probability, chance[found.index, rows], atol=1e-12)
    # It is the best of each term's best, which now and then is not the best of all.
    is_best = np.isclose(table.parent_probability, chance.max(axis=1))
    assert is_best.all() if len(scored.specs) == 2 else is_best.mean() > 0.9


def test_parent_columns_describe_the_parent_row():
    table = known_fit("relational").with_horizon(4).attribution()
    children = table.dropna(subset="parent")
    parents = table.loc[children.parent].set_index(children.index)
    assert list(children.parent_sender) == list(parents.sender)
    assert list(children.parent_receiver) == list(parents.receiver)
    assert (children.time - parents.time - children.lag).abs().max() < pd.Timedelta("1ms")
    assert set(table.component.dropna()) <= {0, 1, "recent 2", "active 4"}


def test_rows_keep_the_users_order_when_a_new_node_is_tied_with_known_ones():
    fit = known_fit("labelled")
    times = pd.to_datetime(["2024-04-05", "2024-04-05", "2024-04-05 00:10"], format="ISO8601")
    events = cp.EdgeEvents(["a new", "n01", "n02"], ["n03", "n02", "n01"], times)
    table = fit.attribution(events)
    assert list(table.sender) == ["a new", "n01", "n02"]
    assert table.parent.tolist() == [pd.NA, pd.NA, 1]
    rates = fit.intensity(events, table.sender, table.receiver, table.time)
    who = fit.surprise(events).who
    assert who[0] - who[1] == pytest.approx(np.log(rates[1] / rates[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_node_table_adds_up_the_events(kind):
    fit = known_fit(kind)
    nodes, events = fit.node_attribution(), fit.attribution()
    ends = {"streams": ["stream"], "undirected": ["sender", "receiver"]}.get(kind, ["sender"])
    by_node = pd.concat([events.set_index(end) for end in ends]).groupby(level=0)
    background = by_node.background.mean()
    np.testing.assert_allclose(nodes.background[background.index].astype(float), background)
    assert nodes.background.isna().sum() == len(nodes) - len(background)
    np.testing.assert_allclose(nodes.filter(like="by_").sum(axis=1), nodes.iloc[:, 0])
    if kind != "streams":
        np.testing.assert_allclose(nodes.filter(like="membership").sum(axis=1).astype(float), 1)
    if "p_reply" in events:
        replies = (nodes.reply_rate * nodes.received).sum()
        assert replies == pytest.approx(events.p_reply.sum())


def test_surprise_singles_out_a_planted_event():
    window = cp.EdgeEvents.empty(10, 0.0, 100.0)
    teams = np.repeat(np.eye(2), 5, axis=0) + 1e-4
    process = cp.EdgeProcess(window, [cp.background(0.1, sender=teams, receiver=teams)])
    usual = process.simulate(seed=0)
    fit = fit_of(process, usual)
    columns = zip((usual.sender, usual.receiver, usual.time), (0, 9, 50.0), strict=True)
    table = fit.surprise(cp.EdgeEvents(*(np.append(*column) for column in columns)))
    assert table.loc[table.surprise.idxmax(), ["sender", "receiver", "time"]].tolist() == [0, 9, 50]
    assert table.who.median() == pytest.approx(np.log(40), abs=0.01)
    memberships = fit.node_attribution().filter(like="membership").astype(float)
    np.testing.assert_allclose(memberships, teams, atol=1e-3)


def test_an_impossible_event_is_refused_by_attribution_and_infinitely_surprising():
    window, weights = cp.EdgeEvents.empty(3, 0.0, 10.0), np.array([1.0, 1.0, 0.0])
    process = cp.EdgeProcess(window, [cp.background(sender=weights)])
    fit, events = fit_of(process, process.simulate(0)), cp.EdgeEvents([0, 2], [1, 1], [1.0, 2.0])
    with pytest.raises(ValueError, match="Event 1 has rate zero"):
        fit.attribution(events)
    assert fit.surprise(events).surprise[1] == np.inf
    with pytest.raises(ValueError, match="no events"):
        fit.attribution(window)
    with pytest.raises(ValueError, match="num_draws=0"):
        fit.attribution(num_draws=0)


def test_parent_probabilities_are_calibrated_under_the_truth():
    process = process_of("relational", level=40, nodes=12)
    drawn = Simulator(process.rate, RiskSet(process.events), np.random.default_rng(0)).run()
    events = with_window(process.events, drawn.edges)
    table = fit_of(process, events, horizon=4).attribution()
    is_right = events.t[table.parent.fillna(0)] == drawn.parent_t
    for hits, chance in [(is_right, table.parent_probability), (drawn.term == 0, table.background)]:
        assert abs(hits.sum() - chance.sum()) < 4 * np.sqrt((chance * (1 - chance)).sum())
