"""`nphc`: the excitation matrix from integrated cumulants, with its uncertainty."""

from __future__ import annotations

import dataclasses
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from contim_ppl.cumulants.alignment import Aligned, align
from contim_ppl.cumulants.bandwidth import BINS_PER_BANDWIDTH, Bandwidth, bin_for
from contim_ppl.cumulants.matching import Match, match
from contim_ppl.cumulants.record import MAX_STREAMS, Record, check_size
from contim_ppl.data.messages import some, warn

if TYPE_CHECKING:
    import pandas as pd

    from contim_ppl.data.streams import EventStreams

_PRUNE_BELOW = 0.25  # probability of an edge
_FEW_EVENTS = 50


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class NPHCFit:
    """What `nphc` found. Matrices are d×d, and [i, j] is the effect of stream j on stream i.

    Attributes:
        streams: Labels of the rows and columns.
        excitation: Events of i caused directly by one event of j. Absent edges are exactly zero.
        excitation_sd: Standard errors; infinite in the column of a stream with no events.
        edge_probability: Probability that an entry is not zero, under the learned prior.
        baseline: Rate of each stream's spontaneous events, per unit of time.
        baseline_sd: Its approximate standard error.
        bandwidth: The H that was used, in the unit of time.
        offsets: What was subtracted from each stream's times to bring them within H of each
            other. It is rough, and zero when not needed; see `clock_offsets`.
        misfit: Chi-square per degree of freedom of the cumulants; near 1 for a Hawkes process.
    """

    streams: np.ndarray
    excitation: np.ndarray
    excitation_sd: np.ndarray
    edge_probability: np.ndarray
    baseline: np.ndarray
    baseline_sd: np.ndarray
    bandwidth: float
    offsets: np.ndarray
    misfit: float
    # [2, d, d]: the cavity distribution of each entry, and its posterior.
    _centres: np.ndarray
    _sds: np.ndarray

    def __repr__(self) -> str:
        return (
            f"<NPHCFit: {np.count_nonzero(self.excitation):,} edges among {len(self.streams)} "
            f"streams, spectral radius {self.spectral_radius:.2f}, bandwidth {self.bandwidth:.3g}>"
        )

    @property
    def spectral_radius(self) -> float:
        """The long-run number of children per event; always below 1."""
        return float(np.abs(np.linalg.eigvals(self.excitation)).max())

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Lower and upper confidence limits of every entry, the pruned ones included."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
        reach = NormalDist().inv_cdf(0.5 + level / 2) * self._sds
        lower = np.clip((self._centres - reach).min(axis=0), 0, self.excitation)
        return lower, np.maximum((self._centres + reach).max(axis=0), self.excitation)

    def to_frame(self, level: float = 0.95) -> pd.DataFrame:
        """One row per ordered pair of streams, the strongest first."""
        import pandas as pd

        target, source = np.indices(self.excitation.shape)
        lower, upper = self.interval(level)
        columns = {
            "source": self.streams[source],
            "target": self.streams[target],
            "excitation": self.excitation,
            "sd": self.excitation_sd,
            "lower": lower,
            "upper": upper,
            "probability": self.edge_probability,
        }
        frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        return frame.sort_values(["excitation", "probability"], ascending=False, ignore_index=True)


def nphc(streams: EventStreams, bandwidth: Any = None) -> NPHCFit:
    """Estimate who excites whom, whatever the kernels and the noise in the timestamps.

    Integrated cumulants up to the third are matched to those of a stationary Hawkes process. The
    bandwidth, the sparsity and any large clock offsets are found from the data.

    Args:
        streams: Up to 300 streams. History and the order of events within the bandwidth are unused.
        bandwidth: H, the longest lag between related events, noise included: a number, a
            timedelta or text such as "5 minutes". If given, clocks are taken as they are.

    Warns:
        DataWarning: If the rates drift, the events are too few to identify the matrix, or no
            Hawkes process has these cumulants. `plot_cumulants` shows which.
    """
    check_size(streams, MAX_STREAMS, "nphc")
    record = Record.of(streams)
    counts = record.counts()
    active = counts > 0
    aligned = prepare(streams, record.select(active), bandwidth)
    found = match(aligned.binned)
    excitation = stable_estimate(found)
    rate, belief = found.moments.rate, found.belief
    total_time = len(aligned.binned.counts) * aligned.binned.width
    sds = np.stack([found.cavity_sd, np.sqrt(belief.variance)])
    edge_variance = np.maximum(found.cavity_sd**2 * (1 - belief.absent), belief.variance)

    def widen(values: np.ndarray, unknown: float = 0.0) -> np.ndarray:
        """Put the empty streams back: nothing excites them, and their effect is unknown."""
        if values.ndim == 1:
            whole = np.zeros(len(active))
            whole[active] = values
            return whole
        whole = np.zeros((*values.shape[:-2], len(active), len(active)))
        whole[..., ~active] = unknown
        whole[..., np.outer(active, active)] = values.reshape(*values.shape[:-2], -1)
        return whole

    fit = NPHCFit(
        streams=streams.streams,
        excitation=widen(excitation),
        excitation_sd=widen(sds.max(axis=0), np.inf),
        edge_probability=widen(1 - belief.absent),
        baseline=widen(rate - excitation @ rate),
        baseline_sd=widen(np.sqrt(rate / total_time + edge_variance @ rate**2)),
        bandwidth=BINS_PER_BANDWIDTH * aligned.binned.width,
        offsets=widen(aligned.offset),
        misfit=found.misfit,
        _centres=widen(np.stack([found.cavity_mean, belief.mean])),
        _sds=widen(sds, np.inf),
    )
    warn_of_doubts(streams, counts, aligned, found)
    return fit


def prepare(streams: EventStreams, record: Record, bandwidth: Any) -> Aligned:
    """Bin the record at the user's bandwidth, or else align it and choose one."""
    if bandwidth is None:
        return align(record)
    value, d = streams.timeline.positive_duration(bandwidth, "bandwidth"), record.num_streams
    binned = bin_for(record, value)
    return Aligned(binned, Bandwidth(value, stationary=True), np.zeros(d), np.arange(d))


def stable_estimate(found: Match) -> np.ndarray:
    """The pruned posterior mean, with rows scaled where they would leave no baseline.

    A non-negative G with G·rate < rate has a spectral radius below 1.
    """
    belief, rate = found.belief, found.moments.rate
    excitation = np.where(1 - belief.absent < _PRUNE_BELOW, 0, np.maximum(belief.mean, 0))
    return excitation / np.maximum(excitation @ rate / (0.999 * rate), 1)[:, None]


def warn_of_doubts(
    streams: EventStreams, counts: np.ndarray, aligned: Aligned, found: Match
) -> None:
    """Name what, in these data, keeps the estimate from being trusted."""
    names = streams.streams[counts > 0]
    window = streams.timeline.describe(float(f"{BINS_PER_BANDWIDTH * aligned.binned.width:.4g}"))
    excitation, sd = stable_estimate(found), found.cavity_sd
    drifting = found.moments.drift > 5
    is_stationary = aligned.bandwidth.stationary and not drifting.any()
    if not is_stationary:
        whose = f"the rates of {some(names[drifting])}" if drifting.any() else "the rates"
        warn(
            f"The streams look non-stationary: {whose} vary over times as long as "
            f"the bandwidth of {window}, or longer. A trend, a daily rhythm or a very slow kernel "
            "is then partly read as excitation. Fit stretches with steady rates, as realizations, "
            "and declare any period with no recording in gaps=."
        )
    elif found.misfit > 3 + 20 / len(names) ** 2:
        warn(
            f"No Hawkes process has these cumulants (misfit {found.misfit:.1f}, where 1 is "
            "expected), and the standard errors are widened to match. Look for inhibition, "
            f"duplicated events, or kernels longer than the bandwidth of {window}."
        )
    # With no edges found, only the size of the standard errors matters.
    is_vague = np.linalg.norm(sd[excitation > 0]) >= 0.5 * np.linalg.norm(excitation)
    typical_sd = np.sort(sd, axis=None)[sd.size // 2]
    if (counts < _FEW_EVENTS).any():
        warn(
            f"Too few events: streams {some(streams.streams[counts < _FEW_EVENTS])} have under "
            f"{_FEW_EVENTS} each, so their effects are not identified. Merge or drop them."
        )
    elif is_vague and typical_sd > 0.05:
        warn(
            f"Too few events to identify the excitation matrix: a typical standard error is "
            f"{typical_sd:.2g}, so single entries, and above all their directions, are uncertain. "
            "Use a longer record or fewer streams."
        )
