"""The examples run, and the paper's synthetic study recovers its truth."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import contim_ppl as cp

EXAMPLES = Path(__file__).parents[2] / "examples"
BOTH_METHODS = ["vi", pytest.param("gibbs", marks=pytest.mark.slow)]
pytestmark = pytest.mark.filterwarnings("ignore::contim_ppl.fit.ConvergenceWarning")


@pytest.fixture
def study_class(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return runpy.run_path(str(EXAMPLES / "paper_synthetic.py"))["Study"]


def assert_background_is_recovered(scores):
    # A feature rests on some 100 events and a stretch of a curve on 250: errors of 10% and 6%.
    assert scores["curves error"] < 0.15
    assert scores["features error"] < 0.2
    assert min(scores["curves coverage"], scores["features coverage"]) > 0.55


@pytest.mark.slow
@pytest.mark.parametrize("method", ["vi", "gibbs"])
def test_curves_and_features_are_recovered(study_class, method):
    study = study_class(with_replies=False)
    assert_background_is_recovered(study.recovery(study.fit(method)))


@pytest.mark.parametrize("method", BOTH_METHODS)
def test_replies_and_their_parents_are_recovered(study_class, method):
    study = study_class(with_replies=True)
    fit = study.fit(method)
    scores = study.recovery(fit)
    assert_background_is_recovered(scores)
    assert scores["kernel error"] < 0.15
    assert abs(scores["branching ratio"] - 0.4) < 4 * scores["its sd"] < 0.1
    checks, best = study.checks(fit), study.checks(study.as_truth(fit))
    assert checks["causes right"] > best["causes right"] - 0.01
    assert min(checks["p, all events"], checks["p, by node"], checks["p, by pair"]) > 0.002


@pytest.mark.slow
def test_a_fit_without_replies_fails_its_residuals(study_class):
    fit = study_class(with_replies=True).fit("vi", cp.models.np_pp)
    assert fit.residuals(by="pair").p_value < 1e-10


@pytest.mark.slow
@pytest.mark.arviz
def test_the_quickstart_runs(tmp_path):
    command = [sys.executable, EXAMPLES / "quickstart.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.count("Held-out log-likelihood per event") == 2
    assert (tmp_path / "quickstart.png").stat().st_size > 10_000
