"""`load`: reads a fit that `Fit.save` wrote."""

import dataclasses
import os

import numpy as np

from contim_ppl.building.risk import RiskSet
from contim_ppl.fit import Fit
from contim_ppl.likelihood.exposure import Exposures
from contim_ppl.results.archive import read
from contim_ppl.results.derived import curve_name, lag_exposures
from contim_ppl.results.triggering import split_kernels
from contim_ppl.stream_fit import StreamFit

_WHOLE_IN_VERSION_1 = ("share", "branching_ratio", "branching_ratio_by_term", "excitation")


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit that `fit.save` wrote. It needs neither the model's source nor the data file.

    The file holds numbers and text alone, so loading it runs no code.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it is cut short, damaged, not a saved fit, or of a newer format.
    """
    fit, version = read(path, [Fit, StreamFit])
    return _from_version_1(fit) if version == 1 else fit


def _from_version_1(fit: Fit) -> Fit:
    """Version 1 counted whole kernels as triggering, and gave all lags one factor of the rhythm."""
    names = {name: f"whole_{name}" for name in _WHOLE_IN_VERSION_1 if name in fit.derived}
    derived, rates = fit.derived.rename(names), fit.rates
    if rates.rhythm_clock and any(spec.relation for spec in rates.specs):
        exposures = Exposures(rates.specs, RiskSet(fit.as_edges(fit.events)), rates.rhythm_clock)
        ratios = derived["whole_branching_ratio_by_term"].copy()
        for spec, met in zip(rates.specs, lag_exposures(exposures, rates), strict=True):
            if spec.relation and spec.clock and met.time.any():
                factor = met.rhythm / np.average(met.rhythm, weights=met.time * spec.clock.envelope)
                for name in (curve_name(spec), f"{curve_name(spec)}_by_component"):
                    derived[name] = derived[name] * factor
                kernel = derived[curve_name(spec)].to_numpy()
                ratios.loc[{"term": spec.name}] = kernel @ np.diff(spec.clock.edges)
        derived["whole_branching_ratio_by_term"] = ratios
        derived["whole_branching_ratio"] = ratios.sum("term")
    return split_kernels(dataclasses.replace(fit, derived=derived))
