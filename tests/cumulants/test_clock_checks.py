from types import SimpleNamespace

import numpy as np
import pytest
from hawkes_oracles import CHAIN, exponential_em

import contim_ppl as cp


@pytest.fixture(scope="module")
def streams():
    return cp.simulate_hawkes(CHAIN, 0.02, 2e5, seed=4)


@pytest.mark.parametrize("late", [[0, 0, 0], [0.4, 0, -0.7], [-30, 0, 500]])
def test_offsets_are_found_to_a_small_share_of_the_kernel(streams, late):
    found = cp.clock_offsets(cp.translate(streams, offset=late))
    np.testing.assert_allclose(found.offsets, late, atol=0.05)
    assert not found.group.any()


def test_removing_offsets_mends_the_likelihood(streams):
    skewed = cp.translate(streams, offset=[3, 0, -2])
    mended = cp.clock_offsets(skewed).remove(skewed)
    assert np.abs(exponential_em(skewed).excitation - CHAIN).max() > 0.2
    assert np.abs(exponential_em(mended).excitation - CHAIN).max() < 0.04
    assert (mended.start, mended.end) == pytest.approx((2, 2e5 - 3), abs=0.1)


def test_offsets_on_a_coarse_clock(streams):
    ticks = (streams.time * 4).astype(int) + np.array([-41, 0, 17])[streams.stream]
    found = cp.clock_offsets(cp.EventStreams(streams.stream, ticks))
    np.testing.assert_allclose(found.offsets, [-41, 0, 17], atol=1)


def test_a_stream_with_no_link_has_no_offset():
    streams = cp.simulate_hawkes(np.pad(CHAIN, (0, 1)), 0.02, 1e5)
    with pytest.warns(cp.DataWarning, match="Streams 3 show no clear link"):
        found = cp.clock_offsets(cp.translate(streams, offset=[5, 0, -5, 9]))
    np.testing.assert_allclose(found.offsets, [5, 0, -5, 0], atol=0.1)


@pytest.mark.parametrize(
    ("noise", "is_noisy"), [({}, False), ({"sd": 1.5}, True), ({"offset": [0, 0, -2]}, True)]
)
def test_check_tells_noisy_timestamps_from_clean_ones(streams, noise, is_noisy):
    observed = cp.translate(streams, **noise)
    check = cp.check_timestamps(observed, exponential_em(observed))
    assert check.suspect is is_noisy
    assert ("look noisy" in str(check)) is is_noisy


def test_check_refuses_a_fit_of_something_else(streams):
    with pytest.raises(TypeError, match="excitation_sd"):
        cp.check_timestamps(streams, CHAIN)
    with pytest.raises(ValueError, match="3 streams"):
        cp.check_timestamps(streams, SimpleNamespace(excitation=[[0]], excitation_sd=[[1]]))


@pytest.mark.slow
def test_check_seldom_raises_a_false_alarm():
    alarms = 0
    for seed in range(100):
        streams = cp.simulate_hawkes(CHAIN, 0.02, 1e5, seed=seed)
        alarms += cp.check_timestamps(streams, exponential_em(streams)).suspect
    assert alarms <= 10  # above the nominal 1%: on 11,000 events nphc now and then reverses a chain
