"""The memory and CPU time that this process may use, within any Linux control groups.

Containers and batch systems such as SLURM set limits on the process's own group or on any group
above it, in either version of the interface. psutil reports the host and sees none of them.
"""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")


def total_memory() -> float:
    """The most bytes that this process could hold if nothing else ran."""
    return min([psutil.virtual_memory().total, *map(_memory_limit, _groups("memory"))])


def cpu_quota() -> float:
    """How many cores' worth of time it may use: infinite if there is no quota."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():  # "max" and "-1" mean none
                quotas.append(int(quota) / int(period))
    return min(quotas)


def check_memory(needed: float, subject: str, remedy: str) -> None:
    """Raise MemoryError if `subject` needs more bytes than this process may ever hold."""
    if needed > (limit := total_memory()):
        raise MemoryError(
            f"{subject} needs about {needed / 1e9:,.1f} GB, and this process may use "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )


def _memory_limit(group: Path) -> float:
    # Past memory.high a process is not killed, but throttled until it all but stops.
    limit = _least(group, "memory.max", "memory.high", "memory.limit_in_bytes")
    return min(limit, _statistics(group).get("hierarchical_memory_limit", math.inf))


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's group and of all its visible ancestors."""
    own = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        kind, options = system[0], system[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            # A container mounts its own group as the root, yet may be told the host's path.
            root, folder = mount[3], Path(mount[4].replace(r"\040", " "))
            is_inside = own[kind].is_relative_to(root) and ".." not in own[kind].parts
            below = own[kind].relative_to(root) if is_inside else PurePosixPath()
            yield from (folder / path for path in (below, *below.parents))


def _least(group: Path, *names: str) -> float:
    words = (word for name in names for word in _words(group / name))
    return min((int(word) for word in words if word.isdigit()), default=math.inf)


def _statistics(group: Path) -> dict[str, int]:
    words = _words(group / "memory.stat")
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # another system, a controller that is off, or a group that is not ours to read
        return ""
