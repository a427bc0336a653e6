"""The four networks of the ConTIM paper, from the Stanford Network Analysis Project (SNAP).

Each is downloaded once to the user's cache. If the environment variable CONTIM_PPL_DATA names a
folder, the files are read from there and nothing is downloaded.
"""

import os
from pathlib import Path
from typing import Any

import pooch

from contim_ppl.data.edges import EdgeEvents
from contim_ppl.data.io.readers import read_edges

__all__ = ["college", "email", "overflow", "ubuntu"]

_FOLDER_VARIABLE = "CONTIM_PPL_DATA"
_SNAP = "https://snap.stanford.edu/data/"
_SHA256 = {
    "CollegeMsg.txt.gz": ("50ae2d98ed3bad9ddb18dbd495a89e5e10cfb8f7e86932827db29fc41b41f9fa"),
    "email-Eu-core-temporal.txt.gz": (
        "f6cc93249978e59d1aba111b55ea10ec553917419a3be1210012b5db3580efa6"
    ),
    "sx-mathoverflow.txt.gz": ("cdc635fda76dab06ab02ca242563fa333bb83d096571342ef0326d85ff0c04da"),
    "sx-askubuntu-a2q.txt.gz": ("46c2f034aa4fb8d89e69e5cb33ae9f422bdf6a42bb7b76c4ed20538bea496b83"),
}
_EMAIL_GAP = (45_405_138, 68_890_003)  # the last event before 272 days with no record, and the next


def college(**options: Any) -> EdgeEvents:
    """59,835 private messages among 1,899 students. `options` are passed to `read_edges`."""
    return _load("CollegeMsg.txt.gz", options)


def email(**options: Any) -> EdgeEvents:
    """332,334 emails among 986 members of a research institution, with its recording gap."""
    return _load("email-Eu-core-temporal.txt.gz", {"gaps": [_EMAIL_GAP]} | options)


def overflow(**options: Any) -> EdgeEvents:
    """506,550 answers and comments among 24,818 users of MathOverflow, self-loops included."""
    return _load("sx-mathoverflow.txt.gz", options)


def ubuntu(**options: Any) -> EdgeEvents:
    """280,102 answers among 137,517 users of Ask Ubuntu, self-loops included."""
    return _load("sx-askubuntu-a2q.txt.gz", options)


def _load(name: str, options: dict[str, Any]) -> EdgeEvents:
    options.setdefault("unit", "s")
    return read_edges(_fetch(name), **options)


def _fetch(name: str) -> Path:
    if folder := os.environ.get(_FOLDER_VARIABLE):
        path = Path(folder).expanduser() / name
        if not path.is_file():
            raise FileNotFoundError(
                f"{_FOLDER_VARIABLE} names {folder}, which has no {name}. "
                f"Save {_SNAP}{name} there, or unset the variable to download it."
            )
        return path
    try:
        return Path(pooch.retrieve(_SNAP + name, _SHA256[name], name, pooch.os_cache("contim_ppl")))
    except OSError as error:
        raise OSError(
            f"Cannot download {_SNAP}{name} ({error}). Save it to a folder yourself, "
            f"and name that folder in the environment variable {_FOLDER_VARIABLE}."
        ) from error
    except ValueError as error:  # how pooch reports a wrong hash
        raise OSError(
            f"The download of {_SNAP}{name} is not the expected file, and was discarded. It may "
            "have been cut short or replaced by a login page, so try again. If SNAP has changed "
            f"it, save it to a folder and name that in the environment variable {_FOLDER_VARIABLE}."
        ) from error
