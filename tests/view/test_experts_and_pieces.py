"""Mixtures of experts, and losses that go through their logits piece by piece, share their work."""

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import flop_registry
from toys import assert_matches_stock

from lightning_dpx.view.rules import pieces
from lightning_dpx.view.sliced import Sliced
from view import operators
from view.sharing import Model, assert_shared, run_cases
from view.test_cutting_again import pairs, tokens
from view.test_rules import sliced


def mixtral(experts, rows=6, dtype=torch.float64):
    import transformers

    def step(model, ids):
        mask = torch.arange(12) < 8 + ids[:, :1] % 4
        inputs = {"attention_mask": mask} if model.global_step else {}
        return model.lm(input_ids=ids, labels=ids, **inputs, output_router_logits=True).loss

    config = transformers.MixtralConfig(
        **{"vocab_size": 20, "hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1},
        **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4, "initializer_range": 0.2},
        **{"attention_dropout": 0.1, "router_jitter_noise": 0.1, "experts_implementation": experts},
    )
    loader = DataLoader(range(2 * rows), rows, collate_fn=lambda numbers: tokens(numbers, 12))
    return lambda: (Model(step, lambda: {"lm": transformers.MixtralForCausalLM(config)}).to(dtype), loader)


@pytest.fixture
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_ELEMENTS", 1)


@pytest.mark.slow
@pytest.mark.usefixtures("_small_pieces")
def test_mixtral_with_its_balancing_loss(monkeypatch):
    pytest.importorskip("transformers")
    assert_shared({"loop": mixtral("eager")}, others=[("dp", 2)])

    # torch neither counts grouped_mm, nor runs it in float64.
    flops = lambda a, b, *args, **kwargs: 2 * a.numel() * b.shape[-1]  # noqa: E731
    monkeypatch.setitem(flop_registry, torch.ops.aten._grouped_mm, flops)
    cases = {rows: mixtral("grouped_mm", rows, torch.float32) for rows in (6, 2)}
    (one,) = run_cases(cases, "ddp", 1, precision="32-true")
    for runs in run_cases(cases, "ddp", 3, precision="32-true"):
        for rows, run in runs.items():
            torch.testing.assert_close(run["weights"], one[rows]["weights"])
        assert runs[6]["arithmetic"] <= 0.4 * one[6]["arithmetic"]


class Quantizer(nn.Module):
    """Its codebook is a moving average of the vectors that chose each code."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(6, 8))

    def forward(self, z):
        choices = F.one_hot((z @ self.codes.T).argmax(1), 6).to(z.dtype)
        quantized = choices @ self.codes
        self.codes = 0.9 * self.codes + 0.1 * torch.einsum("nc,nd->cd", choices, z.detach()) / len(z)
        return z + (quantized - z).detach()


def test_products_that_sum_over_the_batch():
    def step(model, batch):
        z = F.dropout(model.words(batch)).flatten(0, 1)
        return model.quantizer(z).square().mean() + (z.T @ z / len(z)).square().mean()

    parts = lambda: {"words": nn.Embedding(20, 8), "quantizer": Quantizer()}  # noqa: E731
    case = lambda: (Model(step, parts), DataLoader(range(8), 4, collate_fn=tokens))  # noqa: E731
    assert_shared({"quantizer": case}, others=[("dp", 2)], most_gathered=0)


def row_by_row(model, logits, ids):
    """As in trl's selective_log_softmax."""
    picked = torch.stack([row.log_softmax(-1).gather(-1, own[:, None])[:, 0] for row, own in zip(logits, ids)])
    return picked - torch.stack([row.logsumexp(-1) for row in logits]) / 10


def in_chunks(model, logits, ids):
    run = lambda chunk: F.dropout(chunk, 0.2).tanh()  # noqa: E731
    return torch.cat([checkpoint(run, chunk, use_reentrant=False) for chunk in logits.split(3)])


def halves(model, logits, ids):
    chosen, rejected = logits.chunk(2)
    return chosen.mean((1, 2)) - rejected.amax(2).mean(1)


def out_of_order(model, logits, ids):
    return torch.stack([row - row.mean() for row in logits][::-1]) * ids[..., None]


def written_to(model, logits, ids):
    with torch.no_grad():
        copy = logits.clone()
        first, second = copy.chunk(2)
        second.mul_(2)
        row = copy.unbind()[5]
        assert model.trainer.is_global_zero in (True, False)  # That gathers them all, as aliases.
        copy.add_(1)
    return logits * (copy + row + first.mean()).tanh()


def scoring(loss, rate=0.5):
    def step(model, batch):
        return loss(model, model.head(F.dropout(model.words(batch["ids"]), rate)), batch["ids"]).square().mean()

    parts = lambda: {"words": nn.Embedding(20, 8), "head": nn.Linear(8, 20)}  # noqa: E731
    return lambda: (Model(step, parts), DataLoader(range(8), 4, collate_fn=pairs))


@pytest.mark.usefixtures("_small_pieces")
def test_losses_that_take_the_logits_apart():
    losses = row_by_row, in_chunks, halves, out_of_order, written_to
    assert_shared({each.__name__: scoring(each) for each in losses}, others=[("ddp", 3), ("dp", 2)])
    make = scoring(written_to, rate=0)
    assert_matches_stock("ddp", 3, {"view": "global"}, model=lambda: make()[0], data=lambda: make()[1], max_epochs=1)


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.stack([row.logsumexp(-1) for row in x]),
        lambda x: torch.cat([chunk.softmax(-1) for chunk in x.split([2, 3])]),
        lambda x: torch.cat([chunk.sum(-1) for chunk in x.reshape(-1, 6).split(7)]).view(5, 4),
        lambda x: torch.cat([x, 2 * x]).split(5)[1],
        lambda x: (x[:, :, 0] > 0)[torch.arange(5)[:, None, None], torch.tensor([[[3, 1]]])],
        lambda x: x[torch.arange(5)[:, None], torch.arange(4), x.argmax(-1)],
        lambda x: torch.isin(x.long(), torch.tensor([0, 2])),
        lambda x: torch.multinomial(x[:, 0].exp(), 1),
        lambda x: x[:, 0].exp().multinomial(3, generator=torch.Generator().manual_seed(1)),
    ],
)
def test_it_needs_no_other_rank_and_gives_torchs_numbers(change):
    x = torch.randn(5, 4, 6)
    with torch.random.fork_rng():
        result = change(sliced(x, [3, 2], rank=1))
    assert type(result) is Sliced
    assert torch.equal(result.local, change(x)[3:])


@pytest.mark.slow
@pytest.mark.usefixtures("_small_pieces")
def test_pieces_on_torchs_samples():
    names = ["split", "split_with_sizes", "chunk", "unbind", "take_along_dim", "index_copy", "diff", "unfold", "isin"]
    names += ["einsum", "matmul", "mm"]
    (found,) = on_ranks(lambda: operators.check(cases_each=10, names=names), timeout=280)
    assert found.failures == []
