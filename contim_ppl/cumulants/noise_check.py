"""Do a likelihood and the cumulants disagree, as they do when timestamps are noisy?"""

import dataclasses
from typing import Any

import numpy as np
from scipy.special import ndtr

from contim_ppl.cumulants.fit import NPHCFit, nphc
from contim_ppl.data.streams import EventStreams

_LEVEL = 0.01
_MIN_DISTANCE = 0.1
_TOLERANCE = 0.05  # of an entry; both estimates have a little bias that no standard error counts


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TimestampCheck:
    """The comparison; print it for the verdict in words.

    Attributes:
        z: d×d, the likelihood's estimate minus the cumulants', in standard errors.
        p_value: Chance of so large a `z` anywhere if the timestamps are right (Bonferroni).
        distance: Frobenius norm of the difference, relative to the larger estimate.
        cumulant_fit: The `nphc` fit, which is the one to use if `suspect`.
    """

    z: np.ndarray
    p_value: float
    distance: float
    cumulant_fit: NPHCFit

    @property
    def suspect(self) -> bool:
        """Whether the difference is both significant (at 1%) and large (over 10%)."""
        return self.p_value < _LEVEL and self.distance > _MIN_DISTANCE

    def __repr__(self) -> str:
        figures = f"the two estimates differ by {self.distance:.0%} (p = {self.p_value:.2g})"
        if not self.suspect and self.distance > 3 * _MIN_DISTANCE:
            return f"Inconclusive: {figures}, but the events are too few to tell this from chance."
        if not self.suspect:
            return f"No sign of timestamp noise: {figures}."
        target, source = divmod(int(np.abs(self.z).argmax()), len(self.z))
        names = self.cumulant_fit.streams.tolist()
        return (
            f"The timestamps look noisy: {figures}, most clearly in the effect of "
            f"{names[source]!r} on {names[target]!r}. Prefer nphc, or try clock_offsets. "
            "Drifting rates or a badly fitted kernel can also cause this."
        )


def check_timestamps(streams: EventStreams, fit: Any) -> TimestampCheck:
    """Compare a likelihood fit of `streams` with `nphc`, which noise does not affect.

    Args:
        streams: The events that were fitted.
        fit: Anything with d×d arrays `excitation` and `excitation_sd`, such as the result of
            `vi(models.multivariate_hawkes, streams)`.
    """
    if not (hasattr(fit, "excitation") and hasattr(fit, "excitation_sd")):
        raise TypeError(
            "fit needs the arrays excitation and excitation_sd. "
            "Use vi(models.multivariate_hawkes, streams)."
        )
    estimate, sd = np.asarray(fit.excitation, float), np.asarray(fit.excitation_sd, float)
    d = streams.num_streams
    if not estimate.shape == sd.shape == (d, d):
        raise ValueError(f"The fit has shape {estimate.shape}, but there are {d} streams.")
    if not np.isfinite(estimate).all() or np.isnan(sd).any():
        raise ValueError("The fit's excitation is not finite. Check that it converged.")
    robust = nphc(streams)
    difference = estimate - robust.excitation
    allowed = _TOLERANCE * np.maximum(estimate, robust.excitation)
    total_sd = np.sqrt(sd**2 + robust.excitation_sd**2 + allowed**2)
    z = difference / np.maximum(total_sd, 1e-12)
    difference[np.isinf(total_sd)] = 0
    size = np.linalg.norm([robust.excitation + difference, robust.excitation], axis=(1, 2)).max()
    return TimestampCheck(
        z=z,
        p_value=float(min(1.0, 2 * z.size * ndtr(-np.abs(z).max()))),
        distance=float(np.linalg.norm(difference) / max(size, 1e-12)),
        cumulant_fit=robust,
    )
