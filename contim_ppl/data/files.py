"""A file of any supported format as a table of cells."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import IO, Any

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from contim_ppl.data.base import check_size
from contim_ppl.data.delimited import read_delimited
from contim_ppl.data.messages import some, warn
from contim_ppl.data.table import HEAD_ROWS, Table, find_layout, has_time, table_of_grid

MAX_BYTES = 4 * 2**30
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Western code pages cannot be told apart by a few names, so one stands for them all.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
_EXACT_IN_EXCEL = 10**15


def read_table(
    source: Any,
    count_names: Callable[[list[str]], int],
    *,
    delimiter: str | None,
    header: bool | None,
    encoding: str | None,
    sheet: str | int | None,
) -> Table:
    """Read a path or an open file; its name gives the compression and the format."""
    data, suffix = _contents(source)
    if not data:
        raise ValueError("There are no events: it is empty.")
    if suffix in (".parquet", ".pq"):
        return _read_parquet(data)
    if suffix in (".xls", ".ods"):
        raise ValueError(f"{suffix} workbooks are not read. Save it as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        return _read_excel(data, count_names, header, sheet)
    data = data.encode() if isinstance(data, str) else _as_utf8(data, encoding)
    data = data.removeprefix(codecs.BOM_UTF8)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(data)
    return read_delimited(data, count_names, delimiter, header)


def _contents(source: Any) -> tuple[Any, str]:
    """The decompressed contents, and the suffix that names their format."""
    if hasattr(source, "read"):
        return source.read(), PurePath(str(getattr(source, "name", ""))).suffix.lower()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Give a path, not {type(source).__name__}. For a table use from_frame.")
    path = Path(source).expanduser()
    _check_bytes(path.stat().st_size)
    suffix = path.suffix.lower()
    try:
        if suffix == ".zip":
            return _unzip(path)
        if suffix in _OPENERS:
            with _OPENERS[suffix](path) as stream:
                return _read_to_limit(stream), Path(path.stem).suffix.lower()
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot decompress it ({error}). Fetch or save it again.") from error
    return path.read_bytes(), suffix


def _unzip(path: Path) -> tuple[bytes, str]:
    with zipfile.ZipFile(path) as archive:
        names = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and not PurePath(name).name.startswith(".")
        ]
        if len(names) != 1:
            raise ValueError(
                f"The archive holds {len(names)} files ({some(names)}). Extract the one to read."
            )
        _check_bytes(archive.getinfo(names[0]).file_size)
        return archive.read(names[0]), PurePath(names[0]).suffix.lower()


def _read_to_limit(stream: IO[bytes]) -> bytes:
    contents = io.BytesIO()
    while block := stream.read(2**22):
        contents.write(block)
        _check_bytes(contents.tell())
    return contents.getvalue()


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"It holds more than the limit of {MAX_BYTES / 2**30:g} GiB. Keep only the columns "
            "that are needed, or load those yourself and use from_frame."
        )


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    if data.isascii() and not encoding:
        return data
    if not encoding:
        encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)[
            "encoding"
        ]
        if encoding and not encoding.lower().startswith("utf"):
            warn(f"Read the file as {encoding}. If names look wrong, pass encoding=.")
    try:
        return data.decode(encoding or "utf-8").encode()
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read it as text ({error}). Pass encoding=, or give a compressed, Parquet or "
            "Excel file its usual suffix."
        ) from error


def _read_parquet(data: bytes) -> Table:
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
    check_size(file.metadata.num_rows)
    names = file.schema_arrow.names
    return Table(names, len(names), lambda position: file.read([names[position]]).column(0))


def _read_excel(
    data: bytes, count_names: Callable[[list[str]], int], header: bool | None, sheet: Any
) -> Table:
    try:
        sheets = pd.read_excel(
            io.BytesIO(data), sheet, header=None, dtype=object, engine="openpyxl", na_filter=False
        )
    except ImportError as error:
        raise ImportError('Excel files need openpyxl: pip install "contim-ppl[excel]"') from error
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"It is not a whole workbook ({error}). Save it again.") from error
    grids = {
        name: _grid_of(cells)
        for name, cells in (sheets if sheet is None else {sheet: sheets}).items()
    }
    # A sheet of notes has no row that could be an event.
    timed = [
        name
        for name, grid in grids.items()
        if any(sum(map(bool, row)) > 1 and has_time(row) for row in grid[:HEAD_ROWS].to_numpy())
    ]
    if len(timed) > 1:
        raise ValueError(f"The sheets {some(timed)} may all hold events. Pick one with sheet=.")
    grid = grids[(timed or list(grids))[0]]
    layout = find_layout(grid[:HEAD_ROWS].to_numpy().tolist(), count_names, header)
    body = grid[layout.first_row :]
    columns = [pa.chunked_array([body[name].tolist()], pa.string()) for name in body]
    return table_of_grid(columns, layout.names, body.index.to_numpy() + 1, "row")


def _grid_of(cells: pd.DataFrame) -> pd.DataFrame:
    grid = cells.map(_cell_text)
    return grid.loc[:, (grid != "").any()]


def _cell_text(value: Any) -> str:
    if isinstance(value, int | float) and abs(value) >= _EXACT_IN_EXCEL:
        return f"{value:.16E}"  # marks it as rounded, so that it is refused as a label
    return "" if pd.isna(value) else str(value)


def _read_json(data: bytes) -> Table:
    """One record a line, or one array of records. Numbers stay text, so long ids stay exact."""
    decode = json.JSONDecoder(parse_int=str, parse_float=str).decode
    is_array = data.lstrip().startswith(b"[")
    records, numbers = [], []
    for number, line in enumerate([data] if is_array else data.splitlines(), 1):
        try:
            if line.strip():
                records.append(decode(line.decode()))
                numbers.append(number)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"Line {number + error.lineno - 1} is not JSON ({error.msg}). Give one record a "
                'line, like {"sender": "a", "receiver": "b", "time": 1}, or one array of them.'
            ) from error
    if is_array:
        records, numbers = records[0], list(range(1, len(records[0]) + 1))
    if not records or not all(isinstance(record, dict) for record in records):
        raise ValueError("There are no events: each must be a JSON object with named fields.")
    names = list({name: None for record in records for name in record})
    numbering = ("record" if is_array else "line", np.array(numbers).__getitem__)
    return Table(names, len(names), lambda place: [r.get(names[place]) for r in records], numbering)
