"""On a machine with GPUs, the processes of ``verify`` can train on the CPU, whatever the caller has done before."""

import lightning.pytorch as pl
import pytest
import ranks
import torch
from ranks import on_ranks
from simulated import device, driver
from toys import loader

from lightning_dpx import verify
from lightning_dpx.supervision.subprocesses import on_processes

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _cuda_not_started(monkeypatch, _devices):
    monkeypatch.setattr(ranks, "around_each_rank", lambda function: function())


def test_verify_after_asking_whether_cuda_is_available():
    class Local(pl.LightningModule):
        """It cannot be pickled, like a class in a notebook."""

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 3)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def go():
        if not torch.cuda.device_count():
            driver.install()
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        return str(verify(Local(), loader(), devices=2, steps=2))

    assert "The same run" in on_ranks(go)[0]


def backward():
    x = torch.ones((), requires_grad=True)
    (3 * x).backward()
    return x.grad.item()


def test_processes_can_run_a_backward_after_the_caller_has():
    def go():
        if not torch.cuda.device_count():
            driver.install()
            device.install("cuda", 2)  # For autograd's device threads.
        backward()
        return on_processes(backward, 1)

    assert on_ranks(go) == [[3]]
