import dataclasses

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from known_fits import KINDS, fit_of, known_fit

import contim_ppl as cp

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_summary_gives_shares_and_lags_in_words(variational, sampled):
    summary = variational.with_horizon("2 days").summary()  # which holds 96% of the replies
    reply = summary["terms"].loc["reply"]
    assert abs(reply.share - 0.4) < reply.share_high - reply.share_low + 0.02
    assert abs(reply.lag - 2 / 24) < reply.lag_high - reply.lag_low + 0.01
    assert "hours" in repr(summary)
    assert "resolved" not in repr(summary)
    assert f"NO. {sampled.problem}" in repr(sampled.summary())
    assert "resume=fit" in sampled.problem
    assert "NOT converged" in repr(sampled)
    assert f"np_hp by vi on {len(variational.events):,} events among 10 nodes" in repr(variational)


def test_summary_says_what_coarse_timestamps_hide(two_teams):
    daily = cp.EdgeEvents(two_teams.sender, two_teams.receiver, two_teams.time.floor("D"))

    def summary(lags):
        reply = cp.excitation(cp.relations.REPLY, 0.4, cp.exponential_curve(lags, 12.0))
        return repr(fit_of(cp.EdgeProcess(daily, [cp.background(), reply]), daily).summary())

    text = summary(cp.clocks.log_lag(daily))
    assert "Times are recorded to 1 day. Events within that may trigger each other" in text
    assert "within one tick of 1 day" in text
    text = summary(cp.clocks.Clock("lag", (0.0, 1.5, 4.5, 60.0)))
    assert "Times are recorded to 1 day, and this fit sees no triggering within that" in text
    assert "first lag cell, under 1.5 days" in text


def test_the_typical_lag_lies_inside_its_interval():
    """One draw in twenty-five is a thousand times slower, and would carry a mean away."""
    window = cp.EdgeEvents.empty(5, 0.0, 1e5)
    lags = cp.clocks.log_lag(window, max_lag=1000)
    terms = [
        cp.background(1e-4),
        cp.excitation(cp.relations.REPLY, 0.4, cp.exponential_curve(lags, 0.1)),
    ]
    process = cp.EdgeProcess(window, terms)
    fit = fit_of(process, process.simulate(0), num_draws=50, horizon=1000)
    kernels = fit.derived["reply_triggering"].copy()
    kernels[:] = np.arange(lags.size) == np.where(np.arange(50) < 2, lags.size - 1, 0)[:, None]
    fit = dataclasses.replace(fit, derived=fit.derived.assign(reply_triggering=kernels))
    reply = fit.summary()["terms"].loc["reply"]
    assert reply.lag_low <= reply.lag <= reply.lag_high < lags.edges[1]


def test_the_busiest_nodes_are_those_with_most_events():
    """Nodes 0 and 1 start little, and answer each other without end."""
    window, weights = cp.EdgeEvents.empty(6, 0.0, 400.0), np.array([0.8, 0.8, 1, 1, 1, 1])
    eager, kernel = 1.0 * (np.arange(6) < 2), cp.exponential_curve(cp.clocks.log_lag(window), 5.0)
    terms = [
        cp.background(0.05, sender=weights, receiver=weights),
        cp.excitation(cp.relations.REPLY, 0.95, kernel, sender=eager, receiver=eager),
    ]
    process = cp.EdgeProcess(window, terms)
    ax = fit_of(process, process.simulate(0)).plot_nodes(top=2)
    assert {label.get_text() for label in ax.get_xticklabels()} == {"0", "1"}


@pytest.mark.parametrize(
    ("start", "first_tick", "peak"), [(0, "0", 2.5), (1_704_067_200, "Mon", 2.5)]
)
def test_only_a_calendar_has_weekdays(start, first_tick, peak):
    """The third day of each week is busy. The later start is a Monday."""
    window = cp.EdgeEvents.empty(4, start, start + 28 * 86_400, "s")
    clock = cp.clocks.periodic(window, "1 week", 7)
    busy = clock.cell_at(np.array([2.5 * 86_400]), window.timeline) == np.arange(7)
    process = cp.EdgeProcess(window, [cp.background(1e-6)], rhythm=cp.Curve(clock, 1.0 + 5 * busy))
    ax = fit_of(process, process.simulate(0)).plot_rhythm()
    assert ax.get_xticklabels()[0].get_text() == first_tick
    x, y = ax.lines[0].get_data()
    assert x[y.argmax()] == pytest.approx(peak, abs=0.01)
    assert (np.diff(x) > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_fit_is_summarised_and_plotted_on_the_given_axes(kind):
    fit = known_fit(kind, num_draws=3)
    assert fit.summary()["terms"].share.sum() == pytest.approx(1)
    check = fit.predictive_check(num_draws=2, progress_bar=False)
    plots = [fit.plot_background, fit.plot_kernels, fit.plot_nodes, fit.plot_background_share]
    plots += [fit.residuals().plot] + ([fit.plot_rhythm] if fit.rates.rhythm_clock else [])
    plots += [lambda ax, n=name: check.plot(n, ax) for name in [*check.histograms, "events"]]
    for plot, ax in zip(plots, plt.subplots(len(plots))[1], strict=True):
        assert plot(ax=ax) is ax
        assert ax.get_xlabel()
        assert np.isfinite(ax.dataLim.bounds).all()


def test_plots_show_the_fits_numbers(variational):
    ax = variational.plot_background()
    curves = variational.derived["background_rate_by_component"].mean(("chain", "draw"))
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], curves)
    assert ax.lines[0].get_xdata()[0].astype("M8[D]") == np.datetime64("2024-01-01")
    ax = variational.plot_kernels()
    area = sum(np.trapezoid(line.get_ydata(), np.log10(line.get_xdata())) for line in ax.lines[2:])
    assert area == pytest.approx(float(variational.derived["branching_ratio"].mean()), rel=0.1)
    assert legend_texts(ax)[:2] == ["lasting", "horizon"]
    assert ax.lines[1].get_xdata()[0] == variational.horizon
    assert "1 hour" in [label.get_text() for label in ax.get_xticklabels()]
    np.testing.assert_array_equal(variational.plot_elbo().lines[0].get_ydata(), variational.elbo)
    fit = known_fit("labelled")
    fit = dataclasses.replace(fit, labels=np.tile([0.25, 0.75], (len(fit.events), 1)))
    assert legend_texts(fit.plot_labels()) == ["0 (25%)", "1 (75%)"]


def test_plots_that_do_not_apply_say_why(variational, sampled):
    for plot, message in [
        (variational.plot_labels, "no labels"),
        (variational.plot_rhythm, "no rhythm"),
        (sampled.plot_elbo, "no ELBO"),
        (lambda: variational.plot_kernels("repeat"), r"\['reply'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot()


def test_users_text_stays_text():
    names = ["_first", r"$\broken{$"]
    window = cp.EventStreams.empty(names, 0.0, 20.0)
    kernel = cp.exponential_curve(cp.clocks.log_lag(window), 1.0)
    process = cp.StreamProcess(window, np.ones(2), np.full((2, 2), 0.2), kernel)
    fit = fit_of(process, process.simulate(0))
    kernels, nodes = plt.subplots(2)[1]
    fit.plot_kernels(ax=kernels)
    fit.plot_nodes(ax=nodes).figure.canvas.draw()
    assert {text.split()[0] for text in legend_texts(kernels)[2:]} == set(names)
    assert {label.get_text() for label in nodes.get_xticklabels()} == set(names)


def with_components_swapped(fit):
    order, sites, derived, rates = np.array([1, 0]), fit.sites.copy(), fit.derived.copy(), fit.rates
    for family in fit.families:
        rates = rates.reordered(family.terms, order)
        for name, axis in family.axes.items():
            sites[name] = sites[name].copy(data=sites[name].data.take(order, axis))
    for name in [name for name in derived if name.endswith("_by_component")]:
        derived[name] = derived[name].copy(data=derived[name].data.take(order, 2))
    return dataclasses.replace(fit, sites=sites, derived=derived, rates=rates)


def test_comparison_undoes_a_swap_of_components_and_measures_in_sds(sampled):
    swapped = with_components_swapped(sampled)
    assert not swapped.sites.equals(sampled.sites)
    total = swapped.derived["expected_events"]
    moved = total.mean() + 2 * total.std() + 0.5 * (total - total.mean())
    swapped = dataclasses.replace(swapped, derived=swapped.derived.assign(expected_events=moved))
    comparison = cp.compare_posteriors({"first": sampled, "second": swapped})
    assert set(comparison.variables) == set(sampled.posterior)
    table = comparison.table.loc["second", ["largest_difference", "sd_ratio"]]
    np.testing.assert_allclose(table.loc["expected_events"], [2, 0.5])
    np.testing.assert_allclose(table.drop("expected_events") - [0, 1], 0, atol=1e-9)


@pytest.mark.arviz
def test_posteriors_are_overlaid_through_arviz(variational, sampled):
    comparison = cp.compare_posteriors({r"$\vi{$": variational, "_gibbs": sampled})
    assert comparison.reference == "_gibbs"
    figure = comparison.plot()
    figure.canvas.draw()
    assert "share [reply]" in [ax.get_title() for ax in figure.axes]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [r"$\vi{$", "_gibbs"]
    figure = comparison.plot("share", {"term": "reply"})
    assert [ax.get_title() for ax in figure.axes] == ["share [reply]"]
    with pytest.raises(ValueError, match="Pick some with coords="):
        comparison.plot("background_rate")


def test_comparison_refuses_what_cannot_be_compared():
    fit = known_fit("labelled")
    with pytest.raises(TypeError, match="dict of fits"):
        cp.compare_posteriors([fit, fit])
    with pytest.raises(ValueError, match="at least two"):
        cp.compare_posteriors({"one": fit})
    with pytest.raises(ValueError, match="other events"):
        cp.compare_posteriors({"one": fit, "two": known_fit("relational")})
