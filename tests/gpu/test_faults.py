"""A rank that fails, dies or sticks ends the job with its name, also while the others wait on their GPUs."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import assert_all_fail
from simulated import device, nccl
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from toys import Net, assert_same, attempt, fit, loader, require

from lightning_dpx import latest_checkpoint

pytestmark = pytest.mark.gpu


class Faulty(Net):
    """Rank 1 meets ``fault`` in its third step: before the BatchNorm layer, or at the end of the backward."""

    def __init__(self, fault, *, in_backward=False, reads_loss=False):
        super().__init__(nn.BatchNorm1d(6))
        self.fault, self.in_backward, self.reads_loss = fault, in_backward, reads_loss

    def meet_fault(self):
        Path("faulted").touch()
        self.fault()

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        if self.global_step == 2:
            nccl.patience = 1
            if self.in_backward:  # Under the global view, all ranks must have the same hooks.
                x.register_hook(lambda _: self.meet_fault() if os.environ["LOCAL_RANK"] == "1" else None)
            elif self.global_rank == 1:
                self.meet_fault()
        loss = super().loss([x, batch[1]])
        if self.reads_loss:
            loss.item()
        return loss


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def stuck_in_user_code():
    time.sleep(600)


def said_within_15_seconds(capfd, model, **setup):
    """By rank 0, after the fault or any stall timeout. No rank has a parent that would notice its end."""
    results = attempt("ddp", 2, model=model, **setup)
    assert time.time() - Path("faulted").stat().st_mtime < 15 + setup.get("options", {}).get("stall_timeout", 0)
    assert all(result.status not in (0, None) for result in results)
    return results[0].error or capfd.readouterr().err


@pytest.mark.parametrize("reads_loss", [False, True], ids=["", "while the other reads its loss"])
@pytest.mark.parametrize(
    ("fault", "cause"), [(run_out_of_memory, "rank 1 failed at step 2: OutOfMemoryError"), (die, "rank 1 died")]
)
def test_a_rank_that_fails_or_dies_before_batch_norm(capfd, fault, cause, reads_loss):
    assert cause in said_within_15_seconds(capfd, lambda: Faulty(fault, reads_loss=reads_loss))


def test_a_rank_that_is_stuck_late_in_its_backward(capfd):
    model = lambda: Faulty(stuck_in_user_code, in_backward=True)  # noqa: E731
    said = said_within_15_seconds(capfd, model, options={"stall_timeout": 4}) + capfd.readouterr().err
    assert "rank 1 is stuck at step 2" in said and "in stuck_in_user_code" in said


@pytest.mark.simulated
@pytest.mark.slices  # There the loss is read without an exchange.
def test_a_death_is_noticed_behind_a_collective_that_nccl_calls_completed(capfd, monkeypatch):
    monkeypatch.setattr(nccl, "after_a_death", "error")
    assert "rank 1 died" in said_within_15_seconds(capfd, lambda: Faulty(die, reads_loss=True))


@pytest.mark.simulated
def test_a_rank_whose_gpu_is_stuck(capfd):
    said = said_within_15_seconds(capfd, lambda: Faulty(device.stick), options={"stall_timeout": 4})
    assert "s for rank 1." in said


def test_save_on_exception_behind_a_lost_collective_resumes(tmp_path):
    require("save_on_exception")
    saver = {"callbacks": lambda: [ModelCheckpoint(tmp_path, save_on_exception=True, save_top_k=-1)]}
    data = {"data": lambda: loader(32, 8)}
    results = attempt("ddp", 2, model=lambda: Faulty(run_out_of_memory), **saver, **data, enable_checkpointing=True)
    assert_all_fail(results, "rank 1 failed at step 2")
    sound = {"model": lambda: Net(nn.BatchNorm1d(6)), **data}
    assert torch.load(latest_checkpoint(tmp_path), "cpu")["global_step"] == 2
    assert_same(fit("ddp", 1, **sound, ckpt_path=latest_checkpoint(tmp_path)), fit("stock", 1, **sound))


@pytest.mark.simulated
@pytest.mark.parametrize("after_a_death", ["nothing", "error", "abort"])
def test_weights_that_an_aborted_exchange_has_spoiled_are_not_saved(tmp_path, monkeypatch, after_a_death):
    require("save_on_exception")
    monkeypatch.setattr(nccl, "after_a_death", after_a_death)

    class Interrupted(Faulty):
        """Rank 1's GPU never joins the third step's all-reduce, and both hosts have gone on to the next step."""

        def __init__(self):
            super().__init__(device.stick, in_backward=True)
            self.branch.requires_grad_(False)

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def on_train_batch_start(self, *_):
            if self.global_step == 3 and self.global_rank == 1:
                die()

    saver = {"callbacks": lambda: [ModelCheckpoint(tmp_path / "saved", save_on_exception=True)]}
    first, _ = attempt("ddp", 2, model=Interrupted, data=lambda: loader(40, 8), **saver, enable_checkpointing=True)
    assert "rank 1 died" in first.error
    assert any("spoiled the weights" in warning for warning in first.warnings)
    assert latest_checkpoint(tmp_path / "saved") is None


@pytest.mark.simulated
def test_weights_behind_a_hooks_lost_collective_are_not_saved(tmp_path):
    require("save_on_exception")

    class Interrupted(Net):
        def __init__(self):
            super().__init__()
            del self.branch

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def on_train_batch_start(self, *_):
            if self.global_step == 3 and self.global_rank == 1:
                die()

    def hook(steps, bucket):
        steps.append(None)
        if len(steps) == 3:
            torch.cuda.synchronize()  # The strategy's own collectives have succeeded.
            nccl.patience = 1
            if dist.get_rank() == 1:
                device.stick()
        return allreduce_hook(None, bucket)

    options = {"ddp_comm_hook": hook, "ddp_comm_state": []}
    saver = {"callbacks": lambda: [ModelCheckpoint(tmp_path, save_on_exception=True)], "enable_checkpointing": True}
    first, _ = attempt("ddp", 2, model=Interrupted, data=lambda: loader(40, 8), options=options, **saver)
    assert any("spoiled the weights" in warning for warning in first.warnings)
    assert latest_checkpoint(tmp_path) is None


@pytest.mark.simulated  # What NCCL makes of collectives that do not match is undefined.
def test_batch_norm_on_one_rank_only_is_named():
    class Sometimes(Net):
        def loss(self, batch):
            nccl.patience = 1
            return (self(batch[0]) if self.global_rank == 0 else self.branch(batch[0])).mean()

    results = attempt("ddp", 2, model=lambda: Sometimes(nn.BatchNorm1d(6)))
    assert_all_fail(results, "body.1", 'batch_norm="per_device"')


def test_an_error_in_a_replica_ends_the_call():
    class Failing(Net):
        def loss(self, batch):
            return super().loss(batch) if batch[2][0] == 0 else run_out_of_memory()

    assert_all_fail(attempt("dp", 2, model=lambda: Failing(nn.BatchNorm1d(6))), "OutOfMemoryError")
