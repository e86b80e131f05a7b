"""Batches smaller than the device count are dealt out whole, and prediction sees each row once."""

import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from ranks import assert_all_fail, on_ranks, outcomes
from torch import nn
from torch.utils.data import DataLoader, Subset
from toys import PlainSGD, Stream, assert_close, assert_matches_stock, fit, loader, rows, trainer

from adapter.test_evaluation import Predicting, Scored
from lightning_dpx import IdleDevicesWarning, gather_batch

DEAL = {"deal_batches": True}


def call(kind, devices, function):
    return on_ranks(lambda: function(kind, devices), devices if kind == "ddp" else 1)


class Noting(PlainSGD):
    def validation_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch[2].tolist()))
        assert gather_batch(batch[0]) is batch[0]
        super().validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        self.seen.append((batch_idx, batch[2].tolist()))
        return self(batch[0])


@pytest.mark.parametrize("method", ["validate", "predict"])
def test_8_rows_one_at_a_time_are_4_for_each_rank(method):
    def go(kind, devices):
        model, fitted = Noting(), trainer(kind, devices, DEAL if method == "validate" else {})
        return getattr(fitted, method)(model, loader(8, 1)), model.seen, getattr(fitted.strategy, "plan", None)

    expected = call("stock", 1, go)[0][0]
    for rank, (result, seen, plan) in enumerate(call("ddp", 2, go)):
        assert_close(result, expected)
        assert seen == [(row, [row]) for row in range(rank, 8, 2)]
        assert plan.loaders[0].verdict == "dealt"
    result, seen, _ = call("dp", 2, go)[0]
    assert_close(result, expected)
    assert seen == [(row, [row]) for row in range(8)]


LOADERS = {
    "one row": lambda: loader(7, 1),
    "two rows, a worker": lambda: loader(9, 2, num_workers=1),
    "fewer batches than devices": lambda: loader(1, 1),
    "a stream": lambda: DataLoader(Stream(rows(7)), 2),
    "finished batches": lambda: DataLoader(list(loader(19, 4)), batch_size=None),
    "a list of batches": lambda: pl.utilities.CombinedLoader([iter(list(loader(19, 4)))], "sequential"),
    "several loaders": lambda: [loader(4, 1), loader(9, 4), loader(3, 2), loader(2, 1)],
}


@pytest.mark.parametrize("name", LOADERS)
def test_dealt_results_are_those_of_one_device(kind, name):
    class Both(PlainSGD):
        def predict_step(self, batch, batch_idx, dataloader_idx=0):
            return self(batch[0]), batch_idx

    def go(kind, devices):
        running = trainer(kind, devices, DEAL)
        return running.test(Both(), LOADERS[name](), verbose=False), running.predict(Both(), LOADERS[name]())

    assert_close(call(kind, 3, go)[-1], call("stock", 1, go)[0])


@pytest.mark.parametrize("limit", [1.0, 5])
def test_metrics_hooks_and_logger_rows_of_dealt_validation(kind, limit, tmp_path):
    class Busy(Scored):
        def __init__(self):
            super().__init__()
            self.order, self.mean = tm.CatMetric(), tm.MeanMetric()

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.order.update(batch[2])
            self.mean(batch[0].float().round())
            self.log("mean", self.mean, on_step=True)
            self.log("rmse", batch[0].square().mean().sqrt(), on_step=True, on_epoch=True)
            return batch[0].sum()

        def on_validation_batch_end(self, output, batch, batch_idx):
            self.log("from the hook", output * batch_idx)

        def on_validation_epoch_end(self):
            order = self.order.compute()
            self.log("in order", float(order.tolist() == sorted(order.tolist())))
            self.order.reset()

    def table(kind, devices):
        logger = pl.loggers.CSVLogger(tmp_path / kind, version=0)
        settings = {"logger": logger, "num_sanity_val_steps": 2, "limit_val_batches": limit}
        run = fit(kind, devices, model=Busy, val=lambda: loader(15, 2), options=DEAL, **settings)
        header, *lines = (Path(logger.log_dir) / "metrics.csv").read_text().splitlines()
        return run, header, [[float(cell or "nan") for cell in line.split(",")] for line in lines]

    (run, header, values), (stock, stock_header, stock_values) = table(kind, 3), table("stock", 1)
    assert run["warnings"] == []
    assert_close(run["metrics"], stock["metrics"])
    assert header == stock_header
    assert_close(values, stock_values)


def test_a_start_hook_comes_right_before_its_own_step(kind):
    class Prepared(PlainSGD):
        def on_validation_batch_start(self, batch, batch_idx):
            self.factor = batch_idx

        def validation_step(self, batch, batch_idx):
            self.log("val", batch[0].sum() * self.factor)

    assert_matches_stock(kind, 2, DEAL, model=Prepared, val=lambda: loader(5, 1))


def test_dropout_in_dealt_batches_is_that_of_one_device():
    class Sampling(PlainSGD):
        def predict_step(self, batch):
            return nn.functional.dropout(batch[0], training=True)

    def go(kind, devices):
        return trainer(kind, devices, {"seed": 0}).predict(Sampling(), loader(5, 1))

    assert_close(call("ddp", 3, go)[0], call("ddp", 1, go)[0], tolerance=0)


def test_idle_devices_get_a_warning_that_suggests_dealing(kind):
    def go():
        with pytest.warns(IdleDevicesWarning, match="1 of 2 devices idle. Pass deal_batches=True"):
            trainer(kind, 2, {"view": "slice"}).validate(PlainSGD(), loader(4, 1), verbose=False)

    assert outcomes(go, 2 if kind == "ddp" else 1)[0].error is None


@pytest.mark.slices
def test_finished_batches_in_validation_point_to_dealing(kind):
    go = lambda: trainer(kind, 2).validate(PlainSGD(), LOADERS["finished batches"]())  # noqa: E731
    assert_all_fail(outcomes(go, 2 if kind == "ddp" else 1), "deal_batches=True")


class Writing(PlainSGD):
    def write(self, name, batch):
        with open(name, "a") as file:
            file.write("".join(f"{row}\n" for row in batch[2].tolist()))

    def predict_step(self, batch):
        self.write("step", batch)
        return batch[2]

    def on_predict_batch_end(self, outputs, batch, batch_idx):
        self.write("hook", batch)


def written(name):
    return sorted(map(int, Path(name).read_text().split()))


@pytest.mark.parametrize(
    ("devices", "size", "micro"), [(2, 4, None), (3, 2, None), (4, 3, 1), (3, 4, 2), (2, 4, "auto")]
)
def test_predict_step_and_its_hooks_see_each_row_once(kind, devices, size, micro):
    def go(kind, devices):
        return trainer(kind, devices, {"micro_batch_size": micro}).predict(Writing(), loader(5, size))

    assert torch.cat(call(kind, devices, go)[-1]).tolist() == written("step") == written("hook") == list(range(5))


def test_a_rank_whose_shard_has_run_out_predicts_nothing():
    def go(kind, devices):
        own = Subset(rows(7), [range(1), range(1, 7)][int(os.environ["LOCAL_RANK"])])
        return trainer(kind, devices, use_distributed_sampler=False).predict(Writing(), DataLoader(own, 2))

    assert torch.cat(call("ddp", 2, go)[0]).tolist() == written("step") == list(range(7))


def test_a_short_batch_can_still_be_gathered_in_prediction(kind):
    class Comparing(PlainSGD):
        def predict_step(self, batch):
            return batch[0] - gather_batch(batch[0]).mean(0)

        def on_predict_batch_end(self, outputs, batch, batch_idx):
            self.seen.append(len(gather_batch(outputs)))

    def go(kind, devices):
        model = Comparing()
        return trainer(kind, devices).predict(model, loader(6, 4)), model.seen

    assert_close(call(kind, 3, go)[0], call("stock", 1, go)[0])


def test_prediction_writers_get_dealt_batches_in_order(kind):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
            module.seen.append((prediction["more"].row.tolist(), indices, batch[2].tolist(), batch_idx))

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            module.seen.append(([each["more"].row.tolist() for each in predictions], indices))

    def go(kind, devices):
        model = Predicting()
        trainer(kind, devices, callbacks=[Writer("batch_and_epoch")]).predict(model, loader(3, 1))
        return model.seen

    first, *others = call(kind, 2, go)
    assert first == call("stock", 1, go)[0]
    assert not any(others)
