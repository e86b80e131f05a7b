"""Names, options, namespaces and the plan."""

import copy
import json
import os
import pydoc
import re
import shutil
import sys
from dataclasses import fields
from inspect import signature
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from adapter.test_evaluation import Predicting
from data.test_loaders import Splitting
from lightning.pytorch.cli import LightningCLI
from ranks import ROOT, assert_all_fail, on_ranks, outcomes, run_script
from torch import nn
from toys import QUIET, Net, assert_close, assert_same, fit, loader, report, trainer

import lightning_dpx
from lightning_dpx import DPXDataParallelStrategy, DPXDDPStrategy
from lightning_dpx.cli.schema import Strategy
from lightning_dpx.options import Options


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"lr_scaling": "cubic"}, ["'cubic'", "'linear'"]),
        ({"lr_scaling": "linear"}, ["base_batch_size"]),
        ({"lr_scaling": "sqrt", "base_batch_size": 0}, ["base_batch_size=0", "at least 1"]),
        ({"lr_warmup_steps": 5}, ["lr_warmup_steps=5", "lr_scaling"]),
        ({"micro_batch_size": 0}, ["micro_batch_size=0", "'auto'"]),
        ({"micro_batch_size": True}, ["micro_batch_size=True"]),
        ({"num_workers": -1}, ["num_workers=-1"]),
        ({"loss_weight": "mean"}, ["'mean'", "'sum'"]),
        ({"stall_timeout": 0}, ["stall_timeout=0"]),
        ({"seed": 2**32}, ["2**32"]),
        ({"fuse_optimizer": "no"}, ["True or False"]),
        ({"micro_batchsize": 2}, ["Did you mean micro_batch_size?"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("strategy", [DPXDDPStrategy, DPXDataParallelStrategy])
def test_bad_options_name_the_value_and_the_remedy(strategy, options, phrases):
    with pytest.raises(ValueError) as caught:
        strategy(**options)
    assert all(phrase in str(caught.value) for phrase in phrases)


@pytest.mark.parametrize("option", [{"shard_optimizer": True}, {"grad_compression": "bf16"}])
def test_dp_points_to_ddp_for_what_it_cannot_do(option):
    with pytest.raises(ValueError, match="dpx_ddp"):
        DPXDataParallelStrategy(**option)


def test_the_signature_and_the_config_have_every_option_with_its_default():
    parameters = signature(DPXDDPStrategy).parameters
    for option in fields(Options):
        assert parameters[option.name].default == option.default
        assert getattr(Strategy, option.name) == option.default or option.name in ("num_workers", "pin_memory")


@pytest.mark.parametrize("name", ["DPXDDPStrategy", "DPXDataParallelStrategy"])
@pytest.mark.parametrize("package", [lightning_dpx, lightning_dpx.pytorch_lightning])
def test_help_describes_every_option_and_its_values(package, name):
    introduction, arguments = pydoc.getdoc(getattr(package, name)).split("\n\nArgs:\n")
    assert "same run" in introduction.splitlines()[0]
    texts = dict(re.findall(r"^    (\w+): (.+(?:\n {8}.+)*)", arguments, re.MULTILINE))
    assert texts.keys() == set(Options.names())
    for option in fields(Options):
        values = re.findall(r"[\[ ]'(\w+)'[,\]]", str(option.type))  # Those of its Literal.
        assert [value for value in values if f'"{value}"' not in texts[option.name]] == []


class Standalone(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.branch, self.seen = Net().body, Net().branch, []

    forward, loss, training_step, configure_optimizers = (
        Net.forward,
        Net.loss,
        Net.training_step,
        Net.configure_optimizers,
    )


@pytest.mark.parametrize(("name", "processes"), [("dpx_ddp", 2), ("dpx_ddp_notebook", 1), ("dpx_dp", 1)])
@pytest.mark.parametrize(("namespace", "model"), [(pl, Net), (pytorch_lightning, Standalone)])
def test_the_names_work_in_both_namespaces(name, processes, namespace, model):
    def go():
        module = model().double()
        fitted = namespace.Trainer(strategy=name, devices=2, max_epochs=2, **QUIET)
        fitted.fit(module, loader(15, 7))
        assert isinstance(fitted.strategy, namespace.strategies.DDPStrategy) == (name != "dpx_dp")
        assert fitted.strategy.plan.slices == (4, 3)
        return dict(module.state_dict())

    assert_close(on_ranks(go, processes)[0], fit("stock", 1, model=Net, data=lambda: loader(15, 7))["weights"])


def test_each_namespace_has_its_own_classes():
    with pytest.raises(ValueError, match="invalid strategy name"):
        pytorch_lightning.Trainer(strategy=DPXDDPStrategy(), **QUIET)
    assert pytorch_lightning.Trainer(strategy=lightning_dpx.pytorch_lightning.DPXDDPStrategy(), **QUIET).world_size == 1


def test_spawned_ranks_return_predictions_and_keep_their_seed():
    def go():
        model, data = Predicting(), Splitting()
        fitted = pl.Trainer(strategy="dpx_ddp_notebook", devices=2, max_epochs=1, **QUIET)
        fitted.fit(model, data)
        seed = fitted.strategy.plan.seed
        torch.seed()
        batches = fitted.predict(model, loader(5000, 2048))
        return torch.cat([batch["more"].row for batch in batches]).tolist(), fitted.strategy.plan.seed == seed

    assert on_ranks(go) == [(list(range(5000)), True)]


class Busy(Net):
    def on_train_start(self):
        torch.ones(2**20).exp()


def test_ranks_are_forked_from_a_process_that_has_computed_on_several_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")

    def go():
        torch.set_num_threads(2)
        model = Busy()
        model.on_train_start()
        pl.Trainer(strategy="dpx_ddp_notebook", devices=2, max_epochs=1, **QUIET).fit(model, loader())
        return torch.get_num_threads(), torch.ones(2**20).sum().item()

    assert on_ranks(go, timeout=40) == [(2, 2**20)]


class WithLoader(Net):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return loader()

    validation_step = pl.LightningModule.validation_step


@pytest.mark.parametrize(
    "strategy",
    [
        "dpx_ddp",
        {
            "class_path": "lightning_dpx.DPXDDPStrategy",
            "init_args": {"micro_batch_size": 3, "find_unused_parameters": True},
        },
    ],
)
def test_lightning_cli(strategy):
    def go():
        sys.argv = ["script"]
        cli = LightningCLI(
            WithLoader, args={"fit": {"trainer": {**QUIET, "strategy": strategy, "devices": 2, "max_epochs": 2}}}
        )
        return report(cli.trainer, cli.model)

    assert_same(on_ranks(go, 2)[0], fit("stock", 1, model=Net))


def test_a_stock_trainer_after_a_dpx_one_is_as_if_alone(kind):
    def go():
        environment, model = dict(os.environ), Net()
        trainer(kind, 1).fit(Net(), loader())
        assert dict(os.environ) == environment and not torch.distributed.is_initialized()
        fitted = trainer("stock")
        fitted.fit(model, loader())
        return report(fitted, model)

    assert_same(on_ranks(go)[0], fit("stock", 1, model=Net))


def test_a_process_group_of_another_size_is_refused():
    def go():
        trainer("ddp", 2).fit(Net(), loader())
        os.environ["LOCAL_RANK"] = "0"
        trainer("ddp", 1).fit(Net(), loader())

    assert_all_fail(outcomes(go, 2), "set up for 1 processes", "has 2")


@pytest.mark.slices
def test_rank_zero_prints_the_plan_with_what_depends_on_the_device_count(capfd):
    plan = fit("ddp", 4, model=lambda: Net(nn.Dropout()), data=lambda: loader(64, 64), options={"num_workers": 1})[
        "plan"
    ]
    printed = capfd.readouterr().out
    assert printed.count("global batch 64 = 4 x 16, 1 workers a process, 4 in all") == 1
    assert "lr 0.02 unchanged" in printed and "dropout" in printed
    assert json.loads(json.dumps(plan.to_dict()))["slices"] == [16] * 4
    assert plan.optimizer_bytes == 2 * plan.gradient_bytes == 2 * plan.model_bytes


def test_a_built_package_has_every_module_its_configs_and_its_type_marker(tmp_path):
    for name in ("lightning_dpx", "conf", "pyproject.toml", "README.md", "LICENSE"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    run_script("-c", "import setuptools; setuptools.setup()", "build_py", "--build-lib", "built", fresh=True)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}

    configs = {"conf" / path for path in files(ROOT / "conf")}
    assert files(tmp_path / "built" / "lightning_dpx") == files(ROOT / "lightning_dpx") | configs
    assert Path("py.typed") in files(ROOT / "lightning_dpx")


WITHOUT_HYDRA = """
import sys
sys.modules.update(hydra=None, omegaconf=None)
from toys import Net, loader, trainer
fitted = trainer("dp", 2)
fitted.fit(Net(), loader())
print("steps:", fitted.global_step)
"""


def test_the_strategies_work_where_hydra_is_not_installed():
    assert "steps: 4" in run_script("-c", WITHOUT_HYDRA, fresh=True)


def test_a_copy_of_a_running_trainers_loop_is_lightnings_own():
    def copy_loop(trainer, _):
        copied = copy.copy(trainer.fit_loop)
        assert type(copied) is pl.loops._FitLoop is not type(trainer.fit_loop)
        assert vars(copied).keys() == before

    def go():
        fitted.fit(Net(), loader())
        return type(fitted.fit_loop), vars(fitted.fit_loop).keys() == before

    fitted = trainer(callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_end=copy_loop)])
    before = set(vars(fitted.fit_loop))
    assert on_ranks(go) == [(pl.loops._FitLoop, True)]
