"""Checkpoints of c628526 go on exactly over data that is now read in another way."""

import json

import pytest

from lightning_shards import ShardsError
from tests.stored.release_2 import reread, reread_more

STORED = json.loads(reread.STORED.read_text()) | json.loads(reread_more.STORED.read_text())
DATA = reread.DATA | reread_more.DATA


@pytest.mark.parametrize("val", [None, 0.25])
@pytest.mark.parametrize("name", DATA)
def test_by_itself_or_after_the_upgrade_step(name, val, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reread.write_data()
    reread_more.write_data()
    (then, now), stored = DATA[name], dict(STORED[f"{name}, val={val}"])
    state = stored.pop("state")
    if now is not None:
        with pytest.raises(ShardsError):
            reread.what_follows(reread.module(then(), val), state)
    assert reread.what_follows(reread.module((now or then)(), val), state) == stored


def test_a_later_checkpoint_of_such_a_run_goes_on_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reread.write_data()
    stored, loader = STORED["a repeated header, val=None"], reread.module("header_again.csv", None).loader("train")
    loader.load_state_dict(stored["state"])
    next(iter(loader))
    following = reread.what_follows(reread.module("header_again.csv", None), loader.state_dict())
    assert following["batches"][:-1] == stored["batches"][1:]
