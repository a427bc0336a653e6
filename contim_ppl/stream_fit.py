"""The result of fitting a model of event streams."""

from typing import Any

import numpy as np
import pandas as pd

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.names import name_index
from contim_ppl.distributions.stream_process import as_edges, offsets
from contim_ppl.fit import Fit
from contim_ppl.results.posterior import intensity_at


class StreamFit(Fit):
    """A `Fit` of a `StreamProcess`."""

    @property
    def excitation(self) -> np.ndarray:
        """The posterior mean of [i, j], the events of stream i that one event of j causes."""
        return self.derived["excitation"].mean(("chain", "draw")).to_numpy()

    @property
    def excitation_sd(self) -> np.ndarray:
        """The posterior standard deviations of `excitation`."""
        return self.derived["excitation"].std(("chain", "draw")).to_numpy()

    def as_edges(self, events: Any) -> EdgeEvents:
        streams: Any = super().as_edges(events)
        known = len(self.derived["stream"])
        if streams.num_streams > known:
            raise ValueError(
                f"Stream {streams.streams[known]} is unknown to this fit. "
                "List it in streams= of the training events, and fit again."
            )
        return as_edges(streams, self.rates.reach)

    def actors(self, events: EdgeEvents) -> pd.Index:
        return pd.Index(events.nodes[events.can_send].tolist(), name="stream")

    def intensity(self, events: Any, stream: Any, time: Any, realization: Any = None) -> np.ndarray:  # type: ignore[override]
        """The posterior-mean rate of some streams at some times, given the events before each.

        The arguments broadcast. `realization` is needed if the events have more than one.
        """
        prediction, streams = self._kept_prediction(events), events.aligned_to(self.events)
        if realization is None and streams.num_realizations > 1:
            raise ValueError("These events have several realizations. Say which with realization=.")
        run: Any = 0
        if realization is not None:
            run = name_index(streams.realizations, realization, "realization")
        t = events.timeline.convert(events.timeline.encode(time), streams.timeline)
        t = t + offsets(streams, self.rates.reach)[run]
        sender = name_index(streams.streams, stream, "stream")
        return intensity_at(prediction, sender, streams.num_streams, t)
