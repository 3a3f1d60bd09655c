"""`check`: decodes every record. Neither a bad record nor a bad file keeps it from the rest."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.errors import DataError, printable
from ..contract import FileList, FileSource, IndexedSource, Source, warn_of
from .arguments import flag_hint
from .data import Bad, cache_of, decode, files_of, location_of, source_of
from .output import Report, counted, progress, say


@dataclass
class _Findings:
    """Text is printed as it is found, so that nobody waits for the end, and memory does not grow."""

    as_json: bool
    records: int = 0
    bad: int = 0
    bad_records: list[dict[str, str]] = field(default_factory=list)
    bad_files: list[str] = field(default_factory=list)
    hints: set[str] = field(default_factory=set)

    def add_record(self, file: str, location: str, cause: str) -> None:
        self.bad += 1
        if self.as_json:
            self.bad_records.append({"file": file, "place": location.removeprefix(f"{file}, "), "error": cause})
        self._show(f"{location}: {cause}")

    def add_file(self, message: str) -> None:
        if message not in self.bad_files:
            self.bad_files.append(message)
            self._show(message)

    def _show(self, message: str) -> None:
        if not self.as_json:
            self.hints.add(flag_hint(message))
            if sys.stdout.isatty():
                # Wipes the progress bar. tqdm's own way redraws it after every line, even into a log.
                print("\r\x1b[K", end="")
            say(printable(message))


def run(args: Namespace) -> Report:
    findings = _Findings(args.json)
    sources = list(_sources(source_of(args), cache_of(args), findings))
    warn_of(dict.fromkeys(text for indexed in sources for text in indexed.doubts()))
    with progress("Checking", sum(indexed.records for indexed in sources)) as bar:
        for indexed in sources:
            for file, start, stop in files_of(indexed):
                try:
                    _check_file(indexed, start, stop, findings, bar)
                except (DataError, OSError) as error:
                    findings.add_file(str(error) if printable(file) in printable(str(error)) else f"{file}: {error}")
    if not findings.records and not findings.bad_files:
        raise DataError(f"{sources[0].label} holds no records.")
    verdict = f"Checked {counted(findings.records, 'record')}: {f'{findings.bad:,}' if findings.bad else 'none'} bad."
    if findings.bad_files:
        verdict += f" {counted(len(findings.bad_files), 'file')} could not be read to the end."
    facts = {"records": findings.records, "bad_records": findings.bad_records, "bad_files": findings.bad_files}
    text = "\n".join([*sorted(findings.hints - {""}), verdict])
    return Report(facts, text, failed=bool(findings.bad or findings.bad_files))


def _sources(source: Source, cache_dir: Path, findings: _Findings) -> Iterator[IndexedSource]:
    """One for all the data, as a job has it. Failing that, one for each file that can be indexed."""
    try:
        yield IndexedSource(source, cache_dir)
    except DataError as whole:
        if not isinstance(source, FileSource):
            raise
        files = FileList(source, cache_dir)
        for number in range(len(files.sizes)):
            try:
                yield files.indexed([number])
            except DataError as error:
                findings.add_file(str(error))
        # Files that are each sound may still not fit together.
        findings.add_file(str(whole))


def _check_file(indexed: IndexedSource, start: int, stop: int, findings: _Findings, bar: Any) -> None:
    for first, raws in indexed.raw_rows(start, stop):
        for number, record in enumerate(decode(indexed, first, raws), first):
            if type(record) is Bad:
                findings.add_record(indexed.place(number)[0] or "", location_of(indexed, number), record.cause)
        findings.records += len(raws)
        bar.update(len(raws))
