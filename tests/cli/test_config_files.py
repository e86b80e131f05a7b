"""The config files that users write: profiles, primary configs, and files past the limits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from hydra.utils import instantiate
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from ranks import ROOT, outcomes

from cli.test_cli import dpx
from lightning_dpx.cli import settings


def write(name, text):
    (path := Path("conf", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def plan(*arguments):
    return json.loads(dpx("plan", "--json", "--config-dir", "conf", *arguments))


def test_the_users_profile_wins_over_the_built_in_one_and_may_list_gpus():
    write("hardware/gpu.yaml", "accelerator: cuda\ndevices: [2, 3]\nnum_workers: '6'\n")
    made = plan("hardware=gpu")
    assert (made["devices"], made["loaders"][0]["num_workers"]) == (2, 6)


@pytest.mark.parametrize(("text", "devices"), [("", 8), ("devices: '2'\n", 2)])
def test_keys_that_a_profile_leaves_out_are_the_default_profiles(monkeypatch, text, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    write("hardware/lab.yaml", text)
    made = plan("hardware=lab")
    assert (made["accelerator"], made["devices"], made["loaders"][0]["num_workers"]) == ("cuda", devices, "auto")


def test_a_plan_of_another_apps_config_whose_model_uses_its_logger():
    shutil.copytree(ROOT / "examples" / "hydra_app", "conf")
    write(
        "logging_net.py",
        """
from lightning_dpx.demo import DigitsNet

class Net(DigitsNet):
    def on_fit_start(self):
        self.logger.experiment.add_text("note", "text")
        open(f"{self.logger.log_dir}/note.txt", "w").close()
""",
    )
    made = plan("hardware.devices=2", "+model._target_=logging_net.Net", "+data._target_=lightning_dpx.demo.Digits")
    assert made["slices"] == [32, 32]


def in_own_app(profile, *, with_schema=True):
    lines = (ROOT / "examples" / "hydra_app" / "config.yaml").read_text().splitlines(keepends=True)
    write("config.yaml", "".join(line for line in lines if with_schema or "dpx_schema" not in line))
    write("hardware/lab.yaml", profile)
    with initialize_config_dir(str(Path("conf").absolute()), version_base="1.3"):
        return compose("config", ["hardware=lab"])


def test_a_short_profile_in_the_users_own_app():
    config = in_own_app("accelerator: cuda\ndevices: 2\nnum_workers: '6'\n")
    assert OmegaConf.to_container(config.trainer, resolve=True)["num_nodes"] == 1
    assert instantiate(config.strategy).options.num_workers == 6


@pytest.mark.parametrize(("with_schema", "phrase"), [(True, "num_worker"), (False, "Did you mean num_workers")])
def test_a_misspelled_profile_key_in_the_users_own_app(with_schema, phrase):
    with pytest.raises((HydraException, OmegaConfBaseException)) as caught:
        instantiate(in_own_app("num_worker: 6\n", with_schema=with_schema).strategy)
    assert phrase in f"{caught.value} {caught.value.__cause__}"


def doubling(reference):
    return "k0: &k0 [1, 1]\n" + "".join(f"k{n + 1}: &k{n + 1} {reference(f'k{n}')}\n" for n in range(40))


BAD_FILES = {
    "large": ("# " + "x" * 1_000_000, "limit is 1,000,000"),
    "deep": ("a: " + "[" * 5000 + "]" * 5000, "limit of 32 levels"),
    "aliases that double": (doubling(lambda key: f"[*{key}, *{key}]"), "limit of 50,000"),
    "an alias inside its anchor": ("a: &a [*a]", "limit of 50,000"),
    "a defaults list that includes itself": ("defaults: [lab]", "includes itself"),
    "no space after the colon": ("devices:2", "a space after the colon"),
    "a misspelled key": ("num_worker: 6", "Did you mean num_workers?"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(name):
    text, phrase = BAD_FILES[name]
    write("hardware/lab.yaml", text)
    assert phrase in dpx("plan", "--config-dir", "conf", "hardware=lab", status=2)


def test_interpolations_that_double_are_refused(monkeypatch):
    monkeypatch.setattr(settings, "MAX_RESOLVING_SECONDS", 0.3)
    text = "model: {_target_: a.Model}\n" + doubling(lambda key: f"'${{{key}}}${{{key}}}'")
    assert outcomes(lambda: settings.prepare(OmegaConf.create(text)))[0].status == 2
