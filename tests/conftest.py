import os
from pathlib import Path

import jax
import pytest


@pytest.fixture(scope="session")
def data_folder():
    """The folder of public data sets, which the repository does not ship."""
    if not (folder := os.environ.get("CONTIM_PPL_DATA")):
        pytest.skip("no public data sets: name their folder in CONTIM_PPL_DATA")
    if not Path(folder).is_dir():
        pytest.fail(f"CONTIM_PPL_DATA names {folder}, which is not a folder")
    return Path(folder)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
