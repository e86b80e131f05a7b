"""What existing projects do: lazy layers, pruning, the Tuner, steps that fetch, and scoring on one rank."""

import os

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from ranks import assert_all_fail, on_ranks, outcomes
from restarts import pruning
from torch import nn
from toys import (
    QUIET,
    PlainSGD,
    assert_close,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    loader,
    trainer,
    with_loss,
)

from adapter.test_resume import saving


class Lazy(PlainSGD):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LazyLinear(6, bias=False), nn.LazyBatchNorm1d(), nn.Tanh(), nn.LazyLinear(3))
        self.unused = nn.LazyLinear(2)

    def state_dict(self, *args, **kwargs):
        return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "unused" not in key}

    strict_loading = False


@pytest.mark.parametrize("sanity", [0, 1])
def test_lazy_layers_train_alike_on_any_device_count(kind, sanity, tmp_path):
    setup = {"model": Lazy, "val": loader, "options": {"seed": 0}, "num_sanity_val_steps": sanity}
    run, alone = fit(kind, 3, **setup, **saving(tmp_path)), fit("ddp", 1, **setup)
    assert_same(run, alone)
    assert run["warnings"] == []
    assert run["metrics"]["val"] < fit("ddp", 1, **setup, max_steps=1)["metrics"].get("val", 9)
    assert_same(fit(kind, 2, **setup, ckpt_path=tmp_path / "epoch=0-step=2.ckpt"), alone)


@pytest.mark.slices
def test_a_lazy_layer_that_only_one_rank_reaches_is_named():
    model = with_loss(
        lambda self, batch: Lazy.loss(self, batch) + (self.unused(batch[0]).mean() if 0 in batch[2] else 0), Lazy
    )
    assert_all_fail(attempt("ddp", 2, model=model), "lazy layers ['unused']", "setup()")


def with_holes(self, batch):
    target = torch.where(batch[2] % 8 < 3, torch.nan, 1.0)
    return self(batch[0])[:, 0].square() + target


@pytest.mark.parametrize(
    "reduce", [torch.nanmean, torch.nansum, lambda x: x.nansum() / len(x), lambda x: x.nansum() / x.isfinite().sum()]
)
def test_losses_that_leave_out_nan(kind, reduce):
    model = with_loss(lambda self, batch: reduce(with_holes(self, batch)))
    assert_matches_stock(kind, 3, model=model)


@pytest.mark.parametrize("options", [{}, {"use_global_unstructured": False, "make_pruning_permanent": False}], ids=len)
def test_pruning(kind, options):
    assert_matches_stock(kind, 2, callbacks=lambda: [pruning(**options)], val=loader, max_epochs=3)


class Sized(PlainSGD):
    batch_size = 2
    validation_step = None

    def train_dataloader(self):
        return loader(40, self.batch_size)


def tuned(kind, devices, model, processes=None, options=None):
    def go():
        module, tuning = model(), trainer(kind, devices, options)
        size = pl.tuner.Tuner(tuning).scale_batch_size(module)
        tuning.fit(module)
        return size, module.batch_size, dict(module.state_dict())

    return on_ranks(go, processes or (devices if kind == "ddp" else 1))


def test_the_batch_size_finder(kind):
    (stock,) = tuned("stock", 1, Sized)
    for rank in tuned(kind, 2, Sized):
        assert_close(rank, stock)


def test_the_batch_size_finder_in_spawned_ranks():
    assert_close(tuned("ddp", 2, Sized, 1, {"start_method": "fork"}), tuned("stock", 1, Sized))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_ranks_agree_on_the_batch_size_when_one_runs_out_of_memory(where):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    class Tight(Sized):
        def __init__(self):
            super().__init__(nn.BatchNorm1d(6))
            if where == "forward":
                self.body[0].register_forward_hook(lambda _, x, y: self.check(y, out_of_memory))
            else:
                self.body[3].register_forward_hook(
                    lambda _, x, y: self.check(y, lambda: y.register_hook(out_of_memory))
                )

        def check(self, rows, fail):
            if self.global_rank == 1 and len(rows) > 4:
                fail()

    first, second = tuned("ddp", 2, Tight)
    assert first[:2] == second[:2] == (8, 8)
    expected = fit("stock", 1, model=lambda: PlainSGD(nn.BatchNorm1d(6)), data=lambda: loader(40, 8))
    assert_close(first[2], expected["weights"])


def test_the_tuner_still_refuses_stock_ddp():
    trainer("ddp", 2)
    with pytest.raises(ValueError, match="distributed"):
        pl.tuner.Tuner(pl.Trainer(strategy="ddp", devices=2, **QUIET)).scale_batch_size(Sized())


class Fetching(PlainSGD):
    def training_step(self, dataloader_iter):
        loss = self.loss(next(dataloader_iter)[0]) + self.loss(next(dataloader_iter)[0])
        self.log("loss", loss, on_epoch=True, batch_size=8)
        return loss

    def validation_step(self, dataloader_iter):
        self.log("val", self.loss(next(dataloader_iter)[0]), batch_size=3)

    def predict_step(self, dataloader_iter):
        return next(dataloader_iter)[0][2]


@pytest.mark.parametrize("count", [16, 20])
def test_a_step_that_takes_dataloader_iter_runs_on_one_device(kind, count, tmp_path):
    setup = {"model": Fetching, "data": lambda: loader(count, 4), "val": lambda: loader(7, 3)}
    run = assert_matches_stock(kind, 1, **setup, **saving(tmp_path, every_n_train_steps=1, filename="{step}"))
    assert_close(fit(kind, 1, **setup, ckpt_path=tmp_path / "step=3.ckpt")["weights"], run["weights"])
    (predictions,) = on_ranks(lambda: trainer(kind, 1).predict(Fetching(), loader(5, 4)))
    assert [batch.tolist() for batch in predictions] == [[0, 1, 2, 3], [4]]


def test_on_several_devices_it_is_refused_with_the_reason(kind):
    assert_all_fail(attempt(kind, 2, model=Fetching), "fetches its own batches", "one device")


def test_all_gather_refuses_micro_batches(kind):
    model = with_loss(lambda self, batch: self.all_gather(self(batch[0]), sync_grads=True).mean())
    assert_all_fail(attempt(kind, 2, model=model, options={"micro_batch_size": 2}), "all_gather", "micro_batch_size")


@pytest.mark.parametrize("devices", [1, 2])
def test_batch_norm_on_a_micro_batch_of_one_row_names_the_option(kind, devices):
    setup = {"model": lambda: PlainSGD(nn.BatchNorm1d(6)), "data": lambda: loader(9, 9)}
    assert_all_fail(attempt(kind, devices, **setup, options={"micro_batch_size": 4}), "body.1", "micro_batch_size")


def test_rank_zero_alone_can_score_the_model_after_a_fit():
    class Counting(PlainSGD):
        def __init__(self):
            super().__init__()
            self.rows = tm.SumMetric()

        def test_step(self, batch):
            self.rows.update(len(batch[0]))
            self.log("rows", self.rows)

    def go():
        model = Counting()
        trainer("ddp", 2).fit(model, loader())
        score = trainer("stock").test(model, loader(13), verbose=False) if os.environ["LOCAL_RANK"] == "0" else None
        together = tm.SumMetric()
        together.update(1)
        return score, together.compute().item()

    assert [result.value for result in outcomes(go, 2)] == [([{"rows": 13}], 2), (None, 2)]
