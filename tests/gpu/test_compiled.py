"""Compiled code under the global view, on GPUs."""

import pytest
import torch
from compiling.runs import assert_as_eager
from compiling.test_same_run import classifying, mlp
from torch import nn
from toys import loader
from view.sharing import Model

from gpu import hardware
from gpu.test_counts import Deep, normed, steady_step


@pytest.mark.gpu
def test_dropout_and_batch_norm(kind):
    """On real GPUs this is Triton's form of the random stream."""

    def make(compile):
        return Model(classifying, lambda: {"net": compile(mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)))}), loader(14, 7)

    assert_as_eager(make, (kind, 2), backend="inductor" if hardware.real_gpus() else "aot_eager")


@pytest.mark.simulated
@pytest.mark.parametrize("model", [Deep, normed])
def test_buckets_leave_during_a_compiled_backward_and_the_host_does_not_wait(model):
    def compiled():
        module = model()
        module.body.append(nn.Dropout(0.1))
        module.body = torch.compile(module.body, backend="aot_eager", fullgraph=True)
        return module

    step = steady_step("ddp", 2, compiled, {"bucket_cap_mb": 5e-4})
    buckets = [call for call in step.collectives if call.elements > 50]
    assert len({call.kernels for call in buckets}) > 2
    assert buckets[0].kernels < buckets[len(buckets) // 2 + 1].kernels < step.backward_end
    assert [wait for wait in step.waits if wait.kernels < step.backward_end] == []
