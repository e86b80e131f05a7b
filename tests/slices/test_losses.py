"""Every kind of step gives the one-device gradient, or says why not."""

import os

import pytest
import torch
import torch.nn.functional as F
from ranks import assert_all_fail
from torch import nn
from torch.utils.data import DataLoader, Subset
from toys import Net, PlainSGD, assert_close, assert_matches_stock, assert_same, attempt, fit, loader, rows, with_loss

from lightning_dpx import gather_batch


def kept(batch):
    """Of each batch of 7, rows 0, 4, 5 and 6 at first: 1 and 3 in two slices, and none in the middle one of three."""
    return (batch[2] == 0) | (batch[2] >= 5) & (batch[2] != 8)


def labels(batch):
    return batch[1].masked_fill(~kept(batch), -100)


def each(self, batch):
    return F.cross_entropy(self(batch[0]), batch[1], reduction="none")


CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)
FOUND = {
    "ignored labels": lambda s, b: F.cross_entropy(s(b[0]), labels(b)),
    "class weights": lambda s, b: F.cross_entropy(s(b[0]), b[1], weight=CLASS_WEIGHTS.to(s.device)),
    "label smoothing": lambda s, b: F.cross_entropy(s(b[0]), labels(b), label_smoothing=0.1),
    "soft labels": lambda s, b: F.cross_entropy(s(b[0]), b[0][:, :3].softmax(1)),
    "pixels": lambda s, b: F.cross_entropy(
        s(b[0])[:, :, None, None].repeat(1, 1, 2, 2), labels(b)[:, None, None].repeat(1, 2, 2)
    ),
    "selected mean": lambda s, b: each(s, b)[kept(b)].mean(),
    "selected mse": lambda s, b: F.mse_loss(s(b[0])[kept(b)], b[0][kept(b), :3]),
    "selected l1": lambda s, b: F.l1_loss(s(b[0])[kept(b)], b[0][kept(b), :3]),
    "selected bce": lambda s, b: F.binary_cross_entropy_with_logits(s(b[0])[kept(b)], b[0][kept(b), :3].sigmoid()),
    "sum / mask.sum()": lambda s, b: (each(s, b) * kept(b)).sum() / kept(b).sum(),
    "clamped count": lambda s, b: (each(s, b) * kept(b)).sum() / kept(b).sum().clamp(min=1),
    "ratio of means": lambda s, b: (each(s, b) * kept(b)).mean() / kept(b).double().mean(),
    "sum / len": lambda s, b: F.cross_entropy(s(b[0]), b[1], reduction="sum") / len(b[0]),
    "batchmean": lambda s, b: F.kl_div(s(b[0]).log_softmax(1), b[0][:, :3].softmax(1), reduction="batchmean"),
    "views and constants": lambda s, b: (0.5 * F.cross_entropy(s(b[0]), labels(b)).clone().view(1) / 3 + 1).mean(),
    "stack of terms": lambda s, b: torch.stack([F.cross_entropy(s(b[0]) * k, labels(b)) for k in range(1, 9)]).mean(),
    "one loss a row": lambda s, b: torch.stack([s(x).square().mean() for x in b[0]]).mean(),
    "as many terms as rows": lambda s, b: torch.stack([F.cross_entropy(s(b[0]) * k, labels(b)) for k in (1, 2)]).mean(),
    "a loop over rows": lambda s, b: sum(map(F.cross_entropy, s(b[0]), b[1])) / len(b[0]),
    "a long loop over terms": lambda s, b: sum(F.cross_entropy(s(b[0]), labels(b)) for _ in range(1100)) / 1100,
    "sum / item": lambda s, b: each(s, b)[kept(b)].sum() / max(1e-30, kept(b).sum().item()),
    "rows reduced first": lambda s, b: s(b[0]).square().mean(0).sum(),
    "proportional terms": lambda s, b: F.cross_entropy(s(b[0]), b[1]) + 0.1 * s(b[0]).square().mean(),
    "weight penalty": lambda s, b: (
        F.cross_entropy(s(b[0]), labels(b)) + 0.1 * sum(p.square().sum() for p in s.parameters())
    ),
}
UNEVEN = {"data": lambda: loader(14, 7)}


@pytest.mark.parametrize("name", FOUND)
@pytest.mark.slices
def test_the_denominator_is_read_from_the_graph(name):
    assert_matches_stock("dp", 3, model=with_loss(FOUND[name]), **UNEVEN)


@pytest.mark.parametrize("name", ["ignored labels", "sum / mask.sum()"])
@pytest.mark.parametrize("middle", [nn.Identity, lambda: nn.BatchNorm1d(6)])
def test_a_slice_without_labels_does_not_spread_its_nan(kind, name, middle):
    assert_matches_stock(kind, 3, model=lambda: with_loss(FOUND[name])(middle()), accumulate_grad_batches=2, **UNEVEN)


def test_each_token_weighs_a_tenth(kind):
    class Tokens(PlainSGD):
        def loss(self, batch):
            real = torch.arange(9) < (1 + 8 * batch[2])[:, None]
            logits = self(batch[0][:, None] * torch.arange(1, 10)[:, None])
            return F.cross_entropy(logits.flatten(0, 1), torch.where(real, batch[1][:, None], -100).flatten())

    assert_matches_stock(kind, 2, model=Tokens, data=lambda: loader(2, 2))


def hidden(self, batch):
    return (each(self, batch) * kept(batch) / kept(batch).sum().clamp(min=1)).cumsum(0)[-1]


def test_loss_weight_option(kind):
    assert_matches_stock(kind, 2, {"loss_weight": lambda batch: kept(batch).sum()}, model=with_loss(hidden), **UNEVEN)


def test_loss_weight_key(kind):
    class Keyed(with_loss(hidden)):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, batch_idx), "loss_weight": int(kept(batch).sum())}

    assert_matches_stock(kind, 3, model=Keyed, **UNEVEN)


@pytest.mark.parametrize("micro", [None, 2])
def test_summed_loss(kind, micro):
    options = {"loss_weight": "sum", "micro_batch_size": micro}
    assert_matches_stock(kind, 2, options, model=with_loss(lambda s, b: each(s, b).sum() / 10), **UNEVEN)


@pytest.mark.parametrize(
    ("loss", "phrase"),
    [
        (hidden, "denominator is unknown"),
        (lambda s, b: each(s, b).sum(), 'loss_weight="sum"'),
        (lambda s, b: each(s, b).sum() / 12, "divided by 12"),
        (lambda s, b: s(b[0]).square().sum() / torch.tensor(12.0), "divided by 12"),
        (lambda s, b: FOUND["ignored labels"](s, b) + s(b[0]).square().mean(), "different denominators"),
    ],
)
@pytest.mark.slices
def test_a_loss_that_cannot_be_weighed_gets_one_warning(loss, phrase):
    (warning,) = fit("ddp", 2, model=with_loss(loss), **UNEVEN)["warnings"]
    assert phrase in warning


@pytest.mark.slices
def test_a_negative_loss_weight_is_refused_on_all_ranks():
    assert_all_fail(
        attempt("ddp", 2, options={"loss_weight": lambda batch: 3 - int(batch[2][0])}), "not negative", "-1"
    )


def contrastive(self, batch):
    a, b = gather_batch(self(batch[0])), gather_batch(self.branch(batch[0]))
    return F.cross_entropy(a @ b.T, torch.arange(len(a), device=a.device))


@pytest.mark.parametrize("devices", [2, 4])
def test_contrastive_loss_through_gather_batch(kind, devices):
    assert_matches_stock(kind, devices, model=with_loss(contrastive), data=lambda: loader(16, 7))


def test_local_rows_against_gathered_ones(kind):
    def local(self, batch):
        return (self(batch[0]) @ gather_batch(self.branch(batch[0])).T).logsumexp(1).mean()

    assert_matches_stock(kind, 3, model=with_loss(local), data=lambda: loader(16, 7))


def test_gather_batch_is_refused_in_micro_batches():
    assert_all_fail(
        attempt("ddp", 2, model=with_loss(contrastive), options={"micro_batch_size": 2}), "micro_batch_size"
    )


@pytest.mark.slices
def test_all_gather_of_uneven_slices_points_to_gather_batch(kind):
    model = with_loss(lambda s, b: s.all_gather(s(b[0]), sync_grads=True).square().mean())
    assert_all_fail(attempt(kind, 2, model=model, **UNEVEN), "gather_batch", "(4, 3)", "(3, 3)")


def test_all_gather_of_even_slices(kind):
    model = with_loss(lambda s, b: s.all_gather(s(b[0]), sync_grads=True).square().mean())
    assert_matches_stock(kind, 2, model=model)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_branch_idle_on_some_steps_and_ranks(kind, accumulate):
    def routed(self, batch):
        logits, special = self(batch[0]), batch[2] == 5
        if special.any():
            logits = logits + self.branch(batch[0]) * special[:, None]
        return F.cross_entropy(logits, batch[1])

    assert_matches_stock(
        kind, 2, model=with_loss(routed, Net), data=lambda: loader(24, 6), accumulate_grad_batches=accumulate
    )


@pytest.mark.slices
def test_a_slice_that_returns_none_counts_for_nothing(kind):
    def unless_second(self, batch):
        return None if batch[2][0] % 8 == 4 else Net.loss(self, batch)

    without = fit("stock", 1, data=lambda: DataLoader(Subset(rows(16), [0, 1, 2, 3, 8, 9, 10, 11]), batch_size=4))
    assert_same(fit(kind, 2, model=with_loss(unless_second)), without)


@pytest.mark.slices
def test_none_on_one_rank_after_batch_norm_does_not_hang(kind):
    def dropped(self, batch):
        loss = Net.loss(self, batch)
        return None if batch[2][0] % 8 == 4 else loss

    masked = with_loss(lambda s, b: each(s, b)[:4].mean())
    run = fit(kind, 2, model=lambda: with_loss(dropped)(nn.BatchNorm1d(6)))
    assert_close(run["weights"], fit("stock", 1, model=lambda: masked(nn.BatchNorm1d(6)))["weights"])


def test_none_on_every_rank_skips_the_step(kind):
    assert_matches_stock(kind, 2, model=with_loss(lambda s, b: None if b[2][0] < 8 else Net.loss(s, b), Net))


class GAN(Net):
    def __init__(self, toggles):
        super().__init__(nn.BatchNorm1d(6))
        self.automatic_optimization, self.toggles = False, toggles
        torch.manual_seed(0)
        self.critic = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)).double()

    def training_step(self, batch, batch_idx):
        x = batch[0]
        losses = {
            "generator": lambda: F.softplus(-self.critic(self(x))).mean(),
            "critic": lambda: (
                F.softplus(self.critic(self(x).detach())).mean() + F.softplus(-self.critic(x[:, :3])).mean()
            ),
        }
        for optimizer, (name, compute) in zip(self.optimizers(), losses.items()):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss := compute())
            optimizer.step()
            self.log(name, loss)
            if self.toggles:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.5) for part in (self.body, self.critic)]


@pytest.mark.parametrize("toggles", [False, True])
def test_gan_with_two_optimizers(toggles):
    assert_matches_stock("ddp", 3, {"bucket_cap_mb": 1e-4}, model=lambda: GAN(toggles), data=lambda: loader(16, 7))


class Manual(PlainSGD):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def test_manual_accumulation_with_and_without_sync():
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()
            with optimizer.toggle_model(sync_grad=batch_idx % 3 == 0):
                self.manual_backward(FOUND["class weights"](self, batch))
            if batch_idx % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    assert_matches_stock("ddp", 2, model=Accumulating, data=lambda: loader(17, 3))


def test_a_bare_backward_is_refused():
    class Bare(Manual):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.optimizers().step()

    assert_all_fail(attempt("ddp", 2, model=Bare), "self.manual_backward")


@pytest.mark.slices
def test_manual_optimization_is_refused_where_it_would_step_twice():
    assert_all_fail(attempt("dp", 2, model=Manual), "manual optimization", "dpx_ddp")
    assert_all_fail(attempt("ddp", 1, model=Manual, options={"micro_batch_size": 2}), "micro_batch_size=2")


@pytest.mark.parametrize(
    "hook", ["training_step", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end"]
)
def test_should_stop_on_one_rank_stops_all(hook):
    def stopping(self, *args):
        if os.environ.get("LOCAL_RANK", "1") == "1" and self.current_epoch == 1:
            self.trainer.should_stop = True
        return getattr(PlainSGD, hook)(self, *args)

    run = assert_matches_stock("ddp", 2, model=type("Model", (PlainSGD,), {hook: stopping}), val=loader, max_epochs=9)
    assert run["steps"] <= 4
