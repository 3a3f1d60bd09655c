"""`BadRecord`, `on_error="shrink"` and `split.rng`."""

import warnings

import pytest
import torch

from lightning_shards import BadRecord, Files, FromDataset, ShardedDataModule, ShardsError, Weighted
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks, write_records

# The first 7 empty a rank's first validation batches, and the last is what padding would repeat.
BAD = {*range(7), 50, 51, 99}


class Decodes(ShardedDataModule):
    def transform(self, record, split):
        if not record["bytes"].isdigit():
            raise BadRecord("it is no number")
        return {"id": int(record["bytes"])}


class Scheduled(Evaluates):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": self.schedule, "interval": "step"}]


def write_numbers(folder, bad, count=100):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(b"corrupt" if number in bad else b"%d" % number)
    return Files(folder)


@pytest.mark.parametrize("ranks", [2, 3])
def test_with_corrupt_files_steps_stay_equal_the_mean_is_exact_and_each_file_is_named(tmp_path, ranks):
    data = Decodes(
        *(write_numbers(tmp_path / name, BAD) for name in "ab"), batch_size=3, num_workers=1, on_error="shrink"
    )

    def rank():
        trainer, model = make_trainer(num_sanity_val_steps=0), Scheduled()
        with warnings.catch_warnings(record=True) as caught:
            trainer.fit(model, data)
        assert len(model.steps) == model.schedule.last_epoch == model.schedule.total_steps == -(-100 // (3 * ranks))
        return model.steps, trainer.callback_metrics["mean"].item(), [str(one.message) for one in caught]

    steps, means, told = zip(*on_ranks(ranks, rank), strict=True)
    good = sorted(set(range(100)) - BAD)
    assert ids_of(steps) == good
    assert means == pytest.approx([sum(good) / len(good)] * ranks)
    assert sorted(text for texts in told for text in texts if "bad" in text) == sorted(
        f"A bad {split} record is left out of its batch. {tmp_path / name}/{number}.jpg: it is no number."
        for split, name in [("train", "a"), ("val", "b")]
        for number in BAD
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_mostly_bad_data_still_ends_the_run(tmp_path, split):
    good, bad = write_numbers(tmp_path / "a", ()), write_numbers(tmp_path / "b", {n for n in range(100) if n % 4})
    data = Decodes(**{"train": good, "val": good, split: bad}, batch_size=5, on_error="shrink")
    failures = on_ranks(2, lambda: make_trainer().fit(Evaluates(), data), may_fail=True)
    assert any("over max_bad_share=0.1" in failure.text for failure in failures)


@pytest.mark.filterwarnings("ignore:A bad")
@pytest.mark.parametrize("batch_size", [1, 4])
def test_an_emptied_batch_is_padding_and_resumes_exactly(tmp_path, batch_size):
    data = Decodes(write_numbers(tmp_path / "a", BAD), batch_size=batch_size, shuffle=False, on_error="shrink")
    check(data)
    loader = data.loader("train")
    assert next(iter(loader))["id"].tolist() == [7]
    assert (loader.batch_info(0).is_padding, loader.batch_info(0).weight) == (True, 0)
    with pytest.raises(ShardsError, match=r"only bad records.*0\.jpg"):
        list(Decodes(val=write_numbers(tmp_path / "b", range(5), 5), on_error="shrink").loader("val"))


def test_a_bad_file_that_is_drawn_again_and_again_counts_once(tmp_path):
    class NewMessage(Decodes):
        def transform(self, record, split):
            try:
                return super().transform(record, split)
            except BadRecord:
                raise BadRecord(f"cannot identify the file at {split.rng.random()}") from None

    files = Weighted(write_numbers(tmp_path / "a", {0}), [99] + [1] * 99)
    loader = NewMessage(files, on_error="shrink").loader("train")
    with pytest.warns(UserWarning, match="left out") as told:
        assert sum(len(batch["id"]) for batch in loader) == 50
    assert len(told) == 1


def refuse(number):
    if number % 50 == 7:
        raise BadRecord(OSError("cannot identify it"))
    return number


class InKeep(ShardedDataModule):
    def keep(self, record, split):
        return refuse(record["id"]) >= 0


class InTransform(ShardedDataModule):
    def transform(self, record, split):
        return {"id": refuse(record["id"])}


class InBulk(ShardedDataModule):
    def transform_batch(self, columns, split):
        return {"id": [refuse(number) for number in columns["id"]]}


@pytest.mark.parametrize("kind", [InKeep, InTransform, InBulk])
def test_any_hook_may_call_a_record_bad(tmp_path, kind):
    path = write_records(tmp_path / "a.jsonl", 200)
    with pytest.raises(ShardsError, match=r'a\.jsonl, line 8: cannot identify it\. .*on_error="shrink"'):
        list(kind(val=path).loader("val"))
    for on_error in "skip", "shrink":
        with pytest.warns(UserWarning, match="line 8: cannot identify"):
            batches = list(kind(val=path, batch_size=64, on_error=on_error).loader("val"))
        assert [i for batch in batches for i in batch["id"].tolist()] == [i for i in range(200) if i % 50 != 7]


def test_lines_that_cannot_be_decoded_shrink_their_batch(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n{"id": \n{"id": 2}\n{"id": 3}\n')
    loader = ShardedDataModule(val=tmp_path / "a.jsonl", batch_size=2, on_error="shrink").loader("val")
    with pytest.warns(UserWarning, match="line 2"):
        assert (len(loader), [batch["id"].tolist() for batch in loader]) == (2, [[0], [2, 3]])


class Draws(ShardedDataModule):
    def transform(self, record, split):
        return split.rng.random()

    def collate(self, samples, split):
        return [*samples, split.rng.random()]


class KeepsAndDraws(Draws):
    def keep(self, record, split):
        return split.rng.random() < 0.8


@pytest.mark.parametrize("kind", [Draws, KeepsAndDraws])
def test_a_splits_generator_repeats_with_any_kind_of_worker_and_over_a_resume(kind):
    def draws(topology=(2, 2), **options):
        return play(kind(FromDataset(range(60)), batch_size=4, **options), topology)

    whole = draws(worker_type="thread")
    assert draws().ranks == draws(worker_type="thread", collate_in_workers=True).ranks == whole.ranks
    data = kind(FromDataset(range(60)), batch_size=4, worker_type="thread")
    assert play(data, (2, 2), state=play(data, (2, 2), steps=3).state).ranks == [its[3:] for its in whole.ranks]
    plays = whole, play(data, (2, 2), state=whole.state), draws(seed=1)
    values = [value for played in plays for its in played.ranks for step in its for value in step.value]
    assert len(set(values)) == len(values)
