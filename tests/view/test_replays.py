"""A replay does what the rule would have done. The operator check and all runs of the tests use replays too."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from lightning_dpx.view import dispatch, replays
from view.test_rules import sliced


@pytest.fixture(autouse=True)
def _nothing_known():
    replays.known.clear()


def twice(call, x):
    """The second call's result, and whether a rule has run for it."""
    call(x)
    with mock.patch.object(dispatch, "_apply_rule", wraps=dispatch._apply_rule) as rule:
        return call(x), rule.called


def test_a_second_call_needs_no_rule_and_uses_the_new_values():
    weight = torch.randn(5, 3)
    F.linear(sliced(torch.randn(4, 3)), weight)
    x = torch.randn(4, 3)
    with mock.patch.object(dispatch, "_apply_rule", side_effect=AssertionError):
        assert torch.equal(F.linear(sliced(x), weight.mul_(2)).local, F.linear(x, weight))


def test_dropout_draws_anew_and_as_its_rule_does():
    x = sliced(torch.ones(4, 64))
    torch.manual_seed(0)
    by_rule = F.dropout(x).local
    torch.manual_seed(0)
    first, second = F.dropout(x).local, F.dropout(x).local
    assert not twice(F.dropout, x)[1]
    assert torch.equal(first, by_rule)
    assert not torch.equal(first, second)


def test_a_rule_that_reads_values_runs_each_time():
    x = sliced(torch.arange(12).view(3, 4))
    rows, columns = torch.arange(3)[:, None], torch.tensor([[0, 1]])
    assert twice(lambda x: x[rows, columns], x)[1]
    assert x[rows.flip(0), columns].tolist() == [[8, 9], [4, 5], [0, 1]]


@pytest.mark.parametrize(("one", "other"), [(1, True), (1, 1.0), (0.0, -0.0)])
def test_numbers_that_are_equal_in_python_have_keys_of_their_own(one, other):
    whole = torch.ones(4, 2, dtype=torch.bool)
    twice(lambda x: x * one, sliced(whole))
    assert repr((sliced(whole) * other).local) == repr(whole * other)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.contiguous(),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.to(memory_format=torch.contiguous_format),
        lambda x: x.flatten(1),
    ],
)
@pytest.mark.parametrize("orders", list(itertools.permutations([(0, 1, 2, 3), (0, 3, 1, 2)])))
def test_strides_decide_on_each_call_whether_a_result_is_a_copy(call, orders):
    for order in orders:
        x, whole = sliced(torch.ones(4, 3, 3, 3)).permute(order), torch.ones(4, 3, 3, 3).permute(order)
        assert call(x).zero_().local.stride() == call(whole).zero_().stride()
        assert torch.equal(x.local, whole)


def test_a_plain_operand_on_another_device_has_a_key_of_its_own():
    x = sliced(torch.ones(4, 3))
    twice(lambda x: x.to(torch.ones(1)), x)
    assert x.to(torch.ones(1, device="meta")).device.type == "meta"


def test_autocast_and_the_default_dtype_decide_a_replays_dtype():
    x, counts, weight = sliced(torch.ones(4, 3)), sliced(torch.ones(4, 3, dtype=torch.int64)), torch.ones(2, 3)
    twice(lambda x: F.linear(x, weight).float(), x)
    with torch.autocast("cpu"):
        assert F.linear(x, weight).dtype == torch.bfloat16
        assert F.linear(x, weight).float().dtype == torch.float32
    twice(lambda counts: (counts / 2).float(), counts)
    torch.set_default_dtype(torch.float64)
    try:
        assert (counts / 2).float().dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_origins_do_not_tell_a_replay_from_its_rule():
    def origins():
        x = sliced(torch.ones(4, 3))
        x.view_.names, x.origin = {}, 7
        y = F.normalize(2 * x + 1).split(1, 1)[2].relu_()
        return y.origin, x.view_.sums.origin

    assert origins() == origins()


def test_a_replay_from_a_run_in_one_process_does_not_lose_the_origins_of_a_later_run():
    twice(torch.neg, sliced(torch.ones(4, 3)))
    origins = set()
    for origin in (7, 8):
        x = sliced(torch.ones(4, 3))
        x.view_.names, x.origin = {}, origin
        origins.add(torch.neg(x).origin)
    assert len(origins) == 2


def test_a_view_lists_only_its_live_tensors():
    x = sliced(torch.ones(4, 3))
    kept = [x + 1 for _ in range(50)][::20]
    assert len(x.view_.live.references) == 4
    assert list(map(id, x.view_.live.alive())) == list(map(id, [x, *kept]))


def test_torchs_own_norms_stay_on_the_rows_however_they_are_called():
    whole = torch.randn(4, 3)
    for norm in (torch.layer_norm, torch.rms_norm, F.layer_norm, F.rms_norm):
        result = norm(sliced(whole, [3, 1], rank=1), normalized_shape=[3])
        assert torch.equal(result.local, norm(whole[3:], [3]))
