"""Declared kernels run on each device's rows, and a wrong declaration is refused."""

import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from toys import assert_same, loader

from lightning_dpx import DPXError, local_map
from view.runs import assert_all_match, run_all
from view.sharing import Model, assert_shared, run_cases
from view.test_functions import cases, doubled_in_memory, function, parts


def as_kernel(*tensors):
    """Fail as a kernel does: without memory, and without rows."""
    assert all(each.data_ptr() and len(each) for each in tensors)


@local_map(inputs={"x": ...}, outputs=...)
class Product(Function):
    @staticmethod
    def forward(ctx, x, weight):
        as_kernel(x)
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return Product.apply(gradient, weight.t()), x.flatten(0, -2).t() @ gradient.flatten(0, -2)


class FusedLoss(Function):
    """Without any label, its loss and its gradients are 0 / 0."""

    @staticmethod
    def forward(ctx, x, weight, labels, reduction="mean", ignored=0):
        as_kernel(x, labels)
        logits, counted = x @ weight.t(), labels != ignored
        count = counted.sum() if reduction == "mean" else 1
        of_logits = (logits.softmax(1) - F.one_hot(labels, len(weight))) * counted[:, None] / count
        ctx.save_for_backward(of_logits @ weight, of_logits.t() @ x)
        return F.cross_entropy(logits, labels, ignore_index=ignored, reduction="sum") / count, None, logits.argmax(1)

    @staticmethod
    def backward(ctx, gradient, *_):
        return *(gradient * each for each in ctx.saved_tensors), None, None, None


local_map(
    FusedLoss,
    inputs={"x": 0, "labels": 0},
    outputs=lambda reduction: (reduction, 0, 0),
    count=lambda labels, ignored: (labels != ignored).sum(),
)


@torch.library.custom_op("dpx_tests::sine", mutates_args=())
def sine(x: torch.Tensor, factor: float = 2.0) -> torch.Tensor:
    return torch.from_numpy(np.sin(factor * x.numpy()))


sine.register_autograd(
    lambda ctx, gradient: (2 * gradient * (2 * ctx.saved_tensors[0]).cos(), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)
local_map(torch.ops.dpx_tests.sine, inputs={"x": 0}, outputs=0)


@local_map(inputs={0: 0, 1: 0}, outputs=())
@torch.library.custom_op("dpx_tests::sine_into", mutates_args=["out"])
def sine_into(out: torch.Tensor, x: torch.Tensor) -> None:
    np.sin(x.numpy(), out=out.numpy())


@local_map(inputs={"x": 1, "scale": -2}, outputs=(1, "mean", "sum"))
def time_first(x, weight, *, scale, rate=0.0):
    as_kernel(x[0])
    rows = F.dropout(x @ weight * scale, rate)
    return {"rows": rows, "mean": rows.mean(1), "sum": rows.sum()}


def loss(reduction, labels=lambda batch: (batch[1] + 1) % 3):
    def change(model, z, batch):
        value, nothing, best = FusedLoss.apply(z, model.up, labels(batch), reduction)
        assert nothing is None
        return z * value / 8 + best[:, None] / 16

    return change


def of_dict(scale, **options):
    def change(model, z, batch):
        results = time_first(torch.stack([z, z.sin()]), model.up, scale=scale(z), **options)
        return results["rows"][0] + results["mean"][1] + results["sum"] / 100

    return change


def written(make):
    def change(model, z, batch):
        out = make(z)
        sine_into(out, z.detach())
        return z * out

    return change


def second_order(model, z, batch):
    (slope,) = torch.autograd.grad(Product.apply(z, model.up).sin().sum(), z, create_graph=True)
    return slope


def in_checkpoint(*, reentrant):
    def change(model, z, batch):
        block = lambda x: model.block[2](Product.apply(x, model.gate))  # noqa: E731
        return checkpoint(
            block, z + checkpoint(block, model.up.sin(), use_reentrant=reentrant)[0], use_reentrant=reentrant
        )

    return change


CHANGES = {
    "a function": lambda model, z, _: Product.apply(z, model.up),
    "by tokens": lambda model, z, _: Product.apply(z[None], model.up)[0],
    "with an outer dimension": lambda model, z, _: Product.apply(z.expand(3, -1, -1).flatten(0, 1), model.up).view(
        3, -1, 16
    )[1],
    "a plain activation": lambda model, z, _: z + model.block[2](Product.apply(model.gate.sin(), model.up)).mean(0),
    "second order": second_order,
    "a mean": loss("mean"),
    "a mean with one label": loss("mean", lambda batch: (torch.arange(len(batch[1])) == 0).long()),
    "a sum": loss("sum"),
    "an operator": lambda model, z, _: sine(z),
    "an operator that writes": written(torch.empty_like),
    "an operator that writes to a plain tensor": written(lambda z: torch.zeros(z.shape, dtype=z.dtype)),
    "a callable": of_dict(lambda z: z[:, :1].sigmoid()),
    "a broadcast argument": of_dict(lambda z: torch.ones(1, 16)),
    "in a checkpoint": in_checkpoint(reentrant=False),
    "in a reentrant checkpoint": in_checkpoint(reentrant=True),
    "after the rank": lambda model, z, _: Product.apply(z * (model.trainer.is_global_zero + 1 > 0), model.up),
}


@pytest.mark.parametrize(("kind", "devices"), [("ddp", 3), pytest.param("dp", 3, marks=pytest.mark.slow)])
def test_declared_kernels_match_stock(kind, devices):
    own = cases(CHANGES)
    assert_all_match(run_all(kind, devices, own, max_epochs=1), run_all("stock", 1, own, max_epochs=1))


@pytest.mark.slow
def test_declared_kernels_share_the_work_and_draw_alike():
    assert_shared(cases(CHANGES, rate=0.3, count=96))  # Every device runs the check, in the first of 12 steps.


def test_a_kernel_gets_only_its_ranks_rows_after_a_check_that_leaves_no_trace():
    def run(declare):
        def kernel(x, model):
            model.seen.append(len(x))
            return x.sin()

        kernel = declare(kernel)
        tall = lambda z: z.repeat_interleave(300, 0)  # noqa: E731
        return cases({"": lambda model, z, _: kernel(tall(z), model).view(len(z), -1, 16)[:, 0]}, rate=0.3)[""]

    runs = run_cases({"with": run(local_map(inputs={"x": 0}, outputs=0)), "without": run(lambda same: same)}, "ddp", 2)
    assert runs[1]["with"]["seen"] == [267, 89, 178, 1200, 1200, 300]
    assert_same(runs[1]["with"], runs[1]["without"])


def test_a_kernel_that_draws_gives_the_same_run_and_says_that_it_is_not_shared():
    @local_map(inputs={"x": 0}, outputs=0)
    def later(x, model):
        return F.dropout(x, 0.5, model.global_step == 1)

    own = cases({"at once": of_dict(lambda z: 1, rate=0.5), "later": lambda model, z, _: later(z, model)}, rate=0.3)
    (one,), (two, _) = (run_cases(own, "ddp", devices) for devices in (1, 2))
    for name in own:
        assert_same(two[name], one[name])
    assert ["draws random numbers" in each for each in two["at once"]["warnings"]] == [True]


def test_rounding_under_autocast_passes_the_check():
    def step(model, batch):
        z = CHANGES["a callable"](model, model.first(batch[0].float()), batch)
        return F.cross_entropy(model.last(z), batch[1])

    own = {"": lambda: (Model(step, lambda: parts(0.0)).float(), loader())}
    runs = [run_cases(own, *each, precision="bf16-mixed")[0][""] for each in (("stock", 1), ("ddp", 2))]
    assert (runs[1]["plan"].view, runs[1]["warnings"]) == ("global", [])
    torch.testing.assert_close(runs[1]["weights"], runs[0]["weights"], atol=2e-3, rtol=0)


Clipped = function(lambda ctx, x: doubled_in_memory(x), lambda ctx, gradient: gradient / gradient.norm())
WRONG = {
    "output 0 is off": (lambda x, step: x - x.mean(0), 0),
    "output 0 is off by": (lambda x, step: x * (1 + step / len(x)), 0),  # At step 0 it is right.
    "output 0 is off by 1": (lambda x, step: x.exp().mean(), "sum"),
    "output 0 has the shape": (lambda x, step: x.sum(0), 0),
    "the gradient of x is off": (lambda x, step: Clipped.apply(x), 0),
    "it raises": (lambda x, step: x + torch.ones(8, 1), 0),
}


@pytest.mark.parametrize("devices", [1, 2])
def test_a_wrong_declaration_is_refused(devices):
    def change(kernel, outputs):
        kernel = local_map(kernel, inputs={"x": 0}, outputs=outputs)
        return lambda model, z, _: z + kernel(z, model.global_step)

    for name, (kernel, outputs) in WRONG.items():
        if devices == 1 or name == "the gradient of x is off":
            for runs in run_all("ddp", devices, cases({name: change(kernel, outputs)})):
                assert f"local_map of <lambda> is wrong: on two parts of the rows in place of one, {name}" in runs[name]


@pytest.mark.parametrize(
    ("declaration", "text"),
    [
        ({"inputs": {"y": 0}, "outputs": 0}, "no argument 'y'"),
        ({"inputs": ["x"], "outputs": 0}, r"inputs=\['x'\]"),
        ({"inputs": {"x": "rows"}, "outputs": 0}, "'rows' is no dimension"),
        ({"inputs": {"x": 0}, "outputs": (0, "max")}, "'max' is no dimension"),
        ({"inputs": {"x": 0}, "outputs": "mean", "count": lambda labels: 1}, "no argument 'labels'"),
        ({"inputs": {"x": 0}, "outputs": "mean", "count": 5}, "count=5"),
    ],
)
def test_a_declaration_that_does_not_fit_the_signature_is_refused_at_once(declaration, text):
    with pytest.raises(DPXError, match=text):
        local_map(lambda x: x, **declaration)


def test_outside_a_step_nothing_changes():
    wrong = local_map(torch.cumsum, inputs={0: 0}, outputs=0)
    assert wrong(torch.ones(3), 0).tolist() == [1, 2, 3]
    assert local_map(Clipped, inputs={"x": 0}, outputs=lambda: None) is Clipped


# Libraries


def of_library(name, module, forward):
    """A stand-in with the name and the signature of a library's class."""

    def saving(ctx, *args):
        with torch.enable_grad():
            ctx.args = [
                each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args
            ]
            ctx.result = forward(ctx, *ctx.args)
        return tuple(each.detach() for each in ctx.result)

    def backward(ctx, gradient, *_):
        ctx.result[0].backward(gradient)
        return tuple(getattr(each, "grad", None) for each in ctx.args)

    saving.__wrapped__ = forward
    methods = {"forward": staticmethod(saving), "backward": staticmethod(backward), "__module__": module}
    return type(name, (Function,), methods)


def attend(q, k, v, rate=0.0):
    as_kernel(q, k, v)
    weights = F.dropout(torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), rate)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), weights.sum(-1)


def flash(
    ctx, q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_softmax
):
    return attend(q, k, v, dropout_p)


def attention(kernel, before, after):
    def change(model, z, batch):
        q = z.view(-1, 4, 2, 2)
        return kernel.apply(*before, q, q.sin(), q.cos(), *after)[0].flatten(1)

    return change


@pytest.mark.slow
def test_declarations_for_attention_apply_to_stand_ins():
    flash_attn = of_library("FlashAttnFunc", "flash_attn.flash_attn_interface", flash)
    xformers = of_library("_fMHA", "xformers.ops.fmha", lambda ctx, op_fw, op_bw, *args: attend(*args[:3]))
    changes = {
        "flash-attn": attention(flash_attn, (), (0.0, None, False, (-1, -1), 0.0, torch.ones(2), False, False)),
        "xformers": attention(xformers, (None, None), (None, 0.0, None)),
    }
    assert_shared(cases(changes, rate=0.3, count=96))


def test_a_declaration_of_ours_that_fails_its_check_only_costs_speed():
    changed = of_library("LigerRMSNormFunction", "liger_kernel.ops", lambda ctx, X: (X - X.mean(0),))
    own = cases({"": lambda model, z, _: changed.apply(z)[0]})
    run = run_cases(own, "ddp", 2)[0][""]
    assert_same(run, run_cases(own, "stock", 1)[0][""])
    assert ["LigerRMSNormFunction runs on all rows" in each for each in run["warnings"]] == [True]


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.step(self, batch))


def lora(make_layer):
    def make():
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        net = nn.Sequential(make_layer(64, 128), nn.Tanh(), nn.Dropout(0.2), make_layer(128, 64)).to("cpu")
        net.is_loaded_in_4bit = net.is_loaded_in_8bit = True
        config = peft.LoraConfig(r=4, target_modules=["0", "3"], lora_dropout=0.2, init_lora_weights=False)
        step = lambda model, batch: F.cross_entropy(model.net(batch[0].float().repeat(1, 16)), batch[1])  # noqa: E731
        model = Validated(step, dict)
        model.net = peft.inject_adapter_in_model(config, net)
        return model, loader(192, 16), loader(64, 16)

    return make


def assert_close_and_shared(own, tolerance, **settings):
    """For kernels that do not take float64."""
    (one,), (two, _) = (run_cases(own, "ddp", devices, **settings) for devices in (1, 2))
    for name in own:
        plan = two[name]["plan"]
        assert (plan.view, plan.evaluation_view) == ("global", "global"), plan.view_reason
        assert two[name]["warnings"] == []
        for key in ("weights", "metrics"):
            torch.testing.assert_close(two[name][key], one[name][key], atol=tolerance, rtol=0)
        assert two[name]["arithmetic"] <= 0.6 * one[name]["arithmetic"]


@pytest.mark.slow
def test_lora_on_bitsandbytes_is_shared():
    layers = pytest.importorskip("bitsandbytes").nn
    own = {
        "4 bits": lora(partial(layers.Linear4bit, quant_type="nf4", compute_dtype=torch.float32)),
        "8 bits": lora(partial(layers.Linear8bitLt, has_fp16_weights=False)),
    }
    assert_close_and_shared(own, 1e-5, precision="32-true")


@pytest.mark.slow
def test_ligers_distillation_losses_are_shared():
    losses = pytest.importorskip("liger_kernel.chunked_loss")

    def change(kind):
        loss = kind(ignore_index=0, compiled=False, chunk_size=2)
        return lambda model, z, batch: z * loss(z, model.up, z.detach().sin(), model.gate.detach(), batch[1])

    kinds = losses.LigerFusedLinearJSDLoss, losses.LigerFusedLinearCosineSimilarityLoss
    assert_close_and_shared(cases({each.__name__: change(each) for each in kinds}, rate=0.3, count=160), 1e-6)


@pytest.mark.slow
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton runs on the CPU only in its interpreter")
def test_ligers_triton_kernels_pass_their_checks_and_match_stock(monkeypatch):
    language = pytest.importorskip("triton.language")
    monkeypatch.setattr("triton.language.extra.libdevice.rsqrt", lambda x: language.rsqrt(x))  # Not interpreted.
    monkeypatch.setattr("triton.language.extra.libdevice.tanh", lambda x: 2 / (1 + language.exp(-2 * x)) - 1)
    ops = pytest.importorskip("liger_kernel.ops")

    def rope(model, z, labels):
        q, angles = z.view(-1, 2, 2, 4), torch.arange(4.0).view(1, 2, 2).repeat(1, 1, 2)
        return torch.mul(*ops.LigerRopeFunction.apply(q * 1, q.sin(), angles.cos(), angles.sin())).flatten(1)

    def with_loss(kernel, *args):
        return kernel.apply(*args, None, 0)[0]

    changes = {
        "RMS norm": lambda model, z, _: ops.LigerRMSNormFunction.apply(z, model.up[0], 1e-6),
        "sum and RMS norm": lambda model, z, _: sum(
            ops.LigerFusedAddRMSNormFunction.apply(z, z.sin(), model.up[0], 1e-6)
        ),
        "layer norm": lambda model, z, _: ops.LigerLayerNormFunction.apply(z, model.up[0], model.up[1], 1e-6),
        "GeGLU": lambda model, z, _: ops.LigerGELUMulFunction.apply(z * 1, z.sin()),
        "rope": rope,
        "cross entropy": lambda model, z, y: z * with_loss(ops.LigerCrossEntropyFunction, z * 1, y),
        "fused cross entropy": lambda model, z, y: (
            z * with_loss(ops.LigerFusedLinearCrossEntropyFunction, z, model.up, y, None)
        ),
        "without a declaration": lambda model, z, _: ops.LigerSoftmaxFunction.apply(z),
    }

    def case(change):
        def step(model, batch):
            return F.cross_entropy(model.last(change(model, model.first(batch[0].float()), batch[1])), batch[1])

        return lambda: (Model(step, lambda: parts(0.0)).float(), loader(16, 8))

    own = {name: case(change) for name, change in changes.items()}
    (stock,) = run_all("stock", 1, own, max_epochs=1, precision="32-true")
    two, _ = run_cases(own, "ddp", 2, precision="32-true")
    for name in own:
        assert (two[name]["plan"].view, two[name]["warnings"]) == ("global", []), name
        torch.testing.assert_close(two[name]["weights"], stock[name]["weights"], atol=1e-5, rtol=0)
