"""The hooks that a subclass of the DataModule overrides."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch.utilities.data import extract_batch_size

from ..batching.batcher import policy_in_use
from ..batching.policy import policy_of
from ..batching.sequences import default_sample_length
from ..batching.targets import default_count
from ..reading.hooks import Split
from . import splits


class DefaultHooks:
    """The hooks of `ShardedDataModule`, in the order in which they run. They must keep no state between records."""

    batch_size: int

    def keep(self, record: Any, split: Split) -> bool:
        r"""Override it to filter the data: return False to leave a record out. By default, all records are kept.

        Once you override it, loaders have no length. Schedules need none, and `steps_per_epoch="auto"` gives one.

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
        holds that, and then the hook does not run again: the value comes from `ckpt_path`, `load_state_dict` or
        `load_from_checkpoint`, also with no `train`, a renamed class or `restore_position=False`. You may also assign
        `self.fitted`, though None, False, {} and [] only declare it. The value stays for later runs of this object,
        also on other `train` data, since a model may depend on it.

        The hook runs when its result is first needed: for `self.fitted`, `fit`, `loader` or `stats`. A Trainer's
        `validate`, `test` and `predict` refuse to run it, since a trained model needs the value that it was trained
        with. A loader that needs estimates runs it when it is made, so load a state before that. One rank runs it,
        and the others wait without a time-out, and get its error if it fails. Before the job has a process group, or
        under XLA, each process runs it. Once a Trainer has a group, rank 0's value holds. Where `on_error` leaves out
        bad records, the hook starts again, once for each column in which it meets one.

        To size a model, pass numbers from `data.fitted` to its constructor. Layers that are made in its `setup` are
        lost under "ddp_fork" and "ddp_spawn", and `load_from_checkpoint` cannot fill them.

        Args:
            batches: The columns of the training records that `keep` leaves, as `transform_batch` gets them. Each record
                comes once, whatever its weight, and none that is held out. They are shuffled by `seed` and
                `shuffle_buffer` alone, so you may stop early, as you must on an endless stream. Each loop over it is a
                new pass, except that a loop after `next(batches)` goes on from there.

        Returns:
            Numbers, text, NumPy arrays and tensors, in any nesting of lists, tuples, sets and dicts. `self.fitted` is
            a copy, with tensors on the CPU and a plain dict for any mapping but a `Counter`. Do not change it in place.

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

        It runs after `keep` and before `transform`. One call is not always one batch: with `keep`, `TokenBudget`,
        `Packing`, `on_error="skip"`, a `Mix`, or `sharding="files"` or `"dispatch"`, a batch may hold rows from several
        calls. So do not pad to the longest record here. Pad to a fixed length, or return lists and use `Pad`.

        After an error it is called again on parts of the same records, to name the record that causes it.

        Args:
            columns: If records are dicts, a mapping from field name to column. Otherwise, the one column. A column is a
                NumPy array if the file gives it a type of numbers or times, and otherwise a list, as from JSON.
                Files with different types of numbers give the wider one, and a time zone's times are in UTC. A part of
                `Aligned` is one column, which is a list of dicts if its records are dicts.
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
        integers among floats give float64, and dates and decimals stay a list. So does text, with None for a null.
        With `batching`, it pads or packs the samples.

        With `keep`, `TokenBudget`, `Packing`, `on_error="skip"` or `sharding="dispatch"`, this hook runs in the
        training process, where slow code delays each step. Move such code to `transform`, or pass
        `collate_in_workers=True`, which pays off where collating costs more than pickling the samples.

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

    def count_targets(self, batch: Any) -> float:
        """Override it to say how many things a training batch's loss is a mean over. `loss_scale` weighs by that.

        The default counts the token labels that are not -100, without the first of each row under a causal Hugging Face
        model. They are the batch's "labels", or its only field of targets, or the last item of a tuple, if that is an
        integer tensor with two axes. Without such labels, it counts the records.

        Args:
            batch: What `collate` returned, on the CPU.

        Example:
            >>> np.save("x.npy", np.array([[1, 0], [1, 1], [0, 1]]))
            >>> class Masked(ShardedDataModule):
            ...     def count_targets(self, batch):
            ...         return batch.sum()
            >>> loader = Masked("x.npy", batch_size=2, shuffle=False).loader("train", accumulate=2)
            >>> [loader.batch_info(batch_idx).loss_scale for batch_idx, _ in enumerate(loader)]
            [1.5, 0.5]
        """
        return default_count(batch, extract_batch_size)

    def transform_on_device(self, batch: Any, split: Split) -> Any:
        """Override it to work on each collated batch on its device: to normalise it, or to augment it there.

        It runs in a thread, on a CUDA stream of its own, a few steps ahead of training. It works on the CPU too. An
        error in it is raised at that batch's own step. It must not use weights that are being trained. If one of
        Lightning's two transfer hooks is overridden, or the step takes `dataloader_iter`, `split.device` is the CPU.

        Args:
            batch: What `collate` returned, with its tensors on `split.device`.
            split: "train", "val", "test" or "predict". Only the draws of `split.rng` are the same after a resume, so
                seed a `torch.Generator` from it, as by `manual_seed(int(split.rng.integers(2**63)))`. Draws on torch's
                global generator interleave with the model's, and make both differ from run to run.

        Example:
            >>> np.save("x.npy", np.array([0, 51, 255], np.uint8))
            >>> class Scaled(ShardedDataModule):
            ...     def transform_on_device(self, batch, split):
            ...         return batch / 255
            >>> list(Scaled("x.npy", shuffle=False).loader("train", device="cpu"))
            [tensor([0.0000, 0.2000, 1.0000])]
        """
        return batch
