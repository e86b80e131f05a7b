"""Small inputs whose one-device values can be worked out by hand, with the default view."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from ranks import on_ranks
from torch.utils.data import DataLoader
from toys import PlainSGD, assert_matches_stock, loader, trainer

from lightning_dpx import gather_batch

AUTO = {"view": "auto"}
# The rows, a loss over y = w * x at w = 1, and its gradient.
GRADIENTS = {
    "None unless whole": ([1, 2, 3, 4], lambda x, y: y.mean() if len(x) == 4 else None, 2.5),
    "times len": ([1, 2, 3, 4], lambda x, y: y.mean() * len(x), 10),
    "over len": ([1, 2, 3, 4], lambda x, y: y.mean() / len(x), 0.625),
    "over the variance": ([1, 2, 3, 4], lambda x, y: y.square().mean() / x.var(), 9),
    "a clamped count": ([0, 0, 0, 4], lambda x, y: (y * (x > 0)).sum() / (x > 0).sum().clamp(min=1), 4),
    "a count in Python": ([1, 1, 3, 4], lambda x, y: y.sum() / max(1, int((x > 2).sum())), 4.5),
    "squeezed": ([1, 3], lambda x, y: F.l1_loss(y[:, None].squeeze(), torch.zeros(2, device=x.device)), 2),
}


def keep(self, x):
    self.kept.append(x)


def update(self, x):
    self.metric.update(x.mean())


# The rows, the batch size, the step, the value at the epoch's end unless the step logs it, and the result.
VALUES = {
    "of the positive": ([0, 0, 3, 4], 4, lambda s, x: s.log("value", x[x > 0].mean()), None, 3.5),
    "into a metric": ([9, 0, 0], 3, update, lambda s: s.metric.compute(), 3),
    "with its size": ([9, 0, 0], 3, lambda s, x: s.log("value", x.mean(), batch_size=3), None, 3),
    "a sum": ([1, 2, 3, 4], 4, lambda s, x: s.log("value", x.sum()), None, 10),
    "a root": ([1, 1, 7, 7], 4, lambda s, x: s.log("value", x.square().mean().sqrt()), None, 5),
    "kept": (range(9), 4, keep, lambda s: torch.cat(s.kept).mean(), 4),
    "gather_batch": (range(9), 4, keep, lambda s: gather_batch(torch.cat(s.kept)).mean(), 4),
    "all_gather": (range(10), 5, keep, lambda s: s.all_gather(torch.cat(s.kept)).mean(), 4.5),
    "single rows": (range(6), 1, keep, lambda s: s.all_gather(torch.cat(s.kept)).sum(), 15),
}


class Scale(pl.LightningModule):
    def __init__(self, step, at_end=None):
        super().__init__()
        self.w, self.metric, self.kept = torch.nn.Parameter(torch.ones(())), tm.MeanMetric(), []
        self.step, self.at_end = step, at_end

    def training_step(self, x):
        return self.step(x, self.w * x)

    def validation_step(self, x):
        self.step(self, x)

    def on_validation_epoch_end(self):
        if self.at_end:
            self.log("value", self.at_end(self))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def batches(rows, size):
    return DataLoader(torch.tensor(rows, dtype=torch.float64), size)


def test_gradients_and_validation_values(kind):
    def gradient(rows, loss, _):
        model = Scale(loss)
        trainer(kind, 2, AUTO, max_steps=1, limit_val_batches=0).fit(model, batches(rows, 4))
        return 1 - model.w.item()

    def value(rows, size, step, at_end, _):
        return trainer(kind, 2, AUTO).validate(Scale(step, at_end), batches(rows, size), verbose=False)[0]["value"]

    def go():
        return {name: gradient(*case) for name, case in GRADIENTS.items()} | {
            name: value(*case) for name, case in VALUES.items()
        }

    expected = {name: case[-1] for name, case in (GRADIENTS | VALUES).items()}
    for found in on_ranks(go, 2 if kind == "ddp" else 1):
        assert found == pytest.approx(expected, abs=1e-9)


def test_manual_lbfgs_with_a_line_search_and_stopping_on_the_loss(kind):
    class Searching(PlainSGD):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            def closure():
                self.optimizers().zero_grad()
                self.manual_backward(loss := self.loss(batch))
                return loss

            self.optimizers().step(closure)
            self.trainer.should_stop = bool(self.loss(batch) < 0.3)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.body.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    assert assert_matches_stock(kind, 2, AUTO, model=Searching, data=lambda: loader(7, 7), max_epochs=9)["steps"] < 9
