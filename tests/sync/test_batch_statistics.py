"""``global_batch_norm`` on threads, against ``F.batch_norm`` on the whole batch."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Forward, Rank
from lightning_dpx.comm.threads import ReplicaThreads
from lightning_dpx.slices.losses import backward_without_loss
from lightning_dpx.sync.batch_statistics import global_batch_norm

CPU = torch.device("cpu")
LAYOUTS = {
    "features": ((3,), lambda x: x),
    "transposed": ((3,), lambda x: x.T.contiguous().T),
    "sequences": ((3, 4), lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)),
    "images": ((3, 2, 4), lambda x: x),
    "channels last": ((3, 2, 4), lambda x: x.contiguous(memory_format=torch.channels_last)),
    "one pixel": ((3, 1, 1), lambda x: x.contiguous(memory_format=torch.channels_last)),
    "one channel": ((1, 2, 4), lambda x: x.contiguous(memory_format=torch.channels_last)),
    "volumes": ((3, 2, 2, 2), lambda x: x.contiguous(memory_format=torch.channels_last_3d)),
}


def values(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def on_slices(sizes, work):
    """``work`` gets a rank, its rows, and the function that takes the place of ``F.batch_norm``."""
    threads = ReplicaThreads([CPU] * len(sizes), timeout=20)
    bounds = list(pairwise([0, *accumulate(sizes)]))

    def as_rank(index):
        rank = Rank(threads.groups[index], CPU, nn.Identity(), forward=Forward(in_step=True))

        def norm(x, *state):
            return global_batch_norm(rank, "layer", [x], *state, 0.1, 1e-5)[0]

        return work(rank, slice(*bounds[index]), norm)

    try:
        return threads.run(as_rank)
    finally:
        threads.close()


def whole(*args):
    return F.batch_norm(*args, True, 0.1, 1e-5)


def layer_state(x, dtype=torch.float64):
    mean, variance, weight, bias = values(4, x.shape[1], seed=1).to(dtype)
    return mean.clone(), variance.exp(), weight.clone().requires_grad_(), bias.clone().requires_grad_()


def step(norm, x, gradient, dtype=torch.float64):
    x = x.detach().requires_grad_()
    mean, variance, weight, bias = state = layer_state(x, dtype)
    result = norm(x, *state)
    result.backward(gradient)
    return {"by row": [result.detach(), x.grad], "summed": [weight.grad, bias.grad], "alike": [mean, variance]}


def joined(ranks):
    for own in ranks:
        assert all(map(torch.equal, own["alike"], ranks[0]["alike"]))
    by_row = [torch.cat(parts) for parts in zip(*(own["by row"] for own in ranks))]
    summed = [sum(parts) for parts in zip(*(own["summed"] for own in ranks))]
    return {"by row": by_row, "summed": summed, "alike": ranks[0]["alike"]}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_uneven_and_empty_slices_match_the_whole_batch(layout):
    shape, arrange = LAYOUTS[layout]
    x = values(6, *shape) + 5
    gradient = values(6, *shape, seed=2)
    ranks = on_slices([0, 5, 1], lambda _, rows, norm: step(norm, arrange(x[rows]), gradient[rows]))
    assert_close(joined(ranks), step(whole, x, gradient))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parts_of_one_rank_match_the_whole_batch(layout):
    shape, arrange = LAYOUTS[layout]
    x = arrange(values(6, *shape) + 5)
    gradient = values(6, *shape, seed=2)

    def in_parts(x, *state):
        rank = Rank(SoloGroup(), CPU, nn.Identity())
        return torch.cat(global_batch_norm(rank, "layer", x.split([0, 5, 1]), *state, 0.1, 1e-5))

    assert_close(step(in_parts, x, gradient), step(whole, x, gradient))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_slice_of_one_row_in_channels_last_gets_its_own_gradients(create_graph):
    """A view gives its first dimension a stride from which torch's kernels guess two different layouts."""
    x = values(3, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    gradient = values(3, 3, 2, 4, seed=2)

    def by_x(norm, rows):
        own = x[rows].view_as(x[rows]).requires_grad_()
        return torch.autograd.grad(norm(own, *layer_state(x)), own, gradient[rows], create_graph=create_graph)[0]

    assert_close(torch.cat(on_slices([2, 1], lambda _, rows, norm: by_x(norm, rows))), by_x(whole, slice(3)))


def test_a_layer_takes_one_exchange_each_way():
    x = values(6, 3)

    def exchanges(rank, rows, norm):
        step(norm, x[rows], x[rows])
        return rank.group.round

    assert on_slices([4, 2], exchanges) == [2, 2]


def test_a_stand_in_leaves_no_trace():
    x = values(5, 3, 2)
    gradient = values(5, 3, 2, seed=2)
    gradient[4] = torch.nan

    def work(rank, rows, norm):
        rank.forward.rows = range(4)[rows]
        return step(norm, x[rows], gradient[rows])

    real, stand_in = on_slices([4, 1], work)
    assert_close(real, step(whole, x[:4], gradient[:4]))
    assert_close(stand_in["alike"], real["alike"])
    assert not any(each.any() for each in stand_in["summed"])


def test_a_rank_without_a_loss_passes_on_the_gradients_of_the_others():
    x = values(6, 3)
    gradient = values(6, 3, seed=2)
    gradient[4:] = 0

    def work(rank, rows, norm):
        own = x[rows].requires_grad_()
        loss = (norm(own, *layer_state(x)) * gradient[rows]).sum()
        (backward_without_loss(rank, loss) if rank.group.rank else loss).backward()
        return own.grad

    assert_close(torch.cat(on_slices([4, 2], work)), step(whole, x, gradient)["by row"][1])


def test_a_layer_that_is_used_twice_differentiates_twice():
    x = values(6, 3)

    def penalise(norm, rows):
        own = x[rows].requires_grad_()
        *_, weight, bias = state = layer_state(x)
        loss = norm(norm(own, *state).tanh(), *state).sin().sum()
        by_x, by_weight = torch.autograd.grad(loss, (own, weight), create_graph=True)
        (loss + by_x.square().sum()).backward()
        return {"by row": [by_x, own.grad], "summed": [by_weight, weight.grad, bias.grad], "alike": list(state[:2])}

    assert_close(joined(on_slices([4, 0, 2], lambda _, rows, norm: penalise(norm, rows))), penalise(whole, slice(6)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_input_is_rounded_only_at_the_end(dtype):
    x = (values(6, 3, 4) + 20).to(dtype)
    gradient = (values(6, 3, 4, seed=2) + 20).to(dtype)
    ranks = on_slices([4, 2], lambda _, rows, norm: step(norm, x[rows], gradient[rows], torch.float32))
    expected = step(whole, x.double(), gradient.double())
    torch.testing.assert_close(joined(ranks)["by row"], [each.to(dtype) for each in expected["by row"]])


def test_a_large_mean_does_not_cost_the_variance_its_digits():
    x = (values(64, 3, 8) + 1000).float()
    ranks = on_slices([40, 24], lambda _, rows, norm: step(norm, x[rows], x[rows], torch.float32))
    expected = step(whole, x.double(), x.double())
    torch.testing.assert_close(ranks[0]["alike"], [each.float() for each in expected["alike"]])


def test_a_global_batch_of_one_value_is_refused():
    x = values(1, 3)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        on_slices([1, 0], lambda _, rows, norm: norm(x[rows], *layer_state(x)))
