"""Writes a netCDF file so that a failure is an ordinary error, which harms no older file.

HDF5 does not recover from a failed write: it leaves objects half closed, and Python crashes when
they are collected. So it is never told of one.
"""

import io
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xarray as xr

# HDF5 reads back only its metadata. All of that is small, except a heap that holds a long string.
_LARGEST_METADATA, _HEAP_SIGNATURE = 1 << 20, b"GCOL"
_FAILURES = OSError, ValueError  # the second when Ctrl-C has closed the file


def write_netcdf(tree: xr.DataTree, path: Path) -> None:
    """Write `tree` beside `path`, and move it there once it is whole and on the disk."""
    unfinished = path.with_name(f".{secrets.token_hex(8)}.unfinished.nc")
    try:
        with unfinished.open("xb+", buffering=0) as file:
            target: Any = _UnfailingFile(file)
            # On the main thread, Ctrl-C would be raised inside a write and so fail it.
            with ThreadPoolExecutor(1) as pool:
                writing = pool.submit(tree.to_netcdf, target, engine="h5netcdf")
            if target.error:
                raise target.error
            writing.result()
            os.fsync(file.fileno())
        if path.exists():
            unfinished.chmod(path.stat().st_mode)
        unfinished.replace(path)
    except OSError as error:
        advice = "Nothing was changed, so make room or save it elsewhere."
        message = f"Cannot save to {path}: {error.strerror or error}. {advice}"
        raise OSError(error.errno, message) from error
    finally:
        unfinished.unlink(missing_ok=True)


class _UnfailingFile(io.RawIOBase):
    """A file that keeps its first error to itself, and from then on only pretends to write."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._position, self._size = file, 0, 0
        self._unwritten: list[tuple[int, bytes]] = []
        self.error: Exception | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        data, start, done = memoryview(data).cast("B"), self._position, 0
        try:
            self._file.seek(start)
            while done < len(data) and not self.error:
                done += self._file.write(data[done:])
        except _FAILURES as error:
            self._fail(error)
        if self.error and (len(data) <= _LARGEST_METADATA or data[:4] == _HEAP_SIGNATURE):
            self._unwritten.append((start, bytes(data)))
        self._size = max(self._size, self.seek(start + len(data)))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        buffer, start, stored = memoryview(buffer).cast("B"), self._position, b""
        try:
            self._file.seek(start)
            stored = self._file.read(len(buffer))
        except _FAILURES as error:
            self._fail(error)
        buffer[:] = stored.ljust(len(buffer), b"\0")
        for offset, data in self._unwritten:
            low, high = max(offset, start), min(offset + len(data), start + len(buffer))
            if low < high:
                buffer[low - start : high - start] = data[low - offset : high - offset]
        self.seek(start + len(buffer))
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        try:
            self._file.truncate(self._size)
        except _FAILURES as error:
            self._fail(error)
        return self._size

    def _fail(self, error: Exception) -> None:
        # The traceback would outlive the buffer that HDF5 lent to the failed call.
        self.error = self.error or error.with_traceback(None)
