"""One curve's linear algebra and likelihood, for the compiled moves.

Results go to the last argument. `features` is Φᵀ, so that the long loops run along rows.
"""

import math

from contim_ppl.support.arrays import Array
from contim_ppl.support.compiling import inner


@inner
def factorise(features: Array, weight: Array, scales: Array, row: Array, factor: Array) -> float:
    """The lower Cholesky factor L of I + DΦᵀ·diag(weight)·ΦD. Returns log det L."""
    for i in range(len(scales)):
        for c in range(len(weight)):
            row[c] = features[i, c] * weight[c] * scales[i]
        for j in range(0, i + 1, 4):  # four sums at once share the loads of the row
            k, m, n = min(j + 1, i), min(j + 2, i), min(j + 3, i)
            first = second = third = fourth = 0.0
            for c in range(len(weight)):
                first += row[c] * features[j, c]
                second += row[c] * features[k, c]
                third += row[c] * features[m, c]
                fourth += row[c] * features[n, c]
            factor[i, j], factor[i, k] = first * scales[j], second * scales[k]
            factor[i, m], factor[i, n] = third * scales[m], fourth * scales[n]
    log_determinant = 0.0
    for j in range(len(scales)):
        for i in range(j, len(scales)):
            rest = factor[i, j]
            for k in range(j):
                rest -= factor[i, k] * factor[j, k]
            factor[i, j] = math.sqrt(1 + rest) if i == j else rest / factor[j, j]
        log_determinant += math.log(factor[j, j])
    return log_determinant


@inner
def solve_lower(factor: Array, x: Array) -> None:
    """x ← L⁻¹x."""
    for i in range(len(x)):
        rest = x[i]
        for k in range(i):
            rest -= factor[i, k] * x[k]
        x[i] = rest / factor[i, i]


@inner
def solve_upper(factor: Array, x: Array) -> None:
    """x ← L⁻ᵀx."""
    for i in range(len(x) - 1, -1, -1):
        own = x[i] = x[i] / factor[i, i]
        for k in range(i):
            x[k] -= factor[i, k] * own


@inner
def times_upper(factor: Array, u: Array, x: Array) -> None:
    """x = Lᵀu."""
    for i in range(len(u)):
        x[i] = 0.0
        for k in range(i + 1):
            x[k] += factor[i, k] * u[i]


@inner
def dot(first: Array, second: Array) -> float:
    """The inner product."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


@inner
def project(features: Array, scales: Array, values: Array, result: Array) -> None:
    """DΦᵀ·values."""
    for b in range(len(scales)):
        total = 0.0
        for c in range(len(values)):
            total += features[b, c] * values[c]
        result[b] = scales[b] * total


@inner
def heights(features: Array, level: Array, scales: Array, u: Array, height: Array) -> None:
    """σ(level + ΦDu)."""
    for c in range(len(level)):
        height[c] = level[c]
    for b in range(len(u)):
        weight = scales[b] * u[b]
        for c in range(len(level)):
            height[c] += weight * features[b, c]
    for c in range(len(level)):
        height[c] = 1 / (1 + math.exp(-height[c]))


@inner
def log_likelihood(count: Array, exposure: Array, multiplier: float, height: Array) -> float:
    """Σ count · log height − multiplier · exposure · height."""
    total = -multiplier * dot(exposure, height)
    for c in range(len(count)):
        if count[c]:
            total += count[c] * math.log(height[c])
    return total
