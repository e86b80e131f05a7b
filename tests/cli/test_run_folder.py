"""`dpx train` never loses work, and what its folder records is what ran."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock
from ranks import ROOT
from toys import assert_close

from cli.test_cli import dpx, weights
from lightning_dpx import latest_checkpoint

MODULE = '''
import os, signal
import lightning.pytorch as pl
import torch


class Line(pl.LightningModule):
    """It gets SIGTERM at the step that the file `stop` names."""

    def __init__(self, lr=0.1, noise=0.0, optimizer=torch.optim.SGD, **others):
        super().__init__()
        self.save_hyperparameters(ignore=["optimizer"] * (optimizer is torch.optim.SGD))
        self.make_optimizer = optimizer
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, x):
        if os.path.exists("stop") and self.global_step + 1 == int(open("stop").read()):
            os.kill(os.getpid(), signal.SIGTERM)
        assert self.hparams.get("token") == os.environ.get("MY_TOKEN")
        return (self.line(x) - 3 * x).square().mean() + self.hparams.noise * self.line.bias.sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(-1, 1, 8)[:, None], 2, shuffle=True)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=self.hparams.lr)
'''
CONFIG = """
hardware: {accelerator: cpu, devices: 1, num_workers: 0}
model: {_target_: line.Line, lr: 0.1, noise: 0.0}
trainer: {max_epochs: 2, enable_progress_bar: false, enable_model_summary: false}
"""
SAVER = "_target_:lightning.pytorch.callbacks.ModelCheckpoint"


@pytest.fixture(autouse=True)
def _project(_own_folder):
    Path("conf").mkdir()
    Path("conf/line.py").write_text(MODULE)
    Path("conf/config.yaml").write_text(CONFIG)


def train(*overrides, folder="run", stop=None, **how):
    if stop:
        Path("stop").write_text(str(stop))
        how["status"] = 143
    output = dpx("train", "--config-dir", "conf", *overrides, f"hydra.run.dir={folder}", **how)
    Path("stop").unlink(missing_ok=True)
    return output


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix not in (".log", ".lock"))
    return {path: path.read_bytes() for path in paths}


def recorded(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_it_says_whether_it_starts_or_resumes_and_records_each_start():
    assert "starting a new run in" in train(stop=3)
    assert "resuming from step 3 of " in train("trainer.max_epochs=3")
    before = files("run")
    assert "no step was left" in train("trainer.max_epochs=3", "hardware.num_workers=null")
    assert recorded("run")["hardware"]["num_workers"] == 0
    assert Path("run/run.json").read_bytes() == before[Path("run/run.json")]
    starts = json.loads(Path("run/run.json").read_text())["starts"]
    assert [(each["step"], each["changes"]) for each in starts] == [(0, {}), (3, {"trainer.max_epochs": [2, 3]})]
    train("trainer.max_epochs=3", folder="unbroken")
    assert_close(weights("run"), weights("unbroken"), tolerance=0)


def test_changed_settings_are_refused_by_name_and_leave_the_folder_as_it_was():
    train(stop=5)
    before = files("run")
    assert "overrides model.lr=0.001 (was 0.1)" in train("model.lr=0.001", "+allow_changes=[model]", status=2)
    assert "overrides seed=1 (was 0)" in train("+seed=1", "+resume=run", folder="other", status=2)
    assert "allow_changes=[model.noise]" in train("model.noise=0.5", status=2)
    assert "past that already, at 5" in train("+trainer.max_steps=2", status=2)
    assert files("run") == before
    assert "with model.noise=0.5 (was 0.0)" in train("model.noise=0.5", "+allow_changes=[model.noise]")
    assert recorded("run")["model"]["noise"] == 0.5


def test_a_second_sweep_into_one_folder_is_refused_and_a_job_resumes_by_its_number():
    sweep = ("train", "--config-dir", "conf", "--multirun", "hydra.sweep.dir=.")
    dpx(*sweep, "model.lr=0.1,0.2")
    before = files(".")
    assert "model.lr=0.3 (was 0.1)" in dpx(*sweep, "model.lr=0.3,0.4", status=2)
    assert files(".") == before
    assert "holds 2 runs" in train("+resume=.", status=2)
    assert "resume is empty" in train("+resume=", status=2)
    assert "resuming from step 8 of " in train("+resume=0", "trainer.max_epochs=3")


def test_a_new_run_in_a_used_folder_keeps_the_old_one_apart():
    train("trainer.max_epochs=3")
    old = weights("run")
    train("+resume=false", "model.lr=0.05", stop=2)
    assert not Path("run/model.pt").exists()
    assert torch.load(latest_checkpoint("run"))["global_step"] == 2
    assert "resuming from step 2" in train("model.lr=0.05")
    assert_close(weights("run/dpx-earlier/1"), old, tolerance=0)
    assert recorded("run/dpx-earlier/1")["model"]["lr"] == 0.1
    assert "resuming from step 12" in train("trainer.max_epochs=3", folder="run/dpx-earlier/1")


def test_a_job_that_is_started_again_goes_on_from_its_own_work():
    train("+resume=false", stop=2, folder="first")
    requeued = {"environment": lambda _: {"SLURM_RESTART_COUNT": "1"}}
    assert "resuming from step 2" in train("+resume=false", stop=3, folder="first", **requeued)
    assert "resuming from step 3" in train("+resume=first", stop=6)
    assert "resuming from step 6" in train("+resume=first")


def test_checkpoints_in_a_shared_folder_elsewhere_resume_their_own_run():
    own = [
        "+trainer.logger={_target_:lightning.pytorch.loggers.CSVLogger,save_dir:elsewhere}",
        f"+trainer.callbacks=[{{{SAVER},dirpath:shared}}]",
    ]
    train(*own, "model.lr=0.2", folder="further")
    assert "starting a new run" in train(*own, stop=3)
    assert "resuming from step 3" in train(*own)


def test_a_copy_of_a_folder_goes_on_from_its_own_checkpoints():
    train(stop=3)
    shutil.copytree("run", "copy")
    train()
    assert "resuming from step 3" in train(folder="copy")


def test_a_checkpoint_without_a_config_still_shows_its_rate_and_seed():
    train(stop=3)
    checkpoint = torch.load(latest_checkpoint("run"))
    del checkpoint["dpx_train"]
    torch.save(checkpoint, "lone.ckpt")
    message = train("+resume=lone.ckpt", "model.lr=0.2", "+seed=1", folder="other", status=2)
    assert "seed=1 (was 0), model.lr=0.2 (was 0.1)" in message


def test_a_folder_whose_name_looks_like_a_chain_of_urls():
    train(folder="lr::0.1", stop=5)
    assert torch.load(latest_checkpoint("lr::0.1"))["global_step"] == 5
    assert "resuming from step 5" in train(folder="lr::0.1")


def test_a_diverged_run_keeps_the_good_weights_and_fails():
    train()
    good = weights("run")
    assert "has diverged" in train("+resume=false", "model.lr=1e30", status=1)
    assert_close(weights("run"), good, tolerance=0)


def test_a_folder_that_is_in_use_or_holds_the_users_config_is_refused():
    assert "would overwrite" in train(folder="conf", status=2)
    Path("run").mkdir()
    with FileLock("run/.dpx-run.lock"):
        assert "Another job is training" in train(status=2)


def test_no_file_holds_a_secret_and_a_new_one_resumes(monkeypatch):
    secret = """
token: ${oc.env:MY_TOKEN}
model:
  _target_: line.Line
  token: ${token}
  headers: ["Bearer ${token}"]
  client: {_target_: argparse.Namespace, key: "${token}"}
"""
    Path("conf/secret.yaml").write_text("defaults: [config, _self_]" + secret)
    monkeypatch.setenv("MY_TOKEN", "first-s3cr3t")
    train("--config-name", "secret", stop=5)
    monkeypatch.setenv("MY_TOKEN", "second-s3cr3t")
    assert "resuming from step 5" in train("--config-name", "secret")
    assert [path for path, content in files("run").items() if b"s3cr3t" in content] == []
    assert recorded("run")["token"] == "${oc.env:MY_TOKEN}"
    assert torch.load(latest_checkpoint("run"))["hyper_parameters"]["headers"] == ["Bearer ${oc.env:MY_TOKEN}"]


def test_a_precision_from_the_environment_is_a_setting():
    precision = "+trainer.precision=${oc.env:PRECISION}"
    train(precision, stop=3, environment=lambda _: {"PRECISION": "32-true"})
    assert "64-true (was 32-true)" in train(precision, status=2, environment=lambda _: {"PRECISION": "64-true"})


def test_hyperparameters_with_objects_resume_in_their_own_folder():
    partial = "+model.optimizer={_target_:torch.optim.Adam,_partial_:true}"
    train(partial, "+model.out=${hydra:runtime.output_dir}", stop=3)
    assert "runs code" in train(partial, "+model.out=${hydra:runtime.output_dir}", "+resume=run", folder="b", status=2)
    assert "resuming from step 3" in train(partial, "+model.out=${hydra:runtime.output_dir}")


def test_a_runs_config_repeats_the_run():
    train("+seed=4", "model.lr=0.05")
    Path("conf/line.py").rename("line.py")
    dpx("train", "--config-dir", "run", "--config-name", "config", "hydra.run.dir=again")
    assert_close(weights("again"), weights("run"), tolerance=0)


@pytest.mark.parametrize("name", ["run-folder-1", "run-folder-2"])
def test_folders_of_earlier_releases_resume_to_their_unbroken_runs(name):
    """Each has the checkpoint of step 25, and the weights of step 40."""
    released = ROOT / "tests" / "fixtures" / name
    shutil.copytree(released, "run", ignore=shutil.ignore_patterns("model.pt"))
    overrides = yaml.safe_load((released / ".hydra" / "overrides.yaml").read_text())
    assert "model.lr=0.2 (was 0.1)" in dpx("train", *overrides, "model.lr=0.2", "hydra.run.dir=run", status=2)
    assert "resuming from step 25" in dpx("train", *overrides, "hydra.run.dir=run")
    assert_close(weights("run"), weights(released))


def test_export_never_replaces_a_checkpoint_and_refuses_other_files():
    train()
    for name in ("best.ckpt", "last.ckpt", "last.pt"):
        shutil.copy(latest_checkpoint("run"), name)
    Path("notes.txt").write_text("epoch,loss\n")
    torch.save({"epoch": 1}, "plain.pt")
    before = files(".")
    assert "last.ckpt" in dpx("export", "best.ckpt", "last.ckpt", status=2)
    assert "is a checkpoint" in dpx("export", "best.ckpt", "last.pt", status=2)
    assert "is no checkpoint" in dpx("export", "notes.txt", "out.pt", status=2)
    assert "is no weights file" in dpx("export", "best.ckpt", "notes.txt", status=2)
    assert "has no tensors" in dpx("export", "plain.pt", "out.pt", status=2)
    assert files(".") == before
