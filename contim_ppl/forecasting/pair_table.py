"""A number for every ordered pair of nodes, held as low rank plus sparse and never as N × N."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

_PAIRS_AT_ONCE = 1 << 17
_SPARSEST, _MOST_IN_ROWS = 16, 1 << 22  # when whole rows are made, by a matrix product
_TIE = 1 + 1e-9  # bounds and values round differently, and ties must not be searched

Allowed = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class PairTable:
    """The value of the pair (i, j) is left[i] · right[j] + listed[i, j].

    Attributes:
        left: Non-negative, shape (N, rank). So is `right`.
        listed: Sparse, with an empty diagonal.
    """

    left: np.ndarray
    right: np.ndarray
    listed: sparse.csr_array

    @classmethod
    def low_rank(cls, left: np.ndarray, right: np.ndarray) -> "PairTable":
        """A table with nothing listed."""
        return cls(left, right, sparse.csr_array((len(left), len(left))))

    @classmethod
    def of_pairs(cls, size: int, i: np.ndarray, j: np.ndarray, values: np.ndarray) -> "PairTable":
        """A table of some pairs alone. The values of a repeated pair add up."""
        none, index = np.empty((size, 0)), (i.astype(np.int32), j.astype(np.int32))
        return cls(none, none, sparse.csr_array((values, index), shape=(size, size)))

    @classmethod
    def total(cls, tables: Sequence["PairTable"]) -> "PairTable":
        """The sum of one or more tables."""
        first, *others = sorted((table.listed for table in tables), key=lambda part: part.nnz)
        left, right = np.hstack([t.left for t in tables]), np.hstack([t.right for t in tables])
        return cls(left, right, sum(others, first))

    def flipped(self) -> "PairTable":
        """The transpose."""
        return PairTable(self.right, self.left, self.listed.T.tocsr())

    def times(self, by_row: np.ndarray | float) -> "PairTable":
        """The table with each row multiplied by a number."""
        by_row, listed = np.broadcast_to(by_row, len(self.left)), self.listed
        values = listed.data * np.repeat(by_row, np.diff(listed.indptr))
        listed = sparse.csr_array((values, listed.indices, listed.indptr), shape=listed.shape)
        return PairTable(self.left * by_row[:, None], self.right, listed)

    def at(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """The values of some pairs, given as flat arrays."""
        is_asked = np.bincount(i, minlength=len(self.left)) > 0
        if np.count_nonzero(is_asked) * len(self.left) < min(_SPARSEST * len(i), _MOST_IN_ROWS):
            rows = self.left[is_asked] @ self.right.T + self.listed[is_asked].toarray()
            return np.maximum(rows[np.cumsum(is_asked)[i] - 1, j], 0)
        values = np.empty(len(i))
        self.listed.sum_duplicates()  # sorted rows are searched, not scanned
        for start in range(0, len(i), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            left, right = self.left.take(i[part], axis=0), self.right.take(j[part], axis=0)
            values[part] = np.einsum("pr,pr->p", left, right)
            if self.listed.nnz:
                values[part] += self.listed[i[part], j[part]]
        return np.maximum(values, 0)

    def margins(self) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the rows and of the columns, without the diagonal."""
        diagonal = np.einsum("nr,nr->n", self.left, self.right)
        rows = self.left @ self.right.sum(axis=0) + self.listed.sum(axis=1)
        columns = self.right @ self.left.sum(axis=0) + self.listed.sum(axis=0)
        return np.maximum(rows - diagonal, 0), np.maximum(columns - diagonal, 0)

    def largest(self, n: int, allowed: Allowed) -> tuple[np.ndarray, np.ndarray]:
        """The n allowed pairs with the largest positive values, in falling order.

        The search is exact. It skips the pairs whose bound is below the n-th best so far.
        """
        best = _Best(self, n, allowed)
        row_bound = self.left @ self.right.max(axis=0)
        column_bound = self.right @ self.left.max(axis=0)
        listed = self.listed
        for start in range(0, listed.nnz, _PAIRS_AT_ONCE):
            entry = np.arange(start, min(start + _PAIRS_AT_ONCE, listed.nnz))
            i, j = np.searchsorted(listed.indptr, entry, "right") - 1, listed.indices[entry]
            bound = listed.data[entry] + np.minimum(row_bound[i], column_bound[j])
            best.offer(i[bound > best.lowest], j[bound > best.lowest])

        rows, columns = (np.argsort(-b, kind="stable") for b in (row_bound, column_bound))
        while len(rows) and row_bound[rows[0]] > best.lowest:
            columns = columns[column_bound[columns] > best.lowest]
            block, rows = np.split(rows, [8 * _PAIRS_AT_ONCE // max(len(columns), 1) + 1])
            left, right = self.left[block], self.right[columns]
            is_near = right @ left.max(axis=0) > best.lowest
            i, j = np.nonzero(left @ right[is_near].T > best.lowest)
            best.offer(block[i], columns[is_near][j])
        return np.divmod(best.keys, len(self.left))


class _Best:
    """The best pairs so far, and the value that another must pass."""

    def __init__(self, table: PairTable, n: int, allowed: Allowed) -> None:
        self._table, self._n, self._allowed = table, n, allowed
        self.keys, self._values, self.lowest = np.empty(0, np.int64), np.empty(0), 0.0

    def offer(self, i: np.ndarray, j: np.ndarray) -> None:
        values = self._table.at(i, j)
        rows = np.flatnonzero(values > self.lowest)
        rows = rows[self._allowed(i[rows], j[rows])]
        keys = np.append(self.keys, i[rows].astype(np.int64) * len(self._table.left) + j[rows])
        keys, first = np.unique(keys, return_index=True)
        values = np.append(self._values, values[rows])[first]
        order = np.argsort(-values, kind="stable")[: self._n]
        self.keys, self._values = keys[order], values[order]
        if len(order) == self._n:
            self.lowest = self._values[-1] * _TIE
