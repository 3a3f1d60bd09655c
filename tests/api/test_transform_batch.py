"""What `transform_batch` gets, returns and raises. tests/trainer has it on real ranks."""

import datetime
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_shards import (
    Aligned,
    Arrays,
    FromDataset,
    FromIterable,
    Mix,
    Packing,
    Parquet,
    ShardedDataModule,
    ShardedDataset,
    ShardsError,
    TokenBudget,
)
from lightning_shards.testing import check
from tests.batching.test_collate import spelled_out
from tests.ranks import write_records


def module(hook, data, *, hooks=None, **options):
    methods = {"transform_batch": hook, **(hooks or {})}
    methods = {name: lambda self, value, split, method=method: method(value) for name, method in methods.items()}
    return type("Data", (ShardedDataModule,), methods)(data, **{"shuffle": False} | options)


def batches(hook, data, **options):
    return list(module(hook, data, **options).loader("train"))


def given(
    data, convert=lambda columns: columns if isinstance(columns, list | np.ndarray) else dict(columns), **options
):
    """What the hook is given in each call."""
    calls = []

    def hook(columns):
        calls.append(convert(columns))
        return [0] * len(next(iter(calls[-1].values())) if isinstance(calls[-1], dict) else calls[-1])

    batches(hook, data, **options)
    return calls


def parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def path(tmp_path):
    return write_records(tmp_path / "a.jsonl", 100)


NUMBERS = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64"]


def test_parquet_numbers_keep_their_type_and_the_rest_are_lists(tmp_path):
    arrays = {name: np.arange(6).astype(name) for name in NUMBERS}
    grid = np.arange(36, dtype=np.int16).reshape(6, 2, 3)
    others = {
        "text": list("abcdef"),
        "tokens": [[1, 2]] * 6,
        "clock": [datetime.time(12)] * 6,
        "about": [{"a": 1}] * 6,
    }
    table = arrays | others | {"category": pa.array(arrays["int32"]).dictionary_encode()}
    table["pair"] = pa.array(grid[:, 0].tolist(), pa.list_(pa.int16(), 3))
    table["grid"] = pa.array(grid.tolist(), pa.list_(pa.list_(pa.int16(), 3), 2))
    table["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(grid)
    (columns,) = given(parquet(tmp_path / "a.parquet", table, row_group_size=4))
    assert list(columns) == list(table) and {name: columns[name] for name in others} == others
    for name, array in (
        arrays | {"category": arrays["int32"], "pair": grid[:, 0], "grid": grid, "tensor": grid}
    ).items():
        np.testing.assert_array_equal(columns[name], array, strict=True)
        assert columns[name].flags.writeable


def test_other_sources_give_arrays_only_where_they_have_a_schema(tmp_path):
    rows, words = np.arange(6, dtype=np.uint16).reshape(3, 2), np.array(["a", "b", "c"])
    np.save(tmp_path / "a.npy", rows)
    np.savez(tmp_path / "a.npz", x=rows, word=words)
    (tmp_path / "a.txt").write_text("a\nb\nc\n")
    (tmp_path / "a.csv").write_text("n\n1\n2\n")
    records = lines(tmp_path / "a.jsonl", [{"n": 1}, {"n": 2}, {"n": 3}])
    aligned = Aligned({"x": tmp_path / "a.npy", "line": tmp_path / "a.txt", "json": records})
    for data, expected in [
        (tmp_path / "a.npy", rows),
        (Arrays(tmp_path / "a.npz"), {"x": rows, "word": list(words)}),
        (tmp_path / "a.txt", ["a", "b", "c"]),
        (tmp_path / "a.csv", {"n": ["1", "2"]}),
        (records, {"n": [1, 2, 3]}),
        (FromDataset([(1, 2), (3, 4)]), [(1, 2), (3, 4)]),
        (FromIterable(lambda: [{"n": 1.5}]), {"n": [1.5]}),
        (aligned, {"x": rows, "line": ["a", "b", "c"], "json": [{"n": 1}, {"n": 2}, {"n": 3}]}),
    ]:
        assert repr(given(data)) == repr([expected])


@pytest.fixture
def nulls(tmp_path):
    columns = {
        "n": pa.array([0, 1, 2, 3, None, 5], pa.int32()),
        "x": pa.array([0, 1, 2, None, 4, 5], pa.float32()),
        "pair": pa.array([[0, 0], [1, 1], [2, 2], [3, None], [4, 4], [5, 5]], pa.list_(pa.float32(), 2)),
        "text": pa.array([b"a", b"b", b"\xff", b"d", b"e", b"f"]).view(pa.string()),
    }
    return parquet(tmp_path / "a.parquet", columns, row_group_size=2)


@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_a_null_float_is_nan_in_any_chunk_and_other_columns_are_not_converted(nulls, batch_size):
    calls = given(nulls, lambda columns: {name: columns[name] for name in ("x", "pair")}, batch_size=batch_size)
    assert {call[name].dtype for call in calls for name in call} == {np.dtype("f4")}
    np.testing.assert_array_equal(np.concatenate([call["x"] for call in calls]), [0, 1, 2, np.nan, 4, 5])
    np.testing.assert_array_equal(np.concatenate([call["pair"] for call in calls])[3], [3, np.nan])


@pytest.mark.parametrize(
    ("name", "row", "cause"), [("n", 4, r"holds a null.*columns\.get"), ("text", 2, "has no Python")]
)
def test_a_value_that_its_column_cannot_hold_is_a_bad_record(nulls, name, row, cause):
    def hook(columns):
        return {"asked": columns[name], "x": columns["x"]}

    with pytest.raises(ShardsError, match=rf"a\.parquet, row {row}: column '{name}' {cause}"):
        batches(hook, nulls, shuffle=True)
    loader = module(hook, nulls, on_error="skip").loader("train")
    with pytest.warns(UserWarning, match="Skipp"):
        (batch,) = loader
    assert loader.batch_info(0).ids == [i for i in range(6) if i != row] and len(batch["asked"]) == 5


def test_get_gives_a_list_with_the_gaps(nulls, tmp_path):
    assert given(nulls, lambda columns: columns.get("n")) == [[0, 1, 2, 3, None, 5]]
    path = lines(tmp_path / "a.jsonl", [{"a": 1}, {"a": 2}, {"a": 3, "b": 4}, {"a": 5}])
    assert given(path, lambda columns: columns.get("b", 0), batch_size=2) == [[0, 0], [4, 0]]


def test_get_sees_what_the_hook_has_assigned_and_deleted(tmp_path):
    def changed(columns):
        columns["a"], columns["new"], columns["gone"] = [7, 8], [9, 9], [1, 1]
        del columns["b"], columns["gone"]
        return {name: columns.get(name, 0) for name in ("a", "new", "b", "gone")}

    path = lines(tmp_path / "a.jsonl", [{"a": 1, "b": 2}, {"a": 3, "b": 4}])
    assert given(path, changed) == [{"a": [7, 8], "new": [9, 9], "b": [0, 0], "gone": [0, 0]}]


def test_keep_sees_records_and_leaves_the_columns_as_they_were(nulls):
    hooks = {"keep": lambda record: record["n"] is not None}
    (columns,) = given(Parquet(nulls, ["n"]), hooks=hooks)
    np.testing.assert_array_equal(columns["n"], np.array([0, 1, 2, 3, 5], np.int32), strict=True)


def test_files_may_differ_in_the_columns_that_are_not_asked_for(tmp_path):
    parquet(tmp_path / "1.parquet", {"x": np.arange(3, dtype="f4"), "n": np.arange(3, dtype="i4"), "only": [1, 2, 3]})
    parquet(tmp_path / "2.parquet", {"n": list("abc"), "x": np.arange(3, 6, dtype="f4")})
    loader = module(lambda columns: columns["x"], tmp_path, shuffle=True).loader("train")
    (batch,) = loader
    assert batch.dtype == torch.float32 and batch.tolist() == loader.batch_info(0).ids != list(range(6))
    with pytest.raises(
        ShardsError, match=r"Column 'n' cannot be one array.*some hold Python objects and others int32"
    ) as caught:
        batches(lambda columns: columns | {"only": columns["x"]}, tmp_path)
    assert "1.parquet, row 0, row 1, row 2; " in caught.value.__notes__[0]


def test_it_is_called_once_for_each_planned_batch_also_across_windows(path):
    assert list(map(len, given(path, lambda columns: columns["id"], shuffle=True, shuffle_buffer="2KB"))) == [
        32
    ] * 3 + [4]


@pytest.mark.parametrize("batching", [Packing(8), TokenBudget(8)])
def test_with_batching_it_gets_hundreds_of_records(batching):
    sizes = []
    result = batches(
        lambda ids: sizes.append(len(ids)) or [[i] for i in ids],
        FromDataset(range(1200)),
        batch_size=1,
        batching=batching,
    )
    assert sizes == [512, 512, 176]
    assert sorted(i for batch in result for i in batch["input_ids"].ravel().tolist()) == list(range(1200))


def test_the_hooks_run_in_their_order(path):
    hooks = {"keep": lambda record: record["id"] % 10 == 0, "transform": lambda sample: sample["twice"] + 1}
    hooks["collate"] = lambda samples: [int(sample) for sample in samples]
    assert batches(lambda columns: {"twice": np.array(columns["id"]) * 2}, path, hooks=hooks) == [
        list(range(1, 200, 20))
    ]


def test_each_call_has_one_part_of_a_mix_and_is_told_which(tmp_path, path):
    class Names(ShardedDataModule):
        def transform_batch(self, columns, split):
            return {"id": np.array(columns["id"]), "part": [split.name] * len(columns["id"])}

    mix = Mix({"a": path, "b": write_records(tmp_path / "b.jsonl", 30, 100)})
    pairs = [
        pair for batch in Names(mix).loader("train") for pair in zip(batch["id"].tolist(), batch["part"], strict=True)
    ]
    assert sorted(pairs) == [(i, "ab"[i >= 100]) for i in range(130)]


RESULTS = {
    "array": lambda ids: np.float32(ids)[:, None] * np.ones(3, "f4"),
    "reversed view": lambda ids: np.array(ids[::-1], np.uint8)[::-1],
    "read-only": lambda ids: np.broadcast_to(np.int16(7), (len(ids), 2)),
    "tensor": lambda ids: torch.tensor(ids).bfloat16(),
    "numbers": lambda ids: ids,
    "lists": lambda ids: [[i, -i] for i in ids],
    "strings": lambda ids: list(map(str, ids)),
    "dict": lambda ids: {"a": np.array(ids), "b": torch.ones(len(ids), 2), "c": {"d": ids}},
}


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("kind", RESULTS)
def test_the_batch_is_what_the_default_collate_makes_of_the_rows(kind, options):
    data = FromDataset(range(10))
    direct = batches(RESULTS[kind], data, batch_size=4, **options)
    by_rows = batches(RESULTS[kind], data, batch_size=4, hooks={"transform": lambda sample: sample})
    assert list(map(spelled_out, direct)) == list(map(spelled_out, by_rows)) and len(direct) == 3


def test_a_table_keeps_its_types():
    (batch,) = batches(lambda ids: pa.table({"x": np.float32(ids)}), FromDataset(range(3)))
    assert batch["x"].dtype == torch.float32 and batch["x"].tolist() == [0, 1, 2]


def test_rows_of_several_calls_that_do_not_stack_are_explained():
    with pytest.raises(ShardsError, match=r"(?s)cannot batch.*several calls of `transform_batch`"):
        batches(lambda ids: np.ones((len(ids), max(ids))), FromDataset(range(8)), batch_size=4, hooks={"keep": bool})


def test_columns_can_be_changed_and_returned(path):
    def hook(columns):
        columns["length"] = list(map(len, columns.pop("text")))
        assert "text" not in columns and len(columns) == 2
        return columns

    assert {key: value[11].item() for key, value in batches(hook, path)[0].items()} == {"id": 11, "length": 9}


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}], ids=str)
def test_no_python_runs_for_each_record_of_a_table(tmp_path, options):
    def lines_run(count):
        path = parquet(tmp_path / f"{count}.parquet", {"a": np.arange(count), "b": np.ones(count, "f4")})
        data = module(
            lambda columns: {"x": columns["a"] * columns["b"]}, path, batch_size=count // 4, shuffle=True, **options
        )
        loader, events = data.loader("train"), []

        def trace(frame, event, argument):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            assert sum(len(batch["x"]) for batch in loader) == count
        finally:
            sys.settrace(None)
        return len(events)

    lines_run(100)
    assert lines_run(40_000) - lines_run(4000) < 36_000 / 10


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda columns: None, "returned None"),
        (lambda columns: columns["id"][1:], "31 rows for 32 records.*override `keep`"),
        (lambda columns: {"a": columns["id"], "b": [1]}, "'a' has 32 rows, 'b' has 1 rows"),
        (lambda columns: {"a": columns["id"], "b": 1}, "'b' is a value of type int"),
        (lambda columns: tuple(columns["id"]), "type tuple"),
        (lambda columns: np.array(3), "type ndarray"),
        (lambda columns: {}, "0 rows for 32"),
    ],
)
def test_a_result_without_one_row_for_each_record_is_an_error(path, hook, message):
    with pytest.raises(ShardsError, match=rf"{message}.*a\.jsonl, line 1 to line 32"):
        batches(hook, path)


def note_of(hook, data, error=Exception, **options):
    with pytest.raises(error) as caught:
        batches(hook, data, **options)
    return caught.value.__notes__[0]


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "num_workers": 2}, {"on_error": "skip"}], ids=str)
@pytest.mark.parametrize("bad", [0, 17, 31, 99])
def test_an_error_names_the_record_that_causes_it(path, bad, options):
    def hook(columns):
        return [1 // (i - bad) for i in columns["id"]]

    assert (
        note_of(hook, path, ZeroDivisionError, **options) == f"Raised by `transform_batch` on {path}, line {bad + 1}."
    )


@pytest.mark.parametrize("bad", range(7))
def test_so_it_does_for_a_record_that_fails_only_beside_others(tmp_path, bad):
    path = lines(tmp_path / "a.jsonl", [[0] * (2 + (i == bad)) for i in range(7)])
    assert note_of(np.array, path, ValueError).endswith(f"a.jsonl, line {bad + 1}.")


def test_a_record_that_lacks_a_field_or_is_no_dict_is_named(tmp_path):
    path = lines(tmp_path / "a.jsonl", [{"a": 1}, {"a": 2}, {"b": 3}, {"a": 4}])
    with pytest.raises(KeyError, match=r"(?s)some records have the field 'a'.*columns\.get\('a'\).*a\.jsonl, line 3\."):
        batches(lambda columns: columns["a"], path)
    gap = lines(tmp_path / "c.jsonl", [{"a": 1, "b": 1}] * 4 + [{"a": 2}])
    assert note_of(lambda columns: columns, gap, KeyError).endswith("c.jsonl, line 5.")
    with pytest.raises(ShardsError, match=r"b\.jsonl, line 2: it is not a dict"):
        batches(lambda columns: columns["a"], lines(tmp_path / "b.jsonl", [{"a": 1}, 2]))


@pytest.mark.parametrize(
    "hook",
    [lambda columns: columns["txet"], lambda columns: np.reshape(columns["id"], (-1, 2)).ravel()],
    ids=["on every record", "on an odd count"],
)
def test_a_mistake_in_the_hook_names_the_files_and_rows_of_the_chunk(tmp_path, hook):
    first, second = write_records(tmp_path / "a.jsonl", 5), write_records(tmp_path / "b.jsonl", 2)
    place = f"these 7 records: {first}, line 1 to line 5 (5 of them); {second}, line 1, line 2"
    assert note_of(hook, tmp_path) == f"Raised by `transform_batch` on {place}."


def test_a_record_is_named_in_its_own_part_of_a_mix(tmp_path, path):
    mix = Mix({"a": path, "b": write_records(tmp_path / "b.jsonl", 30, 100)})
    assert note_of(lambda columns: [1 // (i - 104) for i in columns["id"]], mix).endswith("b.jsonl, line 5.")


@pytest.mark.parametrize("options", [{}, {"batching": TokenBudget(40)}, {"sharding": "files"}], ids=str)
def test_random_draws_repeat_on_resume(path, options):
    def hook(columns):
        return {"input_ids": [[i] * (1 + i % 5) for i in columns["id"]], "noise": np.random.rand(len(columns["id"]))}

    check(module(hook, path, shuffle=True, batch_size=8, hooks={"collate": list}, **options))


def test_a_sharded_dataset_takes_it_too(path):
    dataset = ShardedDataset(path, batch_size=60, transform_batch=lambda columns: np.int16(columns["id"]))
    assert torch.cat(list(dataset)).sort().values.equal(torch.arange(100, dtype=torch.int16))


@pytest.mark.parametrize("other", [lambda self, columns: columns, True])
def test_something_else_of_its_name_is_an_error(path, other):
    data = type("Other", (ShardedDataModule,), {"transform_batch": other})(path)
    with pytest.raises(ShardsError, match=r"Other\.transform_batch is called as transform_batch\(columns, split\)"):
        data.loader("train")
