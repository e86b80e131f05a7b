"""Custom autograd functions and reentrant checkpoints run on a rank's rows, or else on all, and are right."""

import ctypes

import markupsafe._speedups
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from toys import assert_same, loader

from lightning_dpx.view.needs_memory import needs_memory
from view.runs import assert_all_match, run_all
from view.sharing import Model, assert_shared, run_cases


def function(forward, backward, **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type(forward.__name__, (Function,), {name: staticmethod(each) for name, each in methods.items()})


class SwiGLU(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, gate, up):
        ctx.save_for_backward(x, gate, up)
        ctx.halves = x @ gate.t(), x @ up.t()
        return F.silu(ctx.halves[0]) * ctx.halves[1]

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx, gradient):
        x, gate, up = ctx.saved_tensors
        a, b = ctx.halves
        of_a, of_b = gradient * b * a.sigmoid() * (1 + a * (1 - a.sigmoid())), gradient * F.silu(a)
        of_x = of_a @ gate + of_b @ up if ctx.needs_input_grad[0] else None
        return of_x, of_a.t() @ x, torch.einsum("bo,bi->oi", of_b, x)


class Ramp(Function):
    """It looks row-wise at step 0, and its backward is not linear."""

    @staticmethod
    def forward(ctx, x, step):
        return x * (1 + step / len(x))

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (0.1 + gradient.norm()) + 0.01, None


class Cube(Function):
    @staticmethod
    def forward(x, weight, factor=0.5):
        return factor * x**3 * weight, x.argmax(1), x.square().mean(0), "text"

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        *tensors, ctx.factor = inputs
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(outputs[1], outputs[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx, gradient, *others):
        assert others == (None, None, None)
        x, weight = ctx.saved_tensors
        return gradient * 3 * ctx.factor * x**2 * weight, gradient * ctx.factor * x**3, None  # torch sums the second.


class ExpInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class FusedLoss(Function):
    @staticmethod
    def forward(ctx, x, weight, labels):
        logits = x @ weight.t()
        of_logits = (logits.softmax(1) - F.one_hot(labels, len(weight))) / len(x)
        ctx.save_for_backward(of_logits @ weight, of_logits.t() @ x)
        return F.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, gradient):
        return *(gradient.tanh() * each for each in ctx.saved_tensors), None


class Recomputed(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight).tanh()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            of_x, of_weight = torch.autograd.grad((x @ weight).tanh(), (x, weight), gradient)
        return of_x, of_weight.clamp(-0.01, 0.01)


def doubled_in_memory(x):
    x = x.contiguous()
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.numel() * x.itemsize)
    return 2 * result


class Hidden:
    """Its method is not among the names that a function's code gives away."""

    doubled = staticmethod(doubled_in_memory)


InMemory = function(lambda ctx, x: doubled_in_memory(x), lambda ctx, gradient: doubled_in_memory(gradient).tanh())
InNumPy = function(lambda ctx, x: x * 2, lambda ctx, gradient: torch.from_numpy(gradient.numpy().cumsum(0)))
HiddenForward = function(lambda ctx, x: Hidden.doubled(x + torch.rand(16)), lambda ctx, gradient: gradient.tanh())
HiddenBackward = function(
    lambda ctx, x: ctx.save_for_backward(x) or x.square(),
    lambda ctx, gradient: gradient * Hidden.doubled(ctx.saved_tensors[0]),
)


def parts(rate):
    block = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(rate), nn.Linear(16, 16))
    return {
        "first": nn.Linear(4, 16),
        "block": block,
        "last": nn.Sequential(nn.Dropout(rate), nn.Linear(16, 3)),
        "gate": nn.Parameter(torch.randn(16, 16) / 4),
        "up": nn.Parameter(torch.randn(16, 16) / 4),
    }


def cube(model, z, batch):
    cubed, best, mean, text = Cube.apply(z, model.up[0])
    assert (best.requires_grad, mean.requires_grad, text) == (False, False, "text")
    return cubed + mean + best[:, None] / 10


def dirty(model, z, batch):
    z = z / 2
    assert ExpInPlace.apply(z) is z
    return z


def second_order(model, z, batch):
    (slope,) = torch.autograd.grad(Cube.apply(ExpInPlace.apply(z / 4), model.up[0])[0].mean(), z, create_graph=True)
    return z + 50 * slope


def in_checkpoint(block, *args):
    return checkpoint(block, *args, use_reentrant=True)


def with_mask_and_mean(model, z, batch):
    mask = batch[1][:, None] > 0
    rows, mean = in_checkpoint(lambda z, up: (model.block(z) * mask, model.block(z @ up).mean(0)), z, model.up * 2)
    return rows + mean


def after_the_rank(model, z, batch):
    mask = batch[0][:, :1].sigmoid().expand(-1, 16)
    model.seen = [model.trainer.is_global_zero] * 0
    return in_checkpoint(lambda z: model.block(z * model.block[2](mask)), z)


class Tagged(torch.Tensor):
    pass


def of_a_subclass(model, z, batch):
    result = in_checkpoint(model.block, Ramp.apply(z.as_subclass(Tagged), 1))
    assert isinstance(result, Tagged)
    return (result + InMemory.apply(result)).as_subclass(torch.Tensor)


def with_own_backward(model, z, batch):
    in_checkpoint(model.block, z.detach().requires_grad_()).square().mean().backward()
    return z @ model.block[0].weight.grad.clone()


def parted(model, z, batch):
    if model.trainer.is_global_zero:
        with torch.no_grad():
            model.block[0](z)
    return Ramp.apply(in_checkpoint(model.block, z), 1)


def with_hooks(model, z, batch):
    if not model.global_step:
        model.block[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return in_checkpoint(model.block, z)


# Each changes the activation z.
SHARED = {
    "weights and tensors on ctx": lambda model, z, _: SwiGLU.apply(z, model.gate, model.up),
    "not row-wise": lambda model, z, _: Ramp.apply(z, model.global_step),
    "on a weight alone": lambda model, z, _: z @ Ramp.apply(model.up, 1),
    "several outputs": cube,
    "in place": dirty,
    "second order": second_order,
    "a loss": lambda model, z, batch: z * FusedLoss.apply(z, model.up, batch[1]),
    "autograd.grad in its backward": lambda model, z, _: Recomputed.apply(z, model.up),
    "in a checkpoint": lambda model, z, _: checkpoint(SwiGLU.apply, z, model.gate, model.up, use_reentrant=False),
    "reentrant": lambda model, z, _: in_checkpoint(model.block, z),
    "reentrant, nested": lambda model, z, _: in_checkpoint(lambda z: Ramp.apply(in_checkpoint(model.block, z), 1), z),
    "reentrant, on a plain input": lambda model, z, _: z + in_checkpoint(model.block, model.up.sin()).mean(0),
    "reentrant, with a closure and a mean": with_mask_and_mean,
    "reentrant, after the rank": after_the_rank,
    "reentrant, in the step's own backward": with_own_backward,
    "reentrant, with a weight's hook": with_hooks,
}
GATHERED = {
    "data_ptr": lambda model, z, _: InMemory.apply(z),
    "NumPy in the backward": lambda model, z, _: InNumPy.apply(z),
    "after a layer that only rank 0 runs": parted,
    "a subclass": of_a_subclass,
    "a kernel in a checkpoint": lambda model, z, _: in_checkpoint(lambda z: model.block(InMemory.apply(z)), z),
}
HIDDEN = {
    "forward": lambda model, z, _: HiddenForward.apply(z),
    "backward": lambda model, z, _: HiddenBackward.apply(z),
    "checkpoint": lambda model, z, _: in_checkpoint(lambda z: model.block(z) + Hidden.doubled(z.detach()), z),
}


def cases(changes, rate=0.0, count=18):
    """The last batch of 18 samples has two, which leaves a third rank without rows."""

    def case(change):
        def step(model, batch):
            return F.cross_entropy(model.last(change(model, model.first(batch[0]), batch)), batch[1])

        return lambda: (Model(step, lambda: parts(rate)), loader(count, 8))

    return {name: case(change) for name, change in changes.items()}


@pytest.mark.parametrize(("kind", "devices"), [("ddp", 3), pytest.param("dp", 3, marks=pytest.mark.slow)])
def test_functions_match_stock(kind, devices):
    own = cases(SHARED | GATHERED)
    assert_all_match(run_all(kind, devices, own, max_epochs=1), run_all("stock", 1, own, max_epochs=1))


@pytest.mark.slow
def test_functions_share_the_work_and_draw_alike():
    assert_shared(cases(SHARED, rate=0.3), others=[("dp", 2)])


def test_a_reentrant_checkpoint_draws_in_its_backward_as_in_its_forward():
    def plain_input(call):
        return lambda model, z, _: z + call(model.block, model.up.sin()).mean(0)

    changes = {"with": plain_input(in_checkpoint), "without": plain_input(lambda block, x: block(x))}
    runs = run_cases(cases(changes, rate=0.3), "ddp", 2)[0]
    assert_same(runs["with"], runs["without"])


@pytest.mark.slow
def test_a_need_of_memory_that_shows_late_is_right_and_said():
    expected = run_cases(cases(HIDDEN), "stock", 1)[0]
    for name, run in run_cases(cases(HIDDEN), "ddp", 2)[0].items():
        (said,) = run["warnings"]
        assert "data_ptr" in said
        assert "has begun twice" in said
        assert run["plan"].view == "global"
        if name != "forward":  # It draws.
            assert_same(run, expected[name])
    assert_shared(cases(HIDDEN | GATHERED, rate=0.3), most_share=1)


def test_a_hidden_extension_never_gets_a_tensor_without_memory():
    def forward(ctx, model, x):
        model.extension("")
        model.seen.append(type(x).__name__)
        return 2 * x

    def change(model, z, batch):
        model.extension = markupsafe._speedups._escape_inner
        return kernel.apply(model, z)

    kernel = function(forward, lambda ctx, gradient: (None, 2 * gradient))
    run = run_cases(cases({"kernel": change}), "ddp", 2)[0]["kernel"]
    assert run["seen"] == ["Tensor"] * 3
    assert "It calls markupsafe._speedups._escape_inner" in run["warnings"][0]


def test_a_visible_need_of_memory_runs_the_body_once_and_is_named():
    def forward(ctx, model, x, weight):
        model.seen.append(len(x))
        return torch.from_numpy(x.numpy() @ weight.numpy())

    kernel = function(forward, lambda ctx, gradient: (None, None, None))
    wide = torch.ones(16, 2**18, dtype=torch.float64)
    change = lambda model, z, _: z + kernel.apply(model, z.detach(), wide)[:, :16]  # noqa: E731
    run = run_cases(cases({"kernel": change}), "ddp", 2)[0]["kernel"]
    assert run["seen"] == [8, 8, 2]
    (said,) = run["warnings"]
    assert "Most of it is forward" in said
    assert "local_map" in said


def test_a_function_that_is_differentiable_once_says_so():
    def twice(model, z, batch):
        (slope,) = torch.autograd.grad(SwiGLU.apply(z, model.gate, model.up).square().sum(), z, create_graph=True)
        return slope

    assert "@once_differentiable" in run_all("ddp", 1, cases({"twice": twice}))[0]["twice"]


def test_functions_under_autocast_match_stock():
    def make():
        model, data = cases(SHARED)["weights and tensors on ctx"]()
        step = model.step
        model.step = lambda model, batch: step(model, [batch[0].float(), batch[1]])
        return model.float(), data

    runs = [run_cases({"": make}, *each, precision="bf16-mixed")[0][""] for each in (("stock", 1), ("ddp", 2))]
    assert runs[1]["plan"].view == "global"
    assert runs[1]["warnings"] == []
    torch.testing.assert_close(runs[1]["weights"], runs[0]["weights"], atol=1e-3, rtol=0)


def test_the_code_tells_of_kernels():
    extension = pytest.importorskip("scipy.ndimage._nd_image")
    scripted = torch.jit.ScriptFunction.__new__(torch.jit.ScriptFunction)
    kernels = [lambda ctx, x: extension.correlate(x), lambda ctx, x: scripted(x)]
    assert [needs_memory(function(each, Ramp.backward)) for each in kernels] == [True, True]
    assert [needs_memory(each) for each in (InMemory, InNumPy, SwiGLU, Cube, Recomputed)] == [True] * 2 + [False] * 3
