"""The warnings that only the plan or several sources show, and that all ways of running give the same ones."""

import json
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from lightning_shards import FromDataset, JsonLines, Mix, Parquet, ShardedDataModule, ShardedDataset
from lightning_shards.cli import main
from lightning_shards.contract import FileLayout
from lightning_shards.storage.compression.zstd_frames import zstd
from tests.ranks import Evaluates, make_trainer, on_ranks, without_warnings, write_records

RECORDS = 40_000


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(one.message) for one in caught if "lightning_shards" in one.filename]


@pytest.fixture(scope="module")
def sorted_files(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sorted"), [{"id": i, "text": f"{i:1000}"} for i in range(RECORDS)]
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    (folder / "a.jsonl").write_bytes(text)
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(text))
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    return folder


def measured_mixing(data, world_size):
    ids = []
    for rank in range(0, world_size, 3):
        batches = islice(data.loader("train", rank=rank, world_size=world_size), RECORDS // 64 // world_size)
        ids += [batch["id"].numpy() for batch in batches]
    return min(
        np.mean([len(set(some // (RECORDS // labels))) for some in ids]) / (labels * (1 - (1 - 1 / labels) ** 64))
        for labels in (10, 100)
    )


@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize(("kind", "name"), [(Parquet, "a.parquet"), (JsonLines, "a.jsonl.zst")])
def test_the_figure_is_what_a_run_gets_with_and_without_a_copy(sorted_files, kind, name, world_size):
    data = ShardedDataModule(kind(sorted_files / name, unpack=False), batch_size=64)
    plan = without_warnings(lambda: data.plan(world_size=world_size))()
    assert plan.mixing == pytest.approx(measured_mixing(data, world_size), abs=0.04)
    assert (f"{kind.__name__}(..., unpack=True)" in str(plan)) == (plan.mixing < 0.3) == (world_size == 8)
    data.train = kind(sorted_files / name)
    plan = without_warnings(lambda: data.plan(world_size=world_size))()
    assert plan.mixing == pytest.approx(measured_mixing(data, world_size), abs=0.04)
    assert plan.mixing > 0.93


def test_a_tiny_buffer_warns_also_in_a_mix(sorted_files):
    path = sorted_files / "a.jsonl"
    for train in path, Mix({"a": path, "b": FromDataset(range(50))}):
        (text,) = warnings_of(ShardedDataModule(train, shuffle_buffer="256KB").plan)
        assert "a.jsonl" in text and "Raise shuffle_buffer" in text and "unpack" not in text


def test_nothing_is_said_where_nothing_is_shuffled_or_could_be_done(sorted_files, tmp_path):
    data = ShardedDataModule(sorted_files / "a.parquet", shuffle=False, shuffle_buffer="1MB")
    assert without_warnings(data.plan)().mixing is None
    assert ShardedDataModule(FromDataset(range(5000))).plan().mixing == 1
    few_blocks = ShardedDataModule(write_records(tmp_path / "a.jsonl", 2000), num_workers=4)
    assert without_warnings(lambda: few_blocks.plan(world_size=4))().mixing < 0.5


def test_plan_shows_the_files(tmp_path):
    names = [str(write_records(tmp_path / f"{number}.jsonl", 2)) for number in range(12)]
    plan = ShardedDataModule(tmp_path).plan()
    assert plan.files == tuple(names)
    assert f"12 in {tmp_path}/: 0.jsonl, 1.jsonl, 2.jsonl, ..., 10.jsonl, 11.jsonl" in str(plan)


def test_every_way_of_running_gives_the_same_warnings_once_on_one_rank(tmp_path, monkeypatch, capsys):
    write_records(tmp_path / "a.jsonl", 40)
    monkeypatch.setattr(FileLayout, "doubts", lambda layout, data: ["A doubt."])
    expected = warnings_of(ShardedDataModule(tmp_path).plan)
    assert len(expected) == 1

    def fit():
        make_trainer(max_epochs=2).fit(Evaluates(), ShardedDataModule(tmp_path, val=0.2, num_workers=1))

    assert on_ranks(2, lambda: warnings_of(fit)) == [expected, []]
    loader = DataLoader(ShardedDataset(tmp_path, batch_size=4), batch_size=None)
    assert warnings_of(lambda: [list(loader), list(loader)]) == expected
    for command in "plan", "check":
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            assert main([command, str(tmp_path)]) == 0
        assert [line for line in capsys.readouterr().err.splitlines() if "warning" in line] == [
            f"warning: {expected[0]}"
        ]


def test_row_groups_that_nearly_fill_the_buffer_have_both_cures(tmp_path):
    table = pa.table({"id": range(20_000), "text": [f"{number:400}" for number in range(20_000)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2000)
    (text,) = warnings_of(ShardedDataModule(tmp_path / "a.parquet", shuffle_buffer="2MB").plan)
    assert "Raise shuffle_buffer=." in text and "Parquet(..., unpack=True)" in text
