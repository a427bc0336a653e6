"""Posterior predictive checks: the observed network beside networks simulated from the fit."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import PAIR, Edges, Triggers
from contim_ppl.building.tick_order import stamped
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.ordering import sort_edges
from contim_ppl.data.timeline import Timeline
from contim_ppl.distributions import simulation
from contim_ppl.distributions.simulation import Simulator, draw_labels, with_window
from contim_ppl.inspection.rows import Scored, own_rng, spaced_draws
from contim_ppl.likelihood.prediction import with_new_nodes
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_simulations
from contim_ppl.support.arrays import stable_order

_TIME_BINS, _LAG_BINS = 40, 24
_CAP_FACTOR, _CAP_EXTRA = 5, 10_000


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
        one_step: Whether the simulations were given the observed past at every moment.
        num_exploded: 1 if a free simulation passed five times the observed events, and else 0.
        timeline: That of the histograms' edges.
    """

    observed: pd.Series
    simulated: pd.DataFrame
    histograms: dict[str, Histogram]
    one_step: bool
    num_exploded: int
    timeline: Timeline

    def __repr__(self) -> str:
        exploded = " A free one exploded." if self.num_exploded else ""
        table = self.table.to_string(float_format="{:.4g}".format)
        kind = "one-step" if self.one_step else "free"
        return f"{table}\nFrom {len(self.simulated)} {kind} simulations.{exploded}"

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
        from contim_ppl.inspection.check_plots import plot_histogram, plot_statistic

        if name not in (names := [*self.histograms, *self.observed.index]):
            raise ValueError(f"There is no check {name!r}. Choose from {names}.")
        if name not in self.histograms:
            return plot_statistic(name, self.observed[name], self.simulated[name], ax)
        histogram, has_replies = self.histograms[name], "reciprocity" in self.observed
        return plot_histogram(name, histogram, self.timeline, has_replies, self.one_step, ax)


def predictive_check(
    fit: Posterior, scored: Scored, num_draws: int, one_step: bool, seed: int, progress_bar: bool
) -> PredictiveCheck:
    """See `Fit.predictive_check`."""
    check_simulations(num_draws=num_draws)
    rng, draws, measure = own_rng(seed), spaced_draws(fit, num_draws), _Measure(scored)
    observed = _Past(scored.events)
    results: list[tuple[dict[str, float], dict[str, np.ndarray]]] = []
    for index in tqdm(range(num_draws), "simulating", unit=" networks", disable=not progress_bar):
        rate = with_new_nodes(draws[index % len(draws)], scored.risk).keeping_ticks()
        edges = (draw_one_step if one_step else _free_run)(scored, rate, rng)
        if edges is None:
            # The simulations that happen not to explode are no sample of what the fit predicts.
            warnings.warn(
                f"Left to itself, the fit passed {_CAP_FACTOR} times the observed events in "
                f"simulation {index + 1} of {num_draws}. The check is made with one_step=True.",
                RuntimeWarning,
                stacklevel=3,
            )
            check = predictive_check(fit, scored, num_draws, True, seed, progress_bar)
            return dataclasses.replace(check, num_exploded=1)
        edges = edges._replace(t=stamped(edges.t, scored.events, rate.tick))
        past = observed if one_step else _Past(with_window(scored.events, edges))
        results.append(measure(edges, past))
    statistics, counts = measure(scored.points, observed)
    histograms = {
        name: Histogram(edges, counts[name], np.array([own[name] for _, own in results]))
        for name, edges in measure.bins.items()
    }
    simulated, timeline = pd.DataFrame([own for own, _ in results]), scored.events.timeline
    return PredictiveCheck(pd.Series(statistics), simulated, histograms, one_step, 0, timeline)


def draw_one_step(scored: Scored, rate: Rate, rng: np.random.Generator) -> Edges:
    """A draw from the rate given the observed past: a Poisson process, which cannot explode."""
    observed, probs = Edges.of(scored.events), scored.prediction.labels
    labels = None if probs is None else draw_labels(probs, rng)
    contacts = simulation.contact_lists(observed, scored.events.num_nodes)
    simulator = Simulator(rate, scored.risk, rng)
    return simulator.offspring(observed, labels, contacts, with_background=True).edges


def _free_run(scored: Scored, rate: Rate, rng: np.random.Generator) -> Edges | None:
    """The window simulated from its history alone, or None if that explodes."""
    risk, labels = scored.risk, None
    if rate.labelled_reply is not None and len(risk.history):
        labels = draw_labels(scored.prediction.labels[risk.history], rng)
    try:
        cap = _CAP_FACTOR * len(risk.scored) + _CAP_EXTRA
        return Simulator(rate, risk, rng, cap).run(labels).edges
    except simulation.ExplosionError:
        return None


class _Past:
    """The events that some points are judged against."""

    def __init__(self, events: EdgeEvents) -> None:
        self._triggers, self._size = Triggers.of(events, PAIR), events.num_nodes

    def lags(self, points: Edges) -> np.ndarray:
        """Time since the latest earlier event from the same sender to the same receiver, or inf."""
        key, lags = points.key(PAIR, self._size), np.full(len(points.t), np.inf)
        rows = stable_order(key)  # searches in order are several times faster
        first, stop = self._triggers.before(key[rows], points.t[rows])
        rows, latest = rows[stop > first], stop[stop > first] - 1
        lags[rows] = points.t[rows] - self._triggers.t[latest]
        return lags


class _Measure:
    """Statistics and histograms, in bins that the observed network fixes.

    Each asks of every event only what came before it, so it suits both kinds of simulation.
    """

    def __init__(self, scored: Scored) -> None:
        events, self._is_streams = scored.events, scored.is_streams
        self._size, self._directed = events.num_nodes, events.directed
        self._has_replies = events.directed and not events.bipartite
        self._span = events.t_end - events.t_start
        # Simulated times are continuous, so lags are compared from the timestamps' step upwards.
        self._step = min(events.resolution, self._span / 100)
        lags = _Past(events).lags(scored.points.flipped() if self._has_replies else scored.points)
        shortest = np.quantile(np.append(lags[lags < np.inf], self._span), 0.01)
        shortest = np.clip(shortest, self._step, self._span / 100)
        self.bins = {
            "counts": np.linspace(events.t_start, events.t_end, _TIME_BINS + 1),
            "lags": np.geomspace(shortest, self._span, _LAG_BINS + 1),
        }
        if not scored.is_streams:
            self.bins["degrees"] = np.append(0, 2 ** np.arange(self._size.bit_length() + 1))

    def __call__(
        self, points: Edges, past: _Past
    ) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        same = past.lags(points)
        lags = past.lags(points.flipped()) if self._has_replies else same
        values = {"counts": points.t, "lags": np.maximum(lags[lags < np.inf], self._step)}
        own = np.bincount(points.as_triggers(self._directed).sender, minlength=self._size)
        statistics = {"events": len(points.t), "most events of one": own.max()}
        if not self._is_streams:
            new = points.at(np.minimum(same, lags) == np.inf)
            new = Edges(*sort_edges(*new, directed=False))
            # Tied events make one link.
            links = new.at(np.flatnonzero(np.diff(new, prepend=np.nan).any(axis=0)))
            degrees = np.bincount(np.append(links.sender, links.receiver), minlength=self._size)
            values["degrees"] = degrees
            statistics["new links"] = len(links.t)
            statistics |= {"largest degree": degrees.max(), "sd of degrees": degrees.std()}
        if self._has_replies:
            statistics["reciprocity"] = len(values["lags"]) / max(len(lags), 1)
        name = f"median {'reply' if self._has_replies else 'repeat'} lag"
        statistics[name] = np.median(values["lags"]) if len(values["lags"]) else self._span
        counts = {
            name: np.histogram(np.clip(values[name], edges[0], edges[-1]), edges)[0]
            for name, edges in self.bins.items()
        }
        statistics["busiest bin"] = counts["counts"].max()
        return {name: float(value) for name, value in statistics.items()}, counts
