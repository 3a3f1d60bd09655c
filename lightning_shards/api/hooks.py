"""The hooks that a subclass of the DataModule overrides."""

from collections.abc import Iterator
from typing import Any

from ..batching.batcher import policy_in_use
from ..batching.policy import policy_of
from ..batching.sequences import default_sample_length
from ..reading.hooks import Split
from . import splits


class DefaultHooks:
    """The hooks of `ShardedDataModule`, in the order in which they run. They must keep no state between records."""

    batch_size: int

    def keep(self, record: Any, split: Split) -> bool:
        r"""Override it to filter the data: return False to leave a record out. By default, all records are kept.

        Once you override it, loaders have no length. If a scheduler needs one, set `steps_per_epoch="auto"`.

        Args:
            record: One record, as the source gives it. Do not change it here.
            split: "train", "val", "test" or "predict". The hook runs for all of them.

        Example:
            >>> _ = Path("words.txt").write_text("a\nlong\nb\nlonger\n")
            >>> class LongWords(ShardedDataModule):
            ...     def keep(self, record, split):
            ...         return len(record) > 1
            >>> list(LongWords("words.txt", shuffle=False).loader("train"))
            [['long', 'longer']]
        """
        return True

    def fit_data(self, batches: Iterator[Any]) -> Any:
        r"""Override it to learn vocabularies or means from the training data. Its result becomes `self.fitted`.

        It runs once for the job, before any hook but `keep`, and every rank and worker gets the result. A checkpoint
        holds that, and then the hook does not run again.

        Args:
            batches: The columns of the training records that `keep` leaves, as `transform_batch` gets them. Each record
                comes once, and none that is held out. They are shuffled, so you may stop early.

        Returns:
            Numbers, text, NumPy arrays and tensors, in any nesting of lists, tuples, sets and dicts.

        Example:
            >>> np.save("x.npy", np.array([1.0, 2.0, 6.0]))
            >>> class Centred(ShardedDataModule):
            ...     def fit_data(self, batches):
            ...         return {"mean": np.concatenate(list(batches)).mean()}
            ...     def transform_batch(self, columns, split):
            ...         return columns - self.fitted["mean"]
            >>> list(Centred("x.npy", shuffle=False).loader("train"))
            [tensor([-2., -1.,  3.], dtype=torch.float64)]
        """

    def transform_batch(self, columns: Any, split: Split) -> Any:
        r"""Override it to convert many records in one call, which is much faster than `transform` on each.

        It runs after `keep` and before `transform`. One call is not always one batch: with `keep`, `batching`,
        `on_error="skip"` or a `Mix`, for example, a batch may hold rows from several calls. So do not pad to the
        longest record here. Pad to a fixed length, or return lists and use `Pad` or `TokenBudget`.

        Args:
            columns: If records are dicts, a mapping from field name to column. Otherwise, the one column. A column is a
                NumPy array if the file gives it a type of numbers or times, and otherwise a list, as from JSON.
            split: "train", "val", "test" or "predict". In a `Mix`, all records of a call are from the part
                `split.name`.

        Returns:
            A dict of columns, or one column, with one row for each record. A column is an array, a tensor or a list.
            With no later hook and no `batching`, arrays go into the batch uncopied, so do not write to them afterwards.

        Example:
            >>> _ = Path("people.csv").write_text("age,height\n30,170\n40,180\n")
            >>> class Features(ShardedDataModule):
            ...     def transform_batch(self, columns, split):
            ...         return np.column_stack([columns["age"], columns["height"]])
            >>> list(Features(Csv("people.csv", types="float32"), shuffle=False).loader("train"))
            [tensor([[ 30., 170.],
                    [ 40., 180.]])]
        """
        return columns

    def transform(self, record: Any, split: Split) -> Any:
        r"""Override it to turn one record into a sample: decode, tokenize or augment it. By default, nothing changes.

        It runs in the workers, and must keep no state between records, or a resumed run gets other batches. Without
        `batching`, the default `collate` turns lists into one tensor for each position, as torch does. To get one
        tensor for the batch, return an array or a tensor.

        Args:
            record: One record, as the source gives it, or one row of what `transform_batch` returned.
            split: "train", "val", "test" or "predict". `split.name` is the key of the evaluation set or `Mix` part, or
                None. `split.rng` is a NumPy generator whose draws are the same after a resume.

        Example:
            >>> _ = Path("words.txt").write_text("ab\ncd\n")
            >>> class Letters(ShardedDataModule):
            ...     def transform(self, record, split):
            ...         return np.array([ord(letter) for letter in record])
            >>> list(Letters("words.txt", shuffle=False).loader("train"))
            [tensor([[ 97,  98],
                    [ 99, 100]])]
        """
        return record

    def sample_length(self, sample: Any) -> float:
        r"""Override it to say how long a sample is, for `batching`, `stats` and `Mix(by="tokens")`.

        The default is the length of a list, array or tensor, or of `sample["input_ids"]`. That is the first axis, so
        audio of the shape [channels, time] needs an override. `TokenBudget` adds the other fields that have a length of
        their own, unless you override this hook or `collate`. Yours may return a float, such as seconds.

        Args:
            sample: What `transform` returned for one record.

        Example:
            >>> _ = Path("clips.jsonl").write_text('{"seconds": 1.5}\n{"seconds": 4.5}\n')
            >>> class Speech(ShardedDataModule):
            ...     def sample_length(self, sample):
            ...         return sample["seconds"]
            >>> Speech("clips.jsonl").stats("train").mean_length
            3.0
        """
        return default_sample_length(sample)

    def collate(self, samples: list[Any], split: Split) -> Any:
        r"""Override it to turn samples into a batch in your own way.

        The default works as torch's `default_collate` does, except that dicts with different keys are an error,
        integers among floats give float64, and dates and decimals stay a list. With `batching`, it pads or packs the
        samples.

        With `keep`, `batching` or `on_error="skip"`, this hook runs in the training process, where slow code delays
        each step. Move such code to `transform`, or pass `collate_in_workers=True`.

        Args:
            samples: The samples of one batch. With `Packing`, it is a list of rows, each a list of samples.
            split: "train", "val", "test" or "predict".

        Example:
            >>> _ = Path("words.txt").write_text("a\nb\nc\nd\n")
            >>> class Joined(ShardedDataModule):
            ...     def collate(self, samples, split):
            ...         return "+".join(samples)
            >>> list(Joined("words.txt", batch_size=2, shuffle=False).loader("train"))
            ['a+b', 'c+d']
        """
        return (policy_in_use(self) or policy_of(splits.batching_for(self, split), self.batch_size)).collate(samples)

    def transform_on_device(self, batch: Any, split: Split) -> Any:
        """Override it to work on each collated batch on its device: to normalise it, or to augment it there.

        It runs in a thread, on a CUDA stream of its own, a few steps ahead of training. It works on the CPU too. An
        error in it is raised at that batch's own step.

        Args:
            batch: What `collate` returned, with its tensors on `split.device`.
            split: "train", "val", "test" or "predict". Only the draws of `split.rng` are the same after a resume, so
                seed a `torch.Generator` from it.

        Example:
            >>> np.save("x.npy", np.array([0, 51, 255], np.uint8))
            >>> class Scaled(ShardedDataModule):
            ...     def transform_on_device(self, batch, split):
            ...         return batch / 255
            >>> list(Scaled("x.npy", shuffle=False).loader("train", device="cpu"))
            [tensor([0.0000, 0.2000, 1.0000])]
        """
        return batch
