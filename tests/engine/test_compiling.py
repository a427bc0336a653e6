"""Compiled code is kept for later processes, and never goes stale."""

import os
import subprocess
import sys

CALLEE = """
from contim_ppl.support.compiling import inner
@inner
def constant():
    return {}
"""
CALLER = """
from callee import constant
from contim_ppl.support.compiling import compiled
@compiled
def doubled():
    return 2 * constant()
print(doubled(), sum(doubled.stats.cache_hits.values()))
"""


def test_the_cache_is_used_until_a_called_file_changes_and_may_be_unwritable(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)

    def result_and_hits(constant, cache="cache"):
        (tmp_path / "callee.py").write_text(CALLEE.format(constant))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / cache)}
        command = [sys.executable, "-B", "-c", "import caller"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert result_and_hits(1) == ["2", "0"]
    assert result_and_hits(1) == ["2", "1"]
    assert result_and_hits(5) == ["10", "0"]
    assert result_and_hits(1, "caller.py/cache") == ["2", "0"]
    assert result_and_hits(5, "caller.py/cache") == ["10", "0"]
