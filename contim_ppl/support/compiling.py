"""Loops that Numba compiles once for all shapes, kept on disk for later processes."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numba
import platformdirs
from numba.extending import is_jitted

F = TypeVar("F", bound=Callable[..., Any])
_SETTINGS: Any = numba.config
# Sums may be reordered, so that they vectorise. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cfunc_wrapper": True,
}


def inner(function: F, **options: Any) -> F:
    """A function that only compiled code calls. Import it by name, so that `compiled` sees it."""
    options |= _OPTIONS | {"no_cpython_wrapper": True}
    return numba.njit(**options)(function)  # type: ignore[return-value]


def inner_in_place(function: F) -> F:
    """`inner`, for a function that creates no array and so need not count references."""
    return inner(function, _nrt=False)


def compiled(function: F, **options: Any) -> F:
    """A function that Python calls. It frees the interpreter's lock while it runs.

    Call it with arguments of one type and layout, since each other one is compiled anew.
    """
    result = numba.njit(nogil=True, **_OPTIONS | options)(function)
    # Numba checks only the function's own file, and would miss a change in one that it calls.
    usual, folder = _SETTINGS.CACHE_DIR, _folder_of(function.__module__)
    try:
        with suppress(OSError):  # nowhere to write, so each process compiles for itself
            folder.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=folder).close()
            _SETTINGS.CACHE_DIR = str(folder)
            result.enable_caching()
    finally:
        _SETTINGS.CACHE_DIR = usual
    return result  # type: ignore[return-value]


def compiled_in_place(function: F) -> F:
    """`compiled`, for a function that creates no array and so need not count references.

    Counting them costs several nanoseconds for each array that is passed to an `inner` function.
    It must not be given a random generator, which it would never release.
    """
    return compiled(function, _nrt=False)


@cache
def _folder_of(module: str) -> Path:
    """A folder named after the source of a module and of all the compiled code that it imports."""
    names = vars(sys.modules[module])
    called = {own.__module__ for own in names.values() if is_jitted(own)} - {module}
    digest = hashlib.sha256(Path(names["__file__"]).read_bytes() + Path(__file__).read_bytes())
    digest.update(" ".join(sorted(_folder_of(other).name for other in called)).encode())
    cache_folder = _SETTINGS.CACHE_DIR or platformdirs.user_cache_dir()  # `NUMBA_CACHE_DIR` first
    return Path(cache_folder, "contim_ppl", digest.hexdigest()[:16])
