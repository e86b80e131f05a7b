"""dpx_fsdp against one dpx_ddp device."""

import copy
import ctypes
import io
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from toys import HAS, assert_close, fit, loader, trainer

from fsdp.runs import Block, Deep, assert_cases_match, case, deep, seeded, tie


def set_to(**layers):
    def build(self):
        for name, make in layers.items():
            setattr(self, name, make(self))

    return build


def freeze(self):
    self.blocks[1].requires_grad_(False)
    self.blocks[2].up.requires_grad_(False)


def plain_loss(self, batch):
    return F.cross_entropy(self(batch[0]), batch[1])


def plus(term):
    return lambda self, batch: plain_loss(self, batch) + term(self, batch)


def gradient_penalty(self, batch):
    x = batch[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(self(x).square().sum(), x, create_graph=True)
    return 0.01 * gradient.square().mean()


def sharpness(self, batch):
    gradients = torch.autograd.grad(plain_loss(self, batch), [self.head.weight, self.first.bias, self.scalar])
    return plain_loss(self, batch) * (1 + sum(each.square().sum() for each in gradients))


class Table(nn.Module):
    """Returns a view of its weight, and keeps an alias."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 5))

    def forward(self):
        if not hasattr(self, "kept"):
            self.kept = self.weight.detach()
        return self.weight[1]


class Clamped(Block):
    def forward(self, h):
        self.up.weight.data.clamp_(-0.3, 0.3)
        self.down.weight.data = self.down.weight.data * 0.99
        return super().forward(h)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return h @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        h, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ h


def with_centre(self, batch):
    h = self.hidden(batch[0])
    with torch.no_grad():
        self.centre.mul_(0.9).add_(h.mean(0), alpha=0.1)
        self.codes.index_add_(0, batch[1], h, alpha=0.01)
    self.codes.data = 0.99 * self.codes.data + 0.01 * h.detach().mean(0)
    return F.cross_entropy(self.head(h - self.centre + self.codes[batch[1]]), batch[1])


def frozen(*shape):
    return lambda self: nn.Parameter(torch.zeros(shape), requires_grad=False)


def after_a_look_by_rank_0(self, block, h):
    if self.global_rank == 0 and self.training:
        self.seen.append(float(self.head.weight.detach().sum()))
    return block(h)


MODELS = {
    "dropout": case(),
    "tied weights": case(build=tie),
    "frozen weights": case(build=freeze),
    "BatchNorm": case(
        8,
        build=lambda self: self.blocks.insert(2, nn.BatchNorm1d(5)),
        loss=lambda self, batch: plain_loss(self, batch) if len(batch[0]) > 1 else None,
    ),
    "checkpoints": case(through=lambda self, block, h: checkpoint(block, h, use_reentrant=False)),
    "reentrant checkpoints": case(through=lambda self, block, h: checkpoint(block, h, use_reentrant=self.training)),
    "a checkpoint of all units": case(hidden=lambda self, x: checkpoint(Deep.hidden, self, x, use_reentrant=False)),
    "a block used twice": case(through=lambda self, block, h: block(self.blocks[0](h))),
    "an unused block": case(through=lambda self, block, h: h if block is self.blocks[2] else block(h)),
    "a penalty on all weights": case(
        loss=plus(lambda self, _: 0.01 * sum(p.square().sum() for p in self.parameters()))
    ),
    "a method of a block": case(loss=plus(lambda self, batch: self.blocks[1].encode(self.first(batch[0])).mean())),
    "a weight outside its forward": case(
        forward=lambda self, x: self.hidden(x) @ self.head.weight.T + self.first.bias[:3]
    ),
    "a weight in a custom function": case(forward=lambda self, x: Fused.apply(self.hidden(x), self.head.weight)),
    "a gradient penalty": case(loss=plus(gradient_penalty)),
    "gradients of weights in the step": case(loss=sharpness),
    "aliases of a weight": case(
        build=set_to(table=lambda self: Table()),
        through=lambda self, block, h: self.table() + block(h),
        on_train_batch_end=lambda self, *_: self.seen.append(self.table.kept.clone()),
    ),
    "writes in a forward": case(block=Clamped),
    "writes from the batch": case(build=set_to(centre=frozen(5), codes=frozen(3, 5)), loss=with_centre),
    "rank 0 reads a weight in the step": case(through=after_a_look_by_rank_0),
    "spectral norm": case(build=lambda self: parametrizations.spectral_norm(self.blocks[1].up)),
    "attention and an LSTM": case(
        build=set_to(layer=lambda _: nn.TransformerEncoderLayer(5, 1, 6), lstm=lambda _: nn.LSTM(5, 5)),
        forward=lambda self, x: self.head(self.lstm(self.layer(self.hidden(x)[None]))[0][0]),
    ),
    "a lazy layer and a sparse table": case(
        build=set_to(lazy=lambda _: nn.LazyLinear(5), table=lambda _: nn.Embedding(3, 5, sparse=True)),
        loss=plus(lambda self, batch: self.lazy(self.table(batch[1])).square().mean()),
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), 0.05),
    ),
}


@pytest.mark.parametrize(("devices", "count"), [(2, None), (3, 6), pytest.param(3, None, marks=pytest.mark.soak)])
def test_models_match_one_device(devices, count):
    runs = assert_cases_match(dict(list(MODELS.items())[:count]), devices, max_epochs=1)
    assert runs["dropout"]["plan"].fused_optimizer


def log_norms(self, optimizer):
    self.log_dict(pl.utilities.grad_norm(self, 2))
    self.seen.append([self.head.weight.norm().item(), self.first.weight.grad.abs().max().item()])


def look_on_rank_0(self, *_):
    if self.trainer.is_global_zero:
        self.seen.append([p.detach().numpy().sum() for p in self.parameters()])
        self.seen.append([p.grad.std() for p in self.head.parameters() if p.grad is not None])


def sample_on_rank_0(self):
    if self.trainer.is_global_zero:
        with torch.no_grad():
            self.seen.append(copy.deepcopy(self.blocks[0]).eval()(self.first(torch.ones(2, 4, dtype=self.dtype))))
        torch.save(self.state_dict(), file := io.BytesIO())
        self.seen.append(torch.load(io.BytesIO(file.getvalue())))


def add_noise(self, optimizer):
    for parameter in self.parameters():
        parameter.grad += 0.01 * torch.randn_like(parameter)


def write_through_views(self, *_):
    self.head.weight[1].data.zero_()
    with torch.no_grad():
        self.first.weight.view(-1)[::3] *= 0.9
        self.blocks[0].up.weight[:, 2] = 0.1
        nn.init.normal_(self.blocks[1].up.bias, std=0.01)


def follow_student(self, *_):
    for teacher, student in zip(self.teacher.parameters(), self.blocks[0].parameters()):
        teacher.data.lerp_(student.data, 0.1)


def swap_in_average(self):
    self.trained = [p.data for p in self.blocks[0].parameters()]
    for parameter, average in zip(self.blocks[0].parameters(), self.teacher.parameters()):
        parameter.data = average.data


def swap_back(self):
    for parameter, trained in zip(self.blocks[0].parameters(), self.trained):
        parameter.data = trained


def hook_parameters(self):
    self.head.weight.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    self.first.bias.register_post_accumulate_grad_hook(lambda p: self.seen.append(p.grad.sum()))


def manual_step(self, batch, batch_idx):
    for optimizer in self.optimizers(use_pl_optimizer=batch_idx != 1):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        optimizer.step()


def saliency(self):
    self.zero_grad()
    self.head(torch.ones(5, dtype=self.dtype)).square().sum().backward()
    self.seen.append(self.head.weight.grad.clone())


class ByAddress(torch.optim.Optimizer):
    """As a kernel does, it writes to memory."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure):
        closure()
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            weights, mean, gradient = (in_memory(each) for each in (p, momentum, p.grad))
            mean += 0.1 * (gradient - mean)
            weights -= mean


def in_memory(tensor):
    return np.ctypeslib.as_array(ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_double)), [tensor.numel()])


def using(kind, **settings):
    return case(configure_optimizers=lambda self: kind(self.parameters(), **settings))


HOOKS = {
    "norms": case(on_before_optimizer_step=log_norms),
    "rank 0 alone": case(
        on_after_backward=look_on_rank_0,
        on_before_zero_grad=look_on_rank_0,
        on_before_optimizer_step=look_on_rank_0,
        on_train_epoch_end=sample_on_rank_0,
    ),
    "noise on gradients": case(on_before_optimizer_step=add_noise),
    "writes through views": case(on_train_batch_end=write_through_views),
    "a moving average": case(
        build=set_to(teacher=lambda self: copy.deepcopy(self.blocks[0]).requires_grad_(False)),
        on_train_batch_end=follow_student,
        on_validation_start=swap_in_average,
        on_validation_end=swap_back,
    ),
    "hooks on parameters": case(build=hook_parameters),
    "a backward in a hook": case(on_train_epoch_end=saliency),
    "pruning": case(on_train_epoch_end=lambda self: prune.l1_unstructured(self.blocks[0].up, "weight", 0.2)),
    "unfreezing": case(build=freeze, on_train_epoch_end=lambda self: self.requires_grad_()),
    "an early list of parameters": case(
        build=lambda self: vars(self).update(early=list(self.parameters())),
        configure_optimizers=lambda self: torch.optim.SGD(self.early, 0.05, momentum=0.9, foreach=True),
    ),
    "manual optimization": case(
        build=lambda self: setattr(self, "automatic_optimization", False),
        training_step=manual_step,
        configure_optimizers=lambda self: [
            torch.optim.Adam(each.parameters(), 0.01) for each in (self.blocks, self.head)
        ],
    ),
    "Adam, not fused": using(torch.optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "a kernel": using(ByAddress),
    "Adagrad": using(torch.optim.Adagrad, lr=0.02),
    "Adafactor": using(torch.optim.Adafactor, lr=0.02),
    "L-BFGS": case(
        block=lambda _: nn.Tanh(), configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters(), 0.05, 2)
    ),
}
if HAS["WeightAveraging"]:
    HOOKS["WeightAveraging"] = case(configure_callbacks=lambda self: pl.callbacks.WeightAveraging())


def test_hooks_and_optimizers_see_what_they_would_on_one_device():
    assert_cases_match(HOOKS, 2, limit_train_batches=2, limit_val_batches=1)


@pytest.mark.parametrize(("algorithm", "devices"), [("norm", 3), pytest.param("value", 2, marks=pytest.mark.soak)])
def test_accumulation_with_clipping(algorithm, devices):
    cases = {"sliced": case(), "tied": case(build=tie), "rank 0": HOOKS["rank 0 alone"]}
    assert_cases_match(
        cases, devices, accumulate_grad_batches=2, gradient_clip_val=0.05, gradient_clip_algorithm=algorithm
    )


@pytest.mark.parametrize("devices", [pytest.param(2, marks=pytest.mark.soak), 3])
def test_dealt_batches_may_use_different_layers(devices):
    def skipping(self, batch):
        h = self.first(batch[0])
        for block in self.blocks[: 1 + int(batch[2]) % 5]:
            h = block(h)
        return F.cross_entropy(self.head(h) * self.scalar, batch[1])

    def dealt(**members):
        return lambda: (deep(**members)(), loader(17, 1, shuffle=True), loader(7, 1))

    cases = {"alike": dealt(build=tie), "different": dealt(loss=skipping), "writes": dealt(block=Clamped)}
    runs = assert_cases_match(cases, devices, accumulate_grad_batches=5, max_epochs=1)
    assert [run["plan"].loaders[0].verdict for run in runs.values()] == ["dealt", "dealt", "sliced"]


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-6), ("bf16-mixed", 2e-3), ("bf16-true", 2e-2)])
def test_lower_precisions_drift_only_by_rounding(precision, tolerance):
    def single():
        rows = [(x.float(), y) for x, y, _ in loader(15).dataset]
        optimizer = lambda self: torch.optim.SGD(self.parameters(), 0.02)  # noqa: E731
        return deep(configure_optimizers=optimizer, build=freeze)(), DataLoader(rows, 7)

    assert_cases_match({"": single}, 2, tolerance, precision=precision, max_epochs=1)


def until_small(self, batch, batch_idx):
    """Each row goes through a number of blocks of its own."""
    rows = []
    for h, count in zip(self.first(batch[0]), batch[2]):
        for block in self.blocks[: int(count) % 5]:
            h = block(h)
        rows.append(self.head(h))
    return torch.stack(rows)


def test_a_model_is_tested_predicts_and_trains_again_after_a_fit():
    def run(kind, devices):
        def calls():
            model = seeded(deep(predict_step=until_small))()
            parameters = list(model.parameters())
            fitted = trainer(kind, devices, {"seed": 0}, max_epochs=1)
            fitted.fit(model, loader(9, 5))
            results = [fitted.test(model, loader(7, 4), verbose=False)]
            results += [fitted.predict(model, loader(7, size)) for size in (5, 1)]
            trainer(kind, devices, {"seed": 1}, max_epochs=1).fit(model, loader(9, 5))
            assert all(type(p) is nn.Parameter and p is old for p, old in zip(model.parameters(), parameters))
            assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
            return results, copy.deepcopy(model).state_dict()

        return on_ranks(calls, devices)

    for outcome in run("fsdp", 3):
        assert_close(outcome, *run("ddp", 1))


@pytest.mark.slow
def test_a_compiled_model_and_compiled_blocks():
    def generator(self):
        self.net = torch.compile(nn.Sequential(*(nn.Linear(30, 30) for _ in range(2)), nn.Dropout()), backend="eager")

    def from_noise(self, batch):
        return (self.net(torch.randn(4, 30))[:, :4] - batch[0]).square().mean()

    def whole(self):
        self.hidden = torch.compile(self.hidden, backend="aot_eager")

    def blocks(self):
        for block in self.blocks:
            block.compile(backend="aot_eager", fullgraph=True)

    cases = {each.__name__: lambda each=each: (deep(build=each)(), loader(8, 4)) for each in (blocks, whole)}
    cases["step"] = lambda: (torch.compile(Deep(), backend="aot_eager"), loader(8, 4))
    cases["noise"] = lambda: (deep(build=generator, loss=from_noise)(), loader(8, 4))
    assert_cases_match(cases, 2, max_epochs=1)


@pytest.mark.slow
def test_llama_with_lora_checkpoints_and_generation():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "num_attention_heads": 2}

    class Language(pl.LightningModule):
        def __init__(self, lora):
            super().__init__()
            config = transformers.LlamaConfig(vocab_size=23, tie_word_embeddings=True, attention_dropout=0.1, **sizes)
            self.net = transformers.LlamaForCausalLM(config)
            if lora:
                self.net.gradient_checkpointing_enable({"use_reentrant": False})
                self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=3, lora_dropout=0.1))
            self.seen = []

        def training_step(self, batch, batch_idx):
            return self.net(input_ids=batch, labels=batch.masked_fill(batch < 5, -100)).loss

        def validation_step(self, batch, batch_idx):
            self.seen.append(self.net.generate(input_ids=batch, max_new_tokens=2, pad_token_id=0).tolist())

        def on_train_end(self):
            if self.trainer.is_global_zero:
                self.net.save_pretrained(folder := f"saved-{self.trainer.world_size}-{type(self.net).__name__}")
                (path,) = Path(folder).glob("*.safetensors")
                self.seen.append(load_file(path))

        def configure_optimizers(self):
            return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.01)

    def tokens(count):
        return DataLoader(torch.randint(3, 23, (count, 6)), 4)

    cases = {lora: lambda lora=lora: (Language(lora), tokens(9), tokens(4)) for lora in (False, True)}
    assert_cases_match(cases, max_epochs=1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_between_forward_and_backward_a_rank_holds_one_unit(precision):
    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten._to_copy.default and result.shape in ((5, 7), (7, 5)):  # Autocast's copies.
                memory.append(StorageWeakRef(result.untyped_storage()))
            return result

    def through(self, block, h):
        hook = block.up.register_forward_hook(lambda up, *_: memory.append(StorageWeakRef(up.weight.untyped_storage())))
        with hook, Watching():
            return block(h)

    def count(self, loss):
        self.seen.append((len(memory), sum(not each.expired() for each in memory)))
        memory.clear()

    memory = []
    rows = [(x.float(), y) for x, y, _ in loader(8).dataset]
    model = seeded(deep(through=through, on_before_backward=count))
    run = fit("fsdp", 2, model, lambda: DataLoader(rows, 4), precision=precision, max_epochs=1)
    assert run["seen"] == [(5 if precision == "32-true" else 15, 0)] * 2
