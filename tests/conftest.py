import logging
import os
from importlib.util import find_spec

import pytest
import sitecustomize  # noqa: F401  For this process and its forks too.
import torch
import toys
from gpu import hardware

from lightning_dpx.fsdp import choosing
from lightning_dpx.view import replays  # The package is imported once here, so that forked ranks start at no cost.

torch.set_num_threads(1)
choosing.LEAST_ELEMENTS = 1  # So that the layers of a toy are units of their own.
replays.SIGHTINGS = 0  # Runs are short here, and should spend them in replays as long ones do.
for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)
if find_spec("hypothesis"):  # `pytest -m gpu` needs no plugin.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpus", action="store_true", help="fail where GPUs are neither there nor simulated")
    parser.addoption("--simulated-gpus", type=int, default=4, help="how many; with 1, ranks share a card")
    parser.addoption("--all-on-gpus", action="store_true", help="run the CPU's tests on GPUs too")
    parser.addoption("--fsdp", action="store_true", help="put dpx_fsdp in the place of dpx_ddp, to look for faults")
    parser.addoption("--soak", action="store_true", help="also run the long variants, for which CI has no time")
    parser.addoption("--view", choices=["auto", "slice"], default="auto", help="for tests that do not choose one")


def pytest_configure(config):
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"


def pytest_report_header(config):
    if config.option.markexpr == "gpu":
        return hardware.describe()


def pytest_ignore_collect(collection_path, config):
    """The other tests import libraries that a GPU machine may lack."""
    if config.option.markexpr == "gpu" and collection_path.suffix == ".py" and collection_path.parent.name != "gpu":
        return True


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        config.hook.pytest_deselected(items=[each for each in items if each.get_closest_marker("soak")])
        items[:] = [each for each in items if not each.get_closest_marker("soak")]
    items.sort(key=lambda each: not each.get_closest_marker("timeout"))  # The longest first, so that none runs alone.


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if os.path.exists("/sys/class/net/lo"):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.fixture(autouse=True)
def _devices(request, monkeypatch, _own_folder):
    if request.node.get_closest_marker("simulated"):
        hardware.use_simulated(request.config, monkeypatch)
    elif request.node.get_closest_marker("gpu") or request.config.getoption("--all-on-gpus"):
        hardware.use_any(request.config, monkeypatch)


@pytest.fixture(autouse=True)
def _view(request, monkeypatch):
    view = "slice" if request.node.get_closest_marker("slices") else request.config.getoption("--view")
    monkeypatch.setitem(toys.OPTIONS, "view", view)
    monkeypatch.setattr(toys, "SHARDS_ALL_IT_CAN", request.config.getoption("--fsdp"))


@pytest.fixture(params=["auto", "slice"])
def view(request, monkeypatch, _view):
    monkeypatch.setitem(toys.OPTIONS, "view", request.param)
    return request.param


@pytest.fixture(params=["ddp", "dp"])
def kind(request):
    return request.param
