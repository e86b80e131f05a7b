"""Under the global view, any loss and any way to log give stock Lightning's one-device run."""

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import torchmetrics.functional as tmf
from slices.test_losses import FOUND, contrastive, each, hidden, kept, labels
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Net, PlainSGD, loader

from view.runs import assert_all_match, run_all


class Reversed(torch.autograd.Function):
    """Its backward is not linear."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient / (1 + gradient.norm())


reverse = Reversed.apply


def dice(s, b):
    predicted, true = s(b[0]).softmax(1), F.one_hot(b[1], 3)
    return 1 - (2 * (predicted * true).sum() + 1) / (predicted.square().sum() + true.sum() + 1)


def load_balancing(s, b):
    gates = s.branch(b[0]).softmax(1)
    return Net.loss(s, b) + (F.one_hot(gates.argmax(1), 3).double().mean(0) * gates.mean(0)).sum()


def info_nce(s, b):
    z = F.normalize(torch.cat([s(b[0]), s(b[0] + 0.1)]), dim=1)
    scores = (z @ z.T).masked_fill(torch.eye(len(z), dtype=torch.bool, device=z.device), -1e9)
    return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(b[0])))


def penalty_on_inputs(s, b):
    x = b[0].clone().requires_grad_()
    logits = s(x)
    (slope,) = torch.autograd.grad(logits, x, torch.ones_like(logits), create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def penalty_on_weights(s, b):
    loss = Net.loss(s, b)
    return loss + sum(each.square().sum() for each in torch.autograd.grad(loss, s.body.parameters(), create_graph=True))


def adversarial(s, b):
    x = b[0].clone().requires_grad_()
    F.cross_entropy(s(x), b[1]).backward(inputs=[x])
    return F.cross_entropy(s(b[0] + x.grad), b[1])


def clipped_by_a_hook(s, b):
    logits = s(b[0])
    logits.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    return F.cross_entropy(logits, b[1])


def hooked_after_a_sum(s, b):
    centre = s(b[0]).repeat(1, 20).mean(0)  # Too large to be left pending.
    centre.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    loss = Net.loss(s, b)
    loss.register_hook(torch.square)
    return (centre.square().sum() + loss) * 0.3


def with_a_hook_on_a_weight(s, b):
    if not s.global_step:
        s.body[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return Net.loss(s, b)


def added_in_place(s, b):
    weight = s.branch.bias.exp()
    loss = Net.loss(s, b) * weight[0]
    seen = loss.detach()
    loss += s(b[0]).square().mean() / weight[1]
    return loss * seen


def written_in_place(s, b):
    logits = s(b[0]).clone()
    logits[0] = 0
    logits[:1] += 1
    logits[:, 1] *= 2
    logits[b[1] == 2] = 0.5
    return F.cross_entropy(logits, b[1])


def for_rank_zero(s, b):
    logits = s(b[0])
    if s.trainer.is_global_zero:
        s.seen.append(logits.mean().item())
    return F.cross_entropy(logits, b[1])


def decorated(s, b):
    logits = checkpoint(s, b[0], use_reentrant=False)
    loss = F.cross_entropy(logits, b[1])
    pl.utilities.rank_zero_only(lambda: s.seen.append(logits.tolist()))()
    return loss


def with_a_baseline(s, b):
    losses = each(s, b)
    s.baseline = 0.5 * getattr(s, "baseline", 0) + 0.5 * losses.mean().item()
    s.count = getattr(s, "count", 0) + len(losses)
    return ((losses - s.baseline) * losses).mean() * min(1, s.count / 20)


def with_a_queue(s, b):
    keys, s.queue = getattr(s, "queue", b[0][:, :3]), s.branch(b[0]).detach()
    return (s(b[0]) @ keys.T).logsumexp(1).mean()


LOSSES = FOUND | {
    "None unless the batch is full": lambda s, b: Net.loss(s, b) if len(b[0]) == 7 else None,
    "None if the loss is small": lambda s, b: loss if (loss := Net.loss(s, b)) > 1.1 else None,
    "mean times len": lambda s, b: Net.loss(s, b) * len(b[0]) / 4,
    "mean over len": lambda s, b: Net.loss(s, b) / len(b[0]),
    "a sum": lambda s, b: each(s, b).sum() / 12,
    "over the variance": lambda s, b: s(b[0]).square().mean() / b[0].var(),
    "over a count in Python": lambda s, b: each(s, b).sum() / max(1, int((b[0] > 0).sum())),
    "a hidden denominator": hidden,
    "root of a mean": lambda s, b: s(b[0]).square().mean().sqrt(),
    "a norm": lambda s, b: s(b[0]).norm(),
    "the worst": lambda s, b: each(s, b).max(),
    "the median": lambda s, b: each(s, b).median(),
    "top-k mining": lambda s, b: each(s, b).topk(max(1, len(b[0]) // 2)).values.mean(),
    "logsumexp": lambda s, b: each(s, b).logsumexp(0),
    "weighed by a softmax": lambda s, b: (each(s, b).detach().softmax(0) * each(s, b)).sum(),
    "focal": lambda s, b: ((1 - (-each(s, b)).exp()) ** 2 * each(s, b)).sum() / kept(b).sum().clamp(min=1),
    "Dice": dice,
    "two heads": lambda s, b: F.cross_entropy(s(b[0]), labels(b)) + F.mse_loss(s.branch(b[0]), b[0][:, :3]),
    "weights by frequency": lambda s, b: F.cross_entropy(
        s(b[0]), b[1], 1 / (1.0 + b[1].bincount(minlength=3).double())
    ),
    "a loop over classes": lambda s, b: sum(each(s, b)[b[1] == label].mean() for label in b[1].unique()),
    "load balancing": load_balancing,
    "InfoNCE": info_nce,
    "with gather_batch": contrastive,
    "with all_gather": lambda s, b: s.all_gather(s(b[0]), sync_grads=True).reshape(-1, 3).square().mean().sqrt(),
    "pairs": lambda s, b: torch.cdist(s(b[0]), s.branch(b[0])).mean(),
    "pairs by broadcasting": lambda s, b: F.softplus(s(b[0])[:, None, 0] - s(b[0])[None, :, 1]).mean(),
    "triplets": lambda s, b: F.triplet_margin_loss(s(b[0]), s.branch(b[0]), s(b[0]).roll(1, 0)),
    "Barlow twins": lambda s, b: (s(b[0]).T @ s.branch(b[0]) / len(b[0])).square().sum(),
    "standardised": lambda s, b: ((s(b[0]) - s(b[0]).mean(0)) / (s(b[0]).std(0, correction=0) + 1)).pow(3).mean(),
    "Cox": lambda s, b: (s(b[0])[:, 0].logcumsumexp(0) - s(b[0])[:, 0]).mean(),
    "picked by arange": lambda s, b: -s(b[0]).log_softmax(1)[torch.arange(len(b[1])), b[1]].mean(),
    "squeezed": lambda s, b: F.mse_loss(s(b[0])[:, :1].squeeze(), b[0][:, 0].squeeze()),
    "mixup": lambda s, b: F.cross_entropy(s(0.7 * b[0] + 0.3 * b[0].flip(0)), b[1]),
    "a distribution": lambda s, b: (
        -torch.distributions.Normal(s(b[0]), s.branch(b[0]).exp()).log_prob(b[0][:, 1:]).mean()
    ),
    "a functional metric": lambda s, b: tmf.mean_squared_error(s(b[0]), b[0][:, :3].contiguous(), squared=False),
    "through NumPy": lambda s, b: Net.loss(s, b) * float(b[0].cpu().numpy().std()),
    "a penalty on the inputs' gradient": penalty_on_inputs,
    "a penalty on the weights' gradient": penalty_on_weights,
    "adversarial": adversarial,
    "a custom function": lambda s, b: F.cross_entropy(reverse(s(b[0])), b[1]),
    "a hook": clipped_by_a_hook,
    "hooks on sums": hooked_after_a_sum,
    "a hook on a weight": with_a_hook_on_a_weight,
    "learned weights, added in place": added_in_place,
    "a mean in a checkpoint": lambda s, b: checkpoint(
        lambda x: (s(x) - s(x).mean()).square().mean().sqrt(), b[0], use_reentrant=False
    ),
    "large whole numbers": lambda s, b: Net.loss(s, b) * ((b[2] - 2**59).sum() % 7 + 1) / 4,
    "as_tensor": lambda s, b: torch.as_tensor(s(b[0]), dtype=torch.float32).double().mean() * torch.tensor([1.0]).sum(),
    "a count as a size": lambda s, b: Net.loss(s, b) * len(torch.zeros((b[1] > 0).sum())) / 4,
    "written in place": written_in_place,
    "checkpointed": lambda s, b: F.cross_entropy(checkpoint(s, b[0], use_reentrant=False), b[1]),
    "reentrant": lambda s, b: F.cross_entropy(checkpoint(s, b[0].clone().requires_grad_(), use_reentrant=True), b[1]),
    "code for rank 0": for_rank_zero,
    "rank_zero_only": decorated,
    "a baseline and a warm-up": with_a_baseline,
    "a queue": with_a_queue,
}
LOSSES["a long loop over terms"] = lambda s, b: sum(Net.loss(s, b) for _ in range(9)) / 9


class Logging(PlainSGD):
    def __init__(self, loss):
        super().__init__()
        self.form = loss

    def training_step(self, batch, batch_idx):
        if (loss := self.form(self, batch)) is not None:
            self.log("loss", loss, on_epoch=True)
        return loss


def case(loss, middle=None):
    def make():
        model = Logging(loss)
        model.body[1] = nn.BatchNorm1d(6).double() if middle else nn.Identity()
        return model, loader(16, 7)  # On three ranks: 3 + 2 + 2 rows twice, and then 1 + 1 + 0.

    return make


CASES = {name: case(loss) for name, loss in LOSSES.items()}
CASES |= {f"{name}, with BatchNorm": case(LOSSES[name], True) for name in ("Dice", "a penalty on the inputs' gradient")}


@pytest.mark.slow
def test_every_loss_gives_the_one_device_run():
    assert len(CASES) >= 60
    (expected,) = run_all("stock", 1, CASES, max_epochs=1)
    assert_all_match(run_all("ddp", 3, CASES, max_epochs=1), [expected])
    del expected["a hook"]  # It changes a gradient, for which dpx_dp takes slices.
    assert_all_match(run_all("dp", 3, {name: CASES[name] for name in expected}, max_epochs=1), [expected])
