import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks

from litflock.common.rendezvous import join_group, store_of_this_attempt


def one_attempt(port, late_rank):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if int(os.environ["RANK"]) == late_rank:
        time.sleep(0.3)
    join_group(None, timedelta(seconds=200))
    total = torch.ones(())
    dist.all_reduce(total)
    dist.barrier()
    return total.item()


def test_a_group_forms_on_a_store_that_dead_workers_have_written_to():
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for late_rank in (None, 0, 1):
        assert run_ranks(one_attempt, 2, agent.port, late_rank) == [2, 2]


def test_a_rank_that_never_comes_is_named():
    with pytest.raises(TimeoutError, match="Rank 1 did not join"):
        store_of_this_attempt(dist.HashStore(), 0, 2, timedelta(seconds=0))
