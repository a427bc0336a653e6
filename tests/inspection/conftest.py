import warnings

import numpy as np
import pytest

import contim_ppl as cp


@pytest.fixture(scope="session")
def two_teams():
    """Teams of 6 and 4 nodes, whose events get 0.4 replies each with a median lag of 2 hours."""
    window = cp.EdgeEvents.empty(10, "2024-01-01", "2024-01-31")
    lags, teams = cp.clocks.log_lag(window), np.repeat(np.eye(2), [6, 4], axis=0) + 0.02
    kernel = cp.Curve(lags, lags.size * np.diff(lags.edges / (lags.edges + 2 / 24)))
    terms = [
        cp.background(0.4, sender=teams, receiver=teams),
        cp.excitation(cp.relations.REPLY, 0.4, kernel),
    ]
    return cp.EdgeProcess(window, terms).simulate(seed=0)


@pytest.fixture(scope="session")
def variational(two_teams):
    return cp.vi(cp.models.np_hp, two_teams, components=2, num_samples=100, progress_bar=False)


@pytest.fixture(scope="session")
def sampled(two_teams):
    options = {"num_chains": 2, "num_warmup": 20, "num_samples": 30, "progress_bar": False}
    with warnings.catch_warnings(action="ignore", category=cp.ConvergenceWarning):
        return cp.gibbs(cp.models.np_hp, two_teams, components=2, **options)
