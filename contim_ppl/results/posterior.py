"""What a fit holds, by whatever method it was made, and the rate that it predicts."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from contim_ppl.building.rate import Rate
from contim_ppl.building.relations import Edges
from contim_ppl.building.tick_order import TickOrder, order_within, whole_ticks
from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.streams import EventStreams
from contim_ppl.likelihood.prediction import Prediction
from contim_ppl.results.alignment import Family
from contim_ppl.results.averaging import average_rate
from contim_ppl.support.arviz_compat import to_arviz


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A posterior, with all that is needed to predict from it.

    Attributes:
        model: The program's name.
        method: "vi", "gibbs", or what the draws were converted from.
        events: The training events.
        sites: Draws of the program's continuous and deterministic sites.
        derived: Draws of the rate curves, kernels, shares and branching ratio.
        rates: Up to 256 of the draws as numbers for the terms' factors, for prediction.
        mean_rate: Under `vi`, the factors' means, whose product is the posterior-mean rate.
        families: Which components are interchangeable.
        converged: Whether the ELBO settled, or the chains agree.
        elbo: Under `vi`, the ELBO after each sweep.
        labels: For a clustered model, each training event's label probabilities, shape (events, K).
        fingerprint: What `resume=` knows the program, its options and its events by.
        divergences: How many of a sampler's transitions diverged after warm-up, if it has any.
        problem: If it has not converged, why not and what to do.
        horizon: The lag in model time past which nothing counts as triggering; see `with_horizon`.
        triggering: For each excitation, the part of its mean kernel that does, shape (K, cells).
        scoring: On a coarse clock, each term's multipliers for the rate given earlier ticks alone.
    """

    model: str
    method: str
    events: EdgeEvents | EventStreams
    sites: xr.Dataset
    derived: xr.Dataset
    rates: Rate
    mean_rate: Rate | None
    families: tuple[Family, ...]
    converged: bool
    elbo: np.ndarray | None = None
    labels: np.ndarray | None = None
    fingerprint: Any = None
    divergences: int | None = None
    problem: str | None = None
    horizon: float | None = None
    triggering: tuple[np.ndarray | None, ...] = ()
    scoring: tuple[np.ndarray, ...] = ()

    @cached_property
    def posterior(self) -> xr.Dataset:
        """The sites and the derived variables together. A site keeps a name that both have."""
        derived = self.derived.drop_vars(list(self.sites.data_vars), errors="ignore")
        shared = [dim for dim in derived.dims if dim in self.sites.variables]
        renamed = {dim: f"rate_{dim}" for dim in shared if not derived[dim].equals(self.sites[dim])}
        return self.sites.merge(derived.rename(renamed), join="exact")

    @cached_property
    def idata(self) -> Any:
        """The posterior for ArviZ: an `InferenceData` in ArviZ 0.x and a `DataTree` in 1.x."""
        return to_arviz(xr.DataTree.from_dict({"posterior": self.posterior}))

    @property
    def num_rates(self) -> int:
        """How many draws `rates` holds."""
        return len(self.rates.factors[0].scale)

    @cached_property
    def average_rate(self) -> Rate:
        """One rate that stands for the posterior mean."""
        return self.mean_rate or average_rate(self.rates)

    @property
    def lasting_name(self) -> str:
        """What results call the lasting part of all kernels: "lasting", unless a term is."""
        name = "lasting"
        while any(spec.name == name for spec in self.rates.specs):
            name += "_"
        return name

    def in_ticks(self, events: Any) -> EdgeEvents:
        """`as_edges`, and on a coarse clock with a window of whole ticks."""
        return whole_ticks(self.as_edges(events), self.rates.tick)

    def ordered(self, events: Any) -> TickOrder:
        """`in_ticks`, in the order that a fit gives each tick's events."""
        return order_within(self.as_edges(events), self.rates.tick)

    @property
    def ordered_labels(self) -> Any:
        """The label probabilities of the `ordered` training events; None if there are no labels."""
        order = self.ordered(self.events)
        if self.labels is None:
            return Prediction([self.average_rate], order.events).labels
        return self.labels[order.rows]

    def as_edges(self, events: Any) -> EdgeEvents:
        """Events on the fit's timeline, with its nodes first and any new ones after them."""
        if not isinstance(events, type(self.events)):
            wanted, given = type(self.events).__name__, type(events).__name__
            raise TypeError(f"This fit takes {wanted}, not {given}.")
        return events.aligned_to(self.events)  # type: ignore[arg-type, return-value]

    def actors(self, events: EdgeEvents) -> pd.Index:
        """The names of the nodes or streams of some events `as_edges`, which come first there."""
        return pd.Index(events.nodes, name="node")

    def prediction(self, events: Any) -> Prediction:
        """The posterior-mean rate on some events, given those with earlier timestamps."""
        draws = map(self.rates.draw, range(self.num_rates))
        members = [self.mean_rate] if self.mean_rate else draws
        return Prediction([own.reweighted(self.scoring) for own in members], self.in_ticks(events))

    def log_likelihood(self, events: Any) -> float:
        """Σ log λ − ∫λ over the window of `events` and all pairs at risk, for λ of `intensity`."""
        return self.prediction(events).log_likelihood()

    def intensity(self, events: Any, sender: Any, receiver: Any, time: Any) -> np.ndarray:
        """The posterior-mean rate of some pairs at some times, given the events before each time.

        The arguments broadcast against each other. Rates are per unit of time, and per day for
        datetimes. Past the training window, the background carries on at its recent level.
        """
        prediction = self._kept_prediction(events)
        aligned = prediction.events
        t = events.timeline.convert(events.timeline.encode(time), aligned.timeline)
        return intensity_at(prediction, aligned.node_index(sender), aligned.node_index(receiver), t)

    def _kept_prediction(self, events: Any) -> Prediction:
        """`prediction`, kept until other events come, so that a loop of queries indexes once."""
        kept = vars(self).get("_kept")
        if kept is None or kept[0] is not events:
            kept = vars(self)["_kept"] = events, self.prediction(events)
        return kept[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}


def intensity_at(prediction: Prediction, sender: Any, receiver: Any, t: Any) -> np.ndarray:
    """`Prediction.intensity` for node indices and model times that broadcast."""
    shapes = [np.shape(column) for column in (sender, receiver, t)]
    try:
        columns = np.broadcast_arrays(sender, receiver, t)
    except ValueError:
        raise ValueError(
            f"The arguments' shapes {shapes} do not fit. Give equal lengths."
        ) from None
    if not np.isfinite(t).all():
        raise ValueError("A time is infinite or NaN. Give finite times.")
    points = Edges(*(column.ravel() for column in columns))
    return prediction.intensity(points).reshape(columns[0].shape)
