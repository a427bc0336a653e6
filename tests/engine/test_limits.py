"""Limits on memory and cores, read from made-up trees of control groups."""

import math
import os
from types import SimpleNamespace

import numpy as np
import pytest

import contim_ppl as cp
from contim_ppl.inference.assembly import draws
from contim_ppl.inference.tracing import limits
from contim_ppl.inference.tracing.plan import Plan
from contim_ppl.inference.tracing.program import Program
from contim_ppl.support import machine
from contim_ppl.support.arrays import numerics

GB = 10**9
UNLIMITED_V1 = 9223372036854771712
EVENTS = cp.EdgeEvents([0, 1, 2, 0], [1, 2, 0, 2], [1.0, 2.5, 3.1, 4.7])


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Builds the control groups of a host with 16 cores and 64 GB, of which 50 are free."""
    memory = SimpleNamespace(total=64 * GB, available=50 * GB)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)

    def build(membership, mounts, files):
        lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        for folder, (root, kind, options) in mounts.items():
            point = str(tmp_path / folder).replace(" ", r"\040")
            lines.append(f"30 22 0:26 {root} {point} rw shared:9 - {kind} cgroup {options}")
        for name, text in (files | {"cgroup": membership, "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return build


def version_2(folder):
    return {
        f"{folder}/memory.max": 4 * GB,
        f"{folder}/memory.high": "max",
        f"{folder}/memory.current": 39 * GB // 10,
        f"{folder}/memory.stat": f"anon {GB}\nactive_file {9 * GB // 10}\ninactive_file {2 * GB}",
        f"{folder}/cpu.max": "250000 100000",
    }


def version_1(memory, cpu):
    cache = f"inactive_file 0\ntotal_active_file {9 * GB // 10}\ntotal_inactive_file {2 * GB}"
    return {
        f"{memory}/memory.limit_in_bytes": 4 * GB,
        f"{memory}/memory.usage_in_bytes": 39 * GB // 10,
        f"{memory}/memory.stat": cache,
        f"{cpu}/cpu.cfs_quota_us": 125000,
        f"{cpu}/cpu.cfs_period_us": 50000,
    }


def mounts_1(root):
    return {"mem": (root, "cgroup", "rw,memory"), "cpu": (root, "cgroup", "rw,cpu,cpuacct")}


MOUNTS_2 = {"the tree": ("/", "cgroup2", "rw")}
# In each, the limits are 4 GB and 2.5 cores; 1 GB is in use and 2.9 GB is page cache.
LAYOUTS = {
    "container, v2": ("0::/", MOUNTS_2, version_2("the tree")),
    "moved out of its namespace, v2": ("0::/../other", MOUNTS_2, version_2("the tree")),
    "batch job, v2": (
        "0::/slurm/job_7/step_0",
        MOUNTS_2,
        version_2("the tree/slurm/job_7")
        | {"the tree/slurm/memory.max": 60 * GB, "the tree/slurm/job_8/memory.max": GB}
        | {"the tree/slurm/job_7/step_0/memory.max": "max"}
        | {"the tree/slurm/job_7/step_0/cpu.max": "max 100000"},
    ),
    "container, v1": (
        "4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab",
        mounts_1("/docker/ab"),
        version_1("mem", "cpu"),
    ),
    "batch job, v1 beside v2": (
        "4:memory:/job_7/step_0\n3:cpuset:/x\n2:cpu,cpuacct:/user/a\n0::/",
        mounts_1("/") | MOUNTS_2,
        version_1("mem/job_7", "cpu/user")
        | {"mem/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1}
        | {"cpu/user/a/cpu.cfs_quota_us": -1, "cpu/user/a/cpu.cfs_period_us": 100000},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_limits_are_found_wherever_they_are_set(host, layout):
    host(*LAYOUTS[layout])
    assert machine.total_memory() == 4 * GB
    assert (machine.cpu_quota(), limits.usable_cores()) == (2.5, 3)


@pytest.mark.usefixtures("host")
def test_without_control_groups_the_machine_is_the_limit():
    assert machine.total_memory() == 64 * GB
    assert limits.usable_cores() == 16


def test_a_limit_above_the_visible_groups_counts(host):
    host("4:memory:/", mounts_1("/"), {"mem/memory.stat": f"hierarchical_memory_limit {GB}"})
    assert machine.total_memory() == GB


def test_kept_draws_count(host):
    host(*LAYOUTS["batch job, v2"])
    program = Program(cp.models.np_pp, EVENTS, {})
    limits.check_size(program, GB)
    with pytest.raises(MemoryError, match=r"may use 4\.0 GB.*memory_for_draws"):
        limits.check_size(program, 3 * GB)


def test_a_fit_that_cannot_be_held_is_refused(host):
    host("0::/", MOUNTS_2, {"the tree/memory.high": 1000})
    with pytest.raises(MemoryError, match="Lower components"):
        cp.vi(cp.models.np_pp, EVENTS)


def test_the_room_for_draws_is_what_they_take():
    with numerics():
        plan = Plan(Program(cp.models.np_pp, EVENTS, {}))
    room = draws.draws_that_fit(plan, 4, 1e7)
    taken = sum(each.nbytes for each in draws.empty_draws(plan, 4, room).values())
    assert taken <= draws.bytes_of_draws(plan, 4 * room) <= 1e7
    assert draws.draws_that_fit(plan, 4, math.inf) > 10**10
    for memory in (-1, math.nan, "2GB"):
        with pytest.raises(ValueError, match="memory_for_draws"):
            draws.draws_that_fit(plan, 4, memory)


@pytest.mark.parametrize("name", ["num_samples", "num_warmup", "num_chains"])
def test_an_endless_run_is_refused_by_name(name):
    usual = {"num_samples": 1000, "num_warmup": 500, "num_chains": 4}
    limits.check_run(**usual)
    for count in (10**10, np.int64(2**62)):
        with pytest.raises(ValueError, match=f"^{name}="):
            limits.check_run(**usual | {name: count})


def test_other_draws_that_cannot_be_held_are_refused_by_name(host):
    host(*LAYOUTS["container, v2"])
    fit = cp.vi(cp.models.np_pp, EVENTS, components=1, progress_bar=False)
    with pytest.raises(MemoryError, match="num_samples=10,000,000,000"):
        fit.forecast(EVENTS, 4.7, 5, num_samples=10**10)
    with pytest.raises(MemoryError, match="num_samples=10,000,000,000"):
        cp.sample_cumulants(cp.simulate_hawkes([[0.3]], 1.0, 1e4), num_samples=10**10)
