"""A panel of bars for each job."""

from .report import figure, rows_of

_OURS, _LOOP, _RAW, _PREPARED = "#6a2fd0", "#333333", "#8c8c8c", "#d0d0d0"
_LEGEND = {
    _OURS: "lightning_shards",
    _LOOP: "Tuned loop",
    _RAW: "Peer on the raw files",
    _PREPARED: "Peer that converts or loads all first",
}


def _color(row):
    return _OURS if row.is_ours else _LOOP if row.name == "loop" else _PREPARED if row.prepares else _RAW


def _draw_panel(axes, job):
    rows = rows_of(job)
    # A bar that would make the others too short to compare is cut, and its label says so.
    limit = 2.5 * max((row.rate for row in rows if not row.prepares), default=float("inf"))
    bars = axes.barh(range(len(rows)), [min(row.rate, limit) for row in rows], color=list(map(_color, rows)))
    labels = [
        figure(row.rate) + f", after {figure(row.first)} s" * row.prepares + " (bar cut)" * (row.rate > limit)
        for row in rows
    ]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_yticks(range(len(rows)), [row.title for row in rows])
    for label, row in zip(axes.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if row.is_ours else "normal")
    axes.set(xticks=[], xmargin=0.65)
    axes.invert_yaxis()
    axes.set_title(f"{job['title']}: {job['unit']}", loc="left", fontweight="bold")
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_chart(results, path):
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    jobs = results["jobs"].values()
    height = (len(jobs) + 1) // 2
    page = Figure(figsize=(13, 0.8 + 3.2 * height), layout="constrained")
    for number, job in enumerate(jobs):
        _draw_panel(page.add_subplot(height, 2, number + 1), job)
    keys = [Patch(color=color, label=label) for color, label in _LEGEND.items()]
    page.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    page.suptitle(
        "Ours with default settings, and the others at their best. Longer is faster, and each panel has its own scale."
    )
    page.savefig(path, dpi=110)
