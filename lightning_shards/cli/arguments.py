"""The command line's grammar. It imports only the standard library, so that `--help` answers at once."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

# The flags that are passed to the source. A format takes those that its constructor has.
SOURCE_OPTIONS = (
    *("encoding", "delimiter", "skip_lines", "quoting", "quotechar", "escapechar", "header", "names", "fill", "types"),
    *("field", "columns", "partitioning", "records", "length", "dtype", "overlap", "max_record_bytes"),
    *("storage_options", "unpack", "match", "label"),
)
# Each value of --records, with the format that it is for.
RECORDS = {"lines": "text", "paragraphs": "text", "rows": "arrays", "arrays": "arrays"}


def _format_names() -> list[str]:
    """The formats are imported only once they are needed."""
    from ..catalog.registry import FORMATS

    return list(FORMATS)


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def flag_hint(message: str) -> str:
    """The package's messages give their cures in Python. This names the flags that do the same."""
    flags = [flag_of(option) for option in SOURCE_OPTIONS if f"{option}=" in message]
    flags = [f"{flag} or --no-{flag[2:]}" if flag in ("--quoting", "--header") else flag for flag in flags]
    if "use Tokens(" in message:
        return "On the command line: --length N."
    if "does not follow from its extension" in message or "name the source" in message:
        flags.append(f"--format {{{','.join(_format_names())}}}")
    return f"On the command line: {', '.join(flags)}." if flags else ""


def without_credentials(message: str, arguments: Sequence[str]) -> str:
    """Any argument may be a signed URL or the JSON of --storage-options, and any message may quote it."""
    from ..storage import redact

    for argument in arguments:
        for value in argument, argument.partition("=")[2] * argument.startswith("-"):
            safe = "{***}" if re.match(r"\s*\{.*:", value, re.DOTALL) else redact(value)
            if safe != value:
                message = message.replace(value, safe).replace(repr(value)[1:-1], safe)
                # As it comes out of a path.
                message = message.replace(value.replace("//", "/"), safe)
    return message


class _Parser(ArgumentParser):
    _given: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._given = args
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        super().error(without_credentials(message, self._given or ()))


def parser() -> ArgumentParser:
    root = _Parser("lightning-shards", description="Look at your data and your machine before a job starts.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> ArgumentParser:
        one = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        one.add_argument("--json", action="store_true", help="print one JSON object")
        one.add_argument("--traceback", action="store_true", help="show where an error was raised")
        return one

    plan = command("plan", "show what a run would do: steps, dropped records, padding and the cost of reading")
    _add_run(plan)
    _add_data(plan)
    stats = command("stats", "show lengths, what is kept and cut, and the steps in a pass, from a sample")
    _add_stats(stats)
    _add_data(stats, "*")
    _add_data(command("index", "build the index ahead of a job"))
    _add_data(command("check", "decode everything, and list each bad record by file and line"))
    peek = command("peek", "show the first records")
    peek.add_argument("-n", "--count", type=_at_least(1), default=5, metavar="N", help="how many (default: 5)")
    _add_data(peek)
    cache = command("cache", "show or clear the cache folder")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help="(default: show)")
    _add_cache_dir(cache)
    command("doctor", "check this machine's cores, limits and package versions")
    return root


def _add_run(plan: ArgumentParser) -> None:
    add = plan.add_argument_group("the run", "These mean what they do on ShardedDataModule.").add_argument
    add("--ranks", type=_at_least(1), default=1, metavar="R", help="data-parallel ranks on all nodes (default: 1)")
    add("--workers", type=_at_least(0), default=0, metavar="W", help="workers per rank (default: 0)")
    add("--batch-size", type=_at_least(1), default=32, metavar="B", help="records per batch and rank (default: 32)")
    add("--drop-last", action="store_true", help="full batches only")
    add("--no-shuffle", dest="shuffle", action="store_false", help="file order, as val, test and predict have it")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="(default: 0)")
    add("--shuffle-buffer", default="64MB", metavar="SIZE", help="what one reader mixes at a time (default: 64MB)")
    add("--sharding", choices=["auto", "blocks", "stride", "files", "dispatch"], default="auto", help="(default: auto)")
    plan.add_argument("--plot", metavar="FILE.png", help="draw who reads what in the first epoch (needs matplotlib)")


def _add_stats(stats: ArgumentParser) -> None:
    add = stats.add_argument_group("the hooks", "DATA and the flags win over the DataModule's own values.").add_argument
    add("--datamodule", metavar="FILE.py:NAME", help="the class with the hooks; or package.module:NAME")
    add("--config", metavar="FILE.yaml", help="a LightningCLI config, whose `data` section has its arguments")
    add("--length-of", metavar="FIELD", help="without hooks: measure this list, or this text in characters")
    group = stats.add_argument_group("the run")
    add = group.add_argument
    add("--split", choices=["train", "val", "test", "predict"], default="train", help="(default: train)")
    add("--name", metavar="KEY", help="of the set, if the split is a dict")
    add("--sample", type=_count_or_all, default=10_000, metavar="N", help="records, or all (default: 10000)")
    add("--ranks", type=_at_least(1), default=1, metavar="R", help="data-parallel ranks on all nodes (default: 1)")
    add("--batch-size", type=_at_least(1), metavar="B", help="records or packs per batch and rank (default: 32)")
    add("--too-long", choices=["raise", "truncate", "skip", "split"], help="(default: raise)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--pack", type=_at_least(1), metavar="N", help="as batching=Packing(N)")
    add("--max-tokens", type=_at_least(1), metavar="N", help="as batching=TokenBudget(N)")


def _add_data(command: ArgumentParser, how_many: str = "+") -> None:
    command.add_argument("data", nargs=how_many, metavar="DATA", help="paths, globs, folders or URLs")
    _add_cache_dir(command)
    add = command.add_argument_group("the source", "Give these as the job does: an index depends on them.").add_argument
    add(
        "--format",
        type=_format,
        metavar="NAME",
        help="such as jsonl, text, csv or files (default: by the files' extensions)",
    )
    add("--encoding", metavar="NAME", help="of text files without a byte order mark (default: utf-8)")
    add("--delimiter", type=lambda text: text.replace("\\t", "\t"), metavar="TEXT", help="csv: such as ';' or '\\t'")
    add("--skip-lines", type=_at_least(0), metavar="N", help="csv: the number of lines above the header")
    add("--quoting", action=BooleanOptionalAction, help="csv: whether quotes are honoured, or are plain text")
    add("--quotechar", metavar="CHAR", help="csv: the character that encloses a cell")
    add("--escapechar", metavar="CHAR", help="csv: a character that makes the next one plain text")
    add("--header", action=BooleanOptionalAction, help="csv: whether each file's first row is a header")
    add("--names", type=_names, metavar="A,B", help="csv: a name for each column")
    add("--fill", metavar="TEXT", help="csv: the text of each cell that a short row lacks")
    add("--types", type=_types, metavar="TYPES", help="csv: such as float32, or label=int64,x=float32")
    add("--field", metavar="KEY", help="jsonl: where the records are in a file that is one document")
    add("--columns", type=_names, metavar="A,B", help="csv, parquet, arrow, arrays: the columns to read")
    add("--partitioning", choices=["hive"], help="parquet, arrow: folders such as lang=en give columns")
    add("--records", choices=list(RECORDS), help="text, arrays: what a record is")
    add("--length", type=_at_least(1), metavar="N", help="tokens: how many make a record")
    add("--dtype", metavar="TYPE", help="tokens: what a raw file was written with, such as uint16")
    add("--overlap", type=_at_least(0), metavar="N", help="tokens: how many a record shares with the next")
    add("--max-record-bytes", metavar="SIZE", help="a larger record is refused (default: 256MB)")
    add("--unpack", action=BooleanOptionalAction, help="whether to read from uncompressed copies in the cache")
    add("--match", action="append", metavar="PATTERN", help="files: an extension or pattern to take; may be repeated")
    add("--label", choices=["folder"], help="files: add each one's class, by its folder")
    add("--storage-options", type=_json_object, metavar="JSON", help="for URLs: fsspec's arguments; needs --format")


def _add_cache_dir(command: ArgumentParser) -> None:
    command.add_argument("--cache-dir", metavar="DIR", help="the job's cache_dir (default: the user's cache folder)")


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise ArgumentTypeError(f"give a whole number of {least} or more, not {text!r}")
        return int(text)

    return parse


def _format(text: str) -> str:
    if text not in _format_names():
        raise ArgumentTypeError(f"invalid choice: {text!r} (choose from {', '.join(_format_names())})")
    return text


def _count_or_all(text: str) -> int | None:
    return None if text == "all" else _at_least(1)(text)


def _names(text: str) -> list[str]:
    return text.split(",")


def _types(text: str) -> str | dict[str, str]:
    return dict(pair.rpartition("=")[::2] for pair in _names(text)) if "=" in text else text


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text may hold credentials, so it is not repeated.
        raise ArgumentTypeError("""give a JSON object, such as '{"anon": true}'""")
    return value
