"""A replica takes the original's state before a step, and hands back what a step may leave behind."""

import threading

import pytest
import torch
import torchmetrics as tm
from torch import nn

from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.parallel.crossing import Crossing
from lightning_dpx.parallel.replicas import Replica, parameter_copies
from lightning_dpx.patching import Patches

CPU = torch.device("cpu")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.second = nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("centre", torch.zeros(2))
        self.total = tm.SumMetric()
        self.layers = [self.first]
        self.lock = threading.Lock()
        self.kept = []
        self.rate = 1


def replicate(model):
    notes = Notes(speaks=False)
    return Replica(model, Crossing(CPU, CPU), notes, Patches(), {}), notes


def test_a_replica_has_its_own_parameters_and_keeps_ties_and_references():
    model = Model()
    twin = replicate(model)[0].module
    assert twin.first.weight is twin.second.weight and twin.layers[0] is twin.first
    assert twin.lock is model.lock
    twin.first(torch.ones(2)).sum().backward()
    assert twin.first.bias.grad.tolist() == [1, 1] and model.first.bias.grad is None


def test_a_refresh_brings_weights_buffers_attributes_and_new_layers():
    model = Model()
    replica, _ = replicate(model)
    model.first.bias.data = torch.tensor([3.0, 4.0])
    model.first.weight.requires_grad_(False)
    model.centre += 5
    model.rate = 2
    model.late = nn.Linear(1, 1)
    model.eval()
    replica.refresh()
    twin = replica.module
    assert (twin.first.bias.tolist(), twin.centre.tolist(), twin.rate) == ([3, 4], [5, 5], 2)
    assert not twin.first.weight.requires_grad and not twin.training
    assert twin.late is not model.late and torch.equal(twin.late.weight, model.late.weight)


def test_metric_updates_and_appended_items_are_handed_back_once():
    model = Model()
    replica, notes = replicate(model)
    for value in (1.0, 10.0):
        replica.refresh()
        replica.module.total(torch.tensor(value))
        replica.module.kept.append(value)
        replica.hand_back(compare=True)
    assert (model.total.compute().item(), model.kept, notes.by_topic) == (11, [1, 10], {})


def test_other_changes_are_dropped_and_said():
    model = Model()
    replica, notes = replicate(model)
    replica.module.rate = 7
    replica.module.centre += 1
    replica.hand_back(compare=True)
    assert (model.rate, model.centre.tolist()) == (1, [0, 0])
    assert "Model.rate" in notes.by_topic["attribute rate"] and "Model.centre" in notes.by_topic["buffers"]


def test_a_lazy_layer_that_a_replica_reaches_first_is_built_in_the_original():
    model = nn.Sequential(nn.LazyLinear(3))
    result = replicate(model)[0].module(torch.ones(2))
    assert torch.equal(model(torch.ones(2)), result)


def test_copies_are_listed_once_for_each_trained_parameter():
    model = Model()
    model.first.bias.requires_grad_(False)
    replica, _ = replicate(model)
    ((original, copy),) = parameter_copies(model, [replica])
    assert original is model.first.weight and copy is replica.module.first.weight


def test_a_compiled_module_is_refused():
    with pytest.raises(ConfigurationError, match="Use dpx_ddp"):
        replicate(nn.Sequential(torch.compile(nn.Identity(), backend="eager")))
