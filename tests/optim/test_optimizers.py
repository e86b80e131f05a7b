"""Rate scaling, fusing, sharding and compression."""

import math

import lightning.pytorch as pl
import pytest
import torch
from data.test_loaders import Varying
from ranks import assert_all_fail, on_ranks
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from toys import Net, PlainSGD, assert_close, assert_matches_stock, attempt, fit, loader, rows, trainer

SCHEDULES = {
    "none": lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=9),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8, eta_min=0.001),
}


def scheduled(schedule):
    class Scheduled(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def configure_optimizers(self):
            groups = [
                {"params": self.body[0].parameters(), "lr": 0.1},
                {"params": self.body[3].parameters(), "lr": 0.01},
            ]
            optimizer = torch.optim.SGD(groups)
            optimizer.register_step_post_hook(lambda *_: self.seen.append([group["lr"] for group in groups]))
            return [optimizer], [{"scheduler": SCHEDULES[schedule](optimizer), "interval": "step"}]

    return Scheduled


@pytest.mark.parametrize(
    ("schedule", "rule", "factor"), [("none", "linear", 4), ("one cycle", "sqrt", 2), ("cosine", "linear", 4)]
)
def test_scaling_and_warm_up_multiply_any_schedule(kind, schedule, rule, factor):
    options = {"lr_scaling": rule, "base_batch_size": 4, "lr_warmup_steps": 3, "batch_size_is": "per_device"}
    setup = {"model": scheduled(schedule), "accumulate_grad_batches": 2}
    run = fit(kind, 2, data=lambda: loader(64, 4), options=options, **setup)
    plain = fit("stock", 1, data=lambda: loader(64, 8), **setup)["seen"]
    expected = [[rate * (1 + (factor - 1) * min(step, 3) / 3) for rate in rates] for step, rates in enumerate(plain)]
    assert_close(run["seen"], expected, tolerance=1e-15)
    assert run["plan"].lr_factor == factor


def test_the_scaled_rate_reaches_the_weights_and_the_monitor():
    class Slower(PlainSGD):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["lr"] = 0.05

    options = {"lr_scaling": "linear", "base_batch_size": 4}
    monitored = {
        "callbacks": lambda: [pl.callbacks.LearningRateMonitor("step")],
        "logger": pl.loggers.CSVLogger("."),
        "log_every_n_steps": 1,
    }
    run = fit("ddp", 2, model=Slower, options=options, **monitored)
    assert_close(run["weights"], fit("stock", 1)["weights"])
    assert run["metrics"]["lr-SGD"] == pytest.approx(0.1)


@pytest.mark.parametrize("place", ["training_step", "on_before_optimizer_step"])
def test_a_scheduler_that_is_stepped_inside_the_closure_is_scaled_once(place):
    def model(rate):
        class ByHand(PlainSGD):
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=rate)
                self.cosine = lr_scheduler.CosineAnnealingLR(optimizer, 100)
                return optimizer

            def training_step(self, batch):
                if place == "training_step":
                    self.cosine.step()
                return self.loss(batch)

            def on_before_optimizer_step(self, optimizer):
                if place == "on_before_optimizer_step":
                    self.cosine.step()

        return ByHand

    run = fit("ddp", 2, model=model(0.001), options={"lr_scaling": "linear", "base_batch_size": 2})
    assert_close(run["weights"], fit("stock", 1, model=model(0.004))["weights"])


def test_scaling_reaches_an_optimizer_that_reads_its_rate_before_the_closure():
    def model(rate):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.body.parameters(), lr=rate, max_iter=3)

        return type("Model", (PlainSGD,), {"configure_optimizers": configure_optimizers})

    run = fit("ddp", 1, model=model(0.05), options={"lr_scaling": "linear", "base_batch_size": 2})
    assert_close(run["weights"], fit("stock", 1, model=model(0.2))["weights"])


def test_scaling_needs_a_known_batch_size():
    data = lambda: DataLoader(rows(11), batch_sampler=Varying())  # noqa: E731
    assert_all_fail(attempt("ddp", 2, data=data, options={"lr_scaling": "sqrt", "base_batch_size": 4}), "no batch_size")


@pytest.mark.parametrize(
    ("settings", "option", "fused"),
    [({}, True, True), ({}, False, None), ({"foreach": True}, True, None), ({"fused": False}, True, False)],
)
def test_the_optimizer_is_fused_only_where_the_user_left_that_open(settings, option, fused):
    def go():
        model, fitted = Net(), trainer("ddp", 1, {"fuse_optimizer": option})
        model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters(), **settings)
        fitted.fit(model, loader())
        return fitted.optimizers[0].param_groups[0]["fused"]

    assert on_ranks(go) == [fused]


def test_fusing_leaves_clipping_with_a_gradient_scaler_possible():
    def go():
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8))
        fitted = trainer("ddp", 1, precision=None, plugins=[plugin], gradient_clip_val=1.0)
        fitted.fit(Net().float(), DataLoader([(torch.ones(4), 0, 0)] * 4, 2))
        return fitted.strategy.plan.fused_optimizer, fitted.global_step

    assert on_ranks(go) == [(True, 4)]


def test_fusing_reads_a_gradient_that_a_hook_left_transposed():
    class Projecting(Net):
        def on_before_optimizer_step(self, optimizer):
            self.body[0].weight.grad = self.body[0].weight.grad.T.contiguous().T

    assert_matches_stock("ddp", 2, model=Projecting)


def test_sharding_keeps_the_run():
    assert_matches_stock("ddp", 3, {"shard_optimizer": True}, model=scheduled("one cycle"), gradient_clip_val=0.1)


def test_a_ranks_optimizer_memory_is_its_share():
    def go():
        model, fitted = (
            Net(nn.Sequential(*(nn.Linear(6, 6) for _ in range(24)))),
            trainer("ddp", 3, {"shard_optimizer": True}),
        )
        fitted.fit(model, loader())
        optimizer = fitted.optimizers[0]
        states = [*optimizer.state.values(), *optimizer.optim.state.values()]
        held = sum(value.nbytes for state in states for value in state.values() if value.ndim)
        return held / (2 * sum(parameter.nbytes for parameter in model.body.parameters()))

    assert on_ranks(go, 3) == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize(("compression", "bits"), [("bf16", 8), ("fp16", 11)])
def test_compression_rounds_the_gradient_and_is_said(compression, bits):
    run, exact = fit("ddp", 2, options={"grad_compression": compression}), fit("stock", 1)
    gap = max((run["weights"][key] - value).abs().max() for key, value in exact["weights"].items())
    assert 1e-9 < gap < math.ldexp(1, -bits)
    assert "lossy" in str(run["plan"])
