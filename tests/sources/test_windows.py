import gzip
import json
import pickle
from itertools import combinations, pairwise
from pathlib import Path

import h5py
import lightning as L
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import csv, feather

from lightning_shards import (
    Aligned,
    Arrays,
    Csv,
    FromDataset,
    Holdout,
    Index,
    Mix,
    Parquet,
    ShardedDataModule,
    ShardsError,
    Source,
    Weighted,
    Windows,
    Wrapper,
)
from lightning_shards.contract import concat
from lightning_shards.testing import check
from tests.ranks import Evaluates, ids_of, make_trainer, on_ranks
from tests.reading import indexed_of, read_all

LENGTHS = [90, 3, 140, 8, 7, 61]
OTHERS = "csv", "npz", "h5", "zarr"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def columns_of(lengths, first=0):
    """`row` numbers the rows through all series."""
    rows = np.arange(sum(lengths)) + first
    return {"series": np.repeat(np.arange(len(lengths)), lengths), "row": rows, "x": rows.astype(np.float32) / 4}


def expected(lengths, length, stride=1):
    series = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return [w for rows in series if len(rows) >= length for w in sliding_window_view(rows, length)[::stride].tolist()]


def write(kind, lengths=LENGTHS, first=0, group=25):
    """In three files, whose ends are not those of a series."""
    table, folder = pa.table(columns_of(lengths, first)), Path(f"{kind}-{first}")
    folder.mkdir()
    for number, (start, stop) in enumerate(pairwise(np.linspace(0, len(table), 4).astype(int))):
        some, path = table[start:stop], folder / f"part-{number}.{kind}"
        if kind == "parquet":
            pq.write_table(some, path, row_group_size=group)
        elif kind == "arrow":
            feather.write_feather(some, path, chunksize=group)
        elif kind == "npz":
            np.savez(path, **{name: some[name].to_numpy() for name in some.column_names})
        elif kind == "h5":
            with h5py.File(path, "w") as file:
                for name in some.column_names:
                    file.create_dataset(
                        name, data=some[name].to_numpy(), chunks=(min(group, len(some)),), compression=1
                    )
        elif kind == "zarr":
            for name in some.column_names:
                zarr.open_group(path).create_array(name, data=some[name].to_numpy(), chunks=(group,))
        elif kind == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in some.to_pylist()))
        else:
            csv.write_csv(some, path)
            if kind == "csv.gz":
                path.write_bytes(gzip.compress(path.read_bytes()))
    if kind == "npz":
        return Arrays(folder)
    return Csv(folder, types={"row": "int64", "x": "float32"}) if "csv" in kind else str(folder)


def rows_in(data, split="train", **options):
    return [rows for batch in data.loader(split, **options) for rows in batch["row"].tolist()]


class Blocks(Source):
    def __init__(self, lengths, counts, joined=None):
        self.columns, self.counts, self.joined, self.rows_read = columns_of(lengths), counts, joined, 0

    def index(self, cache_dir):
        return Index(self.counts, [20 * count for count in self.counts], self.joined)

    def read(self, index, start, stop):
        for first, end in pairwise(np.cumsum([0, *self.counts])[start : stop + 1]):
            self.rows_read += end - first
            yield {name: column[first:end] for name, column in self.columns.items()}


@st.composite
def cases(draw):
    lengths = draw(st.lists(st.integers(1, 60), min_size=1, max_size=6))
    cuts = draw(st.sets(st.integers(0, sum(lengths)), max_size=40))
    counts = np.diff(sorted({0, *cuts, sum(lengths)})).tolist()
    joined = draw(st.none() | st.lists(st.booleans(), min_size=len(counts), max_size=len(counts)))
    length, stride = draw(st.integers(1, min(max(lengths), 20))), draw(st.just(1) | st.integers(1, 25))
    return Windows(Blocks(lengths, counts, joined), length, stride=stride, by="series"), expected(
        lengths, length, stride
    )


@settings(max_examples=80)
@given(cases(), st.integers(1, 3), st.sampled_from([500, 4000, 1 << 20]))
def test_windows_are_numpys_for_any_lengths_strides_and_blocks(case, ranks, buffer):
    source, windows = case
    assert [record["row"].tolist() for record in read_all(source)] == windows
    data, seen = ShardedDataModule(source, batch_size=7, shuffle_buffer=buffer, num_workers=0), []
    for rank in range(ranks):
        loader = data.loader("train", rank=rank, world_size=ranks)
        for number, batch in enumerate(loader):
            if not (info := loader.batch_info(number)).is_padding:
                seen += zip(info.ids, batch["row"].tolist(), strict=True)
    assert sorted(seen) == list(enumerate(windows))


@settings(max_examples=60)
@given(cases(), st.sampled_from([0.05, 0.2]), st.sampled_from([None, 0.1, 0.3]))
def test_no_row_is_on_two_sides_and_later_sides_have_the_end_of_each_series(case, val, test):
    source, windows = case
    data = ShardedDataModule(source, val=val, test=test, shuffle=False, num_workers=0)
    try:
        sides = [rows_in(data, split) for split in ("train", "val", "test")[: 3 if test else 2]]
    except ShardsError as error:
        assume("none of the" not in str(error))
        raise
    series = source.source.columns["series"]
    for number in set(series[[window[0] for window in windows]]):
        all_, *own = ([window for window in side if series[window[0]] == number] for side in (windows, *sides))
        assert own[-1] == all_[-int(np.ceil(round(len(all_) * (test or val), 6))) :]
        assert own[0] == all_[: len(own[0])]
        for earlier, later in combinations(filter(None, own), 2):
            assert earlier[-1][-1] < later[0][0]
        # No more is lost than that needs.
        for earlier, later in pairwise(filter(None, own)):
            assert all_[len(all_) - all_[::-1].index(earlier[-1])][-1] >= later[0][0]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "npz", "h5", "zarr", "jsonl", "csv", "csv.gz"])
def test_windows_run_across_the_files_of_any_format(kind):
    source = write(kind)
    for by, lengths in ("series", LENGTHS), (None, [sum(LENGTHS)]):
        batches = list(ShardedDataModule(Windows(source, 8, stride=3, by=by), batch_size=16).loader("train"))
        assert sorted(rows for batch in batches for rows in batch["row"].tolist()) == expected(lengths, 8, 3)
        assert all(torch.equal(batch["x"].float() * 4, batch["row"].float()) for batch in batches)


@pytest.mark.parametrize("kind", ["parquet", *(pytest.param(kind, marks=pytest.mark.long) for kind in OTHERS)])
def test_the_guarantees_hold_in_a_mix_with_a_holdout(kind):
    parts = {"a": Windows(write(kind), 8, by="series"), "b": Windows(write(kind, [70], 1000), 8, stride=2)}
    data = ShardedDataModule(Mix(parts), val=0.1, batch_size=8)
    check(data, topologies=[(2, 0), (3, 0)])
    train, val = (set(np.ravel(rows_in(data, split))) for split in ("train", "val"))
    assert not train & val and {89, 232, 1069} <= val


class Numbered(ShardedDataModule):
    def transform_batch(self, columns, split):
        assert (np.diff(columns["row"]) == 1).all() and (columns["x"] * 4 == columns["row"]).all()
        return {"id": split.ids, "row": columns["row"]}


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [("mix", 2, 3), *(pytest.param(kind, 3, 2, marks=pytest.mark.long) for kind in (*OTHERS, "parquet"))],
)
def test_a_trainer_resumes_on_other_ranks(tmp_path, kind, before, after):
    if kind == "mix":
        source = Mix({name: Windows(write(name), 8, by="series") for name in ("csv", "parquet", "h5", "zarr")})
    else:
        source = Windows(write(kind), 8, by="series")
    data = Numbered(source, val=0.1, batch_size=8, shuffle_buffer="8KB")
    train, val = (sorted(i for batch in data.loader(split) for i in batch["id"].tolist()) for split in ("train", "val"))

    def fit(checkpoint=None):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            model, trainer = Evaluates(), make_trainer(max_steps=-1 if checkpoint else 4)
            trainer.fit(model, data, ckpt_path=checkpoint)
            trainer.save_checkpoint("last.ckpt" if checkpoint else "first.ckpt")
        return model.steps, [i for one in model.validations for _, i in one["seen"]]

    first, rest = on_ranks(before, fit), on_ranks(after, lambda: fit("first.ckpt"))
    assert ids_of([steps for steps, _ in first + rest]) == train
    assert len({len(steps) for steps, _ in rest}) == 1
    assert sorted(i for _, seen in rest for i in seen) == val


class Saved(ShardedDataModule):
    def __init__(self, train, **options):
        super().__init__(train, **options)
        self.save_hyperparameters()


class Idle(L.LightningModule):
    def training_step(self, batch, batch_idx):
        return None

    def configure_optimizers(self):
        return None


def test_predict_gives_the_windows_of_val():
    data = ShardedDataModule(Windows(write("parquet"), 8, by="series"), val=0.1, predict=0.1)
    assert rows_in(data, "predict") == rows_in(data, "val")


def test_a_checkpoint_makes_it_again_and_refuses_other_windows():
    data, trainer = Saved(Windows(write("csv"), 8, stride=2, by="series"), val=0.1), make_trainer(max_steps=1)
    trainer.fit(Idle(), data)
    trainer.save_checkpoint("a.ckpt")
    assert rows_in(Saved.load_from_checkpoint("a.ckpt"), "val") == rows_in(data, "val")
    state = ShardedDataModule(data.train).loader("train").state_dict()
    with pytest.raises(ShardsError, match="length was 8 and is 9"):
        ShardedDataModule(Windows(data.train.source, 9, stride=2, by="series")).loader("train").load_state_dict(state)


def test_automatic_workers_give_the_same_batches(eager_workers):
    source = Windows(write("parquet"), 8, by="series")
    auto, none = (Numbered(source, batch_size=4, shuffle_buffer="8KB", num_workers=n) for n in ("auto", 0))
    assert rows_in(auto) == rows_in(none)


def test_rows_are_held_and_sent_once_and_read_about_once():
    rows = Blocks([300] * 400, [100] * 1200)
    indexed = indexed_of(Windows(rows, 50, by="series"))
    held = concat(list(indexed.read(0, len(indexed.counts))))
    assert len(held.rows) < 1.5 * 120_000 and indexed.sizes.sum() < 1.5 * 20 * 120_000
    step = held.take_lazily(np.arange(100, 164))
    assert len(sent := pickle.dumps(step)) < 5000
    assert repr(pickle.loads(sent).records()) == repr(step.records())

    rows = Blocks([40_000], [100] * 400)
    loader = ShardedDataModule(Windows(rows, 50), batch_size=256, shuffle_buffer="1MB", num_workers=0).loader("train")
    assert sum(len(batch["row"]) for batch in loader) == 40_000 - 49
    assert rows.rows_read < 1.5 * 40_000


def test_a_batch_mixes_many_series():
    data = ShardedDataModule(Windows(write("parquet", [150] * 2000, group=None), 120, by="series"), batch_size=256)
    distinct = [len(batch["series"][:, 0].unique()) for batch in data.loader("train")]
    assert np.mean(distinct) > 0.8 * 2000 * (1 - (1 - 1 / 2000) ** 256)


def test_a_resume_keeps_the_unpacked_copy_that_a_large_row_group_needs():
    pq.write_table(pa.table(columns_of([1000] * 400)), "a.parquet", row_group_size=400_000)
    data = ShardedDataModule(Windows("a.parquet", 30, stride=10, by="series"), val=0.1, batch_size=2000)
    assert data.plan("train").unpacked_bytes
    loader = data.loader("train")
    first = next(iter(loader))["row"].tolist()
    resumed = data.loader("train")
    resumed.load_state_dict(loader.state_dict())
    rest = [rows for batch in resumed for rows in batch["row"].tolist()]
    assert sorted(first + rest) == [rows for rows in expected([1000] * 400, 30, 10) if rows[-1] % 1000 < 880]


@pytest.mark.parametrize("group", ["series", "shop"])
def test_a_group_holds_out_whole_series(group):
    columns = columns_of([12] * 60)
    np.savez("a.npz", **columns, shop=columns["series"] % 20)
    source = Windows(Arrays("a.npz"), 5, by="series")
    data = ShardedDataModule(source, val=Holdout(0.3, group=group), test=Holdout(0.2, group=group))
    splits = "train", "val", "test"
    assert sorted(rows for split in splits for rows in rows_in(data, split)) == expected([12] * 60, 5)
    values = [{one for batch in data.loader(split) for one in batch[group].flatten().tolist()} for split in splits]
    assert not any(one & other for one, other in combinations(values, 2))
    plain = ShardedDataModule(source.source, val=data.val, test=data.test)
    assert values[1] == {one for batch in plain.loader("val") for one in batch[group].tolist()}


def test_series_are_found_once_and_again_when_the_data_changes(monkeypatch):
    pq.write_table(pa.table(columns_of([9, 9])), "a.parquet")
    assert indexed_of(Windows("a.parquet", 4, by="series")).records == 12
    with monkeypatch.context() as patch:
        patch.setattr(Parquet, "read_blocks", None)
        assert indexed_of(Windows("a.parquet", 5, by="series")).records == 10
    pq.write_table(pa.table(columns_of([6, 6, 6])), "a.parquet")
    assert indexed_of(Windows("a.parquet", 4, by="series")).records == 9

    class Edited(Wrapper):
        def convert(self, columns):
            return {"series": columns["row"] // rows}

    for rows in 9, 6:
        assert indexed_of(Windows(Edited("a.parquet"), 6, by="series")).records == {9: 8, 6: 3}[rows]


def test_plan_counts_short_series_and_locate_names_the_first_row():
    data = ShardedDataModule(Windows(write("parquet"), 8, by="series"), val=0.1)
    assert data.plan("train").short_series == 2 and "6, of which 2 are shorter" in str(data.plan("train"))
    assert ShardedDataModule("parquet-0").plan("train").short_series is None
    (place,) = data.locate("train", [83])
    assert place.endswith("part-0.parquet, row 93 (the first of 8 rows)") and place.row == 93


@pytest.mark.parametrize("options", [{"val": 0.1}, {"test": 0.1}, {"val": 0.2, "test": 0.1}])
@pytest.mark.parametrize("stride", [1, 3])
def test_plan_counts_what_the_boundaries_cost(options, stride):
    windows = Windows(write("parquet"), 8, stride=stride, by="series")
    data = ShardedDataModule(windows, **options)
    plan, in_a_split = data.plan("train"), sum(len(rows_in(data, split)) for split in ("train", *options))
    assert plan.boundary_windows == len(expected(LENGTHS, 8, stride)) - in_a_split > 0
    trained = {one for batch in data.loader("train") for one in batch["series"][:, 0].tolist()}
    assert plan.untrained_series == 4 - len(trained) == 1 and "1 series lose all training" in str(plan)
    assert ShardedDataModule(Mix({"a": windows, "b": windows}), **options).plan("train").untrained_series == 2
    assert ShardedDataModule(windows, val=Holdout(0.5, group="series")).plan("train").boundary_windows is None


def test_series_that_are_too_short_to_divide():
    def plan(days):
        return ShardedDataModule(Windows(write("parquet", [days] * 3, days), 35, by="series"), val=0.1).plan("train")

    assert plan(73).records == 3
    with pytest.raises(ShardsError, match=r"is in train\. The series are too short.*group="):
        plan(72)


def test_several_fields_are_joined_as_the_error_says():
    class Joined(Wrapper):
        def convert(self, columns):
            return {
                **columns,
                "both": [f"{a} {b}" for a, b in zip(columns["series"], columns["row"] // 5, strict=True)],
            }

    for refused in lambda: Windows("a.csv", 2, by=["a", "b"]), lambda: Holdout(0.1, group=["a", "b"]):
        with pytest.raises(ShardsError, match="subclass Wrapper"):
            refused()
    joined = Joined(write("parquet", [10, 10]))
    assert indexed_of(Windows(joined, 5, by="both")).records == 4
    assert ShardedDataModule(joined, val=Holdout(0.5, group="both")).plan("val").records in (5, 10, 15)


class Keeps(ShardedDataModule):
    def keep(self, record, split):
        return record["name"].shape == (2,)


@pytest.mark.parametrize("kind", [ShardedDataModule, Keeps])
def test_text_times_and_nulls(kind):
    days = np.datetime64("2024-01-01") + np.arange(5)
    columns = {"name": list("aaabb"), "day": days, "x": [1.0, None, 3.0, 4.0, 5.0], "n": [1, 2, 3, None, 5]}
    pq.write_table(pa.table(columns), "a.parquet")
    source = Windows("a.parquet", 2, by="name")
    with pytest.raises(ShardsError, match=r"a\.parquet, row 3 .*'n' holds a null"):
        list(kind(source).loader("train"))
    with pytest.warns(UserWarning, match="row 3"):
        (batch,) = kind(source, shuffle=False, on_error="skip", max_bad_share=1).loader("train")
    assert [names.tolist() for names in batch["name"]] == [["a", "a"]] * 2
    np.testing.assert_array_equal(batch["day"], [days[:2], days[1:3]])
    np.testing.assert_array_equal(batch["x"], [[1, np.nan], [np.nan, 3]])


def test_rows_may_be_arrays_python_values_or_aligned_parts():
    np.save("a.npy", frames := np.arange(60, dtype=np.float32).reshape(10, 2, 3))
    pairs = np.stack([frames[:-1], frames[1:]], 1)

    def batch_of(source):
        return next(iter(ShardedDataModule(source, shuffle=False, batch_size=999).loader("train")))

    class Halved(Windows):
        def convert(self, columns):
            return columns / 2

    np.testing.assert_array_equal(batch_of(Windows("a.npy", 2)), pairs)
    np.testing.assert_array_equal(batch_of(Halved("a.npy", 2)), pairs / 2)
    batch = batch_of(Windows(Aligned({"a": "a.npy", "b": write("parquet", [10])}), 2))
    assert np.array_equal(batch["a"], pairs) and batch["b"]["row"].tolist() == expected([10], 2)
    batch = batch_of(Windows(FromDataset([{"row": row, "s": row // 400} for row in range(700)]), 3, by="s"))
    assert batch["row"].tolist() == expected([400, 300], 3)
    Path("a.jsonl").write_text('{"x": 1}\n' * 2000 + '{"x": 1.5}\n' * 2000 + "{}\n")
    batches = ShardedDataModule(Windows("a.jsonl", 2), batch_size=64).loader("train")
    assert sum(batch["x"].nansum() for batch in batches) == 2 * 5000 - 1


def test_mistakes_are_named():
    def refused(pattern, source, **options):
        with pytest.raises(ShardsError, match=pattern):
            list(ShardedDataModule(source, **options).loader("train"))

    Path("a.csv").write_text("shop,x\na,1\na,2\nb,3\na,4\n")
    Path("a.jsonl").write_text('{"x": 1}\n{"x": \n{"x": 3}\n')
    folder = write("parquet")
    windows = Windows(folder, 8, by="series")
    refused(r"a\.csv, line 5: 'shop' is a again.*line 2.*sort", Windows("a.csv", 2, by="shop"))
    refused(r"a\.csv, line 2.*'store'.*\['shop', 'x'\]", Windows("a.csv", 2, by="store"))
    refused(r"a\.jsonl, line 2.*cannot pass over", Windows("a.jsonl", 2))
    refused("no window of 141 rows.*longest of its 6 series has 140", Windows(folder, 141, by="series"))
    refused("no window of 5 rows, since it has 4", Windows("a.csv", 5))
    refused("not Weighted", Windows(Weighted(FromDataset([1, 2]), [1, 2]), 1))
    refused("takes no stratify", windows, val=Holdout(0.1, stratify="series"))
    refused("takes no latest", Mix({"a": windows, "b": windows}), val=Holdout(0.1, latest="x"))
    refused("takes no fold", windows, val=Holdout(0.5, fold=1))
    refused(r"row 1: 'x' changes within a series", windows, val=Holdout(0.5, group="x"))
    refused(r"Windows\(Aligned", Aligned({"a": windows, "b": windows}), val=0.1)
    for options in {"length": 0}, {"length": 2, "stride": 0}, {"length": 2, "by": ["a", "b"]}:
        with pytest.raises(ShardsError, match="Windows"):
            Windows(folder, **options)
