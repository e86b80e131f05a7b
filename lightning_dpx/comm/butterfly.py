"""An all-reduce for small vectors on the host, with sums and maxima in one call.

gloo's own passes a vector through every rank in turn. Here ranks swap vectors within teams of at most 16, which takes
one trip, and then again within teams that cut across the first. 1,024 ranks take three trips.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from lightning_dpx.comm.packed_sums import Vector

LARGEST_TEAM = 16

Wait = Callable[[dist.Work], None]


def team_sizes(ranks: int) -> list[int]:
    """The size of the teams at each trip. Their product is ``ranks``, so a prime factor above 16 is a size too."""
    sizes = []
    while ranks > 1:
        divisors = [size for size in range(2, ranks + 1) if ranks % size == 0]
        sizes.append(max((size for size in divisors if size <= LARGEST_TEAM), default=divisors[0]))
        ranks //= sizes[-1]
    return sizes


@contextlib.contextmanager
def patient_socket_threads() -> Iterator[None]:
    """Keep the socket threads of the gloo groups made in this block from taking the core of the thread that woke them.

    Such a thread spins until it gets its connection's lock. If it has pushed the lock's holder off its core, that lasts
    until the scheduler's next tick: 4 ms, for an exchange of 0.2 ms. Under Linux's batch policy, a thread has the same
    share of the CPU, but waits for its turn. Where that cannot be set, exchanges are only slower.
    """
    threads = Path("/proc/self/task")
    before = set(threads.glob("*"))
    yield
    for thread in set(threads.glob("*")) - before:
        number = int(thread.name)
        with contextlib.suppress(OSError):
            is_socket_thread = (thread / "comm").read_bytes() == b"gloo_tcp_loop\n"
            if is_socket_thread and os.sched_getscheduler(number) == os.SCHED_OTHER:  # Else the user has chosen one.
                os.sched_setscheduler(number, os.SCHED_BATCH, os.sched_param(0))


class _Team:
    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._options = dist.AllToAllOptions()
        self._make_room(0)

    def _make_room(self, length: int) -> None:
        self._outbox, self._inbox = torch.empty(2, self._gloo.size(), length, dtype=torch.float64, device="cpu")
        self._sent = self._outbox.numpy()
        self._received = self._inbox.numpy()
        self._is_free = True

    def swap(self, vector: Vector, wait: Wait) -> Callable[[], Vector]:
        """Send a vector to the team. The returned function gives each member's, which lasts until the next swap."""
        if len(vector) != self._sent.shape[1] or not self._is_free:
            with torch.inference_mode(False):
                self._make_room(len(vector))
        self._is_free = False
        self._sent[:] = vector
        received = self._received
        work = self._gloo.alltoall_base(self._inbox, self._outbox, [], [], self._options)

        def receive() -> Vector:
            wait(work)
            self._is_free = True
            return received

        return receive


class Butterfly:
    """A rank's teams, one for each trip of the all-reduce."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        # Not through new_group, which every rank would have to call for every team.
        self._teams: list[_Team] = []
        stride = 1
        for level, members in enumerate(team_sizes(size)):
            place = rank // stride % members
            own_store = dist.PrefixStore(f"team/{level}/{rank - place * stride}", store)
            with patient_socket_threads():
                self._teams.append(_Team(dist.ProcessGroupGloo(own_store, place, members, timeout)))
            stride *= members
        self.is_one_trip = len(self._teams) == 1

    def start(self, vector: Vector, maxima: int, sums: int, wait: Wait) -> Callable[[], tuple[Vector, Vector]]:
        """Begin to reduce ``vector``, which holds that many maxima, then the sums, and then anything.

        The returned function gives the reduced numbers, and the vectors of the last team as they were sent.
        """
        for team in self._teams[:-1]:  # Now, since others would wait for whatever this rank does next.
            vector = _reduce(team.swap(vector, wait)(), maxima, sums)
        receive = self._teams[-1].swap(vector, wait)

        def finish() -> tuple[Vector, Vector]:
            rows = receive()
            return _reduce(rows, maxima, sums), rows

        return finish


def _reduce(rows: Vector, maxima: int, sums: int) -> Vector:
    """Reduce a team's rows. All members add them in the same order, and so get the same bits."""
    with np.errstate(all="ignore"):  # A loss may be infinite.
        reduced: Vector = np.add.reduce(rows[:, : maxima + sums])
    np.maximum.reduce(rows[:, :maxima], out=reduced[:maxima])
    return reduced
