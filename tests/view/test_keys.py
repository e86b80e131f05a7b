"""Calls share a replay only if they agree in all that a rule can decide by."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch

from lightning_dpx.view import dispatch, keys, replays, shortcuts
from view.test_replays import twice
from view.test_rules import sliced


@pytest.fixture(autouse=True)
def _no_lookups():
    lookups = keys.Lookups(replays.known, partial(replays.learn, dispatch._by_rule))
    with mock.patch.object(dispatch, "lookups", lookups), mock.patch.object(shortcuts, "lookups", lookups):
        replays.known.clear()
        yield
    replays.known.clear()


CALLS = [
    lambda x: x[:, 1:],
    lambda x: x[:, :1],
    lambda x: x[:, ::2],
    lambda x: x[:, 1],
    lambda x: x[:, None, 1],
    lambda x: x[:, 1, None],
    lambda x: x[..., 1],
    lambda x: x[:, [1]],
    lambda x: x[:, 1, 2],
    lambda x: x[:, [1, 2]],
    lambda x: x.clamp(min=5, max=9),
    lambda x: x.clamp(max=5, min=9),
    lambda x: x.clamp(5),
    lambda x: x.clamp(None, 5),
    lambda x: x.sum((1, 2)),
    lambda x: x.sum(1, True),
    lambda x: x.roll((1, 2), (2, 1)),
    lambda x: x.div(2, rounding_mode="floor"),
    lambda x: x.div(2, rounding_mode=None),
    lambda x: torch.cat([x, x + 1], 1),
    lambda x: torch.cat((x, x + 1), dim=2),
    lambda x: torch.cat([x, torch.ones(4, 1, 3), x + 1], 1),
]


def test_each_pattern_of_arguments_has_its_own_replay():
    whole = torch.arange(36.0).view(4, 3, 3)
    for call in CALLS:
        call(sliced(whole))
    with mock.patch.object(dispatch, "_apply_rule", side_effect=AssertionError):
        for call in CALLS:
            assert torch.equal(call(sliced(whole)).local, call(whole))


def test_a_long_list_of_tensors_runs_by_its_rule():
    def stacked(x):
        return torch.stack([x + number for number in range(200)], 1)

    result, has_run_rule = twice(stacked, sliced(torch.ones(4, 2)))
    assert has_run_rule and torch.equal(result.local, stacked(torch.ones(4, 2)))


def test_a_function_with_too_many_patterns_keeps_the_first(monkeypatch):
    monkeypatch.setattr(keys, "_MOST_BRANCHES", 2)
    whole = torch.arange(36.0).view(4, 3, 3)
    results, have_run_rules = zip(*(twice(call, sliced(whole)) for call in [*CALLS[:3], CALLS[0]]))
    assert have_run_rules == (False, False, True, False)
    assert torch.equal(results[2].local, whole[:, ::2])


def test_an_arguments_name_stays_text():
    with pytest.raises(TypeError, match=r"\{key\}"):
        sliced(torch.ones(4, 2)).mean(**{"'] or {key} #\n": 1})


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_call_with_one_tensor_twice_teaches_nothing_wrong_about_other_calls(count):
    wholes = [torch.full((4, 2), float(number)) for number in range(count)]
    x = sliced(wholes[0])
    tensors = [x + whole for whole in wholes]
    for places in [*itertools.product(range(2), repeat=count), range(count)] * 2:
        stacked = torch.stack([tensors[place] for place in places], 1)
        assert torch.equal(stacked.local, torch.stack([wholes[place] for place in places], 1))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_self_attention_is_replayed(dropout):
    layer = torch.nn.MultiheadAttention(4, 2, dropout, batch_first=True)
    x = sliced(torch.randn(3, 5, 4))
    torch.manual_seed(0)
    by_rule = layer(x, x, x)[0]
    torch.manual_seed(0)
    with mock.patch.object(dispatch, "_apply_rule", side_effect=AssertionError):
        assert torch.equal(layer(x, x, x)[0].local, by_rule.local)
