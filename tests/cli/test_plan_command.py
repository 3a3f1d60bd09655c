import sys

import pytest

from lightning_shards.reading.hooks import Hooks, Split
from lightning_shards.spec.options import Options
from lightning_shards.spec.spec import Spec
from lightning_shards.stream.loader import Loader


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--batch-size", 10], {"records": 1003, "steps": 34, "global_batch_size": 30, "dropped": 0, "padded": 0}),
        (["--batch-size", 10, "--drop-last"], {"steps": 33, "dropped": 13}),
        (["--batch-size", 1], {"steps": 335, "padded": 2}),
        (["--sharding", "stride"], {"read_cost": 6}),
        (["--sharding", "files"], {"records": None, "steps": None}),
    ],
)
def test_plan_gives_the_counts(cli, numbers, flags, expected):
    facts = cli("plan", numbers, "--ranks", 3, "--workers", 2, *flags, "--json").json
    assert {name: facts[name] for name in expected} == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False},
        {"sharding": "stride"},
        {"drop_last": True},
        {"batch_size": 400},
        {"shuffle_buffer": 4096},
    ],
)
def test_the_plot_holds_what_the_loaders_give(numbers, options):
    plot = pytest.importorskip("lightning_shards.cli.plot")
    options = Options(**{"batch_size": 50, "num_workers": 2, "worker_type": "thread"} | options)
    for rank in range(3):
        spec = Spec(numbers, options, Hooks(Split("train")), rank, 3, 7)
        loaded = [(step % 2, step, n) for step, batch in enumerate(Loader(spec)) for n in batch["id"].tolist()]
        drawn = [
            (worker, step, n)
            for worker in range(2)
            for ids, steps in plot.reads(spec, rank, worker)
            for n, step in zip(ids.tolist(), steps.tolist(), strict=True)
        ]
        assert sorted(drawn) == sorted(loaded)


def test_plot_draws_each_record_once_in_its_readers_lane(cli, tmp_path, monkeypatch):
    plot = pytest.importorskip("lightning_shards.cli.plot")
    figures = []
    monkeypatch.setattr(plot, "draw", lambda dataset, draw=plot.draw: figures.append(draw(dataset)) or figures[0])
    (path := tmp_path / "a.txt").write_text("x\n" * 8)
    flags = ["--ranks", 2, "--workers", 2, "--batch-size", 2, "--no-shuffle", "--plot", tmp_path / "plan.png"]
    status, out, _ = cli("plan", path, *flags)
    assert status == 0 and "2 on each of 2 ranks" in out
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    shares = figures[0].axes[0].images[0].get_array()[..., 3]
    assert shares.argmax(axis=0).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert shares.sum(axis=0).tolist() == [1] * 8


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("plan.jsonl", [], "ends in .png"),
        ("absent/plan.png", [], "no folder"),
        ("plan.png", ["--sharding", "files"], "numbered records"),
        ("plan.png", [], "needs matplotlib"),
    ],
)
def test_a_plot_that_cannot_be_made_says_why(cli, numbers, monkeypatch, name, flags, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, _, err = cli("plan", numbers, "--plot", numbers / name, *flags)
    assert status == 2 and message in err
