"""Times four jobs beside a tuned loop and the peers, and checks what each loader delivered.

A run with the default jobs, loaders and seconds, and 3 rounds or more, writes docs/speed.md, docs/speed.png
and benchmarks/jobs/README.md. Any other run writes only under build/.
"""

import argparse
import gc
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from inspect import getdoc
from pathlib import Path

from . import images, report, table, text, tokens
from .chart import draw_chart
from .check import check
from .measure import LONGEST, Failed, Memory, consume, isolated, seconds_of

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build"
JOBS = {"text": text, "table": table, "tokens": tokens, "images": images}
# The table job without the peers: what differs, and the options of its `make`.
VARIANTS = {
    "table-own-format": ("the same files", {}),
    "table-small-groups": ("row groups of 10,000", {"row_group": 10_000}),
    "table-tenfold": ("ten times the files", {"copies": 10}),
    "table-small-groups-tenfold": ("row groups of 10,000 and ten times the files", {"row_group": 10_000, "copies": 10}),
}
# Imported once, before any clock starts, for all the forked measurements.
IMPORTS = (
    "lightning_shards.api.datamodule datasets litdata polars spdl.pipeline webdataset zephon.pipeline zephon.work "
    "pyarrow.dataset simplejpeg"
)


def parse():
    names = sorted({name for job in JOBS.values() for name in job.LOADERS} | set(table.OURS_ALONE))
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, *VARIANTS], default=list(JOBS))
    parser.add_argument("--loaders", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3, help="after the trial round; 0 reports that one (%(default)s)")
    parser.add_argument("--seconds", type=float, default=3, help="of batches in each measurement (%(default)s)")
    parser.add_argument("--folder", type=Path, help="keep the data here, for later runs")
    parser.add_argument("--reuse", action="store_true", help="take conversions and their times from --folder")
    parser.add_argument("--report-only", nargs="?", const=BUILD / "speed.json", type=Path, metavar="JSON")
    options = parser.parse_args()
    same = all(getattr(options, name) == parser.get_default(name) for name in ("jobs", "loaders", "seconds", "reuse"))
    options.full = same and options.rounds >= 3
    return options


def say(*words):
    print(*words, file=sys.stderr, flush=True)


class Bench:
    """One job's files, and the results of its loaders as they go in the JSON."""

    def __init__(self, name, root, options):
        self.name, self.options, self.job = name, options, JOBS.get(name, table)
        variant, self.layout = VARIANTS.get(name, ("", {}))
        self.folder, self.raw = root / name, root / name / "raw"
        self.isolated = partial(isolated, BUILD / "bench.log")
        known = table.OURS_ALONE if variant else self.job.LOADERS
        self.loaders = [loader for loader in known.values() if loader.name in options.loaders]
        self.results = {
            "title": ", ".join(filter(None, [self.job.TITLE, variant])),
            "about": getdoc(self.job),
            "unit": self.job.UNIT,
            "scale": self.job.SCALE,
            "left_out": {} if variant else self.job.LEFT_OUT,
            "loaders": {
                loader.name: {
                    "title": loader.title,
                    "about": getdoc(loader.epochs),
                    "prepares": bool(loader.convert or loader.preloads),
                    "conversion": 0,
                    "settings": {str(workers): {"rounds": []} for workers in loader.tries},
                }
                for loader in self.loaders
            },
        }

    def prepare(self):
        if not (made := self.folder / "made").exists():
            seconds = self.isolated(600, seconds_of, partial(self.job.make, **self.layout), emptied(self.raw))
            made.touch()
            say(f"{self.name}: made in {seconds:.1f} s")
        self.results["rows"] = self.isolated(60, self.job.rows_in, self.raw)
        for loader in (loader for loader in self.loaders if loader.convert):
            folder, timed = self.folder / loader.name, self.folder / f"{loader.name}.seconds"
            try:
                if not (self.options.reuse and timed.exists()):
                    timed.unlink(missing_ok=True)
                    timed.write_text(str(self.isolated(600, seconds_of, loader.convert, self.raw, emptied(folder))))
                self.results["loaders"][loader.name]["conversion"] = seconds = float(timed.read_text())
                say(f"{self.name}, {loader.name}: converted in {seconds:.1f} s")
            except Failed as cause:
                for setting in self.results["loaders"][loader.name]["settings"].values():
                    setting["failed"] = str(cause)
                say(f"{self.name}, {loader.name}: conversion failed: {cause}")

    def run_round(self, number):
        """Round 0 is the trial: it has every setting, and samples the memory. The others have the quicker settings."""
        for loader in self.loaders:
            settings = self.results["loaders"][loader.name]["settings"]
            contenders = report.contenders(settings, number)
            for workers in (workers for workers in loader.tries if str(workers) in contenders):
                setting, began = settings[str(workers)], time.monotonic()
                try:
                    result = self.measure(loader, workers, None if number else Memory())
                    setting.update({"rounds": [*setting["rounds"], result]} if number else {"trial": result})
                    outcome = f"{report.figure(result['rate'] * self.job.SCALE)} {self.job.UNIT}"
                except Failed as cause:
                    setting["failed"], outcome = str(cause), f"failed: {cause}"
                took = time.monotonic() - began
                say(f"round {number}: {self.name}, {loader.name}, workers {workers}: {outcome} ({took:.1f} s)")

    def measure(self, loader, workers, memory):
        folder = self.folder / loader.name if loader.convert else self.raw
        cache, keys, seconds = emptied(self.folder / "cache"), self.folder / "keys", self.options.seconds
        arguments = self.job, loader, folder, cache, workers, seconds, keys
        delivery = self.isolated(45 + LONGEST * seconds, consume, *arguments, meanwhile=memory and memory.sample)
        mixing = self.isolated(120, check, self.job, self.raw, delivery, keys, self.layout.get("copies", 1))
        result = {"rate": delivery.rows_per_second(), "first": delivery.times[0], "mixing": mixing}
        return result | {"epochs": len(delivery.epochs) - 1, "memory": memory and memory.peak}


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run(options):
    (BUILD / "bench.log").write_text("")
    with tempfile.TemporaryDirectory() as temporary:
        # What the peers cache goes when the run ends.
        tempfile.tempdir = os.environ["TMPDIR"] = temporary
        os.environ.update(HF_HOME=f"{temporary}/hf", LITDATA_CACHE_DIR=f"{temporary}/litdata")
        environment = dict(os.environ)
        for name in IMPORTS.split():
            importlib.import_module(name)
        # One library's limits on threads must not reach another, nor its modules another's garbage collections.
        os.environ.clear()
        os.environ.update(environment)
        gc.freeze()
        benches = [Bench(name, (options.folder or Path(temporary)).absolute(), options) for name in options.jobs]
        for bench in benches:
            bench.prepare()
        os.sync()  # Or the kernel would write the new files out during the first measurements.
        for number in range(1 + options.rounds):
            for bench in benches:
                bench.run_round(number)
    tempfile.tempdir = None
    setup = {name: getattr(options, name) for name in ("full", "rounds", "seconds")}
    return setup | report.machine() | {"jobs": {bench.name: bench.results for bench in benches if bench.loaders}}


def main():
    options, began = parse(), time.monotonic()
    BUILD.mkdir(exist_ok=True)
    results = json.loads(options.report_only.read_text()) if options.report_only else run(options)
    stem = "speed" if results["full"] else "speed-partial"
    if not options.report_only:
        (BUILD / f"{stem}.json").write_text(json.dumps(results, indent=1))
    page = (ROOT / "docs" if results["full"] else BUILD) / f"{stem}.md"
    print(content := report.markdown(results, f"{stem}.png"))
    page.write_text(content)
    details = Path(__file__).with_name("README.md") if results["full"] else BUILD / f"{stem}-details.md"
    details.write_text(report.details(results))
    draw_chart(results, page.with_suffix(".png"))
    say(f"Wrote {page} in {time.monotonic() - began:.0f} s. The loaders' output is in {BUILD / 'bench.log'}.")
    return any(report.failures(job) for job in results["jobs"].values())


if __name__ == "__main__":
    sys.exit(main())
