"""The scheduling of gloo's socket threads."""

import os
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist
from ranks import on_ranks

from lightning_dpx.comm.butterfly import Butterfly

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has the batch policy.")


def policies():
    return {thread: os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")}


def exchange_and_count_changed_threads():
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    before = policies()
    butterfly = Butterfly(store, dist.get_rank(), 2, timedelta(seconds=30))
    total, _ = butterfly.start(np.ones(1), 0, 1, lambda work: work.wait())()
    after = policies()
    dist.barrier()
    assert all(after[thread] == before[thread] for thread in before.keys() & after.keys())
    return total.item(), list(after.values()).count(os.SCHED_BATCH)


def test_only_the_new_groups_socket_thread_waits_for_its_turn():
    assert on_ranks(exchange_and_count_changed_threads, 2) == [(2.0, 1)] * 2


def test_a_system_that_forbids_it_still_exchanges(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    assert on_ranks(exchange_and_count_changed_threads, 2) == [(2.0, 0)] * 2
