"""Runs a subcommand, and turns whatever happens into output and an exit status."""

import json
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module

from ..base.errors import OptionError, ShardsError, printable
from .arguments import flag_hint, parser, without_credentials
from .output import Report, say


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, by default the process's own, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        args = parser().parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status = _run(args, arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _run(args: Namespace, arguments: Sequence[str]) -> int:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {_with_flags(message)}", sys.stderr)
            report: Report = import_module(f".{args.command}", __package__).run(args)
    except Exception as error:
        if args.traceback or isinstance(error, BrokenPipeError):
            raise
        message = without_credentials(_explained(error), arguments)
        say(f"error: {message}", sys.stderr)
        if args.json:
            say(json.dumps({"error": message}))
        return 2 if isinstance(error, OptionError) else 1
    say(json.dumps(report.facts, indent=2) if args.json else report.text)
    return int(report.failed)


def _explained(error: Exception) -> str:
    if isinstance(error, ShardsError | OSError):
        return _with_flags(error)
    return f"{type(error).__name__}: {printable(str(error))}\nRun again with --traceback to see where."


def _with_flags(message: object) -> str:
    return "\n".join(filter(None, [printable(str(message)), flag_hint(str(message))]))
