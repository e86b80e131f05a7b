"""Runs with batches of a row or two, and a record of which process has run which batch."""

import os
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from toys import PlainSGD, assert_close, loader, report, trainer


def note(stage, module, batch_idx):
    """A file is the one place that a step can write to without changing state."""
    with open(f"ran-{os.getpid()}", "a") as file:
        print(stage, module.current_epoch, batch_idx, file=file)


class Small(PlainSGD):
    """It has dropout, and keeps nothing. `extra` adds to its training step, and `extra_in_validation` to the other."""

    def __init__(self, middle=None):
        super().__init__(middle or nn.Dropout(0.3))

    def extra(self, batch, batch_idx):
        return 1

    def extra_in_validation(self, batch, batch_idx):
        pass

    def training_step(self, batch, batch_idx):
        note("train", self, batch_idx)
        loss = self.loss(batch) * self.extra(batch, batch_idx)
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        note("val", self, batch_idx)
        self.extra_in_validation(batch, batch_idx)
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("val", loss, on_step=True, on_epoch=True)
        return loss

    test_step = validation_step

    def kept(self):
        """What has to be alike on any device count, beside weights and logs."""
        return self.seen


def model_with(base=Small, **members):
    return type("Model", (base,), members)


class Rows(pl.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    @pl.utilities.rank_zero_only
    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))


def ones(count=24):
    return loader(count, 1, shuffle=True)


def fit(kind, devices, model=Small, data=ones, val=None, callbacks=list, options=None, ckpt_path=None, **settings):
    """Rank 0's report, with how often each batch has run in all, and how many batches each process has run."""

    def run():
        logger, module = Rows(), model()
        own = {"accumulate_grad_batches": 6, "log_every_n_steps": 1, "logger": logger, **settings}
        fitted = trainer(kind, devices, {"seed": 0, **(options or {})}, callbacks=callbacks(), **own)
        fitted.fit(module, data(), val and val(), ckpt_path=ckpt_path)
        return report(fitted, module) | {"rows": logger.rows, "kept": module.kept(), "pid": os.getpid()}

    first, *others = reports = on_ranks(run, devices if kind == "ddp" else 1)
    for other in others:
        assert_close([other["weights"], other["kept"]], [first["weights"], first["kept"]], tolerance=0)
    files = [Path(f"ran-{each['pid']}") for each in reports]
    lines = [file.read_text().splitlines() if file.exists() else [] for file in files]
    return first | {"runs": Counter(line for own in lines for line in own), "by_rank": lines}


def assert_same_run(run, expected):
    for key in ("steps", "weights", "metrics", "rows", "kept"):
        assert_close(run[key], expected[key])


def same_run(kind, devices, **setup):
    run = fit(kind, devices, **setup)
    assert_same_run(run, fit(kind, 1, **setup))
    return run


def dealt(run, stage="train", epoch=1):
    """The batches of an epoch that have run once in the whole job."""
    counts = {int(line.split()[2]): count for line, count in run["runs"].items() if line.startswith(f"{stage} {epoch}")}
    return sorted(index for index, count in counts.items() if count == 1)


def plan_of(run, name="train"):
    return next(each for each in run["plan"].loaders if each.name == name)
