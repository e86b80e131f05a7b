"""On GPUs, both strategies give the run of stock Lightning on one GPU."""

import os

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from adapter.test_evaluation import Scored
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import on_ranks
from slices.test_losses import FOUND, GAN, UNEVEN, contrastive, each, kept
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toys import (
    Augmented,
    Net,
    PlainSGD,
    assert_close,
    assert_matches_stock,
    assert_same,
    fit,
    loader,
    trainer,
    with_loss,
)
from view.runs import assert_all_match, run_all
from view.test_models import OWN

from lightning_dpx import gather_batch
from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank
from lightning_dpx.sync.batch_statistics import global_batch_norm
from lightning_dpx.view import rng

pytestmark = pytest.mark.gpu


def test_one_gpu():
    assert_matches_stock("ddp", 1, {"num_workers": 1}, model=Scored, val=lambda: loader(7, 4), **UNEVEN)


def test_logs_and_metrics(kind):
    assert_matches_stock(kind, 2, model=Scored, val=lambda: loader(7, 4), **UNEVEN)


@pytest.mark.parametrize(
    ("middle", "micro_batch_size"), [(nn.Identity, None), (nn.Identity, 2), (lambda: nn.BatchNorm1d(6), None)]
)
def test_a_slice_without_labels_does_not_spread_its_nan(middle, micro_batch_size):
    model = lambda: with_loss(FOUND["sum / mask.sum()"])(middle())  # noqa: E731
    options = {"micro_batch_size": micro_batch_size, "bucket_cap_mb": 1e-5}
    assert_matches_stock("ddp", 3, options, model=model, accumulate_grad_batches=2, **UNEVEN)


DEEP_DIVISIONS = {
    "a division in the middle": lambda s, b: (each(s, b) / kept(b).sum() * kept(b)).sum(),
    "class weights of 0": lambda s, b: F.cross_entropy(s(b[0]), kept(b).long(), torch.tensor([0.0, 1, 1]).to(b[0])),
}


@pytest.mark.slices
@pytest.mark.parametrize("name", DEEP_DIVISIONS)
@pytest.mark.parametrize(("middle", "micro_batch_size"), [(nn.Identity, 2), (lambda: nn.BatchNorm1d(6), None)])
def test_a_nan_from_deep_in_a_loss_without_weight_does_not_spread(name, middle, micro_batch_size):
    options = {"micro_batch_size": micro_batch_size, "loss_weight": lambda batch: kept(batch).sum()}
    assert_matches_stock("ddp", 3, options, model=lambda: with_loss(DEEP_DIVISIONS[name])(middle()), **UNEVEN)


class Convolutional(PlainSGD):
    """BatchNorm in every form that the kernels take, and under a gradient penalty."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(6, momentum=None))
        torch.manual_seed(0)
        plain = nn.BatchNorm2d(3, affine=False, track_running_stats=False)
        layers = nn.Conv2d(1, 3, 2, padding=1, bias=False), nn.BatchNorm2d(3), nn.Tanh(), plain
        self.images = nn.Sequential(*layers).double().to(memory_format=torch.channels_last)

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        logits = self(x) + self.images(x.view(-1, 1, 2, 2))[:, :, 0, 1]
        (slope,) = torch.autograd.grad(logits.square().sum(), x, create_graph=True)
        return F.cross_entropy(logits, batch[1]) + 0.01 * slope.square().mean()


def test_batch_norm_with_uneven_and_empty_slices(kind):
    assert_matches_stock(kind, 3, model=Convolutional, data=lambda: loader(9, 7), val=lambda: loader(5, 4))


def test_batch_norm_where_the_first_rank_has_no_values():
    def later_rows(self, batch):
        return self(batch[0][batch[2] % 8 >= 4]).square().mean()

    assert_matches_stock("ddp", 2, model=lambda: with_loss(later_rows)(nn.BatchNorm1d(6)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gather_batch_in_a_checkpointed_block(kind, reentrant):
    def recomputed(self, batch):
        def block(x):
            return self(x) @ gather_batch(self.branch(x)).T

        return checkpoint(block, batch[0].clone().requires_grad_(), use_reentrant=reentrant).logsumexp(1).mean()

    assert_matches_stock(kind, 2, model=with_loss(recomputed), **UNEVEN)


def test_a_contrastive_loss_with_a_stand_in():
    assert_matches_stock("ddp", 2, model=with_loss(contrastive), data=lambda: loader(15, 7))


def test_a_gan_with_sharded_optimizers():
    options = {"shard_optimizer": True, "bucket_cap_mb": 1e-4}
    assert_matches_stock("ddp", 2, options, model=lambda: GAN(True), **UNEVEN)


def test_dropout_in_micro_batches():
    setup = {"model": lambda: Net(nn.Dropout()), "options": {"micro_batch_size": 2, "seed": 0}}
    assert_same(fit("ddp", 2, **setup), fit("ddp", 1, **setup))


def test_predictions_come_in_order(kind):
    class Centring(PlainSGD):
        def predict_step(self, batch):
            return batch[2] - gather_batch(batch[2]).min()

    def predict():
        return [batch.tolist() for batch in trainer(kind, 2).predict(Centring(), loader(9, 4))]

    assert on_ranks(predict, 2 if kind == "ddp" else 1)[0] == [[0, 1, 2, 3], [0, 1, 2, 3], [0]]


@pytest.mark.parametrize(("kind", "precision"), [("ddp", "bf16-mixed"), ("ddp", "16-mixed"), ("dp", "16-mixed")])
def test_mixed_precision_is_the_same_up_to_its_rounding(kind, precision):
    def run(kind, devices):
        def go():
            scaler = torch.amp.GradScaler(init_scale=256) if precision == "16-mixed" else None
            how = {"precision": None, "plugins": [pl.plugins.MixedPrecision(precision, "cuda", scaler)]}
            model = with_loss(lambda self, b: F.cross_entropy(self(b[0].float()), b[1]))(nn.BatchNorm1d(6)).float()
            trainer(kind, devices, gradient_clip_val=0.5, **how).fit(model, loader(14, 7))
            return model.state_dict()

        return on_ranks(go, devices if kind == "ddp" else 1)[0]

    assert_close(run(kind, 2), run("stock", 1), tolerance=4e-3)  # bfloat16 has 8 bits.


def test_a_resume_on_other_devices_ends_as_the_unbroken_run(tmp_path):
    class Normed(Scored):
        def __init__(self):
            super().__init__()
            self.body[1] = nn.BatchNorm1d(6).double()

    setup = {
        "model": Normed,
        "data": lambda: DataLoader(Augmented(20), batch_size=5, shuffle=True),
        "options": {"seed": 0},
        "accumulate_grad_batches": 2,
    }
    saver = {"callbacks": lambda: [ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)]}
    unbroken = fit("ddp", 2, **setup, **saver, enable_checkpointing=True)
    for kind, devices, step in [("ddp", 1, 1), ("dp", 2, 3)]:
        assert_same(fit(kind, devices, **setup, ckpt_path=tmp_path / f"step={step}.ckpt"), unbroken)


@pytest.mark.slices
def test_a_nan_on_one_rank_skips_the_step_on_all():
    def spoiled(self, batch):
        return Net.loss(self, batch) * torch.where((batch[2] == 13).any(), torch.nan, 1.0)

    def without(self, batch):
        return None if 13 in batch[2] else Net.loss(self, batch)

    setup = {"data": lambda: loader(24, 8)}
    run = fit(
        "ddp", 2, model=lambda: with_loss(spoiled, Net)(nn.BatchNorm1d(6)), options={"on_nonfinite": "skip"}, **setup
    )
    expected = fit("stock", 1, model=lambda: with_loss(without, Net)(nn.BatchNorm1d(6)), **setup)
    assert_close(run["weights"], expected["weights"])
    assert "at step 1 (epoch 0) on rank 1" in run["warnings"][0]


def test_a_nan_on_one_gpu_is_said_with_its_step():
    model = with_loss(lambda self, batch: Net.loss(self, batch) * torch.where(batch[2][0] == 8, torch.nan, 1.0))
    (warning,) = fit("ddp", 1, model=model, max_epochs=1)["warnings"]
    assert "nan at step 1 (epoch 0)" in warning


def test_the_global_view():
    def loss(self, batch):
        logits = self(batch[0] + 0.1 * torch.randn_like(batch[0]))
        return F.cross_entropy(logits, batch[1]).sqrt() + (logits @ logits.T).logsumexp(1).mean()

    def model():
        return with_loss(loss)(nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.2)))

    setup = {"model": model, "data": lambda: loader(16, 7), "val": lambda: loader(5, 4)}
    options = {"view": "global", "seed": 0, "bucket_cap_mb": 1e-4}
    one = fit("ddp", 1, options=options, **setup)
    assert_same(fit("ddp", 3, options=options, **setup), one)
    assert_same(fit("dp", 3, options={"view": "global", "seed": 0}, **setup), one)


def test_dropout_in_rnns_and_attention():
    cases = {name: OWN[name] for name in ("LSTM", "GRU", "transformer")}
    runs = [*run_all("ddp", 3, cases, max_epochs=1), *run_all("dp", 3, cases, max_epochs=1)]
    assert_all_match(runs, run_all("ddp", 1, cases, max_epochs=1))


def test_a_trial_that_fails_on_one_rank_runs_again_on_slices():
    def picky(self, batch):
        if os.environ.get("LOCAL_RANK") == "1" and type(batch[0]) is not torch.Tensor:
            raise TypeError("It wants a plain tensor.")
        return Net.loss(self, batch)

    run = assert_matches_stock("ddp", 2, {"view": "auto"}, model=lambda: with_loss(picky)(nn.BatchNorm1d(6)))
    assert "wants a plain tensor" in run["plan"].view_reason


def test_masks_come_from_one_kernel_and_are_those_of_the_cpu():
    def draw():
        assert rng._fused(torch.device("cuda")) is not None, "the kernel does not compile, or gives other numbers"
        return [rng.words(2**61 + 5, 2**33, 1000, torch.device(name)).cpu() for name in ("cpu", "cuda")]

    assert torch.equal(*on_ranks(draw)[0])


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_dropout_in_attention_is_the_same(kind, precision):
    def attend(self, batch):
        x = (batch[0].float()[:, None, :, None] * torch.ones(2, 4, 16, device=self.device)).tanh() * self.scale
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).float().square().mean()

    def model():
        module = with_loss(attend)().float()
        module.scale = nn.Parameter(torch.ones(16))
        return module

    options = {"seed": 0, "view": "global"}
    setup = {"model": model, "data": lambda: loader(10, 8), "options": options, "precision": precision}
    three, one = (fit(kind, count, **setup) for count in (3, 1))  # The last batch leaves a device without rows.
    assert three["warnings"] == []
    assert_close(three["weights"]["scale"], one["weights"]["scale"], tolerance=1e-6 if precision == "32-true" else 1e-4)


def test_types_that_nccl_lacks_are_gathered_added_up_and_copied():
    def loss(self, batch):
        codes = batch[2].to(torch.int16)
        weights = codes.flip(0).sort().values + codes.sum(dtype=torch.int16) + self.table[0]
        return (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * weights).mean() / 100

    def model():
        module = with_loss(loss)()
        module.register_buffer("table", torch.ones(3, dtype=torch.int16))
        return module

    assert_matches_stock("ddp", 2, {"view": "global"}, model=model)


@pytest.mark.slices
def test_batch_norm_without_any_values_keeps_its_running_statistics():
    def sometimes_empty(self, batch):
        return self(batch[0][batch[2] >= 8]).square().sum()

    run = fit("ddp", 2, model=lambda: with_loss(sometimes_empty)(nn.BatchNorm1d(6)), max_steps=1)
    assert run["weights"]["body.1.running_var"].tolist() == [1] * 6


def test_batch_norm_in_float16_counts_more_values_than_float16_holds():
    def go():
        x = torch.arange(2 * 2**17, device="cuda").sin().view(2, 1, -1).half() + 3
        layer, whole = nn.BatchNorm1d(1).cuda().half(), nn.BatchNorm1d(1).cuda()
        state = layer.running_mean, layer.running_var, layer.weight, layer.bias
        results = global_batch_norm(Rank(SoloGroup(), x.device, layer), "layer", x.split(1), *state, 0.1, 1e-5)
        return [torch.cat(results).detach().float(), layer.running_var.float()], [
            whole(x.float()).detach(),
            whole.running_var,
        ]

    assert_close(*on_ranks(go)[0], tolerance=1e-3)  # float16 has 11 bits.
