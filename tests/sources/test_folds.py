"""Folds, the latest records, and a holdout as `predict`."""

import json
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_shards import (
    Aligned,
    Arrays,
    Files,
    FromDataset,
    Holdout,
    JsonLines,
    Mix,
    ShardedDataModule,
    Tokens,
    testing,
)
from lightning_shards.base.errors import DataError, OptionError, ResumeError
from lightning_shards.cache.folder import default_cache_dir
from lightning_shards.sources.holdout import Side
from tests.sources.test_holdout import ROWS, SOURCES, Flattened, ids, write


def side(source, name, val=None, test=None):
    """Its ids, with no loader."""
    opened = Side(source, name, val, test).open(default_cache_dir())
    return opened.ids(np.arange(opened.records)).tolist()


def spread(folds, key):
    """The most by which two folds differ in their count of one key."""
    counts = [Counter(map(key, fold)) for fold in folds]
    return max(
        max(one[value] for one in counts) - min(one[value] for one in counts) for value in sum(counts, Counter())
    )


@settings(max_examples=60)
@given(st.integers(0, 999), st.integers(2, 7), st.booleans(), st.booleans(), st.sampled_from([None, "share", "fold"]))
def test_folds_are_disjoint_even_and_cover_all_that_test_leaves(seed, count, grouped, stratified, kind):
    draw = np.random.default_rng(seed)
    users = (draw.random(draw.integers(100, 400)) ** 2 * 60).astype(int).tolist()
    labels = draw.integers(1 + seed % 20, size=60).tolist()
    source = FromDataset([{"user": user, "label": labels[user]} for user in users])
    fields = {"group": "user" if grouped else None, "stratify": "label" if stratified else None}
    test = kind and Holdout(0.25, fold=seed % 4 if kind == "fold" else None, **fields)
    tested = side(source, "test", None, test) if test else []
    vals = [Holdout(1 / count, fold=fold, seed=seed, **fields) for fold in range(count)]
    folds = [side(source, "val", val, test) for val in vals]
    assert sorted(i for ids in [*folds, tested] for i in ids) == list(range(len(users)))
    assert sorted(side(source, "train", vals[-1], test) + folds[-1] + tested) == list(range(len(users)))
    assert not test or side(source, "test", vals[0], test) == tested
    units = [{users[i] for i in fold} for fold in folds] if grouped else folds
    assert spread(units, lambda _: 0) <= (1 if grouped or stratified or test else 4)
    if stratified:
        assert spread(units, lambda unit: labels[unit if grouped else users[unit]]) <= 1
    if grouped:
        assert sum(map(len, units)) + len({users[i] for i in tested}) == len(set(users))
        assert stratified or spread(folds, lambda _: 0) <= max(Counter(users).values())


@pytest.mark.parametrize(("records", "count"), [(23, 5), (891, 3), (12_345, 5), (123_457, 7), (54_321, 150)])
def test_plain_folds_of_any_size_cover_all_and_are_even(records, count):
    source = FromDataset(range(records))
    folds = [side(source, "val", Holdout(1 / count, fold=fold)) for fold in range(count)]
    assert sorted(i for fold in folds for i in fold) == list(range(records))
    assert all(abs(len(fold) - records / count) <= 2 + 0.03 * records / count for fold in folds)


@pytest.mark.parametrize("kind", SOURCES)
def test_the_folds_of_each_kind_of_source(tmp_path, kind):
    source = SOURCES[kind](tmp_path)
    modules = [Flattened(source, val=Holdout(0.25, fold=fold), batch_size=200) for fold in range(4)]
    folds = [ids(data, "val") for data in modules]
    assert sorted(i for fold in folds for i in fold) == sorted(folds[2] + ids(modules[2], "train", 2)) == [*range(1000)]


def test_new_records_move_none_between_plain_folds(tmp_path):
    write(tmp_path / "b.jsonl", ROWS[:333])
    before = side(tmp_path, "val", Holdout(0.2, fold=3))
    write(tmp_path / "b.jsonl", ROWS[:500]), write(tmp_path / "c.jsonl", ROWS[500:])
    assert [i for i in side(tmp_path, "val", Holdout(0.2, fold=3)) if i < 333] == before


@pytest.mark.parametrize("fields", [{}, {"group": "user"}, {"stratify": "label"}])
@pytest.mark.parametrize("has_test", [False, True])
def test_another_seed_gives_other_folds_and_a_period_is_no_fold(fields, has_test):
    source, test = FromDataset(ROWS), Holdout(0.1, **fields) if has_test else None
    one, other = (set(side(source, "val", Holdout(0.2, fold=1, seed=seed, **fields), test)) for seed in (0, 1))
    assert len(one & other) < 0.6 * len(one)
    assert "group" in fields or {i % 5 for i in one} == set(range(5))


def test_folds_of_files_that_are_records(tmp_path):
    for number in range(22):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[number % 2] / f"{number}.png").write_bytes(b"x")
    for stratify in None, "label":
        source = Files(tmp_path, label="folder")
        folds = [side(source, "val", Holdout(0.2, fold=fold, stratify=stratify)) for fold in range(5)]
        assert sorted(i for fold in folds for i in fold) == list(range(22))
        assert sorted(map(len, folds)) == [4, 4, 4, 5, 5]


@pytest.mark.parametrize("test", [None, 0.1])
def test_no_token_of_a_fold_is_trained_on_where_rows_overlap(tmp_path, test):
    np.save(tmp_path / "a.npy", np.arange(16_000, dtype=np.int32))
    data = ShardedDataModule(Tokens(tmp_path, 16, overlap=8), Holdout(0.2, fold=2), test, batch_size=2000)
    train, *held = (np.concatenate(list(data.loader(split))) for split in ["train", "val", *["test"] * bool(test)])
    assert len(train) > 1000 and not np.isin(train, np.concatenate(held)).any()


@settings(max_examples=60)
@given(st.integers(0, 999), st.sampled_from([8, 40, 10**6]), st.sampled_from([0.05, 0.1, 0.3]), st.booleans())
def test_latest_never_holds_out_an_earlier_value_than_it_trains_on(seed, distinct, share, grouped):
    draw = np.random.default_rng(seed)
    size = draw.integers(100, 300)
    times, users = draw.integers(distinct, size=size) - 4, (draw.random(size) ** 3 * 20).astype(int) * grouped
    source = FromDataset(list(zip(times.tolist(), users.tolist(), strict=True)))
    holdout = Holdout(share, latest=0, group=1 if grouped else None)
    sides = [np.array(side(source, name, holdout, holdout)) for name in ("train", "val", "test")]
    assert sorted(np.concatenate(sides)) == list(range(size))
    assert sides[2].tolist() == side(source, "val", holdout)
    for user in set(users):
        train, val, test = (times[one[users[one] == user]] for one in sides)
        counts = Counter(times[users == user])
        assert [len(train) > 0, len(test) > 0, len(val) > 0] == [len(counts) > least for least in range(3)]
        assert all(
            max(one) < min(later) for one, later in [(train, val), (train, test), (val, test)] if len(one) * len(later)
        )
        for held in val, test:
            assert len(set(held)) <= 1 or abs(len(held) - share * counts.total()) <= max(counts.values()) / 2 + 1e-9


START = datetime(1969, 12, 20)
FORMS = {
    "integers": lambda n: n - 30,
    "large integers": lambda n: 2**63 + n,
    "floats and integers": lambda n: n / 2 if n % 2 else n // 2,
    "decimals": lambda n: Decimal(n) / 10,
    "numbers as text": lambda n: str((n - 5) * 3),
    "floats as text": lambda n: f"{1.5 ** (n - 30):e}",
    "tensors": torch.tensor,
    "dates": lambda n: (START + timedelta(n)).date(),
    "dates and their text": lambda n: (str if n % 2 else date.fromisoformat)(f"{START + timedelta(n):%Y-%m-%d}"),
    "months": lambda n: f"{2020 + n // 12}-{n % 12 + 1:02}",
    "times with T or a space": lambda n: (START + timedelta(minutes=n)).isoformat("T "[n % 2]),
    "bytes": lambda n: str(START + timedelta(n)).encode(),
    "zones": lambda n: str(
        (START.replace(tzinfo=UTC) + timedelta(minutes=n)).astimezone(timezone(timedelta(hours=n % 5)))
    ),
    "numpy's nanoseconds": lambda n: np.datetime64("2024-01-01", "ns") + n,
    "numpy's units": lambda n: (np.datetime64("2024-01-01") + n).astype(f"M8[{['D', 's', 'ns'][n % 3]}]"),
    "durations": lambda n: timedelta(seconds=n),
}
SHUFFLED = [n * 7 % 40 for n in range(40)]
LAST = [i for i, n in enumerate(SHUFFLED) if n >= 30]


@pytest.mark.parametrize("form", FORMS)
def test_latest_goes_by_what_a_value_means(form):
    assert side(FromDataset([{"at": FORMS[form](n)} for n in SHUFFLED]), "val", Holdout(0.25, latest="at")) == LAST


def test_latest_in_files(tmp_path):
    (tmp_path / "a.csv").write_text("at\n" + "".join(f"{n * 3}\n" for n in SHUFFLED))
    assert side(tmp_path / "a.csv", "val", Holdout(0.25, latest="at")) == LAST
    for kind in pa.timestamp("us", "UTC"), pa.timestamp("ms"), pa.date32(), pa.float32():
        column = pa.array(SHUFFLED, pa.int32() if kind == pa.date32() else pa.int64()).cast(kind)
        pq.write_table(pa.table({"at": column}), path := tmp_path / f"{kind.id}{len(str(kind))}.parquet", 7)
        assert side(path, "val", Holdout(0.25, latest="at")) == LAST
    np.savez(tmp_path / "a.npz", at=np.array(SHUFFLED, "M8[ns]"))
    assert side(Arrays(tmp_path / "a.npz", records="rows"), "val", Holdout(0.25, latest="at")) == LAST
    parts = Aligned({"at": FromDataset(SHUFFLED), "row": tmp_path / "a.csv"})
    assert side(parts, "val", Holdout(0.25, latest="at")) == LAST


@pytest.mark.parametrize("value", ["1/2/2024", "01-02-2024", "Jan 2", "1.2.3", "", "NaN", None, float("nan"), [1]])
def test_a_value_that_has_no_place_in_time_is_named(tmp_path, value):
    path = write(tmp_path / "a.jsonl", [{"at": "2024-01-01"}, {"at": "2024-01-02"}, {"at": value}])
    with pytest.raises(DataError, match=r"a.jsonl, line 3: Holdout takes the latest by 'at'.*ISO text.*`decode`"):
        side(path, "val", Holdout(0.3, latest="at"))


@pytest.mark.parametrize("value", [np.datetime64("NaT", "ns"), np.datetime64("NaT", "s"), np.zeros(2), torch.zeros(2)])
def test_so_is_such_a_value_of_an_array(value):
    with pytest.raises(DataError, match="cannot tell how late"):
        side(FromDataset([{"at": value}] * 3), "val", Holdout(0.3, latest="at"))


@pytest.mark.parametrize(("value", "kind"), [(20240103, "a number"), ("2024-01-03T00:00Z", "a time with a zone")])
def test_values_that_cannot_be_compared_are_named(tmp_path, value, kind):
    path = write(tmp_path / "a.jsonl", [{"at": "2024-01-01"}, {"at": "2024-01-02"}, {"at": value}])
    with pytest.raises(DataError, match=rf"{kind} in \S*a.jsonl, line 3.*cannot be compared"):
        side(path, "val", Holdout(0.3, latest="at"))


def test_one_value_for_all_is_refused_and_a_bad_line_stays_in_training(tmp_path):
    with pytest.raises(DataError, match=r"none of the 9 records.*distinct values"):
        side(FromDataset([{"at": 1}] * 9), "val", Holdout(0.3, latest="at"))
    path = write(tmp_path / "a.jsonl", ROWS[:10])
    path.write_text(path.read_text().replace(json.dumps(ROWS[9]), "{oops"))
    assert side(path, "val", Holdout(0.2, latest="id")) == [7, 8]


def test_the_fields_are_read_in_one_pass_for_all_sides_and_folds(tmp_path, monkeypatch):
    path, latest = write(tmp_path / "a.jsonl"), Holdout(0.2, latest="id", group="label")
    first = side(path, "val", latest), side(path, "val", Holdout(0.2, fold=0, group="user"))
    assert len(list(default_cache_dir().glob("fields-*/??/*"))) == 2 + 2  # The fields, and the choices.
    monkeypatch.setattr(JsonLines, "read_blocks", None)
    assert side(path, "test", latest, latest) == first[0] == [i for i in range(1000) if i % 50 >= 40]
    assert not set(side(path, "val", Holdout(0.2, fold=1, group="user"))) & set(first[1])


def test_a_choice_is_kept_until_the_file_or_the_test_changes(tmp_path, monkeypatch):
    path, latest = write(tmp_path / "a.jsonl", ROWS[:30]), Holdout(0.1, latest="id")
    assert side(path, "val", latest) == [27, 28, 29]
    with monkeypatch.context() as patch:
        patch.setattr("lightning_shards.sources.dividing.choice.latest_of", None)
        assert side(path, "train", latest) == list(range(27))
    assert side(path, "val", latest, latest) == [24, 25, 26]
    write(path, ROWS[:30][::-1])
    assert side(path, "val", latest) == [0, 1, 2]


def test_the_latest_are_chosen_again_after_decode_was_edited(tmp_path):
    path = write(tmp_path / "a.jsonl", ROWS[:30])
    for sign, held in (1, [27, 28, 29]), (-1, [0, 1, 2]):

        class Dated(JsonLines):
            def decode(self, raw, sign=sign):
                return {"at": sign * super().decode(raw)["id"]}

        assert side(Dated(path), "val", Holdout(0.1, latest="at")) == held


def test_the_past_is_divided_at_random_or_in_folds_when_test_is_the_latest():
    source, test = FromDataset(ROWS), Holdout(0.2, latest="id")
    val = side(source, "val", Holdout(0.1), test)
    assert len(val) == 100 and {i // 100 for i in val} == set(range(8))
    folds = [side(source, "val", Holdout(0.5, fold=fold, group="user"), test) for fold in range(2)]
    assert sorted(folds[0] + folds[1]) == list(range(800))


def test_a_group_or_a_time_is_on_one_side_in_all_parts_of_a_mix(tmp_path):
    mix = Mix({"old": write(tmp_path / "a.jsonl", ROWS[:50]), "new": write(tmp_path / "b.jsonl", ROWS[50:])})
    assert ids(ShardedDataModule(mix, Holdout(0.1, latest="id")), "val") == list(range(900, 1000))
    data = ShardedDataModule(mix, Holdout(0.2, fold=1, group="user"), Holdout(0.1, group="user"))
    users = [{ROWS[i]["user"] for i in ids(data, split)} for split in ("train", "val", "test")]
    assert sum(map(len, users)) == 90


@pytest.mark.parametrize("test", [None, Holdout(0.2, group="user", stratify="label")])
def test_a_stratified_group_is_on_one_side_in_all_parts_of_a_mix(tmp_path, test):
    mix = Mix({"old": write(tmp_path / "a.jsonl", ROWS[:300]), "new": write(tmp_path / "b.jsonl", ROWS[300:])})
    data = ShardedDataModule(mix, Holdout(0.2, group="user", stratify="label"), test)
    users = [{ROWS[i]["user"] for i in ids(data, split)} for split in ("train", "val", "test")[: 2 + bool(test)]]
    assert sum(map(len, users)) == 90 and 15 <= len(users[1]) <= 21


def test_a_part_of_a_mix_that_is_all_held_out(tmp_path):
    parts = {"old": write(tmp_path / "a.jsonl", ROWS[:950]), "new": write(tmp_path / "b.jsonl", ROWS[950:])}
    assert ids(ShardedDataModule(Mix(parts), Holdout(0.1, latest="id")), "train") == list(range(900))
    with pytest.raises(DataError, match=r"none of the 50 records of .*b.jsonl.* is in train"):
        ShardedDataModule(Mix(parts, {"old": 1, "new": 1}), Holdout(0.1, latest="id")).plan()


@pytest.mark.parametrize("holdout", [0.1, Holdout(0.2, fold=3), Holdout(0.1, latest="id")], ids=repr)
def test_predict_gives_what_val_would_and_takes_nothing(tmp_path, holdout):
    path, test = write(tmp_path / "a.jsonl"), Holdout(0.1, latest="id")
    val = ids(ShardedDataModule(path, holdout, test), "val")
    assert ids(ShardedDataModule(path, holdout, test, holdout), "predict", 3) == val
    assert ShardedDataModule(path, predict=holdout).plan("train").records == 1000


@pytest.mark.long
@pytest.mark.parametrize("holdout", [Holdout(0.2, fold=3, group="user"), Holdout(0.1, latest="id")], ids=repr)
@pytest.mark.parametrize("split", ["train", "val", "predict"])
def test_the_guarantees_hold(tmp_path, holdout, split):
    testing.check(ShardedDataModule(write(tmp_path / "a.jsonl"), holdout, predict=holdout), split)


def test_a_state_of_another_fold_or_field_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl")
    for then, now in [({"fold": 0}, {"fold": 1}), ({"latest": "id"}, {"latest": "id", "group": "label"})]:
        loader = ShardedDataModule(path, Holdout(0.2, **then)).loader("train")
        next(iter(loader))
        with pytest.raises(ResumeError, match="holdout"):
            ShardedDataModule(path, Holdout(0.2, **now)).loader("train").load_state_dict(loader.state_dict())


def test_the_choices_never_change():
    """Checkpoints refer to them."""
    source, test = FromDataset([{"n": n, "user": n * n % 11, "label": n % 3} for n in range(30)]), Holdout(0.2)
    assert [
        side(source, "val", Holdout(0.2, fold=1)),
        side(source, "val", Holdout(0.2, fold=1), test),
        side(source, "val", Holdout(0.2, fold=1, stratify="label")),
        side(source, "val", Holdout(0.2, fold=1, group="user")),
        side(source, "val", test, Holdout(0.2, latest="n")),
    ] == [[0, 5, 11, 17, 24, 28], [3, 6, 15, 24, 27], [2, 6, 7, 16, 23, 27], [2, 9, 13, 20, 24], [3, 8, 13, 17, 18, 22]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holdout(0.3, fold=0), "For 3 folds, give 0.3333"),
        (lambda: Holdout(0.8, fold=0), "For 2 folds, give 0.5"),
        (lambda: Holdout(0.2, fold=5), "from 0 to 4"),
        (lambda: Holdout(0.2, fold=-1), "fold"),
        (lambda: Holdout(0.2, fold=True), "fold"),
        (lambda: Holdout(0.2, latest=True), "name of one field"),
        (lambda: Holdout(0.2, latest="at", fold=0), "no fold or stratify"),
        (lambda: Holdout(0.2, latest="at", stratify="label"), "as group"),
        (lambda: Holdout(0.2, latest="at", group="at"), "another field"),
        (lambda: ShardedDataModule("a", Holdout(0.2, latest="at"), 0.1), "the same latest"),
        (lambda: ShardedDataModule("a", None, 0.1, Holdout(0.2, group="user")), "predict=.*the same group"),
        (lambda: ShardedDataModule("a", {"share": 0.2, "fold": 1}), "class_path"),
        (lambda: ShardedDataModule(predict=Holdout(0.2, fold=0)).plan("predict"), "predict is a share of train"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(OptionError, match=message):
        make()


def test_three_decimals_will_do_for_a_share():
    assert Holdout(0.333, fold=2) == Holdout(1 / 3, fold=2) != Holdout(1 / 3, fold=1)
