"""Whole sweeps keep the joint distribution of sites and events, and broken ones do not."""

import numpy as np
import pytest
from invariance import Geweke, failures
from sampler_programs import (
    NETWORKS,
    PAPER_MODELS,
    every_term,
    labels_and_more,
    shared_sites,
    tiny_events,
)

import contim_ppl as cp
from contim_ppl.inference.blocks.allocation import LabelAllocator
from contim_ppl.inference.blocks.gamma import GammaBlock
from contim_ppl.inference.blocks.sigmoid_gp import CurveBlock

QUICK, THOROUGH = 200, 1000


def paper_model(name, size):
    return Geweke(getattr(cp.models, name), tiny_events(14), size, components=2)


def assert_invariant(geweke, sweeps, **settings):
    before, after = geweke.run(sweeps, **settings)
    assert not failures(before, after)
    for name in geweke.sites:  # standing still would pass too
        assert np.mean(before[name] != after[name]) > 0.5, name


def count_one_more(patch):
    count = GammaBlock.count
    patch.setattr(GammaBlock, "count", lambda self, counts: count(self, counts) + 1)


def forget_the_thinned_events(patch):
    draw = CurveBlock.draw_given_marks

    def unexposed(self, state, own, data, *rest):
        return draw(self, state, own, data._replace(exposure=0 * data.exposure), *rest)

    patch.setattr(CurveBlock, "draw_given_marks", unexposed)
    # The ridge moves would repair the damage.
    patch.setattr(CurveBlock, "move_along_ridge", lambda *given: (given[2], np.ones(1)))


def forget_what_labels_cost(patch):
    half = LabelAllocator._half

    def careless(self, way, rate, kernels, labels, log_tilt, rng):
        return half(self, way, rate, kernels, labels, 0 * log_tilt, rng)

    patch.setattr(LabelAllocator, "_half", careless)


def count_a_tenth_more(patch):
    count = GammaBlock.count
    patch.setattr(GammaBlock, "count", lambda self, counts: count(self, counts) * 1.1)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("np_pp", forget_the_thinned_events),
        ("np_hp", count_one_more),
        ("np_hp_c", count_one_more),
        ("constant_background", count_one_more),
    ],
)
def test_a_paper_model_passes_until_an_update_is_broken(name, fault, monkeypatch):
    geweke = paper_model(name, QUICK)
    assert_invariant(geweke, sweeps=1)
    fault(monkeypatch)
    assert failures(*geweke.run(1))


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_MODELS)
def test_a_paper_model_passes_thoroughly_and_small_faults_show(name, monkeypatch):
    geweke = paper_model(name, THOROUGH)
    assert_invariant(geweke, sweeps=2)
    is_labelled = geweke.cases[0][1].labels is not None
    (forget_what_labels_cost if is_labelled else count_a_tenth_more)(monkeypatch)
    assert failures(*geweke.run(1))


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_every_term_passes_until_an_update_is_broken(network, monkeypatch):
    geweke = Geweke(every_term, tiny_events(start=1, **NETWORKS[network]), 400)
    assert_invariant(geweke, sweeps=2)
    count_one_more(monkeypatch)
    assert failures(*geweke.run(1, size=150))


@pytest.mark.slow
@pytest.mark.parametrize("model", [shared_sites, labels_and_more])
def test_other_conjugate_programs_pass(model):
    events = tiny_events(start=2, **NETWORKS["presence and gaps"])
    assert_invariant(Geweke(model, events, 600), sweeps=2)


@pytest.mark.slow
def test_plain_gibbs_passes():
    assert_invariant(paper_model("np_hp", 600), sweeps=2, ridge_moves=False)
