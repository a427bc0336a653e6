"""The data sets and splits that the benchmarks share.

The SNAP networks come from `cp.datasets`. Reality, Enron and MID are the splits published with
"The Multivariate Community Hawkes Model for Dependent Relational Events in Continuous-time
Networks" (MULCH), read from `splits/` in the folder that CONTIM_PPL_DATA names.
"""

import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import contim_ppl as cp

# Files, the end of training, the file of AUC window starts, and those windows' length.
_SPLITS = {
    "reality": (["train_reality.csv", "test_reality.csv"], 597.6442751, "RealityMining_t0.csv", 60),
    "enron": (["train_enron.csv", "test_enron.csv"], 831.5445857, "Enron_t0.csv", 125),
    "mid": (["MID.csv"], 856.1105603, "MID_t0.csv", 7.15),
}
_EMAIL_DAYS = 526  # the recording stops for 272 days after this


def whole(name: str) -> cp.EdgeEvents:
    """All of college, email, overflow or ubuntu, with times in days."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cp.DataWarning)
        events = getattr(cp.datasets, name)()
        gaps = events.timeline.decode(events.t_gaps) / 86_400
        days = events.time / 86_400
        return cp.EdgeEvents(events.sender, events.receiver, days, unit="days", gaps=gaps)


def load(name: str) -> tuple[cp.EdgeEvents, cp.EdgeEvents]:
    """The training and test events of reality, enron, mid or a SNAP network."""
    if name in _SPLITS:
        files, cut, *_ = _SPLITS[name]
        table = pd.concat([_read(file) for file in files])
        return cp.EdgeEvents(table[0], table[1], table[2], end=1000).split(at=cut)
    events = whole(name)
    if name == "email":
        events = events.window(end=events.time[events.time < _EMAIL_DAYS][-1])
    return events.split(0.7)


def auc_windows(name: str) -> tuple[np.ndarray, float]:
    """The 100 published starts of the link-prediction windows, and their length."""
    *_, file, length = _SPLITS[name]
    return _read(file)[1].to_numpy(), length


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """A call's result and the CPU seconds that it took."""
    start = time.process_time()
    return call(), time.process_time() - start


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print rows as a Markdown table."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[str(row.get(column, "")) for column in columns] for row in rows]
    for line in [columns, ["---"] * len(columns), *cells]:
        print("| " + " | ".join(line) + " |", flush=True)
    print()


def _read(file: str) -> pd.DataFrame:
    if "CONTIM_PPL_DATA" not in os.environ:
        raise SystemExit(f"Set CONTIM_PPL_DATA to a folder that holds splits/{file}.")
    return pd.read_csv(Path(os.environ["CONTIM_PPL_DATA"]) / "splits" / file, header=None)
