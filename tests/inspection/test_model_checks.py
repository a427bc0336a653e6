import numpy as np
import pytest
from known_fits import KINDS, fit_of, known_fit, process_of
from scipy import stats

import contim_ppl as cp
from contim_ppl.building.relations import Edges
from contim_ppl.inspection.rows import Scored


def pair_by_pair(scored, t):
    """The total rate at each time."""
    size = scored.events.num_nodes
    sender, receiver = np.nonzero(np.ones((size, size)))
    if not scored.events.directed:
        sender, receiver = np.triu_indices(size)
    grid = Edges(np.tile(sender, len(t)), np.tile(receiver, len(t)), np.repeat(t, len(sender)))
    return scored.prediction.intensity(grid).reshape(len(t), -1).sum(axis=1)


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_and_surprise_agree_with_integration_pair_by_pair(kind):
    fit = known_fit(kind, num_draws=3)
    test = fit.events.split(0.3)[1]
    scored = Scored(fit, test)
    events, t = scored.events, scored.points.t
    window = events.t_start, events.t_end
    clocks = [scored.specs[0].clock, fit.rates.rhythm_clock]
    breaks = [clock.breaks(*window, events.timeline) for clock in clocks if clock]
    breaks += [(events.t[:, None] + scored.specs[1].clock.edges).ravel(), scored.risk.epochs]
    cuts = np.unique(np.clip(np.concatenate([*breaks, events.t_gaps.ravel()]), *window))
    pieces = pair_by_pair(scored, (cuts[1:] + cuts[:-1]) / 2) * np.diff(cuts)
    steps = np.bincount(np.searchsorted(t, cuts[1:]), pieces)
    residuals = fit.residuals(test)
    np.testing.assert_allclose(residuals.values, steps[: len(t)], atol=1e-9)
    assert residuals.table.expected.item() == pytest.approx(steps.sum())
    reference = stats.kstest(residuals.values, "expon")
    assert residuals.statistic == pytest.approx(reference.statistic)
    assert residuals.p_value == pytest.approx(reference.pvalue, abs=0.02)

    table, own = fit.surprise(test), scored.prediction.intensity(scored.points)
    np.testing.assert_allclose(table.who, np.log(pair_by_pair(scored, t) / own), atol=1e-9)
    unit = len(t) * np.log(scored.risk.duration / len(t))
    total = table.surprise.sum() + steps[len(t) :].sum() + unit
    assert total == pytest.approx(-fit.log_likelihood(test))


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_pass_under_the_true_rate_and_fail_without_its_excitation(kind):
    fit = known_fit(kind, level=50)
    calm = fit_of(process_of(kind, level=50, excitation=1e-9), fit.events)
    for by in [None, "node"] + (["sender", "receiver", "pair"] if kind != "streams" else []):
        right = fit.residuals(by=by)
        assert right.p_value > 0.002
        assert right.table.p_value.min() > 0.002 / len(right.table)
        counts = right.table
        assert (abs(counts.events - counts.expected) <= 4.5 * np.sqrt(counts.expected)).all()
        assert calm.residuals(by=by).p_value < 1e-4


@pytest.mark.parametrize(("by", "nodes"), [("sender", 400), ("pair", 25)])
def test_p_values_are_uniform_even_when_each_group_has_few_events(by, nodes):
    window = cp.EdgeEvents.empty(nodes, 0.0, 1.0)
    weights = np.random.default_rng(0).gamma(1, 1, nodes)
    process = cp.EdgeProcess(window, [cp.background(800 / nodes**2, sender=weights)])
    fit = fit_of(process, process.simulate(0))
    p_values = [fit.residuals(process.simulate(s), by, seed=s).p_value for s in range(60)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.002


def test_residuals_single_out_the_node_that_the_model_has_wrong():
    window, weights = cp.EdgeEvents.empty(8, 0.0, 100.0), np.ones(8)
    truth = cp.EdgeProcess(window, [cp.background(0.5, sender=np.r_[weights[1:], 2])])
    fit = fit_of(cp.EdgeProcess(window, [cp.background(0.5, sender=weights)]), truth.simulate(0))
    residuals = fit.residuals(by="sender")
    assert list(residuals.table.query("p_value < 0.001").index) == [7]
    assert residuals.of(7).statistic == residuals.table.statistic[7]
    with pytest.raises(ValueError, match="Unknown node"):
        residuals.of(8)
    with pytest.raises(ValueError, match="not by node"):
        fit.residuals().of(7)
    with pytest.raises(ValueError, match="by='day'"):
        fit.residuals(by="day")


def test_coarse_timestamps_do_not_fail_a_right_model():
    process = cp.EdgeProcess(cp.EdgeEvents.empty(5, 0.0, 300.0), [cp.background(0.4)])
    exact = process.simulate(0)
    coarse = cp.EdgeEvents(exact.sender, exact.receiver, np.ceil(exact.time), start=0)
    fit = fit_of(process, exact)
    assert min(fit.residuals(coarse, by).p_value for by in (None, "node")) > 0.002


@pytest.mark.parametrize("one_step", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_predictive_check_of_the_true_rate_covers_the_data(kind, one_step):
    fit = known_fit(kind, level=2)
    test = fit.events.split(0.2)[1]
    check = fit.predictive_check(test, num_draws=19, one_step=one_step, progress_bar=False)
    errors = (check.observed - check.simulated.mean()).abs()
    assert (errors <= 4 * check.simulated.std() + 1).all()
    assert check.histograms["counts"].observed.sum() == check.observed["events"]
    assert ("reciprocity" in check.table.index) == (kind in ("relational", "presence", "labelled"))


def test_predictive_statistics_of_a_small_network():
    process = cp.EdgeProcess(cp.EdgeEvents.empty(4, 0.0, 1000.0), [cp.background(1e-3)])
    events = cp.EdgeEvents([0, 1, 0, 1, 0], [1, 0, 2, 0, 3], [1.0, 4, 5, 8, 9], 0, 1000)
    observed = fit_of(process, events).predictive_check(num_draws=1, progress_bar=False).observed
    expected = {"new links": 3, "largest degree": 3, "reciprocity": 0.4, "median reply lag": 5}
    assert observed[list(expected)].to_dict() == expected


def test_tied_first_events_of_a_pair_make_one_link():
    process = cp.EdgeProcess(cp.EdgeEvents.empty(4, 0.0, 1000.0), [cp.background(1e-9)])
    events = cp.EdgeEvents([0, 1, 0, 0, 3], [1, 0, 1, 2, 0], [1.0, 1, 1, 1, 9], 0, 1000)
    check = fit_of(process, events).predictive_check(num_draws=1, progress_bar=False)
    assert (check.observed["new links"], check.observed["largest degree"]) == (3, 3)
    assert check.simulated["new links"].tolist() == [0]


def test_predictive_check_notices_missing_replies_and_explosions():
    events = process_of("labelled", level=40, nodes=60).simulate(0)
    calm = fit_of(process_of("labelled", level=65, excitation=1e-9, nodes=60), events)
    table = calm.predictive_check(progress_bar=False).table
    assert (table.p_value[["reciprocity", "median reply lag"]] == 0.05).all()
    wild = fit_of(process_of("labelled", level=40, excitation=9, nodes=60), events)
    with pytest.warns(RuntimeWarning, match="one_step=True"):
        check = wild.predictive_check(progress_bar=False)
    assert check.one_step
    assert check.table.p_value["events"] == 0.05


def test_a_check_never_rests_on_just_the_simulations_that_did_not_explode():
    events = process_of("labelled", level=10).simulate(0)
    fit = fit_of(process_of("labelled", level=10, excitation=2), events, num_draws=39, spread=0.4)
    with pytest.warns(RuntimeWarning, match=r"in simulation (?!1 )\d+ of 39"):
        check = fit.predictive_check(progress_bar=False)
    assert (check.one_step, check.num_exploded, len(check.simulated)) == (True, 1, 39)
    with pytest.raises(ValueError, match="num_draws=10,000,000,000"):
        fit.predictive_check(num_draws=10**10)
    with pytest.raises(ValueError, match="num_samples=10,000,000,000"):
        fit.simulate(num_samples=10**10)


@pytest.mark.arviz
@pytest.mark.parametrize("kind", ["relational", "labelled", "streams"])
def test_blocks_add_up_to_the_log_likelihood(kind):
    fit = known_fit(kind, num_draws=1)
    tree = fit.pointwise_log_likelihood(7)
    values = tree["log_likelihood"]["events"]
    assert values.shape == (1, 1, 7)
    assert float(values.sum()) == pytest.approx(fit.log_likelihood(fit.events))
    assert int(tree["observed_data"]["events"].sum()) == len(fit.events)
    assert fit.pointwise_log_likelihood()["log_likelihood"].sizes["block"] == len(fit.events)


@pytest.mark.arviz
def test_arviz_prefers_the_true_model():
    import arviz as az

    process = process_of("labelled", level=10)
    events, calm = process.simulate(0), process_of("labelled", level=16, excitation=1e-9)
    fits = {"calm": fit_of(calm, events, 100, 0.02), "true": fit_of(process, events, 100, 0.02)}
    trees = {name: fit.pointwise_log_likelihood(50) for name, fit in fits.items()}
    assert list(az.compare(trees).index) == ["true", "calm"]
    loo = az.loo(trees["true"])
    elpd = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    assert elpd == pytest.approx(fits["true"].log_likelihood(events), abs=2)
