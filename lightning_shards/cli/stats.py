"""`stats`: lengths, what is kept and cut, and the steps in a pass, from a sample run through a DataModule's hooks."""

import importlib
import runpy
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..base.errors import OptionError
from .data import cache_of, source_of
from .output import Report


def run(args: Namespace) -> Report:
    if not (args.data or args.config or args.datamodule):
        raise OptionError("Give the DATA, or the --datamodule and --config that name it.")
    if args.length_of and (args.datamodule or args.config):
        raise OptionError("--length-of is for data without hooks. A DataModule has its own `sample_length`.")
    if args.too_long and not (args.pack or args.max_tokens):
        raise OptionError("--too-long needs --pack or --max-tokens.")
    source = source_of(args) if args.data else None
    # These load torch, which takes seconds, so a mistyped argument is reported before them.
    from ..batching.packing import Packing
    from ..batching.token_budget import TokenBudget

    module = _configured(args) if args.config or args.datamodule else _without_hooks(args.length_of)
    if source is not None:
        setattr(module, args.split, source)
    if args.pack or args.max_tokens:
        module.batching = (Packing if args.pack else TokenBudget)(
            args.pack or args.max_tokens, args.too_long or "raise"
        )
    if args.batch_size:
        module.batch_size = module.eval_batch_size = args.batch_size
    if args.cache_dir:
        module.cache_dir = cache_of(args)
    if args.config or args.datamodule:
        # A subclass may get its files, or its tokenizer, only here.
        module.prepare_data()
        module.setup({"train": "fit", "val": "validate"}.get(args.split, args.split))
    from ..api.datamodule import ShardedDataModule

    # Not `module.stats`, which a subclass may have replaced.
    stats = ShardedDataModule.stats(module, args.split, records=args.sample, name=args.name, world_size=args.ranks)
    facts = asdict(stats, dict_factory=lambda pairs: {name: value for name, value in pairs if name[0] != "_"})
    hint = "\nOn the command line: --length-of FIELD, or --datamodule." * (stats.total_length is None)
    return Report(facts, f"{stats}{hint}")


def _without_hooks(field: str | None) -> Any:
    from ..api.datamodule import ShardedDataModule

    class Lengths(ShardedDataModule):
        """Text counts in characters."""

        def transform(self, record: Any, split: str) -> Any:
            if field is not None and not (isinstance(record, dict) and hasattr(record.get(field), "__len__")):
                raise OptionError(f"--length-of {field}: a record has no such text or list: {record!r:.200}")
            value = record if field is None else record[field]
            return [0] * len(value) if isinstance(value, str | bytes) else value

    return Lengths()


def _configured(args: Namespace) -> Any:
    """As LightningCLI makes it from the `data` section."""
    import yaml
    from jsonargparse import ArgumentError, ArgumentParser

    from ..api.datamodule import ShardedDataModule

    section: Any = {}
    if args.config:
        config = yaml.safe_load(Path(args.config).expanduser().read_bytes())
        if not isinstance(section := isinstance(config, dict) and config.get("fit", config).get("data"), dict):
            raise OptionError(f"{args.config} has no `data` section.")
    # Classes are found as they are by a script in this folder.
    sys.path.append("")
    parser = ArgumentParser(exit_on_error=False)
    if args.datamodule:
        parser.add_class_arguments(_class_named(args.datamodule, ShardedDataModule), "data")
        section = section.get("init_args", {}) if "class_path" in section else section
    elif "class_path" in section:
        parser.add_subclass_arguments(ShardedDataModule, "data")
    else:
        raise OptionError(f"{args.config} does not name the class that has the hooks. Add --datamodule train.py:Name.")
    try:
        parsed = parser.parse_object({"data": section})
    except ArgumentError as error:
        raise OptionError(f"The DataModule cannot be made from {args.config or 'no --config'}: {error}") from None
    # Its name until jsonargparse 4.49.
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed).data


def _class_named(text: str, base: type) -> type:
    place, _, name = text.rpartition(":")
    if not place:
        raise OptionError(f"--datamodule takes train.py:Name or package.module:Name, not {text!r}.")
    if place.endswith(".py"):
        sys.path.append(str(Path(place).absolute().parent))
        found = runpy.run_path(place).get(name)
    else:
        found = getattr(importlib.import_module(place), name, None)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise OptionError(f"{place} has no subclass of {base.__name__} named {name!r}.")
    return found
