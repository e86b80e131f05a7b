"""Dealt windows on GPUs: the run of one, and a host that waits once a window."""

from functools import partial

import pytest
import torch
from dealing.runs import Small, dealt, model_with, ones, same_run
from dealing.test_windows import Everything
from ranks import on_ranks
from simulated import device
from torch import nn
from toys import PlainSGD, loader, trainer

pytestmark = pytest.mark.gpu


def test_norms_metrics_and_logs(kind):
    run = same_run(kind, 2, model=Everything, data=partial(ones, 18), val=lambda: loader(6, 1), gradient_clip_val=0.3)
    assert dealt(run) == list(range(18))


def test_a_buffer_that_first_changes_late(kind):
    def __init__(self):
        Small.__init__(self)
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def extra(self, batch, batch_idx):
        if self.current_epoch == 1 and batch_idx == 9:
            self.scale.data.mul_(2)
        return self.scale.clone()

    run = same_run(kind, 2, model=model_with(__init__=__init__, extra=extra))
    assert run["weights"]["scale"] == 2


@pytest.mark.simulated
def test_the_host_waits_once_a_window(kind):
    class Counting(PlainSGD):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), on_epoch=True)
            return loss

        def on_before_optimizer_step(self, optimizer):
            self.seen.append(len(device.waits))

    def run():
        module = Counting(nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.3)))
        del module.branch  # An unused parameter costs a wait of its own.
        fitted = trainer(kind, 2, max_epochs=1, accumulate_grad_batches=8)
        fitted.fit(module, loader(40, 1))
        assert fitted.strategy.plan.loaders[0].verdict == "dealt"
        return [(wait.what, wait.where) for wait in device.waits[module.seen[2] : module.seen[3]]]

    for waits in on_ranks(run, 2 if kind == "ddp" else 1):
        assert len(waits) == (1 if kind == "ddp" else 2), waits  # Once for each device of the process.
