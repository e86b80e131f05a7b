"""What a project meets under view="global": evaluation, kept state, collators, hooks, resume and refusals."""

import pickle

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from adapter.test_evaluation import Predicting, Scored
from lightning.pytorch.loggers import CSVLogger
from ranks import assert_all_fail, on_ranks
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from toys import (
    Net,
    PlainSGD,
    Stream,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    loader,
    rows,
    trainer,
    with_loss,
)

import lightning_dpx
from lightning_dpx.view.sliced import Sliced
from view.runs import GLOBAL


class Keeping(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean, self.all, self.kept = tm.MeanMetric(), tm.CatMetric(), []

    def test_step(self, x):
        self.kept.append(x)
        self.all.update(x)
        self.mean.update(x.mean())
        self.log_dict(
            {"positive": x[x > 0].mean(), "sum": x.sum(), "root": x.square().mean().sqrt(), "metric": self.mean}
        )
        self.log("given size", x.mean(), batch_size=3)
        self.log("added up", x.sum(), reduce_fx="sum", sync_dist=True)

    def on_test_epoch_end(self):
        assert {type(each) for each in self.kept} == {torch.Tensor}
        kept = torch.cat(self.kept)
        self.log_dict(
            {"kept": kept.mean(), "gathered": self.all_gather(kept).sum(), "count": 1.0 * len(self.all.compute())}
        )


@pytest.mark.parametrize(("devices", "batch_size"), [(2, 4), (3, 2), (2, 1)])
def test_evaluation_gives_the_one_device_values_on_every_rank(devices, batch_size):
    def test(kind, devices):
        data = DataLoader(torch.tensor([0, 3, 0, 4, 9, 2, 5], dtype=torch.float64)[batch_size == 1 :], batch_size)
        go = lambda: trainer(kind, devices, GLOBAL).test(Keeping(), data, verbose=False)[0]  # noqa: E731
        return on_ranks(go, devices)

    (expected,) = test("stock", 1)
    assert expected["gathered"] == 23
    assert test("ddp", devices) == [pytest.approx(expected, abs=1e-9, nan_ok=True)] * devices


@pytest.mark.parametrize("options", [{}, {"shard_optimizer": True, "loss_weight": "sum"}], ids=list)
def test_metrics_accumulation_and_clipping(options):
    setup = {"data": lambda: loader(16, 7), "val": lambda: loader(7, 4), "accumulate_grad_batches": 2}
    run = assert_matches_stock("ddp", 3, GLOBAL | options, model=Scored, gradient_clip_val=0.1, **setup)
    assert run["plan"].view == "global" and run["plan"].warnings == ()


def test_an_ordinary_step_works_on_its_own_rows_and_gathers_nothing(monkeypatch):
    class Ordinary(PlainSGD):
        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.seen.append((len(logits), len(logits.local)))
            self.log_dict({"accuracy": (logits.argmax(1) == batch[1]).double().mean()}, prog_bar=True)
            return nn.functional.cross_entropy(logits, batch[1])

    monkeypatch.delattr(Sliced, "gathered")
    setup = {"model": lambda: Ordinary(nn.BatchNorm1d(6)), "data": lambda: loader(9, 7), "val": loader, "max_epochs": 1}
    run = fit("ddp", 3, options=GLOBAL, enable_progress_bar=True, enable_checkpointing=True, **setup)
    assert run["by_rank"] == [[(7, 3), (2, 1)], [(7, 2), (2, 1)], [(7, 2), (2, 0)]]


def mixup(samples):
    x, y, index = default_collate(samples)
    return [x + torch.rand(()) * x[torch.randperm(len(x))], y, index]


def left_padded(samples):
    """Time first, and with a length that depends on the batch."""
    sequences = [x.expand(1 + int(index) % 3, 4) for x, _, index in samples]
    return [nn.utils.rnn.pad_sequence(sequences, padding_side="left").mean(0), *default_collate(samples)[1:]]


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(rows(16), 7, shuffle=True, collate_fn=mixup, num_workers=1),
        lambda: DataLoader(rows(16), 7, collate_fn=left_padded),
        lambda: DataLoader(Stream(rows(16)), 7, collate_fn=mixup),
        lambda: DataLoader(list(loader(16, 7)), batch_size=None),
    ],
    ids=["mixup", "padding", "a stream", "finished batches"],
)
def test_collators_see_the_whole_batch(data):
    run = fit("ddp", 3, data=data, options=GLOBAL)
    assert_same(run, fit("ddp", 1, data=data, options=GLOBAL))
    assert run["plan"].warnings == ()


def test_texts_match_the_rows_and_two_loaders_their_own_sizes(monkeypatch):
    monkeypatch.delattr(Sliced, "gathered")  # Nothing keeps these batches.

    def loss(self, batch):
        self.seen.append(list(batch["named"]["name"]))
        return self(batch["named"]["x"]).square().mean() + Net.loss(self, batch["other"])

    def data():
        return {
            "named": DataLoader([{"x": x, "name": f"row {index}"} for x, _, index in rows(6)], 4),
            "other": loader(4, 2),
        }

    run = assert_matches_stock("ddp", 3, GLOBAL, model=with_loss(loss), data=data, max_epochs=1)
    assert run["by_rank"] == [[["row 0", "row 1", "row 2", "row 3"], ["row 4", "row 5"]]] * 3


def test_hooks_and_a_loggers_experiment_see_the_global_batch(tmp_path):
    class Hooked(PlainSGD):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] - batch[0].mean(0), *batch[1:]]

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            if hasattr(self.logger.experiment, "metrics_keys") and type(self.logger.experiment.log_dir) is str:
                self.seen.append(len(logits.tolist()))
            return {"loss": self.loss(batch), "logits": logits.detach()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            if self.global_rank == 0:
                self.seen.append((len(outputs["logits"].cpu().numpy()), batch[2].tolist()))

    setup = {"model": Hooked, "data": lambda: loader(5, 5), "max_epochs": 1, "logger": CSVLogger(tmp_path)}
    assert assert_matches_stock("ddp", 2, GLOBAL, enable_progress_bar=True, **setup)["seen"] == [
        5,
        (5, [0, 1, 2, 3, 4]),
    ]


@pytest.mark.parametrize("keeps", [False, True])
def test_a_transfer_hook_has_the_batch_gathered_only_if_it_keeps_it(keeps, monkeypatch):
    class Centring(PlainSGD):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.kept = batch[2] if keeps else None
            return [batch[0] - batch[0].mean(0), *batch[1:]]

        def on_train_batch_end(self, *_):
            self.seen.append(type(self.kept))

    if not keeps:
        monkeypatch.delattr(Sliced, "gathered")
    assert set(assert_matches_stock("ddp", 2, GLOBAL, model=Centring)["seen"]) == {
        torch.Tensor if keeps else type(None)
    }


class Pickling(PlainSGD):
    def on_train_epoch_end(self):
        self.seen = [type(pickle.loads(pickle.dumps(self))).__name__]


def test_the_module_can_be_pickled_during_a_fit():
    model = lambda: Pickling(nn.TransformerEncoderLayer(6, 2, 4, 0.0))  # noqa: E731
    assert fit("ddp", 2, model=model, options=GLOBAL, max_epochs=1)["seen"] == ["Pickling"]


def test_prediction_stays_on_slices():
    def predict():
        fitted = trainer("ddp", 2, GLOBAL)
        return [
            each["more"].row.tolist() for each in fitted.predict(Predicting(), loader(5, 4))
        ], fitted.strategy.plan.view

    assert on_ranks(predict, 2)[0] == ([[0, 1, 2, 3], [4]], "slice")


def test_verify_agrees_on_dropout():
    assert on_ranks(lambda: bool(lightning_dpx.verify(Net(nn.Dropout()), loader(), view="global"))) == [True]


class Cached(PlainSGD):
    def setup(self, stage):
        self.speaks = self.global_rank == 0

    def loss(self, batch):
        if self.speaks:
            self.seen.append(batch[0].sum().item())
        return super().loss(batch)


@pytest.mark.parametrize(
    ("kind", "setup", "phrase"),
    [
        ("ddp", {"model": Cached}, "not from a value kept earlier"),
        (
            "ddp",
            {"data": lambda: DataLoader(rows(8), 2, sampler=DistributedSampler(rows(8), 2, 0))},
            "shards the train",
        ),
        ("ddp", {"options": GLOBAL | {"micro_batch_size": 2}}, "micro_batch_size=2"),
        ("ddp", {"model": with_loss(lambda s, b: Net.loss(s, b) * (1 + s.global_rank))}, "losses differ"),
    ],
)
def test_what_cannot_have_the_view_is_refused(kind, setup, phrase):
    assert_all_fail(attempt(kind, 2, **{"options": GLOBAL, **setup}), phrase)
