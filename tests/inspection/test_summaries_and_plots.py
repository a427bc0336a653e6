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
    summary = variational.summary()
    reply = summary["terms"].loc["reply"]
    assert abs(reply.share - 0.4) < reply.share_high - reply.share_low + 0.02
    assert abs(reply.lag - 2 / 24) < reply.lag_high - reply.lag_low + 0.01
    assert "hours" in repr(summary)
    assert "resolved" not in repr(summary)
    assert "NO: run on" in repr(sampled.summary())
    assert "NOT converged" in repr(sampled)
    assert f"np_hp by vi on {len(variational.events):,} events among 10 nodes" in repr(variational)


def test_summary_says_what_coarse_timestamps_hide(two_teams):
    daily = cp.EdgeEvents(two_teams.sender, two_teams.receiver, two_teams.time.floor("D"))
    lags = cp.clocks.log_lag(daily)
    reply = cp.excitation(cp.relations.REPLY, 0.4, cp.exponential_curve(lags, 1.0))
    text = repr(fit_of(cp.EdgeProcess(daily, [cp.background(), reply]), daily).summary())
    assert "Times are recorded to 1 day, so shorter lags cannot be resolved" in text
    assert "first lag cell, under 1.5 days" in text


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
    area = sum(np.trapezoid(line.get_ydata(), np.log10(line.get_xdata())) for line in ax.lines)
    assert area == pytest.approx(float(variational.derived["branching_ratio"].mean()), rel=0.1)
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
    assert {text.split()[0] for text in legend_texts(kernels)} == set(names)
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
