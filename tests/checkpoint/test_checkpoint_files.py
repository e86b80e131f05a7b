"""Checkpoints are written once, whole or not at all, and found again."""

import errno
import os
import resource
import signal
import time
from argparse import Namespace
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from ranks import assert_all_fail, on_ranks, outcomes, succeeded
from torch import nn
from toys import (
    Net,
    PlainSGD,
    assert_close,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    loader,
    trainer,
    with_loss,
)

from lightning_dpx import DPXError, DPXWarning, export_weights, latest_checkpoint, load_weights
from lightning_dpx.adapter.writers import wait_for_writes


def fit_then(action, devices=2, **settings):
    def go():
        fitted = trainer("ddp", devices, **settings)
        fitted.fit(Net(), loader())
        return action(fitted)

    return outcomes(go, devices)


def keeping(folder, **when):
    return {"callbacks": lambda: [ModelCheckpoint(folder, **when)], "enable_checkpointing": True}


def test_only_rank_zero_writes_and_keys_are_plain():
    fit_then(lambda fitted: fitted.save_checkpoint(f"rank{fitted.global_rank}.ckpt"))
    assert os.listdir() == ["rank0.ckpt"]
    checkpoint = torch.load("rank0.ckpt", weights_only=True)
    assert checkpoint["state_dict"].keys() == Net().state_dict().keys()
    assert checkpoint["lightning_dpx"]["position"]["epoch"] == 2


def test_a_full_disk_leaves_the_old_file_and_raises_on_all_ranks():
    def overwrite(fitted):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
        try:
            fitted.save_checkpoint("model.ckpt")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    Path("model.ckpt").write_text("old")
    assert_all_fail(fit_then(overwrite), "model.ckpt", "File too large")
    assert os.listdir() == ["model.ckpt"]
    assert Path("model.ckpt").read_text() == "old"


def test_a_kill_while_writing_leaves_the_old_file_and_the_next_save_clears_up():
    def overwrite(fitted):
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        fitted.save_checkpoint("model.ckpt")

    Path("model.ckpt").write_text("old")
    fit_then(overwrite, 1)
    assert Path("model.ckpt").read_text() == "old"
    assert len(os.listdir()) == 2
    fit_then(lambda fitted: fitted.save_checkpoint("model.ckpt"), 1)
    assert os.listdir() == ["model.ckpt"]


def test_a_folder_without_write_permission_raises_on_all_ranks():
    def save(fitted):
        root = os.geteuid() == 0
        if root:  # Whom permissions do not bind.
            os.seteuid(65534)
        try:
            fitted.save_checkpoint("locked/model.ckpt")
        finally:
            if root:
                os.seteuid(0)

    Path("locked").mkdir(mode=0o555)
    assert_all_fail(fit_then(save), "locked/model.ckpt", "PermissionError")


@pytest.mark.parametrize("hook", ["on_train_epoch_end", "on_fit_end", None])
def test_saving_on_rank_zero_alone_is_explained(hook):
    def save(trainer, *_):
        if trainer.is_global_zero:
            trainer.save_checkpoint("model.ckpt")

    results = fit_then(save, callbacks=[pl.callbacks.LambdaCallback(**{hook: save} if hook else {})])
    assert_all_fail(results[:1], "must be called on every rank", "is_global_zero")


def test_saving_on_rank_zero_alone_before_the_next_call_is_explained():
    def save_then_test(fitted):
        if fitted.is_global_zero:
            fitted.save_checkpoint("model.ckpt")
        fitted.test(Net(), loader())

    assert_all_fail(fit_then(save_then_test)[:1], "must be called on every rank")


def test_rank_zero_can_go_on_alone_once_the_process_group_is_destroyed():
    def alone(fitted):
        torch.distributed.destroy_process_group()
        if fitted.is_global_zero:
            fitted.save_checkpoint("model.ckpt")
            return trainer("ddp", 1).test(Net(), loader(), ckpt_path="model.ckpt", verbose=False)[0].keys() == {"val"}

    assert [result.value for result in succeeded(fit_then(alone))] == [True, None]


def test_remote_urls():
    def save_and_find(fitted):
        fitted.save_checkpoint("memory://runs/a/model.ckpt")
        resumed = trainer("ddp", 1, max_epochs=3)
        resumed.fit(Net(), loader(), ckpt_path=latest_checkpoint("memory://runs"))
        return resumed.ckpt_path, resumed.global_step

    assert fit_then(save_and_find, 1)[0].value == ("memory:///runs/a/model.ckpt", 6)


class Tagging(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint({**checkpoint, "tag": True}, path)


@pytest.mark.parametrize("plugin", [Tagging, AsyncCheckpointIO, lambda: AsyncCheckpointIO(Tagging())])
def test_the_users_checkpoint_io(tmp_path, plugin):
    unbroken = fit("ddp", 2, plugins=[plugin()], **keeping(tmp_path, every_n_train_steps=3))
    assert ("tag" in torch.load(latest_checkpoint(tmp_path))) == (plugin is not AsyncCheckpointIO)
    assert_same(fit("dp", 2, ckpt_path=latest_checkpoint(tmp_path)), unbroken)


@pytest.mark.parametrize("fault", ["full disk", "kill"])
@pytest.mark.parametrize("plugin", [AsyncCheckpointIO, lambda: AsyncCheckpointIO(TorchCheckpointIO())])
def test_an_asynchronous_write_that_fails_leaves_the_previous_checkpoint(tmp_path, plugin, fault):
    def fail(_):
        time.sleep(0.3)  # Long enough for Lightning to ask for the previous file's removal.
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError(errno.ENOSPC, "No space left on device")

    def break_the_disk(trainer, *_):
        if trainer.global_step == 2:
            wait_for_writes(trainer.strategy.checkpoint_io)
            os.fsync = fail

    def callbacks():
        return [pl.callbacks.LambdaCallback(on_train_batch_start=break_the_disk), ModelCheckpoint(tmp_path, "{step}")]

    first, _ = attempt("ddp", 2, callbacks=callbacks, enable_checkpointing=True, plugins=[plugin()])
    assert first.status == -9 if fault == "kill" else "No space left" in first.error
    assert latest_checkpoint(tmp_path) == str(tmp_path / "step=2.ckpt")


def test_asynchronous_saves_still_prune_older_checkpoints(tmp_path):
    fit("ddp", 2, plugins=[AsyncCheckpointIO()], **keeping(tmp_path / "saved", every_n_train_steps=1))
    assert os.listdir(tmp_path / "saved") == ["epoch=1-step=4.ckpt"]


def test_a_plugin_that_fails_in_silence_costs_no_checkpoint(tmp_path):
    class Swallowing(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            if checkpoint["global_step"] == 2:
                super().save_checkpoint(checkpoint, path)

    fit("ddp", 1, plugins=[Swallowing()], **keeping(tmp_path))
    assert torch.load(latest_checkpoint(tmp_path))["global_step"] == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data, at: b"", "empty"),
        (lambda data, at: data[:at], "cut off"),
        (lambda data, at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "does not match its checksum"),
        (lambda data, at: b"\0" + data[1:], "cannot be loaded"),
    ],
    ids=["empty", "truncated", "a flipped bit", "no signature"],
)
def test_a_damaged_ckpt_path_is_named_with_the_cause(tmp_path, damage, cause):
    fit("ddp", 1, **keeping(tmp_path, filename="model"))
    path = tmp_path / "model.ckpt"
    data = path.read_bytes()
    path.write_bytes(damage(data, data.index(torch.load(path)["state_dict"]["branch.weight"].numpy().tobytes())))
    assert_all_fail(attempt("ddp", 2, ckpt_path=path), str(path), cause)
    with pytest.raises(DPXError, match=r"model\.ckpt"):
        load_weights(Net(), path)


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_weights_go_to_and_come_from_urls(name):
    source = Parent()
    export_weights(source, f"memory://bucket/{name}")
    assert os.listdir() == []
    assert_close(load_weights(Parent(), f"memory://bucket/{name}").state_dict(), source.state_dict(), tolerance=0)


def test_a_url_whose_protocol_is_unknown_is_named():
    with pytest.raises(DPXError, match="nowhere://bucket"):
        export_weights(Parent(), "nowhere://bucket/w.pt")


def test_latest_checkpoint_goes_by_progress_and_passes_over_damage(tmp_path):
    assert latest_checkpoint(tmp_path / "absent") is None
    fit("ddp", 1, **keeping(tmp_path / "deep", every_n_train_steps=1, save_top_k=-1, filename="{step}"))
    paths = [tmp_path / "deep" / f"step={step}.ckpt" for step in range(5)]
    paths[1].touch()
    torch.save({"global_step": 99, "state_dict": {}}, tmp_path / "weights only.ckpt")
    assert latest_checkpoint(tmp_path) == str(paths[4])

    paths[4].write_bytes(paths[4].read_bytes()[:2000])
    with pytest.warns(DPXWarning, match="step=4.ckpt"):
        assert latest_checkpoint(tmp_path) == str(paths[3])

    weights = torch.load(paths[3])["state_dict"]["branch.weight"].numpy().tobytes()
    paths[3].write_bytes(paths[3].read_bytes().replace(weights, bytes(len(weights))))
    with pytest.warns(DPXWarning):
        assert latest_checkpoint(tmp_path) == str(paths[2])


def poisoned(self, batch):
    return Net.loss(self, batch) * (torch.nan if self.global_step == 2 and 5 in batch[2] else 1)


@pytest.mark.slices
def test_a_nan_loss_names_its_step_and_rank(kind):
    assert "nan at step 2 (epoch 1) on rank 1" in fit(kind, 2, model=with_loss(poisoned))["warnings"][0]
    assert_all_fail(attempt(kind, 2, model=with_loss(poisoned), options={"on_nonfinite": "error"}), "step 2", "rank 1")


def test_a_nan_loss_can_be_skipped_with_what_it_did_to_batch_norm(kind):
    def bad_input(self, batch):
        return Net.loss(self, (batch[0] * (torch.nan if self.global_step == 2 and 5 in batch[2] else 1), batch[1]))

    run = fit(kind, 2, model=lambda: with_loss(bad_input, Net)(nn.BatchNorm1d(6)), options={"on_nonfinite": "skip"})
    leaving_out = with_loss(lambda self, batch: None if self.global_step == 2 else Net.loss(self, batch), Net)
    assert_close(run["weights"], fit("stock", 1, model=lambda: leaving_out(nn.BatchNorm1d(6)))["weights"])


@pytest.mark.parametrize("last", [True, "link"])
def test_nan_weights_never_replace_or_prune_a_good_checkpoint(tmp_path, last):
    fit("ddp", 2, model=with_loss(poisoned), max_epochs=3, **keeping(tmp_path, every_n_train_steps=1, save_last=last))
    with pytest.warns(DPXWarning, match="not finite"):
        assert torch.load(latest_checkpoint(tmp_path))["global_step"] == 2
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 2
    assert (tmp_path / "epoch=0-step=2.ckpt").exists()


def test_a_mask_of_infinities_is_not_taken_for_divergence(tmp_path):
    def model():
        module = PlainSGD()
        module.register_buffer("mask", torch.full((2,), -torch.inf))
        return module

    assert_matches_stock("ddp", 2, model=model, **keeping(tmp_path / "a"))
    assert latest_checkpoint(tmp_path)


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.other, self.weight = nn.Linear(2, 2), nn.Linear(2, 2), nn.Parameter(torch.randn(2))


def compiled_child(model):
    model.other = torch.compile(model.other)
    return model


@pytest.mark.parametrize(
    "wrap", [lambda m: m, nn.DataParallel, torch.compile, compiled_child, lambda m: torch.compile(nn.DataParallel(m))]
)
def test_wrapped_weights_load_into_the_plain_model(wrap):
    source = Parent()
    expected = {key: value.clone() for key, value in source.state_dict().items()}
    wrapped = wrap(source)
    torch.save(wrapped.state_dict(), "wrapped.pt")
    assert_close(dict(load_weights(Parent(), "wrapped.pt").state_dict()), expected, tolerance=0)
    export_weights(wrapped, "plain.pt")
    assert_close(torch.load("plain.pt"), expected, tolerance=0)
    target = load_weights(wrap(Parent()), "plain.pt")
    assert_close(list(target.state_dict().values()), list(expected.values()), tolerance=0)


@pytest.mark.parametrize("name", ["model.pt", "权重 a.safetensors"])
def test_export_writes_once_from_rank_zero(name):
    def export():
        model = Net()
        model.branch.weight = model.body[3].weight = nn.Parameter(torch.ones(3, 6))
        torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        export_weights(model, f"{torch.distributed.get_rank()}/{name}")
        return model

    model = on_ranks(export, 2)[0]
    assert os.listdir() == ["0"]
    expected = {key: value.clone() for key, value in model.state_dict().items()}
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_close(dict(load_weights(model, f"0/{name}").state_dict()), expected, tolerance=0)


def test_export_from_a_checkpoint_with_objects_in_it_runs_none_of_them():
    class Explosive:
        def __reduce__(self):
            return exec, ("raise SystemExit",)

    torch.save(
        {"state_dict": {"w": torch.ones(1)}, "hyper_parameters": Namespace(a=Path("x"), b=Explosive())}, "a.ckpt"
    )
    export_weights("a.ckpt", "a.pt")
    assert torch.load("a.pt") == {"w": torch.ones(1)}


def test_a_file_that_is_not_weights_is_named():
    Path("notes.pt").write_text("hello")
    with pytest.raises(DPXError, match=r"notes\.pt"):
        load_weights(Net(), "notes.pt")
