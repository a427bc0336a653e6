"""This checkout beside another one, such as a release: `release.py FOLDER [sweeps mixing nuts vi]`.

Each figure comes from a new process on one core, through public names alone. A *first* process has
nothing compiled on disk, and a *later* one has what the first left there.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import protocol
from protocol import print_table, timed

import contim_ppl as cp

DRAWS = {"reality": 2000, "college6000": 1500}  # NUTS converges in so many


def events_of(name):
    if name != "college6000":
        return protocol.load(name)[0]
    whole = protocol.whole("college")
    return cp.EdgeEvents(whole.sender[:6000], whole.receiver[:6000], whole.time[:6000], unit="days")


def sweep_milliseconds(model, name, sweeps):
    """The difference between a long run and a short one, both compiled."""
    run = partial(cp.gibbs, getattr(cp.models, model), events_of(name), progress_bar=False)
    seconds = [
        timed(partial(run, num_chains=1, num_warmup=own, num_samples=4))[1]
        for own in (1, 1, 1 + sweeps)
    ]
    return 1e3 * (seconds[2] - seconds[1]) / sweeps


def vi_seconds(name, calls):
    run = partial(cp.vi, cp.models.relational, events_of(name), progress_bar=False)
    return [timed(run)[1] for _ in range(calls)]


def sampler(method, name, draws):
    """Of `np_hp` with one component: CPU seconds, and the sites' smallest ESS and largest R-hat."""
    events, model = events_of(name), partial(cp.models.np_hp, components=1)
    settings = {"num_chains": 1, "num_warmup": 500, "num_samples": draws, "progress_bar": False}

    def by_nuts():
        import jax
        import numpyro

        numpyro.enable_x64()
        mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **settings)
        mcmc.run(jax.random.key(0), events)
        return jax.block_until_ready(mcmc.get_samples(group_by_chain=True))

    sites, seconds = timed(
        by_nuts if method == "nuts" else lambda: cp.gibbs(model, events, **settings).sites
    )
    import arviz as az

    halves = {n: np.reshape(np.asarray(x), (2, -1, *x.shape[2:])) for n, x in sites.items()}
    sizes, r_hats = (f(az.convert_to_dataset(halves)).values() for f in (az.ess, az.rhat))
    return seconds, min(float(x.min()) for x in sizes), max(float(x.max()) for x in r_hats)


def measured(checkout, cache, function, *arguments):
    environment = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache}
    command = [sys.executable, __file__, "--measure", json.dumps([function.__name__, arguments])]
    return json.loads(subprocess.check_output(command, env=environment, cwd=checkout))


def compared(other, function, *arguments):
    """The other checkout's figure, and this one's in a first and in a later process."""
    with tempfile.TemporaryDirectory() as cache:
        checkouts = other, *[Path(__file__).parents[2]] * 2
        return [measured(checkout, cache, function, *arguments) for checkout in checkouts]


def sweeps(other):
    for model, name, number in [
        ("np_hp", "reality", 300),
        ("relational", "reality", 150),
        ("np_hp", "enron", 300),
        ("relational", "college", 40),
    ]:
        theirs, _, ours = compared(other, sweep_milliseconds, model, name, number)
        row = {"model": model, "data": name, "theirs, ms": f"{theirs:.1f}"}
        yield row | {"ours, ms": f"{ours:.1f}", "ratio": f"{theirs / ours:.1f}"}


def sampler_row(name, who, draws, seconds, size, r_hat):
    row = {"data": name, "sampler": who, "draws": draws, "CPU s": f"{seconds:.1f}"}
    return row | {"ESS": f"{size:.0f}", "R-hat": f"{r_hat:.3f}", "ESS/s": f"{size / seconds:.2f}"}


def mixing(other):
    for name in DRAWS:
        found = compared(other, sampler, "gibbs", name, 4000)
        for who, own in zip(["theirs", "ours, first", "ours, later"], found, strict=True):
            yield sampler_row(name, f"`gibbs`, {who}", 4000, *own)


def nuts(other):
    for name, draws in DRAWS.items():
        yield sampler_row(
            name, "NUTS, theirs", draws, *measured(other, "", sampler, "nuts", name, draws)
        )


def vi(other):
    for name, calls in [("reality", 2), ("mid", 2), ("college", 1), ("email", 1)]:
        for call, own in enumerate(zip(*compared(other, vi_seconds, name, calls), strict=True)):
            cells = [f"{own[0]:.2f}", *(f"{x:.2f} ({own[0] / x:.1f}×)" for x in own[1:])]
            columns = zip(["theirs", "ours, first", "ours, later"], cells, strict=True)
            yield {"data": name, "fit in its process": call + 1, **dict(columns)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "--measure":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        function, arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[function](*arguments)))
    else:
        for part in sys.argv[2:] or ["sweeps", "mixing", "nuts", "vi"]:
            print_table(list(globals()[part](Path(sys.argv[1]).resolve())))
