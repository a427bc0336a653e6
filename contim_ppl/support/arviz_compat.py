"""The one place that knows how ArviZ 0.x and 1.x differ."""

from importlib.metadata import version
from typing import Any

import xarray as xr


def is_arviz_1() -> bool:
    """Whether the installed ArviZ is 1.0 or later."""
    return not version("arviz").startswith("0.")


def to_arviz(tree: xr.DataTree) -> Any:
    """The tree as the installed ArviZ takes it: itself in 1.x, an InferenceData in 0.x."""
    if is_arviz_1():
        return tree
    import arviz

    return arviz.from_datatree(tree)
