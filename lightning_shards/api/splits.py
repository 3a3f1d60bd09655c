"""The data and the options that a DataModule has for each split. Both are read anew, since users change them."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..base.checks import check_choice, check_count
from ..base.errors import OptionError, ShardsError
from ..catalog.detect import check_data
from ..catalog.splits_from import found_splits, has_classes, in_no_split, share_classes_with, take_classes_from_training
from ..contract import Data, FileSource, PathSource, Source, given_leaves
from ..reading.hooks import Hooks, Split
from ..reading.images.options import Images
from ..sources.holdout import AbstractHoldout, Holdout, Side, check_holdouts, is_holdout
from ..sources.split_data import SplitData, file_leaves, has_file, written_paths
from ..spec.options import Options
from ..storage import redact
from ..storage.stored import LeftOut
from .habits import with_source
from .hooks import DefaultHooks

SPLITS = ("train", "val", "test", "predict")
_SPLITS_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_HOLDOUT_OPTIONS = {"group", "stratify", "fold", "latest", "seed"}

Sets = dict[str | None, Data | Side]

# Spelled out in types that LightningCLI's parser understands. As in `Paths`, Path must come last. str comes
# before float, which would take a folder named "2024".
OneSet = Source | str | list[str] | list[Path] | Path
OneEvaluationSet = Source | str | list[str] | list[Path] | float | AbstractHoldout | Path
EvaluationSets = Source | str | list[str] | list[Path] | float | AbstractHoldout | dict[str, OneEvaluationSet] | Path


def check_initialized(module: Any) -> None:
    if "_shards_ties" not in vars(module):
        raise OptionError(
            f"{type(module).__name__}.__init__ has not called super().__init__(train=..., ...), which sets the "
            "DataModule up. Call it first."
        )


def continues(module: Any) -> bool:
    return module.on_change == "continue"


def check_splits(module: Any) -> None:
    """Refuses what cannot work, without touching a file."""
    check_choice("on_change", module.on_change, "raise", "continue")
    for split in SPLITS:
        options_for(module, split, overfits=False)
        _given(module, split)
    check_holdouts(_holdout(module, "val"), _holdout(module, "test"))
    _check_predict(module)
    take_classes_from_training(_folder_of_splits(module))
    share_classes_with(module.train, [data for split in SPLITS[1:] for data in _given(module, split).values()])


def _check_predict(module: Any) -> None:
    for data in (data for data in _given(module, "predict").values() if isinstance(data, Holdout)):
        check_holdouts(data, _holdout(module, "test"), "predict")
        if (val := _holdout(module, "val")) not in (None, data):
            raise OptionError(
                f"predict={data!r} chooses other records than val={val!r}, so it could give records that are trained "
                "on. Give both the same Holdout. To predict them all the same, use a DataModule with no val."
            )


def sets_of(module: Any, split: str) -> Sets:
    """By name. A split that was not given as a dict has one set, named None, or none."""
    sets = _given_or_found(module, split)
    if split == "predict":
        _check_predict(module)
    if any(map(has_classes, sets.values())):
        share_classes_with(_given_or_found(module, "train").get(None), sets.values() if split != "train" else ())
    val, test = _holdout(module, "val"), _holdout(module, "test")
    in_use = module._shards_draw  # noqa: SLF001 - the DataModule's, whose part this module is
    for name, data in sets.items():
        if isinstance(data, Holdout) or (split == "train" and (val or test)):
            as_val = data if isinstance(data, Holdout) and split == "predict" else val
            sets[name] = Side(training_data(module), split, as_val, test, in_use.number, in_use)
        elif split == "train":
            sets[name] = training_data(module)
        elif split != "predict" and _has_files(data):
            sets[name] = SplitData(_as_it_is_now(data), split)
    return sets


def training_data(module: Any) -> Data | None:
    """All of it, with what is held out, and without the files of val and test."""
    data = _given_or_found(module, "train").get(None)
    if not _has_files(data):
        return data
    may_divide, paths = has_keep(module), written_paths(data)
    # The same paths for both are plainly meant, as in a quick test.
    others = [(split, one) for split, one in evaluation_files(module) if not paths <= written_paths(one)]
    leaves = tuple((str(split), _as_it_is_now(leaf)) for split, one in others for leaf in file_leaves(one))
    return SplitData(_as_it_is_now(data), "train", leaves, may_divide)


def evaluation_files(module: Any) -> Iterator[tuple[Split, Data]]:
    """The sets of val and test that have files of their own, unless `splits_from` has found those and train's."""
    for split in "val", "test":
        for name, data in (_given if module.train is None else _given_or_found)(module, split).items():
            if not isinstance(data, Holdout) and file_leaves(data):
                yield Split(split, name), data


def has_keep(module: Any) -> bool:
    return Hooks.of(module, DefaultHooks, Split("train")).keep is not None


def left_out_by_splits_from(module: Any, split: str) -> list[LeftOut]:
    is_found = module.splits_from is not None and split != "predict" and getattr(module, split) is None
    return in_no_split(module.splits_from, _wanted(module)) if is_found else []


def _has_files(data: Data | None) -> bool:
    return not isinstance(data, SplitData) and bool(file_leaves(data))


def _as_it_is_now(data: Any) -> Any:
    """A run notices other data by comparing, so a list that the user changes in place must be copied."""
    return list(data) if isinstance(data, list) else data


def training_files(module: Any) -> tuple[Data, ...]:
    """The paths and the file formats in the training data, which need not be there for a test."""
    with suppress(ShardsError):
        leaves = given_leaves(_given_or_found(module, "train").get(None))
        return tuple(leaf for leaf in leaves if isinstance(leaf, FileSource) or not isinstance(leaf, Source))
    return ()


def split_with_file(module: Any, file: Path, cache_dir: Path) -> str | None:
    for split in SPLITS:
        with suppress(ShardsError):
            sets = [data for data in _given_or_found(module, split).values() if not isinstance(data, Holdout)]
            if any(has_file(leaf, file, cache_dir) for data in sets for leaf in file_leaves(data)):
                return split
    return None


def sets_of_stage(module: Any, stage: str | None) -> Iterator[tuple[Split, Data | Side]]:
    """Those of all splits, if the stage is not one of Lightning's."""
    for split in _SPLITS_OF_STAGE.get(stage or "", SPLITS):
        for name, data in sets_of(module, split).items():
            yield Split(split, name), data


def required_sets(module: Any, split: str) -> Sets:
    if sets := sets_of(module, split):
        return sets
    searched = "" if module.splits_from is None else f" splits_from={_shown(module.splits_from)} gives none."
    raise OptionError(f"{type(module).__name__} has no {split} data.{searched} Pass {split}=..., or set self.{split}.")


def set_named(module: Any, split: str, name: str | None) -> Data | Side:
    sets = required_sets(module, split)
    if name not in sets:
        cure = "Leave name out." if None in sets else f"Pass one of {list(sets)} as name."
        raise OptionError(f"The {split} data has no set named {name!r}. {cure}")
    return sets[name]


def options_for(module: Any, split: str, overfits: bool) -> Options:
    """With `overfits`, as under `overfit_batches`, every epoch has the same batches."""
    own: dict[str, Any] = {"batching": batching_for(module, split), "continues": split == "train" and continues(module)}
    images = vars(module).get("images")
    own |= {"columns_from": (), "images": images if isinstance(images, Images) else None, "ranks_on_node": None}
    own["accumulate"] = None
    if overfits or split != "train":
        own |= {"shuffle": False, "steps_per_epoch": None}
    if split != "train":
        if module.eval_batch_size is not None:
            check_count("eval_batch_size", module.eval_batch_size, 1)
        own |= {"batch_size": module.eval_batch_size or module.batch_size, "drop_last": False, "canonical_ranks": None}
    return Options.of(module, **own)


def batching_for(module: Any, split: str) -> Any:
    if not isinstance(module.batching, Mapping):
        return module.batching
    for name in module.batching.keys() - set(SPLITS):
        raise OptionError(f"batching has the key {name!r}. A dict gives a policy for any of {', '.join(SPLITS)}.")
    return module.batching.get(split)


def describe_splits(module: Any) -> str:
    given = {name: getattr(module, name) for name in (*SPLITS, "splits_from")}
    return ", ".join(f"{name}={_shown(data)}" for name, data in given.items() if data is not None)


def _shown(data: object) -> str:
    return f"{redact(repr(data)):.200}"


def _given(module: Any, split: str) -> dict[str | None, Any]:
    check_initialized(module)
    if split not in SPLITS:
        raise OptionError(f"There is no split {split!r}. The splits are {', '.join(SPLITS)}.")
    given = getattr(module, split)
    if isinstance(given, Mapping) and split == "train":
        raise OptionError("train takes no dict. Give a list of paths, a Mix(parts=...) or an Aligned(parts=...).")
    if isinstance(given, Mapping) and is_holdout(given.get("share")) and _HOLDOUT_OPTIONS & set(given):
        raise OptionError(
            f"{split} is a dict of sets, but has the arguments of a Holdout. Write Holdout(share, ...), or in YAML "
            "{class_path: lightning_shards.Holdout, init_args: {share: ...}}."
        )
    sets = dict(given) if isinstance(given, Mapping) else {} if given is None else {None: given}
    for name, data in sets.items():
        if split != "train" and _is_share_as_text(data):
            sets[name] = Holdout(float(data))
        elif not is_holdout(data):
            sets[name] = with_source(data, module._shards_ties.datasets, (split, name))  # noqa: SLF001
            check_data(sets[name], split)
        elif split != "train":
            sets[name] = data if isinstance(data, Holdout) else Holdout(data)
        else:
            raise OptionError(f"train={data!r} cannot be: only val, test and predict take a share, which is of train.")
    return sets


def _is_share_as_text(data: object) -> bool:
    """LightningCLI gives `--data.val=0.1` as text. A file or folder of that name stays a path."""
    return (
        isinstance(data, str)
        and re.fullmatch(r"0?\.[0-9]+|[0-9](\.[0-9]+)?e-[0-9]+", data) is not None
        and not os.path.lexists(data)
    )


def _holdout(module: Any, split: str) -> Holdout | None:
    holdouts = [data for data in _given(module, split).values() if isinstance(data, Holdout)]
    if len(holdouts) > 1:
        raise OptionError(f"{split} has {len(holdouts)} holdouts. Give val and test one each at most.")
    return holdouts[0] if holdouts else None


def _given_or_found(module: Any, split: str) -> dict[str | None, Any]:
    sets, folder = _given(module, split), _folder_of_splits(module)
    if getattr(module, split) is not None or folder is None or split == "predict":
        return sets
    # A run looks once, so that all its loaders have the same files.
    run = module._shards_ties.run  # noqa: SLF001 - the DataModule's, whose part this module is
    known = run.found_splits if run else {}
    wanted = _wanted(module)
    if (folder, wanted) not in known:
        known[folder, wanted] = found_splits(folder, wanted)
    return {None: known[folder, wanted][split]} if split in known[folder, wanted] else {}


def _wanted(module: Any) -> tuple[str, ...]:
    return tuple(name for name in ("train", "val", "test") if getattr(module, name) is None)


def _folder_of_splits(module: Any) -> Any:
    folder = module.splits_from
    if isinstance(folder, PathSource) and len(folder.paths) > 1:
        raise OptionError(f"splits_from takes one folder, and {folder!r} has several paths.")
    if not isinstance(folder, str | os.PathLike | PathSource | None):
        raise OptionError(
            f'splits_from takes a folder, or a file format such as Csv("folder", ...), not {type(folder).__name__}.'
        )
    if folder is not None and module.sharding == "dispatch":
        raise OptionError(
            'Every rank looks into splits_from, and with sharding="dispatch" only rank 0 may. Give the paths as '
            "train=, val= and test=."
        )
    return folder
