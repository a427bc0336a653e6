"""How `gibbs` mixes with five components, and `vi` beside NumPyro's SVI, both for `np_hp`.

Name the parts to run: components, svi.
"""

import sys
import time
import warnings
from functools import partial

import arviz as az
import jax
import numpy as np
import numpyro
import protocol
from fresh import one_core
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.svi import SVIRunResult
from protocol import print_table, timed

import contim_ppl as cp

TOTALS = ["expected_events", "background_rate", "reply_kernel", "whole_branching_ratio"]


def diagnostics(title, draws, seconds=None):
    sizes, r_hats = az.ess(draws), az.rhat(draws)
    scarcest = min(draws, key=lambda name: sizes[name].min())
    row = {"what": title, "smallest ESS": f"{float(sizes[scarcest].min()):.0f} ({scarcest})"}
    row["largest R-hat"] = f"{max(float(r_hats[name].max()) for name in draws):.3f}"
    if seconds:
        row |= {"CPU s": f"{seconds:.0f}", "ESS/s": f"{float(sizes[scarcest].min()) / seconds:.3g}"}
    return row


def components():
    train, _ = protocol.load("college")
    post, seconds = timed(lambda: cp.gibbs(cp.models.np_hp, train, progress_bar=False))
    rows = [diagnostics(f"`{name}`", post.derived[[name]]) for name in TOTALS]
    print_table([*rows, diagnostics("all sites", post.sites, seconds)])


def svi(rates=(0.03, 0.1), steps=1500, stride=300):
    """SVI is scored on the test events as it goes, and only its best moment counts."""
    train, test = protocol.load("email")
    model, rows = cp.models.np_hp, []
    fit, seconds = timed(lambda: cp.vi(model, train, progress_bar=False))
    results = {"`vi`": (fit.log_likelihood(test), seconds)}
    chain = {"num_chains": 1, "num_warmup": 150, "num_samples": 100, "progress_bar": False}
    post, seconds = timed(lambda: cp.gibbs(model, train, **chain))
    results["`gibbs`, one chain of 150 + 100"] = post.log_likelihood(test), seconds
    for rate in rates:
        guide = AutoNormal(model, init_loc_fn=numpyro.infer.init_to_median)
        runner = SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO())
        state, spent = timed(partial(runner.init, jax.random.PRNGKey(0), train))
        update, trace = jax.jit(lambda state, run=runner: run.update(state, train)[0]), []
        for _ in range(steps // stride):
            began = time.process_time()
            for _ in range(stride):
                state = update(state)
            spent += jax.block_until_ready(state) and time.process_time() - began
            result = SVIRunResult(runner.get_params(state), state, np.zeros(stride))
            fitted = cp.to_fit(runner, result, train, num_samples=64)
            trace.append((fitted.log_likelihood(test), spent))
        results[f"SVI, Adam {rate}"] = max(trace)
    for name, (score, spent) in results.items():
        rows.append(
            {"method": name, "held-out": f"{score / len(test):.3f}", "CPU s": f"{spent:.0f}"}
        )
    print_table(rows)


if __name__ == "__main__":
    one_core()
    numpyro.enable_x64()
    warnings.simplefilter("ignore", cp.ConvergenceWarning)
    for part in sys.argv[1:] or ["components", "svi"]:
        {"components": components, "svi": svi}[part]()
