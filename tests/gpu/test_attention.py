"""Fused attention gives any slices the result, the dropout masks and the gradients of one device."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from simulated import attention
from simulated.attention import CUDNN, EFFICIENT, FLASH
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import Notes
from lightning_dpx.view import fused_masks
from lightning_dpx.view.batch import from_unsliced
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View

pytestmark = pytest.mark.gpu
sdpa = F.scaled_dot_product_attention


def time_first(x, bias):
    joined = x.transpose(0, 1).reshape(-1, 1, 6, 8)  # (heads x batch), so that a slice's rows lie apart.
    return sdpa(joined, joined, joined, dropout_p=0.5).view(4, 5, 6, 8).transpose(0, 1)


def unaligned(x, bias):
    inner = F.pad(x, (1, 7))[..., 1:9]
    return sdpa(inner, inner, inner, dropout_p=0.5)


CASES = {
    "plain": lambda x, bias: sdpa(x, x, x, dropout_p=0.5),
    "without dropout": lambda x, bias: sdpa(x, x, x, bias),
    "causal": lambda x, bias: sdpa(x, x, x, dropout_p=0.5, is_causal=True),
    "padding": lambda x, bias: sdpa(x, x, x, x[:, :1, None, :, 0] > -0.9, 0.5),
    "T5's bias": lambda x, bias: sdpa(x, x, x, bias.permute(2, 0, 1).contiguous().permute(1, 2, 0)[None], 0.5),
    "only the bias is trained": lambda x, bias: sdpa(*[x.detach()] * 3, bias, 0.5) + x,
    "a mask for whole queries": lambda x, bias: sdpa(x, x, x, bias[0, :, :1], 0.5),
    "transposed keys": lambda x, bias: sdpa(x, x.mT.contiguous().mT, x, dropout_p=0.5),
    "one query for all rows": lambda x, bias: sdpa(F.pad(bias, (0, 2))[None], x, x, dropout_p=0.5),
    "grouped queries": lambda x, bias: sdpa(x, x[:, :2], x[:, :2], dropout_p=0.5, enable_gqa=True),
    "an odd number of scores": lambda x, bias: sdpa(*[x[:, :3, :5]] * 3, dropout_p=0.5),
    "an unaligned address": unaligned,
    "time first": time_first,
}


def on_slices(attend, sizes, dtype):
    """The result and the gradients of its operands, over all slices."""
    x = torch.arange(5 * 4 * 6 * 8, device="cuda").sin().view(5, 4, 6, 8).to(dtype).requires_grad_()
    bias = torch.arange(4 * 6 * 6, device="cuda").cos().view(4, 6, 6).to(dtype).requires_grad_()
    results = []
    for rank in range(len(sizes)):
        torch.manual_seed(0)
        view = View(Rank(SoloGroup(), x.device, None), Notes(speaks=True))
        view.rows_of = lambda _, rank=rank: Rows(sizes, rank)
        result = attend(from_unsliced(x, [5], view), bias).local
        gradients = torch.autograd.grad(result.float().mean((1, 2, 3)).sum(), (x, bias), allow_unused=True)
        results.append((result.detach(), *gradients))
    outputs, *gradients = zip(*results)
    assert all(len({each is None for each in column}) == 1 for column in gradients), "a slice has another graph"
    return torch.cat(outputs), *(None if column[0] is None else sum(column) for column in gradients)


def assert_same_on_any_slices(name, dtype=torch.float32):
    one = on_slices(CASES[name], [5], dtype)
    tolerance = 1e-5 if dtype == torch.float32 else 4e-3  # Another mask changes the result by about 1.
    for sizes in ([3, 2], [1, 0, 4]):
        actual = on_slices(CASES[name], sizes, dtype)
        torch.testing.assert_close(actual, one, atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}")


@contextlib.contextmanager
def said():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += {str(each.message) for each in caught if "attention" in str(each.message)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_any_slices_get_the_masks_of_one_device(name, dtype):
    on_ranks(lambda: assert_same_on_any_slices(name, dtype))


def test_the_fused_kernels_skip_rows():
    """The run is the same without that, but slower."""

    def go():
        gpu = torch.device("cuda", 0)
        x = torch.zeros(1, 1, 8, 64, dtype=torch.float16, device=gpu)
        has_flash = SDPBackend(torch._fused_sdp_choice(x, x, x)) in (FLASH, CUDNN)
        return [fused_masks.can_skip_rows(kernel, gpu) for kernel in (EFFICIENT, *[FLASH] * has_flash)]

    assert all(on_ranks(go)[0])


def test_an_empty_slice_has_autocasts_type():
    def go():
        with torch.autocast("cuda", torch.float16):
            return [on_slices(CASES[name], [5, 0], torch.float32)[0].dtype for name in ("plain", "without dropout")]

    assert on_ranks(go) == [[torch.float16] * 2]


@pytest.mark.simulated
def test_dropout_keeps_the_mean():
    def go():
        dropped = on_slices(lambda x, _: sdpa(x, x, torch.ones_like(x), dropout_p=0.5), [3, 2], torch.float32)[0]
        return dropped.mean().item(), dropped[..., 0].std(0).min().item()

    mean, spread_between_rows = on_ranks(go)[0]
    assert abs(mean - 1) < 0.2 and spread_between_rows > 0


@pytest.mark.simulated
def test_masks_are_the_same_where_the_row_offset_would_wrap(monkeypatch):
    monkeypatch.setattr(attention, "wrap", 2**9)  # A row has 144 scores.
    monkeypatch.setattr(fused_masks, "_MOST_SCORES", 2**9, raising=False)

    def go():
        assert_same_on_any_slices("plain")
        return attention.calls

    monkeypatch.setattr(fused_masks, "can_skip_rows", lambda kernel, device: True)  # Its own rows are too long.
    assert on_ranks(go)[0][:2] == [(EFFICIENT.name, 3), (EFFICIENT.name, 2)]


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("allowed", "kernel", "rows", "words"),
    [
        (list(attention.ENABLED), FLASH, 5, "takes FLASH_ATTENTION"),
        ([CUDNN, EFFICIENT], EFFICIENT, 5, "takes EFFICIENT_ATTENTION"),
        ([CUDNN], CUDNN, 1, "runs a row at a time"),
    ],
)
def test_leaving_cudnn_is_said_and_stays_within_the_users_kernels(monkeypatch, allowed, kernel, rows, words):
    monkeypatch.setattr(attention, "priority", [CUDNN, FLASH, EFFICIENT, SDPBackend.MATH])

    def go():
        with sdpa_kernel(allowed), said() as messages:
            assert_same_on_any_slices("plain", torch.float16)
            attention.calls.clear()
            on_slices(CASES["plain"], [5], torch.float16)
        return set(attention.calls), messages

    calls, (message,) = on_ranks(go)[0]
    assert calls == {(kernel.name, rows)}
    assert "CUDNN_ATTENTION" in message and words in message


@pytest.mark.simulated
@pytest.mark.parametrize(("few_scores", "words"), [(2**20, "takes MATH"), (0, "runs a row at a time")])
def test_masks_are_the_same_if_a_kernel_cannot_skip_rows(monkeypatch, few_scores, words):
    monkeypatch.setattr(attention, "heeds_offset", False)
    monkeypatch.setattr(fused_masks, "_FEW_SCORES", few_scores, raising=False)

    def go():
        with said() as messages:
            for name in ("plain", "padding", "T5's bias", "time first"):
                assert_same_on_any_slices(name)
        return messages

    (message,) = on_ranks(go)[0]
    assert words in message
