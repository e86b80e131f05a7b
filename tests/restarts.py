"""The one-line restartable job, with drawn settings and callbacks, stopped at a drawn moment and started again."""

import os
import random
import signal
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch import callbacks as C
from ranks import outcomes, succeeded
from torch import nn
from torch.utils.data import DataLoader
from toys import Augmented, PlainSGD, Stream, assert_close, loader, require, trainer

from lightning_dpx import latest_checkpoint

HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


class Job(PlainSGD):
    """A backbone with BatchNorm, a schedule, and a moving average of its own."""

    def __init__(self, scheduler="step"):
        super().__init__(nn.BatchNorm1d(6))
        self.scheduler, self.lr, self.batch_size = scheduler, 0.05, 5
        self.register_buffer("average", torch.zeros(3, dtype=torch.float64))

    @property
    def backbone(self):
        return self.body[:2]

    def on_train_batch_end(self, *_):
        if not self.trainer.fit_loop._should_accumulate():
            self.average.lerp_(self.body[3].bias.detach(), 0.3)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.5)
        schedulers = torch.optim.lr_scheduler
        if self.scheduler == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.05)
            return [optimizer], [{"scheduler": plateau, "monitor": "val", "strict": False}]
        return [optimizer], [{"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": self.scheduler}]


def pruning(**options):
    return C.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2, **options)


def average_by_epoch():
    callback = C.WeightAveraging()
    callback.should_update = lambda step_idx=None, epoch_idx=None: epoch_idx is not None
    return callback


# Callbacks that replace or rearrange the weights do not go together, under stock Lightning either.
ON_WEIGHTS = {
    "ema": lambda: C.EMAWeightAveraging(decay=0.6),
    "average by epoch": average_by_epoch,
    "swa": lambda: C.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=2),
    "finetuning": lambda: C.BackboneFinetuning(1, lambda _: 1.5, train_bn=False),
    "pruning": lambda: pruning(use_lottery_ticket_hypothesis=False),
    "lottery": lambda: pruning(make_pruning_permanent=False, use_global_unstructured=False),
    "pruning after validation": lambda: pruning(prune_on_train_epoch_end=False, use_lottery_ticket_hypothesis=False),
}
OTHERS = {
    "early stopping": lambda: C.EarlyStopping("val", patience=1, min_delta=0.05, strict=False),
    "accumulation": lambda: C.GradientAccumulationScheduler({1: 2, 2: 3}),
    "rate finder": lambda: C.LearningRateFinder(1e-3, 0.1, 14),
    "timer": lambda: C.Timer("00:01:00:00"),
    "spikes": lambda: C.SpikeDetection(rtol=100.0),
}
SAVERS = [
    {},
    {"every_n_train_steps": 1},
    {"every_n_train_steps": 3, "save_last": True},
    {"save_on_train_epoch_end": False},
    {"every_n_train_steps": 2, "save_on_exception": True},
    {"save_on_exception": True},
]
SETTINGS = [
    {"accumulate_grad_batches": 3},
    {"val_check_interval": 2},
    {"check_val_every_n_epoch": 2},
    {"max_steps": 7},
    {"max_steps": 8},
    {"min_epochs": 2},
    {"limit_train_batches": 3},
    {"num_sanity_val_steps": 1},
    {"gradient_clip_val": 0.3},
]


@dataclass
class Scenario:
    callbacks: list = field(default_factory=list)
    saver: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    scheduler: str = "step"
    stream: bool = False
    stop: str = "sigterm"  # Or "raise", "kill" or "none".
    hook: str = "on_train_batch_start"
    moment: float = 0.5  # How far through that hook's calls.
    before: tuple = ("ddp", 2)
    after: tuple = ("ddp", 1)


def draw(seed):
    dice = random.Random(seed)
    callbacks = [dice.choice([*ON_WEIGHTS, None]), *dice.sample(list(OTHERS), dice.randint(0, 2))]
    settings = {name: value for each in dice.sample(SETTINGS, dice.randint(0, 3)) for name, value in each.items()}
    if "accumulation" in callbacks:
        settings.pop("accumulate_grad_batches", None)
    return Scenario(
        callbacks=[name for name in callbacks if name],
        saver=dice.choice(SAVERS),
        settings=settings,
        scheduler=dice.choice(["step", "epoch", "plateau"]),
        stream="swa" not in callbacks and dice.random() < 0.25,
        stop=dice.choice(["sigterm", "sigterm", "sigterm", "raise", "raise", "kill", "none"]),
        hook=dice.choice(HOOKS),
        moment=dice.choice([dice.random(), dice.random(), 1.0]),
        before=(dice.choice(["ddp", "ddp", "dp"]), dice.randint(1, 2)),
        after=(dice.choice(["ddp", "ddp", "dp"]), dice.randint(1, 3)),
    )


class Stopper(pl.Callback):
    def __init__(self, scenario, call=None):
        self.calls = 0

        def hook(trainer, *_):
            self.calls += 1
            if self.calls == call and trainer.global_rank == trainer.world_size - 1:
                if scenario.stop == "raise":
                    raise ValueError("stopped")
                os.kill(os.getpid(), signal.SIGTERM if scenario.stop == "sigterm" else signal.SIGKILL)

        setattr(self, scenario.hook, hook)


def start_job(scenario, folder, kind, devices, stop_at=None):
    def job():
        pl.seed_everything(0)
        model, stopper = Job(scenario.scheduler), Stopper(scenario, stop_at)
        callbacks = [stopper, *({**ON_WEIGHTS, **OTHERS}[name]() for name in scenario.callbacks)]
        callbacks.append(C.ModelCheckpoint(folder, **scenario.saver))
        settings = {"max_epochs": 3, "enable_checkpointing": True, "default_root_dir": folder, **scenario.settings}
        data = DataLoader(Stream(Augmented(18)), 5) if scenario.stream else DataLoader(Augmented(18), 5, shuffle=True)
        fitted = trainer(kind, devices, callbacks=callbacks, **settings)
        fitted.fit(model, data, loader(7, 3), ckpt_path=latest_checkpoint(folder))
        return {
            "weights": dict(model.state_dict()),
            "steps": fitted.global_step,
            "batches": len(model.seen),
            "calls": stopper.calls,
        }

    return outcomes(job, devices if kind == "ddp" else 1)


def assert_ends_as_unbroken(scenario, folder):
    """Returns the reports of the unbroken run and of the restarted one."""
    if {"ema", "average by epoch"} & set(scenario.callbacks):
        require("WeightAveraging")
    if "save_on_exception" in scenario.saver:
        require("save_on_exception")
    unbroken = succeeded(start_job(scenario, Path(folder) / "unbroken", "ddp", 1))[0].value
    call = max(1, round(scenario.moment * unbroken["calls"])) if scenario.stop != "none" else None
    stopped = start_job(scenario, Path(folder) / "broken", *scenario.before, call)
    if call is None or not unbroken["calls"]:
        succeeded(stopped)
    else:
        assert stopped[-1].status == {"sigterm": 143, "raise": 1, "kill": -9}[scenario.stop], stopped[-1]
    restarted = succeeded(start_job(scenario, Path(folder) / "broken", *scenario.after))[0]
    if not any("half-way" in warning for warning in restarted.warnings):
        assert restarted.value["steps"] == unbroken["steps"]
        assert_close(restarted.value["weights"], unbroken["weights"])
    return unbroken, {**restarted.value, "warnings": restarted.warnings}
