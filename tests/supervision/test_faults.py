"""A fault on one rank ends the job promptly, says why, and loses nothing."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from adapter.test_resume import FULL
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from ranks import ROOT, assert_all_fail, finish, free_port, outcomes, run_script, start_script, succeeded, survivors
from torch import nn
from torch.utils.data import DataLoader
from toys import Augmented, Net, assert_close, assert_same, attempt, fit, loader, report, require, trainer, with_loss

from lightning_dpx import latest_checkpoint
from lightning_dpx.adapter.loaders import Loaders
from lightning_dpx.supervision.watchdog import GRACE, Watchdog

JOB = ROOT / "tests" / "scripts" / "job.py"


def assert_job_ended_as_if_unbroken():
    data = lambda: DataLoader(Augmented(19), batch_size=5, shuffle=True)  # noqa: E731
    unbroken = fit("ddp", 1, model=lambda: Net(nn.BatchNorm1d(6)), data=data, options={"seed": 0}, max_epochs=3)
    assert_close(dict(torch.load("result.pt")), unbroken["weights"])


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def after_fault(*arguments, **options):
    """The job's status and last line. Within 15 seconds of its fault, none of its processes may be left."""
    with open("output", "w") as output:
        process = start_script(JOB, *arguments, stdout=output, **options)
    try:
        wait_until(Path("faulted").exists, 120)
        wait_until(lambda: process.poll() is not None and not survivors(process), 15)
    finally:
        finish(process, 1) if process.poll() is not None else [other.kill() for other in survivors(process)]
    return process.returncode, Path("output").read_text().strip().splitlines()[-1]


def at_step(step, rank, action, hook="on_train_batch_start"):
    def act(trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (step, rank):
            action()

    return lambda: [LambdaCallback(**{hook: act})]


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("kind", "rank", "hook", "step", "saved"),
    [
        ("ddp", 0, "on_train_batch_start", 1, 2),
        ("ddp", 1, "on_train_batch_start", 2, 3),
        ("ddp", 1, "on_validation_batch_start", 2, 2),
        ("ddp", 1, "on_train_epoch_end", 2, 2),
        ("dp", 0, "on_train_batch_start", 1, 2),
    ],
)
def test_sigterm_finishes_the_optimizer_step_saves_and_exits_143(tmp_path, kind, rank, hook, step, saved):
    setup = {**FULL, "accumulate_grad_batches": 2}
    results = attempt(kind, 2, **setup, callbacks=at_step(step, rank, terminate, hook), default_root_dir=tmp_path)
    assert {result.status for result in results} == {143}, results
    assert torch.load(latest_checkpoint(tmp_path))["global_step"] == saved
    assert_same(fit("ddp", 3, **setup, ckpt_path=latest_checkpoint(tmp_path)), fit("ddp", 1, **setup))


@pytest.mark.parametrize("strategy", ["dpx_ddp", pytest.param("dpx_ddp_spawn", marks=pytest.mark.soak)])
@pytest.mark.slow
def test_sigterm_to_every_process_and_a_restart(strategy):
    status, last = after_fault(strategy, 2, "term all", 1)
    assert status == 143, last
    assert torch.load("saved/sigterm.ckpt")["global_step"] == 6
    run_script(JOB, "dpx_dp", 3)
    assert_job_ended_as_if_unbroken()


@pytest.mark.parametrize(
    ("strategy", "fault", "rank", "cause"),
    [
        ("dpx_ddp", "kill", 1, "rank 1 was killed by signal 9 (SIGKILL)"),
        ("dpx_ddp", "raise", 1, "rank 1 failed at step 5: ValueError: a bad sample"),
        ("dpx_ddp", "raise", 0, "rank 0 failed at step 5: ValueError: a bad sample"),
        ("dpx_ddp_notebook", "kill", 1, "rank 1 was killed by signal 9 (SIGKILL)"),
        ("dpx_ddp_notebook", "raise", 1, "rank 1 failed at step 5: ValueError: a bad sample"),
    ],
)
def test_the_last_line_names_the_rank_and_the_cause(strategy, fault, rank, cause):
    status, last = after_fault(strategy, 2, fault, rank)
    assert status not in (0, 143)
    assert cause in last


def test_a_stuck_rank_is_shown_with_its_stack_and_the_job_ends():
    status, last = after_fault("dpx_ddp", 2, "stick", 1, env={"STALL_TIMEOUT": "3"})
    assert status != 0
    assert "rank 1 is stuck at step 5" in last
    assert Path("output").read_text().count("in stuck_in_user_code") >= 2  # The first report, and the last.


def test_no_orphan_outlives_rank_zero():
    process = start_script(JOB, "dpx_ddp", 2, "stick", 1)
    try:
        wait_until(Path("faulted").exists, 120)
        process.kill()
        wait_until(lambda: not survivors(process), 15)
    finally:
        finish(process)


def test_slow_start_up_and_long_validation_are_not_stalls():
    class Slow(Augmented):
        def __getitem__(self, index):
            time.sleep(3 if index == 4 and not started else 0)
            started.append(True)
            return super().__getitem__(index)

    def callbacks():
        return [LambdaCallback(on_validation_batch_start=lambda trainer, *_: time.sleep(0.2 * trainer.global_rank))]

    started = []
    setup = {"data": lambda: DataLoader(Slow(8), 8), "val": lambda: loader(30, 2), "max_epochs": 1}
    assert fit("ddp", 2, options={"stall_timeout": 1.5}, callbacks=callbacks, **setup)["steps"] == 1


def test_a_dataset_error_reaches_all_ranks_and_save_on_exception_resumes(tmp_path):
    require("save_on_exception")

    class Failing(Augmented):
        def __getitem__(self, index):
            if index == 18:
                raise ValueError("a bad sample")
            return super().__getitem__(index)

    def setup(dataset):
        return {
            "model": lambda: Net(nn.BatchNorm1d(6)),
            "data": lambda: DataLoader(dataset(20), 5),
            "accumulate_grad_batches": 2,
        }

    saver = {"callbacks": lambda: [ModelCheckpoint(tmp_path, save_on_exception=True)], "enable_checkpointing": True}
    assert_all_fail(attempt("ddp", 2, **setup(Failing), **saver, options={"seed": 0}), "a bad sample", "rank 1")
    resumed = fit("ddp", 2, **setup(Augmented), ckpt_path=latest_checkpoint(tmp_path))
    assert_same(resumed, fit("ddp", 1, **setup(Augmented), options={"seed": 0}))


def test_save_on_exception_in_spawned_ranks_saves_their_state_and_not_the_parents(tmp_path):
    require("save_on_exception")

    def go():
        saver = ModelCheckpoint(tmp_path, save_on_exception=True, save_last=True)
        callbacks = [saver, *at_step(3, 1, lambda: 1 / 0)()]
        trainer("ddp", 2, {"start_method": "fork"}, callbacks=callbacks, enable_checkpointing=True).fit(Net(), loader())

    assert_all_fail(outcomes(go), "rank 1 failed at step 3: ZeroDivisionError")
    assert {torch.load(path)["global_step"] for path in tmp_path.glob("last*")} == {3}


@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank_that_is_nobodys_child_is_named(rank):
    results = attempt("ddp", 3, callbacks=at_step(1, rank, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert_all_fail(results[:rank] + results[rank + 1 :], f"rank {rank} died")


def test_a_rank_that_notices_late_still_names_the_killed_rank(monkeypatch):
    def late(self, known=None):
        time.sleep(3.5 if os.environ["LOCAL_RANK"] == "1" else 0)
        return find_cause(self, known)

    find_cause = Watchdog.find_cause
    monkeypatch.setattr(Watchdog, "find_cause", late)
    results = attempt("ddp", 3, callbacks=at_step(1, 2, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert_all_fail(results[:2], "rank 2 died")


def test_a_rank_may_still_be_stopping_its_workers_long_after_rank_0_has_left(monkeypatch, capfd):
    def slowly(self, *only):
        time.sleep(GRACE + 2 if os.environ["LOCAL_RANK"] == "1" and not only else 0)

    monkeypatch.setattr(Loaders, "close", slowly)
    succeeded(attempt("ddp", 2))
    assert "TCPStore" not in capfd.readouterr().err


@pytest.mark.slices
def test_ranks_can_go_on_after_an_error_that_all_caught():
    def go():
        with pytest.raises(ValueError, match="cannot be split"):
            trainer("ddp", 2).fit(Net(), DataLoader(list(loader()), batch_size=None))
        fitted, model = trainer("ddp", 2), Net()
        fitted.fit(model, loader())
        return report(fitted, model)

    assert_same(succeeded(outcomes(go, 2))[1].value, fit("stock", 1, model=Net))


def test_many_trainers_in_one_script_do_not_pile_up_connections():
    def go():
        counts = []
        for _ in range(6):
            trainer("ddp", 2, max_epochs=1).fit(Net(), loader())
            counts.append(psutil.Process().num_fds())
        return counts

    counts = succeeded(outcomes(go, 2))[0].value
    assert counts[-1] - counts[2] <= 2


@pytest.mark.slices
def test_an_error_in_a_replica_comes_with_its_traceback(capfd):
    def fails_on_the_second_slice(self, batch):
        loss = Net.loss(self, batch)
        return loss if batch[2][0] == 0 else 1 / 0

    results = attempt("dp", 2, model=lambda: with_loss(fails_on_the_second_slice)(nn.BatchNorm1d(6)))
    assert_all_fail(results, "ZeroDivisionError", "in fails_on_the_second_slice")
    assert "replica 1" in (results[0].error if sys.version_info >= (3, 11) else capfd.readouterr().err)


@pytest.mark.slow
def test_torchrun_restarts_continue_the_same_run():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    run_script(*launch, f"--master-port={free_port()}", JOB, "dpx_ddp", 2, "kill", 1)
    assert Path("faulted").exists()
    assert_job_ended_as_if_unbroken()


@pytest.mark.slow
def test_two_nodes_on_loopback():
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "NODES": "2"}
    nodes = [start_script(JOB, "dpx_ddp", 2, env={**shared, "NODE_RANK": str(node)}) for node in range(2)]
    (status, output), (other_status, other_output) = map(finish, nodes)
    assert (status, other_status) == (0, 0), output + other_output
    assert "4 x cpu on 2 nodes" in output and "dpx_ddp:" not in other_output
    assert_job_ended_as_if_unbroken()


def slurm(rank, tasks=2):
    variables = {"NTASKS": tasks, "NTASKS_PER_NODE": 1, "NNODES": tasks, "PROCID": rank, "NODEID": rank, "LOCALID": 0}
    return {f"SLURM_{name}": str(value) for name, value in {**variables, "JOB_ID": 77, "JOB_NAME": "job"}.items()}


@pytest.mark.parametrize("other_rank_at", [None, 3], ids=["one rank gets the signal", "the other gets it later"])
def test_slurm_requeue_saves_once_between_steps_and_resumes(tmp_path, monkeypatch, other_rank_at):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> requeued\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def go():
        send = partial(psutil.Process().send_signal, signal.SIGUSR1)
        callbacks = [*at_step(2, 1, send)(), *at_step(other_rank_at, 0, send)()]
        fitted, model = (
            trainer("ddp", 1, {"seed": 0}, num_nodes=2, callbacks=callbacks, default_root_dir=tmp_path),
            Net(),
        )
        fitted.fit(model, loader())
        return report(fitted, model)

    first = succeeded(outcomes(go, 2, environment=slurm))[0].value
    assert Path("requeued").read_text() == "requeue 77\n"
    requeued = succeeded(outcomes(go, 2, environment=slurm))[0].value
    assert len(requeued["seen"]) == 1
    assert_same(requeued, first)
