"""`compare_posteriors`: how far fits of one model agree, once their components are matched."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from contim_ppl.data.messages import some
from contim_ppl.results import alignment
from contim_ppl.results.derived import curve_name
from contim_ppl.results.posterior import Posterior
from contim_ppl.results.triggering import split_kernels

MOST_PANELS = 24


def compare_posteriors(fits: Mapping[str, Posterior]) -> "PosteriorComparison":
    """Compare fits of the same events, such as `{"vi": fit, "gibbs": post}`.

    The reference is the first fit that is not variational, or else the first. The others'
    components are matched to its own, and read at its horizon.
    Variables that the fits do not share are left out.
    """
    if not isinstance(fits, Mapping) or not all(isinstance(f, Posterior) for f in fits.values()):
        raise TypeError('compare_posteriors takes a dict of fits, like {"vi": fit, "gibbs": post}.')
    if len(fits) < 2:
        raise ValueError("compare_posteriors needs at least two fits.")
    first, *others = (fit.as_edges(fit.events) for fit in fits.values())
    for name, events in zip(list(fits)[1:], others, strict=True):
        fields = "t", "source", "target", "nodes"
        if not all(np.array_equal(getattr(first, f), getattr(events, f)) for f in fields):
            raise ValueError(
                f"Fit {name!r} was made from other events than {next(iter(fits))!r}. "
                "Fit both to the same events, or score them on held-out ones with cp.compare."
            )
    return PosteriorComparison(dict(fits))


class PosteriorComparison:
    """Fits side by side, with their components in the reference's order.

    Attributes:
        reference: The name of the fit that the others are measured against.
        variables: Those that every fit has, on the same coordinates and in a known order.
    """

    def __init__(self, fits: dict[str, Posterior]) -> None:
        self.reference = min(fits, key=lambda name: fits[name].method in ("vi", "svi"))
        reference = fits[self.reference]
        self._fits = fits = {
            name: fit if fit.horizon == reference.horizon else split_kernels(fit, reference.horizon)
            for name, fit in fits.items()
        }
        self._orders = {name: _orders(reference, fit) for name, fit in fits.items()}
        self.variables = [
            str(name)
            for name in reference.posterior
            if all(_is_comparable(reference, fits[f], self._orders[f], str(name)) for f in fits)
        ]

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.2f}".format)
        title = f"Differences of means in posterior sds of {self.reference}, and ratios of sds"
        return f"{title}\n{table}"

    def draws(self, fit: str, variable: str) -> xr.DataArray:
        """One fit's draws of a variable, with its components in the reference's order."""
        if variable not in self.variables:
            raise ValueError(
                f"The fits do not share {variable!r}. Choose from {some(self.variables, 40)}."
            )
        draws = self._fits[fit].posterior[variable]
        if variable not in self._orders[fit]:
            return draws
        order, axis = self._orders[fit][variable]
        return draws.copy(data=draws.to_numpy().take(order, axis))

    def entries(self, variable: str) -> xr.Dataset:
        """The mean, sd, difference and sd_ratio of each entry of a variable, for each fit.

        A difference is in sds of the reference, and so NaN for an entry that is constant there.
        """
        moments = [
            xr.Dataset({"mean": own.mean(("chain", "draw")), "sd": own.std(("chain", "draw"))})
            for own in (self.draws(fit, variable).astype(float) for fit in self._fits)
        ]
        both = xr.concat(moments, pd.Index(list(self._fits), name="fit", dtype=object))
        reference = moments[list(self._fits).index(self.reference)]
        sd = reference["sd"].where(reference["sd"] > 1e-9 * abs(reference["mean"]))
        difference = (both["mean"] - reference["mean"]) / sd
        return both.assign(difference=difference, sd_ratio=both["sd"] / sd)

    @cached_property
    def table(self) -> pd.DataFrame:
        """By fit and variable, the median and largest |difference| and the median sd ratio."""
        rows = {}
        for variable in self.variables:
            entries = self.entries(variable)
            for fit in self._fits:
                own = entries.sel(fit=[fit])
                difference, ratio = own["difference"].to_numpy(), own["sd_ratio"].to_numpy()
                if fit != self.reference and (varies := np.isfinite(difference)).any():
                    rows[fit, variable] = {
                        "entries": int(varies.sum()),
                        "median_difference": np.median(np.abs(difference[varies])),
                        "largest_difference": np.abs(difference[varies]).max(),
                        "sd_ratio": np.median(ratio[varies]),
                    }
        table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["fit", "variable"])
        return table.sort_index(level="fit", sort_remaining=False)

    def plot(self, var_names: str | Sequence[str] | None = None, coords: Any = None) -> Any:
        """Overlay the posteriors through ArviZ, one panel per entry. Returns the figure.

        Args:
            var_names: By default the expected events, the branching ratio, the terms' shares
                and the mean rate of each background component.
            coords: Picks entries, such as `{"node": ["ann", "bo"]}`. At most 24 are drawn.
        """
        from contim_ppl.inspection.check_plots import plot_overlay

        names = [var_names] if isinstance(var_names, str) else var_names
        panels = {fit: self._panels(fit, names, coords or {}) for fit in self._fits}
        varied = [t for t in panels[self.reference] if all(p[t].std() > 0 for p in panels.values())]
        shown = varied[:MOST_PANELS]
        if not shown:
            raise ValueError(
                "Those variables are constant, so they have no density. Choose others."
            )
        return plot_overlay({fit: {t: own[t] for t in shown} for fit, own in panels.items()})

    def _panels(self, fit: str, names: Sequence[str] | None, coords: Any) -> dict[str, np.ndarray]:
        usual = sorted({"expected_events", "branching_ratio", "share"} & {*self.variables})
        arrays = {name: self.draws(fit, name) for name in names or usual}
        if not names:
            for spec in self._fits[fit].rates.specs:
                if (name := f"{spec.name}_rate_by_component") in self.variables:
                    draws = self.draws(fit, name)
                    arrays[f"mean {spec.name} rate"] = draws.mean(draws.dims[3:])
        panels: dict[str, np.ndarray] = {}
        for name, draws in arrays.items():
            draws = draws.sel({d: np.atleast_1d(coords[d]) for d in coords if d in draws.dims})
            if names and len(panels) + draws[0, 0].size > MOST_PANELS:
                raise ValueError(
                    f"{name} has {draws[0, 0].size:,} entries, and a figure holds {MOST_PANELS}. "
                    f"Pick some with coords=, along {list(draws.dims[2:])}."
                )
            for place in np.ndindex(draws.shape[2:]):
                indices = zip(draws.dims[2:], place, strict=True)
                entry = [str(draws[dim].to_numpy()[index]) for dim, index in indices]
                title = f"{name} [{', '.join(entry)}]" if entry else name
                panels[title] = draws.to_numpy()[..., *place].ravel().astype(float)
        return panels


def _orders(reference: Posterior, fit: Posterior) -> dict[str, tuple[np.ndarray, int]]:
    """For each variable with interchangeable components, their matching order and their axis."""
    orders: dict[str, tuple[np.ndarray, int]] = {}
    theirs = dict(zip(reference.rates.specs, reference.rates.factors, strict=True))
    for family in fit.families:
        specs = [fit.rates.specs[term] for term in family.terms]
        shared = [term for term, spec in zip(family.terms, specs, strict=True) if spec in theirs]
        if not shared:
            continue
        own = alignment.signatures([fit.rates.factors[term] for term in shared])
        wanted = alignment.signatures([theirs[fit.rates.specs[term]] for term in shared])
        if own.shape == wanted.shape:
            order = alignment.matching(wanted, own)
            axes = {site.replace("/", "."): axis for site, axis in family.axes.items()}
            axes |= {f"{curve_name(spec)}_by_component": 2 for spec in specs}
            orders |= {name: (order, axis) for name, axis in axes.items()}
    return orders


def _is_comparable(
    reference: Posterior, fit: Posterior, orders: dict[str, tuple[np.ndarray, int]], name: str
) -> bool:
    if name not in fit.posterior:
        return False
    theirs, own = reference.posterior[name], fit.posterior[name]
    if theirs.dims != own.dims or not all(theirs[d].equals(own[d]) for d in own.dims[2:]):
        return False
    # Such as a deterministic site: it has components, and nothing says whose they are.
    moved = {
        fit.posterior[other].dims[axis]
        for other, (order, axis) in orders.items()
        if other in fit.posterior and (np.diff(order) < 0).any()
    }
    return name in orders or not moved & set(own.dims)
