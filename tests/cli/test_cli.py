"""The dpx command and its configs."""

import contextlib
import io
import json
import os
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import sklearn.datasets  # noqa: F401  Imported once here, and not by each forked command.
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from ranks import ROOT, free_port, on_ranks, outcomes, run_script
from supervision.test_faults import slurm
from toys import assert_close

from lightning_dpx import latest_checkpoint, load_weights
from lightning_dpx.cli import schema
from lightning_dpx.cli.main import main
from lightning_dpx.demo import DigitsNet
from lightning_dpx.diagnostics import progress
from lightning_dpx.plan import describe_slices

PROFILES = ["auto", "cpu", "gpu", "gpu_x4", "gpu_x8", "slurm", "torchrun"]
STRATEGIES = {"ddp": "dpx_ddp", "ddp_spawn": "dpx_ddp_spawn", "dp": "dpx_dp"}
SHORT = [
    "trainer.max_epochs=1",
    "model.width=4",
    "trainer.precision=64-true",
    "trainer.enable_progress_bar=false",
    "hardware.num_workers=0",  # The search for workers takes longer than such a run.
]


def dpx(*arguments, status=0, processes=1, environment=None):
    """The command, in a forked process. Returns its standard output, or its standard error if it is to fail."""

    def go():
        sys.argv = ["dpx", *map(str, arguments)]
        out, err, code = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main()
            except SystemExit as exit:
                code = exit.code
        return code, out.getvalue(), err.getvalue()

    first = outcomes(go, processes, environment=environment)[0]
    assert first.error is None, first.error
    code, out, err = first.value
    assert code == status, out + err
    return err if status == 2 else out + err * (status == 1)


def composed(*overrides):
    with initialize_config_module("lightning_dpx.conf", version_base="1.3"):
        return compose("config", list(overrides))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_composes_with_every_strategy(profile, strategy):
    config = composed(f"hardware={profile}", f"strategy={strategy}")
    assert set(config.hardware) == {"accelerator", "devices", "num_nodes", "backend", "num_workers", "pin_memory"}
    assert config.strategy.name == STRATEGIES[strategy]
    assert instantiate(config.strategy).options.num_workers == config.hardware.num_workers


def test_auto_reads_gpus_cores_and_launchers(monkeypatch):
    def auto():
        hardware = composed().hardware
        return hardware.accelerator, hardware.devices, hardware.num_nodes, hardware.pin_memory

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(schema, "usable_cpus", lambda: 6)
    assert auto() == ("cpu", 3, 1, False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert auto() == ("cuda", 8, 1, True)
    for name, value in {"SLURM_NTASKS": "12", "SLURM_NNODES": "3"}.items():
        monkeypatch.setenv(name, value)
    assert auto() == ("cuda", 4, 3, True)
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "10"}.items():
        monkeypatch.setenv(name, value)
    assert auto() == ("cuda", 2, 5, True)


@pytest.mark.slow
def test_the_main_job():
    output = run_script("-m", "lightning_dpx", "train", "hardware=cpu", "hardware.devices=2", fresh=True)
    (folder,) = Path("outputs").glob("*/*")
    assert float(re.search(r"test_accuracy\W+([\d.]+)", output)[1]) >= 0.97
    assert "global batch 64 = 2 x 32" in output
    DigitsNet().load_state_dict(torch.load(folder / "model.pt", weights_only=True))
    assert json.loads((folder / "plan.json").read_text())["slices"] == [32, 32]
    assert "${" not in (folder / "config.yaml").read_text()


def weights(folder):
    return torch.load(Path(folder) / "model.pt")


@pytest.mark.soak
def test_a_sweep_over_devices_and_strategies():
    dpx("train", *SHORT, "hydra.run.dir=alone")
    run_script(
        "-m",
        "lightning_dpx",
        "train",
        "--multirun",
        "hardware=cpu",
        "hardware.devices=2",
        "strategy=ddp,ddp_spawn,dp",
        *SHORT,
    )
    (sweep,) = Path("multirun").glob("*/*")
    for job in range(3):
        assert_close(weights(sweep / str(job)), weights("alone"))


@pytest.mark.slow
def test_a_sweep_over_seeds_under_torchrun_has_one_folder_a_job():
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    run_script(*launch, "-m", "lightning_dpx", "train", "--multirun", "hardware=torchrun", "seed=1,2", *SHORT)
    (sweep,) = Path("multirun").glob("*/*")
    dpx("train", *SHORT, "seed=2", "hydra.run.dir=alone")
    assert_close(weights(sweep / "1"), weights("alone"))
    assert json.loads((sweep / "0" / "plan.json").read_text())["seed"] == 1


def test_slurm_through_its_variables():
    assert "2 x cpu on 2 nodes" in dpx("train", "hardware=slurm", *SHORT, processes=2, environment=slurm)
    dpx("train", *SHORT, "strategy.namespace=pytorch_lightning", "hydra.run.dir=alone")
    assert_close(weights("outputs/slurm-77.0"), weights("alone"))


def test_resume_from_a_runs_folder_and_export():
    folder, settings = "我的 runs/first", [*SHORT[1:], "trainer.max_epochs=2", "hardware=cpu"]
    target = "_target_:lightning.pytorch.callbacks.ModelCheckpoint"
    saver = f"+trainer.callbacks=[{{{target},dirpath:'{folder}',every_n_train_steps:25}}]"
    dpx("train", *settings, saver, f"hydra.run.dir={folder}")
    dpx("train", *settings, f"resume={folder}", "strategy=dp", "hardware.devices=3", "hydra.run.dir=second")
    assert_close(weights("second"), weights(folder))
    assert torch.load(latest_checkpoint(folder))["global_step"] == 25

    dpx("export", latest_checkpoint("second"), "权重 1.safetensors")
    assert_close(
        dict(load_weights(DigitsNet(4).double(), "权重 1.safetensors").state_dict()), weights("second"), tolerance=0
    )


def test_a_plan_for_hardware_that_is_not_here():
    overrides = ["hardware=gpu_x8", "hardware.num_nodes=128", "strategy.batch_size_is=per_device", "data.batch_size=1"]
    plan = json.loads(
        dpx(
            "plan",
            "--json",
            *overrides,
            "strategy.lr_scaling=sqrt",
            "strategy.base_batch_size=64",
            "hardware.num_workers=3",
        )
    )
    assert (plan["devices"], plan["global_batch"], plan["steps_per_epoch"]) == (1024, 1024, 2)
    assert plan["view"] == "slice" and "batch_size_is" in plan["view_reason"]
    assert plan["effective_lr"] == [pytest.approx(0.4)]
    assert plan["gradient_bytes"] == plan["optimizer_bytes"] == 4 * sum(p.numel() for p in DigitsNet().parameters())
    table = " ".join(dpx("plan", *overrides[:2]).split())
    assert "leaves 960 of 1024 devices idle" in table and "view the global batch" in table
    assert "slices 64 x 1, so 960 of 1024 devices are idle (raise the batch size to 1024, or use 64 devices)" in table
    assert re.search(
        r"workers +3 a process, 3 in all", dpx("plan", "hardware=gpu_x4", "strategy=dp", "hardware.num_workers=3")
    )
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("slices", "text"),
    [
        ((4, 3, 3), "1 x 4 + 2 x 3"),
        ((1, 0), "1 x 1, so 1 of 2 devices is idle (raise the batch size to 2, or use 1 device)"),
        (
            (4, 2, 0, 0),
            "1 x 4 + 1 x 2, so 2 of 4 devices are idle (raise the batch size to 16, lower micro_batch_size, or use 2 "
            "devices)",
        ),
    ],
)
def test_slices_in_words(slices, text):
    assert describe_slices(slices) == text


def test_verify_sets_the_exit_status_and_draws():
    """The reference page's example has a run that agrees."""
    plot = ["--plot", "我的 picture.png", "--plot-steps", "2"]
    output = dpx(
        "verify", "strategy.batch_norm=per_device", "model.width=4", "--devices", "2", "--steps", "1", *plot, status=1
    )
    assert "per-device BatchNorm" in output and "As overrides: strategy.batch_norm=global\n" in output
    assert Path("我的 picture.png").read_bytes().startswith(b"\x89PNG")


def test_tune_prints_progress_a_table_and_the_override(monkeypatch):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    with open("said", "w", buffering=1) as said:  # The search runs in processes of its own.
        monkeypatch.setattr(progress, "sys", SimpleNamespace(stderr=said))
        output = dpx("tune", "hardware=cpu", "hardware.devices=2", "--time-limit", "5")
    assert re.match(r"tune: 0 workers load [\d.]+ batches/s", Path("said").read_text())
    assert "#" in output and re.search(r"^hardware.num_workers=\d+$", output, re.MULTILINE)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_own_files_in_any_encoding(encoding):
    files = {
        "hardware/lab.yaml": "# 实验室\naccelerator: cuda\ndevices: 6\n",
        "experiment/mine.yaml": "# @package _global_\n# 我的\ndata:\n  batch_size: 12\n",
        "model/mine.yaml": "_target_: my_model.Model\nwidth: 2\n",
    }
    for name, text in files.items():
        (path := Path("我的 conf") / name).parent.mkdir(parents=True)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    Path("my_model.py").write_text("from lightning_dpx.demo import DigitsNet as Model")
    plan = json.loads(
        dpx("plan", "--config-dir", "我的 conf", "hardware=lab", "--json", "model=mine", "+experiment=mine")
    )
    assert plan["slices"] == [2] * 6
    assert plan["model_bytes"] < 4000


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("train hardware=tpu", "gpu_x8"),
        ("train hardware.devcies=2", "Did you mean devices?"),
        ("train hardware.devices=two", "two"),
        ("train hardware.devices=0", "at least 1"),
        ("train strategy.lr_scaling=cubic", "'linear'"),
        ("train strategy.namespace=fabric", "pytorch_lightning"),
        ("train hardware=gpu_x8 hardware.devices=99", "99 GPUs"),
        ("train hardware=torchrun", "needs a job that torchrun has started"),
        ("train +trainer.max_epoch=2", "max_epoch"),
        ("train trainer.precision=7", "Precision 7"),
        ("train resume=nowhere", "nowhere"),
        ("train model._target_=no.such.Model", "no.such.Model"),
        ("train devices", "KEY=VALUE"),
        ("train +sead=1", "Did you mean seed?"),
        ("train +max_epochs=1", "Did you mean trainer.max_epochs?"),
        ("train trainer.max_epochs=-5", "max_epochs=-5"),
        ("train trainer.enable_progress_bar='no'", "true or false"),
        ("train +trainer.deterministic=no", "true or false"),
        ("train +trainer.limit_train_batches=half", "a number of at least 0"),
        ("train +trainer.logger=csv", "'csv'"),
        ("train ~data hardware=cpu", "train_dataloader"),
        ("train model.lr=-1", "lr=-1"),
        ("train +trainer.val_check_interval=500 hardware=cpu", "500"),
        ("train hardware.devices=1000", "at most 256"),
        ("train hydra.run.dir=/dev/null/run", "/dev/null"),
        ("train --multirun seed=range(1000000000)", "100,000 jobs"),
        ("plan trainer.precision=fp16", "fp16"),
        ("plan trainer.accumulate_grad_batches=0", "accumulate_grad_batches=0"),
        ("plan trainer.accumulate_grad_batches=-2", "accumulate_grad_batches=-2"),
        ("plan trainer.accumulate_grad_batches=1.5", "accumulate_grad_batches=1.5"),
        ("plan trainer.accumulate_grad_batches=1000000000", "at most 65,536"),
        ("plan hardware=gpu hardware.devices=1000000000", "at most 65,536"),
        ("plan hardware=gpu_x8 hardware.num_nodes=1000000000", "at most 8,192"),
        ("plan hardware.num_workers=1000000000", "at most 1024"),
        ("plan data.batch_size=1000000000 strategy.micro_batch_size=1", "limit of 65,536"),
        ("plan hardware=gpu hardware.devices=[1,1]", "different GPU indices"),
        ("verify --devices 1000000000", "limit of 64"),
        ("plan --config-dir nowhere", "nowhere"),
        ("plan data.batch_size=0", "batch_size=0"),
        ("verify --devices 1", "at least 2"),
        ("verify --plot nowhere/a.png", "nowhere is not a folder"),
        ("export nothing.ckpt out.pt", "nothing.ckpt"),
    ],
)
def test_bad_input_gets_a_short_message(arguments, phrase):
    message = dpx(*arguments.split(), status=2)
    assert phrase in message
    assert "Traceback" not in message and len(message.splitlines()) < 14


def test_a_launcher_that_disagrees_with_the_profile():
    message = dpx("train", "hardware=cpu", "hardware.devices=4", status=2, environment=slurm)
    assert "1 tasks on each of 2 nodes" in message and "needs 4 on each of 1" in message


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert "[demo]" in dpx("train", status=2)


def test_the_reference_pages_examples():
    page = (ROOT / "docs" / "reference.md").read_text()
    for name, text in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    commands = re.findall(r"^dpx (.*)$", "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)), re.MULTILINE)
    assert {command.split()[0] for command in commands} == {"train", "plan", "verify", "tune", "export"}
    for command in commands:
        dpx(*shlex.split(command, comments=True))
    assert torch.load(latest_checkpoint("outputs"))["global_step"] == 40  # The first run's 20 steps, and 20 more.
    exported = load_weights(DigitsNet(), "weights.safetensors")
    assert_close(dict(exported.state_dict()), weights("runs/first"), tolerance=0)

    def run_example():
        (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        exec(code, names := {})
        return dict(names["model"].state_dict())

    assert_close(on_ranks(run_example)[0], weights("."), tolerance=0)
