"""Fits leave what the process shares intact: NumPyro's handlers, BLAS and JAX's precision."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from small_fits import EVENTS, GAMMA, by_nuts, fit, observe, sample
from threadpoolctl import threadpool_info

import contim_ppl as cp
from contim_ppl.support.arrays import numerics

pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.ConvergenceWarning")


def test_fits_in_threads_are_those_of_one_thread():
    def model(events, components):
        time.sleep(0.01)  # lets the other thread in while this one's handlers are active
        cp.models.np_pp(events, components)

    def run(components):
        return fit(model, components=components).posterior

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, [1, 2]))
    assert all(own.equals(run(number)) for number, own in enumerate(together, 1))


def test_blas_gets_its_threads_back_when_the_last_fit_ends():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    entered, leave = threading.Event(), threading.Event()

    @numerics()
    def later():
        entered.set()
        leave.wait()
        return threads()

    with ThreadPoolExecutor(1) as pool:
        before = threads()
        with numerics():
            during = pool.submit(later)
            entered.wait()
        leave.set()
        assert during.result() <= {1}
        assert threads() == before


@pytest.mark.parametrize(
    "method",
    [
        fit,
        lambda model: cp.explain(model, EVENTS),
        pytest.param(lambda m: sample(m, num_warmup=0, num_samples=4), marks=pytest.mark.slow),
    ],
    ids=["vi", "explain", "gibbs"],
)
def test_a_programs_global_arrays_work_in_float32_afterwards(method):
    x, group = np.linspace(-1, 1, 10).reshape(5, 2), np.arange(5) % 2

    def model(events):
        slope = numpyro.sample("slope", dist.Normal().expand([2]))
        rates = numpyro.sample("rates", GAMMA.expand([2]))
        observe(events, cp.background(sender=jnp.exp(x @ slope) * rates[group]))

    method(model)
    assert (x @ jnp.ones(2)).dtype == np.float32
    assert (jnp.ones(5, int) + group).dtype == np.int32


def test_a_global_array_is_not_rounded_by_an_earlier_run_in_float32():
    joined = 1.7e9 + 10 * np.arange(5)  # all the same in float32

    def model(events):
        rate = numpyro.sample("rate", GAMMA)
        observe(events, cp.background(rate, sender=1 + (jnp.asarray(joined) - 1.7e9) / 40))

    mcmc = by_nuts(model)
    result = fit(model)
    first, last = (result.intensity(EVENTS, sender, 1, 5.0) for sender in (0, 4))
    assert last / first == pytest.approx(2)
    assert mcmc.get_samples()["rate"].dtype == np.float32
