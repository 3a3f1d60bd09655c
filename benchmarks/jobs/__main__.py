"""Times the table, text, token and JSONL jobs, and prints the rates and their ratios.

The loaders take turns, round after round, and each measurement has its own process. Every epoch is checked.
"""

import argparse
import gc
import itertools
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median

ENVIRONMENT = dict(os.environ)  # Before the next imports take the peers offline.

from benchmarks.data import print_header, print_row  # noqa: E402
from benchmarks.peers import timing  # noqa: E402

from . import jsonl, table, text, tokens  # noqa: E402

ROOT = Path(__file__).parents[2]
RELEASE = "2facf74"

TABLES = {
    "tuned loop": table.tuned_loop,
    "plain loop": table.plain_loop,
    "transform_batch": table.ours,
    "transform_batch, 2 workers": partial(table.ours, num_workers=2),
    "own format": table.own_format,
}
TENFOLD = {"transform_batch": table.ours, "16MB buffer": partial(table.ours, shuffle_buffer="16MB")}
JSONL = {
    "recipe": jsonl.recipe,
    "no hook": jsonl.ours,
    "release": jsonl.ours,
    "no hook, 2 workers": partial(jsonl.ours, num_workers=2),
    "release, 2 workers": partial(jsonl.ours, num_workers=2),
}
# For each set of files: its job, and the loaders. Those named "release" run the code of that commit.
JOBS = {
    "table": (table, TABLES | {"release, transform": table.per_record}),
    "table-small-groups": (table, TABLES),
    "table-tenfold": (table, TENFOLD),
    "table-small-groups-tenfold": (table, TENFOLD),
    "text": (
        text,
        {
            "tuned loop": text.tuned_loop,
            "transform_batch": text.ours,
            "split packs": partial(text.ours, too_long="split"),
            "Hugging Face": text.hugging_face,
            "release, transform": partial(text.ours, in_bulk=False),
        },
    ),
    "tokens": (
        tokens,
        {
            "memmap loop": tokens.memmap_loop,
            "Tokens": tokens.ours,
            "Tokens, 2 workers": partial(tokens.ours, num_workers=2),
            "LitData": tokens.litdata_loader,
        },
    ),
    "jsonl": (jsonl, JSONL),
    "jsonl-130MB": (jsonl, JSONL),
}
RATIOS = [
    *(
        ((files, one), (files, other))
        for files in ("table", "table-small-groups")
        for one, other in [
            ("transform_batch", "tuned loop"),
            ("transform_batch", "plain loop"),
            ("own format", "transform_batch"),
        ]
    ),
    *(
        ((f"{files}-tenfold", "transform_batch"), (files, "transform_batch"))
        for files in ("table", "table-small-groups")
    ),
    (("text", "transform_batch"), ("text", "tuned loop")),
    (("text", "transform_batch"), ("text", "Hugging Face")),
    (("text", "split packs"), ("text", "tuned loop")),
    (("tokens", "Tokens"), ("tokens", "memmap loop")),
    (("tokens", "Tokens"), ("tokens", "LitData")),
    *(
        ((files, one), (files, other))
        for files in ("jsonl", "jsonl-130MB")
        for one, other in [("no hook", "recipe"), ("no hook", "release"), ("no hook, 2 workers", "release, 2 workers")]
    ),
]


def make(name, root):
    folder = root / name
    if folder.exists():
        return
    if name.endswith("-tenfold"):
        make(original := name.removesuffix("-tenfold"), root)
        return table.repeat(folder, root / original, 10)
    {
        "table": lambda: table.make(folder),
        "table-small-groups": lambda: table.make(folder, row_group=10_000),
        "text": lambda: text.make(folder, ENVIRONMENT),
        "tokens": lambda: tokens.make(folder),
        "jsonl": lambda: jsonl.make(folder, 15),
        "jsonl-130MB": lambda: jsonl.make(folder, 130),
    }[name]()


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, loader, root, seconds):
    """The rate from one epoch's first batch to a later one's, and the memory that loading added at its peak."""
    job, loaders = JOBS[name]
    if loader.startswith("release"):
        sys.path.insert(0, str(root / "release"))
    import lightning_shards.datamodule

    assert loader.startswith("release") == lightning_shards.__file__.startswith(str(root))
    before = megabytes("VmRSS")
    batches_of = loaders[loader](root / name, root / "cache")
    starts, epochs = [], []
    for epoch in itertools.count():
        batches = iter(batches_of(epoch))
        first = next(batches)
        starts.append(time.perf_counter())
        skipped = int(epoch > 0 and starts[1] - starts[0] < timing.LONG_EPOCH)
        if epoch > skipped and starts[-1] - starts[skipped] >= seconds:
            break
        epochs.append(list(map(job.summarize, itertools.chain([first], batches))))
    added = megabytes("VmHWM") - before
    return sum([job.count(root / name, one) for one in epochs][skipped:]) / (starts[-1] - starts[skipped]), added


def main():
    parser = argparse.ArgumentParser("make bench-jobs", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--loaders", default="", help="only those whose name this pattern is found in")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1, help="least time per measurement (%(default)s)")
    parser.add_argument("--folder", type=Path, help="keep the files here, for later runs")
    options = parser.parse_args()
    log = ROOT / "build" / "bench.log"
    log.parent.mkdir(exist_ok=True)
    cells = [(name, loader) for name in options.jobs for loader in JOBS[name][1] if re.search(options.loaders, loader)]
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        root = (options.folder or Path(temporary)).absolute()
        archive = subprocess.check_output(["git", "archive", RELEASE, "lightning_shards"], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as release:
            release.extractall(root / "release", filter="data")
        for name in options.jobs:
            timing.isolated(log, make, name, root)
        import datasets  # noqa: F401 - imported once, for all the forked measurements
        import lightning.pytorch  # noqa: F401

        gc.freeze()
        for number in range(options.rounds):
            for cell in cells:
                results[cell].append(timing.isolated(log, measure, *cell, root, options.seconds))
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr, flush=True)
    report(results)


def report(results):
    print_header("Files", "Loader", "Thousands a second", "Range", "Memory added, MB")
    for (name, loader), measured in results.items():
        rates, memory = [rate / 1000 for rate, _ in measured], median(added for _, added in measured)
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        print_row(
            name,
            loader,
            f"{median(rates):,.0f} {JOBS[name][0].UNIT}",
            spread,
            "" if "workers" in loader else f"{memory:.0f}",
        )
    print()
    print_header("Rate of", "Against", "Median of the rounds' ratios", "Range")
    for one, other in RATIOS:
        if one in results and other in results:
            ratios = [a[0] / b[0] for a, b in zip(results[one], results[other], strict=True)]
            print_row(
                ", ".join(one), ", ".join(other), f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"
            )


if __name__ == "__main__":
    main()
