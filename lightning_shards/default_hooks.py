"""The hooks that a subclass of the DataModule overrides."""

from typing import Any

from . import splits
from .batching.policy import policy_of
from .batching.sequences import default_sample_length
from .loading.hooks import Split


class DefaultHooks:
    """They run in the workers, in this order."""

    batch_size: int

    def keep(self, record: Any, split: Split) -> bool:
        """Whether to use a record. Once this is overridden, loaders have no length."""
        return True

    def transform_batch(self, columns: Any, split: Split) -> Any:
        """Works on many records at once, after `keep` and before `transform`. It is much faster than `transform`.

        Args:
            columns: For dict records, a mapping from name to column; for other records, the one column. A column is
                a NumPy array where the file gives it a numeric type, and otherwise a list.
            split: As for the other hooks. The records of one call are all from one part of a `Mix`.

        Returns:
            A dict of columns (arrays, tensors or lists), or one column, with one row for each record. With no later
            hook and no `batching`, arrays become the batch's tensors as they are.

        Example:
            def transform_batch(self, columns, split):
                return {"x": np.column_stack([columns["age"], columns["height"]]), "y": columns["label"]}
        """
        return columns

    def transform(self, record: Any, split: Split) -> Any:
        """Turns a record into a sample. It runs once per record, on the reader that owns it."""
        return record

    def sample_length(self, sample: Any) -> float:
        """For `batching`, `stats` and `Mix(by="tokens")`.

        The default is the length of a list, array or tensor, or of `sample["input_ids"]`. Yours may give a
        float, such as seconds.
        """
        return default_sample_length(sample)

    def collate(self, samples: list[Any], split: Split) -> Any:
        """Turns samples into a batch, as torch's `default_collate` does. With `batching`, it pads or packs.

        With `Packing`, `samples` is a list of packs, each a list of samples. Where the number of batches depends
        on the data, this runs in the training process, unless `collate_in_workers` is set.
        """
        return policy_of(splits.batching_for(self, split), self.batch_size).collate(samples)
