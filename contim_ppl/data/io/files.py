"""A file of any supported format as a table of cells."""

import bz2
import codecs
import dataclasses
import functools
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from pathlib import Path, PurePath
from typing import IO, Any

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from contim_ppl.data.base import check_size
from contim_ppl.data.io.delimited import read_delimited
from contim_ppl.data.messages import some, warn
from contim_ppl.data.table import HEAD_ROWS, NameCounter, Table, has_time

MAX_BYTES = 4 * 2**30
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Western code pages cannot be told apart by a few names, so one stands for them all.
_PAGES = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
_EXACT_IN_EXCEL = 10**15


def read_table(
    source: Any, count_names: NameCounter, *, encoding: str | None, sheet: Any, **layout: Any
) -> Table:
    """Read a path or an open file; its name gives the compression and the format."""
    data, name = _contents(source)
    suffix = PurePath(name).suffix.lower()
    if not data:
        raise ValueError("There are no events: it is empty.")
    if suffix in (".xls", ".ods"):
        raise ValueError(f"{suffix} workbooks are not read. Save it as .xlsx or .csv.")
    if suffix in (".xlsx", ".xlsm"):
        data = _sheet_as_csv(data, sheet)
        table = read_delimited(data, count_names, ",", layout["header"], "row")
        return dataclasses.replace(table, delimiter=None)
    if suffix in (".parquet", ".pq"):
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows)
        names = file.schema_arrow.names
        return Table(names, len(names), functools.cache(lambda at: file.read([names[at]])[0]))
    data = data.encode() if isinstance(data, str) else _as_utf8(data, encoding)
    data = data.removeprefix(codecs.BOM_UTF8)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _read_json(data.decode())
    return read_delimited(data, count_names, **layout)


def _contents(source: Any) -> tuple[Any, str]:
    """The decompressed contents, and their name."""
    if hasattr(source, "read"):
        return source.read(), str(getattr(source, "name", ""))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Give a path, not {type(source).__name__}. For a table use from_frame.")
    path = Path(source).expanduser()
    _check_bytes(path.stat().st_size)
    if (suffix := path.suffix.lower()) not in (".zip", *_OPENERS):
        return path.read_bytes(), path.name
    try:
        if suffix in _OPENERS:
            return _read_to_limit(_OPENERS[suffix](path)), path.stem
        with zipfile.ZipFile(path) as archive:
            names = [n for n in archive.namelist() if n[-1] != "/" and PurePath(n).name[0] != "."]
            if len(names) != 1:
                raise ValueError(f"It holds {len(names)} files ({some(names)}). Extract one.")
            return _read_to_limit(archive.open(names[0])), names[0]
    except RuntimeError as error:
        raise ValueError(
            "Python cannot open a zip that has a password or uses Deflate64, as Windows does for "
            "large files. Extract the file, and read that."
        ) from error
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot decompress it ({error}). Fetch or save it again.") from error


def _read_to_limit(stream: IO[bytes]) -> bytes:
    with stream, io.BytesIO() as contents:
        while contents.write(stream.read(2**22)):
            _check_bytes(contents.tell())
        return contents.getvalue()


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"It holds more than the limit of {MAX_BYTES / 2**30:g} GiB. Keep only the columns "
            "that are needed, or load those yourself and use from_frame."
        )


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    if not encoding:
        if data.isascii():  # the same in every code page
            return data
        encoding = chardet.detect(data, max_bytes=len(data), include_encodings=_PAGES)["encoding"]
        if "1252" in str(encoding):
            warn(f"Read the file as {encoding}. If names look wrong, pass encoding=.")
    try:
        return data.decode(encoding or "utf-8").encode()
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read it as text ({error}). Pass encoding=, or give a compressed, Parquet or "
            "Excel file its usual suffix."
        ) from error


def _sheet_as_csv(data: bytes, sheet: str | int | None) -> bytes:
    as_typed: Any = {"header": None, "dtype": object, "na_filter": False, "engine": "openpyxl"}
    try:
        sheets = pd.read_excel(io.BytesIO(data), None if sheet is None else [sheet], **as_typed)
    except ImportError as error:
        raise ImportError('Excel files need openpyxl: pip install "contim-ppl[excel]"') from error
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"It is not a whole workbook ({error}). Save it again.") from error
    grids = {name: cells.map(_cell_text) for name, cells in sheets.items()}
    # A sheet of notes has no row that could be an event.
    heads = {name: grid[:HEAD_ROWS].to_numpy().tolist() for name, grid in grids.items()}
    timed = [name for name, rows in heads.items() if any(map(has_time, rows))]
    timed = [
        n for n in timed if any(has_time(r) and sum(map(bool, r)) > 1 for r in heads[n])
    ] or timed
    if len(timed) > 1:
        raise ValueError(f"The sheets {some(timed)} may all hold events. Pick one with sheet=.")
    grid = grids[(timed or list(grids))[0]]
    return grid.loc[:, (grid != "").any()].to_csv(header=False, index=False).encode()


def _cell_text(value: Any) -> str:
    if isinstance(value, int | float) and abs(value) >= _EXACT_IN_EXCEL:
        return f"{value:.16E}"  # marks it as rounded, so that it is refused as a label
    return "" if pd.isna(value) else str(value)


def _read_json(text: str) -> Table:
    """One record a line, or one array of records. Numbers stay text, so long ids stay exact."""
    if not text.lstrip().startswith("["):
        text = "[" + re.sub(r"\}(?=\s*[\r\n]\s*\{)", "},", text.rstrip()) + "]"
    try:
        records = json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"Line {error.lineno} is not JSON ({error.msg}). Give one record a line, like "
            '{"sender": "a", "receiver": "b", "time": 1}, or one array of them.'
        ) from error
    if not records or not all(isinstance(record, dict) for record in records):
        raise ValueError("There are no events: each must be a JSON object with named fields.")
    names = list({name: None for record in records for name in record})
    rows = "record", np.arange(len(records)) + 1
    return Table(names, len(names), lambda place: [r.get(names[place]) for r in records], rows)
