"""Stream the files you have into PyTorch Lightning: each record once, equal steps, exact resume.

Start with `ShardedDataModule`. The docstrings use these words:

- A record is one item of the data, such as a line or a row. A sample is what your hooks make of a record.
- A source says where the records are and how to read them, as `Csv("train.csv")` does.
- A rank is one training process. A reader is one of its workers, or the rank itself if it has none.
- A pass goes through the data once. It is an epoch, unless you set `steps_per_epoch`.
- A record's id is its position in the source, from 0, in file order.

The examples in the docstrings write small files to the current folder, and assume these imports:

Example:
    >>> from pathlib import Path
    >>> import lightning.pytorch as L
    >>> import numpy as np
    >>> from lightning_shards import *
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names are imported on first use, because torch and Lightning take seconds to load.
_HOMES = {
    "Aligned": "sources.aligned",
    "Arrays": "formats.numpy.source",
    "Arrow": "formats.arrow.source",
    "BadRecord": "errors",
    "Block": "sources.contract.indexing",
    "Csv": "formats.csv.source",
    "DataFile": "storage.datafile",
    "DataMonitor": "callbacks.monitor",
    "FileSource": "sources.contract.files",
    "Files": "formats.files.source",
    "FromDataset": "sources.from_dataset",
    "FromIterable": "sources.from_iterable",
    "Holdout": "sources.holdout",
    "Index": "sources.contract.source",
    "JsonLines": "formats.json.source",
    "Mix": "sources.mix",
    "Packing": "batching.packing",
    "Parquet": "formats.parquet.source",
    "PredictionWriter": "callbacks.predictions",
    "Shared": "sources.shared",
    "ShardedDataModule": "datamodule",
    "ShardedDataset": "dataset",
    "ShardsError": "errors",
    "Source": "sources.contract.source",
    "Tar": "formats.tar.source",
    "TextLines": "formats.text.source",
    "TokenBudget": "batching.token_budget",
    "Tokens": "formats.tokens.source",
    "Weighted": "sources.weighted",
    "decoder": "sources.contract.source",
    "read_files": "finding.whole_files",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from .batching.packing import Packing as Packing
    from .batching.token_budget import TokenBudget as TokenBudget
    from .callbacks.monitor import DataMonitor as DataMonitor
    from .callbacks.predictions import PredictionWriter as PredictionWriter
    from .datamodule import ShardedDataModule as ShardedDataModule
    from .dataset import ShardedDataset as ShardedDataset
    from .errors import BadRecord as BadRecord
    from .errors import ShardsError as ShardsError
    from .finding.whole_files import read_files as read_files
    from .formats.arrow.source import Arrow as Arrow
    from .formats.csv.source import Csv as Csv
    from .formats.files.source import Files as Files
    from .formats.json.source import JsonLines as JsonLines
    from .formats.numpy.source import Arrays as Arrays
    from .formats.parquet.source import Parquet as Parquet
    from .formats.tar.source import Tar as Tar
    from .formats.text.source import TextLines as TextLines
    from .formats.tokens.source import Tokens as Tokens
    from .sources.aligned import Aligned as Aligned
    from .sources.contract.files import FileSource as FileSource
    from .sources.contract.indexing import Block as Block
    from .sources.contract.source import Index as Index
    from .sources.contract.source import Source as Source
    from .sources.contract.source import decoder as decoder
    from .sources.from_dataset import FromDataset as FromDataset
    from .sources.from_iterable import FromIterable as FromIterable
    from .sources.holdout import Holdout as Holdout
    from .sources.mix import Mix as Mix
    from .sources.shared import Shared as Shared
    from .sources.weighted import Weighted as Weighted
    from .storage.datafile import DataFile as DataFile
else:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES]
