"""`cache`: shows or clears the files that are ours, of any version."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import OptionError
from ..base.sizes import format_bytes
from ..cache import KINDS, UNPACKED_COPIES, files_of, node_store
from .data import cache_of
from .output import Report, counted, table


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
        unit: sum(max(before[kind][unit] - after[kind][unit], 0) for kind in before) for unit in ("files", "bytes")
    }
    lines = [f"Removed {counted(removed['files'], 'file')} ({format_bytes(removed['bytes'])}) from {folder}."]
    if errors:
        lines.append(f"{counted(len(errors), 'file')} could not be removed. The first is {errors[0]}.")
    if kept := {kind: usage for kind, usage in after.items() if usage["files"]}:
        lines += ["Left:" if errors else "Left, since a job may be using them:", _table(kept)]
    facts = {"cache_dir": str(folder), "removed": removed, "holds": after, "errors": errors}
    return Report(facts, "\n".join(lines), failed=bool(errors))


def _usage(folder: Path) -> dict[str, dict[str, int]]:
    sizes: dict[str, list[int]] = {kind.name: [] for kind in KINDS} | {"drafts": [], "unpacked_drafts": []}
    for kind in KINDS:
        drafts = "unpacked_drafts" if kind is UNPACKED_COPIES else "drafts"
        for file in files_of(kind, folder):
            sizes[drafts if file.is_draft else kind.name].append(file.size)
    sizes["shared_stores"] = [file.size for file in node_store.stored_items(folder)]
    return {name: {"files": len(found), "bytes": sum(found)} for name, found in sizes.items()}


def _clear(folder: Path) -> Iterator[str]:
    """Yields what went wrong. Locks and folders stay, since a running job counts on them."""
    for kind in KINDS:
        for file in files_of(kind, folder):
            try:
                if not file.may_be_in_work:
                    Path(file.path).unlink(missing_ok=True)
            except OSError as error:
                yield f"{file.path}: {error.strerror}"
    if any(node_store.stored_items(folder)):
        # The sweep that starts each job, which spares what any process holds.
        node_store.prepare_folder(folder)


def _table(usage: dict[str, dict[str, int]]) -> str:
    return table(
        [
            (f"  {kind.replace('_', ' ')}", counted(held["files"], "file"), format_bytes(held["bytes"]))
            for kind, held in usage.items()
        ]
    )
