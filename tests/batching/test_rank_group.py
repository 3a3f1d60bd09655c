"""The talk between ranks, on real processes."""

import os
import random
import signal
import time
from datetime import timedelta

import pytest
import torch

from lightning_shards.base.torch_internals import collectives_begun
from lightning_shards.ranks import connection
from lightning_shards.ranks import group as rank_group
from lightning_shards.ranks.group import GlooGroup, RankError
from tests.ranks import on_ranks, wait_until

ROOM = connection._FRAME - connection._HEAD


def join(size, rank_of=lambda process: process, timeout=None):
    process = int(os.environ["LOCAL_RANK"])
    torch.distributed.init_process_group("gloo", rank=process, world_size=size)
    return GlooGroup(rank_of(process), size, timeout)


def message(rank, length):
    return random.Random(rank * length).randbytes(length)


@pytest.mark.parametrize("fan_out", [2, 8])
def test_messages_of_any_size_reach_the_right_ranks(monkeypatch, fan_out):
    monkeypatch.setattr(rank_group, "_FAN_OUT", fan_out)

    @torch.inference_mode()
    def rank():
        us = join(5, lambda process: (process * 2 + 1) % 5)
        for length in 0, ROOM + 1, 1, ROOM, 1 << 20, ROOM - 1, 300:
            assert us.exchange(message(us.rank, length)) == [message(rank, length) for rank in range(5)]
            for sender, receiver in (0, 1), (1, 0), (4, 2):
                if us.rank == sender:
                    us.send(message(sender, length), receiver)
                elif us.rank == receiver:
                    assert us.receive(sender) == message(sender, length)
        us.close()
        with pytest.raises(RankError, match="has ended"):
            us.exchange(None)

    on_ranks(5, rank)


@pytest.mark.parametrize("dead", [0, 3])
def test_a_death_reaches_every_rank_although_the_others_live_on(monkeypatch, tmp_path, dead):
    monkeypatch.setattr(rank_group, "_FAN_OUT", 2)

    def rank():
        us = join(4)
        us.exchange(None)
        if us.rank == dead:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RankError, match="Another rank has failed") as kept:
            us.exchange(None)
        (tmp_path / str(us.rank)).touch()
        wait_until(lambda: all((tmp_path / str(rank)).exists() for rank in range(4) if rank != dead))
        return kept.type

    assert on_ranks(4, rank, may_fail=True).count(rank_group.RankLostError) == 3


def test_the_time_out_counts_waiting_and_not_the_time_between_steps(tmp_path):
    def rank():
        us = join(2, timeout=timedelta(seconds=2))
        us.exchange(None)
        time.sleep(2.5)
        assert us.exchange(us.rank) == [0, 1]
        if us.rank:
            return wait_until((tmp_path / "gave up").exists)
        with pytest.raises(RankError, match=r"stopped answering.*Timed out"):
            us.exchange(None)
        (tmp_path / "gave up").touch()

    on_ranks(2, rank)


def test_our_messages_do_not_make_ranks_seem_to_have_stopped_at_different_places():
    def rank():
        join(2).exchange(None)
        return collectives_begun()

    first, second = on_ranks(2, rank)
    assert first and first == second
