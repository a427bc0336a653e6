"""Checks of the parameters that the simulator and the theory share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from contim_ppl.data.names import values_by_name


def stable_excitation(excitation: Any) -> np.ndarray:
    """The matrix as float64, if a stationary process has it."""
    matrix = np.atleast_2d(np.asarray(excitation, dtype=float))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"excitation must be a square matrix, not of shape {matrix.shape}.")
    if not (np.isfinite(matrix) & (matrix >= 0)).all():
        raise ValueError("excitation must be finite and non-negative; inhibition is not modelled.")
    if min(matrix.sum(axis=0).max(), matrix.sum(axis=1).max()) >= 1 - 1e-9:
        radius = np.abs(np.linalg.eigvals(matrix)).max()
        if radius >= 1 - 1e-9:
            raise ValueError(
                f"The process is explosive: excitation has spectral radius {radius:.4g}. "
                "Scale it so that the radius is below 1."
            )
    return matrix


def numbers_per_stream(values: Any, names: np.ndarray, name: str, signed: bool = False) -> Any:
    """One finite number per stream, from one for all, a list, or a dict or series by label."""
    if isinstance(values, Mapping) or hasattr(values, "reindex"):
        values = values_by_name(names, values, "stream")
    array = np.asarray(values, dtype=float)
    if array.shape not in ((), (len(names),)):
        raise ValueError(f"{name} has shape {array.shape}. Give one number, or {len(names)}.")
    if not np.isfinite(array).all() or not (signed or (array >= 0).all()):
        raise ValueError(f"{name} must be finite{'' if signed else ' and non-negative'}.")
    return np.broadcast_to(array, len(names))


def stationary_rate(excitation: np.ndarray, baseline: Any) -> np.ndarray:
    """The mean rate of each stream, (I - G)⁻¹ μ."""
    d = len(excitation)
    baseline = numbers_per_stream(baseline, np.arange(d), "baseline")
    return np.linalg.solve(np.eye(d) - excitation, baseline)


def laws(values: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """An object array of distributions, from one for all or a (nested) list of them."""
    array = np.array(values, dtype=object)
    if array.shape not in ((), shape):
        raise ValueError(f"{name} has shape {array.shape}. Give one distribution, or {shape}.")
    return np.broadcast_to(array, shape)


def decay_rates(decay: Any, kernel: Any, d: int) -> np.ndarray:
    """The d×d rates of exponential kernels; they are 1 unless given."""
    if decay is not None and kernel is not None:
        raise ValueError("Give decay for exponential kernels or kernel for others, not both.")
    rates = np.asarray(1.0 if decay is None else decay, dtype=float)
    if rates.shape not in ((), (d, d)) or not (np.isfinite(rates) & (rates > 0)).all():
        raise ValueError(f"decay must be one positive number, or a {d}×{d} matrix of them.")
    return np.broadcast_to(rates, (d, d))
