"""Read the limits that Linux control groups (v1 or v2) put on a pod or a Slurm job."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_GROUPS_FILE = Path("/proc/self/cgroup")


def cpu_quota_cores() -> float | None:
    """Return how many cores' worth of time the process may use, or None if it has no quota."""
    return _tightest("cpu", _v1_quota_cores, _v2_quota_cores)


def memory_left_bytes() -> float | None:
    """Return how much more memory the process may take, or None if it has no limit."""
    return _tightest("memory", _v1_memory_left_bytes, _v2_memory_left_bytes)


def _tightest(controller: str, *readers: Callable[[Path], float]) -> float | None:
    """Return the lowest limit that any reader finds in any of the process's groups."""
    limits = []
    for folder in _folders(controller):
        for read in readers:
            # The file is absent in the other version, and holds no number if nothing is limited.
            with suppress(OSError, ValueError):
                limits.append(read(folder))
    return min(limits, default=None)


def _folders(controller: str) -> list[Path]:
    """Return the folders of the process's group and of its ancestors, whose limits also apply."""
    folders = [CGROUP_ROOT, CGROUP_ROOT / controller]
    with suppress(OSError):
        for line in OWN_GROUPS_FILE.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            # A line of v2 names no controller.
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            group = Path(path.lstrip("/"))
            folders += [mount / folder for folder in (group, *group.parents)]
    return folders


def _v1_quota_cores(folder: Path) -> float:
    quota_us = int((folder / "cpu.cfs_quota_us").read_text())
    if quota_us < 0:
        raise ValueError("The group has no quota.")
    return quota_us / int((folder / "cpu.cfs_period_us").read_text())


def _v2_quota_cores(folder: Path) -> float:
    quota_us, period_us = (folder / "cpu.max").read_text().split()
    return int(quota_us) / int(period_us)


def _v1_memory_left_bytes(folder: Path) -> int:
    limit_bytes = int((folder / "memory.limit_in_bytes").read_text())
    return limit_bytes - _held_bytes(folder, "total_rss|total_shmem")


def _v2_memory_left_bytes(folder: Path) -> int:
    return int((folder / "memory.max").read_text()) - _held_bytes(folder, "anon|shmem")


def _held_bytes(folder: Path, counters: str) -> int:
    """Return the memory in use, without cached files, which the system frees on demand."""
    statistics = (folder / "memory.stat").read_text()
    return sum(map(int, re.findall(rf"^(?:{counters}) (\d+)", statistics, re.MULTILINE)))
