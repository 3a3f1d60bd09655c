"""A shuffle shuffles sorted data, or says why it cannot."""

import gzip
import json
import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_shards import Aligned, FromIterable, JsonLines, Mix, Parquet, ShardedDataModule, ShardedDataset, Wrapper
from lightning_shards.base.errors import DataError, ResumeError
from lightning_shards.storage.compression.zstd_frames import zstd
from tests.ranks import Evaluates, Trains, make_trainer, on_ranks, without_warnings
from tests.storage.http_server import HttpServer

COUNT = 4000
ROWS = [{"id": number, "text": f"{number:2000}"} for number in range(COUNT)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(lines(ROWS)))
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet")
    shutil.make_archive(folder / "all", "zip", folder, "a.parquet")
    return folder


def module(train, **options):
    return ShardedDataModule(train, **{"batch_size": 100} | options)


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def fewest_labels(batches):
    """Of 10, in the first batches."""
    return min(len({number * 10 // COUNT for number in ids}) for ids in ids_of(islice(batches, 4)))


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", pytest.param("all.zip", marks=pytest.mark.long)])
def test_one_row_group_or_frame_is_unpacked_unasked(folder, name):
    with HttpServer(folder) as server:
        for path in folder / name, f"{server.url}/{name}":
            data = module(path)
            assert without_warnings(data.plan)().unpacked_bytes
            assert fewest_labels(data.loader("train", rank=1, world_size=4)) >= 9


@pytest.mark.long
def test_also_inside_other_sources_and_in_a_dataset(folder):
    path = folder / "a.parquet"
    for train in Wrapper(path), Mix({"a": Wrapper(path)}):
        assert fewest_labels(module(train, val=0.1).loader("train", world_size=4)) >= 9
    pairs = module(Aligned({"a": path, "b": folder / "a.jsonl.zst"})).loader("train", world_size=4)
    assert fewest_labels(batch["b"] for batch in pairs) >= 9
    assert fewest_labels(ShardedDataset(path, batch_size=100, rank=0, world_size=4)) >= 9


def test_unpack_false_accepts_the_order_and_the_figure_is_honest(folder):
    data = module(Parquet(folder / "a.parquet", unpack=False))
    plan = without_warnings(lambda: data.plan(world_size=3))()
    labels = np.mean([fewest_labels(data.loader("train", rank=rank, world_size=3)) for rank in range(3)])
    assert not plan.unpacked_bytes and labels < 5 and plan.mixing == pytest.approx(labels / 10, abs=0.04)


def test_nothing_is_copied_without_need(folder, tmp_path):
    (tmp_path / "corpus").mkdir()
    for number in range(16):
        (tmp_path / "corpus" / f"{number}.jsonl.zst").write_bytes(zstd.compress(lines([ROWS[number]] * 600)))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines(ROWS[:400]), 1))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "groups.parquet", row_group_size=100)
    pq.write_table(pa.Table.from_pylist(ROWS[:2000]), tmp_path / "one_block.parquet")
    for path in tmp_path.iterdir():
        assert not without_warnings(module(path).plan)().unpacked_bytes
    assert not module(folder / "a.parquet", shuffle=False).plan().unpacked_bytes
    assert not module(None, val=folder / "a.parquet").plan("val").unpacked_bytes


def test_with_no_room_it_is_an_error_that_names_the_way_out(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(DataError, match=r"a\.parquet.*row group.*set cache_dir.*unpack=False"):
        module(folder / "a.parquet").plan()


def test_no_record_changes_side(folder):
    for unpack in None, False:
        data = module(Parquet(folder / "a.parquet", unpack=unpack), val=0.1)
        sides = [np.concatenate(ids_of(data.loader(split))) for split in ("train", "val")]
        assert sorted(np.concatenate(sides)) == [*range(COUNT)]
        if unpack is None:
            held = sides[1].tolist()
    assert sides[1].tolist() == held


@pytest.mark.parametrize("around", [lambda one: one, lambda one: Mix({"a b": Wrapper(one)})], ids=["alone", "in a mix"])
def test_a_checkpoint_without_copies_goes_on_without(folder, around):
    def loader(unpack):
        return module(around(Parquet(folder / "a.parquet", unpack=unpack)), val=0.1).loader("train")

    earlier, resumed = loader(False), loader(None)
    next(batches := iter(earlier))
    resumed.load_state_dict(earlier.state_dict())
    assert ids_of(resumed) == ids_of(batches)
    with pytest.raises(ResumeError, match="unpack was 'in large blocks'"):
        earlier.load_state_dict(loader(None).state_dict())


@pytest.mark.long
def test_data_that_grows_into_a_corpus_keeps_its_copies(folder, tmp_path):
    shutil.copy(folder / "a.jsonl.zst", tmp_path / "0.jsonl.zst")
    first = module(tmp_path, on_change="continue").loader("train")
    seen = ids_of(islice(first, 3))
    for number in range(16):
        (tmp_path / f"{number + 1}.jsonl.zst").write_bytes(zstd.compress(lines([{"id": COUNT + number, "text": ""}])))
    resumed = module(tmp_path, on_change="continue").loader("train")
    with pytest.warns(UserWarning, match="16 more records"):
        resumed.load_state_dict(first.state_dict())
    assert sorted(np.concatenate(seen + ids_of(resumed))) == [*range(COUNT + 16)]


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "sharding"), [(1, "auto"), (2, "dispatch")])
def test_a_trainer_keeps_the_order_of_its_checkpoint_through_reloads(folder, tmp_path, ranks, sharding):
    def fit(unpack, epochs, start=None, saves=False):
        model, trainer = Trains(), make_trainer(max_epochs=epochs, reload_dataloaders_every_n_epochs=1)
        data = module(JsonLines(folder / "a.jsonl.zst", unpack=unpack), steps_per_epoch=2, sharding=sharding)
        trainer.fit(model, data, ckpt_path=start)
        if saves:
            trainer.save_checkpoint(tmp_path / "a.ckpt")
        return [step["ids"] for step in model.steps]

    def job():
        return fit(False, 1, saves=True) + fit(None, 3, tmp_path / "a.ckpt") == fit(False, 3)

    assert on_ranks(ranks, job) == [True] * ranks


def test_a_checkpoint_of_unpacked_data_is_validated_on_its_holdout(folder, tmp_path):
    trainer, model = make_trainer(max_epochs=1, limit_train_batches=1), Evaluates()
    trainer.fit(model, module(folder / "a.parquet", val=0.05))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    make_trainer().validate(later := Evaluates(), module(folder / "a.parquet", val=0.05), ckpt_path=path, verbose=False)
    assert later.seen == model.seen != []


def stream(labels, as_item=lambda number, label: {"id": number, "label": label, "lang": "en"}):
    return lambda: (as_item(number, label) for number, label in enumerate(labels))


SORTED = np.arange(3000) // 300


@pytest.mark.parametrize("length", [None, 3000])
@pytest.mark.parametrize(
    ("items", "field"), [(stream(SORTED), "'label'"), (stream(SORTED, lambda *both: both), r"item\[1\]")]
)
def test_a_sorted_stream_that_outgrows_its_buffer_says_so(items, field, length):
    data = module(FromIterable(items, length, buffer_records=1000))
    with pytest.warns(UserWarning, match=f"sorted by {field}.*buffer_records=1,000.*Shared.*FromDataset") as caught:
        list(data.loader("train"))
    assert len(caught) == 1
    assert length is None or "buffer_records" in str(data.plan())


def test_other_streams_say_nothing():
    rare = np.random.default_rng(0).random(3000) < 0.03
    for data in [
        module(FromIterable(stream(np.random.default_rng(0).permutation(SORTED)), buffer_records=100)),
        module(FromIterable(stream(rare), buffer_records=100)),
        module(FromIterable(stream(SORTED), buffer_records=3000)),
        module(FromIterable(stream(SORTED), buffer_records=100), shuffle=False),
    ]:
        assert len(without_warnings(lambda data=data: list(data.loader("train")))()) == 30
