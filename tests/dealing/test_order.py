"""A step or a hook that changes what a later batch may read keeps its order, whenever that first shows."""

import itertools
import sqlite3

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics as tm
from ranks import assert_all_fail, outcomes
from torch import nn
from torch.utils.data import DataLoader, Dataset
from toys import loader, rows, trainer

from dealing.runs import Small, dealt, fit, model_with, ones, plan_of, same_run

CALLS = 0


class Stateful(Small):
    """Each method changes one kind of state, and returns a factor for the loss that depends on it."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.count = 0
        self.register_buffer("average", torch.zeros((), dtype=torch.float64))
        self.array = np.zeros(1)
        self.table = {"inner": [0.0]}
        self.cycle = itertools.cycle([1.0, 2.0, 3.0])
        self.generator = torch.Generator().manual_seed(0)
        self.mean = tm.MeanMetric()
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table calls (x)")

    def counter(self, x):
        self.count += 1
        return self.count

    def buffer(self, x):
        return self.average.lerp_(x.mean(), 0.5).clone()

    def data_of_a_buffer(self, x):
        self.average.data.add_(x.mean())
        return self.average.clone()

    def list_that_is_read(self, x):
        self.seen.append(float(x.sum()))
        return len(self.seen)

    def item(self, x):
        self.table["inner"][0] += 1
        return self.table["inner"][0]

    def numpy(self, x):
        self.array += 1
        return self.array[0]

    def iterator(self, x):
        return next(self.cycle)

    def compiled_object(self, x):
        return self.database.execute("insert into calls values (1)").lastrowid

    def own_generator(self, x):
        return torch.rand((), generator=self.generator)

    def class_attribute(self, x):
        Stateful.calls += 1
        return self.calls

    def global_variable(self, x):
        global CALLS
        CALLS += 1
        return CALLS

    def computed_metric(self, x):
        self.mean.update(x)
        return self.mean.compute()

    def state_of_a_metric(self, x):
        self.mean.update(x)
        return self.mean.weight.clone()

    def logged_value(self, x):
        return float(self.trainer.callback_metrics.get("loss", 1))

    def learning_rate(self, x):
        self.optimizers().param_groups[0]["lr"] *= 0.9
        return 1

    def rank(self, x):
        if self.trainer.is_global_zero:
            self.logger.log_metrics({"direct": float(self.global_step)})
        return 1


KINDS = [name for name, value in vars(Stateful).items() if callable(value) and name != "__init__"]


def test_state_that_first_changes_within_a_dealt_window_gives_the_run_of_one_device():
    """Each kind shows in two batches of a window of its own, which follows windows that were dealt."""

    def extra(self, batch, batch_idx):
        window, place = divmod(batch_idx, 48)
        return 1 + 0.1 * getattr(self, KINDS[window])(batch[0]) if place in (43, 44) else 1

    model = model_with(Stateful, extra=extra)
    run = same_run("ddp", 2, model=model, data=lambda: ones(48 * len(KINDS)), max_epochs=1)
    assert set(dealt(run, epoch=0)) >= {48 * window + 41 for window in range(len(KINDS))}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("counter", "the step or a hook changes self.count, which a later batch may read"),
        ("data_of_a_buffer", "the step or a hook changes self.average"),
        ("list_that_is_read", "the step uses self.seen (test_order.py:"),
        ("rank", "the step asks for its rank (test_order.py:"),
    ],
)
def test_the_plan_says_why_a_window_keeps_its_order(kind, cause, capfd):
    model = model_with(Stateful, extra=lambda self, batch, _: 1 + 0.01 * getattr(self, kind)(batch[0]))
    run = same_run("ddp", 2, model=model)
    assert dealt(run) == []
    assert plan_of(run).verdict == "sliced" and cause in plan_of(run).reason
    assert capfd.readouterr().out.count("training runs its small batches in order") == 1


def test_a_weight_that_each_step_changes_keeps_the_order():
    def extra(self, batch, batch_idx):
        self.branch.weight.data.mul_(0.9)
        return self.branch.weight.detach().sum()

    assert "self.branch.weight" in plan_of(same_run("ddp", 2, model=model_with(extra=extra))).reason


def test_a_weight_that_is_first_changed_within_a_dealt_window_is_an_error():
    def extra(self, batch, batch_idx):
        if batch_idx == 15:
            self.branch.weight.data.mul_(0.9)
        return 1

    results = outcomes(lambda: trainer("ddp", 2, accumulate_grad_batches=6).fit(model_with(extra=extra)(), ones()), 2)
    assert_all_fail(results, "self.branch.weight", "deal_batches=False")


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_batch_end"])
@pytest.mark.parametrize("kind", ["ddp", "dp"])
def test_a_hook_that_first_changes_state_within_a_dealt_window(kind, hook):
    def change(self, batch_idx):
        if batch_idx == 14:
            self.count += 1
            self.average += 1

    hooks = {
        "on_train_batch_start": lambda self, batch, batch_idx: change(self, batch_idx),
        "on_train_batch_end": lambda self, outputs, batch, batch_idx: change(self, batch_idx),
    }
    model = model_with(Stateful, extra=lambda self, *_: 1 + self.count + self.average.clone(), **{hook: hooks[hook]})
    assert set(dealt(same_run(kind, 2, model=model))) >= set(range(12))


class Scaled(Dataset):
    def __init__(self):
        self.rows, self.scale = rows(24), 1

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x, *others = self.rows[index]
        return x * self.scale, *others


def test_batches_that_were_loaded_ahead_follow_a_hook_that_changes_the_dataset():
    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.train_dataloader.dataset.scale += batch_idx == 14

    same_run("ddp", 2, model=model_with(on_train_batch_end=on_train_batch_end), data=lambda: DataLoader(Scaled(), 1))


class Average(pl.Callback):
    """It changes state only where the optimizer has stepped."""

    step = 0

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            module.average.lerp_(module.body[0].weight.detach().mean(), 0.5)


def test_state_that_changes_between_windows_does_not_prevent_dealing():
    model = model_with(Stateful, extra=lambda self, *_: 1 + self.average)
    assert dealt(same_run("ddp", 2, model=model, callbacks=lambda: [Average()])) == list(range(24))


OBSTACLES = {
    "on_after_backward": {"on_after_backward": lambda self: self.body[0].weight.grad.mul_(0.9)},
    "on_train_batch_start uses the batch": {"on_train_batch_start": lambda self, batch, _: batch[0].mul_(2).ndim},
    "uses the gradients": {"extra": lambda self, *_: self.zero_grad() or 1},
    "a hook on its gradient": {"on_fit_start": lambda self: self.body[0].weight.register_hook(torch.tanh)},
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_code_that_needs_each_batch_in_its_place_is_named(cause):
    run = same_run("ddp", 2, model=model_with(**OBSTACLES[cause]), max_epochs=1)
    assert dealt(run, epoch=0) == []
    assert cause in plan_of(run).reason


def test_norms_that_read_their_running_statistics_keep_the_order():
    def model():
        return Small(nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2, momentum=None), nn.Flatten()))

    assert "num_batches_tracked" in plan_of(same_run("ddp", 2, model=model)).reason


@pytest.mark.parametrize(("kind", "devices"), [("ddp", 2), ("ddp", 3), ("dp", 2)])
def test_lists_in_validation_hold_every_row_once_and_in_order(kind, devices):
    class Model(Small):
        def on_validation_epoch_start(self):
            self.outputs = {"logits": [], "rows": []}

        def extra_in_validation(self, batch, batch_idx):
            self.outputs["logits"].append({"value": self(batch[0])})
            self.outputs["rows"] += batch[2].tolist()
            if batch_idx == 0 and self.global_rank == 0:
                self.logger.log_metrics({"first": 1.0})

        def kept(self):
            return self.outputs

    run = same_run(kind, devices, model=Model, val=lambda: loader(40, 1))
    assert run["kept"]["rows"] == list(range(40))
    assert len(dealt(run, "val")) > 30


def test_validation_that_counts_by_hand_keeps_its_order():
    def extra_in_validation(self, batch, batch_idx):
        self.count += int(batch[1].sum())

    model = model_with(Stateful, extra_in_validation=extra_in_validation, kept=lambda self: self.count)
    run = fit("ddp", 2, model=model, val=lambda: loader(40, 1))
    assert run["kept"] == 2 * int(rows(40).tensors[1].sum())
