import gzip
import json
import pickle
from collections import Counter
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_shards import (
    Aligned,
    Arrays,
    Arrow,
    Csv,
    FromDataset,
    FromIterable,
    Holdout,
    JsonLines,
    Mix,
    ShardedDataModule,
    TokenBudget,
    testing,
)
from lightning_shards.base.errors import DataError, OptionError, ResumeError
from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.storage.stored import StoredFile
from tests.ranks import write_records

ROWS = [{"id": i, "label": i // 50, "user": f"user {i * 7 % 90}", "text": "x" * (i % 40)} for i in range(1000)]


def write(path, rows=ROWS):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def pairs(data, split, world_size=1, name=None):
    """The id that the loader tells, and the one in the record."""
    found = []
    for rank in range(world_size):
        loader = data.loader(split, name=name, rank=rank, world_size=world_size)
        steps = 0
        for steps, batch in enumerate(loader, 1):
            if not (info := loader.batch_info(steps - 1)).is_padding:
                found += zip(info.ids, batch["id"].tolist(), strict=True)
        assert steps == len(loader)
        loader.close()
    return found


def ids(data, split, world_size=1):
    found = pairs(data, split, world_size)
    assert all(told == held for told, held in found)
    return sorted(told for told, _ in found)


def parquet(path):
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=130)
    return path


class Flattened(ShardedDataModule):
    def transform(self, record, split):
        return record.get("a", record)


SOURCES = {
    "jsonl": lambda folder: write(folder / "a.jsonl"),
    "files": lambda folder: [write(folder / f"{at}.jsonl.gz", ROWS[at : at + 40]) for at in range(0, 1000, 40)],
    "parquet": lambda folder: parquet(folder / "a.parquet"),
    "dataset": lambda folder: FromDataset(ROWS),
    "iterable": lambda folder: FromIterable(ROWS.__iter__, length=1000),
    "aligned": lambda folder: Aligned({"a": write(folder / "a.jsonl"), "b": FromDataset(ROWS)}),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_sides_are_disjoint_complete_and_the_same_however_they_are_read(tmp_path, kind):
    source = SOURCES[kind](tmp_path)
    data = Flattened(source, val=0.1, test=0.2)
    sides = [ids(data, split) for split in ("train", "val", "test")]
    assert sorted(i for side in sides for i in side) == list(range(1000))
    assert [len(side) for side in sides] == [700, 100, 200]
    assert {i // 50 for i in sides[1]} == set(range(20))
    other = Flattened(source, val=0.1, test=0.2, seed=5, batch_size=7, shuffle_buffer="1MB", sharding="stride")
    assert [ids(other, split, 3) for split in ("train", "val", "test")] == sides
    assert ids(Flattened(source, val=Holdout(0.1, seed=1), test=0.2), "val") != sides[1]


class Columns(ShardedDataModule):
    def keep(self, record, split):
        return record["id"] % 3

    def transform_batch(self, columns, split):
        return {"id": np.array(columns["id"]), "input_ids": [[1] * (len(text) + 1) for text in columns["text"]]}


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_guarantees_hold_on_each_side_with_any_hook(tmp_path, split):
    path = write(tmp_path / "a.jsonl")
    testing.check(ShardedDataModule(path, val=0.2), split, topologies=[(2, 2), (3, 0)])
    data = Columns(path, val=0.2, batching=TokenBudget(300))
    testing.check(data, split, topologies=[(1, 0), (3, 0)])
    kept = sorted(i for batch in data.loader(split) for i in batch["id"].tolist())
    assert kept == [i for i in ids(ShardedDataModule(path, val=0.2), split) if i % 3]


def test_only_the_held_out_records_are_decoded(tmp_path):
    decoded = []

    class Counting(JsonLines):
        def decode(self, raw):
            decoded.append(raw)
            return super().decode(raw)

    assert len(ids(ShardedDataModule(Counting(write(tmp_path / "a.jsonl")), val=0.05), "val")) == len(decoded) == 50


def test_validation_reads_little_of_a_large_file(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", [{"id": i, "text": "x" * 2000} for i in range(40_000)])
    data, sizes, open_file = ShardedDataModule(path, val=0.01), [], StoredFile.open
    data.prepare_data()
    monkeypatch.setattr(StoredFile, "open", lambda *args: sizes.append(args[2]) or open_file(*args))
    assert abs(len(ids(data, "val")) - 400) < 10
    assert 0 < sum(sizes) <= 256 * (130 << 10) < path.stat().st_size / 2


def test_a_new_file_moves_no_other_files_records(tmp_path):
    write(tmp_path / "b.jsonl", ROWS[300:])
    before = [held for _, held in pairs(ShardedDataModule(tmp_path, val=0.1), "val")]
    write(tmp_path / "a.jsonl", ROWS[:300])
    after = [held for _, held in pairs(ShardedDataModule(tmp_path, val=0.1), "val")]
    assert [held for held in after if held >= 300] == before


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "dataset"])
def test_group_and_stratify(tmp_path, kind):
    source = SOURCES[kind](tmp_path)
    data = ShardedDataModule(source, val=Holdout(0.2, group="user"), test=Holdout(0.2, group="user"))
    sides = [ids(data, split) for split in ("train", "val", "test")]
    assert sorted(i for side in sides for i in side) == list(range(1000))
    assert sum(len({ROWS[i]["user"] for i in side}) for side in sides) == 90
    # The same in every format, since the values decide.
    assert sides[1] == ids(ShardedDataModule(FromDataset(ROWS), val=Holdout(0.2, group="user")), "val")
    val = ids(ShardedDataModule(source, val=Holdout(0.1, stratify="label")), "val")
    assert Counter(i // 50 for i in val) == dict.fromkeys(range(20), 5)


def test_a_group_is_one_whether_a_csv_file_has_it_as_an_integer_or_as_a_float(tmp_path):
    for first, kind in (0, int), (100, float):
        rows = "".join(f"{first + i},{kind(i - 50)}\n" for i in range(100))
        (tmp_path / f"{first}.csv").write_text(f"id,user\n{rows}")
    val = ids(ShardedDataModule(Csv(tmp_path, types={"id": "int64"}), val=Holdout(0.2, group="user")), "val")
    assert [i + 100 for i in val if i < 100] == [i for i in val if i >= 100] != []


def test_a_day_is_one_group_as_a_date_as_a_text_and_as_its_midnight():
    days = [datetime(2020, 1, 1) + timedelta(number) for number in range(50)]
    forms = [datetime.date, lambda day: f"{day:%Y-%m-%d}", lambda day: day, lambda day: day.replace(tzinfo=UTC)]

    class OnlyIds(ShardedDataModule):
        def transform(self, record, split):
            return {"id": record[0]}

    sets = (FromDataset(list(enumerate(map(form, days)))) for form in forms)
    held = [ids(OnlyIds(rows, val=Holdout(0.2, group=1)), "val") for rows in sets]
    assert held[0] and held == held[:1] * 4


def test_fields_are_read_once_and_again_when_the_file_changes(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl")
    data = ShardedDataModule(path, val=Holdout(0.2, group="user"))
    first = data.plan("val").records
    with monkeypatch.context() as patch:
        patch.setattr(JsonLines, "read_blocks", None)
        assert data.plan("train").records == 1000 - first
    write(path, [row | {"user": row["label"]} for row in ROWS])
    assert data.plan("val").records % 50 == 0
    assert len(list(default_cache_dir().glob("fields-*/??/*"))) == 2


def test_a_missing_field_is_named_and_a_bad_line_is_left_to_on_error(tmp_path):
    path = write(tmp_path / "a.jsonl", [*ROWS[:6], {"id": 6}, *ROWS[7:]])
    with pytest.raises(DataError, match=r"a.jsonl, line 7: Holdout goes by 'user'.*\['id'\]"):
        ShardedDataModule(path, val=Holdout(0.2, group="user")).plan()
    path.write_text(path.read_text().replace('{"id": 6}', "{oops"))
    data = ShardedDataModule(path, val=Holdout(0.2, group="user"), on_error="skip")
    with pytest.warns(UserWarning, match="line 7"):
        seen = [i for split in ("train", "val") for batch in data.loader(split) for i in batch["id"].tolist()]
    assert sorted(seen) == [i for i in range(1000) if i != 6]


def test_each_part_of_a_mix_gives_its_share_and_each_held_out_record_comes_once(tmp_path):
    parts = {"large": write(tmp_path / "a.jsonl", ROWS[:900]), "small": FromDataset(ROWS[900:])}
    data = ShardedDataModule(Mix(parts, {"large": 1, "small": 1}, length=1800), val=0.1)
    val, train = ids(data, "val", 2), Counter(ids(data, "train", 3))
    assert (len(val), len(set(val)), sum(i >= 900 for i in val)) == (100, 100, 10)
    assert train.keys() == set(range(1000)) - set(val)
    assert sum(count for i, count in train.items() if i >= 900) == 900
    testing.check(data, topologies=[(2, 0), (3, 0)])


def test_a_holdout_beside_other_sets(tmp_path):
    other = write(tmp_path / "other.jsonl", ROWS[:5])
    data = ShardedDataModule(write(tmp_path / "a.jsonl"), val={"held": 0.1, "other": other})
    data = pickle.loads(pickle.dumps(data))
    assert [len(pairs(data, "val", name=name)) for name in ("held", "other")] == [100, 5]
    assert data.plan().records == 900


def test_a_checkpoint_of_another_holdout_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl")
    loader = ShardedDataModule(path, val=0.1).loader("train")
    next(iter(loader))
    for val in Holdout(0.1, seed=1), None:
        with pytest.raises(ResumeError, match="holdout"):
            ShardedDataModule(path, val=val).loader("train").load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": 10}, "above 0 and below 1"),
        ({"val": 0.0}, "above 0 and below 1"),
        ({"val": True}, "takes a path"),
        ({"val": 0.5, "test": 0.5}, "nothing to train on"),
        ({"val": Holdout(0.1, group="user"), "test": 0.1}, "the same group"),
        ({"val": {"a": 0.1, "b": 0.1}}, "2 holdouts"),
        ({"train": 0.9}, "only val, test and predict"),
    ],
)
def test_what_cannot_work_is_refused_at_once(options, message):
    with pytest.raises(OptionError, match=message):
        ShardedDataModule(**{"train": "missing.jsonl"} | options)


def test_data_that_cannot_be_divided_is_refused(tmp_path):
    for data, message in [
        (ShardedDataModule(val=0.1), "there is no train data"),
        (ShardedDataModule(FromIterable(ROWS.__iter__), val=0.1), "Give it length="),
        (ShardedDataModule(write(tmp_path / "a.jsonl"), val=0.1, sharding="files"), "numbered records"),
        (ShardedDataModule(FromDataset(ROWS[:3]), val=0.001), "none of the 3 records"),
    ]:
        with pytest.raises((OptionError, DataError), match=message):
            data.loader("val")


def held_ids(train, val=0.1, **options):
    loader = ShardedDataModule(train, val, batch_size=1000, **options).loader("val")
    return [int(one) for number, _ in enumerate(loader) for one in loader.batch_info(number).ids]


def test_columns_and_types_move_no_record(tmp_path):
    count = 30_000
    np.savez(tmp_path / "a.npz", x=np.zeros((count, 50), "f4"), id=np.arange(count))
    table = pa.table({"id": range(count), "text": ["x" * 200] * count})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    for number in range(20):
        (tmp_path / f"{number}.csv").write_text("id,x\n" + "".join(f"{number},{row}\n" for row in range(55)))
    for kind, options in (Arrays, {"columns": ["id"]}), (Arrow, {"columns": ["id"]}), (Csv, {"types": "int64"}):
        assert held_ids(kind(tmp_path)) == held_ids(kind(tmp_path, **options)) != []


def test_the_order_of_aligned_parts_moves_no_record(tmp_path):
    for name in "en", "de":
        (tmp_path / f"{name}.txt").write_text("".join(f"{name} {row}\n" for row in range(50)))
    en, de = tmp_path / "en.txt", tmp_path / "de.txt"
    assert held_ids(Aligned({"en": en, "de": de})) == held_ids(Aligned({"de": de, "en": en}))


def test_a_number_and_its_text_are_one_group(tmp_path):
    (tmp_path / "a.csv").write_text("user\n" + "".join(f"{row % 97}\n" for row in range(300)))
    holdout = Holdout(0.2, group="user")
    assert held_ids(Csv(tmp_path), holdout) == held_ids(Csv(tmp_path, types="int64"), holdout)


def test_groups_are_read_again_after_decode_was_edited(tmp_path):
    write_records(tmp_path / "a.jsonl", 600)
    for groups in 50, 7:

        class Grouped(JsonLines):
            def decode(self, raw, groups=groups):
                return {"group": super().decode(raw)["id"] % groups}

        held = held_ids(Grouped(tmp_path / "a.jsonl"), Holdout(0.4, group="group"))
        assert held == [one for one in range(600) if one % groups in held] != []


def test_a_small_share_of_a_sorted_file_has_each_of_ten_labels(tmp_path):
    (tmp_path / "a.txt").write_text(("x" * 139 + "\n") * 100_000)
    assert {one // 10_000 for one in held_ids(tmp_path / "a.txt", 0.01)} == set(range(10))
