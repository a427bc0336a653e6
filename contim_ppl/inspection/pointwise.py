"""The log-likelihood of each block of time under each draw, for `az.loo` and `az.compare`."""

from typing import Any

import numpy as np
import xarray as xr

from contim_ppl.inspection.rows import Scored
from contim_ppl.likelihood.point_rates import PointRates
from contim_ppl.likelihood.prediction import with_new_nodes
from contim_ppl.results.derived import with_chains
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arviz_compat import to_arviz

MOST_BLOCKS = 100_000


def pointwise_log_likelihood(fit: Posterior, num_blocks: int) -> Any:
    """See `Fit.pointwise_log_likelihood`."""
    check_counts(num_blocks=num_blocks)
    if num_blocks > MOST_BLOCKS:
        raise ValueError(f"num_blocks={num_blocks:,} is over the limit of {MOST_BLOCKS:,}.")
    scored = Scored(fit)
    events, points = scored.events, scored.points
    last = np.ceil(np.arange(1, num_blocks) * len(points.t) / num_blocks).astype(int) - 1
    cuts = np.unique(points.t[last])
    ends = np.append(cuts[cuts < points.t[-1]], events.t_end)
    block = np.searchsorted(ends, points.t)

    at_points = PointRates(fit.rates, scored.risk, points, scored.prediction.labels)
    logs, integrals = np.empty((2, fit.num_rates, len(ends)))
    for index in range(fit.num_rates):
        draw = with_new_nodes(fit.rates.draw(index).reweighted(fit.scoring), scored.risk)
        rates = at_points.total(draw.factors) * draw.rhythm_at(points.t, events.timeline)
        logs[index] = np.bincount(block, np.log(np.maximum(rates, 1e-300)), len(ends))
        integrals[index] = scored.compensator.at(ends, [draw]).steps

    # The draws are thinned out of all chains, so they pass as one chain with no autocorrelation.
    groups = {
        "posterior": with_chains({"expected_events": ((), integrals.sum(axis=1))}, {}, 1),
        "log_likelihood": with_chains({"events": (("block",), logs - integrals)}, {}, 1),
        "observed_data": xr.Dataset(
            {"events": ("block", np.bincount(block, minlength=len(ends)))},
            {"block": np.arange(len(ends))},
        ),
    }
    return to_arviz(xr.DataTree.from_dict(groups))
