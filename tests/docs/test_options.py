"""The page of options is what the DataModule's docstring says. Run this file to write the page again."""

import inspect
import json
import textwrap
from pathlib import Path

import docstring_parser

from lightning_shards import ShardedDataModule

PAGE = Path(__file__).parents[2] / "docs/reference/options.md"
DATA = "train val test predict splits_from"
FIRST = "batch_size eval_batch_size shuffle seed drop_last images batching steps_per_epoch on_error cache_dir"


def page():
    texts = {one.arg_name: one.description for one in docstring_parser.parse(ShardedDataModule.__doc__).params}
    arguments = inspect.signature(ShardedDataModule).parameters

    def item(name):
        default = arguments[name].default
        shown = json.dumps(default) if isinstance(default, str) else default
        line = f"- **`{name}={shown}`** {' '.join(texts[name].split())}"
        return textwrap.fill(line, 120, subsequent_indent="  ", break_on_hyphens=False)

    sections = {"The data": DATA.split(), "What most programs need": FIRST.split()}
    sections["Tuning"] = [name for name in arguments if name not in f"{DATA} {FIRST}".split()]
    parts = [
        "<!-- Written by `python tests/docs/test_options.py`. -->",
        "# Options",
        "These are the arguments of [`ShardedDataModule`](api.md#shardeddatamodule), with their defaults.",
        *(f"## {title}\n\n" + "\n".join(map(item, names)) for title, names in sections.items()),
    ]
    return "\n\n".join(parts) + "\n"


def test_the_page_of_options_is_current():
    assert PAGE.read_text() == page(), "Run `python tests/docs/test_options.py` to write it from the docstring."


if __name__ == "__main__":
    PAGE.write_text(page())
