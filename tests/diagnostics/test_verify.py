"""`verify` names each fault and a remedy that it has tried, and raises no false alarm."""

import time

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from slices.test_losses import FOUND, GAN, contrastive, each, hidden
from torch import nn
from torch.utils.data import DataLoader, default_collate
from torchmetrics.classification import MulticlassAccuracy
from toys import Augmented, Net, PlainSGD, Stream, assert_close, loader, rows, with_loss

from lightning_dpx import verify
from lightning_dpx.data import order
from lightning_dpx.diagnostics import progress, short_epoch, stock_data
from lightning_dpx.errors import ConfigurationError

GLOBAL = {"view": "global"}


def verified(model, data=None, view="slice", **options):
    return verify(model, loader(21, 7) if data is None else data, view=view, **options)


def ungathered(self, batch):
    return F.cross_entropy(self(batch[0]) @ self.branch(batch[0]).T, torch.arange(len(batch[0])))


def mixup(samples):
    x, y, indices = default_collate(samples)
    return (x + x.flip(0)) / 2, y, indices


class Dividing(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(32, 8 // self.trainer.world_size)


@pytest.mark.parametrize(
    ("model", "data", "options", "cause", "fix", "cure"),
    [
        (Net(nn.Dropout()), None, {}, "dropout", "micro_batch_size", GLOBAL),
        (Net(nn.BatchNorm1d(6)), None, {"batch_norm": "per_device"}, "per-device", "global", {"batch_norm": "global"}),
        (with_loss(hidden)(nn.BatchNorm1d(6)), None, {}, "unknown denominator", "loss_weight", GLOBAL),
        (with_loss(ungathered)(nn.BatchNorm1d(6)), None, {"strategy": "dpx_dp"}, "compares", "gather_batch", GLOBAL),
        (Net(), Dividing(), {}, "divides its batch", "undivided", None),
        (Net(), None, {"batch_size_is": "per_device"}, "grows", "batch_size_is", {"batch_size_is": "global"}),
        (Net(), DataLoader(rows(16), 8, collate_fn=mixup), {}, "collation", "dataset", GLOBAL),
        (Net(), None, {"grad_compression": "bf16"}, "lossy", "grad_compression", {"grad_compression": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_is_named(model, data, options, cause, fix, cure):
    result = verified(model, data, steps=1, **options)
    assert not result
    assert cause in result.cause and fix in result.fix
    assert "step 0" in str(result) and "View: slices" in str(result)
    if cure is None:
        assert result.fix_options is None and 'not enough: view="global"' in result.fix
    else:
        assert cure.items() <= result.fix_options.items()


def test_micro_batches_are_not_advised_where_they_would_hide_a_second_cause():
    result = verified(with_loss(ungathered)(nn.Dropout()))
    assert "dropout" in result.cause and result.fix_options == GLOBAL
    assert "micro_batch_size" not in result.fix


def test_the_short_last_batch_of_a_long_epoch_is_reached():
    squeezing = with_loss(lambda s, b: F.cross_entropy(s(b[0]).squeeze().log_softmax(1), b[1]))
    result = verified(squeezing(), loader(8002, 8))
    assert (result.step, result.difference, result.fix_options) == (3, "the run fails", GLOBAL)
    assert "IndexError" in result.cause


def test_the_short_last_batch_of_a_stream_is_reached():
    model = with_loss(lambda s, b: each(s, b).mean() * (1 + (b[2][0] == 50)))()
    result = verified(model, DataLoader(Stream(rows(51)), 7))
    assert "in a short batch of 2" in result.difference
    assert result.step == 4  # Lightning reads a stream one batch ahead.


def test_each_of_several_loaders_goes_to_its_last_batch():
    model = with_loss(lambda s, b: each(s, b[0]).mean() + each(s, b[1]).mean() * (1 + (b[1][2][0] == 50)))()
    assert verified(model, [loader(51, 7), loader(51, 7)]).step == 3


class WarmingUp(PlainSGD):
    samples = 0

    def training_step(self, batch, batch_idx):
        self.samples += len(batch[0])
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 * min(1, self.samples / 100)
        return super().training_step(batch, batch_idx)


def test_a_hand_made_warm_up():
    result = verified(WarmingUp())
    assert result.difference == "the learning rate differs (group 0: 0.007 became 0.004)"
    assert "self.samples: 7 became 4" in result.cause and result.fix_options == GLOBAL
    assert "weights" in result.differing


class FewLabels(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val", F.cross_entropy(self(batch[0]), batch[1].masked_fill(batch[2] == 401, -100)))


def test_a_validation_loss_that_is_nan_in_one_slice_of_the_last_batch():
    result = verified(FewLabels(), loader(70, 7), val_data=loader(402, 4))
    assert result.differing == ("validation values",) and result.difference.endswith("became nan)")
    assert result.fix_options == GLOBAL


def test_batch_norm_statistics_under_micro_batches():
    result = verified(Net(nn.BatchNorm1d(6)), loader(16, 8), micro_batch_size=4)
    assert result.differing == ("buffers",) and "running_mean" in result.difference
    assert result.fix_options == {"micro_batch_size": None}


class Logging(Net):
    """In many hooks, and by the clock too."""

    def __init__(self, middle=None, statistic=torch.mean):
        super().__init__(middle)
        self.statistic = statistic
        self.accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        self.began = time.perf_counter()
        self.log("statistic", self.statistic(batch[0].float()), logger=False)
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *_):
        self.log("seconds", time.perf_counter() - self.began)

    def validation_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=True)
        self.logger.experiment.add_image("input", None)

    def on_train_epoch_end(self):
        self.log("size", self.body[0].weight.norm())


def test_a_logged_value_that_differs_is_found_beside_one_that_goes_by_the_clock():
    result = verified(Logging(statistic=torch.std))
    assert result.differing == ("logged values",) and "statistic" in result.difference
    assert result.fix_options == GLOBAL


def test_a_stream_that_repeats_one_sample_on_every_device_count(monkeypatch):
    class Restarting(Stream):
        def __iter__(self):
            self.rest = super().__iter__()
            return self

        def __next__(self):
            return next(self.rest)

    def stuck(self):
        """A fault put into the strategy: it starts the stream again for each sample."""
        return next(iter(self.source))

    monkeypatch.setattr(order.Seeded, "__next__", stuck)
    monkeypatch.setattr(stock_data, "_SEEDS", 2)
    result = verified(Net(), DataLoader(Restarting(rows(21)), 7), trainer={"limit_train_batches": 3})
    assert not result and "gives 1 different samples where stock Lightning gets 21" in str(result)


def test_an_unseeded_generator_is_blamed_and_not_the_devices():
    result = verified(with_loss(lambda s, b: each(s, b).mean() * np.random.default_rng().random())())
    assert "two runs on one device differ too" in result.cause and result.fix_options is None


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


def test_a_first_step_that_runs_again_on_slices_counts_once():
    def asking(self, batch):
        return each(self, batch).mean() + 0 * getattr(self, "global_" + "rank")  # Only running it shows the name.

    result = verified(with_loss(asking)(), view="auto", val_data=loader())
    assert result and result.steps == 3
    assert "View: slices, because the step uses its global_rank (test_verify.py:" in str(result)
    assert "; in validation, the global view." in str(result)


@pytest.mark.parametrize(("view", "middle"), [("slice", nn.BatchNorm1d(6)), ("auto", nn.Dropout())])
def test_the_report_of_an_exact_run_says_what_was_checked(view, middle):
    shuffled = loader(75, 7, shuffle=True, generator=torch.Generator().manual_seed(1))
    result = verified(Logging(middle), shuffled, view=view, val_data=loader(62, 4))
    assert result, result
    assert (result.view, result.steps) == ("global" if view == "auto" else view, 4)
    assert result.checked[-3:] == (
        "the epoch's last batch",
        "validation values on 11 of 16 batches",
        "the data against stock Lightning's",
    )
    assert result.unchecked == ("seconds, which two runs on one device do not repeat either",)


def test_what_was_out_of_reach_is_said(monkeypatch):
    class Broken(Net):
        def validation_step(self, batch, batch_idx):
            raise KeyError("no such file")

    monkeypatch.setattr(short_epoch, "STREAM_REACH", 2)
    result = verified(Broken(), DataLoader(Stream(rows(70)), 7), val_data=loader())
    assert result and "the epoch's last batch" not in result.checked
    assert "Not checked: the last batch of the train loader" in str(result) and "no such file" in str(result)


def test_a_last_batch_that_max_steps_cuts_off_is_not_claimed():
    result = verified(Net(), loader(50, 8), strategy="dpx_dp", trainer={"max_steps": 2})
    assert result and result.steps == 2 and "the epoch's last batch" not in result.checked


def test_float32_is_used_where_needed_and_adam_does_not_amplify_its_rounding():
    # The bias in front of BatchNorm has a gradient of pure rounding, which Adam scales up to a full step.
    model = with_loss(lambda s, b: F.cross_entropy(s(b[0].float()), b[1]), Net)
    result = verified(model(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))).float())
    assert result and result.precision == "float32"


def test_a_model_without_a_finite_gradient_is_refused():
    with pytest.raises(ConfigurationError, match="nothing to compare"):
        verify(with_loss(lambda s, b: each(s, b).mean() * torch.nan)(), loader(), strategy="dpx_dp")


def test_the_model_and_the_generators_are_untouched_and_progress_is_shown(monkeypatch, capfd):
    def go():
        model = Net(nn.BatchNorm1d(6)).float()
        before = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
        verify(model, loader())
        assert_close((dict(model.state_dict()), torch.get_rng_state()), before, tolerance=0)
        return model.seen, model._trainer

    monkeypatch.setattr(progress, "SILENT_SECONDS", 0)
    assert on_ranks(go) == [([], None)]
    assert capfd.readouterr().err.count("verify: dpx_ddp on 2 devices (") == 1
