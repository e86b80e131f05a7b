"""`verify` names each fault, and raises no false alarm."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from exact.test_losses import FOUND, GAN, contrastive, each, hidden
from ranks import on_ranks
from torch import nn
from torch.utils.data import DataLoader, default_collate
from toys import Augmented, Net, assert_close, loader, rows, with_loss

from lightning_dpx import verify


def verified(model, data=None, **options):
    return on_ranks(lambda: verify(model, data or loader(21, 7), **options))[0]


def ungathered(self, batch):
    return F.cross_entropy(self(batch[0]) @ self.branch(batch[0]).T, torch.arange(len(batch[0])))


def mixup(samples):
    x, y, indices = default_collate(samples)
    return (x + x.flip(0)) / 2, y, indices


class Dividing(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(32, 8 // self.trainer.world_size)


@pytest.mark.parametrize(
    ("model", "data", "options", "cause", "fix"),
    [
        (Net(nn.Dropout()), None, {}, "dropout", "micro_batch_size"),
        (Net(nn.BatchNorm1d(6)), None, {"batch_norm": "per_device"}, "per-device BatchNorm", "global"),
        (with_loss(hidden)(), None, {}, "unknown denominator", "loss_weight"),
        (with_loss(lambda s, b: each(s, b).sum())(nn.BatchNorm1d(6)), None, {}, "unknown denominator", "loss_weight"),
        (with_loss(ungathered)(), None, {}, "compares samples", "gather_batch"),
        (with_loss(ungathered)(nn.BatchNorm1d(6)), None, {"strategy": "dpx_dp"}, "compares samples", "gather_batch"),
        (Net(), Dividing(), {}, "divides its batch", "undivided"),
        (Net(), None, {"batch_size_is": "per_device"}, "grows", "batch_size_is"),
        (Net(), DataLoader(rows(16), 8, collate_fn=mixup), {}, "collation", "dataset"),
        (Net(), None, {"grad_compression": "bf16"}, "lossy", "grad_compression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(model, data, options, cause, fix):
    result = verified(model, data, **options)
    assert not result
    assert cause in result.cause and fix in result.fix
    assert "step 0" in str(result)


def test_the_first_step_that_differs_is_named():
    assert verified(with_loss(lambda s, b: each(s, b).mean() * (1 + (b[2][0] == 18)))()).step == 2


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Net(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))), {"devices": 3}),
        (Net(nn.BatchNorm1d(6)), {"strategy": "dpx_dp", "trainer": {"accumulate_grad_batches": 2}}),
        (Net(nn.Dropout()), {"micro_batch_size": 2}),
        (with_loss(contrastive)(), {}),
        (with_loss(FOUND["sum / mask.sum()"])(), {}),
        (GAN(toggles=True), {}),
    ],
)
def test_no_false_alarm(model, options):
    result = verified(model, DataLoader(Augmented(21), 7, shuffle=True), **options)
    assert result, result
    assert result.precision == "float64"


def test_a_model_that_needs_float32_is_verified_in_it():
    result = verified(with_loss(lambda s, b: F.cross_entropy(s(b[0].float()), b[1]))().float())
    assert result and result.precision == "float32"


def test_the_model_and_the_generators_are_untouched():
    def go():
        model = Net(nn.BatchNorm1d(6)).float()
        before = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
        verify(model, loader())
        assert_close((dict(model.state_dict()), torch.get_rng_state()), before, tolerance=0)
        return model.seen, model._trainer

    assert on_ranks(go) == [([], None)]
