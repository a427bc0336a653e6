"""Times every public feature, cold and warm, on simulated networks of three shapes.

Each feature runs twice in a new process on one core. "cold" is the first call, with the imports and
compilation that it needs, and "warm" is the second, which a call of over 20 s goes without. "GB" is
the process's peak memory, inputs included. Chains are 20 + 20 sweeps long, and the predictive check
simulates twice.

    python examples/benchmarks/features.py --sizes small --shapes ties --features vi forecast
"""

import argparse
import io
import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
from fresh import fresh, one_core
from numpyro.infer.util import log_density
from protocol import print_table, timed
from synthetic import network

import contim_ppl as cp

DAY, LONG_CALL = 86_400.0, 20.0
SIZES = {"small": 5_000, "large": 200_000}
SHAPES = {
    "busy": lambda events: network(events, 10),
    "sparse": lambda events: network(events, events // 2),
    "ties": lambda events: network(events, events // 50, resolution=DAY),
}


class Inputs:
    """What a feature starts from. Each is read only if the feature asks for it."""

    def __init__(self, folder, model):
        self.csv, self.saved = folder / "events.csv", folder / "fit.nc"
        self._model = model

    @property
    def model(self):
        return getattr(cp.models, self._model)

    def events(self):
        return cp.read_edges(self.csv, unit="s")

    def train(self):
        return self.events().split(0.9)[0]

    def test(self):
        return self.events().split(0.9)[1]

    def fit(self):
        return cp.load(self.saved)

    def week(self):
        """The events, and the week after training."""
        test = self.test()
        return test, test.start, test.start + 7 * DAY

    def streams(self):
        events = self.events()
        return cp.EventStreams(events.source % 10, events.time, unit="s")


def vi(model, events):
    return cp.vi(model, events, progress_bar=False)


def gibbs(model, events):
    return cp.gibbs(model, events, num_chains=1, num_warmup=20, num_samples=20, progress_bar=False)


def counts(model, events):
    from contim_ppl.inference.blocks.engine import Engine
    from contim_ppl.support.arrays import numerics

    with numerics():
        return Engine.of(model, events, {})


def density(inputs, transform):
    jax.config.update("jax_enable_x64", True)
    fit = inputs.fit()
    draw = {name: np.asarray(site[0, 0], float) for name, site in fit.sites.items()}
    call = jax.jit(transform(lambda sites: log_density(inputs.model, (fit.events,), {}, sites)[0]))
    return lambda: jax.block_until_ready(call(draw))


def forecast(fit, *week):
    return fit.forecast(*week).top(20)


def nphc(streams):
    return cp.nphc(streams)  # named here, so that its import is timed


def plots(fit):
    for plot in (fit.plot_background, fit.plot_kernels, fit.plot_nodes, fit.plot_background_share):
        plot().figure.savefig(io.BytesIO())


# Each loads its inputs, and returns the call to time.
FEATURES = {
    "read": lambda x: x.events,
    "counts": lambda x: partial(counts, x.model, x.train()),
    "vi": lambda x: partial(vi, x.model, x.train()),
    "gibbs": lambda x: partial(gibbs, x.model, x.train()),
    "log_prob": lambda x: density(x, lambda function: function),
    "gradient": lambda x: density(x, jax.grad),
    "score": lambda x: partial(x.fit().log_likelihood, x.test()),
    "forecast": lambda x: partial(forecast, x.fit(), *x.week()),
    "simulate": lambda x: partial(x.fit().simulate, *x.week()),
    "compare": lambda x: partial(cp.compare, {"fit": x.fit()}, x.test()),
    "summary": lambda x: x.fit().summary,
    "attribution": lambda x: x.fit().attribution,
    "surprise": lambda x: partial(x.fit().surprise, x.test()),
    "residuals": lambda x: partial(x.fit().residuals, by="node"),
    "check": lambda x: partial(x.fit().predictive_check, x.test(), num_draws=2, progress_bar=False),
    "pointwise": lambda x: x.fit().pointwise_log_likelihood,
    "plots": lambda x: partial(plots, x.fit()),
    "save": lambda x: partial(x.fit().save, x.saved.with_name("copy.nc")),
    "load": lambda x: x.fit,
    "nphc": lambda x: partial(nphc, x.streams()),
}


def prepare(inputs, shape, size):
    warnings.simplefilter("ignore")
    SHAPES[shape](SIZES[size]).to_frame().to_csv(inputs.csv, index=False)
    vi(inputs.model, inputs.train()).save(inputs.saved)
    return repr(inputs.events())


def measure(inputs, feature):
    warnings.simplefilter("ignore")  # short chains and the like; the cost is the same
    call = FEATURES[feature](inputs)
    try:
        cold = timed(call)[1]
        return f"{cold:.2f} / " + (f"{timed(call)[1]:.2f}" if cold < LONG_CALL else "-")
    except (cp.ExplosionError, MemoryError) as error:
        return type(error).__name__


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, choices in {"sizes": SIZES, "shapes": SHAPES, "features": FEATURES}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--model", choices=["relational", "np_hp"], default="relational")
    arguments = parser.parse_args()
    one_core()
    os.environ["MPLBACKEND"] = "agg"
    for size in arguments.sizes:
        rows = {name: {f"{size}: cold / warm CPU s (GB)": name} for name in arguments.features}
        for shape in arguments.shapes:
            with tempfile.TemporaryDirectory() as folder:
                inputs = Inputs(Path(folder), arguments.model)
                print(f"{size}, {shape}: {fresh(prepare, inputs, shape, size)[0]}\n", flush=True)
                for feature, row in rows.items():
                    row[shape] = "{} ({:.1f})".format(*fresh(measure, inputs, feature))
                    print(feature, row[shape], file=sys.stderr)  # a large run takes long
        print_table(list(rows.values()))


if __name__ == "__main__":
    main()
