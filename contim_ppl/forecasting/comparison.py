"""`compare`: several fits side by side on held-out events."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.building.relations import Edges
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.forecasting.cascades import Sampling
from contim_ppl.forecasting.forecast import Forecast
from contim_ppl.forecasting.methods import Forecasts
from contim_ppl.forecasting.scores import LinkTask
from contim_ppl.forecasting.window import ForecastWindow
from contim_ppl.support.arrays import numerics

_BLOCKS = 20
_DRAWS = 200  # enough to rank pairs; a window too busy for so many takes fewer
_EVENTS_IN_ALL = 400_000
_WINDOWS, _MOST_WINDOWS = 10, 100


def compare(
    fits: Mapping[str, Forecasts], test: Any, *, window: Any = None, seed: int = 0
) -> pd.DataFrame:
    """Score fits on held-out events. Higher is better in every column.

    Args:
        fits: Fits by name, by any method, of the same training events.
        test: Later events with the earlier ones as history, as `split` gives them.
        window: The length of the successive windows in which links are predicted, such as
            "7 days". By default a tenth of the test period. At most 100 are used, evenly spaced.
        seed: Decides the forecasts' draws, and the pairs sampled in a large network.

    Returns:
        One row per fit, best first. `log_likelihood` is per event, and `difference` is its gap to
        the best. For networks, `auc` ranks all pairs at risk; `mrr` and `hits_at_10` rank each true
        receiver among those that its sender did not contact. Each has a standard error, `*_se`,
        from 20 blocks of time or from the windows. With one block or window there is none.
    """
    _check(fits, test)
    blocks = {name: _block_log_likelihoods(fit, test) for name, fit in fits.items()}
    best = max(blocks.values(), key=lambda block: block[0].sum())[0]
    rows = {
        name: _per_event("log_likelihood", totals, counts)
        | _per_event("difference", totals - best, counts)
        for name, (totals, counts) in blocks.items()
    }
    if isinstance(test, EdgeEvents):
        for name, windows in link_scores(fits, test, window, seed).items():
            for metric, values in windows.items():
                rows[name] |= _per_event(str(metric), values.to_numpy(), np.ones(len(values)))
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")
    return table.sort_values("log_likelihood", ascending=False, kind="stable")


@numerics()
def link_scores(
    fits: Mapping[str, Forecasts],
    test: EdgeEvents,
    window: Any = None,
    seed: int = 0,
    most: int = _MOST_WINDOWS,
) -> dict[str, pd.DataFrame]:
    """For each fit, `compare`'s link metrics in each of at most `most` windows with events."""
    span, rng = test.t_end - test.t_start, np.random.default_rng(seed)
    length = span / _WINDOWS if window is None else test.timeline.duration(window)
    if not 0 < length <= span * (1 + 1e-9):
        raise ValueError(
            f"window={window!r} must be a positive length of time within the test period, "
            f"which lasts {test.timeline.describe(span)}."
        )
    count = int(span / length + 1e-9)
    draws = int(np.clip(_EVENTS_IN_ALL * count / max(len(test), 1), 4, _DRAWS))
    sampling = Sampling(draws, seed, None, point_estimate=True, pairs_only=True)
    rows: dict[str, list[dict[str, float]]] = {name: [] for name in fits}
    for number in np.linspace(0, count - 1, min(count, most)).round():
        bounds = test.t_start + length * np.array([number, number + 1])
        start, end = map(test.timeline.decode, bounds)
        task = LinkTask(test.window(start, end), rng)
        for name, fit in fits.items() if task.is_usable else ():
            forecast = Forecast(fit, ForecastWindow.of(fit, test, start, end), sampling)
            rows[name].append(task.scores(forecast))
    return {name: pd.DataFrame(scores) for name, scores in rows.items()}


def _block_log_likelihoods(fit: Forecasts, test: Any) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihoods and counts of blocks of time with about equally many events."""
    prediction = fit.prediction(test)
    events, points = prediction.events, Edges.of(prediction.events).at(prediction.risk.scored)
    with np.errstate(divide="ignore"):
        log_rates = np.log(prediction.intensity(points))
    if not np.isfinite(log_rates).all():
        raise ValueError(
            f"The fit of {fit.model} gives {np.count_nonzero(~np.isfinite(log_rates))} test events "
            "the rate zero, so its log-likelihood is -inf. Give it a background on all pairs."
        )
    inner = np.unique(points.t[np.arange(1, _BLOCKS) * len(points.t) // _BLOCKS])
    inner = inner[inner < points.t[-1]]
    block, ends = np.searchsorted(inner, points.t), np.append(inner, events.t_end)
    integrals = prediction.compensator.at(ends, prediction.members).steps
    return np.bincount(block, log_rates) - integrals, np.bincount(block)


def _per_event(name: str, totals: np.ndarray, counts: np.ndarray) -> dict[str, float]:
    """The ratio of the sums, and its standard error if the blocks are independent."""
    mean, size = totals.sum() / counts.sum(), len(totals)
    if size < 2:
        return {name: mean}
    variance = np.sum((totals - mean * counts) ** 2) * size / (size - 1)
    return {name: mean, f"{name}_se": np.sqrt(variance) / counts.sum()}


def _check(fits: Any, test: Any) -> None:
    given = fits.values() if isinstance(fits, Mapping) else ()
    if not given or not all(isinstance(fit, Forecasts) for fit in given):
        raise TypeError('compare takes a dict of fits by name, such as {"np_hp": fit}.')
    aligned = [fit.as_edges(test) for fit in fits.values()]
    if not len(test):
        raise ValueError("The test events' window is empty. Give one with events.")
    if len({events.num_nodes for events in aligned}) > 1:
        raise ValueError(
            "These fits know different nodes, so their scores would be over different pairs. "
            "Fit all to the same training events."
        )
    if len({fit.events.unit for fit in fits.values()}) > 1:
        raise ValueError(
            "These fits measure time in different units, which shifts a log-likelihood. "
            "Fit all to the same training events."
        )
