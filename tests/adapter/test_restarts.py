"""The one-line restartable job ends as the unbroken run, with Lightning's own callbacks and at any moment."""

import os
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LambdaCallback, ModelCheckpoint
from ranks import on_ranks, outcomes
from restarts import Scenario, assert_ends_as_unbroken, draw
from supervision.test_faults import at_step, terminate
from torch.utils.data import DataLoader
from toys import HAS, PlainSGD, assert_close, assert_same, attempt, fit, loader, require, trainer

from adapter.test_resume import saving
from lightning_dpx import DPXWarning, latest_checkpoint

EVERY_STEP = {"every_n_train_steps": 1}
ON_ERROR = {"save_on_exception": True}
CASES = {
    "averaging, SIGTERM in validation": Scenario(["ema"], ON_ERROR, hook="on_validation_batch_end", moment=0.45),
    "averaging, an error in validation": Scenario(
        ["ema"], ON_ERROR, stop="raise", hook="on_validation_batch_end", moment=0.45
    ),
    "averaging, SIGTERM in the last step": Scenario(["ema"], moment=1),
    "averaging, SIGTERM at max_steps": Scenario(["average by epoch"], settings={"max_steps": 7}, moment=1),
    "averaging, finished": Scenario(["ema"], stop="none"),
    "averaging, finished at max_steps": Scenario(["average by epoch"], {}, {"max_steps": 7}, stop="none"),
    "averaging, SIGTERM after the end": Scenario(["ema"], hook="on_train_end"),
    "fine-tuning, in the epoch of unfreezing": Scenario(["finetuning"], moment=0.5),
    "fine-tuning, later": Scenario(["finetuning"], moment=0.8),
    "fine-tuning, an error in an epoch's first batch": Scenario(
        ["finetuning"], {"save_on_exception": True, "every_n_epochs": 5}, stop="raise", moment=0.75
    ),
    "SWA, in its BatchNorm epoch": Scenario(["swa"], scheduler="epoch", moment=0.87),
    "SWA, in its last step": Scenario(["swa"], scheduler="epoch", hook="on_train_epoch_end", moment=1),
    "SWA, with no validation to clear the gradients": Scenario(
        ["swa"], {}, {"limit_val_batches": 0}, "epoch", moment=0.87
    ),
    "pruning": Scenario(["pruning"], after=("dp", 2)),
    "a lottery ticket": Scenario(["lottery"]),
    "the rate finder": Scenario(["rate finder"]),
    "the module's own average": Scenario([], EVERY_STEP, stop="kill", before=("ddp", 1), after=("ddp", 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stopped_job_ends_as_the_unbroken_one(tmp_path, name):
    unbroken, restarted = assert_ends_as_unbroken(CASES[name], tmp_path)
    assert restarted["warnings"] == []
    assert restarted["batches"] < unbroken["batches"] * (2 if CASES[name].after[0] == "dp" else 1)


@pytest.mark.parametrize("settings", [{}, {"val_check_interval": 2}], ids=["at an epoch's end", "in mid-epoch"])
def test_an_early_stopped_job_takes_no_further_step(tmp_path, settings):
    scenario = Scenario(
        ["early stopping", *["ema"] * HAS["WeightAveraging"]], {}, {"max_epochs": 9, **settings}, stop="none"
    )
    unbroken, restarted = assert_ends_as_unbroken(scenario, tmp_path)
    assert unbroken["steps"] < 36
    assert restarted["batches"] == 0


@pytest.mark.parametrize("seed", range(8))
def test_drawn_settings_callbacks_stops_and_device_counts(tmp_path, seed):
    assert_ends_as_unbroken(draw(seed), tmp_path)


def test_a_stop_that_the_user_asked_for_does_not_outlast_the_job(tmp_path):
    def callbacks():
        stop = LambdaCallback(on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", True))
        return [stop, ModelCheckpoint(tmp_path)]

    assert fit("ddp", 2, callbacks=callbacks, enable_checkpointing=True)["steps"] == 1
    assert_same(fit("ddp", 1, ckpt_path=latest_checkpoint(tmp_path)), fit("ddp", 1))


class Swapping(PlainSGD):
    """Validates with other weights than it trains."""

    def on_validation_start(self):
        self.body[0].weight.data.mul_(2)

    def on_validation_end(self):
        self.body[0].weight.data.div_(2)


def test_sigterm_waits_for_the_end_of_a_validation_that_has_swapped_the_weights(tmp_path):
    setup = {"model": Swapping, "val": lambda: loader(12, 4), "default_root_dir": tmp_path}
    stopped = attempt("ddp", 2, **setup, callbacks=at_step(2, 1, terminate, "on_validation_batch_start"))
    assert {result.status for result in stopped} == {143}
    assert_same(fit("ddp", 1, **setup, ckpt_path=latest_checkpoint(tmp_path)), fit("ddp", 1, **setup))


@pytest.mark.parametrize("hook", ["on_validation_batch_start", "on_train_batch_end"])
def test_a_checkpoint_that_a_failure_left_half_done_is_passed_over_or_said(tmp_path, hook):
    require("save_on_exception")

    def callbacks():
        return [*at_step(4, 0, lambda: 1 / 0, hook)(), ModelCheckpoint(tmp_path, "{step}", save_on_exception=True)]

    setup = {"model": Swapping, "val": loader, "max_epochs": 3}
    attempt("ddp", 1, **setup, callbacks=callbacks, enable_checkpointing=True)
    with pytest.warns(DPXWarning, match=r"step=4\.ckpt: a failure left its step half done"):
        assert latest_checkpoint(tmp_path) == str(tmp_path / "step=2.ckpt")
    assert "half-way" in fit("ddp", 1, **setup, ckpt_path=tmp_path / "step=4.ckpt")["warnings"][0]


class Halving(PlainSGD):
    """Halves its rate after each validation, and notes the checkpoint that Lightning has just saved."""

    def on_validation_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2
        if saver := self.trainer.checkpoint_callback:
            self.seen.append(os.path.basename(saver.best_model_path))


def test_a_resume_has_what_the_module_did_at_the_end_of_validation(tmp_path):
    setup = {"model": Halving, "val": loader, "val_check_interval": 1}
    saver = [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)]
    unbroken = fit("ddp", 2, **setup, callbacks=lambda: saver, enable_checkpointing=True)
    assert unbroken["seen"][1::2] == [f"step={step}.ckpt" for step in (1, 2, 3, 4)]
    for step in (1, 2):
        resumed = fit("ddp", 1, **setup, ckpt_path=tmp_path / f"step={step}.ckpt")
        assert_same(resumed, unbroken)
        assert resumed["warnings"] == []


def test_a_checkpoint_that_the_end_of_validation_never_completed_says_so(tmp_path):
    class Failing(PlainSGD):
        def on_validation_end(self):
            raise ValueError("stopped")

    setup = {"val": loader, "val_check_interval": 1}
    saver = [ModelCheckpoint(tmp_path, save_on_train_epoch_end=False)]
    attempt("ddp", 1, model=Failing, **setup, callbacks=lambda: saver, enable_checkpointing=True)
    assert "half-way" in fit("ddp", 1, **setup, ckpt_path=latest_checkpoint(tmp_path))["warnings"][0]


def test_a_gradient_that_waits_between_epochs_counts(tmp_path):
    class Manual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.manual_backward((self.w * batch).mean())
            if batch_idx == 1:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    setup = {"model": Manual, "data": lambda: DataLoader(torch.tensor([1.0, 1, 10, 10, 100, 100]), 2)}
    fit("ddp", 2, **setup, **saving(tmp_path), max_epochs=1)
    assert fit("ddp", 2, **setup, ckpt_path=latest_checkpoint(tmp_path))["weights"]["w"] == -122


def test_a_gradient_that_is_kept_after_its_step_counts(tmp_path):
    class Keeping(PlainSGD):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.loss(batch))
            self.optimizers().step()

    unbroken = fit("ddp", 2, model=Keeping, **saving(tmp_path, every_n_train_steps=3))
    assert_same(fit("ddp", 3, model=Keeping, ckpt_path=latest_checkpoint(tmp_path)), unbroken)


def test_the_batch_size_finder_does_not_search_again(tmp_path):
    class Sized(PlainSGD):
        batch_size = 2
        validation_step = None

        def train_dataloader(self):
            return loader(20, self.batch_size)

    def job(folder, stop):
        def kill(trainer, *_):
            if trainer.global_step == stop:
                os.kill(os.getpid(), signal.SIGKILL)

        callbacks = [BatchSizeFinder(max_trials=2), LambdaCallback(on_train_batch_start=kill)]
        callbacks.append(ModelCheckpoint(folder, every_n_train_steps=1))
        model, fitted = Sized(), trainer("ddp", 1, callbacks=callbacks, enable_checkpointing=True)
        fitted.fit(model, ckpt_path=latest_checkpoint(folder))
        return model.batch_size, fitted.global_step, dict(model.state_dict())

    assert outcomes(lambda: job(tmp_path / "broken", 3))[0].status == -9
    assert_close(on_ranks(lambda: job(tmp_path / "broken", None)), on_ranks(lambda: job(tmp_path / "whole", None)))
