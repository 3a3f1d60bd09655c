"""Peak memory and time for records inside one JSON document, against the same records as JSONL. Linux only.

Each file is indexed and then read for a shuffled epoch, in a new interpreter. "Above imports" leaves out what Python,
torch and Lightning take before any file is opened. The formats "empty-objects" (one line of `{},`, 192 MB at the
default size), "blank-lines" and "sparse" (a record for each 10,000 blank lines) run under a 3 GB cap on the process's
data. The first must be refused.
"""

import resource
import tempfile
import time
from pathlib import Path

from data import MB, count_of, in_new_process, parser_of, print_header, print_row, write
from memory import peak

from lightning_shards import JsonLines, ShardedDataModule, ShardsError

# The field, the text before the records, and the text after.
DOCUMENTS = {"field": ("data", b'{"info": {}, "data": [', b"]}"), "keyed": ("*", b"{", b"}")}
LIMITS = ["empty-objects", "blank-lines", "sparse"]
CAP = 3000 * MB


def write_document(name, lines):
    """All on one line."""
    _, before, after = DOCUMENTS[name]
    path = lines.with_name(f"{name}.json")
    with open(lines, "rb") as records, open(path, "wb") as file:
        for number, line in enumerate(records):
            key = b'"id%d": ' % number if name == "keyed" else b""
            file.write((b", " if number else before) + key + line[:-1])
        file.write(after)
    return path


def run(path, field=None, limit="256MB", cap=resource.RLIM_INFINITY):
    """The number of records or the error, the seconds to index and to read, and the peak with and without imports."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    imports, began = peak(), time.perf_counter()
    source = JsonLines(path, field=field, max_record_bytes=limit)
    data = ShardedDataModule(source, batch_size=64, cache_dir=path.parent / "cache")
    try:
        data.prepare_data()
    except ShardsError as error:
        return f"`{str(error).replace(str(path), path.name)}`", time.perf_counter() - began, 0, peak(), peak() - imports
    indexed = time.perf_counter()
    count = sum(len(batch["id"]) for batch in data.loader("train"))
    return count, indexed - began, time.perf_counter() - indexed, peak(), peak() - imports


def compare(names, folder, megabytes):
    print_header("Format", "Index, s", "Epoch, s", "Peak, MB", "To JSONL", "Above imports, MB", "To JSONL")
    lines, base = write("jsonl", folder, megabytes, repeat=True), None
    for name in ["jsonl", *names]:
        path, field = (lines, None) if name == "jsonl" else (write_document(name, lines), DOCUMENTS[name][0])
        count, index, epoch, *peaks = in_new_process(run, path, field, method="spawn")
        if count != count_of("jsonl", megabytes):
            raise RuntimeError(f"{path.name} gave {count}.")
        base = base or peaks
        cells = [cell for own, other in zip(peaks, base, strict=True) for cell in (f"{own:.0f}", f"{own / other:.2f}x")]
        print_row(name, f"{index:.1f}", f"{epoch:.1f}", *cells)
        if path != lines:
            path.unlink()
    lines.unlink()


def write_past_limit(name, path, megabytes):
    record = b'{"id": 1}\n'
    before, piece, after = {
        "empty-objects": (b"[", b"{}," * 64_000, b"{}]\n"),
        "blank-lines": (record, b"\n" * MB, record),
        "sparse": (b"", (record + b"\n" * (10_000 - len(record))) * 100, b""),
    }[name]
    with open(path, "wb") as file:
        file.writelines([before, *[piece] * int(megabytes), after])


def past_limits(names, folder, megabytes):
    print_header("Format", "File, MB", "Index, s", "Epoch, s", "Peak, MB", "Above imports, MB", "Records or error")
    for name in names:
        path = Path(folder, f"{name}.jsonl")
        write_past_limit(name, path, megabytes)
        outcome, index, epoch, *peaks = in_new_process(run, path, None, int(megabytes * 256_000), CAP, method="spawn")
        size = f"{path.stat().st_size / MB:.0f}"
        print_row(name, size, f"{index:.1f}", f"{epoch:.1f}", *(f"{one:.0f}" for one in peaks), outcome)
        path.unlink()


def main():
    options = parser_of(__doc__, 1000, [*DOCUMENTS, *LIMITS]).parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for measure, choices in (compare, DOCUMENTS), (past_limits, LIMITS):
            if names := [name for name in options.formats if name in choices]:
                measure(names, folder, options.megabytes)
                print()


if __name__ == "__main__":
    main()
