"""The log-likelihood of each block of time under each draw, for `az.loo` and `az.compare`."""

from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from contim_ppl.building.rate import batch_size, side_by_side
from contim_ppl.inspection.rows import Scored
from contim_ppl.likelihood.prediction import with_new_nodes
from contim_ppl.results.derived import with_chains
from contim_ppl.results.posterior import Posterior
from contim_ppl.support.arguments import check_counts
from contim_ppl.support.arrays import Grouping, numerics
from contim_ppl.support.arviz_compat import to_arviz

MOST_BLOCKS = 100_000
_PATIENCE = 2.0  # seconds before progress is shown


def pointwise_log_likelihood(fit: Posterior, num_blocks: int, progress_bar: bool) -> Any:
    """See `Fit.pointwise_log_likelihood`."""
    check_counts(num_blocks=num_blocks)
    if num_blocks > MOST_BLOCKS:
        raise ValueError(f"num_blocks={num_blocks:,} is over the limit of {MOST_BLOCKS:,}.")
    scored = Scored(fit)
    events, points = scored.events, scored.points
    last = np.ceil(np.arange(1, num_blocks) * len(points.t) / num_blocks).astype(int) - 1
    cuts = np.unique(points.t[last])
    ends = np.append(cuts[cuts < points.t[-1]], events.t_end)
    blocks = Grouping(np.searchsorted(ends, points.t), len(ends))

    prediction, size = scored.prediction, batch_size(scored.risk)
    chunks = list(prediction.chunks(points, size))
    logs, integrals = np.empty((2, fit.num_rates, len(ends)))
    options: dict[str, Any] = {"unit": " draws", "delay": _PATIENCE, "disable": not progress_bar}
    with numerics(), tqdm(desc="log-likelihood", total=fit.num_rates, **options) as bar:
        for start in range(0, fit.num_rates, size):
            rows = range(start, min(start + size, fit.num_rates))
            draws = (fit.rates.draw(index).reweighted(fit.scoring) for index in rows)
            batch = side_by_side([with_new_nodes(draw, scored.risk) for draw in draws])
            rates = np.concatenate([own.by_member(batch.factors) for own in chunks])
            rates *= batch.rhythm_at(points.t, events.timeline).reshape(len(rates), -1)
            logs[rows] = blocks.sum(np.log(np.maximum(rates, 1e-300))).T
            integrals[rows] = prediction.compensator.by_member(ends, batch).steps.T
            bar.update(len(rows))

    sizes = np.bincount(blocks.index, minlength=len(ends))
    # The draws are thinned out of all chains, so they pass as one chain with no autocorrelation.
    groups = {
        "posterior": with_chains({"expected_events": ((), integrals.sum(axis=1))}, {}, 1),
        "log_likelihood": with_chains({"events": (("block",), logs - integrals)}, {}, 1),
        "observed_data": xr.Dataset({"events": ("block", sizes)}, {"block": np.arange(len(ends))}),
    }
    return to_arviz(xr.DataTree.from_dict(groups))
