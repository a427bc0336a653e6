"""Time `read_edges` against the bare library calls that load the same CSV file.

    python examples/benchmarks/reading.py [ROWS ...]

The bare calls only return a table. `read_edges` also checks it, indexes the nodes and sorts.
There is one node for every ten rows. Times are CPU seconds, the best of several runs.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import contim_ppl as cp

REPEATS = 5
PATIENCE = 6  # CPU seconds after which a call is not repeated
DAY_FIRST = "%d/%m/%Y %H:%M:%S"


def tables(rows: int) -> Iterator[tuple[str, pa.Table, str | None]]:
    """Each case: its name, its table, and the format of its dates."""
    rng = np.random.default_rng(0)
    sender, receiver = rng.integers(rows // 10, size=(2, rows))
    seconds = 1_600_000_000 + np.sort(rng.integers(3 * 365 * 86_400, size=rows))
    dates = pa.array(seconds.astype("M8[s]"))
    numeric = pa.table({"sender": sender, "receiver": receiver, "time": seconds})
    yield "numeric times", numeric, None
    yield "ISO dates", numeric.set_column(2, "time", dates), "ISO8601"
    day_first = pc.strftime(dates, DAY_FIRST)
    yield "day-first dates", numeric.set_column(2, "time", day_first), DAY_FIRST
    yield "numeric times, shuffled", numeric.take(rng.permutation(rows)), None
    names = {
        name: pc.binary_join_element_wise("user", numeric[name].cast(pa.string()), "_")
        for name in ("sender", "receiver")
    }
    yield "numeric times, text labels", pa.table({**names, "time": seconds}), None


def best_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        if sum(times) > PATIENCE:
            break
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def compare(path: Path, date_format: str | None) -> tuple[float, float, float]:
    """Seconds for `read_edges`, for pandas and for Arrow, each parsing the dates too."""
    pandas_dates = {"parse_dates": ["time"], "date_format": date_format} if date_format else {}
    arrow_dates = pyarrow.csv.ConvertOptions(timestamp_parsers=[pyarrow.csv.ISO8601, DAY_FIRST])
    return (
        best_time(lambda: cp.read_edges(path)),
        best_time(lambda: pd.read_csv(path, **pandas_dates)),
        best_time(lambda: pyarrow.csv.read_csv(path, convert_options=arrow_dates)),
    )


def main(sizes: list[int]) -> None:
    warnings.simplefilter("ignore", cp.DataWarning)
    unquoted = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    print("| rows | file | read_edges, s | ÷ pandas.read_csv | ÷ pyarrow.csv.read_csv |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events.csv"
        for rows in sizes:
            for name, table, date_format in tables(rows):
                with path.open("wb") as file:
                    file.write(b"sender,receiver,time\n")
                    pyarrow.csv.write_csv(table, file, unquoted)
                ours, pandas, arrow = compare(path, date_format)
                ratios = f"{ours / pandas:.2f} | {ours / arrow:.2f}"
                print(f"| {rows:,} | {name} | {ours:.3g} | {ratios} |", flush=True)


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [100_000, 1_000_000])
