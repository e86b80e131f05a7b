"""Draws in the shape of a sliced tensor are the same on any ranks, and otherwise independent."""

import pytest
import torch
import torch.nn.functional as F

from view.test_rules import sliced

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "in place": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "time first": lambda x: F.dropout(x.transpose(0, 1).reshape(-1, 5), 0.3).view(3, 7, 5).transpose(0, 1),
    "channels": lambda x: F.dropout1d(x, 0.3),
    "for SELU": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "uniform": torch.rand_like,
    "normal": torch.randn_like,
    "normal in float64": lambda x: torch.empty_like(x, dtype=torch.float64).normal_(),
    "bits": lambda x: torch.bernoulli(x / 2),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
}


def drawn(draw, whole, sizes, seed=0):
    parts = []
    for rank in range(len(sizes)):
        torch.manual_seed(seed)
        parts.append(draw(sliced(whole, sizes, rank)).local)
    return torch.cat(parts)


@pytest.mark.parametrize("name", DRAWS)
def test_any_slices_get_the_draws_of_one(name):
    one, *others = (drawn(DRAWS[name], torch.ones(7, 3, 5), sizes) for sizes in ([7], [3, 2, 2], [1, 0, 6]))
    assert len(one.unique()) > 1
    for other in others:
        torch.testing.assert_close(other, one, atol=1e-6, rtol=0)  # A vector's tail may round in another way.


def test_masks_have_their_rate_and_are_independent():
    def masks(seed):
        torch.manual_seed(seed)
        x = sliced(torch.ones(4, 10**5))
        return [F.dropout(x, 0.3).local > 0 for _ in range(2)]

    rows = torch.cat([*masks(0), *masks(1)]).double()  # Of four rows, two layers and two seeds.
    neighbours = torch.cat([rows[:, :-1], rows[:1, 1:]])
    assert (rows.mean(1) - 0.7).abs().max() < 4.5 * (0.21 / 10**5) ** 0.5
    assert (torch.corrcoef(neighbours) - torch.eye(17)).abs().max() < 4.5 / 10**2.5


def test_alpha_dropout_has_torchs_two_values():
    ones = torch.ones(4, 100, dtype=torch.float64)
    ours = F.alpha_dropout(sliced(ones), 0.3, training=True).local
    torch.testing.assert_close(ours.unique(), F.alpha_dropout(ones, 0.3, training=True).unique(), atol=1e-12, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_has_its_distribution(dtype):
    zeros = torch.zeros(2, 10**5, dtype=dtype)
    even = torch.linspace(0, 1, zeros.numel(), dtype=dtype)
    for draw, cumulative in ((torch.rand_like, lambda x: x), (torch.randn_like, torch.special.ndtr)):
        values = drawn(draw, zeros, [1, 1]).flatten().sort().values
        assert (cumulative(values) - even).abs().max() < 1.95 / zeros.numel() ** 0.5  # Kolmogorov's test, at 0.1%.


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("cut", "key_heads"), [("qkv", 2), ("kv", 2), ("qkv", 1)])
def test_attention_drops_the_weights_of_the_formula(is_causal, cut, key_heads):
    query = torch.randn(5, 2, 4, 3, dtype=torch.float64)
    key, value = torch.randn(2, 5, key_heads, 6, 3, dtype=torch.float64)
    scores = query @ key.mT * 0.4
    if is_causal:
        scores = scores.masked_fill(torch.ones(4, 6).tril() == 0, -torch.inf)
    torch.manual_seed(0)
    expected = F.dropout(sliced(scores.softmax(-1)), 0.3).local @ value

    own = sliced(query, [3, 2], rank=1)
    operands = [own.like(x[3:]) if name in cut else x for name, x in zip("qkv", (query, key, value))]
    torch.manual_seed(0)
    result = F.scaled_dot_product_attention(*operands, dropout_p=0.3, is_causal=is_causal, scale=0.4)
    torch.testing.assert_close(result.local, expected[3:], atol=1e-12, rtol=0)
    assert not own.view_.fallbacks
