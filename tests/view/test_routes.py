"""Rules that move rows between devices give the unsliced call's values and gradients, and gather nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank
from lightning_dpx.comm.threads import ReplicaThreads, ThreadGroup
from lightning_dpx.errors import Notes
from lightning_dpx.view import routes
from lightning_dpx.view.pending import Pending
from lightning_dpx.view.rules import pieces
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View

CPU = torch.device("cpu")
ROWS = 7
INDEX = torch.tensor([6, 0, 0, 3, 1, 6, 2, 5, 5, 0, 3])
TARGETS = torch.tensor([4, 0, 0, 3, 1, 4, 0])
LENGTHS = torch.tensor([2, 4, 1, 4, 3, 1, 2])
DOCUMENTS = torch.tensor([0, 0, 0, 0, 1, 1, 2])
BLOCKS = (DOCUMENTS[:, None] == DOCUMENTS).tril()
LOWEST = torch.finfo(torch.float64).min


def spread(x):
    return TARGETS[:, None].expand_as(x)


def into(make, write):
    """The caller goes on with the tensor that it has made, and not with what the write returns."""

    def run(x):
        target = make(x)
        write(target, x)
        return target

    return run


def zeros(x):
    return torch.zeros(5, 4, dtype=x.dtype)


def heads(x, count=4):
    return x.view(1, ROWS, 4, 1).mul(torch.tensor([1.0, -0.5])).transpose(1, 2)[:, :count]


def attention(queries=4, keys=4, **how):
    return lambda x: F.scaled_dot_product_attention(heads(x, queries), heads(x.cos(), keys), heads(x * x, keys), **how)


def recurrent(kind, lengths=LENGTHS, **options):
    layer = kind(1, 3, 2, **options).double()

    def run(x):
        x = x.T[: len(lengths)].T if len(lengths) == ROWS else x.T[: len(lengths)]
        output, state = layer(pack_padded_sequence(x[..., None], lengths, batch_first=True, enforce_sorted=False))
        last = state[1] if kind is nn.LSTM else state
        return pad_packed_sequence(output, padding_value=2, total_length=7)[0].sum(2) * last.sum((0, 2))

    return run


ALONG_TIME = nn.GRU(1, 2).double()
CELL = nn.LSTMCell(4, 2).double()
CALLS = {
    "index_select": lambda x: x.index_select(0, INDEX),
    "index_select, second dimension": lambda x: x.T.index_select(-1, INDEX.int()),
    "index_select, of joined tensors": lambda x: torch.cat([x, x * x]).flatten()[INDEX * 5],
    "negative positions": lambda x: x[-INDEX, 1:],
    "neighbours": lambda x: x[INDEX[:10].view(5, 2)],
    "vectors": lambda x: x.new_zeros(5).index_add(0, INDEX.sort()[0] % 5, x[:, 0][INDEX.sort()[0]].sin()),
    "two rows": lambda x: x[INDEX[:2]],
    "a shift": lambda x: x[1:] * x[:-1],
    "a write to a shift": into(lambda x: x * 1, lambda y, x: y[2:].mul_(3)),
    "scatter_add_": into(zeros, lambda y, x: y.scatter_add_(0, spread(x), x)),
    "index_add_, twice": into(zeros, lambda y, x: y.index_add_(0, TARGETS, x, alpha=2).index_add_(0, TARGETS // 2, x)),
    "index_add": lambda x: x.index_add(0, INDEX, x[INDEX.flip(0)].sin()),
    "index_add, second dimension": lambda x: torch.ones(4, 5, dtype=x.dtype).index_add(1, TARGETS, source=x.T),
    "into two rows": lambda x: x.new_zeros(2, 4).index_add_(0, TARGETS % 2, x),
    "a maximum with ties": lambda x: zeros(x).scatter_reduce_(0, spread(x), x - x.detach(), "amax", include_self=False),
    "a mean": lambda x: zeros(x).scatter_reduce(0, spread(x), x, reduce="mean"),
    "a sum": lambda x: zeros(x).scatter_reduce(0, spread(x), x, "sum"),
    "scatter_": lambda x: x.new_zeros(9, 4).scatter_(0, (8 - torch.arange(ROWS))[:, None].expand(-1, 4), x),
    "assignment": into(lambda x: x.new_ones(9, 4), lambda y, x: y.__setitem__(torch.arange(ROWS) * 4 % 9, x)),
    "assignment of a plain row": into(lambda x: x * x, lambda y, x: y.__setitem__(INDEX[:1], zeros(x)[:1])),
    "assignment of nothing": into(lambda x: x * x, lambda y, x: y.__setitem__(INDEX[:0], zeros(x)[:0])),
    "causal attention": attention(is_causal=True),
    "two heads": attention(2, 2),
    "one head": attention(1, 1, is_causal=True),
    "grouped heads": attention(4, 2, enable_gqa=True, is_causal=True),
    "blocks": attention(3, 3, attn_mask=BLOCKS, scale=2),
    "blocks of grouped heads": attention(4, 2, attn_mask=BLOCKS, enable_gqa=True),
    "added blocks": attention(attn_mask=torch.zeros(1, 1, 7, 7).double().masked_fill(~BLOCKS, LOWEST)),
    "a hidden query": attention(attn_mask=torch.zeros(7, 7).double().masked_fill(~BLOCKS.tril(-1), LOWEST)),
    "LSTM": recurrent(nn.LSTM, bidirectional=True, proj_size=2),
    "GRU on two sequences": recurrent(nn.GRU, torch.tensor([3, 7])),
    "a cell": lambda x: CELL(x, (torch.ones(ROWS, 2, dtype=x.dtype), x[:, :2]))[1],
    "RNN, cut along time": lambda x: ALONG_TIME(x[..., None])[0],
}


def values():
    return torch.arange(ROWS * 4, dtype=torch.float64).sin().view(ROWS, 4).requires_grad_()


def with_gradients(call, x, leaf, share=1, orders=2):
    """The result, and this rank's terms of its first two derivatives."""
    result = call(x)
    if x is not leaf:
        assert type(result) is Sliced and not x.view_.fallbacks
        result = result.gathered("the test")
    loss = (result * torch.arange(result.numel()).view(result.shape).cos()).sin().sum() * share
    (first,) = torch.autograd.grad(loss, leaf, create_graph=orders > 1)
    return result, first, torch.autograd.grad(first.square().sum(), leaf)[0] if orders > 1 else first


def cut(leaf, sizes, group, devices=()):
    view = View(Rank(group, CPU, None), Notes(speaks=False), devices)
    split = Split(0, Rows(sizes, group.rank, view.devices))
    return Sliced(split.cut(leaf), split, view)


@pytest.fixture(scope="module")
def threads():
    threads = ReplicaThreads([CPU] * 3, timeout=20)
    yield threads
    threads.close()


@pytest.mark.parametrize("name", CALLS)
def test_values_and_two_derivatives_on_uneven_and_empty_slices(name, threads):
    call, leaf = CALLS[name], values()
    orders = 1 if call.__qualname__.startswith("attention") else 2  # torch's fused attention has only one.
    expected = with_gradients(call, leaf, leaf, orders=orders)

    def on_rank(sizes, group, devices=()):
        return with_gradients(call, cut(leaf, sizes, group, devices), leaf, group.rank == 0, orders)

    torch.testing.assert_close(on_rank([ROWS], SoloGroup()), expected, atol=1e-12, rtol=1e-12)
    for sizes in ([3, 2, 2], [1, 0, 6]):
        torch.testing.assert_close(on_rank(sizes, SoloGroup(), [CPU] * 3), expected, atol=1e-12, rtol=1e-12)
        results, *gradients = zip(*threads.run(lambda rank, sizes=sizes: on_rank(sizes, threads.groups[rank])))
        torch.testing.assert_close((results[-1], *map(sum, gradients)), expected, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("name", ["index_select", "scatter_add_", "vectors"])
def test_all_rows_travel_for_an_index_that_the_host_does_not_read(name, threads, monkeypatch):
    monkeypatch.setattr(routes, "_route", lambda *_: None)
    test_values_and_two_derivatives_on_uneven_and_empty_slices(name, threads)


@pytest.mark.parametrize("name", ["neighbours", "index_add_, twice", "a mean", "grouped heads", "blocks"])
def test_under_autocast_in_inference_mode(name, threads):
    def run(wrap):
        with torch.inference_mode(), torch.autocast("cpu"):
            return CALLS[name](F.linear(wrap(values().float()), torch.eye(4)))

    results = threads.run(lambda rank: run(lambda x: cut(x, [4, 0, 3], threads.groups[rank])).local)
    expected = run(lambda x: x)
    torch.testing.assert_close(torch.cat(results, 2 if expected.ndim == 4 else 0), expected)


@pytest.mark.parametrize("devices", [(), [CPU] * 3])
def test_a_loss_for_each_image_takes_no_exchange(devices, threads, monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_ELEMENTS", 1)
    is_object = TARGETS > 0

    def losses(x):
        for logits in x[:, :, None] * torch.arange(1.0, ROWS + 1).double():
            logits = logits.T
            truth = torch.zeros_like(logits)
            truth[is_object, TARGETS[is_object] - 1] = 1.0
            yield (logits[is_object] - truth[is_object])[INDEX[1:5], 1:].square().sum()

    def on_rank(group):
        x = cut(leaf, [4, 3, 0], group, devices)
        loss = sum(losses(x))
        assert not x.view_.fallbacks and not getattr(group, "round", 0)
        loss = loss.known() if type(loss) is Pending else loss
        return loss, *torch.autograd.grad(loss, leaf)

    leaf = values()
    by_rank = [on_rank(SoloGroup())] if devices else threads.run(lambda rank: on_rank(threads.groups[rank]))
    expected = sum(losses(leaf))
    torch.testing.assert_close(by_rank[-1][0], expected)
    torch.testing.assert_close(sum(each for _, each in by_rank), *torch.autograd.grad(expected, leaf))


def test_a_shift_stays_a_view_once_all_is_gathered(threads):
    def on_rank(rank):
        base = (cut(values(), [1, 3, 3], threads.groups[rank]) * 1).T.contiguous()
        shifted = base[:, 2:].T[:-1]
        base.view_.gather_live_tensors("the test")
        shifted.zero_()
        return base + 0

    expected = values().T.clone().index_fill(1, torch.arange(2, 6), 0)
    torch.testing.assert_close(threads.run(on_rank), [expected] * 3)


def test_only_the_rows_across_a_cut_travel(threads, monkeypatch):
    swap, arrived = ThreadGroup.swap_rows, []
    monkeypatch.setattr(ThreadGroup, "swap_rows", lambda *args: arrived.append(sum(args[-1])) or swap(*args))
    chain = torch.arange(1, ROWS).repeat_interleave(10)
    threads.run(lambda rank: cut(values(), [2, 3, 2], threads.groups[rank])[chain])
    assert sorted(arrived) == [0, 0, 1]

    arrived.clear()  # The second rank's query, in the first document, sees 3 more keys and as many values.
    threads.run(lambda rank: attention(attn_mask=BLOCKS)(cut(values(), [3, 1, 3], threads.groups[rank])))
    assert sorted(arrived) == [0, 0, 0, 0, 3, 3]


def test_a_target_that_has_a_view_stays_plain_and_passes_the_write_on():
    x, target = cut(values().detach(), [ROWS], SoloGroup()), torch.zeros(5, 4, dtype=torch.float64)
    first = target[0]
    target.index_add_(0, TARGETS, x)
    assert type(target) is torch.Tensor
    torch.testing.assert_close(first, values()[TARGETS == 0].sum(0))


def test_what_is_picked_across_an_ordinary_batch_is_replicated():
    x = cut(values(), [ROWS], SoloGroup())
    x.view_.policy.batch_sizes = (ROWS,)
    assert {type(x[INDEX]), type(x[1:]), type(zeros(x).index_add_(0, TARGETS, x))} == {torch.Tensor}


@pytest.mark.parametrize("index", [INDEX + 1, INDEX - 1])
def test_an_index_out_of_range_fails_on_every_rank(index, threads):
    def on_rank(rank):
        with pytest.raises(IndexError, match="out of range"):
            cut(values(), [3, 2, 2], threads.groups[rank]).index_select(0, index)

    threads.run(on_rank)
