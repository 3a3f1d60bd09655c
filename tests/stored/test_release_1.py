"""A program written against commit 2facf74 gets the same batches, and what it stored still opens."""

import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest

from lightning_shards import ShardedDataModule
from lightning_shards.contract import columns
from tests.ranks import Noisy, on_ranks
from tests.stored.release_1 import runs
from tests.stored.release_1.programs import HERE, Augments, file_sources, programs
from tests.trainer.test_resume import run

DATA = HERE / "data"
PROGRAMS, OTHERS = (json.loads((HERE / f"{name}.json").read_text()) for name in ("programs", "others"))


@pytest.fixture(autouse=True)
def with_the_upgrade_steps(monkeypatch):
    """The digests are as with `unpack=False`, and with `.double()` on a table's float32 columns."""
    monkeypatch.setattr("lightning_shards.contract.files.file_layout.needs_copies", lambda *_: False)
    monkeypatch.setattr(columns.Numbers, "_batch_type", lambda self: columns._COLLATED_AS[self.array.dtype.kind])


@pytest.mark.filterwarnings("ignore:Skipp")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_the_same_batches_and_draws_fresh_and_from_stored_states(name, tmp_path):
    stored = PROGRAMS[name]
    assert runs.results_of(programs(DATA, tmp_path)[name], stored["states"]) == stored["results"]


def test_a_sharded_dataset_gives_the_same_epochs():
    assert runs.dataset_epochs(DATA) == OTHERS["dataset"]


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_trainers_checkpoint_resumes(world_size):
    data = Noisy(DATA / "parts", DATA / "array.json", batch_size=16, seed=5)
    ranks = on_ranks(world_size, lambda: run(data, HERE / "trainer.ckpt")["steps"])
    assert runs.digest_of_steps(ranks) == OTHERS[f"checkpoint on {world_size} ranks"]


@pytest.mark.skipif(sys.platform != "linux", reason="the stored indexes are of paths under /proc")
def test_stored_indexes_and_seek_tables_change_no_result_and_are_left_alone(tmp_path, monkeypatch):
    def entries():
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.glob("index-v1/*.*")}

    runs.copy_data(tmp_path)
    cache = shutil.copytree(HERE / "cache", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    before = entries()
    assert sum(path.suffix == ".seek" for path in before) == 4
    modules = programs(runs.FIXED_FOLDER, cache)
    for name in file_sources(runs.FIXED_FOLDER):
        name = name if name in modules else f"{name}, augmented"
        assert type(modules[name]) in (ShardedDataModule, Augments)
        assert runs.two_epochs(modules[name]) == PROGRAMS[name]["results"]["two epochs"], name
        assert entries() == before, name


def test_prediction_files_are_written_as_they_were(tmp_path):
    on_ranks(2, lambda: [runs.predict(DATA, tmp_path / f"a.{suffix}") for suffix in ("jsonl", "parquet")])
    assert (tmp_path / "a.jsonl").read_bytes() == (HERE / "predictions.jsonl").read_bytes()
    stored = pq.ParquetFile(HERE / "predictions.parquet").read()
    assert pq.ParquetFile(tmp_path / "a.parquet").read().equals(stored, check_metadata=True)
