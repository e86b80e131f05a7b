"""Compiled code keeps the global view, runs on a rank's rows, and gives the eager run of one device."""

from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import assert_close, loader
from view.sharing import Model

from compiling.runs import assert_as_eager, fit


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def classifying(model, batch):
    return F.cross_entropy(model.net(batch[0]), batch[1])


def test_a_module_with_dropout_and_batch_norm_runs_on_its_rows():
    def make(compile):
        parts = lambda: {"net": compile(mlp(nn.BatchNorm1d(6), nn.Dropout(0.3)), fullgraph=True)}  # noqa: E731
        return Model(classifying, parts), loader(21, 8, shuffle=True)

    first, second = assert_as_eager(make, ("ddp", 1), ("dp", 2), ("ddp", 2))
    assert first["graphs"][0][0] == second["graphs"][0][0] == (4, 4)
    assert len(first["graphs"]) == 2  # As under stock: one more for the short last batch.
    assert first["runs"] == 6
    assert first["warnings"] == first["gathers"] == []


def test_thin_and_empty_slices():
    def make(compile):
        middle = nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), nn.Dropout(0.3)
        return Model(classifying, lambda: {"net": compile(mlp(*middle))}), loader(6, 4, shuffle=True)

    assert_as_eager(make, ("ddp", 3))


def test_complex_rotary_embeddings():
    class Rotary(nn.Module):
        def forward(self, x):
            return torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * (0.6 + 0.8j)).flatten(1)

    def make(compile):
        return Model(classifying, lambda: {"net": compile(mlp(Rotary(), nn.Dropout(0.3)))}), loader(6, 4)

    assert all(run["gathers"] == [] for run in assert_as_eager(make, ("ddp", 3)))


class Whole(Model):
    """Its loss ignores labels, looks across the batch, and draws noise."""

    def __init__(self):
        super().__init__(None, lambda: {"net": mlp(nn.Dropout(0.2)), "other": nn.Linear(4, 3)})
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def loss(self, x, y):
        logits = self.net(x + torch.randn_like(x) + torch.rand(4, dtype=x.dtype))
        with torch.no_grad():
            scale = logits.abs().mean(1, keepdim=True)
        pairs = (logits * scale) @ self.other(x).T
        contrast = F.cross_entropy(pairs, torch.arange(len(x)))
        return logits, F.cross_entropy(logits, y, ignore_index=0) + contrast + logits.square().sum() / len(x)

    def training_step(self, batch, batch_idx):
        logits, loss = self.loss(*batch[:2])
        self.accuracy(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(*batch[:2])[1])


def loss_alone(compile):
    model = Whole()
    model.loss = compile(model.loss, fullgraph=True)
    return model


@pytest.mark.parametrize("make", [loss_alone, lambda compile: compile(Whole())], ids=["a loss", "the whole module"])
def test_a_loss_or_a_whole_step(make):
    runs = assert_as_eager(lambda compile: (make(compile), loader(21, 8), loader(7, 7)), backend="eager")
    assert runs[0]["warnings"] == []


class Block(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.inner = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.GELU(), nn.Dropout(0.3))
        self.checkpoints = checkpoints

    def forward(self, x):
        return x + (checkpoint(self.inner, x, use_reentrant=False) if self.checkpoints else self.inner(x))


@pytest.mark.parametrize("where", ["within", "around", "around, reentrant"])
def test_checkpoints(where):
    def step(model, batch):
        x = model.first(batch[0])
        for block in model.blocks:
            x = block(x) if where == "within" else checkpoint(block, x, use_reentrant=where != "around")
        return F.cross_entropy(x, batch[1])

    def make(compile):
        blocks = lambda: nn.ModuleList(compile(Block(where == "within")) for _ in range(3))  # noqa: E731
        return Model(step, lambda: {"first": nn.Linear(4, 6), "blocks": blocks()}), loader()

    assert len(assert_as_eager(make)[0]["graphs"]) == 2  # The backward has another default dtype, as under stock.


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused, self.used = nn.Linear(4, 6), mlp(nn.BatchNorm1d(6)), nn.Linear(6, 3)

    def forward(self, x):
        h = self.body(x)
        return self.unused(h[:, :4]).view(-1), self.used(h).flatten(1), h.relu()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_weight_decay_leaves_an_unused_head_alone(backend):
    class Decaying(Model):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)

    def make(compile):
        step = lambda model, batch: F.cross_entropy(model.net(batch[0])[1], batch[1])  # noqa: E731
        return Decaying(step, lambda: {"net": compile(Heads())}), loader()

    assert_as_eager(make, ("ddp", 1), ("ddp", 2), backend=backend)


def test_noise_is_cut_at_its_first_layer_also_after_a_read_of_the_rank():
    def step(model, batch):
        if model.global_step % 2 and model.global_rank == 0:
            print(batch[0].mean())
        return (model.net(torch.randn(len(batch[0]), 4, dtype=torch.float64)) - batch[0][:, :3]).square().mean()

    def make(compile):
        return Model(step, lambda: {"net": compile(mlp(nn.Dropout(0.3)))}), loader(40, 16)

    first, _ = assert_as_eager(make)
    assert any((8, 4) in shapes for shapes in first["graphs"])


class Clipped(torch.autograd.Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return (gradient * weight).clamp(-0.01, 0.01), (gradient * x).sum(0).tanh()


def test_a_custom_function_gets_the_true_gradients():
    def make(compile):
        @partial(compile, fullgraph=True)
        def step(model, batch):
            return F.cross_entropy(Clipped.apply(model.net(batch[0]), model.norm.weight), batch[1])

        return Model(step, lambda: {"net": mlp(), "norm": nn.LayerNorm(3)}), loader()

    assert_as_eager(make)


def test_numbers_that_change_in_each_step_compile_nothing_more():
    def make(compile):
        @compile
        def loss(net, x, y, weight, count):
            return F.cross_entropy(net(x * weight) / count, y)

        def step(model, batch):
            return loss(model.net, *batch[:2], 0.9**model.global_step, model.global_step + 2)

        return Model(step, lambda: {"net": mlp()}), loader(64)

    assert len(assert_as_eager(make)[0]["graphs"]) <= 3


def test_a_resume_on_another_device_count(tmp_path):
    def make(compile):
        return Model(classifying, lambda: {"net": compile(mlp(nn.Dropout(0.3)))}), loader(21, 8, shuffle=True)

    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    unbroken, _ = fit(make, "ddp", 2, callbacks=[saving], enable_checkpointing=True)
    resumed, *_ = fit(make, "ddp", 3, ckpt_path=tmp_path / "step=4.ckpt")
    assert_close(resumed["weights"], unbroken["weights"])


def test_small_batches_are_still_dealt():
    def make(compile):
        return Model(classifying, lambda: {"net": compile(mlp(nn.Dropout(0.3)))}), loader(16, 1)

    first, _ = assert_as_eager(make, accumulate_grad_batches=4)
    assert first["plan"].loaders[0].verdict == "dealt"
    assert first["runs"] < 2 * 20  # Of 32 batches. A plain dropout stands between two segments.


@pytest.mark.slow
def test_inductor_with_dropout_batch_norm_and_ignored_labels():
    def make(compile):
        @compile
        def step(model, batch):
            return F.cross_entropy(model.net(batch[0] + torch.rand_like(batch[0])), batch[1], ignore_index=0)

        return Model(step, lambda: {"net": mlp(nn.BatchNorm1d(6), nn.Dropout(0.3))}), loader(14, 7)

    assert len(assert_as_eager(make, backend="inductor")[0]["graphs"]) == 1


def test_autocast_and_a_block_that_turns_it_off():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = nn.Linear(4, 6), nn.Linear(6, 3)

        def forward(self, x):
            low = F.dropout(self.low(x.float()), 0.3)
            with torch.autocast("cpu", enabled=False):
                return low, self.high(low.float())

    def step(model, batch):
        low, high = model.net(batch[0])
        model.seen.append((low.dtype, high.dtype, high.tolist()))
        return F.cross_entropy(high, batch[1])

    def make(compile):
        return Model(step, lambda: {"net": compile(Mixed(), fullgraph=True)}).float(), loader(8)

    setup = {"precision": "bf16-mixed", "max_epochs": 1}
    (expected,), (run, _) = fit(make, "ddp", 1, None, **setup), fit(make, "ddp", 2, **setup)
    assert run["seen"][0][:2] == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(run["seen"][0][2], expected["seen"][0][2], rtol=1e-6, atol=1e-6)
    assert len(run["graphs"]) == 1
