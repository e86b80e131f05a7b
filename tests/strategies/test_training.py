"""Training gives the weights, metrics and schedule of stock Lightning on one device."""

import itertools
import os

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import assert_all_fail, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toys import (
    Augmented,
    Net,
    PlainSGD,
    assert_close,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    global_batches,
    loader,
    require,
    trainer,
    with_loss,
)


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
def test_batch_size_is_the_global_batch(kind, devices):
    run = assert_matches_stock(kind, devices, model=Net, val=lambda: loader(7, 4))
    assert run["steps"] == 4


@settings(max_examples=12)
@given(
    count=st.integers(1, 20),
    batch_size=st.integers(1, 9),
    devices=st.integers(2, 4),
    kind=st.sampled_from(["ddp", "dp"]),
)
def test_any_sizes_match_one_device(count, batch_size, devices, kind):
    data = lambda: loader(count, batch_size)  # noqa: E731
    assert_matches_stock(kind, devices, data=data, val=data)


@pytest.mark.slices
def test_each_rank_gets_its_contiguous_slice_in_order():
    run = fit("ddp", 3, data=lambda: loader(13, 10), max_epochs=1)
    assert run["by_rank"] == [[[0, 1, 2, 3], [10]], [[4, 5, 6], [11]], [[7, 8, 9], [12]]]


def test_drop_last_is_respected():
    assert global_batches(fit("ddp", 2, data=lambda: loader(7, 4, drop_last=True), max_epochs=1)) == [[0, 1, 2, 3]]


def test_shuffled_order_depends_on_seed_and_epoch_alone():
    def order(devices, seed, batch_size):
        run = fit("ddp", devices, data=lambda: loader(12, batch_size, shuffle=True), options={"seed": seed})
        flat = [index for batch in global_batches(run) for index in batch]
        return flat[:12], flat[12:]

    first, second = order(1, 5, 6)
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert order(3, 5, 6) == order(2, 5, 4) == (first, second)
    assert order(1, 6, 6)[0] not in (first, second)


@pytest.mark.parametrize(("devices", "workers"), [(1, 2), (2, 0), (3, 1)])
def test_augmentation_is_seeded_per_sample(kind, devices, workers):
    def data(workers=0):
        return DataLoader(Augmented(11), batch_size=5, shuffle=True, num_workers=workers)

    run = fit(kind, devices, data=lambda: data(workers), options={"seed": 1})
    assert_same(run, fit("ddp", 1, data=data, options={"seed": 1}))


def test_augmentation_is_seeded_per_sample_through_a_subset(kind):
    data = lambda: DataLoader(torch.utils.data.Subset(Augmented(9), range(8)), batch_size=4)  # noqa: E731
    assert_same(fit(kind, 2, data=data, options={"seed": 1}), fit("ddp", 1, data=data, options={"seed": 1}))


@pytest.mark.slices
def test_draws_differ_by_rank_in_the_step_and_not_between_steps():
    class Drawing(Net):
        def loss(self, batch):
            self.inside.append(torch.rand(()).item())
            return super().loss(batch)

        def on_train_batch_end(self, *_):
            self.between.append(torch.rand(()).item())

    def draws():
        pl.seed_everything(3)
        model = Drawing()
        model.inside, model.between = [], []
        trainer("ddp", 2).fit(model, loader())
        return model.inside, model.between

    first, second = on_ranks(draws, 2)
    assert len({*first[0], *second[0]}) == 8
    assert first[1] == second[1]
    assert on_ranks(draws, 2) == [first, second]


def test_models_that_start_differently_take_rank_zeros_weights():
    def model():
        module = PlainSGD()
        if os.environ.get("LOCAL_RANK") == "1":
            nn.init.ones_(module.body[0].weight)
        return module

    assert_matches_stock("ddp", 2, model=model)


@pytest.mark.parametrize(
    "setting",
    [
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.05},
        {"limit_train_batches": 2, "limit_val_batches": 0.5},
        {"val_check_interval": 2, "num_sanity_val_steps": 2},
        {"max_steps": 5, "check_val_every_n_epoch": None, "val_check_interval": 3},
        {"overfit_batches": 2},
        {"fast_dev_run": 2},
        {"limit_train_batches": 0},
        {"val_check_interval": "00:01:00:00", "profiler": "simple", "detect_anomaly": True},
    ],
    ids=str,
)
def test_trainer_settings_mean_what_they_mean_on_one_device(kind, setting):
    if isinstance(setting.get("val_check_interval"), str):
        require("val_check_interval in time")
    assert_matches_stock(kind, 3, data=lambda: loader(17, 5), val=lambda: loader(7, 2), **setting)


def test_an_epoch_cut_short_by_a_hook(kind):
    class Short(PlainSGD):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    assert_matches_stock(kind, 2, model=Short, data=lambda: loader(17, 5), val=lambda: loader(0))


def test_an_endless_sampler(kind):
    data = lambda: DataLoader(Augmented(7).rows, batch_size=5, sampler=itertools.cycle(range(7)))  # noqa: E731
    assert_same(fit(kind, 2, data=data, max_steps=4), fit("stock", 1, data=data, max_steps=4))


def test_one_cycle_from_estimated_stepping_batches(kind):
    class OneCycle(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert_matches_stock(kind, 2, model=OneCycle, data=lambda: loader(17, 4), accumulate_grad_batches=2)


def test_plateau_scheduler_sees_one_value_without_sync_dist(kind):
    class Plateau(PlainSGD):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.05)
            return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "val"}

    assert_matches_stock(kind, 2, model=Plateau, val=lambda: loader(5, 4), max_epochs=5)


def test_lbfgs_searches_along_the_global_loss(kind):
    class Search(Net):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.body.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    assert_matches_stock(kind, 2, model=Search, data=lambda: loader(7, 7), max_epochs=1)


@pytest.mark.parametrize(("devices", "count"), [(2, 10), (3, 15), (4, 10)])
def test_batch_norm_uses_the_global_batch(kind, devices, count):
    setup = {"data": lambda: loader(count, 8), "val": lambda: loader(5, 4)}
    assert_matches_stock(kind, devices, model=lambda: PlainSGD(nn.BatchNorm1d(6)), **setup)


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 3, 1)).flatten(1).relu()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Activated(2, momentum=None),
        lambda: nn.BatchNorm1d(6, affine=False, track_running_stats=False),
        lambda: nn.BatchNorm1d(6).eval(),
    ],
)
def test_batch_norm_variants(kind, layer):
    assert_matches_stock(kind, 3, model=lambda: PlainSGD(layer()), data=lambda: loader(9, 7), val=lambda: loader(6, 4))


def test_sync_batch_norm_runs_on_the_cpu():
    run = fit("ddp", 2, model=lambda: PlainSGD(nn.SyncBatchNorm(6)), sync_batchnorm=True)
    assert_same(run, fit("stock", 1, model=lambda: PlainSGD(nn.BatchNorm1d(6))))


@pytest.mark.parametrize(("devices", "count"), [(2, 7), (3, 9)], ids=["uneven", "with a stand-in"])
def test_batch_norm_under_a_gradient_penalty(kind, devices, count):
    def penalised(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)
        return slope.square().mean()

    model = lambda: with_loss(penalised)(nn.BatchNorm1d(6))  # noqa: E731
    assert_matches_stock(kind, devices, model=model, data=lambda: loader(count, 7))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_shared_weights(reentrant):
    def twice(self, batch):
        x = batch[0].clone().requires_grad_()
        logits = sum(checkpoint(self.body, x * k, use_reentrant=reentrant) for k in (1, 2))
        return F.cross_entropy(logits + self.branch(x), batch[1])

    assert_matches_stock("ddp", 2, model=lambda: with_loss(twice)(nn.BatchNorm1d(6)), options={"bucket_cap_mb": 1e-5})


@pytest.mark.slices
def test_batch_norm_on_some_ranks_only_is_named(kind):
    def sometimes(self, batch):
        return F.cross_entropy(self(batch[0]) if batch[2][0] == 0 else self.branch(batch[0]), batch[1])

    results = attempt(kind, 2, model=lambda: with_loss(sometimes)(nn.BatchNorm1d(6)))
    assert_all_fail(results, "body.1", 'batch_norm="per_device"')


def test_per_device_batch_norm_is_said_and_evaluates_one_model():
    setup = {"model": lambda: Net(nn.BatchNorm1d(6)), "val": loader, "options": {"batch_norm": "per_device"}}
    results = attempt("ddp", 2, **setup)
    assert_close(results[1].value["weights"], results[0].value["weights"], tolerance=0)
    assert any("BatchNorm uses each device's own" in note for note in results[0].value["plan"].warnings)


def test_the_model_is_left_without_a_trace(kind):
    def leftovers():
        model = Net(nn.BatchNorm1d(6))
        before = [set(vars(module)) for module in model.modules()]
        trainer(kind, 2).fit(model, loader())
        assert not vars(Net.training_step) and "__call__" not in vars(nn.Linear)
        return [set(vars(module)) - names - {"_hparams"} for module, names in zip(model.modules(), before)], type(
            model.body[1]
        )

    added, layer = on_ranks(leftovers, 2 if kind == "ddp" else 1)[0]
    assert not any(added)
    assert layer is nn.BatchNorm1d


@pytest.mark.parametrize(
    "option", [{"bucket_cap_mb": 1e-5}, {"ddp_comm_hook": allreduce_hook}, {"static_graph": True}], ids=list
)
def test_ddp_arguments_keep_the_run(option):
    def everything(self, batch):
        return F.cross_entropy(self(batch[0]) + self.branch(batch[0]), batch[1])

    assert_matches_stock(
        "ddp", 3, option, model=with_loss(everything), data=lambda: loader(15, 7), accumulate_grad_batches=2
    )


def test_large_and_channels_last_gradients():
    class Wide(PlainSGD):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv = nn.Conv2d(4, 9000, 2, padding=1).double().to(memory_format=torch.channels_last)
            self.norm = nn.BatchNorm2d(9000).double()

        def loss(self, batch):
            return self.norm(self.conv(batch[0][:, :, None, None])).sigmoid().mean()

    assert_matches_stock("ddp", 2, model=Wide, data=lambda: loader(10, 5))


def test_sparse_gradients(kind):
    class Table(Net):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.table = nn.Embedding(16, 4, sparse=True).double()

        def loss(self, batch):
            return F.cross_entropy(self(self.table(batch[2])), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    assert_matches_stock(kind, 2, model=Table, data=lambda: loader(15, 5), accumulate_grad_batches=2)


def test_parameters_unfrozen_later_are_exchanged(kind):
    class Thawing(PlainSGD):
        def on_train_batch_start(self, *_):
            self.body[0].weight.requires_grad_(self.global_step >= 1)

    def frozen():
        model = Thawing()
        model.body[0].weight.requires_grad_(False)
        return model

    assert_matches_stock(kind, 2, model=frozen)


@pytest.mark.parametrize("precision", ["bf16-mixed", "scaled"])
def test_mixed_precision_is_the_same_up_to_its_rounding(kind, precision):
    def run(kind, devices):
        def go():
            plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
            how = {"precision": None, "plugins": [plugin]} if precision == "scaled" else {"precision": precision}
            model = with_loss(lambda self, b: F.cross_entropy(self(b[0].float()), b[1]))(nn.BatchNorm1d(6)).float()
            trainer(kind, devices, gradient_clip_val=0.5, **how).fit(model, loader(16, 7))
            return model.state_dict()

        return on_ranks(go, devices if kind == "ddp" else 1)[0]

    assert_close(run(kind, 2), run("stock", 1), tolerance=4e-3)  # bfloat16 has 8 bits.


def test_compiled_module_matches_one_device():
    class Quiet(PlainSGD):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("loss", loss, on_epoch=True)
            return loss

    def model():
        return torch.compile(Quiet(nn.BatchNorm1d(6)), backend="aot_eager")

    data = lambda: loader(14, 7)  # noqa: E731
    assert_same(
        fit("ddp", 2, model=model, data=data), fit("stock", 1, model=lambda: Quiet(nn.BatchNorm1d(6)), data=data)
    )


@pytest.mark.slices
def test_buffers_set_from_a_slice_are_said(kind):
    class Tracking(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(4, dtype=torch.float64))

        def loss(self, batch):
            self.centre.lerp_(batch[0].mean(0), 0.1)
            return super().loss(batch)

    (warning,) = fit(kind, 2, model=Tracking)["warnings"]
    assert "centre" in warning and "gather_batch" in warning
