"""How costs grow with the parts of a `Mix`, the length of documents, the number of files, and a holdout's records.

Each figure is from a new process, and each table compares its rows with its first. Times are CPU time.
"""

import argparse
import gc
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from data import MB, in_new_process, memory, print_header, print_row

from lightning_shards import FromDataset, Mix, Packing, ShardedDataModule, TokenBudget, Tokens

TOKEN_FILES, TOKENS = 3000, 333_333_334


def measured(work, *arguments):
    """The seconds and the bytes that it takes."""
    Path("/proc/self/clear_refs").write_text("5")
    held, began = memory("VmRSS"), time.process_time()
    work(*arguments)
    return time.process_time() - began, memory("VmHWM") - held


def token_files(folder):
    """A trillion tokens, in sparse files that take no room."""
    paths = [folder / f"{number:05}.bin" for number in range(TOKEN_FILES)]
    for path in paths:
        with open(path, "wb") as file:
            file.truncate(2 * TOKENS)
    return paths


def read_tokens(folder, paths, parts, ranks, val=None, state=None):
    sources = {str(part): Tokens(paths[part::parts], 1024, dtype="uint16") for part in range(parts)}
    data = ShardedDataModule(
        Mix(sources) if parts > 1 else sources["0"], val, batch_size=64, cache_dir=folder / "cache"
    )
    loader = data.loader("train", rank=ranks // 2, world_size=ranks)
    if state is not None:
        loader.load_state_dict(state)
    assert next(iter(loader)).shape == (64, 1024)
    return loader.state_dict()


def tokens_in_parts(folder):
    paths, first = token_files(folder), None
    state = in_new_process(read_tokens, folder, paths, 30, 768)
    print_header("A trillion tokens, to the first batch", "Seconds", "Memory added, MB", "Against one source")
    for name, arguments in {
        "One source, 1,024 ranks": (1, 1024),
        "10 parts": (10, 1024),
        "30 parts": (30, 1024),
        "30 parts, 1 rank": (30, 1),
        "30 parts, resumed from 768 ranks": (30, 1024, None, state),
    }.items():
        seconds, added = in_new_process(measured, read_tokens, folder, paths, *arguments)
        first = first or added
        print_row(name, f"{seconds:.1f}", f"{added / MB:.0f}", f"{added / first:.2f}")


def holdouts(folder):
    paths = token_files(folder)
    in_new_process(read_tokens, folder, paths, 1, 1024)
    print_header("Held out of a billion records", "Seconds", "Memory added, MB")
    for share in None, 0.001, 0.1:
        seconds, added = in_new_process(measured, read_tokens, folder, paths, 1, 1024, share)
        print_row(f"{share or 0:.1%}", f"{seconds:.1f}", f"{added / MB:.0f}")


class Documents(ShardedDataModule):
    def transform(self, record, split):
        return np.zeros(record, np.int32)


def state_size(tokens):
    lengths = np.random.default_rng(0).integers(tokens // 2, tokens * 3 // 2, 1000).tolist()
    loader = Documents(FromDataset(lengths), batch_size=8, batching=Packing(512, "split")).loader("train")
    next(iter(loader))
    return len(json.dumps(loader.state_dict()))


def long_documents(folder):
    first = None
    print_header('Tokens in a document, with too_long="split"', "A rank's state as JSON, KB", "Against the first")
    for tokens in 2000, 20_000, 200_000:
        size = in_new_process(state_size, tokens)
        first = first or size
        print_row(f"{tokens:,}", f"{size / 1000:.1f}", f"{size / first:.2f}")


def first_batch(source, folder, batching=None):
    next(iter(ShardedDataModule(source, batching=batching, cache_dir=folder / "cache").loader("train")))


def print_growth(unit, costs):
    """`costs` has the seconds and bytes for each count."""
    print_header(unit, "Seconds", "Memory added, MB", "Time for each, against the first")
    first = None
    for count, (seconds, added) in costs.items():
        first = first or seconds / count
        print_row(f"{count:,}", f"{seconds:.2f}", f"{added / MB:.0f}", f"{seconds / count / first:.2f}")


def many_parts(folder):
    paths, costs = [folder / f"{number:04}.jsonl" for number in range(1000)], {}
    for path in paths:
        path.write_bytes(b"[1, 2, 3, 4]\n" * 1000)
    for count in 100, 300, 1000:
        start = first_batch, Mix({path.stem: path for path in paths[:count]}), folder, TokenBudget(256)
        costs[count] = min(in_new_process(measured, *start) for _ in range(3))
    print_growth("Parts, to the first batch with batching", costs)


def write_files(folder, numbers):
    for number in numbers:
        (folder / f"{number:06}.jsonl").write_bytes(b'{"id": %d, "text": "a short record"}\n' % number * 4)


def many_files(folder):
    (data := folder / "data").mkdir()
    costs = {}
    for count in 20_000, 200_000:
        write_files(data, range(max(costs, default=0), count))
        costs[count] = in_new_process(measured, first_batch, data, folder / str(count))
    print_growth("JSONL files, to the first batch with no index", costs)


def main():
    cases = {case.__name__: case for case in (tokens_in_parts, long_documents, many_parts, many_files, holdouts)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=list(cases), choices=cases)
    parser.add_argument("--folder", help="where the files go for the time of the run; default: the temporary folder")
    options = parser.parse_args()
    gc.collect()
    for case in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
            cases[case](Path(temporary))
        print()


if __name__ == "__main__":
    main()
