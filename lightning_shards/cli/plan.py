"""`plan`: what a run would do, from the same objects that a run uses."""

from argparse import Namespace
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from ..base.errors import OptionError
from .data import cache_of, source_of
from .output import Report

_PICTURES = (".png", ".svg", ".pdf")


def run(args: Namespace) -> Report:
    if args.plot is not None:
        _check_plot(args)
    source = source_of(args)
    # These load torch, which takes seconds, so a mistyped argument is reported before them.
    from ..reading.hooks import Hooks, Split
    from ..reports.summary import summarize
    from ..sources.split_data import SplitData
    from ..spec.options import Options
    from ..spec.spec import Spec

    options = Options(
        batch_size=args.batch_size,
        num_workers=args.workers,
        shuffle=args.shuffle,
        shuffle_buffer=args.shuffle_buffer,
        drop_last=args.drop_last,
        sharding=args.sharding,
        cache_dir=cache_of(args),
    )
    spec = Spec(SplitData(source, "train"), options, Hooks(Split("train")), 0, args.ranks, args.seed)
    summary = summarize(spec)
    if args.plot is not None:
        from .plot import draw

        draw(spec).savefig(Path(args.plot).expanduser())
    facts = {name: value for name, value in asdict(summary).items() if not name.startswith("_")}
    return Report(facts, str(summary))


def _check_plot(args: Namespace) -> None:
    path = Path(args.plot).expanduser()
    if path.suffix.lower() not in _PICTURES:
        raise OptionError(f"--plot takes a file name that ends in {', '.join(_PICTURES)}, not {args.plot!r}.")
    if not path.parent.is_dir():
        raise OptionError(f"--plot cannot write {path}: there is no folder {path.parent}.")
    if args.sharding == "files":
        raise OptionError("--plot needs numbered records, and --sharding files has none. Leave one of them out.")
    if find_spec("matplotlib") is None:
        raise OptionError("--plot needs matplotlib. Install it with `pip install matplotlib`.")
