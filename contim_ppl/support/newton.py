"""Newton's method, on many independent problems at once."""

from collections.abc import Callable

import numpy as np

_LENGTHS = np.array([0.0, 0.25, 1.0])
_LONGEST_STEP = 0.7  # for one number, which is always a log


def newton_step(
    objective: Callable[[np.ndarray], np.ndarray],
    point: np.ndarray,
    value: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
) -> np.ndarray:
    """point + t·curvature⁻¹·gradient, where t is the best of 0, ¼ and 1 for each problem.

    Args:
        objective: What is maximised, for points with one more leading axis.
        point: Shape (problems,) or (problems, size).
        value: The objective there, shape (problems,).
        gradient: Of the objective, in the point's shape.
        curvature: Minus the Hessian or a stand-in, shape (problems,) or (problems, size, size).
    """
    if curvature.ndim == 1:
        step = gradient / np.maximum(curvature, np.abs(gradient) / _LONGEST_STEP + 1e-9)
    else:
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
    values = np.concatenate([[value], objective(point + np.multiply.outer(_LENGTHS[1:], step))])
    return point + (_LENGTHS[np.fmax(values, -np.inf).argmax(axis=0)] * step.T).T
