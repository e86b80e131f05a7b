"""A shortcut to a replay hides a call from nobody who would see it on torch's way."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_dpx.patching import Replaced
from lightning_dpx.view import shortcuts
from lightning_dpx.view.sliced import Sliced
from view.test_layer_inputs import cutting
from view.test_rules import sliced

LINEAR = nn.Linear(3, 5)
CALLS = {
    F.linear: LINEAR,
    F.silu: nn.SiLU(),
    F.layer_norm: nn.LayerNorm(3),
    torch.Tensor.split: lambda x: x.split(2, 1)[1],
    torch.Tensor.mul: lambda x: x * 2,
}


class Listing(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("func", CALLS)
def test_a_known_call_skips_torchs_search_unless_a_mode_is_on(func):
    whole, call = torch.randn(4, 3), CALLS[func]
    x = sliced(whole)
    with cutting(None):
        for _ in range(3):  # The calls within a rule are learnt first.
            call(x)
        with Replaced({(Sliced, "__torch_function__"): mock.Mock(side_effect=AssertionError)}):
            result = call(x)
        with Listing() as mode:
            call(x)
    assert torch.equal(result.local, call(whole))
    assert func in mode.seen


def test_a_weight_of_a_subclass_still_sees_its_layers_call():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.linear:
                return 2 * func(args[0], args[1].as_subclass(torch.Tensor), args[2])
            return super().__torch_function__(func, types, args, kwargs)

    whole, layer = torch.randn(4, 3), nn.Linear(3, 5)
    with cutting(None):
        plain = layer(sliced(whole)).local
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Doubled))
        assert torch.equal(layer(sliced(whole)).local, 2 * plain)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear")])
def test_what_another_library_has_replaced_is_called(owner, name):
    whole, original = torch.randn(4, 3), getattr(owner, name)
    with cutting(None):
        plain = LINEAR(sliced(whole)).local
    with mock.patch.object(owner, name, lambda *args: 2 * original(*args)), cutting(None):
        assert torch.equal(LINEAR(sliced(whole)).local, 2 * plain)


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_step_may_script_and_trace_a_model():
    model, x = nn.Sequential(nn.Linear(3, 7), nn.LayerNorm(7), nn.Hardswish()), torch.randn(4, 3)
    with cutting(model):
        scripted, traced = torch.jit.script(model), torch.fx.symbolic_trace(model)
    assert torch.equal(scripted(x), model(x))
    assert torch.equal(traced(x), model(x))


def test_torch_is_as_before_after_a_step():
    places = list(shortcuts.in_torch())
    before = [getattr(*place) for place in places]
    with cutting(None):
        assert not any(getattr(*place) is original for place, original in zip(places, before))
    assert len(places) == 3
    assert [getattr(*place) for place in places] == before


@pytest.mark.parametrize("name", shortcuts.METHODS)
def test_a_shortcut_is_keyed_as_torch_calls_it(name):
    class Naming(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, *_, **__):
            return func

    x = torch.ones(2, 2).as_subclass(Naming)
    operands = {"transpose": (0, 1), "to": ("cpu",), "__matmul__": (x,), "contiguous": (), "__neg__": (), "mean": ()}
    assert getattr(x, name)(*operands.get(name, (1,))) is getattr(torch.Tensor, shortcuts.METHODS[name])
