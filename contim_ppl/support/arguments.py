"""Checks on arguments that many functions share."""

import numpy as np

_MOST_SIMULATIONS = 1_000_000


def check_counts(least: int = 1, **counts: int) -> None:
    """Raise ValueError unless each is a whole number of at least `least`."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < least:
            raise ValueError(f"{name}={count!r} must be a whole number, at least {least}.")


def check_simulations(**counts: int) -> None:
    """`check_counts` for how many whole sets of events are to be simulated."""
    check_counts(1, **counts)
    for name, count in counts.items():
        if count > _MOST_SIMULATIONS:
            raise ValueError(f"{name}={count:,} is over the limit of {_MOST_SIMULATIONS:,}.")
