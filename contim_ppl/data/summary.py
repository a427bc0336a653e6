"""What was read, in a few lines that make a wrong reading obvious."""

from typing import Any

import numpy as np

from contim_ppl.data.timeline import Timeline

_MANY_TIES = 0.1


class Summary(dict[str, Any]):
    """Facts about some events by name, which print as a table. Lengths are in model units."""

    def __init__(self, rows: list[tuple[str, Any, str]], notes: list[str]) -> None:
        super().__init__({name: value for name, value, _ in rows})
        lines = [f"{name.replace('_', ' '):<17}{text}" for name, _, text in rows]
        self._text = "\n".join([*lines, *notes])

    def __repr__(self) -> str:
        return self._text


def count_row(name: str, value: int, meaning: str = "") -> tuple[str, int, str]:
    """A name, a number and its text. The meaning is added unless the number is zero."""
    return name, value, f"{value:,} {meaning}" if value and meaning else f"{value:,}"


def length_row(name: str, value: float, timeline: Timeline) -> tuple[str, float, str]:
    """The same for a length of model time."""
    return name, value, timeline.describe(value)


def tie_rows(is_tied: np.ndarray, same_names: np.ndarray) -> list[tuple[str, int, str]]:
    """Ties and duplicates, from masks that compare each event with the one before."""
    return [
        count_row("ties", int(is_tied.sum()), "at the time of the event before"),
        count_row("duplicates", int((is_tied & same_names).sum()), "identical to it, and kept"),
    ]


def resolution_notes(is_tied: np.ndarray, resolution: float, timeline: Timeline) -> list[str]:
    """What the timestamps cannot show."""
    notes = []
    if is_tied.sum() > _MANY_TIES * len(is_tied) or resolution >= 0.999 * (timeline.day or np.inf):
        notes.append(f"Lags under {timeline.describe(resolution)} cannot be resolved.")
    if timeline.unit is None:
        notes.append('Times have no unit. State one, such as unit="s", for daily rhythms.')
    return notes
