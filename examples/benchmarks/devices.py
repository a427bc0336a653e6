"""The pass over the events on JAX's default device, and a check of a fit's result on it.

Run it as it is and with JAX_PLATFORMS=cpu, and compare.
"""

import time

import jax
import numpy as np
from protocol import print_table
from synthetic import network

import contim_ppl as cp
from contim_ppl.inference.blocks.engine import Engine
from contim_ppl.support.arrays import numerics


def seconds(call, repeats=5):
    call()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - began) / repeats


def measure(model):
    small, large = network(20_000, 300), network(2_000_000, 10_000)
    row = {"device": jax.devices()[0].device_kind, "model": model.__name__}
    row["ELBO, 20,000 events"] = f"{cp.vi(model, small, progress_bar=False).elbo[-1]:.4f}"
    with numerics():
        engine = Engine.of(model, large, {})
        state = engine.state_at({})
        for name, rng in [("vi", None), ("gibbs", np.random.default_rng(0))]:
            spent = seconds(lambda rng=rng: engine.allocator.allocate(state, state.rate(), rng))
            row[f"{name} pass, million events/s"] = f"{len(large) / spent / 1e6:.1f}"
    return row


if __name__ == "__main__":
    print_table([measure(model) for model in (cp.models.np_hp, cp.models.relational)])
