"""An accumulation window's batches are dealt to the devices, and give the run of one device."""

import os
import signal
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from ranks import on_ranks, outcomes
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate
from toys import HAS, Augmented, Stream, assert_close, loader, rows, trainer

from dealing.runs import Small, assert_same_run, dealt, fit, model_with, note, ones, plan_of, same_run
from lightning_dpx import verify
from lightning_dpx.comm.control import ControlGroup
from lightning_dpx.comm.processes import ProcessGroup

ALL = list(range(24))


def test_each_batch_runs_once_and_the_run_is_stock_lightnings():
    setup = {"model": lambda: Small(nn.Identity()), "data": lambda: loader(24, 1), "val": lambda: loader(7, 1)}
    run = fit("ddp", 2, **setup)
    assert dealt(run) == ALL
    assert dealt(run, "val") == list(range(6))  # The last has no other beside it.
    assert [sum(line.startswith("train 1") for line in own) for own in run["by_rank"]] == [12, 12]
    assert plan_of(run).verdict == plan_of(run, "val").verdict == "dealt"
    assert not run["plan"].warnings
    expected = fit("ddp", 1, **setup)
    assert_same_run(run, expected)

    def stock():
        module, fitted = Small(nn.Identity()), trainer("stock", accumulate_grad_batches=6)
        fitted.fit(module, loader(24, 1))
        return module.state_dict()

    assert_close(run["weights"], on_ranks(stock)[0])


class Everything(Small):
    """BatchNorm over a row's own positions, checkpointing, a scheduler, and metrics of each kind."""

    def __init__(self):
        norm = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.3))
        super().__init__(norm)
        self.accuracy = tm.Accuracy("multiclass", num_classes=3)
        self.pearson = tm.PearsonCorrCoef().set_dtype(torch.float64)
        self.group = tm.MetricCollection({name: getattr(tm, name)("multiclass", num_classes=3) for name in GROUPED})
        self.auroc = tm.AUROC("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        note("train", self, batch_idx)
        x, y, _ = batch
        logits = checkpoint(self, x + 0.1 * torch.randn_like(x), use_reentrant=False)
        self.accuracy(logits, y)
        self.pearson.update(logits.flatten(), x[:, :3].flatten())
        self.group.update(logits, y)
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict({"pearson": self.pearson, **self.group}, on_step=False, on_epoch=True)
        self.log("index", float(batch_idx + self.trainer.fit_loop.total_batch_idx + self.trainer.is_last_batch))
        self.log("sum", logits.sum(), on_step=False, on_epoch=True, reduce_fx="sum")
        return None if batch_idx == 7 else F.cross_entropy(logits, y)

    def extra_in_validation(self, batch, batch_idx):
        self.auroc.update(self(batch[0]), batch[1])
        self.log("auroc", self.auroc)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


GROUPED = ("Precision", "Recall")


@pytest.mark.parametrize(("kind", "devices"), [("ddp", 2), ("ddp", 3), ("dp", 2)])
def test_norms_metrics_logs_clipping_and_validation_inside_a_window(kind, devices):
    def callbacks():
        averaging = [pl.callbacks.WeightAveraging()] if HAS["WeightAveraging"] else []
        return [pl.callbacks.LearningRateMonitor("step"), pl.callbacks.Timer("00:01:00:00"), *averaging]

    run = same_run(
        kind,
        devices,
        model=Everything,
        data=partial(ones, 27),
        val=lambda: [loader(6, 1), loader(3, 1)],
        callbacks=callbacks,
        val_check_interval=9,
        gradient_clip_val=0.3,
        enable_progress_bar=True,
        enable_checkpointing=True,
        num_sanity_val_steps=2,
    )
    assert dealt(run) == list(range(27))
    assert {each.verdict for each in run["plan"].loaders} == {"dealt"}


def test_two_rows_keep_four_devices_busy():
    run = same_run("ddp", 4, data=lambda: loader(31, 2, shuffle=True), accumulate_grad_batches=4)
    assert [sum(line.startswith("train 1") for line in own) for own in run["by_rank"]] == [4] * 4


LOADERS = {
    "workers": lambda: DataLoader(Augmented(24), 1, shuffle=True, num_workers=1),
    "a collator": lambda: DataLoader(Augmented(24), 1, shuffle=True, collate_fn=lambda rows: default_collate(rows)),
    "a stream": lambda: DataLoader(Stream(Augmented(24)), 1),
    "finished batches": lambda: DataLoader(list(loader(24, 1)), batch_size=None),
    "a list of batches": lambda: pl.utilities.CombinedLoader(Batches()),
}


class Batches:
    def __iter__(self):
        return iter(loader(24, 1))


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader_is_dealt(name):
    def extra(self, batch, batch_idx):
        return 1 + self.trainer.is_last_batch

    run = same_run("ddp", 2, data=LOADERS[name], val=LOADERS[name], model=model_with(extra=extra))
    assert dealt(run) == dealt(run, "val") == ALL


def test_a_window_takes_one_exchange_of_reports_and_one_of_gradients(monkeypatch):
    calls = []
    for owner, name in ((ControlGroup, "_open"), (ProcessGroup, "start_gradient_sum")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, f=original, n=name: calls.append(n) or f(*args))

    def exchanges(count):
        def run():
            trainer("ddp", 2, accumulate_grad_batches=6, max_epochs=1).fit(Small(), loader(count, 1))
            return calls

        return on_ranks(run, 2)[0]

    short, long = exchanges(24), exchanges(48)
    assert [long.count(name) - short.count(name) for name in ("_open", "start_gradient_sum")] == [4, 4]


def test_long_rows_are_spread_over_the_devices():
    lengths = [40, 2, 40, 2, 40, 2, 40, 2]  # In turn, the first device would get all the long ones.

    def data():
        x, y, _ = rows(40).tensors
        return DataLoader([(x[:length], y[:length]) for length in lengths], 1)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0][0]), batch[1][0])

    run = same_run("ddp", 2, data=data, model=model_with(loss=loss), accumulate_grad_batches=8)
    own = [[lengths[int(line.split()[2])] for line in lines if line.startswith("train 1")] for lines in run["by_rank"]]
    assert list(map(sum, own)) == [84, 84]


def test_hooks_get_each_batch_and_its_outputs_on_all_ranks_in_order():
    class Model(Small):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + torch.rand_like(batch[0]), *batch[1:]]

        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "index": batch.pop()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert len(batch) == 2 and self.trainer.world_size == 1
            self.seen.append((batch_idx, outputs["index"], outputs["loss"], batch[0], torch.rand(())))
            self.log("hook", batch[0].sum(), on_epoch=True)

        def on_before_optimizer_step(self, optimizer):
            self.log("norm", self.body[0].weight.grad.norm())

    assert dealt(same_run("ddp", 2, model=Model)) == ALL


def test_a_nan_that_is_skipped_spoils_no_other_batch():
    model = model_with(extra=lambda self, batch, batch_idx: float("nan") if batch_idx == 8 else 1)
    run = same_run("ddp", 2, model=model, options={"on_nonfinite": "skip"})
    assert run["weights"]["body.0.weight"].isfinite().all()
    assert set(dealt(run)) >= {*range(6), *range(14, 24)}


class Stopping(pl.Callback):
    def __init__(self, how):
        self.how = how

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) != (0, 14):
            return
        if self.how == "stop":
            trainer.should_stop = True
        else:
            trainer.save_checkpoint("within.ckpt")

    def on_train_end(self, trainer, module):
        if self.how == "stop":
            trainer.save_checkpoint("within.ckpt")


@pytest.mark.parametrize("how", ["save", "stop"])
def test_a_checkpoint_from_within_a_window_resumes_on_another_device_count(how):
    expected = fit("ddp", 1, model=Everything)
    run = fit("ddp", 2, model=Everything, callbacks=lambda: [Stopping(how)])
    if how == "save":
        assert_same_run(run, expected)
    resumed = fit("ddp", 3, model=Everything, ckpt_path="within.ckpt")
    assert_close(resumed["weights"], expected["weights"])
    assert_close(resumed["metrics"], expected["metrics"])


def test_an_epoch_that_a_hook_ends_early_keeps_only_its_own_gradients():
    model = model_with(on_train_batch_start=lambda self, batch, batch_idx: -1 if batch_idx == 15 else None)
    assert set(dealt(same_run("ddp", 2, model=model))) >= set(range(6, 12))


def test_sigterm_saves_at_the_end_of_the_window():
    def extra(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == (0, 13):
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    def run():
        trainer("ddp", 2, {"seed": 0}, accumulate_grad_batches=6).fit(model_with(extra=extra)(), ones())

    assert [each.status for each in outcomes(run, 2)] == [143, 143]
    assert torch.load("sigterm.ckpt", weights_only=False)["global_step"] == 3
    assert_close(fit("ddp", 3, ckpt_path="sigterm.ckpt")["weights"], fit("ddp", 1)["weights"])


def test_an_error_in_a_dealt_batch_is_raised_on_all_ranks():
    def run():
        model = model_with(extra=lambda self, batch, batch_idx: 1 / (batch_idx - 15))
        trainer("ddp", 2, accumulate_grad_batches=6).fit(model(), ones())

    assert all("ZeroDivisionError" in each.error for each in outcomes(run, 2))


def test_deal_batches_false_keeps_the_order():
    run = same_run("ddp", 2, options={"deal_batches": False}, val=lambda: loader(6, 1))
    assert dealt(run) == dealt(run, "val") == []
    assert "leaves 1 of 2 devices idle" in run["plan"].warnings[0]


def test_verify_deals_too():
    result = verify(Everything(), loader(30, 1), val_data=loader(12, 1), trainer={"accumulate_grad_batches": 4})
    assert result, result
    assert "Small batches were dealt to the devices in training and validation." in str(result)
