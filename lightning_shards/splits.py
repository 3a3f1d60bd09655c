"""The data and the options that a DataModule has for each split. Both are read anew, since users change them."""

from collections.abc import Iterator, Mapping
from typing import Any

from .checks import check_count
from .errors import OptionError
from .loading.hooks import Split
from .loading.options import Options
from .sources.detect import Data, check_data

SPLITS = ("train", "val", "test", "predict")
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


def sets_of(module: Any, split: str) -> dict[str | None, Data]:
    """By name. A split that was not given as a dict has one set, named None, or none."""
    if split not in SPLITS:
        raise OptionError(f"There is no split {split!r}. The splits are {', '.join(SPLITS)}.")
    given = getattr(module, split)
    if isinstance(given, Mapping) and split == "train":
        raise OptionError("train takes no dict. Give a list of paths, a Mix(parts=...) or an Aligned(parts=...).")
    sets = dict(given) if isinstance(given, Mapping) else {} if given is None else {None: given}
    for data in sets.values():
        check_data(data, split)
    return sets


def sets_of_stage(module: Any, stage: str | None) -> Iterator[tuple[Split, Data]]:
    """Those of all splits, if the stage is not one of Lightning's."""
    for split in _SPLITS_OF_STAGE.get(stage or "", SPLITS):
        for name, data in sets_of(module, split).items():
            yield Split(split, name), data


def required_sets(module: Any, split: str) -> dict[str | None, Data]:
    if sets := sets_of(module, split):
        return sets
    raise OptionError(f"{type(module).__name__} has no {split} data. Pass {split}=..., or set self.{split}.")


def options_for(module: Any, split: str, overfits: bool) -> Options:
    """With `overfits`, as under `overfit_batches`, every epoch has the same batches."""
    if split == "train":
        return Options.of(module, shuffle=False, steps_per_epoch=None) if overfits else Options.of(module)
    if module.eval_batch_size is not None:
        check_count("eval_batch_size", module.eval_batch_size, 1)
    batch_size = module.eval_batch_size or module.batch_size
    return Options.of(module, batch_size=batch_size, shuffle=False, drop_last=False, steps_per_epoch=None)
