"""Several devices, and several processes, give the result of one device."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def run(folder, *commands):
    script = Path(__file__).with_name("sharded_fit.py")
    files = [folder / f"{number}.npz" for number in range(len(commands))]
    processes = [
        subprocess.Popen([sys.executable, script, file, *map(str, command)])
        for file, command in zip(files, commands, strict=True)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(commands)
    finally:
        for process in processes:
            process.kill()
    return [np.load(file) for file in files]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), [1])[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["two devices", "two processes"])
def test_sharding_changes_nothing_but_rounding(layout, alone, tmp_path):
    port = free_port()
    commands = [[2]] if layout == "two devices" else [[1, port, 0], [1, port, 1]]
    for result in run(tmp_path, *commands):
        assert result["share_built"] == pytest.approx(0.5, abs=0.001)
        np.testing.assert_allclose(result["elbo"], alone["elbo"], rtol=1e-9)
        np.testing.assert_allclose(result["score"], alone["score"], rtol=1e-8)
        np.testing.assert_allclose(result["draws"], alone["draws"], rtol=1e-5)
