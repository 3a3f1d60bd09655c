"""Builds the data that is in no file as another rank would, to see whether it comes out the same."""

import copy
import os
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from ..base.errors import ShardsError
from ..contract import Data, IndexedSource, given_leaves
from ..sources.from_dataset import FromDataset
from ..sources.from_iterable import FromIterable
from ..sources.glimpses import glimpses_of, what_differs

_VARIABLES = {"RANK": "1", "LOCAL_RANK": "1", "SLURM_PROCID": "1", "WORLD_SIZE": "2", "SLURM_NTASKS": "2"}
_ANSWERS = {"is_initialized": True, "get_rank": 1, "get_world_size": 2}


def what_another_rank_sees(data: Data, cache_dir: Path) -> str | None:
    """The difference, if there is one. Only a function can be asked again, and not a dataset that is built already."""
    for source in given_leaves(data):
        if isinstance(source, FromDataset | FromIterable):
            here = IndexedSource(source, cache_dir)
            answers = {name: mock.Mock(return_value=answer) for name, answer in _ANSWERS.items()}
            with mock.patch.dict(os.environ, _VARIABLES), mock.patch.multiple(dist, **answers):
                try:
                    there = IndexedSource(copy.copy(source), cache_dir)
                except ShardsError:
                    raise
                except Exception:
                    # It needs a real process group.
                    continue
            if here.records != there.records:
                return f"{source!r} has {there.records:,} items, and not {here.records:,}. Do not split it by rank."
            if fault := what_differs(glimpses_of(here), glimpses_of(there)):
                return f"in {source!r}, {fault}"
    return None
