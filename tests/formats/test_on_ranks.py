import re
from contextlib import chdir

import lightning as L
import pytest

from lightning_shards import ShardedDataModule, ShardsError
from tests.formats import awkward
from tests.formats.awkward import LARGE, ROWS, jsonl, save
from tests.ranks import make_trainer, on_ranks

RANKS = 3
READABLE = [awkward.any_text, awkward.json_forms, awkward.csv_forms, awkward.compressed, awkward.binary, awkward.paths]


class Verbatim(ShardedDataModule):
    def collate(self, samples, split):
        # As text, NaN equals itself, arrays compare whole, and 1 differs from 1.0.
        return list(map(repr, samples))


class Notes(L.LightningModule):
    def __init__(self, sets):
        super().__init__()
        self.batches = [[] for _ in range(sets)]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.batches[dataloader_idx].append((self.trainer.datamodule.batch_info(batch_idx, dataloader_idx), batch))


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with chdir(tmp_path):
        yield


def batches_of(data, rank):
    loader = data.loader("train", rank=rank, world_size=RANKS)
    return [(loader.batch_info(batch_idx), batch) for batch_idx, batch in enumerate(loader)]


def assert_right(name, ranks, records):
    assert len(set(map(len, ranks))) == 1, f"{name}: unequal steps"
    real = [(info.ids, batch) for batches in ranks for info, batch in batches if not info.is_padding]
    seen = sorted(pair for ids, batch in real for pair in zip(ids, batch, strict=True))
    assert seen == list(enumerate(map(repr, records))), name


def test_a_trainer_validates_every_awkward_file_on_three_ranks():
    cases = [case for maker in READABLE for case in maker()]

    def validate():
        model = Notes(len(cases))
        data = Verbatim(val={name: data for name, data, _ in cases}, batch_size=50)
        make_trainer().validate(model, data, verbose=False)
        return model.batches

    for (name, _, records), *ranks in zip(cases, *on_ranks(RANKS, validate), strict=True):
        assert_right(name, ranks, records)


@pytest.mark.parametrize("maker", READABLE)
def test_awkward_files_are_right_when_shuffled_over_ranks(maker):
    for name, source, records in maker():
        data = Verbatim(source, batch_size=16, shuffle_buffer="8KB" if len(records) < len(LARGE) else "256KB")
        ranks = [batches_of(data, rank) for rank in range(RANKS)]
        assert_right(name, ranks, records)
        order = [i for info, _ in ranks[0] for i in info.ids]
        assert len(order) < 10 or order != sorted(order), name


def errors_of(data):
    errors = []
    for rank in range(RANKS):
        try:
            batches_of(data, rank)
        except ShardsError as error:
            errors.append(str(error))
    return errors


@pytest.mark.parametrize(("maker", "ranks"), [(awkward.faulty_records, 1), (awkward.faulty_files, RANKS)])
def test_faults_are_named_with_their_place(maker, ranks):
    for name, source, pattern in maker():
        errors = errors_of(Verbatim(source, batch_size=16))
        assert len(errors) == ranks and all(re.search(pattern, error) for error in errors), (name, errors)


def test_the_default_collate_names_the_key_that_differs():
    path = save("keys.jsonl", jsonl([*ROWS, ROWS[0] | {"extra": 1}]))
    (error,) = errors_of(ShardedDataModule(path, batch_size=16))
    assert "'extra'" in error and "`collate` hook" in error


def test_a_changed_file_is_indexed_again_but_refused_in_a_run_or_on_resume():
    path = save("changing.jsonl", jsonl(ROWS))
    data = Verbatim(path, batch_size=4, shuffle_buffer="1KB")
    loaders = [data.loader("train", rank=rank, world_size=RANKS) for rank in range(RANKS)]
    running = [iter(loader) for loader in loaders]
    for batches in running:
        next(batches)
    state = loaders[0].state_dict()
    save(path, jsonl(ROWS[5:]))
    for rank, batches in enumerate(running):
        with pytest.raises(ShardsError, match=r"changing\.jsonl.*changed"):
            list(batches)
        with pytest.raises(ShardsError, match="records was 307 and is 302"):
            data.loader("train", rank=rank, world_size=RANKS).load_state_dict(state)
    assert_right(path.name, [batches_of(data, rank) for rank in range(RANKS)], ROWS[5:])
