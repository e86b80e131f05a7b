"""Views, writes and gradients that the user's code looks at are those of stock Lightning on one device."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import torch.utils._device
from ranks import assert_all_fail, on_ranks
from torch import nn
from toys import Net, PlainSGD, attempt, loader, trainer, with_loss

from view.runs import GLOBAL, assert_all_match, run_all

LIBRARY = torch.library.Library("dpx_tests", "DEF")
LIBRARY.define("double_into(Tensor(a!) out, Tensor x) -> ()")
LIBRARY.impl("double_into", lambda out, x: (out.data.copy_(2 * x), None)[1], "CompositeExplicitAutograd")


class DoubleInto(torch.autograd.Function):
    """As a kernel does, it writes past autograd's counter."""

    @staticmethod
    def forward(ctx, out, x):
        out.data.copy_(2 * x)
        return x.sum()


# Each changes z or s.centre, or must leave them alone. x is the batch, and s the module.
WRITES = {
    "a buffer's data from a sum": "s.centre.data = 0.9 * s.centre + 0.1 * z.detach().mean(0)",
    "a buffer's data from the rows": "s.rows.data = z.detach() * 2; s.centre += s.rows[-1]",
    "a parameter's data": "s.branch.bias.data = z.mean(0); z = z + s.branch(x)",
    "a transposed copy": "z.t().contiguous().relu_()",
    "a copy of a transposed result": "y = z.t() * 2; y.contiguous().relu_(); z = y.t()",
    "a copy with gaps": "z[:, :2].reshape(-1).zero_(); z[:, 0].contiguous().zero_()",
    "a contiguous alias": "z.contiguous().flatten().relu_()",
    "an alias after the rank is read": "a = z[:, 0]; s.trainer.is_global_zero; a.zero_()",
    "a base after the rank is read": "a = z.detach()[:, 1:]; s.trainer.is_global_zero; z.mul_(2); s.centre += a.sum()",
    "a complex view": "torch.view_as_complex(y := z.repeat(1, 2).view(-1, 3, 2)).mul_(1j); z = z + y.sum(2).sin()",
    "a complex view after the rank is read": "y = z.repeat(1, 2); a = torch.view_as_complex(y.view(-1, 3, 2))[:, 1:]; "
    "s.trainer.is_global_zero; a.mul_(2j); z = y[:, 3:] + a.abs().sum(1, keepdim=True)",
    "a real view after the rank is read": "y = z * (1 + 2j); a = torch.view_as_real(y)[..., 1]; "
    "s.trainer.is_global_zero; a.mul_(3); z = y.abs()",
    "through NumPy": "a = z.detach(); a.numpy()[:, 0] = 0",
    "through a row's data": "z[0].data.zero_()",
    "through each row": "[z[row].mul_(row) for row in range(len(z))]",
    "an operator's output": "out = torch.zeros_like(z); torch.ops.dpx_tests.double_into(out, x[:, :3]); z = z * out",
    "a function's output": "out = torch.zeros_like(z); DoubleInto.apply(out, x[:, :3]); z = z * out",
}


class Writing(PlainSGD):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("rows", torch.zeros(2, 3), persistent=False)

    def training_step(self, batch, batch_idx):
        names = {**globals(), "s": self, "x": batch[0], "z": self(batch[0]) + 0}
        exec(self.code, names)
        loss = F.cross_entropy(names["z"], batch[1])
        names.clear()
        return loss


class Reading(Writing):
    """What the code keeps in `watched` has its gradient read after the backward."""

    def __init__(self, code):
        super().__init__(code)
        self.watched = []
        self.register_buffer("total", torch.zeros(()))

    def note(self, *gradients):
        for gradient in gradients:
            self.total += (gradient.flatten() * torch.arange(gradient.numel()).cos()).sum().detach().square()

    def on_after_backward(self):
        self.note(*(each.grad for each in self.watched))
        self.watched.clear()


DELTA = "d = torch.full((4,), 0.1, requires_grad=True); "
READS = {
    "a retained activation": "z.retain_grad(); s.watched.append(z)",
    "the input": "x = x.clone().requires_grad_(); z = s(x); s.watched.append(x)",
    "retained before the rank is read": "z.retain_grad(); s.watched.append(z); s.trainer.is_global_zero",
    "retained after it": "s.trainer.is_global_zero; z = z * 2; z.retain_grad(); s.watched.append(z)",
    "a retained sum": "m = z.mean(0); y = m * m; m.retain_grad(); z = z * y; s.watched.append(m)",
    "a retained weight": "w = s.branch.bias.exp(); w.retain_grad(); z = z * w; s.watched.append(w)",
    "one perturbation for all rows": DELTA + "z = s(x + d); s.watched.append(d)",
    "a hook on it": DELTA + "d.register_hook(lambda g: g / g.norm()); z = s(x + d); s.watched.append(d)",
    "a backward of one's own": DELTA + "s(x + d).square().mean().backward(); s.note(d.grad, s.body[0].weight.grad)",
    "the gradient of a sum": "m = z.mean(); s.note(*torch.autograd.grad(m * m + (z * m).sum(), m, retain_graph=True))",
}


def with_module_hooks():
    model = Reading("")
    model.body[2].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] / (1 + outputs[0].norm()),))
    model.body[3].register_full_backward_hook(lambda _, inputs, outputs: model.note(*inputs, *outputs))
    model.body[2].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] - inputs[0].mean(0) / 2,))
    return model


def with_a_hook_after_accumulation():
    model = Reading("")
    for parameter in model.body.parameters():
        parameter.register_post_accumulate_grad_hook(lambda parameter: model.note(parameter.grad))
    return model


def stepping_in_the_backward():
    def step(parameter):
        parameter.sub_(0.1 * parameter.grad)
        parameter.grad = None

    model = Reading("")
    model.body[0].weight.register_post_accumulate_grad_hook(step)
    return model


MODELS = {name: lambda code=code: Writing(code) for name, code in WRITES.items()}
MODELS |= {name: lambda code=code: Reading(code) for name, code in READS.items()}
MODELS |= {
    each.__name__: each for each in (with_module_hooks, with_a_hook_after_accumulation, stepping_in_the_backward)
}
# On three ranks: 2 + 1 + 1 rows twice, and then 1 + 1 + 0.
CASES = {name: lambda model=model: (model(), loader(10, 4)) for name, model in MODELS.items()}


@pytest.mark.slow
def test_writes_and_gradients_are_those_of_one_device():
    settings = {"max_epochs": 1, "accumulate_grad_batches": 2}
    expected = run_all("stock", 1, CASES, **settings)
    for kind, devices in (("ddp", 3), ("dp", 3), ("ddp", 1)):
        assert_all_match(run_all(kind, devices, CASES, **settings), expected)


@pytest.mark.parametrize(
    ("code", "phrase"),
    [
        ("a = z[0].detach(); z.mul_(2)", "still in use"),
        ("a = z[0]; s.trainer.is_global_zero; a.zero_()", "was changed in place"),
        ("s.trainer.is_global_zero and z.register_hook(print)", "Only some ranks add a hook"),
        ("s.body.register_backward_hook(print); s(x)", "register_full_backward_hook"),
    ],
)
def test_what_would_be_stale_or_partial_is_refused(code, phrase):
    assert_all_fail(attempt("ddp", 2, lambda: Writing(code), options=GLOBAL), "ViewError", phrase)


class ArcFace(PlainSGD):
    """As in pytorch-metric-learning, the weight takes the embeddings' type."""

    def loss(self, batch):
        embeddings = self.body[0](batch[0])[:, :4]
        weight = self.branch.weight
        weight.data = weight.data.to(embeddings.dtype)
        return F.cross_entropy(F.normalize(embeddings) @ F.normalize(weight).T, batch[1])


def test_a_weight_may_change_its_type_under_autocast(kind):
    def fit(kind, devices):
        model = ArcFace().float()
        data = [(x.float(), y) for x, y, _ in loader().dataset]
        trainer(kind, devices, precision="bf16-mixed").fit(model, torch.utils.data.DataLoader(data, 8))
        return model.branch.weight.detach()

    (expected,) = on_ranks(lambda: fit("stock", 1))
    assert (expected - Net().branch.weight).abs().max() > 0.05
    for weight in on_ranks(lambda: fit(kind, 2), 2 if kind == "ddp" else 1):
        torch.testing.assert_close(weight, expected, atol=2**-7, rtol=0)  # bfloat16 has 8 bits.


def test_a_step_leaves_torchs_draws_as_they_were():
    def loss(self, batch):
        from torch import randn

        with torch.device("cpu"):
            self.draw = randn
            return Net.loss(self, batch) + randn(8, 2).mean()

    def go():
        torch.utils._device._device_constructors.cache_clear()
        before, model = (torch.randn, vars(torch.Tensor).copy()), with_loss(loss)(nn.Identity())
        trainer("dp", 2, GLOBAL).fit(model, loader())
        assert torch.randn is before[0] and vars(torch.Tensor).keys() - {"__slotnames__"} <= before[1].keys()
        assert model.draw == torch.randn == pickle.loads(pickle.dumps(model.draw))
        assert type(model.draw(8, 2)) is torch.Tensor
        with torch.device("meta"):
            return torch.randn(2).is_meta and model.draw(2).is_meta

    assert on_ranks(go) == [True]
