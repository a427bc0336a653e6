"""The log-likelihood of each block of time under each draw, for `az.loo` and `az.compare`."""

from typing import Any

import jax
import numpy as np
import xarray as xr

from contim_ppl.arguments import check_counts
from contim_ppl.arrays import numerics
from contim_ppl.arviz_compat import to_arviz
from contim_ppl.derived import with_chains
from contim_ppl.inspection.compensator import Compensator
from contim_ppl.inspection.rows import Scored
from contim_ppl.likelihood.event_pass import EventPass, heights
from contim_ppl.likelihood.parents import LabelledParents
from contim_ppl.posterior import Posterior
from contim_ppl.prediction import with_new_nodes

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

    compensator, reply = Compensator(scored), fit.rates.labelled_reply
    if reply is not None:
        parents = LabelledParents(scored.specs[reply], events, points)
        label_counts = parents.label_counts(scored.prediction.labels)
    logs, integrals = np.empty((2, fit.num_rates, len(ends)))
    with numerics():
        specs = fit.rates.unlabelled(scored.specs)
        event_pass = EventPass(specs, scored.risk, points, jax.local_devices()[:1])
        for index in range(fit.num_rates):
            draw = with_new_nodes(fit.rates.draw(index), scored.risk)
            rates = event_pass.rates(draw.unlabelled(draw.factors)).sum(axis=1)
            if reply is not None:
                kernels = heights(draw.specs[reply], draw.factors[reply])
                rates += parents.rates_by_label(label_counts, kernels).sum(axis=1)
            rates *= draw.rhythm_at(points.t, events.timeline)
            logs[index] = np.bincount(block, np.log(np.maximum(rates, 1e-300)), len(ends))
            integrals[index] = compensator.at(ends, [draw]).steps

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
