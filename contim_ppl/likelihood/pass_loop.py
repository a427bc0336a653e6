"""The compiled loop of the pass, over chunks of points that are stored column by column.

A *cause* is one component of a term, one way round. All factors lie in one array of `values`, and
their counts in a like array. A cause has five rows of three numbers:

0-3. Lookups of its sender, receiver, pair and cell: (column of indices, offset, stride). Each
     multiplies its rate by values[offset + stride·index], unless the column is `UNUSED`.
4.   (column of partner shares, first column of lag counts, number of lag cells). An excitation's
     kernel is Σ lag count × height, and its heights start at the offset of row 3.
"""

import math

from contim_ppl.support.arrays import Array
from contim_ppl.support.compiling import compiled_in_place, inner

CHUNK, UNUSED = 256, -1  # so many points' rates stay in the cache


@inner
def _add_kernel(heights: Array, parents: Array, rate: Array) -> None:
    """rate += heights @ parents. Four cells at a time share the loads and stores of the rate."""
    for cell in range(0, len(parents) - 3, 4):
        a, b, c, d = heights[cell], heights[cell + 1], heights[cell + 2], heights[cell + 3]
        w, x, y, z = parents[cell], parents[cell + 1], parents[cell + 2], parents[cell + 3]
        for p in range(len(rate)):
            rate[p] += a * w[p] + b * x[p] + c * y[p] + d * z[p]
    for cell in range(len(parents) // 4 * 4, len(parents)):
        for p in range(len(rate)):
            rate[p] += heights[cell] * parents[cell, p]


@inner
def _count_cells(heights: Array, parents: Array, weight: Array, counts: Array) -> None:
    """counts += heights × (parents @ weight), likewise."""
    for cell in range(0, len(parents) - 3, 4):
        a = b = c = d = 0.0
        w, x, y, z = parents[cell], parents[cell + 1], parents[cell + 2], parents[cell + 3]
        for p in range(len(weight)):
            own = weight[p]
            a, b, c, d = a + own * w[p], b + own * x[p], c + own * y[p], d + own * z[p]
        for place, met in enumerate((a, b, c, d), cell):
            counts[place] += heights[place] * met
    for cell in range(len(parents) // 4 * 4, len(parents)):
        for p in range(len(weight)):
            counts[cell] += heights[cell] * weight[p] * parents[cell, p]


@compiled_in_place
def allocate(
    causes: Array,
    indices: Array,
    partner_shares: Array,
    lags: Array,
    size: int,
    values: Array,
    uniform: Array,
    boost: Array,
    outside: Array,
    scratch: Array,
    counts: Array,
    shares: Array,
) -> float:
    """Add to the counts, and return Σ log rate. `uniform`, `boost` and `outside` may be empty."""
    log_sum, last = 0.0, len(causes)
    weights, rates, total = scratch[0], scratch[1], scratch[1, last]
    for chunk in range(len(indices)):
        start = chunk * CHUNK
        length = min(CHUNK, size - start)
        for p in range(length):
            total[p] = outside[start + p] if len(outside) else 0.0
        for q in range(last):
            weight, rate, heights = weights[q], rates[q], causes[q, 3, 1]
            share, lag, cells = causes[q, 4, 0], causes[q, 4, 1], causes[q, 4, 2]
            for p in range(CHUNK):
                weight[p] = 1.0 if share == UNUSED else partner_shares[chunk, share, p]
                rate[p] = 0.0 if cells else 1.0
            for p in range(length if len(boost) else 0):
                weight[p] *= boost[start + p, q]
            for slot in range(4):
                if causes[q, slot, 0] != UNUSED:
                    index, stride = indices[chunk, causes[q, slot, 0]], causes[q, slot, 2]
                    table = values[causes[q, slot, 1] :]
                    for p in range(length):
                        weight[p] *= table[stride * index[p]]
            _add_kernel(values[heights:], lags[chunk][lag : lag + cells], rate)
            for p in range(length):
                rate[p] *= weight[p]
                total[p] += rate[p]
        for p in range(length):
            log_sum += math.log(total[p])

        for p in range(length if len(uniform) else 0):
            # What is left of the uniform variable after the cause picks the lag cell.
            left, q = uniform[start + p] * total[p], 0
            for cause in range(last):
                q = cause if rates[cause, p] > 0 else q
                if left <= rates[cause, p]:
                    break
                left -= rates[cause, p]
            else:
                q = last if len(outside) and outside[start + p] > 0 else q
            if len(shares):
                shares[start + p, q] = 1.0
            if q < last:
                for slot in range(4):
                    if causes[q, slot, 0] != UNUSED:
                        own = indices[chunk, causes[q, slot, 0], p]
                        counts[causes[q, slot, 1] + causes[q, slot, 2] * own] += 1.0
                drawn = UNUSED
                for cell in range(causes[q, 4, 2]):
                    mass = values[causes[q, 3, 1] + cell] * lags[chunk, causes[q, 4, 1] + cell, p]
                    drawn = cell if mass > 0 and left > 0 else drawn
                    left -= mass * weights[q, p]
                if drawn != UNUSED:
                    counts[causes[q, 3, 1] + drawn] += 1.0

        for q in range(0 if len(uniform) else last):
            weight, rate, heights = weights[q], rates[q], causes[q, 3, 1]
            for p in range(CHUNK):
                inverse = 1 / total[p] if p < length else 0.0
                weight[p], rate[p] = weight[p] * inverse, rate[p] * inverse
            for p in range(length if len(shares) else 0):
                shares[start + p, q] = rate[p]
                shares[start + p, last] = outside[start + p] / total[p]
            for slot in range(4):
                if causes[q, slot, 0] != UNUSED:
                    index, stride = indices[chunk, causes[q, slot, 0]], causes[q, slot, 2]
                    table = counts[causes[q, slot, 1] :]
                    for p in range(length):
                        table[stride * index[p]] += rate[p]
            lag, cells = causes[q, 4, 1], causes[q, 4, 2]
            _count_cells(values[heights:], lags[chunk][lag : lag + cells], weight, counts[heights:])
    return log_sum
