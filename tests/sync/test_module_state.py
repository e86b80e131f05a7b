"""Buffers of every type and layout train, and SyncBatchNorm is a BatchNorm."""

import os

import pytest
import torch
from ranks import on_ranks
from torch import nn
from toys import Net, PlainSGD, assert_close, assert_same, fit, loader, trainer

from lightning_dpx.sync.module_state import digest

TYPES = "bool int8 int16 uint16 uint32 uint64 float8_e4m3fn float8_e5m2 bfloat16 complex64"


def unusual(rank):
    values = torch.arange(25.0).view(5, 5) % (2 + rank) * (torch.arange(5) > 2 - rank)
    diagonal = torch.eye(5) * (rank + 1)
    return {
        **{f"of_{name}": values.to(getattr(torch, name)) for name in TYPES.split()},
        "scalar": torch.tensor(bool(rank)),
        "transposed": values.short().T,
        "expanded": values[0].long().expand(3, 5),
        "coo": diagonal.to_sparse(),
        "csr": diagonal.to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(values, 0.5, 0, torch.qint8),
    }


def as_lists(buffers):
    dense = {name: each.dequantize() if each.is_quantized else each.to_dense() for name, each in buffers.items()}
    return {name: each.tolist() for name, each in dense.items()}


def test_each_rank_trains_with_rank_0s_buffers_of_any_type(kind, view):
    def go():
        model = PlainSGD()
        model.register_buffer("empty", torch.empty(0, 2, dtype=torch.int16))
        for name, buffer in unusual(int(os.environ.get("LOCAL_RANK", 0))).items():
            model.register_buffer(name, buffer)
        fitted = trainer(kind, 2, precision="32-true")
        fitted.fit(model, loader(), loader())
        fitted.save_checkpoint("last.ckpt")
        assert fitted.strategy.plan.view == ("slice" if view == "slice" else "global")
        return as_lists({name: getattr(model, name) for name in unusual(0)}), dict(model.named_parameters())

    expected = fit("stock", 1)["weights"]
    for buffers, weights in on_ranks(go, 2 if kind == "ddp" else 1):
        assert buffers == as_lists(unusual(0))
        assert_close(weights, expected)


def test_a_digest_tells_buffers_of_any_type_apart():
    first, again, other = (digest(unusual(rank).values()) for rank in (0, 0, 1))
    assert first == again
    assert all(a != b for a, b in zip(first, other))


class WithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


class PlainWithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(("kind", "devices"), [("ddp", 1), ("ddp", 2), ("dp", 2)])
def test_sync_batch_norm_and_its_subclasses_equal_batch_norm(kind, devices, view):
    run = fit(kind, devices, model=lambda: Net(nn.Sequential(nn.SyncBatchNorm(6, affine=False), WithActivation(6))))
    assert_same(
        run, fit("stock", 1, model=lambda: Net(nn.Sequential(nn.BatchNorm1d(6, affine=False), PlainWithActivation(6))))
    )


def test_sync_batch_norm_is_torchs_own_after_the_call():
    def go():
        before = nn.SyncBatchNorm.forward
        trainer("ddp", 1).fit(Net(nn.SyncBatchNorm(6)), loader())
        return nn.SyncBatchNorm.forward is before

    assert on_ranks(go) == [True]
