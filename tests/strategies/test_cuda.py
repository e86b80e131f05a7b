"""The CUDA and NCCL paths. Ranks are spawned, because CUDA does not survive a fork."""

import lightning.pytorch as pl
import pytest
import torch
from adapter.test_evaluation import Predicting, Scored
from exact.test_losses import GAN, contrastive
from ranks import on_ranks
from torch import nn
from toys import QUIET, Net, PlainSGD, assert_close, loader

from lightning_dpx.strategies.factory import make_strategy

GPUS = on_ranks(torch.cuda.device_count)[0]  # Without a driver, counting here would bar later tests from forking.
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")
LAYOUTS = pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("dpx_ddp_spawn", 1),
        pytest.param("dpx_ddp_spawn", 2, marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")),
        pytest.param("dpx_dp", 2, marks=pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")),
    ],
)


class Contrastive(PlainSGD):
    loss = contrastive


def on_gpus(name, devices, options=None, **settings):
    strategy = make_strategy(name, **options or {}) if name else "ddp_spawn"
    return pl.Trainer(strategy=strategy, devices=devices, max_epochs=2, **{**QUIET, "accelerator": "cuda", **settings})


def trained(model, *where, **settings):
    fitted = on_gpus(*where, **settings) if where[0] else on_gpus(*where, use_distributed_sampler=False, **settings)
    fitted.fit(model, loader(16, 7), loader(7, 4))
    return dict(model.state_dict()), {name: float(value) for name, value in fitted.callback_metrics.items()}


@LAYOUTS
@pytest.mark.parametrize("model", [lambda: Net(nn.BatchNorm1d(6)), Contrastive, Scored])
def test_the_run_is_stocks_on_one_gpu(name, devices, model):
    def everything_used():
        module = model()
        module.branch.requires_grad_(isinstance(module, Contrastive))
        return module

    assert_close(
        trained(everything_used(), name, devices, {"pin_memory": True, "num_workers": 1}),
        trained(everything_used(), None, 1),
    )


@LAYOUTS
def test_dropout_in_micro_batches(name, devices):
    options = {"micro_batch_size": 2, "seed": 0}
    assert_close(
        trained(Net(nn.Dropout()), name, devices, options), trained(Net(nn.Dropout()), "dpx_ddp_spawn", 1, options)
    )


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_a_gan_with_sharded_optimizers():
    assert_close(
        trained(GAN(True), "dpx_ddp_spawn", 2, {"shard_optimizer": True}), trained(GAN(True), "dpx_ddp_spawn", 1)
    )


@LAYOUTS
def test_predictions_in_order(name, devices):
    batches = on_gpus(name, devices).predict(Predicting(), loader(5, 4))
    assert [batch["more"].row.tolist() for batch in batches] == [[0, 1, 2, 3], [4]]
