"""A save that fails must leave the process, the fit and any older file whole."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import xarray as xr

from contim_ppl.results.safe_write import write_netcdf

resource = pytest.importorskip("resource")

# In a process of its own, since the fault was a crash.
FAILING_SAVES = """
import errno, gc, os, resource, signal, sys
from pathlib import Path

import pytest
from known_fits import known_fit

import contim_ppl as cp
from contim_ppl.results.safe_write import _UnfailingFile

fit, path = known_fit("labelled", num_draws=8), Path(sys.argv[1])
fit.save(path)
size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
path.write_bytes(b"old")
for limit in (0, 100, size // 10, size // 2, size - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    with pytest.raises(OSError, match="Cannot save to .*fit.nc") as caught:
        fit.save(path)
    assert caught.value.errno == errno.EFBIG
    gc.collect()
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

def interrupted(file, data):
    _UnfailingFile.write = write
    os.kill(os.getpid(), signal.SIGINT)
    return write(file, data)

write, _UnfailingFile.write = _UnfailingFile.write, interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
with pytest.raises(KeyboardInterrupt):
    fit.save(path)
assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]

fit.save(path)
assert cp.load(path).log_likelihood(fit.events) == fit.log_likelihood(fit.events)
"""


def test_a_full_disk_or_ctrl_c_loses_nothing(tmp_path):
    command = [sys.executable, "-c", FAILING_SAVES, tmp_path / "fit.nc"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert "h5py" not in result.stderr


def test_a_write_makes_no_copy_even_when_it_fails(tmp_path):
    data = xr.Dataset({name: ("x", np.ones(2_000_000)) for name in "abcd"})
    tree, limits = xr.DataTree(data), resource.getrlimit(resource.RLIMIT_FSIZE)
    write_netcdf(tree, tmp_path / "first.nc")
    tracemalloc.start()
    try:
        write_netcdf(tree, tmp_path / "whole.nc")
        resource.setrlimit(resource.RLIMIT_FSIZE, (data.nbytes // 3, limits[1]))
        with pytest.raises(OSError, match="too large"):
            write_netcdf(tree, tmp_path / "cut.nc")
        assert tracemalloc.get_traced_memory()[1] < data.nbytes / 10
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        tracemalloc.stop()
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "whole.nc"), data)
