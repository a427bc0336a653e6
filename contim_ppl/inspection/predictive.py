"""Posterior predictive checks: the observed network beside networks simulated from the fit."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.inspection.rows import Scored, draw_labels, own_rng, spread_draws
from contim_ppl.posterior import Posterior
from contim_ppl.prediction import with_new_nodes
from contim_ppl.relations import REPEAT, REPLY, Edges, Triggers
from contim_ppl.risk import RiskSet
from contim_ppl.simulation import ExplosionError, Simulator, with_window

_TIME_BINS, _LAG_BINS = 40, 24
_CAP_FACTOR, _CAP_EXTRA = 10, 10_000


class Histogram(NamedTuple):
    """Counts in the bins between `edges`: the observed ones, and one row for each simulation."""

    edges: np.ndarray
    observed: np.ndarray
    simulated: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """Statistics of the observed events and of simulations over the same window.

    Attributes:
        observed: Each statistic's observed value. Lags are in model time.
        simulated: One row for each simulation.
        histograms: By name: "counts" over time, "degrees" and "lags".
        num_exploded: Simulations that passed ten times the observed events, and are left out.
        events: The observed events.
    """

    observed: pd.Series
    simulated: pd.DataFrame
    histograms: dict[str, Histogram]
    num_exploded: int
    events: EdgeEvents

    def __repr__(self) -> str:
        exploded = f"\n{self.num_exploded} more exploded." if self.num_exploded else ""
        table = self.table.to_string(float_format="{:.4g}".format)
        return f"{table}\nFrom {len(self.simulated)} simulations.{exploded}"

    @property
    def table(self) -> pd.DataFrame:
        """Each statistic, the simulations' median and 90% interval, and a two-sided p-value."""
        simulated, observed = self.simulated, self.observed
        tail = np.minimum((simulated <= observed).sum(), (simulated >= observed).sum())
        low, median, high = simulated.quantile([0.05, 0.5, 0.95]).to_numpy()
        p_value = np.minimum(2 * (tail + 1) / (len(simulated) + 1), 1)
        columns = {"observed": observed, "median": median, "5%": low, "95%": high}
        return pd.DataFrame(columns | {"p_value": p_value})

    def plot(self, name: str = "counts", ax: Any = None) -> Any:
        """Draw one of the `histograms`, or one statistic such as "reciprocity"."""
        from contim_ppl.inspection.check_plots import plot_check

        return plot_check(self, name, ax)


def predictive_check(
    fit: Posterior, scored: Scored, num_draws: int, seed: int, progress_bar: bool
) -> PredictiveCheck:
    """See `Fit.predictive_check`."""
    rng, events, draws = own_rng(seed), scored.events, spread_draws(fit, num_draws)
    cap, measure = _CAP_FACTOR * len(scored.points.t) + _CAP_EXTRA, _Measure(scored)
    results = []
    for index in tqdm(range(num_draws), "simulating", unit=" networks", disable=not progress_bar):
        rate, labels = with_new_nodes(draws[index % len(draws)], scored.risk), None
        if rate.labelled_reply is not None and len(scored.risk.history):
            labels = draw_labels(scored.prediction.labels[scored.risk.history], rng)
        try:
            brood = Simulator(rate, scored.risk, rng, cap).run(labels)
        except ExplosionError:
            continue
        results.append(measure(with_window(events, brood.edges)))
    if exploded := num_draws - len(results):
        message = (
            f"{exploded} of {num_draws} simulations passed {cap:,} events, far more than were "
            "observed: the fitted process explodes. Check a shorter window with events.window()."
        )
        if not results:
            raise ExplosionError(message)
        warnings.warn(f"{message} They are left out.", RuntimeWarning, stacklevel=3)
    statistics, counts = measure(events)
    histograms = {
        name: Histogram(edges, counts[name], np.array([own[name] for _, own in results]))
        for name, edges in measure.bins.items()
    }
    simulated = pd.DataFrame([own for own, _ in results])
    return PredictiveCheck(pd.Series(statistics), simulated, histograms, exploded, events)


class _Measure:
    """The statistics and histograms of a network, in bins that the observed one fixes."""

    def __init__(self, scored: Scored) -> None:
        events, self._is_streams = scored.events, scored.is_streams
        self._has_replies = events.directed and not events.bipartite
        self._span = events.t_end - events.t_start
        # Simulated times are continuous, so lags are compared from the timestamps' step upwards.
        self._step = min(events.resolution, self._span / 100)
        self._size = len(scored.nodes)
        shortest = np.quantile(np.append(self._lags(events), self._span / 100), 0.01)
        self.bins = {
            "counts": np.linspace(events.t_start, events.t_end, _TIME_BINS + 1),
            "lags": np.geomspace(shortest, self._span, _LAG_BINS + 1),
        }
        if not scored.is_streams:
            self.bins["degrees"] = np.append(0, 2 ** np.arange(self._size.bit_length() + 1))

    def __call__(self, events: EdgeEvents) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        points, size = Edges.of(events).at(RiskSet(events).scored), events.num_nodes
        values = {"counts": points.t, "lags": self._lags(events)}
        own = np.bincount(points.as_triggers(events.directed).sender, minlength=size)
        statistics = {"events": len(points.t), "most events of one": own.max()}
        if not self._is_streams:
            pairs = np.unique(points.key(("sender", "receiver"), size))
            sender, receiver = np.divmod(pairs, size)
            links = np.unique(np.minimum(sender, receiver) * size + np.maximum(sender, receiver))
            values["degrees"] = np.bincount(np.concatenate(np.divmod(links, size)), minlength=size)
            statistics |= {
                "pairs": len(pairs),
                "largest degree": values["degrees"].max(),
                "sd of degrees": values["degrees"].std(),
            }
            if self._has_replies:
                statistics["reciprocity"] = 2 * (len(pairs) - len(links)) / max(len(pairs), 1)
        name = f"median {'reply' if self._has_replies else 'repeat'} lag"
        statistics[name] = np.median(values["lags"]) if len(values["lags"]) else self._span
        counts = {
            name: np.histogram(np.clip(values[name], edges[0], edges[-1]), edges)[0]
            for name, edges in self.bins.items()
        }
        statistics["busiest bin"] = counts["counts"].max()
        return {name: float(value) for name, value in statistics.items()}, counts

    def _lags(self, events: EdgeEvents) -> np.ndarray:
        """Time since the latest event in reverse; or if there can be none, on the same pair."""
        relation, edges = REPLY if self._has_replies else REPEAT, Edges.of(events)
        points = edges.at(RiskSet(events).scored)
        triggers = Triggers(edges.key(relation.trigger, events.num_nodes), edges.t)
        first, stop = triggers.before(points.key(relation.target, events.num_nodes), points.t)
        found = stop > first
        return np.maximum(points.t[found] - edges.t[triggers.order[stop[found] - 1]], self._step)
