"""The step engine on its own, without a Trainer. The loss is over w * x at w = 1, for the rows 1, 2, 3, 4."""

from contextlib import nullcontext

import pytest
import torch

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch, as_micro_batches
from lightning_dpx.errors import Notes
from lightning_dpx.options import Options
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.parallel.threads import ThreadParallelism
from lightning_dpx.patching import Patches
from lightning_dpx.slices.shares import Weigher
from lightning_dpx.slices.step import SliceStep
from lightning_dpx.step.base import Batch, BatchHooks, StepContext
from lightning_dpx.step.engine import StepEngine
from lightning_dpx.step.framework import BackwardRequest
from lightning_dpx.step.global_step import GlobalCache, GlobalStep
from lightning_dpx.step.selector import Selector
from lightning_dpx.sync.metrics import Metrics

ROWS, CPU = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64), torch.device("cpu")


class Bare:
    step = epoch = 0
    default_dtype = nullcontext

    def transfer(self, module, batch, device, dataloader_idx):
        return batch

    def call_step(self, module, hook, batch):
        return getattr(module, hook)(batch)

    def has_compiled_code(self):
        return True  # It keeps the check at the start away.

    def prepare_loss(self, loss, *, with_hooks):
        return loss

    def backward(self, loss, module, request):
        loss.backward()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def training_step(self, x):
        above_1 = x > 1
        return {"loss": (self.w * x * above_1).sum() / above_1.sum(), "rows": x}


@pytest.mark.parametrize(
    ("view", "devices", "micro_batch_size"),
    [
        *[("slice", *case) for case in [(1, None), (1, 3), (3, None), (2, 1), (5, None)]],
        *[("global", devices, None) for devices in (1, 3, 5)],
    ],
)
def test_one_global_batch_in_and_one_result_out(view, devices, micro_batch_size):
    model, options, notes = Model(), Options(micro_batch_size=micro_batch_size), Notes(speaks=True)
    if devices == 1:
        parallelism = Parallelism(model, options, CPU, SoloGroup(), notes)
    else:
        parallelism = ThreadParallelism(model, options, [CPU] * devices, notes, own_fields=lambda device: {})
    row_ranges = parallelism.layout.row_ranges(4)
    micro_batches = as_micro_batches(row_ranges, [ROWS[each.window] for own in row_ranges for each in own])
    loaded = GlobalBatch(micro_batches, 4, micro_batch_size=micro_batch_size)
    if view == "global":
        loaded = GlobalBatch([[MicroBatch(ROWS, 0, 4)]], 4, form="unsliced")
    batch = Batch(loaded, "training_step", seed=0, hooks=BatchHooks(exist=True, use_outputs=True))
    context = StepContext(parallelism, Bare(), Metrics(), signals=lambda: 2)
    with Patches() as patches:
        parallelism.set_up(patches, training=True, manual_optimization=False)
        parallelism.show(is_global=view == "global")
        if view == "global":
            step = GlobalStep(context, batch, Selector("training", view, SoloGroup(), notes), GlobalCache())
        else:
            step = SliceStep(context, batch, "of the test", Weigher(notes), set())
        result = StepEngine(context).run(step, (step.for_hooks,), BackwardRequest(accumulation=2))

    assert (result.loss, model.w.grad.item()) == pytest.approx((3, 1.5), abs=1e-12)
    assert step.output["rows"].tolist() == [1, 2, 3, 4]
    assert result.signals == 2
    assert notes.by_topic == {}
