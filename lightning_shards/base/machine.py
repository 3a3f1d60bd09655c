"""How much of this machine a rank may use. A container may be allowed less than it sees."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
_RESERVE_SHARE, _LARGEST_RESERVE = 0.1, 8 << 30
# In cgroups of version 2 and 1: the limit, the use, and the statistic of the page cache in that use.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "{}_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_{}_file"),
)


def usable_cores() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (CGROUP / name).read_text().split())
            if quota > 0:
                return min(cores, round(quota / period, 2))
    return cores


def cores_of_a_rank(ranks_on_node: int | None) -> float:
    """Without that number, it goes by what the launcher says."""
    ranks = ranks_on_node or int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)
    # srun may have bound each rank to cores of its own, which then need no dividing.
    given = int(os.environ.get("SLURM_CPUS_PER_TASK") or 0) if int(os.environ.get("SLURM_NTASKS") or 0) >= ranks else 0
    return min(usable_cores(), given) if given else usable_cores() / ranks


def is_short_of_memory() -> bool:
    total, free = psutil.virtual_memory()[:2]
    for limit, usage, statistics, cache in _MEMORY_FILES:
        with suppress(OSError, ValueError, KeyError):
            allowed, used = (int((CGROUP / name).read_text()) for name in (limit, usage))
            figures = dict(map(str.split, (CGROUP / statistics).read_text().splitlines()))
            used -= sum(int(figures[cache.format(kind)]) for kind in ("active", "inactive"))
            total, free = min(total, allowed), min(free, allowed - used)
    return bool(free < min(_RESERVE_SHARE * total, _LARGEST_RESERVE))
