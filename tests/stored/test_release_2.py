"""What commit c628526 stored still opens, and goes on with the same records.

The tests of stored states hold for every later release, whatever its defaults. The last test pins runs that start
afresh, so a program leaves it when a default changes its order on purpose.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from lightning_shards import ShardedDataModule
from tests.ranks import Evaluates, make_trainer, on_ranks
from tests.stored.release_2 import programs as stored_programs
from tests.stored.release_2 import runs
from tests.stored.release_2.programs import changing, programs, with_sides

STATES, CHANGES, TRAINER, FRESH = (
    json.loads((runs.HERE / f"{name}.json").read_text()) for name in ("states", "changes", "trainer", "fresh")
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:A bad train record", "ignore:.* is shuffled poorly", "ignore:The training data has changed"
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """At another path than the states were made at, and with other modification times."""
    folder = runs.extract_data(tmp_path_factory.mktemp("data"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def without_columns_from_folders(request, monkeypatch):
    """Folders such as `year=2020/` now give a column unasked. The records and their order must be the same."""
    if "hive folders as a bare path" in request.node.name:
        monkeypatch.setattr(
            stored_programs, "IDENTIFYING", [key for key in stored_programs.IDENTIFYING if key != "year"]
        )


def test_every_program_has_its_states():
    assert STATES.keys() == programs(Path()).keys() and CHANGES.keys() == changing(Path()).keys()


@pytest.mark.parametrize("name", STATES)
def test_a_stored_state_goes_on_in_the_stored_order(name, data, tmp_path):
    for place, stored in STATES[name].items():
        assert runs.following_on_both(programs(data)[name], tmp_path, stored["state"]) == stored["following"], place


@pytest.mark.parametrize("name", with_sides(Path()))
def test_a_stored_state_keeps_each_record_on_its_side(name, data, tmp_path):
    for place, stored in STATES[name].items():
        assert runs.sides_of(programs(data)[name], tmp_path, stored["sides"], stored["state"]) == stored["sides"], place


@pytest.mark.parametrize("name", CHANGES)
def test_a_stored_state_goes_on_with_more_data(name, data, tmp_path):
    for place, stored in CHANGES[name].items():
        program, sides = changing(data)[name][stored["run"]], stored.get("sides", {})
        assert runs.following_on_both(program, tmp_path, stored["state"]) == stored["following"], place
        assert runs.sides_of(program, tmp_path, sides, stored["state"]) == sides, place


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_stored_checkpoint_resumes_with_its_holdout(world_size, data):
    assert on_ranks(world_size, lambda: runs.resumed_fit(data)) == TRAINER[f"fit on {world_size}"]


def test_a_stored_checkpoint_is_validated_on_its_holdout(data):
    assert runs.validated(data) == TRAINER["validate"]


@pytest.mark.skipif(sys.platform != "linux", reason="the stored indexes are of paths under /proc")
def test_a_run_beside_a_stored_cache_gets_the_same_batches(data, tmp_path, monkeypatch):
    cache = shutil.copytree(runs.HERE / "cache", tmp_path / "cache")
    monkeypatch.chdir(data)
    for name in runs.CACHED:
        stored = STATES[name]["middle"]
        assert runs.following_on_both(programs(runs.FIXED_FOLDER)[name], cache, stored["state"]) == stored["following"]


@pytest.mark.parametrize("name", FRESH)
def test_a_fresh_run_gets_the_same_batches_and_sides(name, data, tmp_path, monkeypatch):
    # As with `unpack=False`. A new run shuffles large pieces from a copy.
    monkeypatch.setattr("lightning_shards.contract.files.file_layout.needs_copies", lambda *_: False)

    def program():
        # A new run draws a holdout by rows. The earlier draw is for those who have a checkpoint of it.
        (module := programs(data)[name]()).load_state_dict(STATES[name]["middle"]["state"])
        return module

    sides = FRESH[name].get("sides", {})
    assert runs.first_pass(program, tmp_path) == FRESH[name]["first pass"]
    assert runs.sides_of(program, tmp_path, sides) == sides


def test_a_stored_checkpoint_keeps_its_holdout_under_another_class_name_and_in_later_checkpoints(data, tmp_path):
    class Renamed(ShardedDataModule):
        pass

    def held(module, ckpt_path):
        make_trainer().validate(model := Evaluates(), module, ckpt_path=ckpt_path, verbose=False)
        return model.seen

    def made(kind):
        return kind(data / "parts", val=0.1, batch_size=32, seed=7, shuffle_buffer="16KB")

    (stored,) = runs.HERE.glob("*.ckpt")
    before = held(made(ShardedDataModule), stored)
    assert held(made(Renamed), stored) == before != held(made(Renamed), None)
    trainer, module = make_trainer(max_epochs=3), made(Renamed)
    trainer.fit(model := Evaluates(), module, ckpt_path=stored)
    trainer.save_checkpoint(tmp_path / "later.ckpt")
    assert model.seen == held(module, None) == held(made(Renamed), tmp_path / "later.ckpt") == before
