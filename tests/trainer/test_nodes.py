"""Two nodes of two ranks each, started with torchrun on loopback. This file is also the script that they run."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from lightning_shards import JsonLines, ShardedDataModule, Shared
from tests.ranks import Trains, free_port, make_trainer, write_records

NODES, RANKS_PER_NODE, RECORDS, BATCH_SIZE, EPOCHS = 2, 2, 101, 4, 2
TIMEOUT = 150


def load(case):
    with open(f"{case}.calls", "a") as file:
        file.write(os.environ["GROUP_RANK"] + "\n")
    return ({"id": i} for i in range(RECORDS))


# Each gives the DataModule's arguments. The working folder is the one that both nodes share.
CASES = {
    "blocks": lambda: {"train": JsonLines("data.jsonl"), "sharding": "blocks"},
    "shared": lambda: {"train": Shared(partial(load, "shared"))},
    # Only the first node has the file.
    "dispatch": lambda: {
        "train": "data.jsonl" if os.environ["GROUP_RANK"] == "0" else "no.jsonl",
        "sharding": "dispatch",
    },
}


def be_rank():
    options = {"batch_size": BATCH_SIZE, "num_workers": 1, "cache_dir": f"cache-{os.environ['GROUP_RANK']}"}
    early = ShardedDataModule(Shared(partial(load, "early")), **options)
    early.plan("train")
    for case, arguments in CASES.items():
        trainer = make_trainer(num_nodes=NODES, devices=RANKS_PER_NODE, strategy="ddp", plugins=[], max_epochs=EPOCHS)
        trainer.fit(model := Trains(), ShardedDataModule(**options | arguments()))
        epochs = [[step["ids"] for step in model.steps if step["epoch"] == epoch] for epoch in range(EPOCHS)]
        Path(f"{case}-{trainer.global_rank}.json").write_text(json.dumps(epochs))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Where one run of all cases has left its results."""
    folder = tmp_path_factory.mktemp("nodes")
    write_records(folder / "data.jsonl", RECORDS)
    variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables |= {"XDG_CACHE_HOME": str(folder / "unused"), "PL_GLOBAL_SEED": "0"}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={NODES}",
        f"--nproc-per-node={RANKS_PER_NODE}",
    ]
    torchrun += ["--rdzv-backend=static", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as stack:
        nodes = []
        for node in range(NODES):
            command = [*torchrun, "--local-addr=127.0.0.1", f"--node-rank={node}", __file__]
            nodes.append(stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | variables)))
            # SIGTERM, on which torchrun ends its ranks.
            stack.callback(nodes[-1].terminate)
        deadline = time.monotonic() + TIMEOUT
        for process in nodes:
            assert process.wait(deadline - time.monotonic()) == 0
    return folder


@pytest.mark.parametrize("case", CASES)
def test_each_record_comes_once_in_equal_steps(folder, case):
    world_size = NODES * RANKS_PER_NODE
    ranks = [json.loads((folder / f"{case}-{rank}.json").read_text()) for rank in range(world_size)]
    for epoch in range(EPOCHS):
        assert [len(rank[epoch]) for rank in ranks] == [-(-RECORDS // (world_size * BATCH_SIZE))] * world_size
        assert sorted(i for rank in ranks for batch in rank[epoch] for i in batch) == list(range(RECORDS))


@pytest.mark.parametrize("case", ["shared", "early"])
def test_the_factory_runs_once_on_each_node(folder, case):
    """The early one is indexed before there is a process group."""
    assert sorted((folder / f"{case}.calls").read_text().split()) == ["0", "1"]


def test_each_node_keeps_its_own_index_and_no_items(folder):
    for node in range(NODES):
        assert list(folder.glob(f"cache-{node}/index-*/??/*"))
        assert not list(folder.glob(f"cache-{node}/shared-*/*/*"))


if __name__ == "__main__":
    be_rank()
