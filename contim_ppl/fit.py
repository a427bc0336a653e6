"""The result of fitting a model."""

from contim_ppl.forecasting.methods import Forecasts
from contim_ppl.inspection.methods import Inspection


class ConvergenceWarning(UserWarning):
    """A fit stopped before it settled, or its chains disagree."""


class Fit(Forecasts, Inspection):
    """A posterior with everything that can be asked of it. `Posterior` lists what it holds."""
