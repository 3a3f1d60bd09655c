"""`cache`: shows or clears. A `cache_dir` may hold anything, so files are picked by the names that we give them."""

import re
import stat
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import OptionError
from ..storage import cache_folder, node_store, unpacked
from ..storage.packs import PACK_NAME
from ..storage.sizes import format_bytes
from .data import cache_of
from .output import Report, counted, table

# For each kind: where its files lie, and their names.
_KINDS = {
    "indexes": ("index-v[0-9]*/**/*", rf"[0-9a-f]{{32}}\.index|{PACK_NAME.pattern}"),
    "seek_tables": ("index-v[0-9]*/*", r"[0-9a-f]{32}\.seek"),
    "drafts": ("index-v[0-9]*/drafts/*", r"tmp\w{8}\.tmp"),
    "listings": ("listings-v[0-9]*/*", r"[0-9a-f]{32}\.listing"),
    "holdout_fields": ("fields-v[0-9]*/*", r"[0-9a-f]{32}\.npy"),
    "unpacked_copies": ("unpacked-v[0-9]*/*", unpacked.COPY_NAME),
    "unpacked_drafts": ("unpacked-v[0-9]*/*", unpacked.DRAFT_NAME),
    "remote_pages": ("remote-v[0-9]*/[0-9a-f][0-9a-f]/*", r"[0-9a-f]{30}"),
    "shared_stores": ("shared-[0-9]*/*@*/*", r"[0-9a-f]+\.(items|draft)"),
}


def run(args: Namespace) -> Report:
    folder = cache_of(args)
    if args.cache_dir is not None and not folder.is_dir():
        raise OptionError(f"There is no folder {folder}. Give --cache-dir the job's cache_dir.")
    before = _usage(folder)
    if args.action == "show":
        return Report({"cache_dir": str(folder), "holds": before}, f"{folder}\n{_table(before)}")
    errors = list(_clear(folder))
    after = _usage(folder)
    removed = {
        unit: sum(max(before[kind][unit] - after[kind][unit], 0) for kind in _KINDS) for unit in ("files", "bytes")
    }
    lines = [f"Removed {counted(removed['files'], 'file')} ({format_bytes(removed['bytes'])}) from {folder}."]
    if errors:
        lines.append(f"{counted(len(errors), 'file')} could not be removed. The first is {errors[0]}.")
    if kept := {kind: usage for kind, usage in after.items() if usage["files"]}:
        lines += ["Left:" if errors else "Left, since a job may be using them:", _table(kept)]
    facts = {"cache_dir": str(folder), "removed": removed, "holds": after, "errors": errors}
    return Report(facts, "\n".join(lines), failed=bool(errors))


def _files(folder: Path, kind: str) -> Iterator[tuple[Path, int, float]]:
    """With the size and the age of each."""
    where, name = _KINDS[kind]
    for path in folder.glob(where):
        with suppress(OSError):
            if re.fullmatch(name, path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                yield path, status.st_size, time.time() - status.st_mtime


def _usage(folder: Path) -> dict[str, dict[str, int]]:
    sizes = {kind: [size for _, size, _ in _files(folder, kind)] for kind in _KINDS}
    return {kind: {"files": len(sizes[kind]), "bytes": sum(sizes[kind])} for kind in _KINDS}


def _clear(folder: Path) -> Iterator[str]:
    """Yields what went wrong. Locks and folders stay, since a running job counts on them."""
    for kind in _KINDS:
        for path, _, age in _files(folder, kind) if kind != "shared_stores" else ():
            try:
                if not kind.endswith("drafts") or age > cache_folder.ABANDONED_AFTER:
                    path.unlink(missing_ok=True)
            except OSError as error:
                yield f"{path}: {error.strerror}"
    if any(_files(folder, "shared_stores")):
        # The sweep that starts each job, which spares what any process holds.
        node_store.prepare_folder(folder)


def _table(usage: dict[str, dict[str, int]]) -> str:
    return table(
        [
            (f"  {kind.replace('_', ' ')}", counted(held["files"], "file"), format_bytes(held["bytes"]))
            for kind, held in usage.items()
        ]
    )
