"""`load`: reads a fit that `Fit.save` wrote."""

import os

from contim_ppl.fit import Fit
from contim_ppl.inspection.archive import read
from contim_ppl.stream_fit import StreamFit


def load(path: str | os.PathLike[str]) -> Fit:
    """Read a fit that `fit.save` wrote. It needs neither the model's source nor the data file.

    The file holds numbers and text alone, so loading it runs no code.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it is cut short, damaged, not a saved fit, or of a newer format.
    """
    return read(path, [Fit, StreamFit])
