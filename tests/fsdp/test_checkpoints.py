"""Checkpoints, signals and failures under dpx_fsdp."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ranks import assert_all_fail, on_ranks, outcomes
from toys import assert_close, assert_same, attempt, fit, loader, report, require, trainer

from fsdp.runs import Deep, deep, seeded, tie
from lightning_dpx.fsdp import parallelism
from lightning_dpx.shards import is_shard

SETUP = {"data": lambda: loader(20, 4, shuffle=True), "options": {"seed": 0}, "accumulate_grad_batches": 2}


def saving_after(batch, path):
    def save(fitted, module, outputs, _, batch_idx):
        if (fitted.current_epoch, batch_idx) == batch:
            fitted.save_checkpoint(path)

    return lambda: [pl.callbacks.LambdaCallback(on_train_batch_end=save)]


def tensors_of(path):
    saved = torch.load(path, weights_only=True)
    return saved["state_dict"], saved["optimizer_states"][0]["state"]


def test_checkpoints_move_between_strategies_and_device_counts_within_a_window():
    setup = {"model": seeded(deep(build=tie, on_train_epoch_start=lambda self: None)), **SETUP}
    unbroken = fit("ddp", 1, callbacks=saving_after((0, 2), "one.ckpt"), **setup)
    assert_same(fit("fsdp", 3, ckpt_path="one.ckpt", callbacks=saving_after((1, 0), "three.ckpt"), **setup), unbroken)
    assert_same(fit("fsdp", 2, ckpt_path="three.ckpt", **setup), unbroken)
    assert_same(fit("ddp", 2, ckpt_path="three.ckpt", **setup), unbroken)
    weights, _ = tensors_of("three.ckpt")
    assert weights["blocks.3.up.weight"].data_ptr() == weights["blocks.0.up.weight"].data_ptr()


def test_a_resumed_rank_holds_only_its_rows_and_a_save_after_the_fit_has_all():
    def run(kind, devices, **how):
        def calls():
            fitted, model = trainer(kind, devices, {"seed": 0}, max_epochs=1 + len(how)), seeded()()
            fitted.fit(model, loader(8, 4), **how)
            fitted.test(model, loader(4, 4), verbose=False)
            fitted.save_checkpoint(f"{kind}{len(how)}.ckpt")
            state = fitted.optimizers[0].state[model.first.weight]["exp_avg"]
            return len(state.own_rows) if is_shard(state) else None

        return on_ranks(calls, devices)

    run("ddp", 1)
    run("ddp", 1, ckpt_path="ddp0.ckpt")
    assert run("fsdp", 2, ckpt_path="ddp0.ckpt") == [3, 2]
    assert_close(tensors_of("fsdp1.ckpt"), tensors_of("ddp1.ckpt"))


def test_only_rank_0_gathers_for_a_save_and_a_load_maps_the_file(monkeypatch):
    gathers = []
    gathered = parallelism.Sharded.gathered
    monkeypatch.setattr(parallelism.Sharded, "gathered", lambda self: gathers.append(1) or gathered(self))

    def save(fitted, module):
        gathers.clear()
        fitted.save_checkpoint("saved.ckpt")
        module.seen.append(len(gathers))

    def look(self, checkpoint):
        self.seen.append("saved.ckpt" in Path("/proc/self/maps").read_text())

    setup = {"model": seeded(deep(on_load_checkpoint=look)), "max_epochs": 1}
    saved = fit("fsdp", 2, callbacks=lambda: [pl.callbacks.LambdaCallback(on_train_end=save)], **setup)
    assert saved["by_rank"] == [[3 * (len(saved["weights"]) - 1)], [0]]
    assert fit("fsdp", 2, ckpt_path="saved.ckpt", **setup)["by_rank"] == [[True], [True]]


def test_sigterm_on_one_rank_saves_a_checkpoint_that_resumes():
    def terminate(self, *_):
        if (self.global_step, os.environ.get("LOCAL_RANK")) == (1, "1"):
            os.kill(os.getpid(), signal.SIGTERM)

    stopped = attempt("fsdp", 2, seeded(deep(on_train_batch_end=terminate)), **SETUP)
    assert [each.status for each in stopped] == [143, 143]
    assert_same(fit("ddp", 1, seeded(), ckpt_path="sigterm.ckpt", **SETUP), fit("ddp", 1, seeded(), **SETUP))


@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_failure_ends_all_ranks_and_saves_nothing(how):
    require("save_on_exception")

    def through(self, block, h):
        if (self.global_step, os.environ["LOCAL_RANK"], block) == (1, "1", self.blocks[2]):
            os._exit(9) if how == "dies" else 1 / 0
        return block(h)

    saver = lambda: [pl.callbacks.ModelCheckpoint("saved", save_on_exception=True)]  # noqa: E731
    first, _ = attempt("fsdp", 2, seeded(deep(through=through)), callbacks=saver, enable_checkpointing=True)
    assert "RankFailedError" in first.error and "rank 1" in first.error
    assert any("the model is sharded" in each for each in first.warnings)
    assert not list(Path().rglob("*.ckpt"))


def test_after_a_failure_the_weights_cannot_be_read_and_a_new_fit_takes_them_up():
    def run(kind, devices):
        def calls():
            model = seeded(deep(on_train_epoch_end=lambda self: self.seen or self.seen.append(1) or 1 / 0))()
            with pytest.raises(ZeroDivisionError):
                trainer(kind, devices, {"seed": 0}).fit(model, loader())
            if devices > 1:
                with pytest.raises(RuntimeError, match="latest checkpoint"):
                    model.head.weight.sum()
            (again := trainer(kind, devices, {"seed": 1}, max_epochs=1)).fit(model, loader())
            return report(again, model)

        return on_ranks(calls, devices)[0]

    assert_same(run("fsdp", 2), run("ddp", 1))


def test_a_write_by_one_rank_alone_is_an_error():
    def write(self):
        if self.trainer.is_global_zero:
            self.head.weight.data.mul_(2)

    assert_all_fail(attempt("fsdp", 2, seeded(deep(on_train_epoch_end=write))), "not all ranks have changed alike")


def test_the_learning_rate_finder_leaves_the_run_as_on_one_device():
    def run(kind, devices):
        def calls():
            fitted, model = (
                trainer(kind, devices, {"seed": 0}, max_epochs=1),
                seeded(type("Tuned", (Deep,), {"lr": 1}))(),
            )
            found = pl.tuner.Tuner(fitted).lr_find(model, loader(), num_training=3)
            fitted.fit(model, loader())
            return found.results["loss"], model.state_dict()

        return outcomes(calls, devices)[0]

    sharded, one = run("fsdp", 2), run("ddp", 1)
    assert sharded.error is None
    assert_close(sharded.value, one.value)
