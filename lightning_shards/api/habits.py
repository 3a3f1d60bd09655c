"""What users bring along from `DataLoader`: bare datasets, which are taken, and arguments, which have another place."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from torch.utils.data import Dataset, IterableDataset

from ..base.errors import OptionError
from ..sources.from_dataset import FromDataset

_P = ParamSpec("_P")

_SAMPLERS = "The ranks share out and shuffle the records without one."
_IN_THEIR_PLACE = {
    "collate_fn": "Subclass it, and override `collate(self, samples, split)`.",
    "transform": "Subclass it, and override `transform(self, record, split)`.",
    "sampler": f"{_SAMPLERS} To draw by weight, use Weighted(source, weights). For a subset, override `keep`.",
    "batch_sampler": f"{_SAMPLERS} To group them by length, pass batching=TokenBudget(...).",
    "worker_init_fn": "The generators are seeded for each step, from seed=. Open what a hook needs at its first call.",
    "generator": "Pass seed=.",
}


def explaining_arguments(init: Callable[_P, None]) -> Callable[_P, None]:
    """It keeps the signature free of `**kwargs`, which LightningCLI would look into."""

    @wraps(init)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> None:
        for name in filter(_IN_THEIR_PLACE.__contains__, kwargs):
            raise OptionError(f"ShardedDataModule takes no {name}=. {_IN_THEIR_PLACE[name]}")
        init(*args, **kwargs)

    return checked


def with_source(data: Any, known: dict[Any, FromDataset], key: Any = None) -> Any:
    """A map-style dataset of torch or Hugging Face as a source, and else `data`. `known` keeps each key's source."""
    kinds = Dataset, getattr(sys.modules.get("datasets"), "Dataset", Dataset)
    if not isinstance(data, kinds) or isinstance(data, IterableDataset):
        return data
    if key not in known or known[key].dataset is not data:
        known[key] = FromDataset(data)
    return known[key]
