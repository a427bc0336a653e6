"""The methods of a fit that forecast."""

from contim_ppl.posterior import Posterior


class Forecasts(Posterior):
    """The methods of a fit that forecast."""
