"""Accuracy, coverage and cost of forecasts. Name some of the parts to run only those."""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import protocol
from fresh import fresh

import contim_ppl as cp

MODELS = ("np_hp_c", "relational")
ROLLING_DAYS, ROLLING_DRAWS = 20, 100
NETWORKS, WINDOWS = 20, 10


def fitted(model: str, train: cp.EdgeEvents, **options: Any) -> cp.Fit:
    return cp.vi(getattr(cp.models, model), train, progress_bar=False, **options)


def simulated_network(seed: int, end: float) -> cp.EdgeEvents:
    """Twenty nodes with two communities, a constant background and exponential replies."""
    rng, empty = np.random.default_rng(seed), cp.EdgeEvents.empty(20, 0.0, end)
    pi, lags = rng.gamma(1.0, 1.0, (20, 2)), cp.clocks.log_lag(empty, max_lag=20)
    terms = [
        cp.background(0.01, sender=pi, receiver=pi),
        cp.excitation(cp.relations.REPLY, 0.5, cp.exponential_curve(lags, 3.0)),
    ]
    return cp.EdgeProcess(empty, terms).simulate(seed)


def coverage() -> list[dict[str, Any]]:
    """How often the 90% intervals of a fitted `np_hp` hold the next five time units' count."""
    covered = np.zeros((NETWORKS, WINDOWS))
    for seed in range(NETWORKS):
        train, test = simulated_network(seed, 100.0 + 5 * WINDOWS).split(at=100)
        fit = fitted("np_hp", train, components=2, num_samples=100)
        for window, start in enumerate(100 + 5 * np.arange(WINDOWS)):
            low, high = fit.forecast(
                test, start, start + 5, num_samples=200, seed=window
            ).interval()
            covered[seed, window] = low <= len(test.window(start, start + 5)) <= high
    error = covered.mean(axis=1).std(ddof=1) / np.sqrt(NETWORKS)
    return [{"windows": covered.size, "90% coverage": f"{covered.mean():.1%} ± {error:.1%}"}]


def next_day() -> list[dict[str, Any]]:
    """The day after College's first 10,000 events."""
    events = protocol.whole("college")
    train, test = events.split(at=events.time[9999])
    rows, start = [], train.end
    for model in ("np_pp", "np_hp", *MODELS):
        fit = fitted(model, train)
        forecast, seconds = protocol.timed(lambda: fit.forecast(test, start, start + 1))  # noqa: B023
        rows.append(
            {
                "model": model,
                "came": f"{len(test.window(end=start + 1)):,}",
                "median": f"{np.median(forecast.total):,.0f}",
                "mean": f"{forecast.total.mean():,.0f}",
                "90% interval": "{:,} to {:,}".format(*forecast.interval()),
                "cut short": f"{forecast.exploded.mean():.0%}",
                "CPU s": f"{seconds:.1f}",
            }
        )
    return rows


def rolling_rows(fits: dict[str, cp.Fit], test: cp.EdgeEvents, days: int) -> list[dict[str, Any]]:
    """Next-day forecasts on some evenly spread days, beside two rules of thumb.

    A rule's interval comes from its log errors on the 28 days before.
    """
    ends = test.start + np.arange(-34, int(test.end - test.start) + 1)
    daily = np.diff(np.searchsorted(test.t, test.timeline.encode(ends), "right"), prepend=0)
    chosen = np.unique(np.linspace(35, len(ends) - 1, days).round().astype(int))
    predictions = {}
    for name, fit in fits.items():
        forecasts = (
            fit.forecast(test, ends[d - 1], ends[d], num_samples=ROLLING_DRAWS) for d in chosen
        )
        predictions[name] = [(np.median(f.total), *f.interval()) for f in forecasts]
    logs = np.log1p(daily)
    for name, lag in [("same as the last day", 1), ("same as a week ago", 7)]:
        errors = (logs[d - 28 : d] - logs[d - 28 - lag : d - lag] for d in chosen)
        predictions[name] = [
            (daily[d - lag], *np.expm1(logs[d - lag] + np.quantile(error, [0.05, 0.95])))
            for d, error in zip(chosen, errors, strict=True)
        ]
    rows, came = [], daily[chosen]
    for name, values in predictions.items():
        middle, low, high = np.transpose(values)
        factor = np.exp(np.abs(np.log1p(middle) - np.log1p(came)).mean())
        rows.append(
            {
                "forecast": name,
                "mean count": f"{came.mean():.0f}",
                "mean absolute error": f"{np.abs(middle - came).mean():.0f}",
                "typical factor off": f"{factor:.2f}",
                "90% coverage": f"{np.mean((low <= came) & (came <= high)):.0%}",
                "median width": f"{np.median(high - low):.0f}",
            }
        )
    return rows


def rolling() -> list[dict[str, Any]]:
    """Next-day forecasts over the test periods, with the parameters frozen."""
    rows = []
    for name in ("college", "email"):
        train, test = protocol.load(name)
        fits = {model: fitted(model, train, num_samples=100) for model in MODELS}
        rows += [{"data": name, **row} for row in rolling_rows(fits, test, ROLLING_DAYS)]
    return rows


def saved_fit(model: str, path: Path) -> None:
    train, _ = protocol.load("ubuntu")
    with warnings.catch_warnings(action="ignore"):  # the cost hardly depends on convergence
        fitted(model, train, max_iterations=10).save(path)


def top_pairs(path: Path) -> tuple[int, float]:
    fit = cp.load(path)
    train = fit.events
    call = lambda: fit.forecast(train, train.end, train.end + 7).top(100)  # noqa: E731
    return train.num_nodes, protocol.timed(call)[1]


def top() -> list[dict[str, Any]]:
    """A new process loads a fit of Ubuntu, forecasts a week and lists the 100 likeliest pairs."""
    rows = []
    for model in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            fresh(saved_fit, model, path := Path(folder) / "fit.nc")
            (nodes, seconds), peak = fresh(top_pairs, path)
        costs = {"CPU s": f"{seconds:.1f}", "peak GB": f"{peak:.2f}"}
        rows.append({"model": model, "nodes": f"{nodes:,}", **costs})
    return rows


if __name__ == "__main__":
    parts = {part.__name__: part for part in (top, coverage, next_day, rolling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    warnings.simplefilter("ignore", cp.ExplosionWarning)
    warnings.simplefilter("ignore", cp.ConvergenceWarning)
    for part in parser.parse_args().parts:
        protocol.print_table(parts[part]())
