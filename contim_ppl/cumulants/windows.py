"""Centred counts x and their five-bin moving sums y, in equal blocks of time.

The binned cumulants are sums of x·y and of x·y·y. Bins whose window reaches past their realization
are left out, so the edges of the record cause no bias.
"""

from collections.abc import Iterator

import numpy as np

from contim_ppl.cumulants.record import Binned, column_sums

WINDOW_BINS = 5
_MARGIN = WINDOW_BINS // 2
_MAX_BLOCKS = 200
_MIN_BLOCK_BINS = 30
_CHUNK_CELLS = 40_000  # small enough for the processor's cache


class Windows:
    """A binned record, ready to be summed in any basis.

    Attributes:
        rate: Each stream's rate, [d]. Half an event stands in for a stream that has none.
        time: The time that each block covers, [blocks].
        length: The length of the window, 2H.
    """

    def __init__(self, binned: Binned) -> None:
        counts, inside = binned.counts, binned.interior(_MARGIN)
        bins, d = counts.shape
        self.length = WINDOW_BINS * binned.width
        if not inside.any():
            raise ValueError(
                f"No realization is as long as the window of {self.length:g}. "
                "Use a smaller bandwidth, or a longer record."
            )
        size = max(_MIN_BLOCK_BINS, -(-bins // _MAX_BLOCKS))
        self.inside = np.pad(inside, (0, -bins % size)).reshape(-1, size)
        self.time = self.inside.sum(axis=1) * binned.width
        self.total = column_sums(counts) - counts[~inside].sum(axis=0, dtype=float)
        self.rate = np.maximum(self.total, 0.5) / self.time.sum()
        self.centred = np.zeros((self.inside.size + 2 * _MARGIN, d), np.float32)
        mean = (self.total / inside.sum()).astype(np.float32)
        np.subtract(counts, mean, out=self.centred[_MARGIN : _MARGIN + bins])

    def chunks(
        self, basis: np.ndarray | None = None
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some blocks at a time: which ones, and x and y of shape [blocks, bins, d]."""
        blocks, size = self.inside.shape
        d = self.centred.shape[1]
        step = max(1, _CHUNK_CELLS // (size * d))
        for low in range(0, blocks, step):
            inside = self.inside[low : low + step]
            values = self.centred[low * size : low * size + inside.size + 2 * _MARGIN]
            if basis is not None:
                values = values @ np.ascontiguousarray(basis.T, np.float32)
            twos = values[:-1] + values[1:]
            y = twos[:-3] + twos[2:-1]
            y += values[4:]
            x, y = values[2:-2].reshape(-1, size, d), y.reshape(-1, size, d)
            if not inside.all():
                x, y = x * inside[..., None], y * inside[..., None]
            yield slice(low, low + step), x, y

    def covariance(self) -> np.ndarray:
        """The integrated covariance, [d, d]."""
        total = sum((x.mT @ y).sum(axis=0, dtype=float) for _, x, y in self.chunks())
        return (total + np.transpose(total)) / (2 * self.time.sum())

    def unbiased(self, cumulant: np.ndarray, order: int) -> np.ndarray:
        """Undo the shrinkage that centring on the sample mean causes in a cumulant."""
        return cumulant / max(1 - {2: 1, 3: 3}[order] * self.length / self.time.sum(), 0.5)
