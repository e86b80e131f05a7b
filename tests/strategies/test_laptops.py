"""One device on macOS and Windows, by simulation: this Linux, with what those lack taken away."""

import errno
import fcntl
import multiprocessing
import os
import signal

import lightning.pytorch as pl
import pytest
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import assert_all_fail, on_ranks, outcomes
from simulated import build, mps
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import QUIET, Net, assert_close, assert_same, fit, loader, report, rows, trainer

from lightning_dpx import latest_checkpoint
from lightning_dpx.strategies import bindings, factory


class Single(Net):
    def __init__(self, middle=None):
        super().__init__(middle)
        self.accuracy = tm.Accuracy("multiclass", num_classes=3)
        self.float()

    def on_validation_start(self):
        """With a hook here, the weights are summed up before each validation."""

    def loss(self, batch):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        counts = batch[1] >= 0
        return (F.cross_entropy(logits, batch[1], reduction="none") * counts).sum() / counts.sum()


def on_a_mac(strategy, middle=nn.Identity, ckpt_path=None, **settings):
    def go():
        mps.install()
        # On a Mac, the import does this.
        classes = bindings.DPXDDPStrategy, bindings.DPXDataParallelStrategy, bindings.DPXFSDPStrategy
        factory.register(pl.strategies.StrategyRegistry, *classes)
        pl.seed_everything(0)
        features, classes, indices = rows(16).tensors
        data = DataLoader(TensorDataset(features.float(), classes, indices), 4)
        chosen = strategy() if callable(strategy) else strategy
        fitted = pl.Trainer(
            strategy=chosen, **{**QUIET, "accelerator": "auto", "precision": 32, "max_epochs": 2, **settings}
        )
        fitted.fit(model := Single(middle()), data, data, ckpt_path=ckpt_path)
        assert fitted.strategy.root_device.type == "mps"
        return report(fitted, model)

    if reason := build.obstacle():
        pytest.skip(reason)
    build.library()
    return go


@pytest.mark.parametrize("strategy", ["dpx_ddp", "dpx_dp", lambda: bindings.DPXDDPStrategy(micro_batch_size=3)])
def test_an_apple_gpu_gives_stocks_run(strategy):
    ours, stock = (on_ranks(on_a_mac(each))[0] for each in (strategy, "auto"))
    assert_close(ours["weights"], stock["weights"], tolerance=1e-6)  # float32 has 7 digits.
    assert_close(ours["metrics"], stock["metrics"], tolerance=1e-6)


def test_dropout_on_an_apple_gpu_resumes(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5)
    unbroken = on_ranks(on_a_mac("dpx_ddp", nn.Dropout, callbacks=[saver], enable_checkpointing=True))[0]
    assert_same(on_ranks(on_a_mac("dpx_ddp", nn.Dropout, tmp_path / "step=5.ckpt"))[0], unbroken)


def test_stock_ddp_stays_refused_on_an_apple_gpu():
    assert_all_fail(outcomes(on_a_mac("ddp")), "not supported on the MPS accelerator")


def become_windows():
    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")

    os.fsync = fsync
    multiprocessing.set_start_method("spawn", force=True)
    del dist.HashStore, os.sched_getaffinity, signal.sigwaitinfo


def test_saving_resuming_and_spawned_workers_as_on_windows(kind):
    def go():
        become_windows()
        saver = ModelCheckpoint("saved", every_n_train_steps=1)
        trainer(kind, 1, max_steps=3, callbacks=[saver], enable_checkpointing=True).fit(Net(), loader())
        fitted, model = trainer(kind, 1), Net()
        fitted.fit(model, loader(num_workers=int(kind == "ddp")), ckpt_path=latest_checkpoint("saved"))
        return report(fitted, model)

    resumed = on_ranks(go)[0]
    assert len(resumed["seen"]) == 1
    assert_same(resumed, fit("stock", 1, model=Net))
