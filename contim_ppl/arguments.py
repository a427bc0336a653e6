"""Checks on arguments that many functions share."""

import numpy as np


def check_counts(least: int = 1, **counts: int) -> None:
    """Raise ValueError unless each is a whole number of at least `least`."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise ValueError(f"{name}={count!r} must be a whole number, at least {least}.")
