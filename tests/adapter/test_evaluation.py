"""Logged values, torchmetrics and predictions are those of one device."""

import os
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from ranks import on_ranks, outcomes, succeeded
from torch.utils.data import DataLoader
from toys import PlainSGD, assert_close, assert_matches_stock, fit, loader, require, trainer

from lightning_dpx import gather_batch


def run_test(kind, devices, model, values, batch_size):
    def go():
        data = DataLoader(torch.tensor(values, dtype=torch.float64), batch_size=batch_size)
        return trainer(kind, devices).test(model(), data, verbose=False)[0]

    return on_ranks(go, devices if kind == "ddp" else 1)


class Means(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean, self.all = tm.MeanMetric(), tm.CatMetric()

    def test_step(self, batch):
        self.mean.update(batch)
        self.all.update(batch)
        self.log_dict({"log": batch.mean(), "metric": self.mean})
        self.log("one", 1.0, sync_dist=True)
        self.log("sum", batch.sum(), reduce_fx="sum")
        self.log("min", batch.min(), reduce_fx=torch.min)
        self.log("max", batch.max(), reduce_fx="max", sync_dist=True)

    def on_test_epoch_end(self):
        self.log("last", self.all.compute().reshape(-1)[-1])


@pytest.mark.parametrize(("devices", "batch_size"), [(2, 3), (2, 2), (4, 8)])
def test_the_mean_of_9_0_0_is_3(kind, devices, batch_size):
    expected = {"log": 3.0, "metric": 3.0, "one": 1.0, "sum": 9.0, "min": 0.0, "max": 9.0, "last": 0.0}
    for result in run_test(kind, devices, Means, [9, 0, 0], batch_size):
        assert result == expected


def test_a_constant_over_slices_of_4_and_3_is_itself(kind):
    assert run_test(kind, 2, Means, list(range(7)), 7)[0]["one"] == 1.0


@pytest.mark.slices
def test_values_are_reduced_by_name(kind):
    class Disorderly(pl.LightningModule):
        def test_step(self, batch):
            pairs = [("a", batch.mean()), ("b", 10 * batch.mean())]
            self.log_dict(dict(pairs if batch[0] == 1 else [*pairs[::-1], ("second only", batch.mean())]))
            self.log("weighted", batch.mean(), batch_size=1 if batch[0] == 1 else 3)

    for result in run_test(kind, 2, Disorderly, [1, 3], 2):
        assert result == {"a": 2.0, "b": 20.0, "second only": 3.0, "weighted": 2.5}


def test_hooks_that_log_on_one_rank_reach_all_unless_rank_zero_only():
    class Lonely(PlainSGD):
        def say(self, name):
            if self.global_rank == 1:
                self.log(name, 5.0)

        def on_train_batch_end(self, *_):
            self.say("batch end")

        def on_before_optimizer_step(self, *_):
            self.say("before step")

        def on_validation_epoch_end(self):
            self.say("validation end")

        def on_train_epoch_end(self):
            self.say("epoch end")
            if self.global_rank == 0:
                self.log("local", 1.0, rank_zero_only=True)

    def go():
        fitted = trainer("ddp", 2, callbacks=[pl.callbacks.EarlyStopping("epoch end", check_on_train_epoch_end=True)])
        fitted.fit(Lonely(), loader(), loader())
        return {name: float(value) for name, value in fitted.callback_metrics.items()}

    first, second = on_ranks(go, 2)
    assert first == {**second, "local": 1.0}
    assert [second[name] for name in ("batch end", "before step", "validation end", "epoch end")] == [5.0] * 4


class Scored(PlainSGD):
    def __init__(self):
        super().__init__()
        self.f1 = tm.F1Score("multiclass", num_classes=3, average="macro")
        self.pearson = tm.PearsonCorrCoef().set_dtype(torch.float64)
        self.several = tm.MetricCollection(
            {
                "auroc": tm.AUROC("multiclass", num_classes=3),
                "precision": tm.Precision("multiclass", num_classes=3, average="macro"),
                "recall": tm.Recall("multiclass", num_classes=3, average="macro"),
            }
        )

    def training_step(self, batch, batch_idx):
        self.f1(self(batch[0]), batch[1])
        self.log("f1", self.f1, on_step=True, on_epoch=True, prog_bar=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.several.update(logits.softmax(1), batch[1])
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        self.log_dict(self.several)
        self.log("pearson", self.pearson)


@pytest.mark.parametrize(("count", "batch_size"), [(23, 7), (3, 8)])
def test_torchmetrics_equal_one_device_by_step_and_by_epoch(kind, count, batch_size):
    setup = {"data": lambda: loader(20, 9), "val": lambda: loader(count, batch_size), "enable_progress_bar": True}
    assert_matches_stock(kind, 4, model=Scored, num_sanity_val_steps=1, **setup)


def test_a_callbacks_metric_takes_nothing_from_a_stand_in(kind):
    class Counting(pl.Callback):
        def __init__(self):
            self.rows = tm.SumMetric()

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.rows.update(len(batch[0]))

        def on_validation_epoch_end(self, trainer, module):
            module.log("rows", self.rows.compute())

    assert fit(kind, 3, val=lambda: loader(5, 4), callbacks=lambda: [Counting()], max_epochs=1)["metrics"]["rows"] == 5


def test_a_list_kept_by_hand_can_be_gathered(kind):
    class Listing(PlainSGD):
        def on_validation_epoch_start(self):
            self.kept = []

        def validation_step(self, batch, batch_idx):
            self.kept.append(self(batch[0])[:, 0])

        def on_validation_epoch_end(self):
            self.log("median", gather_batch(torch.cat(self.kept)).median())

    assert_matches_stock(kind, 2, model=Listing, val=lambda: loader(14, 7))


def test_several_validation_loaders(kind):
    assert_matches_stock(kind, 2, val=lambda: [loader(5, 4), loader(9, 3)])


def test_loggers_and_lightnings_callbacks_see_the_one_device_run(kind, tmp_path):
    def table(kind, devices):
        folder = tmp_path / kind

        def callbacks():
            return [
                pl.callbacks.EarlyStopping("val", patience=1),
                pl.callbacks.ModelCheckpoint(folder / "best", monitor="val"),
                pl.callbacks.LearningRateMonitor("step"),
                pl.callbacks.GradientAccumulationScheduler({1: 2}),
                pl.callbacks.Timer("00:01:00:00"),
            ]

        logger = pl.loggers.CSVLogger(folder, version=0)
        settings = {"logger": logger, "log_every_n_steps": 1, "enable_checkpointing": True, "max_epochs": 6}
        fit(
            kind,
            devices,
            val=lambda: pl.utilities.CombinedLoader([loader(5, 4)], "sequential"),
            callbacks=callbacks,
            **settings,
        )
        lines = (folder / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
        return (
            lines[0],
            [[float(cell or "nan") for cell in line.split(",")] for line in lines[1:]],
            os.listdir(folder / "best"),
        )

    header, values, files = table(kind, 2)
    stock_header, stock_values, stock_files = table("stock", 1)
    assert (header, files) == (stock_header, stock_files)
    assert_close(values, stock_values)


@pytest.mark.parametrize("averaging", ["swa", "ema"])
def test_weight_averaging(kind, averaging):
    if averaging == "ema":
        require("WeightAveraging")

    def callbacks():
        if averaging == "swa":
            return [pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)]
        return [pl.callbacks.WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))]

    setup = {"model": lambda: PlainSGD(torch.nn.BatchNorm1d(6)), "val": loader, "max_epochs": 4}
    assert_matches_stock(kind, 2, callbacks=callbacks, **setup)


def test_learning_rate_finder(kind):
    def suggest(kind, devices):
        def go():
            model, tuned = PlainSGD(), trainer(kind, devices)
            finder = pl.tuner.Tuner(tuned).lr_find(model, loader(), num_training=12, update_attr=False)
            tuned.fit(model, loader())
            return finder.results["loss"], model.state_dict()

        return on_ranks(go, devices if kind == "ddp" else 1)[0]

    assert_close(suggest(kind, 2), suggest("stock", 1))


def test_batch_size_finder_under_dp():
    class Sized(PlainSGD):
        batch_size = 2

        def train_dataloader(self):
            return loader(20, self.batch_size)

        val_dataloader = train_dataloader

    def find(kind, devices):
        def go():
            model, tuned = Sized(), trainer(kind, devices)
            size = pl.tuner.Tuner(tuned).scale_batch_size(model)
            tuned.fit(model)
            return size, dict(model.state_dict())

        return on_ranks(go)[0]

    assert_close(find("dp", 2), find("stock", 1))


@dataclass
class Prediction:
    row: torch.Tensor
    names: list


class Predicting(PlainSGD):
    def predict_step(self, batch):
        return {"logits": self(batch[0]), "more": Prediction(batch[2], [f"row {index}" for index in batch[2].tolist()])}


@pytest.mark.parametrize(("devices", "micro"), [(2, None), (3, None), (2, 1)])
def test_predictions_come_in_order_and_batched_as_on_one_device(kind, devices, micro):
    def predict(kind, devices, options=None):
        go = lambda: trainer(kind, devices, options).predict(Predicting(), loader(5, 4, drop_last=True))  # noqa: E731
        return on_ranks(go, devices if kind == "ddp" else 1)[0]

    batches = predict(kind, devices, {"micro_batch_size": micro})
    assert [batch["more"].row.tolist() for batch in batches] == [[0, 1, 2, 3], [4]]
    assert batches[0]["more"].names == ["row 0", "row 1", "row 2", "row 3"]
    assert_close([batch["logits"] for batch in batches], [batch["logits"] for batch in predict("stock", 1)])


def test_prediction_writers_run_once_with_whole_batches(kind):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, *_):
            module.seen.append((prediction["more"].row.tolist(), indices, batch[2].tolist()))

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            module.seen.append(([each["more"].row.tolist() for each in predictions], indices))

    def go():
        model = Predicting()
        trainer(kind, 2, callbacks=[Writer("batch_and_epoch")]).predict(model, loader(4, 3), return_predictions=False)
        return model.seen

    first, *others = on_ranks(go, 2 if kind == "ddp" else 1)
    assert first == [([0, 1, 2],) * 3, ([3],) * 3, ([[0, 1, 2], [3]], [[[0, 1, 2], [3]]])]
    assert not any(others)


def test_predictions_that_cannot_be_joined_are_kept_and_said():
    class Ragged(PlainSGD):
        def predict_step(self, batch):
            return torch.zeros(len(batch[0]), int(batch[2][0]) + 1)

    first, _ = succeeded(outcomes(lambda: trainer("ddp", 2).predict(Ragged(), loader(4, 4)), 2))
    assert [part.shape for part in first.value[0]] == [(2, 1), (2, 3)]
    assert "one item for each slice" in first.warnings[0]


@pytest.mark.parametrize("count", [5, 4])
def test_predictions_with_rows_in_another_dimension(count):
    class TimeFirst(PlainSGD):
        def predict_step(self, batch):
            return batch[2].expand(7, -1)

    (batch,) = on_ranks(lambda: trainer("dp", 2).predict(TimeFirst(), loader(count, count)))[0]
    assert batch.tolist() == [list(range(count))] * 7


@pytest.mark.slices
def test_draws_in_an_evaluation_step_are_said():
    class Sampling(PlainSGD):
        def validation_step(self, batch, batch_idx):
            self.log("sample", torch.rand(()))

    (warning,) = fit("ddp", 2, model=Sampling, val=loader)["warnings"]
    assert "validation_step draws random numbers" in warning


@pytest.mark.slices
def test_attributes_under_dp():
    class Counting(PlainSGD):
        steps = rows = 0

        def loss(self, batch):
            self.steps += 1
            self.rows += len(batch[0])
            return super().loss(batch)

    def go():
        model = Counting()
        trainer("dp", 3, max_epochs=1).fit(model, loader(9, 7))
        return model.steps, model.seen

    (result,) = succeeded(outcomes(go))
    assert result.value == (2, [[0, 1, 2], [3, 4], [5, 6], [7], [8]])
    assert len(result.warnings) == 1 and "Counting.rows" in result.warnings[0]
