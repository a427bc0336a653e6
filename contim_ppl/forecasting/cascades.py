"""Many futures of one window, simulated a generation at a time.

A *cascade* is a root, which the background or the history caused, and all its descendants. With
each node's contacts held as they were at the start, cascades are independent. So the futures that
share a posterior draw are simulated as one, and its roots are dealt out among them.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.distributions import simulation
from contim_ppl.distributions.simulation import MAX_EVENTS, SimulatedEvents, Simulator
from contim_ppl.forecasting.brake import Brake, node_limits
from contim_ppl.forecasting.rates import ForecastRates
from contim_ppl.support.machine import check_memory

TIME_STEPS = 96
_BYTES_OF_A_DRAW = 24 * TIME_STEPS  # its cumulative counts, and two copies as they are made
_LATEST = 2048  # events of the history that are never thinned
_TRIGGERS_PER_ROOT = 20  # kept of older ones, so that thinning adds little to the roots' variance
_MOST_COPIES = 128
_EVENTS_IN_ALL = 1_000_000
_FEWEST_DRAWS, _MOST_DRAWS = 40, 1000
_EVENTS_AT_ONCE, _COUNTS_AT_ONCE = 300_000, 1 << 25  # a brake counts by future and node
_KEPT_EVENTS, _KEPT_ENTRIES = 400_000, 12_000_000
_CAP_OVER_USUAL, _LOWEST_CAP = 10, 5000


class Cascades(NamedTuple):
    """Simulated events, with parents before their children.

    Attributes:
        parent: The parent's row, or -1 for a root.
        root: The row of the cascade's root.
        draw: Which future the event is in.
    """

    events: SimulatedEvents
    parent: np.ndarray
    root: np.ndarray
    draw: np.ndarray

    def at(self, is_kept: np.ndarray) -> "Cascades":
        """Some whole cascades."""
        row = np.append(np.cumsum(is_kept) - 1, -1)
        parent, root = row[self.parent[is_kept]], row[self.root[is_kept]]
        return Cascades(self.events.at(is_kept), parent, root, self.draw[is_kept])

    @classmethod
    def join(cls, parts: list["Cascades"]) -> "Cascades":
        """Separate sets of cascades as one."""
        sizes = [len(part.draw) for part in parts]
        offset = np.repeat(np.cumsum(sizes) - sizes, sizes)
        events, *columns = zip(*parts, strict=True)
        parent, root, draw = map(np.concatenate, columns)
        parent = np.where(parent < 0, -1, parent + offset)
        return cls(SimulatedEvents.join(events), parent, root + offset, draw)


class Sampling(NamedTuple):
    """The options of `Fit.forecast`. With `pairs_only`, just the draws of `sample` are made."""

    num_samples: int | None
    seed: int
    max_events: int | None
    point_estimate: bool
    pairs_only: bool = False


class Futures:
    """Draws of a window's events, which are counted from `t_start`.

    By default there are as many draws as make about a million events, each is capped at ten times
    the usual count, and a `Brake` stops runaway cascades long before that.

    Attributes:
        times: Even model times over the window, shape (TIME_STEPS + 1,).
        cumulative: Each draw's count up to those times.
        stopped: Which draws were cut short, by the brake or by the cap.
        capped: Which draws passed `max_events`.
        runaway_share: The share of all events that are in cascades that were cut short.
        level: The mean of the draws' levels of the slow causes.
        sample: The events of `sample_size` of the draws.
    """

    def __init__(self, rates: ForecastRates, t_start: float, sampling: Sampling) -> None:
        num_samples, seed, max_events, point_estimate, pairs_only = sampling
        rng = np.random.default_rng(seed)
        self._rates, self._risk, self._rng = rates, rates.risk, rng
        self._history = Edges.of(self._risk.events)
        self._contacts = simulation.contact_lists(self._history, self._risk.events.num_nodes)
        self.times = np.linspace(t_start, self._risk.events.t_end, TIME_STEPS + 1)
        usual = self._usual_count()
        size = num_samples or int(np.clip(_EVENTS_IN_ALL / usual, _FEWEST_DRAWS, _MOST_DRAWS))
        check_memory(_BYTES_OF_A_DRAW * int(size), f"num_samples={size:,}", "Lower it.")
        self.max_events = max_events or max(int(_CAP_OVER_USUAL * usual), _LOWEST_CAP)
        self._limits = None if max_events else self._node_limits()
        levels = rates.levels(size, rng)
        self.level = float(levels.mean())

        width = sum(spec.components for spec in rates.mean.specs)
        kept = math.ceil(min(_KEPT_EVENTS, _KEPT_ENTRIES / width) / usual)
        size = min(size, kept) if pairs_only else size
        is_kept, nodes = np.arange(size) < kept, self._risk.events.num_nodes
        groups = 1 if point_estimate else min(math.isqrt(3 * size), rates.fit.num_rates)
        fewest = size * max(usual / _EVENTS_AT_ONCE, nodes / _COUNTS_AT_ONCE)
        groups = min(max(groups, math.ceil(fewest)), size)
        self.cumulative = np.zeros((size, TIME_STEPS + 1), np.int64)
        self.stopped, self.capped = np.zeros((2, size), bool)
        parts, in_all, in_cut = [], 0, 0
        for group in range(groups):
            index = group * rates.fit.num_rates // groups
            rate = rates.mean if point_estimate else rates.draw(index)
            draws = np.arange(group, size, groups)
            cascades, is_cut = self._simulate(rate, levels[draws])
            in_all, in_cut = in_all + len(is_cut), in_cut + int(is_cut.sum())
            self.stopped[draws[cascades.draw[is_cut]]] = True
            self.cumulative[draws] = self._counted(cascades, len(draws))
            self.capped[draws] = np.bincount(cascades.draw, minlength=len(draws)) > self.max_events
            cascades = cascades._replace(draw=draws[cascades.draw])
            parts.append(cascades.at(is_kept[cascades.draw]))

        self.sample, self.runaway_share = Cascades.join(parts), in_cut / max(in_all, 1)
        # A few capped draws would swamp every mean. When most are capped, they are the forecast.
        if self.capped[is_kept].mean() < 0.5:
            is_kept &= ~self.capped
            self.sample = self.sample.at(is_kept[self.sample.draw])
        self.sample_size = int(is_kept.sum())

    def _usual_count(self) -> float:
        """What the window would hold at the pace of training, or of the latest or next events."""
        events, t = self._risk.events, self._history.t
        latest = len(t) - int(np.searchsorted(t, 2 * events.t_start - events.t_end))
        usual = max(self._rates.count_at_training_pace, latest, 1)
        if usual > MAX_EVENTS / _CAP_OVER_USUAL:
            raise ValueError(
                f"This window would hold about {usual:,.0f} events, and a forecast takes at most "
                f"{MAX_EVENTS // _CAP_OVER_USUAL:,}. Shorten it, or check the unit of time."
            )
        return float(max(usual, sum(roots for _, roots in self._strata)))

    def _node_limits(self) -> np.ndarray:
        """The records of the history, or of the training events if those are more."""
        fit, events = self._rates.fit, self._risk.events
        past = events if len(events.t) >= len(fit.events.t) else fit.as_edges(fit.events)
        return node_limits(past, events.t_end - events.t_start, events.num_nodes)

    @cached_property
    def _strata(self) -> list[tuple[np.ndarray, int]]:
        """Ever longer and older runs of the history's rows, and how many roots each causes."""
        simulator, strata = Simulator(self._rates.mean, self._risk, self._rng), []
        stop, size = len(self._history.t), _LATEST
        while stop > 0:
            rows = np.arange(max(stop - size, 0), stop)
            strata.append((rows, len(self._offspring(simulator, rows).t)))
            stop, size = stop - size, size * 4
        return strata

    def _offspring(self, simulator: Simulator, rows: np.ndarray, **options: Any) -> SimulatedEvents:
        labels = self._rates.history_labels(rows, self._rng)
        return simulator.offspring(self._history.at(rows), labels, self._contacts, **options)

    def _roots(
        self, simulator: Simulator, levels: np.ndarray
    ) -> tuple[SimulatedEvents, np.ndarray]:
        """The roots of as many futures as there are levels, and the future of each.

        By superposition, they are one Poisson process at that many times the rate.
        """
        rng, size, is_labelled = self._rng, len(levels), self._rates.label_probs is not None
        parts = [self._offspring(simulator, np.arange(0), boost=size, with_background=True)]
        for age, (rows, count) in enumerate(self._strata):
            # Systematic sampling: old events cause little each, so every n-th stands for n of them.
            stride = max(len(rows) // max(_TRIGGERS_PER_ROOT * count, _LATEST), 1)
            # The latest come in copies, or all these futures would share one draw of their labels.
            copies = min(size, _MOST_COPIES) if age == 0 and is_labelled else 1
            rows = np.repeat(rows[rng.integers(stride) :: stride], copies)
            parts.append(self._offspring(simulator, rows, boost=size * stride / copies))
        roots = SimulatedEvents.join(parts)
        draw, is_slow = rng.integers(size, size=len(roots.t)), self._rates.is_slow(roots)
        draw[is_slow] = rng.choice(size, is_slow.sum(), p=levels / levels.sum())
        return roots, draw

    def _simulate(self, rate: Rate, levels: np.ndarray) -> tuple[Cascades, np.ndarray]:
        """The futures of one rate, and which events are in cascades that were cut short."""
        size, at_level = len(levels), self._rates.at_level(rate, levels.mean())
        simulator = Simulator(at_level.keeping_ticks(), self._risk, self._rng)
        events, draw = self._roots(simulator, levels)
        simulator = simulator.with_curves(rate.keeping_ticks(), 4 * size * self.max_events)
        parent, root = np.full(len(draw), -1), np.arange(len(draw))
        generations, first_row = [], 0
        counts, is_cut = np.zeros(size, np.int64), np.zeros(len(root), bool)
        brake = None if self._limits is None else Brake(self._limits, len(root), size)
        while True:
            generations.append((events, parent, root, draw))
            counts += np.bincount(draw, minlength=size)
            is_over = counts[draw] > self.max_events
            if brake:
                is_over |= brake.stops(events.edges, root, draw)
            is_cut[root[is_over]] = True
            if not len(live := np.flatnonzero(~is_over)):
                break
            try:
                parents = events.edges.at(live), events.label[live]
                children = simulator.offspring(*parents, self._contacts)
            except simulation.ExplosionError:
                is_cut[root[live]] = True
                break
            source = live[children.parent]
            parent, root, draw = first_row + source, root[source], draw[source]
            events, first_row = children, first_row + len(events.t)
        parts, *columns = zip(*generations, strict=True)
        cascades = Cascades(SimulatedEvents.join(parts), *map(np.concatenate, columns))
        return cascades, is_cut[cascades.root]

    def _counted(self, cascades: Cascades, size: int) -> np.ndarray:
        """Each future's count from the first of `times` up to each."""
        step = np.searchsorted(self.times[:-1], cascades.events.t)
        place = (cascades.draw * len(self.times) + step)[step > 0]
        return np.bincount(place, minlength=size * len(self.times)).reshape(size, -1).cumsum(axis=1)
