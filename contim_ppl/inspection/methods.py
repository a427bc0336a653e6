"""The methods of a fit that explain, check, plot and save it."""

from contim_ppl.posterior import Posterior


class Inspection(Posterior):
    """The methods of a fit that explain, check, plot and save it."""
