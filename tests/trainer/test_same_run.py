"""`canonical_ranks` and `on_change="continue"` under a real Trainer."""

import os
import warnings
from collections import Counter
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shards import Mix, Packing, ShardedDataModule, ShardsError
from lightning_shards.finding import discovery
from lightning_shards.trainer import agreement
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks, wait_until, warnings_from, write_records
from tests.stream.test_canonical import cases, write_files

NAMES = "plain", "keep", "budget", "split", "mix"


def numbers_in(value):
    return [number for one in value for number in numbers_in(one)] if isinstance(value, list | tuple) else [value]


class Learns(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)), []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        numbers = torch.tensor(numbers_in(batch), dtype=torch.float64)
        return (self.weight - torch.stack([numbers.sin().mean(), numbers[-2], numbers[-1]])).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def fit_each(files, ranks, workers, max_steps=-1, resume=None, save=None):
    """By name: the batches in the order of the canonical ranks, the weights and the optimizer's steps."""

    def rank():
        results = {}
        for name in NAMES:
            data, model = cases(files, canonical_ranks=4, num_workers=workers, batch_size=8)[name], Learns()
            trainer = make_trainer(max_epochs=2, max_steps=max_steps, accumulate_grad_batches=4 // ranks)
            trainer.fit(model, data, ckpt_path=resume and f"{resume}-{name}.ckpt")
            if save:
                trainer.save_checkpoint(f"{save}-{name}.ckpt")
            results[name] = model.batches, model.weight.detach(), trainer.global_step
        return results

    results = on_ranks(ranks, rank)
    return {
        name: (
            [b for step in zip(*(its[name][0] for its in results), strict=True) for b in step],
            *results[0][name][1:],
        )
        for name in NAMES
    }


def test_the_batches_and_the_weights_are_the_same_on_1_2_and_4_ranks_and_through_checkpoints(tmp_path):
    fit = partial(fit_each, write_files(tmp_path))
    expected = fit(4, 0)
    chain = [
        fit(4, 1, max_steps=3, save=tmp_path / "a"),
        fit(1, 0, max_steps=9, resume=tmp_path / "a", save=tmp_path / "b"),
        fit(2, 0, resume=tmp_path / "b"),
    ]
    for links in [fit(2, 1)], [fit(1, 2)], chain:
        for name, (batches, weights, steps) in expected.items():
            assert [batch for link in links for batch in link[name][0]] == batches, name
            assert torch.allclose(links[-1][name][1], weights, rtol=1e-12, atol=0), name
            assert links[-1][name][2] == steps > 9


def test_steps_per_epoch_counts_steps_of_the_canonical_ranks(tmp_path):
    files = write_files(tmp_path)

    def fit(ranks, **options):
        def rank():
            data, model = cases(files, canonical_ranks=2, steps_per_epoch=7)["packing"], Learns()
            trainer = make_trainer(max_epochs=3, accumulate_grad_batches=2 // ranks, max_steps=options.get("steps", -1))
            trainer.fit(model, data, ckpt_path=options.get("resume"))
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            return model.weight.tolist(), trainer.global_step

        return on_ranks(ranks, rank)[0]

    weights, steps = fit(1)
    fit(2, steps=10)
    assert fit(1, resume=tmp_path / "last.ckpt") == (pytest.approx(weights, rel=1e-12), 21) == (weights, steps)


def test_a_resume_on_other_ranks_is_warned_if_the_global_batch_changes(tmp_path):
    files, path = write_files(tmp_path), tmp_path / "last.ckpt"

    def fit(accumulate, resume=None):
        trainer = make_trainer(max_steps=3 if resume else 2, accumulate_grad_batches=accumulate)
        data = cases(files, canonical_ranks=4)["plain"]
        warned = warnings_from(lambda: trainer.fit(Learns(), data, ckpt_path=resume), "canonical_ranks")
        if not resume:
            trainer.save_checkpoint(path)
        return warned

    assert on_ranks(2, lambda: fit(2) + fit(4, path)) == [[], []]
    assert fit(4, path) == []
    (warned,) = fit(2, path)
    assert "had 4 batches before the checkpoint, and has 2 now" in warned
    assert "accumulate_grad_batches=4" in warned


class Packed(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 5

    def transform(self, record, split):
        return [record["id"]] * (1 + record["id"] % 4)

    def collate(self, samples, split):
        return {"id": torch.tensor([sample[0] for pack in samples for sample in pack])}


def trained(ranks):
    return Counter(i for steps in ranks for step in steps if not step["info"].is_padding for i in step["ids"])


@pytest.mark.parametrize("most_ranks", [64, 1], ids=["all ranks know all", "as in a large job"])
def test_a_chain_of_changes_repeats_and_loses_nothing(tmp_path, monkeypatch, most_ranks):
    monkeypatch.setattr(agreement, "_MOST_RANKS_THAT_ALL_KNOW", most_ranks)
    for number, name in enumerate("abc"):
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "m.jsonl", 3000, 10_000 * number)
    saved = tmp_path / "last.ckpt"

    def fit(ranks, weights, then=None, steps=40, length=None):
        def mix(weights):
            return Mix({name: tmp_path / name for name in weights}, weights, length=length)

        class Reloads(Packed):
            def train_dataloader(self):
                self.train = mix(then if then and self.trainer.current_epoch % 2 else weights)
                return super().train_dataloader()

        def rank():
            options = {"batch_size": 4, "batching": Packing(16), "steps_per_epoch": steps, "shuffle_buffer": "64KB"}
            data, model = Reloads(mix(weights), on_change="continue", **options), Evaluates()
            epoch = torch.load(saved)["epoch"] if saved.exists() else 0
            trainer = make_trainer(max_epochs=epoch + 1 + bool(then), reload_dataloaders_every_n_epochs=1)
            trainer.fit(model, data, ckpt_path=saved if epoch else None)
            trainer.save_checkpoint(saved)
            return model.steps

        return trained(on_ranks(ranks, rank))

    seen = fit(2, {"a": 3, "b": 1}, then={"a": 1, "c": 1}, steps=12)
    write_records(tmp_path / "a" / "b.jsonl", 500, 3000)
    seen += (third := fit(3, {"b": 1, "a": 1}, steps=12))
    assert set(seen.values()) == {1}
    assert {i // 10_000 for i in third} == {0, 1}
    assert any(3000 <= i < 3500 for i in third)
    seen += fit(2, {"a": 7, "b": 6, "c": 6}, steps=220)
    kept = [
        i for start, count in [(0, 3500), (10_000, 3000), (20_000, 3000)] for i in range(start, start + count) if i % 5
    ]
    assert sorted(seen) == kept
    assert max(seen.values()) == 2


class Writes(L.Callback):
    """Adds a file after each epoch."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            write_records(self.folder / f"new-{trainer.current_epoch}.jsonl", 20, 100 + 20 * trainer.current_epoch)
        trainer.strategy.barrier()


@pytest.mark.parametrize("late", [0, 1])
def test_a_growing_folder_is_picked_up_and_the_ranks_agree_on_a_file_that_appears_while_they_list(tmp_path, late):
    (folder := tmp_path / "data").mkdir()
    write_records(folder / "a.jsonl", 100)
    find_local = discovery.find_local

    def rank():
        saver = ModelCheckpoint(tmp_path, filename="{epoch}", save_top_k=-1)
        trainer = make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[Writes(folder), saver])

        def in_a_race(*arguments):
            """Before epoch 1, a file appears when one rank has listed the folder and the other has not."""
            if trainer.current_epoch == 1 and int(os.environ["LOCAL_RANK"]) == late:
                wait_until((folder / "z.jsonl").exists)
            found = find_local(*arguments)
            if trainer.current_epoch == 1 and not (folder / "z.jsonl").exists():
                write_records(tmp_path / "draft", 30, 140).rename(folder / "z.jsonl")
            return found

        discovery.find_local = in_a_race
        with warnings.catch_warnings(record=True) as caught:
            trainer.fit(model := Evaluates(), ShardedDataModule(folder, val=0.2, batch_size=4, on_change="continue"))
        return model.steps, model.validations, [str(one.message) for one in caught]

    steps, validations, told = zip(*on_ranks(2, rank), strict=True)
    for epoch, ids in enumerate([range(100), range(120), range(170)]):
        assert sorted(ids_of(steps, epoch) + [i for its in validations for _, i in its[epoch]["seen"]]) == list(ids)
    assert sum("Not all ranks see" in text and "z.jsonl" in text for text in told[late]) == 1
    assert sum("in 2 new file(s)" in text for text in told[0]) == 1


def test_without_the_option_a_reload_keeps_the_files_and_says_so_once(tmp_path):
    write_records(tmp_path / "a.jsonl", 100)
    trainer = make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, callbacks=[Writes(tmp_path)])
    with pytest.warns(UserWarning, match="has appeared") as told:
        trainer.fit(model := Evaluates(), ShardedDataModule(tmp_path))
    assert ids_of([model.steps], 2) == list(range(100))
    assert sum("new-0.jsonl has appeared" in str(one.message) for one in told) == 1


class Odd(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 2


@pytest.mark.filterwarnings("ignore:The training data has changed")
@pytest.mark.parametrize(("reloads", "canonical_ranks", "steps"), [(1, None, 20), (0, None, 10), (0, 2, 10)])
def test_an_estimated_epoch_follows_new_files_only_where_a_reload_would(tmp_path, reloads, canonical_ranks, steps):
    def fit(epochs, **resume):
        trainer = make_trainer(max_epochs=epochs, reload_dataloaders_every_n_epochs=reloads)
        options = {"steps_per_epoch": "auto", "on_change": "continue", "canonical_ranks": canonical_ranks}
        trainer.fit(model := Evaluates(), Odd(f"{tmp_path}/*.jsonl", batch_size=5, **options), **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return [sum(step["epoch"] == epoch for step in model.steps) for epoch in range(epochs)]

    write_records(tmp_path / "a.jsonl", 100)
    assert fit(1) == [10]
    write_records(tmp_path / "b.jsonl", 100, 100)
    # The last epoch ends with the second pass.
    assert fit(3, ckpt_path=tmp_path / "last.ckpt") == [0, steps, 30 - steps]


def test_a_second_fit_with_another_datamodule_says_that_it_has_no_place(tmp_path):
    path, trainer = write_records(tmp_path / "a.jsonl", 100), make_trainer()
    trainer.fit(Evaluates(), ShardedDataModule(path))
    trainer.fit_loop.max_epochs = 2
    with pytest.raises(ShardsError, match="trained with another DataModule"):
        trainer.fit(Evaluates(), ShardedDataModule(path, on_change="continue"))


def test_starting_afresh_names_the_way_to_go_on(tmp_path):
    path, trainer = write_records(tmp_path / "a.jsonl", 100), make_trainer(max_steps=2)
    trainer.fit(Evaluates(), ShardedDataModule(path))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match='may come again.*on_change="continue"'):
        data = ShardedDataModule(path, restore_position=False)
        make_trainer(max_epochs=2).fit(Evaluates(), data, ckpt_path=tmp_path / "last.ckpt")
