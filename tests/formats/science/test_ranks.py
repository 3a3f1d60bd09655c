"""The guarantees, on played ranks and on real ones."""

import lightning as L
import pytest

from lightning_shards import Arrays, Mix, ShardedDataModule, testing
from tests.formats.science.writers import KINDS, table, write
from tests.ranks import Trains, ids_of, make_trainer, on_ranks
from tests.reading import read_all


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_check(tmp_path, kind):
    for first in (0, 60):
        write(tmp_path / "data", kind, table(60, first), (20, 6, 8), f"part-{first}")
    testing.check(Arrays(tmp_path / "data"))


def test_check_all_formats_together(tmp_path):
    testing.check(Arrays([write(tmp_path, kind, table(10), stem=kind) for kind in KINDS]), topologies=[(2, 0), (3, 0)])


def test_workers_that_start_in_the_middle_give_the_same_batches(tmp_path, eager_workers):
    paths = [write(tmp_path, kind, table(200)) for kind in ("hdf5", "zarr3")]
    runs = [ShardedDataModule(paths, batch_size=8, shuffle_buffer="16KB", num_workers=n) for n in (0, "auto")]
    alone, helped = ([batch["x"].tolist() for batch in data.loader("train")] for data in runs)
    assert alone == helped


@pytest.mark.parametrize(
    ("before", "after", "mixed"), [(2, 3, False), pytest.param(3, 2, True, marks=pytest.mark.long)]
)
def test_a_trainer_resumes_on_other_ranks(tmp_path, before, after, mixed):
    paths = [write(tmp_path, kind, table(40, 40 * number), stem=kind) for number, kind in enumerate(KINDS)]
    assert len(read_all(paths)) == 240  # So the ranks are forked from a process that has every library at work.

    def fit(resume):
        saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "stop", every_n_train_steps=7)
        trainer = make_trainer(**{} if resume else {"max_steps": 7, "callbacks": [saver]})
        source = Mix({path.name: path for path in paths}) if mixed else paths
        model, data = Trains(), ShardedDataModule(source, batch_size=4, num_workers=int(resume))
        trainer.fit(model, data, ckpt_path=tmp_path / "stop.ckpt" if resume else None)
        return model.steps

    first, second = on_ranks(before, lambda: fit(False)), on_ranks(after, lambda: fit(True))
    assert len(ids_of(first)) == 28 * before and len(set(map(len, second))) == 1
    assert ids_of(first + second) == list(range(240))
