"""Host waits, kernels and collectives of a steady training step, against stock DDP on the same simulated devices."""

import os
from typing import NamedTuple

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from ranks import on_ranks, outcomes, succeeded
from simulated import device, nccl
from slices.test_losses import FOUND
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from toys import PlainSGD, assert_same, fit, loader, report, trainer, with_loss

pytestmark = pytest.mark.simulated


class Step(NamedTuple):
    waits: list
    collectives: list
    kernels: int
    exchanges: int  # On the host.
    backward_end: int  # The backward's last kernel.


class Deep(PlainSGD):
    def __init__(self, layer=nn.Identity):
        super().__init__()
        torch.manual_seed(0)
        blocks = [part for _ in range(10) for part in (nn.Linear(6, 6, bias=False), layer(6), nn.Tanh())]
        self.body[1] = nn.Sequential(*blocks).double()
        del self.branch

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch))
        return loss


def normed():
    return Deep(nn.BatchNorm1d)


class WithMetric(Deep):
    def __init__(self, metric=tm.Accuracy):
        super().__init__()
        self.metric = metric("multiclass", num_classes=3)

    def loss(self, batch):
        self.metric(self(batch[0]), batch[1])
        self.log("metric", self.metric, on_step=True)
        return super().loss(batch)


class LoggingInHooks(Deep):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict({name: parameter.grad.norm() for name, parameter in self.named_parameters()})

    def on_train_batch_end(self, outputs, *_):
        self.log("again", outputs["loss"])


class Manual(Deep):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


def steady_step(kind, devices, model, options=None, batch_size=8, **settings):
    """Of the last rank, from the transfer of the fourth batch to that of the fifth."""

    def go():
        module, marks, backward_ends = model(), [], []

        def mark(batch, dataloader_idx):
            if module.device.index == torch.cuda.current_device() and len(marks) == fitted.global_step:
                exchanges = getattr(getattr(fitted.strategy, "group", None), "exchanges", 0)
                marks.append((len(device.waits), len(nccl.calls), device.native.kernel_count(), exchanges))
            return batch

        def backward(*args):
            type(fitted.precision_plugin).backward(fitted.precision_plugin, *args)
            backward_ends.append(device.native.kernel_count())

        module.on_before_batch_transfer = mark
        fitted = trainer(kind, devices, options, max_epochs=1, **settings)
        fitted.precision_plugin.backward = backward  # A hook on a parameter would be put off until after the exchange.
        fitted.fit(module, loader(6 * batch_size, batch_size // devices if kind == "stock ddp" else batch_size))
        (waits, calls, kernels, exchanges), (waits_end, calls_end, kernels_end, exchanges_end) = marks[3:5]
        backward_end = max(count for count in backward_ends if count < kernels_end)
        return Step(
            device.waits[waits:waits_end],
            nccl.calls[calls:calls_end],
            kernels_end - kernels,
            exchanges_end - exchanges,
            backward_end,
        )

    return on_ranks(go, 1 if kind == "dp" else devices)[-1]


CASES = {
    "plain": (Deep, {}),
    "a masked loss": (with_loss(FOUND["sum / mask.sum()"], Deep), {}),
    "micro-batches": (with_loss(FOUND["ignored labels"], Deep), {"micro_batch_size": 2}),
    "BatchNorm": (normed, {}),
    "a metric by step": (WithMetric, {}),
    "a metric that keeps lists, and waits itself": (lambda: WithMetric(tm.AUROC), {}),
    "logs in hooks": (LoggingInHooks, {}),
    "manual optimization": (Manual, {}),
    "skipping NaN": (Deep, {"on_nonfinite": "skip"}),
}


@pytest.mark.parametrize("name", CASES)
def test_no_wait_before_the_backward_is_queued_and_no_more_than_stock(name):
    model, options = CASES[name]
    ours = steady_step("ddp", 2, model, {"bucket_cap_mb": 1e-3, **options})
    stock = steady_step("stock ddp", 2, model)
    users = {wait.where for wait in stock.waits}
    assert [wait for wait in ours.waits if wait.kernels < ours.backward_end and wait.where not in users] == []
    assert len(ours.waits) <= len(stock.waits), (ours.waits, stock.waits)


@pytest.mark.parametrize("name", ["plain", "BatchNorm", "a metric by step", "logs in hooks", "manual optimization"])
def test_one_gpu_waits_no_more_than_stock(name):
    model, _ = CASES[name]
    assert [wait.what for wait in steady_step("ddp", 1, model).waits] == [
        wait.what for wait in steady_step("stock", 1, model).waits
    ]


@pytest.mark.parametrize("model", [Deep, normed])
@pytest.mark.slices
def test_a_replica_waits_once(model):
    assert [wait.what for wait in steady_step("dp", 2, model).waits] == ["an event"] * 2


@pytest.mark.slices
def test_a_stand_in_waits_once_too():
    assert [wait.what for wait in steady_step("ddp", 3, normed, batch_size=2).waits] == ["an event"]


def test_no_more_collectives_than_stock_and_one_exchange_on_the_host():
    ours, stock = (steady_step(kind, 2, Deep) for kind in ("ddp", "stock ddp"))
    assert (len(ours.collectives), ours.exchanges) == (2, 1)  # The loss's weight, and the one bucket.
    assert len(ours.collectives) <= len(stock.collectives)


def test_batch_norm_costs_no_more_than_torchs_sync_batch_norm():
    ours, plain = (steady_step("ddp", 2, model) for model in (normed, Deep))
    stock = steady_step("stock ddp", 2, normed, sync_batchnorm=True)
    assert ours.kernels <= stock.kernels
    assert len(ours.collectives) == len(plain.collectives) + 20 <= len(stock.collectives)
    assert ours.exchanges == plain.exchanges


def test_dpx_dp_does_not_wait_and_its_batch_norm_costs_no_more_than_on_slices():
    steps = {
        view: [steady_step("dp", 2, model, {"view": view}) for model in (normed, Deep)] for view in ("global", "slice")
    }
    ours, slices = (normed.kernels - plain.kernels for normed, plain in steps.values())
    assert ours <= slices
    assert steps["global"][0].waits == []


def test_batch_norm_keeps_no_float32_copy_of_its_input():
    class Watching(PlainSGD):
        def loss(self, batch):
            x = self.body[0](batch[0].float())
            with torch.autograd.graph.saved_tensors_hooks(lambda saved: self.kept.append(saved) or saved, lambda x: x):
                x = self.body[1](x)
            return x.square().mean()

    def go():
        model = Watching(nn.BatchNorm1d(6)).float()
        model.kept = []
        trainer("ddp", 2, precision="bf16-mixed", max_steps=1).fit(model, loader())
        return [saved.dtype for saved in model.kept if saved.shape == (4, 6)]

    assert on_ranks(go, 2)[0] == [torch.bfloat16]


def test_buckets_leave_between_the_batch_norm_layers():
    step = steady_step("ddp", 2, normed, {"bucket_cap_mb": 1e-3})
    buckets = [call for call in step.collectives if call.elements > 100]
    assert len(buckets) > 2 and buckets[1].kernels < step.backward_end


class Skipping(Deep):
    """The second half of each batch skips a layer, and from the fourth step on a late layer is used early too."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.extra = nn.Linear(3, 3).double()

    def loss(self, batch):
        x, y, index = batch
        if self.global_step >= 3:
            x = x * self.body[3].weight.mean()
        logits = self(x)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            logits = logits + self.extra(logits) * (index % 8 < 4)[:, None]
        return F.cross_entropy(logits, y)


@pytest.mark.parametrize("options", [{}, {"ddp_comm_hook": allreduce_hook}], ids=["", "a hook"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.slices
def test_collectives_start_in_one_order_where_a_rank_skips_a_layer(options, accumulate):
    setup = {"accumulate_grad_batches": accumulate, "max_epochs": 6}

    def go():
        fitted, model = trainer("ddp", 2, {"bucket_cap_mb": 1e-4, **options}, **setup), Skipping()
        fitted.fit(model, loader())
        return report(fitted, model), [call[:3] for call in nccl.calls]

    (run, first), (_, second) = (each.value for each in succeeded(outcomes(go, 2)))
    assert first == second
    assert_same(run, fit("stock", 1, model=Skipping, **setup))


def test_the_simulation_counts_stocks_waits():
    class Reading(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            outputs["loss"].item()

    assert steady_step("stock", 1, Deep).waits == []
    assert len(steady_step("stock", 1, Deep, callbacks=[Reading()]).waits) == 1
