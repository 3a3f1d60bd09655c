"""`doctor`: what about this machine may slow or stop a job. It imports no package that it reports on."""

import os
import platform
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from ..base.sizes import format_bytes
from .output import Report, table

_PACKAGE = "lightning-shards"
_CGROUP = Path("/sys/fs/cgroup")
_SHARED_MEMORY = Path("/dev/shm")
_INFINIBAND = Path("/sys/class/infiniband")
_FEWEST_CORES, _LEAST_SHARED_MEMORY, _FEWEST_OPEN_FILES = 4, 1 << 30, 4096


class _Finding(NamedTuple):
    name: str
    status: Literal["ok", "note", "warning", "error"]
    value: str
    cure: str | None = None


def run(args: Namespace) -> Report:
    findings = [_cores(), *_shared_memory(), *_limits(), *_versions()]
    rows = table([(finding.status, finding.name, finding.value) for finding in findings]).splitlines()
    lines = [row + (f"\n{'':9}{f.cure}" if f.cure else "") for row, f in zip(rows, findings, strict=True)]
    failed = any(finding.status == "error" for finding in findings)
    return Report({"checks": [finding._asdict() for finding in findings]}, "\n".join(lines), failed)


def _judged(name: str, value: str, fine: bool, cure: str) -> _Finding:
    return _Finding(name, "ok", value) if fine else _Finding(name, "warning", value, cure)


def _cores() -> _Finding:
    present = os.cpu_count() or 1
    usable = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else present, _quota())
    cure = (
        "Each rank and each worker wants a core. Keep ranks x (num_workers + 1) within this number, or ask for more "
        "(docker run --cpus, SLURM's --cpus-per-task)."
    )
    return _judged("cores", f"{usable:g} usable of {present}", usable >= _FEWEST_CORES, cure)


def _quota() -> float:
    """The cores' worth of time that a container may use, which neither the core count nor the affinity shows."""
    for names in ["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                return round(quota / period, 2)
    return float("inf")


def _shared_memory() -> Iterator[_Finding]:
    if _SHARED_MEMORY.is_dir():
        total, _, free = shutil.disk_usage(_SHARED_MEMORY)
        cure = (
            "Large batches leave their workers through it, and take a slower way when it is full. Enlarge it "
            '(docker run --shm-size=8g), or use worker_type="thread".'
        )
        value = f"{format_bytes(free)} free of {format_bytes(total)}"
        yield _judged("/dev/shm", value, free >= _LEAST_SHARED_MEMORY, cure)


def _limits() -> Iterator[_Finding]:
    if sys.platform == "win32":
        return
    import resource

    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = resource.RLIM_INFINITY
    wanted = 65536 if most == unlimited or most <= _FEWEST_OPEN_FILES else min(most, 65536)
    how = f"Run `ulimit -n {wanted}` before the job."
    if most != unlimited and most < wanted:
        how = f"The hard limit is {most:,}: raise it in limits.conf, or with docker run --ulimit nofile={wanted}."
    cure = f"Each worker, connection and large tensor on its way takes one. {how}"
    value = "unlimited" if files == unlimited else f"{files:,}"
    yield _judged("open files", value, files == unlimited or files >= _FEWEST_OPEN_FILES, cure)

    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if locked == unlimited:
        yield _Finding("locked memory", "ok", "unlimited")
    else:
        cure = (
            "NCCL over InfiniBand needs more. For that, run `ulimit -l unlimited`, or docker run --ulimit memlock=-1."
        )
        yield _Finding("locked memory", "warning" if any(_INFINIBAND.glob("*")) else "note", format_bytes(locked), cure)


def _versions() -> Iterator[_Finding]:
    yield _Finding("python", "ok", platform.python_version())
    if (version := _installed(_PACKAGE)) is None:
        yield _Finding(_PACKAGE, "warning", "not installed", "Install it, so that the versions it needs are known.")
        return
    yield _Finding(_PACKAGE, "ok", version)
    extras = metadata.metadata(_PACKAGE).get_all("Provides-Extra") or []
    for needed in map(Requirement, metadata.requires(_PACKAGE) or []):
        uses = [extra for extra in ("", *extras) if not needed.marker or needed.marker.evaluate({"extra": extra})]
        if uses:
            yield _package(needed, uses[0])


def _package(needed: Requirement, extra: str) -> _Finding:
    version, install = _installed(needed.name), f"pip install '{needed.name}{needed.specifier}'"
    if version is not None and needed.specifier.contains(version, prereleases=True):
        return _Finding(needed.name, "ok", version)
    if extra:
        status: Literal["note", "warning"] = "warning" if version else "note"
        return _Finding(needed.name, status, version or "not installed", f"Only for {extra}: {install}")
    return _Finding(needed.name, "error", version or "not installed", f"Run: {install}")


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
