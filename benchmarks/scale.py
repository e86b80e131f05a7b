"""What a large job costs one rank. That rank runs the real Trainer and strategy, and the others are mirrors of it.

The mirrors answer at once, so these are the rank's own CPU time and requests, and none of the network's delay.
"""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from contenders import QUIET
from processes import measure
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: F401  It registers the backend "fake".
from torch.utils.data import DataLoader, TensorDataset

from lightning_dpx import DPXDDPStrategy
from lightning_dpx.comm.rank import current_rank
from lightning_dpx.errors import Notes
from lightning_dpx.slices.report import SliceReport
from lightning_dpx.slices.shares import Weigher
from lightning_dpx.supervision import job
from lightning_dpx.sync import report as step_report
from lightning_dpx.sync.logs import Log, LogKey
from lightning_dpx.sync.report import MicroBatchReport, Report

_WARM_UP = 10


class _MirrorTeam:
    """In the place of gloo: every member sends what this rank does."""

    sent_bytes = 0

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: object) -> None:
        self._size = size

    def size(self) -> int:
        return self._size

    def alltoall_base(self, inbox: Tensor, outbox: Tensor, *_: object) -> "_MirrorTeam":
        inbox.copy_(outbox)
        _MirrorTeam.sent_bytes += outbox.nbytes
        return self

    def is_completed(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class _CountingStore:
    requests = 0

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        _CountingStore.requests += 1
        return getattr(self._store, name)


def _report_seconds(logs: int) -> float:
    """One step's control traffic alone: from reading the loss and the logs to their values over all ranks."""
    rank = current_rank()
    keys = (
        LogKey(True, "training_step", f"value {n}", None, False, True, True, False, "mean", True, None)
        for n in range(logs)
    )
    logged = [Log(key, torch.rand(()), None, False) for key in keys]
    loss = torch.rand(())
    weigh = partial(Weigher(Notes(speaks=False)), step=0)
    began = time.perf_counter()
    report = SliceReport(rank, rank.group.size, weigh)
    report.add(MicroBatchReport(1, loss, [("size", 1)], logged))
    report.send("a step")
    assert len(report.outcome().logs()) == logs
    return time.perf_counter() - began


class _Clock:
    """Adds up the time within the functions that it has timed."""

    seconds = 0.0

    def timed(self, function: Callable[..., object]) -> Callable[..., object]:
        def with_clock(*args: object, **kwargs: object) -> object:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - began
            return result

        return with_clock


class _Logging(pl.LightningModule):
    def __init__(self, logs: int, pause: float) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 1)
        self.logs = logs
        self.pause = pause
        self.clock = _Clock()
        self.marks: list[tuple[float, float, int]] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.marks.append((time.perf_counter(), self.clock.seconds, _MirrorTeam.sent_bytes))
        if self.pause:
            time.sleep(self.pause)
        loss = self.layer(batch[0]).square().mean()
        self.log_dict({f"value {number}": loss.detach() + number for number in range(self.logs)})
        return loss

    def on_train_end(self) -> None:
        self.ended = time.perf_counter()
        self.report_seconds = statistics.median(_report_seconds(self.logs) for _ in range(300))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0)


class Costs(NamedTuple):
    control_ms: float  # Back to back.
    control_in_step_ms: float  # The same work, within a training step.
    step_ms: float
    control_bytes: float
    requests: int  # Of the watchdog, in the whole fit.
    seconds: float


def costs(ranks: int, logs: int, steps: int, pause: float = 0) -> Costs:
    """Call it in a process of its own."""
    model = _Logging(logs, pause)
    timed = model.clock.timed
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    watchdog = job.Watchdog
    with ExitStack() as stack:
        for owner, name, replacement in (
            (dist, "new_group", lambda **_: dist.group.WORLD),
            (dist, "ProcessGroupGloo", _MirrorTeam),
            (job, "Watchdog", lambda store, *rest: watchdog(_CountingStore(store), *rest)),
            (Report, "send", timed(Report.send)),
            (Report, "outcome", timed(Report.outcome)),
            (step_report, "reduce_logs", timed(step_report.reduce_logs)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        data = DataLoader(TensorDataset(torch.ones(1, 4).expand(ranks * steps, 4)), batch_size=ranks)
        trainer = pl.Trainer(strategy=DPXDDPStrategy(), accelerator="cpu", num_nodes=ranks, max_epochs=1, **QUIET)
        trainer.fit(model, data)

    marks = model.marks[_WARM_UP if steps > 2 * _WARM_UP else 0 :]
    step, control, sent = (statistics.median(b - a for a, b in pairwise(own)) for own in zip(*marks))
    seconds = model.ended - model.marks[0][0]
    return Costs(1e3 * model.report_seconds, 1e3 * control, 1e3 * step, sent, _CountingStore.requests, seconds)


def study(rounds: int) -> None:
    cases: dict[tuple[int, int], list[Costs]] = {(ranks, logs): [] for logs in (5, 20) for ranks in (8, 128, 1024)}
    for _ in range(rounds):
        for case, results in cases.items():
            results += measure(partial(costs, *case, steps=300), 1)
    print(
        "\n| ranks | logs | control alone, ms | within a step, ms | the whole step, ms | bytes sent |\n"
        + "|---" * 6
        + "|"
    )
    for (ranks, logs), results in cases.items():
        alone, within, step, sent, *_ = map(statistics.median, zip(*results))
        print(f"| {ranks} | {logs} | {alone:.2f} | {within:.2f} | {step:.1f} | {sent:.0f} |", flush=True)
    for pause, steps in ((0.1, 100), (15, 2)):
        (result,) = measure(partial(costs, 1024, 20, steps, pause), 1)
        print(f"With steps of {pause} s, a rank made {result.requests} store requests in {result.seconds:.0f} s.")
