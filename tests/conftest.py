import os
from pathlib import Path

import jax
import pytest


@pytest.fixture(scope="session")
def data_folder():
    """The folder of public data sets, which the repository does not ship."""
    beside_checkout = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CONTIM_PPL_DATA", beside_checkout))
    if not folder.is_dir():
        pytest.skip("no public data sets: name their folder in CONTIM_PPL_DATA")
    return folder


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
