"""The page of results. It needs only what the JSON holds."""

import os
import platform
import re
import textwrap
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

from .measure import LONGEST, SAMPLE_EVERY, WAITS

CLOSE_IN_TRIAL, CLOSE = 0.5, 0.8
_PACKAGES = "lightning-shards torch numpy pyarrow pillow tokenizers datasets litdata zephon webdataset spdl"


def machine():
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _PACKAGES.split())]
    processor = named[1] if named else platform.machine()
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, {platform.system()}",
        "versions": ", ".join(versions),
    }


def contenders(settings, number):
    """The settings that run in round `number`: those that were in the last one, and may still be the loader's best."""
    running = {workers: one for workers, one in settings.items() if "failed" not in one}
    if number == 0:
        return set(running)
    best = {
        workers: max(run["rate"] for run in [one["trial"], *one["rounds"]])
        for workers, one in running.items()
        if len(one["rounds"]) == number - 1
    }
    share = CLOSE_IN_TRIAL if number == 1 else CLOSE
    return {workers for workers, rate in best.items() if rate >= share * max(best.values())}


@dataclass
class Row:
    """A loader at its best setting."""

    name: str
    title: str
    prepares: bool
    workers: str
    rates: list
    first: float
    one_pass: float
    memory: list
    mixing: float
    others: dict

    @property
    def rate(self):
        return median(self.rates)

    @property
    def is_ours(self):
        return self.title.startswith("lightning_shards")


def rows_of(job):
    """The quickest first."""
    rows = []
    for name, loader in job["loaders"].items():
        settings = {workers: one for workers, one in loader["settings"].items() if "failed" not in one}
        if not settings:
            continue
        runs = {workers: one["rounds"] or [one["trial"]] for workers, one in settings.items()}
        rates = {workers: [run["rate"] * job["scale"] for run in some] for workers, some in runs.items()}
        best = max(settings, key=lambda workers: (len(settings[workers]["rounds"]), median(rates[workers])))
        first = loader["conversion"] + median(run["first"] for run in runs[best])
        row = Row(
            name,
            loader["title"],
            loader["prepares"],
            best,
            rates[best],
            first,
            one_pass=first + job["rows"] * job["scale"] / median(rates[best]),
            memory=settings[best]["trial"]["memory"],
            mixing=median(run["mixing"] for run in runs[best]),
            others={workers: median(some) for workers, some in rates.items() if workers != best},
        )
        rows.append(row)
    return sorted(rows, key=lambda row: -row.rate)


def failures(job):
    return [
        f"Failed: {loader['title']}, with workers {workers}: `{setting['failed']}`"
        for loader in job["loaders"].values()
        for workers, setting in loader["settings"].items()
        if "failed" in setting
    ]


def figure(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _ratio(ours, other):
    """In bold where we lose."""
    if ours is None or ours is other:
        return ""
    ratio = ours.rate / other.rate
    shown = f"{ratio:.3f}x" if ratio < 0.1 else f"{figure(ratio)}x"
    return f"**{shown}**" if round(ratio, 2) < 1 else shown


def _table(names, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [names, ["---"] * len(names), *rows])


def _wrapped(text, first="", rest=""):
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(" ".join(text.split()), 120, initial_indent=first, subsequent_indent=rest, **options)


def _bullets(items):
    return "\n".join(_wrapped(item, "- ", "  ") for item in items)


def _named(rows, name):
    return next((row for row in rows if row.name == name), None)


def _headline(job):
    rows = rows_of(job)
    ours, loop = _named(rows, "ours"), _named(rows, "loop")
    peers = [row for row in rows if not row.is_ours and row is not loop]
    cells = [f"{job['title']}, {job['unit']}", figure(ours.rate) if ours else ""]
    cells.append(f"{figure(loop.rate)} ({_ratio(ours, loop)})" if loop else "")
    for prepares in False, True:
        peer = next((row for row in peers if row.prepares == prepares), None)
        wait = f", after {figure(peer.first)} s" if peer and prepares else ""
        cells.append(f"{peer.title}: {figure(peer.rate)} ({_ratio(ours, peer)}){wait}" if peer else "")
    return [cell.replace(" ()", "") for cell in cells]


def _section(job):
    rows = rows_of(job)
    names = ["Loader", job["unit"].capitalize(), "Ours / this", "Workers", "First batch, s", "One pass (derived), s"]
    names += ["Peak memory, MB", "Mixing", "Rate with other workers"]
    lines = [
        [
            row.title,
            f"{figure(row.rate)} ({figure(min(row.rates))} to {figure(max(row.rates))})",
            _ratio(_named(rows, "ours"), row),
            row.workers,
            figure(row.first),
            figure(row.one_pass),
            f"{row.memory[0]:,.0f}" + (f" ({row.memory[1]:,.0f} mapped)" if row.memory[1] >= 50 else ""),
            f"{row.mixing:.0%}",
            "; ".join(f"{workers}: {figure(rate)}" for workers, rate in row.others.items()),
        ]
        for row in rows
    ]
    return [f"## {job['title']}", _wrapped(job["about"]), _table(names, lines), _bullets(failures(job))]


def _settings(job):
    used = [f"**{loader['title']}.** {loader['about']}" for loader in job["loaders"].values()]
    left_out = [f"Left out: {name}, since {reason}." for name, reason in job["left_out"].items()]
    return [f"### Settings: {job['title'].lower()}", _bullets(used + left_out)]


def _method(results):
    return [
        f"""**Rounds.** Loaders take turns, and each measurement has a new process. A trial round runs each loader with
        0 and 2 workers, as processes and, where listed, as threads. Timed rounds follow: {results["rounds"]} in this
        run. A setting is dropped if it has under {CLOSE_IN_TRIAL:.0%} of its loader's best rate in the trial, or later
        if it has never reached {CLOSE:.0%}. A rate is the median of the timed rounds, with the range in brackets, at
        the best setting that ran in all of them. A ratio is of two such medians. A dropped setting shows the median of
        its timed rounds, or else its trial.""",
        f"""**Rate.** The consumer does no training, and takes batches for {results["seconds"]:g} s after the first.
        Where batches come in bursts, that grows to {WAITS} times the longest wait, up to {LONGEST}-fold.
        If epochs end in that time, the clock covers whole epochs, from one's first batch to a later one's. If not, it
        runs from the end of the longest wait in the first fifth of that time to the end of the longest in the last
        fifth. So batches that were made ahead earn nothing. Such a stretch leaves out the start of an epoch, and can
        leave out the refill of a shuffle buffer, ours too.""",
        """**First batch.** From the raw files, with the loader's cache empty and the libraries imported. It includes
        indexing, starting workers, and any conversion. A conversion is timed once. The files are in the page cache.""",
        "**One pass** is derived, not timed: the first batch's time, plus the size of the data divided by the rate.",
        f"""**Peak memory.** PSS summed over all processes, above that after the imports. It is sampled every
        {SAMPLE_EVERY:g} s in the trial round only, so sampling does not slow the other rounds. It covers the start and
        the timed stretch, and not a conversion. Pages of mapped files count once they are touched, though the kernel
        can drop them, and their part is in brackets from 50 MB. Files read with `read` do not count. A spawned
        worker's own imports do.""",
        """**Mixing.** The data is cut into 100 parts in file order. This is the number of parts that 64 records in a
        row come from, as a share of a uniform shuffle's.""",
        """**Checks.** Each record carries its number. In every measurement: each batch has the right dtype and row
        shape; no record comes twice in an epoch; an epoch that ends has every record (98% for text, where loaders
        drop what does not fill a row); at most 90% of records follow their neighbour in the file; the second epoch
        begins differently from the first; and the last row of batches 1, 2, 4, 8 and so on equals the raw files'
        content. Noting each batch's numbers is inside the clock, for all loaders alike.""",
        """**Shared code.** All loaders use the same `encode_batch_fast` call, and the same Pillow calls to decode and
        resize. Torch has one thread in each process, as under torchrun. Workers are persistent. LitData converts with
        2 forked processes and keeps its default shuffle. Zephon's 0 workers is its inline runner, and its processes are
        forked. Hugging Face's pause after an epoch of Parquet is turned off. The text is of made-up words, which give
        more tokens than English does.""",
        f"**Hardware.** {results['hardware']}.",
        f"**Versions.** {results['versions']}.",
    ]


def markdown(results, chart):
    jobs = results["jobs"].values()
    opening = """`make bench` times four jobs. Each is beside a tuned loop, which is the fastest short loop that we
    could write for that job alone, and beside the peers that can do it. Every loader shuffles, and is shown at its best
    number of workers. A ratio is our rate divided by the other's, and is bold where we are slower."""
    names = ["Job", "lightning_shards", "Tuned loop", "Best peer on the raw files"]
    parts = [
        "<!-- Written by `make bench`. -->",
        "# Speed beside other loaders",
        _wrapped(opening),
        _table([*names, "Best peer that converts or loads all first"], map(_headline, jobs)),
        f"![The rate of each loader in each job]({chart})",
        *(part for job in jobs for part in _section(job)),
        "## Method",
        _bullets(_method(results)),
        *(part for job in jobs for part in _settings(job)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
