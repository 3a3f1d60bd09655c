"""The page of results, and that of the method. They need only what the JSON holds."""

import os
import platform
import re
import textwrap
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

from .measure import LONGEST, SAMPLE_EVERY, WAITS

CLOSE = 0.75
_PACKAGES = "lightning-shards torch numpy pyarrow simplejpeg tokenizers datasets litdata zephon webdataset spdl"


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
    return {workers for workers, rate in best.items() if rate >= CLOSE * max(best.values())}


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
    header, *lines = (f"| {' | '.join(row)} |" for row in [names, *rows])
    return "\n".join([header, "|---" * len(names) + "|", *lines])


def _wrapped(text, first="", rest=""):
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(" ".join(text.split()), 120, initial_indent=first, subsequent_indent=rest, **options)


def _bullets(items):
    return "\n".join(_wrapped(item, "- ", "  ") for item in items)


def _named(rows, name):
    return next((row for row in rows if row.name == name), None)


def _headline(job):
    rows = rows_of(job)
    ours = _named(rows, "ours")
    loop, peers = _named(rows, "loop"), [row for row in rows if not row.is_ours and row.name != "loop"]
    cells = [job["title"], _ratio(ours, loop) if loop else ""]
    for prepares in False, True:
        peer = next((row for row in peers if row.prepares == prepares), None)
        like = next((row for row in rows if row.is_ours and row.prepares and prepares), ours)
        cached = " with `Cached`" if like is not ours else ""
        cells.append(f"{_ratio(like, peer)}{cached} ({peer.title.partition(',')[0]})" if peer else "")
    return cells


def _section(job):
    names = ["Loader", job["unit"].capitalize(), "First batch, s", "Memory, MB", "Mixing"]
    lines = [
        [row.title, figure(row.rate), figure(row.first), f"{row.memory[0]:,.0f}", f"{row.mixing:.0%}"]
        for row in rows_of(job)
    ]
    return [f"## {job['title']}", _wrapped(job["about"]), _table(names, lines), _bullets(failures(job))]


def _settings(job):
    used = [f"**{loader['title']}.** {loader['about']}" for loader in job["loaders"].values()]
    left_out = [f"Left out: {name}, since {reason}." for name, reason in job["left_out"].items()]
    names = ["Loader", "Workers", f"Range, {job['unit']}", "With other workers", "One pass, s", "Mapped memory, MB"]
    lines = [
        [
            row.title,
            row.workers,
            f"{figure(min(row.rates))} to {figure(max(row.rates))}",
            "; ".join(f"{workers}: {figure(rate)}" for workers, rate in row.others.items()),
            figure(row.one_pass),
            f"{row.memory[1]:,.0f}",
        ]
        for row in rows_of(job)
    ]
    return [f"## {job['title']}", _bullets(used + left_out), _table(names, lines) if lines else ""]


def _method(results):
    return [
        """**Settings.** We run with default settings: no `num_workers`, and no other option for speed. The others are
        tried with 0 and 2 workers, as processes and, where they can, as threads. For images they always have 2, since
        one core decodes half as many. A tuned loop is the fastest short loop that we could write for that job alone.
        It cannot resume, and for text and tables it shuffles within one file only.""",
        f"""**Rounds.** Loaders take turns, and each measurement has a new process. A trial round runs every setting,
        and {results["rounds"]} timed rounds follow. A setting is dropped if it has never reached {CLOSE:.0%} of its
        loader's best rate. A rate is the median of the timed rounds, at the best setting that ran in all of them. A
        ratio is of two such medians. A dropped setting shows the median of its timed rounds, or else its trial.""",
        f"""**Rate.** The consumer does no training, and takes batches for {results["seconds"]:g} s after the first.
        Where batches come in bursts, that grows to {WAITS} times the longest wait, up to {LONGEST}-fold.
        If epochs end in that time, the clock covers whole epochs, from one's first batch to a later one's. If not, it
        runs from the end of the longest wait in the first fifth of that time to the end of the longest in the last
        fifth. So batches that were made ahead earn nothing. Such a stretch leaves out the start of an epoch, and can
        leave out the refill of a shuffle buffer, ours too.""",
        """**First batch.** From the raw files, with the loader's cache empty and the libraries imported. It includes
        indexing, starting workers, and any conversion. A conversion is timed once. The files are in the page cache.""",
        "**One pass** is derived, not timed: the first batch's time, plus the size of the data divided by the rate.",
        f"""**Memory.** The peak PSS, summed over all processes, above that after the imports. It is sampled every
        {SAMPLE_EVERY:g} s in the trial round only, so sampling does not slow the other rounds. It covers the start and
        the timed stretch, and not a conversion. Pages of mapped files count once they are touched, though the kernel
        can drop them, and their part is given below. Files read with `read` do not count. A spawned
        worker's own imports do.""",
        """**Mixing.** The data is cut into 100 parts in file order. This is the number of parts that 64 records in a
        row come from, as a share of a uniform shuffle's.""",
        """**Checks.** Each record carries its number. In every measurement: each batch has the right dtype and row
        shape; no record comes twice in an epoch; an epoch that ends has every record (98% for text, where loaders
        drop what does not fill a row); at most 90% of records follow their neighbour in the file; the second epoch
        begins differently from the first; and the last row of batches 1, 2, 4, 8 and so on equals the raw files'
        content. Noting each batch's numbers is inside the clock, for all loaders alike.""",
        """**Shared code.** All loaders use the same `encode_batch_fast` function, and the decoder of `Images`:
        simplejpeg, and torch's antialiased resize.
        Torch has one thread in each process, as under torchrun. Workers are persistent. LitData converts with
        2 forked processes and keeps its default shuffle. Zephon's 0 workers is its inline runner, and its processes are
        forked. Hugging Face's pause after an epoch of Parquet is turned off. The text is of made-up words, which give
        more tokens than English does.""",
        f"**Hardware.** {results['hardware']}.",
        f"**Versions.** {results['versions']}.",
    ]


def _page(title, parts):
    return "\n\n".join(filter(None, ["<!-- Written by `make bench`. -->", f"# {title}", *parts])) + "\n"


def markdown(results, chart):
    jobs = results["jobs"].values()
    opening = f"""`make bench` times four shuffled jobs, with no training, on {results["hardware"]}. We run with default
    settings, and each peer with its best. The tuned loop is the fastest short loop that we could write for one job. A
    ratio is our rate divided by the other's, and is bold where we are slower."""
    columns = """The time to the first batch includes any conversion. A full shuffle has a mixing of 100%.
    [The method](../benchmarks/jobs/README.md) has the settings, the versions and the spread."""
    names = ["Job", "Tuned loop", "Best peer on raw files", "Best peer that converts or preloads"]
    parts = [
        _wrapped(opening),
        _table(names, map(_headline, jobs)),
        f"![Each loader's rate]({chart})",
        _wrapped(columns),
        *(part for job in jobs for part in _section(job)),
    ]
    return _page("Speed beside other loaders", parts)


def details(results):
    opening = "[Speed](../../docs/speed.md) has the results. `make bench ARGS=--help` says how to run a part."
    settings = (part for job in results["jobs"].values() for part in _settings(job))
    return _page("How the four jobs are measured", [opening, "## Method", _bullets(_method(results)), *settings])
