"""A wrapper of a few lines keeps all that it does not change."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_shards import (
    Aligned,
    Files,
    Holdout,
    Mix,
    Parquet,
    ShardedDataModule,
    ShardsError,
    Tokens,
    Weighted,
    Wrapper,
)
from lightning_shards.testing import check
from lightning_shards.testing._job import play
from tests.ranks import Trains, ids_of, make_trainer, on_ranks, write_records
from tests.reading import indexed_of


class Tagged(Wrapper):
    """Adds a constant column."""

    def __init__(self, source, tag=7):
        super().__init__(source)
        self.tag, self.calls = tag, []

    def convert(self, columns):
        columns = dict(columns) if hasattr(columns, "keys") else {"value": columns}
        self.calls.append(len(next(iter(columns.values()))))
        return {**columns, "tag": np.full(self.calls[-1], self.tag)}


def add_jsonl(folder, number):
    write_records(folder / f"{number}.jsonl", 150, 150 * number)
    return folder


def add_parquet(folder, number, **options):
    table = pa.table({"id": range(150 * number, 150 * number + 150)})
    pq.write_table(table, folder / f"{number}.parquet", row_group_size=50)
    return Parquet(folder, **options)


def add_tokens(folder, number):
    np.arange(600 * number, 600 * number + 601, dtype="uint16").tofile(folder / f"{number}.bin")
    return Tokens(folder, 4, dtype="uint16")


def add_files(folder, number):
    for i in range(50 * number, 50 * number + 50):
        (folder / "ab"[i % 2]).mkdir(exist_ok=True)
        (folder / "ab"[i % 2] / f"{i}.jpg").write_bytes(b"%d" % i)
    return Files(folder, label="folder")


KINDS = {
    "jsonl": add_jsonl,
    "parquet": add_parquet,
    "unpacked": lambda folder, number: add_parquet(folder, number, unpack=True),
    "tokens": add_tokens,
    "files": add_files,
}


@pytest.fixture(params=KINDS)
def add(request, tmp_path):
    """Writes one more part, and gives the source of all."""
    (tmp_path / "data").mkdir()
    return lambda number: KINDS[request.param](tmp_path / "data", number)


def ids(data, split="train", **options):
    return [[step.ids for step in steps] for steps in play(data, (2, 0), split, **options).ranks]


def test_it_keeps_the_order_the_holdouts_and_the_places(add):
    add(1)
    plain, wrapped = (ShardedDataModule(one, val=0.1, test=0.2) for one in (add(2), Tagged(Tagged(add(2), 1))))
    for split in "train", "val", "test":
        assert ids(wrapped, split) == ids(plain, split)
    places = [
        [(one, one.file, one.line, one.row) for one in data.locate("train", [0, 70])] for data in (plain, wrapped)
    ]
    assert places[0] == places[1] and all(file for _, file, _, _ in places[1])
    assert wrapped.plan() == plain.plan()
    assert next(iter(wrapped.loader("val")))["tag"].unique().tolist() == [7]


def test_it_goes_on_with_new_files_as_what_it_wraps_does(add):
    def module(source):
        return ShardedDataModule(source, val=0.1, batch_size=4, on_change="continue")

    state = play(module(Tagged(add(1))), (2, 0), steps=3).state
    assert state == play(module(add(1)), (2, 0), steps=3).state
    with pytest.warns(UserWarning, match="more records"):
        assert ids(module(Tagged(add(0))), state=state) == ids(module(add(0)), state=state)


def test_it_keeps_the_quick_ways_of_reading(add):
    tagged = Tagged(source := add(0))
    plain, wrapped = (ShardedDataModule(one, batch_size=4).loader("train") for one in (source, tagged))
    assert len(list(wrapped)) == len(plain) > len(tagged.calls), "several steps are converted in one call"
    plain, wrapped = indexed_of(source), indexed_of(tagged)
    assert wrapped.index.releases_gil == plain.index.releases_gil
    assert wrapped.layout.file_is_record == plain.layout.file_is_record
    assert (wrapped.picked(np.arange(2), print) is None) == (plain.picked(np.arange(2), print) is None)


def test_a_read_of_its_own_is_never_bypassed(tmp_path):
    class Negated(Wrapper):
        def read(self, index, start, stop):
            return (-np.array(list(block)) for block in super().read(index, start, stop))

    batch = next(iter(ShardedDataModule(Negated(add_tokens(tmp_path, 0)), shuffle=False).loader("train")))
    assert batch[0].tolist() == [0, -1, -2, -3]


@pytest.mark.parametrize("kind", ["jsonl", "files"])
def test_a_holdout_goes_by_the_fields_that_it_gives(kind, tmp_path):
    class Grouped(Wrapper):
        def __init__(self, source, groups):
            super().__init__(source)
            self.groups = groups

        def convert(self, columns):
            numbers = columns["id"] if "id" in columns else map(int, columns["bytes"])
            return {"label": [number % self.groups for number in numbers]}

    for groups in 10, 25:
        data = ShardedDataModule(Grouped(KINDS[kind](tmp_path, 0), groups), val=Holdout(0.3, group="label"))
        train, val = ({int(n) for batch in data.loader(split) for n in batch["label"]} for split in ("train", "val"))
        assert val and sorted([*train, *val]) == list(range(groups))


def test_it_combines_with_other_sources(tmp_path):
    text, pictures = add_jsonl(tmp_path, 0) / "0.jsonl", add_files(tmp_path, 0)
    for source in Tagged(Aligned({"a": text, "b": text})), Weighted(Tagged(pictures), "balanced"):
        check(source, topologies=[(1, 0), (2, 1)])
    check(Mix({"a": Tagged(text), "b": Tagged(text, 8)}), topologies=[(1, 0), (2, 0)])
    with pytest.raises(ShardsError, match="cannot be a part of Tagged"):
        ShardedDataModule(Tagged(Mix({"a": text}))).plan()


def test_a_record_that_it_cannot_convert_is_named(tmp_path):
    class Inverted(Wrapper):
        def convert(self, columns):
            return [1 / value for value in columns]

    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [1, 2, 0, 4])))
    with pytest.raises(ShardsError, match=r"a\.jsonl, line 3: ZeroDivisionError"):
        list(ShardedDataModule(Inverted(tmp_path)).loader("train"))


def test_it_trains_on_real_ranks(tmp_path):
    data = ShardedDataModule(Tagged(add_parquet(tmp_path, 0)), batch_size=8, num_workers=1)

    def rank():
        warnings.simplefilter("ignore")
        make_trainer().fit(model := Trains(), data)
        return model.steps

    assert ids_of(on_ranks(2, rank)) == list(range(150))
