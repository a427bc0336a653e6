"""Fits one network and saves the result: `sharded_fit.py OUT DEVICES [PORT PROCESS]`."""

import sys
import warnings

import jax
import numpy as np

out, devices, *cluster = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(devices))
if cluster:
    address = f"127.0.0.1:{cluster[0]}"
    jax.distributed.initialize(address, 2, int(cluster[1]), coordinator_bind_address=address)

import contim_ppl as cp  # noqa: E402
from contim_ppl.likelihood.tables import Tables  # noqa: E402

window = cp.EdgeEvents.empty(20, 0.0, 1000.0)
kernel = cp.exponential_curve(cp.clocks.log_lag(window), 2.0)
terms = [cp.background(0.015), cp.excitation(cp.relations.REPLY, 0.4, kernel)]
events = cp.EdgeProcess(window, terms).simulate(0)

built, cells = [], Tables.cells
Tables.cells = lambda self, points, clock: built.append(len(points.t)) or cells(self, points, clock)
warnings.simplefilter("ignore", cp.ConvergenceWarning)
options = {"components": 2, "progress_bar": False}
fit = cp.vi(cp.models.np_hp, events, **options)
post = cp.gibbs(cp.models.np_hp, events, num_chains=1, num_warmup=0, num_samples=12, **options)
np.savez(
    out,
    elbo=fit.elbo,
    score=fit.log_likelihood(events),
    draws=post.derived["branching_ratio"],
    share_built=built[0] / len(events),
)
