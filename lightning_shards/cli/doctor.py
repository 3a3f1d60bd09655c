"""`doctor`: what about this machine may slow or stop a job. It imports no package that it reports on."""

import os
import platform
import sys
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from packaging.requirements import Requirement

from ..base.machine import usable_cores
from ..base.sizes import format_bytes
from .output import Report, table

_PACKAGE = "lightning-shards"
_INFINIBAND = Path("/sys/class/infiniband")
_FEWEST_CORES, _FEWEST_OPEN_FILES = 4, 4096


class _Finding(NamedTuple):
    name: str
    status: Literal["ok", "note", "warning", "error"]
    value: str
    cure: str | None = None


def run(args: Namespace) -> Report:
    findings = [_cores(), *_limits(), *_versions()]
    rows = table([(finding.status, finding.name, finding.value) for finding in findings]).splitlines()
    lines = [row + (f"\n{'':9}{f.cure}" if f.cure else "") for row, f in zip(rows, findings, strict=True)]
    failed = any(finding.status == "error" for finding in findings)
    return Report({"checks": [finding._asdict() for finding in findings]}, "\n".join(lines), failed)


def _judged(name: str, value: str, fine: bool, cure: str) -> _Finding:
    return _Finding(name, "ok", value) if fine else _Finding(name, "warning", value, cure)


def _cores() -> _Finding:
    present = os.cpu_count() or 1
    usable = usable_cores()
    cure = "Workers can use only these. Ask for more (docker run --cpus, SLURM's --cpus-per-task)."
    return _judged("cores", f"{usable:g} usable of {present}", usable >= _FEWEST_CORES, cure)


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
    seen = {_PACKAGE}  # Extras share packages, and ask for each other.
    for needed in map(Requirement, metadata.requires(_PACKAGE) or []):
        uses = [extra for extra in ("", *extras) if not needed.marker or needed.marker.evaluate({"extra": extra})]
        if uses and needed.name not in seen:
            seen.add(needed.name)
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
