"""A run saved anywhere and resumed on any device count ends as the unbroken run does."""

import shutil
from itertools import chain
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from data.test_loaders import Private, Splitting, Varying
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from ranks import ROOT, assert_all_fail, on_ranks, run_script
from restarts import pruning
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import (
    Augmented,
    Net,
    PlainSGD,
    Stream,
    assert_same,
    attempt,
    fit,
    global_batches,
    loader,
    report,
    require,
    rows,
    trainer,
)

from lightning_dpx.errors import add_note

FIXTURE = ROOT / "tests" / "fixtures" / "format-1.ckpt"
SCALED = {"seed": 0, "lr_scaling": "linear", "base_batch_size": 2, "lr_warmup_steps": 5}


class Everything(Net):
    """BatchNorm, a metric, and schedulers of each kind."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(6))
        self.accuracy, self.val_accuracy = (tm.Accuracy("multiclass", num_classes=3) for _ in range(2))
        self.best = tm.MinMetric()

    def on_train_epoch_start(self):
        self.temperature = 1 + self.current_epoch

    def loss(self, batch):
        logits = self(batch[0]) / self.temperature
        self.accuracy.update(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return nn.functional.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.val_accuracy.update(self(batch[0]), batch[1])
        self.log("val_accuracy", self.val_accuracy)

    def on_validation_epoch_end(self):
        self.log("best", self.best.compute() if self.best(self.trainer.callback_metrics["val"]) else 0.0)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.004)
        schedulers = torch.optim.lr_scheduler

        def plateau(**config):
            return {
                "scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.02),
                **config,
            }

        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.97), "interval": "step"},
            schedulers.ExponentialLR(optimizer, 0.8),
            plateau(monitor="loss_epoch"),
            plateau(monitor="val", interval="step", strict=False),
        ]


class SaveAt(pl.Callback):
    """Saves whenever one of `hooks` is called."""

    def __init__(self, folder, *hooks):
        self.count = 0
        for hook in hooks:
            setattr(
                self,
                hook,
                lambda trainer, *_, hook=hook: self.save(trainer, Path(folder) / f"{self.count:03}-{hook}.ckpt"),
            )

    def save(self, trainer, path):
        self.count += 1
        trainer.save_checkpoint(path)


def saving(folder, **when):
    return {"callbacks": lambda: [ModelCheckpoint(folder, save_top_k=-1, **when)], "enable_checkpointing": True}


def augmented(workers=0):
    return DataLoader(Augmented(19), batch_size=5, shuffle=True, num_workers=workers)


FULL = {"model": Everything, "data": augmented, "val": lambda: loader(7, 4), "options": SCALED}


def assert_every_checkpoint_resumes(folder, setup, save, at_least):
    unbroken = fit("ddp", 2, **setup, **save)
    paths = sorted(Path(folder).glob("*.ckpt"))
    assert len(paths) >= at_least
    for number, path in enumerate(paths):
        kind, devices = [("ddp", 1), ("dp", 3), ("ddp", 1), ("ddp", 3)][number % 4]
        resumed = fit(kind, devices, **{**setup, "options": {**setup.get("options", {}), "seed": 77}}, ckpt_path=path)
        try:
            assert_same(resumed, unbroken)
            assert resumed["warnings"] == []
        except AssertionError as error:
            add_note(error, f"Resumed from {path.name} under {kind} on {devices}.")
            raise


@pytest.mark.parametrize(
    ("when", "setting"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 3, "val_check_interval": 2}),
        (
            {"every_n_train_steps": 2},
            {"max_epochs": -1, "max_steps": 9, "val_check_interval": 3, "check_val_every_n_epoch": None},
        ),
        ({"save_on_train_epoch_end": True}, {"max_epochs": 3}),
        ({"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
        (
            {"save_on_train_epoch_end": False},
            {"val_check_interval": 1, "accumulate_grad_batches": 3, "limit_train_batches": 3, "max_epochs": 3},
        ),
    ],
    ids=str,
)
def test_every_moment_of_model_checkpoint(tmp_path, when, setting):
    assert_every_checkpoint_resumes(tmp_path, {**FULL, **setting}, saving(tmp_path, **when), at_least=3)


def test_saves_from_the_users_own_hooks(tmp_path):
    hooks = (
        "on_train_start",
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_validation_batch_end",
        "on_train_epoch_end",
    )
    setup = {**FULL, "accumulate_grad_batches": 3}
    assert_every_checkpoint_resumes(tmp_path, setup, {"callbacks": lambda: [SaveAt(tmp_path, *hooks)]}, at_least=17)


@settings(max_examples=6)
@given(step=st.integers(1, 11), before=st.integers(1, 3), after=st.integers(1, 3), kind=st.sampled_from(["ddp", "dp"]))
def test_any_step_and_any_two_device_counts(tmp_path_factory, step, before, after, kind):
    folder, setup = tmp_path_factory.mktemp("any"), {**FULL, "max_epochs": 3}
    unbroken = fit("ddp", before, **setup, **saving(folder, every_n_train_steps=step, filename="{step}"))
    assert_same(fit(kind, after, **setup, ckpt_path=folder / f"step={step}.ckpt"), unbroken)


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_after_8_of_24_rows_come_the_other_16(tmp_path, devices):
    setup = {"data": lambda: loader(24, 4, shuffle=True), "max_epochs": 1}
    unbroken = fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=2))
    resumed = fit("ddp", devices, **setup, ckpt_path=tmp_path / "epoch=0-step=2.ckpt")
    assert global_batches(resumed) == global_batches(unbroken)[2:]
    assert_same(resumed, unbroken)


def test_resume_at_an_epochs_end_with_a_worker(tmp_path):
    setup = {"data": lambda: augmented(workers=1), "max_epochs": 3}
    assert_every_checkpoint_resumes(tmp_path, setup, saving(tmp_path), at_least=3)


@pytest.mark.parametrize("stop", [3, 4])
def test_a_stop_by_max_steps_and_a_second_resume(tmp_path, stop):
    def leg(name, devices, **settings):
        class SaveAtEnd(pl.Callback):
            def on_fit_end(self, trainer, module):
                trainer.save_checkpoint(tmp_path / name)

        return fit("ddp", devices, **FULL, callbacks=lambda: [SaveAtEnd()], max_epochs=3, **settings)

    leg("first", 2, max_steps=stop)
    leg("second", 3, max_steps=stop + 3, ckpt_path=tmp_path / "first")
    assert_same(leg("third", 1, ckpt_path=tmp_path / "second"), fit("ddp", 2, **FULL, max_epochs=3))


class Pairs(PlainSGD):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(part) for part in batch if part is not None)


class Reloading(PlainSGD):
    def train_dataloader(self):
        return loader(6 + 3 * self.current_epoch, 6, shuffle=True)


@pytest.mark.parametrize(
    "setup",
    [
        {"data": lambda: DataLoader(Stream(Augmented(11)), batch_size=4), "val": loader},
        {"data": lambda: DataLoader(rows(12), batch_size=5, sampler=Private()), "max_epochs": 3},
        {"data": lambda: DataLoader(Augmented(11), batch_sampler=Varying())},
        {"model": Pairs, "data": lambda: [loader(24, 6, shuffle=True), loader(12, 6, shuffle=True)]},
        {"model": Pairs, "data": lambda: [DataLoader(Stream(rows(n)), batch_size=6) for n in (12, 18)]},
        {"model": Pairs, "data": lambda: CombinedLoader([loader(18, 6), loader(6, 6)], "max_size")},
        {"model": Reloading, "data": lambda: None, "reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
        {"data": Splitting},
    ],
    ids=[
        "stream",
        "private sampler",
        "batch sampler",
        "cycling",
        "cycling streams",
        "max_size",
        "reloaded",
        "random split",
    ],
)
def test_every_kind_of_loader_resumes(tmp_path, setup):
    assert_every_checkpoint_resumes(tmp_path, setup, saving(tmp_path, every_n_train_steps=1), at_least=6)


def test_dropout_and_own_shards_carry_on_at_the_same_device_count(tmp_path):
    class Sharded(PlainSGD):
        def train_dataloader(self):
            return DataLoader(Augmented(16), batch_size=2, sampler=DistributedSampler(range(16)))

    setup = {"model": lambda: Sharded(nn.Dropout(0.5)), "data": lambda: None}
    unbroken = fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=5))
    assert_same(fit("ddp", 2, **setup, ckpt_path=tmp_path / "epoch=1-step=5.ckpt"), unbroken)


def test_float64_weights_are_not_rounded_by_a_float32_module(tmp_path):
    setup = {"model": lambda: PlainSGD().float()}
    unbroken = fit("ddp", 1, **setup, **saving(tmp_path))
    assert_same(fit("ddp", 2, **setup, ckpt_path=tmp_path / "epoch=0-step=2.ckpt"), unbroken)


def test_an_optimizer_that_accumulates_beside_one_that_steps(tmp_path):
    class TwoSpeeds(PlainSGD):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.Adam(self.body[layer].parameters(), lr=0.01) for layer in (0, 3)]

    unbroken = fit("ddp", 2, model=TwoSpeeds, **saving(tmp_path, every_n_train_steps=1))
    assert_same(fit("ddp", 3, model=TwoSpeeds, ckpt_path=tmp_path / "epoch=0-step=1.ckpt"), unbroken)


def test_skipped_samples_are_not_loaded(tmp_path):
    class Guarded(Augmented):
        def __getitem__(self, index):
            assert index >= 12
            return super().__getitem__(index)

    fit("ddp", 1, data=lambda: DataLoader(Augmented(16), 4), max_epochs=1, **saving(tmp_path, every_n_train_steps=3))
    resumed = fit(
        "ddp", 2, data=lambda: DataLoader(Guarded(16), 4), max_epochs=1, ckpt_path=tmp_path / "epoch=0-step=3.ckpt"
    )
    assert global_batches(resumed) == [[12, 13, 14, 15]]


def test_a_changed_global_batch_is_said_and_keeps_the_place(tmp_path):
    setup = {"data": lambda: loader(26, 2, shuffle=True), "options": {"batch_size_is": "per_device"}, "max_epochs": 1}
    order = list(chain(*global_batches(fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=2)))))
    resumed = fit("ddp", 3, **setup, ckpt_path=tmp_path / "epoch=0-step=2.ckpt")
    assert global_batches(resumed) == [order[8:14], order[14:20], order[20:]]
    assert "was 4 at the checkpoint and is 6 now" in resumed["warnings"][0]


def test_a_changed_dataset_length_is_said(tmp_path):
    fit("ddp", 1, **saving(tmp_path, every_n_train_steps=1))
    (warning,) = fit("ddp", 2, data=lambda: loader(24), ckpt_path=tmp_path / "epoch=0-step=1.ckpt")["warnings"]
    assert "16 samples" in warning and "24" in warning


def test_a_newer_format_is_refused(tmp_path):
    checkpoint = torch.load(FIXTURE, weights_only=True)
    checkpoint["lightning_dpx"]["version"] = 99
    torch.save(checkpoint, tmp_path / "new.ckpt")
    assert_all_fail(attempt("ddp", 2, **FULL, ckpt_path=tmp_path / "new.ckpt"), "version 99", "version 4")


FIXTURE_RUN = {**FULL, "accumulate_grad_batches": 2, "val_check_interval": 3}


def test_the_stored_format_1_checkpoint_resumes(tmp_path):
    """The fixture was saved by FIXTURE_RUN on 2 ranks, after validation, in the midst of an accumulation."""
    assert_same(fit("ddp", 3, **FIXTURE_RUN, ckpt_path=FIXTURE), fit("ddp", 1, **FIXTURE_RUN))


def test_a_format_1_checkpoint_reads_a_stream_again(tmp_path):
    setup = {"data": lambda: StatefulDataLoader(Stream(Augmented(16)), 4), "options": {"seed": 0}}
    unbroken = fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=3))
    checkpoint, old = torch.load(tmp_path / "epoch=0-step=3.ckpt"), torch.load(FIXTURE)["lightning_dpx"]
    entry = {key: checkpoint["lightning_dpx"][key] for key in old} | {"version": 1}
    entry["position"] = {key: entry["position"][key] for key in old["position"]}
    entry["loaders"] = [{key: entry["loaders"][0][key] for key in old["loaders"][0]}]
    del checkpoint["lightning_dpx_tensors"]
    torch.save({**checkpoint, "lightning_dpx": entry}, "old.ckpt")
    assert_same(fit("ddp", 3, **setup, ckpt_path="old.ckpt"), unbroken)


def second_call(devices, **options):
    """A fit whose checkpoints have all of format 2: a seed of its own, a stream's state, masks and a frozen weight."""

    def go():
        pl.seed_everything(0)
        trainer("ddp", devices).validate(Net(), loader(), verbose=False)
        freeze = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda _, net: net.body[3].bias.requires_grad_(False))
        model, own = Everything(), [freeze, pruning()]
        fitted = trainer("ddp", devices, callbacks=own, accumulate_grad_batches=2)
        fitted.fit(model, StatefulDataLoader(Stream(Augmented(20)), 5), loader(7, 4), **options)
        return report(fitted, model)

    return on_ranks(go, devices)[0]


def test_the_stored_format_2_checkpoint_resumes():
    """The fixture was saved by `second_call` on 2 ranks, after the first batch of the second epoch."""
    require("lottery ticket that resets pruned weights")
    assert_same(second_call(3, ckpt_path=FIXTURE.with_name("format-2.ckpt")), second_call(1))


def with_dropout():
    module = Everything()
    module.body[2] = torch.nn.Dropout(0.3)
    return module


DRAWING = {**FULL, "model": with_dropout, "options": {"seed": 0, "view": "auto"}}


def test_the_stored_format_3_checkpoint_resumes_with_its_draws():
    """The fixture was saved on 2 ranks under the global view, after three steps."""
    resumed = fit("ddp", 3, **DRAWING, ckpt_path=FIXTURE.with_name("format-3.ckpt"))
    assert resumed["plan"].view == "global"
    assert_same(resumed, fit("ddp", 1, **DRAWING))


def test_a_checkpoint_loads_in_stock_lightning_without_this_package(tmp_path):
    fit("ddp", 2, model=Net, **saving(tmp_path, filename="{step}"))
    shutil.copy(ROOT / "tests" / "scripts" / "stock_resume.py", tmp_path)
    assert "resumed to step 4" in run_script(tmp_path / "stock_resume.py", tmp_path / "step=2.ckpt", fresh=True)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}, {"save_on_train_epoch_end": False}], ids=str)
def test_stock_checkpoints_resume_under_dpx(tmp_path, when):
    setup = {"model": Net, "data": lambda: loader(12, 4), "val": loader}
    unbroken = fit("stock", 1, **setup, **saving(tmp_path, **when))
    for path in sorted(tmp_path.glob("*.ckpt"))[:-1]:
        resumed = fit("ddp", 2, **setup, ckpt_path=path)
        assert_same({**resumed, "metrics": {}}, {**unbroken, "metrics": {}})


def test_testing_a_checkpoint_uses_its_seed_for_the_split(tmp_path):
    class Tested(Splitting):
        def test_dataloader(self):
            return DataLoader(self.val, batch_size=4)

    def held_out():
        data = Tested()
        trainer("ddp", 1).test(PlainSGD(), data, ckpt_path=tmp_path / "epoch=0-step=3.ckpt", verbose=False)
        return data.val.indices

    trained = fit("ddp", 1, data=Tested, options={"seed": 123}, max_epochs=1, **saving(tmp_path))
    assert sorted(chain(on_ranks(held_out)[0], *trained["seen"])) == list(range(16))


@pytest.mark.parametrize(("before", "devices", "after"), [(True, 3, True), (True, 1, False), (False, 2, True)])
def test_sharded_optimizers_resume_on_any_count_sharded_or_not(tmp_path, before, devices, after):
    def setup(sharded):
        return {**FULL, "options": {**SCALED, "shard_optimizer": sharded}}

    fit("ddp", 2, **setup(before), **saving(tmp_path, every_n_train_steps=3))
    assert_same(fit("ddp", devices, **setup(after), ckpt_path=tmp_path / "epoch=0-step=3.ckpt"), fit("ddp", 1, **FULL))
