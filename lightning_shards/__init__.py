"""Stream the files you have into PyTorch Lightning: each record once, equal steps, exact resume.

Start with `ShardedDataModule`. docs/glossary.md explains the words that the docstrings use.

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
    "BadRecord": "base.errors",
    "BatchInfo": "stream.loader",
    "Block": "contract.files.file_layout",
    "Cached": "sources.cached.source",
    "DataFile": "storage.datafile",
    "DataMonitor": "callbacks.monitor",
    "FileSource": "contract.files.source",
    "FromDataset": "sources.from_dataset",
    "FromIterable": "sources.from_iterable",
    "Holdout": "sources.holdout",
    "Images": "reading.images.options",
    "Index": "contract.source",
    "Loader": "stream.loader",
    "Mix": "sources.mix",
    "Packing": "batching.packing",
    "Pad": "batching.pad",
    "PredictionWriter": "callbacks.predictions",
    "Shared": "sources.shared",
    "ShardedDataModule": "api.datamodule",
    "ShardedDataset": "api.dataset",
    "ShardsError": "base.errors",
    "Source": "contract.source",
    "Split": "reading.hooks",
    "TokenBudget": "batching.token_budget",
    "Weighted": "sources.weighted",
    "Windows": "sources.windows.source",
    "Wrapper": "sources.wrapper",
    "chat_sample": "batching.chat",
    "decoder": "contract.source",
    "read_files": "finding.whole_files",
}

if TYPE_CHECKING:
    from .api.datamodule import ShardedDataModule as ShardedDataModule
    from .api.dataset import ShardedDataset as ShardedDataset
    from .base.errors import BadRecord as BadRecord
    from .base.errors import ShardsError as ShardsError
    from .batching.chat import chat_sample as chat_sample
    from .batching.packing import Packing as Packing
    from .batching.pad import Pad as Pad
    from .batching.token_budget import TokenBudget as TokenBudget
    from .callbacks.monitor import DataMonitor as DataMonitor
    from .callbacks.predictions import PredictionWriter as PredictionWriter
    from .catalog.formats import *  # noqa: F403
    from .contract.files.file_layout import Block as Block
    from .contract.files.source import FileSource as FileSource
    from .contract.source import Index as Index
    from .contract.source import Source as Source
    from .contract.source import decoder as decoder
    from .reading.hooks import Split as Split
    from .reading.images.options import Images as Images
    from .sources.aligned import Aligned as Aligned
    from .sources.cached.source import Cached as Cached
    from .sources.from_dataset import FromDataset as FromDataset
    from .sources.from_iterable import FromIterable as FromIterable
    from .sources.holdout import Holdout as Holdout
    from .sources.mix import Mix as Mix
    from .sources.shared import Shared as Shared
    from .sources.weighted import Weighted as Weighted
    from .sources.windows.source import Windows as Windows
    from .sources.wrapper import Wrapper as Wrapper
    from .storage.datafile import DataFile as DataFile
    from .stream.loader import BatchInfo as BatchInfo
    from .stream.loader import Loader as Loader
else:

    def _formats() -> dict[str, type]:
        return {kind.__name__: kind for kind in import_module(".catalog.registry", __name__).FORMATS.values()}

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(import_module(f".{_HOMES[name]}", __name__), name)
        if name == "__all__":
            return sorted([*_HOMES, *_formats()])
        if name[:1].isupper() and name in _formats():
            return _formats()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *_HOMES, *_formats()]
