import csv
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from lightning_shards import FromDataset, PredictionWriter, ShardedDataModule, ShardsError
from tests.callbacks.test_predictions import Predicts, read
from tests.ranks import Failed, make_trainer, on_ranks, write_records


def predict(path, step, count=2, **options):
    data = ShardedDataModule(predict=path.with_name("in.jsonl"), batch_size=count)
    if not data.predict.exists():
        write_records(data.predict, count)
    make_trainer(callbacks=[PredictionWriter(path, **options)]).predict(Predicts(step), data, return_predictions=False)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_ranks_write_one_header_and_the_rows_in_order(tmp_path):
    write_records(tmp_path / "in.jsonl", 11)
    on_ranks(2, lambda: predict(tmp_path / "out.csv", lambda batch: batch))
    expected = [[str(i), str(i), f"record {i}"] for i in range(11)]
    assert rows(tmp_path / "out.csv") == [["record_id", "id", "text"], *expected]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_without_ids_the_name_is_free(tmp_path, name):
    predict(path := tmp_path / name, lambda batch: {"y": batch["id"] + 5}, record_id=False)
    assert rows(path) == [["y"], ["5"], ["6"]] if name == "out.csv" else read(path) == [{"y": 5}, {"y": 6}]
    predict(path, lambda batch: {"record_id": ["a", "b"]}, record_id=False)
    assert rows(path)[1] == ["a"] if name == "out.csv" else read(path)[0] == {"record_id": "a"}
    assert name != "out.parquet" or pq.read_schema(path).names == ["record_id"]


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", " =1", "-5\n=1"]
    plain = ["-5", "+1.5e-3", "-", "a=b", 'say "hi",\r\nbye', "a\rb", "é", "", -5, -0.5, float("-inf")]
    predict(tmp_path / "out.csv", lambda batch: {"=y": [*formulas, *plain, None]}, 20, record_id=False)
    expected = ["'=y", *(f"'{text}" for text in formulas), *map(str, plain), ""]
    assert rows(tmp_path / "out.csv") == [[cell] for cell in expected]


def test_vectors_and_dicts_spread_over_columns(tmp_path):
    result = {"p": torch.tensor([[0.1, 0.9], [1, 0]]), "y": torch.tensor([[3], [4]]), "top": {"name": ["a", "b"]}}
    predict(tmp_path / "out.csv", lambda batch: result, record_id=False)
    expected = [["p_0", "p_1", "y", "top.name"], ["0.1", "0.9", "3", "a"], ["1.0", "0.0", "4", "b"]]
    assert rows(tmp_path / "out.csv") == expected


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"y": [[1, 2], [1, 2, 3]]}, "record 1 has the columns .* write .jsonl"),
        ({"y": [b"a", b"b"]}, "bytes in 'y'"),
        ({"y": ["a", "\ud83d"]}, "record 1 holds the lone surrogate"),
        ({"y": [[1, 2], [3, 4]], "y_0": [1, 2]}, "two columns of one name"),
        ({}, "nothing to write"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, result, message):
    with pytest.raises(ShardsError, match=message):
        predict(tmp_path / "out.csv", lambda batch: result, record_id=False)
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.long
def test_ranks_with_other_columns_are_refused(tmp_path):
    write_records(tmp_path / "in.jsonl", 4)

    def step(batch):
        return {f"y{torch.distributed.get_rank()}": batch["id"]}

    first, _ = on_ranks(2, lambda: predict(tmp_path / "out.csv", step), may_fail=True)
    assert isinstance(first, Failed) and "on one of the ranks has the columns" in first.text


@pytest.mark.parametrize("split", ["predict", "train", "test", "splits_from"])
def test_a_file_of_the_data_is_not_replaced(tmp_path, split):
    def run(path):
        given = {"predict": other, "val": tmp_path / "absent.csv", split: tmp_path / "link"}
        trainer = make_trainer(callbacks=[PredictionWriter(path)])
        trainer.predict(Predicts(lambda batch: batch), ShardedDataModule(**given), return_predictions=False)

    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "data")
    own, other = write_records(tmp_path / "data" / "train.jsonl", 3), write_records(tmp_path / "other.jsonl", 2)
    before = own.read_text()
    with pytest.raises(ShardsError, match=f"a file of the {split.replace('splits_from', 'train')} data"):
        run(own)
    assert own.read_text() == before
    (tmp_path / "old.csv").write_text("old")
    run(tmp_path / "old.csv")
    assert rows(tmp_path / "old.csv")[0] == ["record_id", "id", "text"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet"])
def test_dates_and_times_from_the_batch_are_iso_text_also_after_a_resume(tmp_path, name):
    texts = {
        "2024-01-02": date(2024, 1, 2),
        "2024-01-02T03:04:00+00:00": datetime(2024, 1, 2, 3, 4, tzinfo=UTC),
        "03:04:00": time(3, 4),
        "P1DT30S": timedelta(1, 30),
        "1.50": Decimal("1.50"),
        "2024-01-02T00:00:00.000000000": np.array(["2024-01-02"], "datetime64[ns]"),
    }

    def run(most):
        def step(batch):
            seen.append(batch)
            assert len(seen) <= most, "stopped"
            return dict(zip("abcdef", batch, strict=True))

        data = ShardedDataModule(predict=FromDataset([tuple(texts.values())] * 4), batch_size=2)
        make_trainer(callbacks=[PredictionWriter(path, record_id=False, resume=True)]).predict(Predicts(step), data)

    path, seen, (*plain, last) = tmp_path / name, [], texts
    with pytest.raises(AssertionError, match="stopped"):
        run(1)
    run(3)
    if name == "out.csv":
        assert rows(path)[1:] == [list(texts)] * 4
    else:
        assert [list(row.values()) for row in read(path)] == [[*plain, [last]]] * 4
