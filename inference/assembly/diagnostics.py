"""Checks the chains on what does not depend on the order of the components."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import ndtri
from scipy.stats import rankdata

from contim_ppl.fit import Fit

WORST_R_HAT, FEWEST_EFFECTIVE = 1.05, 100


def divergence_problem(fit: Fit, remedy: str) -> str | None:
    """That the sampler diverged, if it did, and what to do about it."""
    if not fit.divergences:
        return None
    return (
        f"NUTS diverged in {fit.divergences:,} of its transitions after warm-up, so the draws may "
        f"miss part of the posterior. {remedy}, or write hierarchical sites in non-centred form."
    )


def mixing_problem(fit: Fit, sites: list[str]) -> str | None:
    """What is wrong with the chains and what to do about it, or None.

    It looks at the derived variables that sum over components, and at those of `sites` that have
    no components.
    """
    by_component = {name for family in fit.families for name in family.axes}
    variables = {name: fit.sites[name] for name in sites if name not in by_component}
    parts = "_by_component", "_triggering"  # their sums and wholes are judged
    variables |= {str(n): v for n, v in fit.derived.items() if not str(n).endswith(parts)}
    if fit.derived.sizes["draw"] < 4:
        return "There are too few draws to judge the chains. Raise num_samples."
    r_hats, sizes = {}, {}
    for name, variable in variables.items():
        draws = variable.to_numpy().reshape(*variable.shape[:2], -1)
        draws = draws[..., np.ptp(draws, axis=(0, 1)) > 0]
        if draws.size:
            ranks = rankdata(draws.reshape(-1, draws.shape[2]), axis=0)
            scores = ndtri((ranks - 3 / 8) / (len(ranks) + 1 / 4)).reshape(draws.shape)
            r_hats[name] = np.nan_to_num(split_gelman_rubin(scores), nan=np.inf).max()
            sizes[name] = np.abs(np.nan_to_num(effective_sample_size(scores))).min()
    worst, scarcest = (
        max(r_hats, key=r_hats.__getitem__, default=None),
        min(sizes, key=sizes.__getitem__, default=None),
    )
    if worst and r_hats[worst] > WORST_R_HAT:
        advice = (
            " If they still disagree, they have found different components: lower components=, "
            "or read the chains as separate explanations."
        )
        return (
            f"The chains disagree on {worst} (R-hat {r_hats[worst]:.2f}). Run them on with "
            f"gibbs(..., resume=fit).{advice if fit.families else ''}"
        )
    if scarcest and sizes[scarcest] < FEWEST_EFFECTIVE:
        return (
            f"There are only {sizes[scarcest]:.0f} effective draws of {scarcest}. "
            "Raise num_samples, or run the chains on with gibbs(..., resume=fit)."
        )
    return None
