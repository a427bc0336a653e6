"""The methods of a fit that explain, check, plot and save it."""

import os
from importlib import import_module
from typing import Any, Self

import pandas as pd

from contim_ppl.data.summary import Summary
from contim_ppl.inspection import attribution, summary
from contim_ppl.inspection.pointwise import pointwise_log_likelihood
from contim_ppl.inspection.predictive import PredictiveCheck, predictive_check
from contim_ppl.inspection.residuals import Residuals, residuals
from contim_ppl.inspection.rows import DRAWS, Scored
from contim_ppl.results.posterior import Posterior
from contim_ppl.results.triggering import split_kernels


class Inspection(Posterior):
    """The methods of a fit that explain, check, plot and save it.

    `events` defaults to the training events. `num_draws` is how many draws of a sampled fit are
    averaged for its rate, up to 256; a fit by `vi` has the exact mean. Every plot takes
    Matplotlib axes as `ax`, makes new ones by default, and returns them. Bands hold 90%.
    """

    def __repr__(self) -> str:
        return summary.headline(self)

    def summary(self) -> Summary:
        """What was fitted, whether it converged, and each term's share of events and typical lag.

        It prints as text and is also a dict, whose "terms" is a data frame with lags in model
        time. Shares and lags are those of triggering; the row "lasting" has the kernels' rest.
        """
        return summary.summarize(self)

    def with_horizon(self, horizon: Any = None) -> Self:
        """The same posterior, with triggering counted up to another lag. Nothing is fitted again.

        It changes the branching ratio, shares, summary, attribution and plots, and no rate.

        Args:
            horizon: A length of time, such as "2 days" or a number. By default a hundredth of the
                recorded time, or up to four hundredths if the kernels are dying away there.
        """
        if horizon is not None:
            horizon = self.events.timeline.positive_duration(horizon, "horizon")
        return split_kernels(self, horizon)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, with its training events, as one netCDF file for `cp.load` and ArviZ.

        A file already at `path` is replaced, but only once the new one is complete.
        """
        import_module("contim_ppl.results.archive").write(self, path)

    def attribution(self, events: Any = None, *, num_draws: int = DRAWS) -> pd.DataFrame:
        """What caused each event: `events.to_frame()` with further columns.

        Returns:
            `background`, the probability that nothing triggered it; `term` and `component`, its
            most likely cause; `parent`, the row of its most likely trigger (negative in the
            history, NA if there can be none), with that event's ends, `lag` and
            `parent_probability`; `label` in a clustered model; `p_<term>` for each term; and
            `p_lasting`, for the lasting part of the kernels, which `background` includes.
        """
        return attribution.event_table(self, Scored(self, events, num_draws, explaining=True))

    def node_attribution(self, events: Any = None, *, num_draws: int = DRAWS) -> pd.DataFrame:
        """What each node or stream does, indexed by label. A ratio to no events is NA.

        Returns:
            Counts of events; `background`, the share of those it sent that had no trigger;
            `reply_rate`, its replies per event received; `by_<term>`, how many each term caused;
            and `membership_<k>`, the share of its background weight in each component.
        """
        return attribution.node_table(self, Scored(self, events, num_draws, explaining=True))

    def surprise(self, events: Any = None, *, num_draws: int = DRAWS) -> pd.DataFrame:
        """How unexpected each event was, in nats: `events.to_frame()` with further columns.

        Returns:
            `who`, minus the log probability that an event at that time is on this pair or
            stream; `when`, minus the log density of the wait for it, with time in mean gaps;
            and `surprise`, their sum. It is infinite for an event that the model rules out.
        """
        return attribution.surprise_table(Scored(self, events, num_draws))

    def residuals(
        self, events: Any = None, by: str | None = None, *, seed: int = 0, num_draws: int = DRAWS
    ) -> Residuals:
        """Time-rescaling residuals, with a Kolmogorov-Smirnov test and a QQ plot.

        On the training events the test is lenient, because the fit has adapted to them.

        Args:
            events: Held-out events give the fairer test.
            by: None for the gaps between all events. "node" for those between the events that
                each node or stream took part in; "sender" or "receiver" for one role; "pair" for
                those between two nodes, either way round, from their first event on.
            seed: Breaks ties in time, and draws the markers that measure a node's gaps.
            num_draws: See the class.
        """
        return residuals(Scored(self, events, num_draws), by, seed)

    def predictive_check(
        self,
        events: Any = None,
        *,
        num_draws: int = 39,
        one_step: bool = False,
        seed: int = 0,
        progress_bar: bool = True,
    ) -> PredictiveCheck:
        """Compare counts over time, degrees, reciprocity and reply lags with simulated ones.

        Args:
            events: Their window is simulated, from their history.
            num_draws: Simulations. With 39, a value outside all of them has the p-value 0.05.
            one_step: Let the observed events excite, in place of the simulated ones. It is a
                milder check, but quick, and cannot explode. If a free simulation explodes,
                it is used instead, with a warning.
            seed: The same seed gives the same simulations.
            progress_bar: Whether to show one.
        """
        return predictive_check(self, Scored(self, events), num_draws, one_step, seed, progress_bar)

    def pointwise_log_likelihood(self, num_blocks: int = 1000, *, progress_bar: bool = True) -> Any:
        """The log-likelihood of blocks of the training window, for `az.loo` and `az.compare`.

        A block is a stretch of time with an equal share of the events, and its value is
        Σ log λ − ∫λ given all earlier events, under each of up to 256 draws. Leaving a block out
        still uses the later ones, so this measures interpolation and is no forecast score.
        A progress bar appears after two seconds, unless `progress_bar` is False.
        """
        return pointwise_log_likelihood(self, num_blocks, progress_bar)

    def plot_background(self, term: str | None = None, *, ax: Any = None) -> Any:
        """Each component's rate over all pairs, with its share; the first background by default."""
        return _plots().plot_background(self, term, ax)

    def plot_kernels(self, term: str | None = None, *, ax: Any = None) -> Any:
        """A typical event's offspring by lag: for each term, or for each component of one.

        The lag axis is logarithmic, and the area under a curve is its number of offspring. The
        curves are triggering alone; a dashed one has all that is lasting, and a line the horizon.
        """
        return _plots().plot_kernels(self, term, ax)

    def plot_nodes(self, term: str | None = None, *, top: int = 30, ax: Any = None) -> Any:
        """The background weights of the `top` busiest nodes or streams, as rates by component."""
        return _plots().plot_nodes(self, term, top, ax)

    def plot_background_share(self, events: Any = None, *, ax: Any = None) -> Any:
        """The share of events with no trigger, over time."""
        return _plots().plot_background_share(self, Scored(self, events, explaining=True), ax)

    def plot_labels(self, *, ax: Any = None) -> Any:
        """The training events' labels over time, for a clustered model."""
        return _plots().plot_labels(self, ax)

    def plot_rhythm(self, *, ax: Any = None) -> Any:
        """The rhythm that multiplies every rate, over its period."""
        return _plots().plot_rhythm(self, ax)

    def plot_elbo(self, *, ax: Any = None) -> Any:
        """The ELBO after each sweep of `vi`."""
        return _plots().plot_elbo(self, ax)


def _plots() -> Any:
    """The plots, imported on first use because Matplotlib is slow to load."""
    return import_module("contim_ppl.inspection.plots")
