"""A torch that is newer than any that has been run is said once, and only to those who use a dpx strategy."""

import importlib
import sys
import warnings

import pytest
import torch
from ranks import on_ranks
from toys import PlainSGD, loader, trainer

from lightning_dpx.adapter import versions


def said_under(version, action):
    def go():
        versions.warn_if_torch_is_untested.cache_clear()
        torch.__version__ = torch.torch_version.TorchVersion(version)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            action()
        return [str(each.message) for each in caught if each.category.__name__ == "UntestedVersionWarning"]

    return on_ranks(go)[0]


@pytest.mark.parametrize("version", ["2.15.0", "2.100.0.dev20270101+cu130", "3.0.0a0+git1234"])
def test_a_newer_torch_is_said_once_a_process(kind, version):
    def fit_twice():
        for _ in range(2):
            trainer(kind, max_steps=1).fit(PlainSGD(), loader())

    (message,) = said_under(version, fit_twice)
    assert f"torch {version} is newer than 2.14" in message


@pytest.mark.parametrize("version", ["2.9.1", "2.14.7+cpu"])
def test_a_minor_version_that_has_been_run_is_not(version):
    assert said_under(version, trainer) == []


def test_importing_and_stock_strategies_say_nothing():
    def import_and_fit():
        for name in [name for name in sys.modules if name.startswith("lightning_dpx")]:
            del sys.modules[name]
        importlib.import_module("lightning_dpx")
        trainer("stock", max_steps=1).fit(PlainSGD(), loader())

    assert said_under("2.15.0", import_and_fit) == []
