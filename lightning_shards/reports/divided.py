"""Training and evaluation may read the same file only if `keep` divides it between them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..base.errors import DataError, ShardsError
from ..catalog.detect import as_source
from ..contract import Data, IndexedSource, PathSource
from ..finding import listing_once
from ..reading.hooks import Split
from ..sources.mix import Mix
from ..sources.split_data import file_leaves, shared_files
from ..spec.sampling import measure_parts
from ..spec.spec import Spec

_SAMPLE = 2000


def refuse_undivided(evaluation: Spec, data: Data, training: Data) -> None:
    """It tries `keep` for both splits on a sample of the evaluation's `data`, if training has some of its files."""
    split, options = evaluation.hooks.split, replace(evaluation.options, sharding="auto")
    with listing_once():
        for part, shared in _shared_by_part(training, split, data, options.cache_path).items():
            spec = replace(evaluation, given=data, options=options)
            as_training = replace(spec, given=spec.opened, hooks=replace(spec.hooks, split=Split("train", part)))
            ours, theirs = (measure_parts(one, _SAMPLE, None, "keep") for one in (spec, as_training))
            assert isinstance(spec.opened, IndexedSource)
            for name, measured in ours.items():
                source = spec.opened if name is None else spec.opened.layout.parts()[name]
                for number in np.intersect1d(measured.ids, theirs[name].ids).tolist():
                    if (source.place(number)[0] or min(shared)) in shared:
                        raise DataError(
                            f"The train and {split} data share a file that keep does not divide: it keeps "
                            f"{source.locate(source.first_id + number)} for both. Make keep choose by its split "
                            f"argument, give each files of its own, or hold a share of train out with {split}=0.1."
                        )


def _shared_by_part(training: Data, split: str, data: Data, cache_dir: Path) -> dict[str | None, set[str]]:
    """The evaluation's names of the files, for each part of the training data that has any."""
    shared: dict[str | None, set[str]] = {}
    others = [(split, leaf) for leaf in file_leaves(data)]
    # The training data need not be there for a test. Training itself raises what is wrong with it.
    with suppress(ShardsError):
        whole = as_source(training, cache_dir)
        parts = dict[str | None, Data](whole.parts.items()) if isinstance(whole, Mix) else {None: whole}
        for name, leaf in ((name, leaf) for name, part in parts.items() for leaf in file_leaves(part)):
            if isinstance(source := as_source(leaf, cache_dir, text_by_default=True), PathSource):
                for _, names in shared_files(source, others, cache_dir):
                    shared.setdefault(name, set()).update(names.values())
    return shared
