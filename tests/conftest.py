import logging
import os

import pytest
import torch
from hypothesis import settings

import lightning_dpx  # noqa: F401  Imported once here, so that forked ranks start at no cost.

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if os.path.exists("/sys/class/net/lo"):
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(params=["ddp", "dp"])
def kind(request):
    return request.param
