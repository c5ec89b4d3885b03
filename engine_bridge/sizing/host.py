"""The memory and cores that this process may use, inside a container too."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup versions 2 and 1: the limit, the use, and the part of it that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    # Beyond this one a process is not killed, but slowed to a crawl.
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory(root: Path = Path("/")) -> int:
    free: int = psutil.virtual_memory().available
    in_use = psutil.Process().memory_info()
    for kind, name in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - getattr(in_use, name, 0))
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], words[1::2], strict=False))
        for limit_file, used_file, cache_keys in _MEMORY_FILES:
            if amounts := _numbers(group / limit_file, group / used_file):
                limit, used = amounts
                # Version 1 also tells of the limits of ancestors that a container hides.
                limit = min(limit, int(stat.get("hierarchical_memory_limit", limit)))
                cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                free = min(free, limit - used + cache)
    return max(free, 0)


def usable_cores() -> int:
    """Physical cores, but up to 4 hyperthreads count: a small virtual machine has nothing else."""
    allowed = allowed_cpus()
    return min(allowed, max(psutil.cpu_count(logical=False) or allowed, 4))


def allowed_cpus(root: Path = Path("/")) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for group in _cgroups(root, "cpu"):
        older = (group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if quota := _numbers(group / "cpu.max") or _numbers(*older):
            cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, any of which may set a limit."""
    for entry in _words(root / "proc/self/cgroup"):
        controllers, _, place = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(place.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(*paths: Path) -> list[int] | None:
    """The two numbers in these files; None where there is no limit, spelt `max` or -1."""
    words = [word for path in paths for word in _words(path)]
    return list(map(int, words)) if len(words) == 2 and all(map(str.isdigit, words)) else None


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except OSError:
        return []
