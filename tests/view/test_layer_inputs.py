"""The view sees the input of each layer with weights, and leaves the layers' classes as it found them."""

import pytest
import torch
from torch import nn

from lightning_dpx.comm.group import SoloGroup
from lightning_dpx.comm.rank import Rank
from lightning_dpx.errors import Notes
from lightning_dpx.view.layer_inputs import LayerInputs
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.view import View


class Product(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(8))

    def forward(self, x, layer=0):
        return x @ self.weight + layer


class Doubling(nn.Module):
    def __call__(self, *args, **kwargs):
        return 2 * super().__call__(*args, **kwargs)


class WithOwnCall(Product):
    def __call__(self, x):
        return super().__call__(x, layer=1)


class LinearFirst(nn.Linear, Doubling):
    pass


class LinearLast(Doubling, nn.Linear):
    pass


class ProductFirst(Product, Doubling):
    pass


def cutting(model):
    return LayerInputs(View(Rank(SoloGroup(), torch.device("cpu"), model), Notes(speaks=False))).cutting()


def test_layers_of_any_class_get_a_cut_input_and_give_their_result():
    layers = nn.ModuleList([Product(), WithOwnCall(), ProductFirst(), LinearFirst(8, 8), LinearLast(8, 8)])
    outside_the_model = nn.Linear(8, 8)
    x = torch.randn(16, 8)
    for layer in (*layers, outside_the_model):
        with cutting(layers):
            result = layer(x)
        assert type(result) is Sliced and torch.equal(result.local, layer(x))


def test_a_layer_that_is_compiled_in_place_gets_a_cut_input():
    layers, x = nn.ModuleList([nn.Linear(8, 8), Product()]), torch.randn(16, 8)
    for layer in layers:
        layer._compiled_call_impl = layer._call_impl  # As `compile()` does, but for the compiler.
        with cutting(layers):
            assert torch.equal(layer(x).local, layer.forward(x))


def test_a_layer_of_a_new_class_is_seen_from_the_next_step_on():
    layers = nn.ModuleList()
    with cutting(layers):
        layers.append(Product())
    with cutting(layers):
        assert type(layers[0](torch.randn(16, 8))) is Sliced


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_scripted_layer_and_a_call_that_outlives_the_step_cut_nothing():
    layers = nn.ModuleList([torch.jit.script(nn.Linear(8, 8)), nn.Linear(8, 8)])
    x = torch.randn(16, 8)
    with cutting(layers):
        assert type(layers[0](x)) is torch.Tensor
        call = layers[1]._call_impl
    assert type(call(x)) is torch.Tensor


def test_classes_are_as_before_after_a_step_that_fails():
    holder = nn.Module()
    holder.weight = nn.Parameter(torch.eye(2))
    kinds = nn.Module, nn.Linear, nn.Conv2d, nn.LSTM, Product, WithOwnCall
    before = [kind._call_impl for kind in kinds]
    with pytest.raises(ZeroDivisionError), cutting(nn.ModuleList([Product(), WithOwnCall(), holder])):
        assert nn.Module._call_impl is before[0]
        raise ZeroDivisionError
    assert [kind._call_impl for kind in kinds] == before
    assert "_call_impl" not in vars(nn.Linear)
