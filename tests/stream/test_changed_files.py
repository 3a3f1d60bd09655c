"""`on_change="continue"`: telling new files from old, changed and missing ones."""

import gzip
import os

import numpy as np
import pytest

from lightning_shards import FromDataset, Holdout, ShardedDataModule, Tokens
from lightning_shards.base.errors import ResumeError
from lightning_shards.testing._job import play
from tests.ranks import write_records
from tests.stream.test_changes import OPTIONS, Folders, Named, ids_in

pytestmark = pytest.mark.filterwarnings("ignore:The training data has changed")


@pytest.fixture
def folders(tmp_path):
    return Folders(tmp_path)


def test_a_holdout_stays_out_as_files_arrive(folders):
    data = Named(folders.root / "large", val=0.2, batch_size=4, **OPTIONS)
    first = play(data, (2, 0), steps=20)
    folders.add("large", 200, "a")
    assert ids_in(first, play(data, (3, 0), state=first.state), play(data, (1, 0), "val")) == list(range(800))


@pytest.mark.parametrize("steps", [1, None], ids=["within a pass", "between passes"])
def test_a_holdout_that_would_move_records_is_refused(tmp_path, steps):
    def write(name, start):
        (tmp_path / name).write_text("".join(f'{{"id": {i}, "label": {i % 7}}}\n' for i in range(start, start + 150)))

    write("b.jsonl", 0)
    data = Named(f"{tmp_path}/*.jsonl", val=Holdout(0.3, stratify="label"), **OPTIONS)
    state = play(data, (1, 0), steps=steps).state
    with pytest.raises(ResumeError, match="holdout was"):
        play(Named(data.train, val=Holdout(0.3, stratify="label", seed=1), **OPTIONS), (1, 0), state=state)
    write("a.jsonl", 150)
    with pytest.raises(ResumeError, match="as it does with stratify"):
        play(data, (1, 0), state=state)


class Firsts(ShardedDataModule):
    def transform(self, record, split):
        return None, int(record[0]) // 4 if isinstance(record, np.ndarray) else record["id"]

    def collate(self, samples, split):
        return samples


@pytest.mark.parametrize("kind", ["tokens", "gzip", "cannot seek"])
def test_files_whose_blocks_depend_on_the_others_or_cannot_seek(tmp_path, kind):
    def write(name, start, stop):
        text = "".join(f'{{"id": {i}, "text": "{"x" * 30}"}}\n' for i in range(start, stop))
        if kind == "tokens":
            np.arange(4 * start, 4 * stop, dtype="<u4").tofile(tmp_path / f"{name}.bin")
        elif kind == "gzip":
            (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
        else:
            (tmp_path / f"{name}.jsonl").write_bytes(text.encode("utf-16"))

    write("m", 0, 3000)
    data = Firsts(Tokens(tmp_path, 4, dtype="uint32") if kind == "tokens" else tmp_path, batch_size=50, **OPTIONS)
    plays = [play(data, (2, 0), steps=10)]
    for name, start, stop, steps in ("a", 3000, 9000, 15), ("z", 9000, 10_000, None):
        write(name, start, stop)
        plays.append(play(data, (3, 0), state=plays[-1].state, steps=steps))
    assert ids_in(*plays) == list(range(10_000))


def test_a_changed_or_missing_file_is_still_an_error(folders):
    data = Named(folders.root / "large", batch_size=4, **OPTIONS)
    within, at_the_end = play(data, (1, 0), steps=3).state, play(data, (1, 0)).state
    write_records(path := folders.root / "large" / "m599.jsonl", 2, 599)
    for state in within, at_the_end:
        with pytest.raises(ResumeError, match=f"{path} has changed since the checkpoint"):
            play(data, (1, 0), state=state)
    path.unlink()
    with pytest.raises(ResumeError, match="lacks 1 of the 2 files"):
        play(data, (1, 0), state=within)
    with pytest.warns(UserWarning, match="1 of its 2 files are gone, and 0 are new"):
        assert ids_in(play(data, (1, 0), state=at_the_end)) == list(range(599))
    write_records(folders.root / "large" / "c0.jsonl", 600)
    with pytest.raises(ResumeError, match="A file has changed or is gone"):
        play(data, (1, 0), state={key: value for key, value in at_the_end.items() if key != "files"})
    state = play(Named(FromDataset([{"id": 0}] * 99), **OPTIONS), (1, 0), steps=1).state
    with pytest.raises(ResumeError, match="Only a source of files may grow"):
        play(Named(FromDataset([{"id": 0}] * 100), **OPTIONS), (1, 0), state=state)


def test_without_a_list_of_files_the_old_ones_are_found_by_their_times(folders):
    data = Named(folders.root / "large", batch_size=4)
    first, data.on_change = play(data, (1, 0), steps=30), "continue"
    for letter in "az":
        folders.add("large", 10, letter)
    for path in (folders.root / "large").iterdir():
        os.utime(path, (0, 2000 if path.name[0] in "az" else 1000))
    assert ids_in(first, play(data, (2, 0), state=first.state)) == list(range(620))
    os.utime(folders.root / "large" / "a600.jsonl", (0, 1))
    with pytest.raises(ResumeError, match=r"cannot be told apart.*resume on the old files"):
        play(data, (2, 0), state=first.state)
