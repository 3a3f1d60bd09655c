"""The columns of a split's tables: one order for all splits, and what the hooks need of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ...base.errors import ShardsError
from ...catalog.detect import as_source
from ...contract import Data, FileList, IndexedSource, first_columns_of
from ...reading.hooks import Hooks
from ...sources.mix import mixture_of
from ..options import Options


def order_columns(opened: IndexedSource | FileList, training: Sequence[Data], cache_dir: Path) -> None:
    """As in the first file of each of the `training` sources, and else as in the data's own."""
    if isinstance(opened, FileList):
        own = first_columns_of(opened.source, cache_dir, opened.files)
        opened.order = [*_training_columns(training if len(own) > 1 else (), cache_dir), *own]
        return
    layouts = [leaf.layout for leaf in opened.leaves()]
    own = [name for layout in layouts for name in layout.columns()]
    if len(own) > 1:
        order = [*_training_columns(training, cache_dir), *own]
        for layout in layouts:
            layout.order_columns(order)


def check_columns(opened: object, hooks: Hooks, options: Options) -> None:
    """Before the first batch. A report on the data needs no such check."""
    if isinstance(opened, IndexedSource):
        are_stacked = options.batch_size > 1 and not options.batching
        as_they_are = are_stacked and not hooks.any_overridden and opened.is_built_in()
        for leaf in opened.leaves():
            leaf.layout.check_columns(hooks.split == "train", as_they_are)


def locator_of(opened: object) -> Callable[[int], str] | None:
    """For naming the records that the default collate cannot put together."""
    return opened.whole.locate if isinstance(opened, IndexedSource) and not mixture_of(opened) else None


def _training_columns(training: Sequence[Data], cache_dir: Path) -> Iterator[str]:
    for data in training:
        # The training data need not be there for a test.
        with suppress(ShardsError):
            yield from first_columns_of(as_source(data, cache_dir), cache_dir)
