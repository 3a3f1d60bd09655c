"""States of format 2, and the orders of `Tokens`, `Files` and `Weighted`. Later releases must pass this unchanged.

It was written by: python -m tests.stored.test_states_2 > tests/stored/states_2.json
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

from lightning_shards import Files, Mix, Packing, ShardedDataModule, TokenBudget, Tokens, Weighted
from lightning_shards.testing._job import play


class Firsts(ShardedDataModule):
    def transform(self, record, split):
        if isinstance(record, dict):
            return [int(record["bytes"])] * (1 + record["label"])
        return record if isinstance(record, np.ndarray) else [*range(1000 * record, 1000 * record + 1 + record**2 % 59)]

    def keep(self, record, split):
        return not isinstance(record, int) or record % 7

    def collate(self, samples, split):
        packs = samples if isinstance(self.batching, Packing) else [samples]
        return [[[int(sample[0]), len(sample)] for sample in pack] for pack in packs]


def cases(folder):
    """By name: the DataModule of each of three runs in a row."""
    for name, numbers in ("a", range(900)), ("b", range(900, 1000)), ("c", range(1000, 4000)), ("d", range(4000, 4050)):
        (folder / f"{name}.jsonl").write_bytes("".join(f"{number}\n" for number in numbers).encode())
        np.arange(12 * numbers.start, 12 * numbers.stop, dtype="<u2").tofile(folder / f"{name}.bin")
    a, b, c, d = (folder / f"{name}.jsonl" for name in "abcd")

    for number in range(300):
        (below := folder / "images" / str(number % 7 // 3)).mkdir(parents=True, exist_ok=True)
        (below / f"{number}.jpg").write_bytes(b"%d" % number)
    images = Files(folder / "images", label="folder")

    def firsts(data, **options):
        usual = {"batch_size": 2, "seed": 11, "shuffle_buffer": "16KB", "worker_type": "thread", "cache_dir": folder}
        return Firsts(data, **usual | options)

    by_tokens = Mix({"a": a, "b": Tokens(folder / "b.bin", 5, dtype="uint16")}, {"a": 3, "b": 1}, by="tokens")
    mixes = [
        Mix({"x": a, "y": b}, {"x": 3, "y": 1}),
        Mix({"x": [c, a]}, {"x": 1}),
        Mix({"y": b, "x": [c, a]}, {"x": 1, "y": 1}),
    ]
    return {
        "split": [firsts([a, b], batching=Packing(12, "split", separator=1))] * 3,
        "tokens": [firsts(Tokens(f"{folder}/*.bin", 33, dtype="uint16", overlap=1))] * 3,
        "mix by tokens": [firsts(by_tokens, batching=Packing(12, "split"), steps_per_epoch="auto")] * 3,
        "sets as text": [firsts([a, b, c], batching=Packing(300))] * 3,
        "canonical": [firsts(b, batching=TokenBudget(100), canonical_ranks=6)] * 3,
        "changed mix": [firsts(mix, on_change="continue") for mix in mixes],
        "a part that is held whole": [
            firsts(Mix({"x": files}), on_change="continue", shuffle_buffer="64KB") for files in (b, [b, d], [c, b, d])
        ],
        "files with a holdout": [firsts(images, val=0.2, on_change="continue")] * 3,
        "weighted": [firsts(Weighted(images, "balanced"))] * 3,
        "new files": [firsts(files, on_change="continue") for files in (a, [b, a], [b, c, a])],
    }


def following(runs, state):
    """Three steps on the saved topology, and three on another, with the third run's data."""
    plays = play(runs[1], (3, 0), state=state, steps=3), play(runs[2], (2, 0), state=state, steps=3)
    return [[step.value for step in rank] for played in plays for rank in played.ranks]


@pytest.mark.filterwarnings("ignore:The training data has changed", "ignore:The state is from within a step")
def test_a_stored_state_goes_on_in_the_stored_order(tmp_path):
    modules, samples = cases(tmp_path), json.loads(Path(__file__).with_name("states_2.json").read_text())
    assert samples.keys() == modules.keys()
    for name, sample in samples.items():
        assert following(modules[name], sample["state"]) == sample["following"], name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        entries = []
        for name, runs in cases(Path(folder)).items():
            state = play(runs[1], (3, 0), state=play(runs[0], (2, 2), steps=12).state, steps=1).state
            entry = json.dumps({"state": state, "following": following(runs, state)}, separators=(",", ":"))
            entries.append(f"{json.dumps(name)}: {entry}")
    print("{\n" + ",\n".join(entries) + "\n}")
