"""Wording shared by the errors and warnings about a user's data."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

_PACKAGE = str(Path(__file__).parents[1])


class DataWarning(UserWarning):
    """Some rows were set aside, or the data look unlike what the models assume."""


class RowError(ValueError):
    """A fault in particular rows; a file's reader renumbers them as the file does.

    Args:
        template: The message, with `{rows}` where the row numbers go.
        rows: Positions of the faulty rows, from zero.
    """

    def __init__(self, template: str, rows: np.ndarray) -> None:
        super().__init__(template, rows)
        self.template, self.rows = template, rows

    def numbered(self, noun: str, remark: str = "") -> str:
        """The message, with the rows called `noun`."""
        plural = "s" if len(self.rows) > 1 else ""
        return self.template.replace("{rows}", f"{noun}{plural} {some(self.rows)}{remark}", 1)

    def __str__(self) -> str:
        return self.numbered("row", " (counting from 0)")


def some(values: Sequence | np.ndarray, limit: int = 5) -> str:
    """List the first few values and count the rest."""
    shown = ", ".join(repr(v.item() if isinstance(v, np.generic) else v) for v in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def counted(number: int, noun: str) -> str:
    """Write "1 event" or "2,000 events"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def warn(message: str) -> None:
    """Issue a `DataWarning` that points at the user's own line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, DataWarning, stacklevel=level)
