"""Records that are drawn by weight."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..base.checks import check_choice
from ..base.errors import DataError, OptionError
from ..contract import Data, Index, IndexedSource, Source
from ..plan import Weights
from .from_dataset import FromDataset, dataset_of
from .wrapper import Wrapper


class Weighted(Wrapper):
    """Draws each record of a source in proportion to its own weight, for example to balance classes.

    A pass has as many records as the source, so it repeats those with a high weight and misses some with a low one.
    In evaluation, the weights are not used, and each record comes once. To weight the rows of a small table, such as
    a CSV of file names, read them into a list, and pass `FromDataset(rows)`.

    Args:
        source: A source with random access: `Files`, `FromDataset` or `Shared`. To weight other data, use `Mix`.
        weights: One number for each record, in the source's order, or "balanced" to give every class the same share.
            "balanced" needs `Files` with `label="folder"`, or a dataset with the attribute `labels` or `targets`.

    Example:
        >>> source = Weighted(FromDataset(["a", "b", "c", "d"]), weights=[3, 1, 0, 0])
        >>> (batch,) = ShardedDataModule(source).loader("train")
        >>> sorted(batch)
        ['a', 'a', 'a', 'b']
    """

    def __init__(self, source: Data, weights: Literal["balanced"] | Sequence[float]) -> None:
        super().__init__(source)
        if isinstance(weights, str):
            check_choice("Weighted's weights, if they are no numbers,", weights, "balanced")
        self.weights = weights

    @property
    def classes(self) -> Any:
        """The `classes` of the source, if that is a `Files` with labels."""
        return self.source.classes  # type: ignore[union-attr]

    @property
    def labels(self) -> Any:
        """The `labels` of the source, if that is a `Files` with labels."""
        return self.source.labels  # type: ignore[union-attr]

    def index(self, cache_dir: Path) -> Index:
        index = super().index(cache_dir)
        inner: IndexedSource = index.details.inner
        if not inner.index.random_access or inner.weights:
            raise OptionError(
                f"Weighted needs a source with random access, such as Files or FromDataset, and got {inner.label}. To "
                "weigh the rows of a small table, pass FromDataset(list_of_rows). To weigh groups of files, use Mix."
            )
        balanced = isinstance(self.weights, str)
        values = _class_numbers(inner.core.source) if balanced else _numbers(self.weights)
        if values.shape != (inner.records,):
            kind = "labels" if balanced else "weights"
            raise DataError(f"{self!r} has {values.size:,} {kind} for {inner.records:,} records. Give one each.")
        if not balanced and not (np.isfinite(values).all() and values.min(initial=0) >= 0 and values.any()):
            raise OptionError(f"The weights of {self!r} must be 0 or more, finite, and not all 0.")
        digest = hashlib.blake2b(values.astype("<f8").data, digest_size=8).hexdigest()
        details = replace(index.details, weights=Weights(values, balanced))
        return replace(index, fingerprint={**index.fingerprint, "weights": digest}, details=details)


def _numbers(weights: Any) -> NDArray[np.float64]:
    try:
        return np.array(weights.tolist() if hasattr(weights, "detach") else weights, np.float64)
    except (TypeError, ValueError):
        raise OptionError(f'Weighted takes "balanced" or a number for each record, not {weights!r:.100}.') from None


def _class_numbers(source: Source) -> NDArray[np.int64]:
    holder = dataset_of(source) if isinstance(source, FromDataset) else source
    for labels in (getattr(holder, name, None) for name in ("labels", "targets")):
        if labels is not None:
            return np.unique(np.asarray(labels), return_inverse=True)[1]
    raise OptionError(
        f'"balanced" goes by labels, and {source!r} has none. Pass label="folder" to Files, give a dataset the '
        "attribute `labels`, or give a weight for each record."
    )
