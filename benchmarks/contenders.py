"""The ways to train a workload. All use AdamW, and all but the limit log three synced values a step."""

import gc
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from workloads import Workload

from lightning_dpx.data.small_batches import collate_for_sending

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass
class Race:
    """One contender's run, in one of its processes."""

    workload: Workload
    accelerator: str
    ranks: int
    dataset_factor: int = 1

    def __post_init__(self) -> None:
        self.rank = int(os.environ["LOCAL_RANK"])
        self.total = self.workload.warm_up + self.workload.steps + 1
        self.times: dict[int, float] = {}
        torch.manual_seed(0)
        self.dataset = self.workload.dataset(self.workload.samples * self.dataset_factor)
        self.model = self.workload.model()
        self.device = torch.device("cpu") if self.accelerator == "cpu" else torch.device("cuda", self.rank)

    def loader(self, *, sliced: bool, tuned: bool = False, **options: Any) -> DataLoader:
        size = self.workload.batch // self.ranks if sliced else self.workload.batch
        workers = self.workload.tuned_workers if tuned else self.workload.usual_workers
        pinned = self.accelerator != "cpu"
        shuffle = "sampler" not in options
        return DataLoader(self.dataset, size, shuffle, num_workers=workers, pin_memory=pinned, **options)

    def tick(self, step: int) -> None:
        if step in (self.workload.warm_up, self.total - 1):
            if self.accelerator != "cpu":
                torch.cuda.synchronize(self.device)
            self.times.setdefault(step, time.perf_counter())

    @property
    def steps_per_second(self) -> float:
        return self.workload.steps / (self.times[self.total - 1] - self.times[self.workload.warm_up])


def measures(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": F.cross_entropy(logits, labels), "accuracy": accuracy, "logit": logits.detach().mean()}


class Module(pl.LightningModule):
    def __init__(self, race: Race, fused: bool | None) -> None:
        super().__init__()
        self.model = race.model
        self.tick = race.tick
        self.fused = fused

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        self.tick(batch_idx)
        values = measures(self.model(batch[0]), batch[1])
        self.log_dict(values, sync_dist=True)
        return values["loss"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=self.fused)


def _fit(race: Race, strategy: Any, loader: DataLoader, *, fused: bool | None = None) -> None:
    trainer = pl.Trainer(
        strategy=strategy, accelerator=race.accelerator, devices=race.ranks, max_steps=race.total, **QUIET
    )
    trainer.fit(Module(race, fused), loader)


def stock(race: Race) -> None:
    _fit(race, "ddp" if race.ranks > 1 else "auto", race.loader(sliced=True))


def tuned(race: Race) -> None:
    """Stock Lightning with the settings that dpx chooses by itself: bucket views, fused AdamW and measured workers."""
    strategy = DDPStrategy(gradient_as_bucket_view=True) if race.ranks > 1 else "auto"
    _fit(race, strategy, race.loader(sliced=True, tuned=True), fused=True)


def dpx(strategy: str, race: Race, **options: Any) -> None:
    """The strategy's class is found by its name, since ``from_checkout`` may have imported another one."""
    make = getattr(importlib.import_module("lightning_dpx"), strategy)
    workers = race.workload.tuned_workers if race.workload.usual_workers else None
    _fit(race, make(num_workers=workers, **options), race.loader(sliced=False))


def dpx_ddp(race: Race, **options: Any) -> None:
    dpx("DPXDDPStrategy", race, **options)


def dpx_dp(race: Race) -> None:
    torch.set_num_threads(race.ranks)  # Its one process gets what the others' ranks have together.
    dpx("DPXDataParallelStrategy", race)


def from_checkout(root: str, contender: Callable[[Race], None], race: Race) -> None:
    """Run a dpx contender with the package of another source tree. Call it in a process of its own."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning_dpx"]:
        del sys.modules[name]
    sys.path.insert(0, root)
    assert importlib.import_module("lightning_dpx").__path__ == [os.path.join(root, "lightning_dpx")]
    gc.collect()  # As the parent did after its own imports.
    contender(race)


def _loop(
    race: Race,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Iterable[list[Tensor]],
    backward: Callable[[Tensor], None] = Tensor.backward,
    reduce: Callable[[Tensor], object] = lambda value: None,
) -> None:
    for step, (inputs, labels) in zip(range(race.total), batches):
        race.tick(step)
        values = measures(model(inputs.to(race.device, non_blocking=True)), labels.to(race.device, non_blocking=True))
        optimizer.zero_grad()
        backward(values["loss"])
        optimizer.step()
        for value in values.values():
            reduce(value.detach().clone())


def hand_written(race: Race) -> None:
    if race.accelerator != "cpu":
        torch.cuda.set_device(race.device)
    dist.init_process_group("gloo" if race.accelerator == "cpu" else "nccl")
    model = nn.parallel.DistributedDataParallel(race.model.to(race.device))
    batches = race.loader(sliced=True, sampler=DistributedSampler(race.dataset))
    _loop(race, model, torch.optim.AdamW(model.parameters()), batches, reduce=dist.all_reduce)


def accelerate(race: Race) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=race.accelerator == "cpu")
    assert accelerator.num_processes == race.ranks
    prepared = accelerator.prepare(race.model, torch.optim.AdamW(race.model.parameters()), race.loader(sliced=True))
    _loop(race, *prepared, backward=accelerator.backward, reduce=partial(accelerator.reduce, reduction="mean"))


def limit(race: Race) -> None:
    """No Trainer, no communication and no cycle collector.

    Its workers are as many as dpx's, and hand over their batches as cheaply.
    """
    gc.disable()
    model = race.model.to(race.device)
    batches = race.loader(sliced=True, tuned=True, collate_fn=partial(collate_for_sending, default_collate))
    _loop(race, model, torch.optim.AdamW(model.parameters(), fused=True), batches)


CONTENDERS: dict[str, Callable[[Race], None]] = {
    "stock": stock,
    "tuned": tuned,
    "hand-written": hand_written,
    "Accelerate": accelerate,
    "dpx_ddp": dpx_ddp,
    "dpx_ddp, per-device BatchNorm": partial(dpx_ddp, batch_norm="per_device"),
    "dpx_ddp, slices": partial(dpx_ddp, view="slice"),
    "dpx_dp": dpx_dp,
    "limit": limit,
}
if find_spec("accelerate") is None:
    del CONTENDERS["Accelerate"]
