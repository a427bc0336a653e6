"""A fit's rate on some events, and how its rows map back to the events as the user has them."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.terms import TermSpec
from contim_ppl.data.streams import EventStreams
from contim_ppl.likelihood.prediction import Prediction
from contim_ppl.results.derived import curve_name
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts

DRAWS = 32  # their mean is within a fifth of a posterior sd of the posterior mean


class Scored:
    """Some events under a fit.

    Args:
        fit: The fit.
        events: The user's events; the training events if None.
        num_draws: How many draws stand in for a posterior mean that has no closed form.
        explaining: Whether, on a coarse clock, events are put in an order within their ticks and
            may excite each other there. Otherwise the rate sees earlier ticks alone, as scores do.

    Attributes:
        given: The user's events.
        events: The same as a network on the fit's nodes and timeline.
        actors: The names of the nodes or streams.
        points: Those of them that are scored, in time order.
        triggering: For each excitation, the part of its kernel that is triggering.
    """

    def __init__(
        self, fit: Posterior, events: Any = None, num_draws: int = DRAWS, explaining: bool = False
    ) -> None:
        self.given: Any = fit.events if events is None else events
        self.events, self.triggering = fit.in_ticks(self.given), fit.triggering
        self._rows = np.arange(len(self.events.t))
        if explaining:
            self.events, self._rows = fit.ordered(self.given)
        if not len(self.given):
            raise ValueError("The window has no events. Check start, end and the split.")
        self.is_streams = isinstance(self.given, EventStreams)
        draws = spaced_draws(fit, num_draws)
        members = [fit.mean_rate] if fit.mean_rate else draws
        if not explaining:
            members = [member.reweighted(fit.scoring) for member in members]
        self.prediction = Prediction(members, self.events)
        self.risk, self.specs = self.prediction.risk, self.prediction.specs
        self.members = list(self.prediction.members)
        self.points = Edges.of(self.events).at(self.risk.scored)
        self.actors = fit.actors(self.events)

    @cached_property
    def given_rows(self) -> np.ndarray:
        """Each row of `events` as a row of `given`. Tied events may sort differently in the two."""
        given = self.given
        if self.is_streams or np.array_equal(given.nodes, self.events.nodes):
            return self._rows
        place = self.events.node_index(given.nodes)
        ends = np.array([place[given.source], place[given.target]])
        source, target = ends if given.directed else np.sort(ends, axis=0)
        t = given.timeline.convert(given.t, self.events.timeline)
        return np.lexsort((target, source, t))[self._rows]

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's number in `given.to_frame()`. History counts up to -1."""
        numbers, history = np.empty(len(self.events.t), np.int64), self.risk.history
        numbers[self.risk.scored] = np.arange(len(self.risk.scored))
        numbers[history] = np.arange(-len(history), 0)
        return numbers[self.given_rows]

    def frame(self, columns: dict[str, Any]) -> pd.DataFrame:
        """`given.to_frame()` with further columns, each of which has one value per point."""
        added = pd.DataFrame(columns, index=self.numbers[self.risk.scored])
        return self.given.to_frame().join(added)


def spaced_draws(fit: Posterior, num_draws: int) -> list[Rate]:
    """At most so many draws of the rate, evenly spaced through all chains."""
    check_counts(num_draws=num_draws)
    size = min(num_draws, fit.num_rates)
    return [fit.rates.draw(index * fit.num_rates // size) for index in range(size)]


def term_names(fit: Posterior) -> list[str]:
    """The terms and, if any is an excitation, the lasting part of all of those."""
    return fit.derived["term"].to_numpy().tolist()


def component_names(fit: Posterior, spec: TermSpec) -> list[Any]:
    """What a term's components are called: numbers, partner rules, or exciting streams."""
    variable = fit.derived[f"{curve_name(spec)}_by_component"]
    return variable[variable.dims[2]].to_numpy().tolist()


def own_rng(seed: int) -> np.random.Generator:
    """A source of randomness that shares nothing with a simulation from the same seed."""
    return np.random.default_rng([seed, *b"inspection"])
