"""What a snapshot restores and notices, and what it leaves alone."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from lightning_dpx.step import snapshot
from lightning_dpx.step.snapshot import Snapshot, Variable


@dataclass(slots=True)
class Slotted:
    count: int = 0


# How to make it, change it and read it.
KINDS = {
    "list": (list, lambda x: x.append(1), list),
    "nested": (lambda: ({"a": [set()]},), lambda x: x[0]["a"][0].add(1), repr),
    "deque": (lambda: deque([1], 1), lambda x: x.append(2), list),
    "counter": (lambda: Counter("a"), lambda x: x.update("ab"), dict),
    "object": (lambda: SimpleNamespace(n=1000), lambda x: setattr(x, "n", 1001), lambda x: x.n),
    "slots": (Slotted, lambda x: setattr(x, "count", 1), lambda x: x.count),
    "tensor": (lambda: torch.zeros(2), lambda x: x.add_(1), torch.Tensor.tolist),
    "resized": (lambda: torch.zeros(2), lambda x: setattr(x, "data", torch.ones(3)), torch.Tensor.tolist),
    "array": (lambda: np.zeros(4)[::-2], lambda x: x.fill(1), np.ndarray.tolist),
    "statistics": (lambda: nn.BatchNorm1d(1), lambda x: x(torch.eye(2, 1)), lambda x: x.running_mean.item()),
    "torch": (torch.Generator, lambda x: torch.rand(1, generator=x), lambda x: x.get_state().tolist()),
    "numpy": (np.random.default_rng, lambda x: x.random(), lambda x: x.bit_generator.state),
    "old numpy": (np.random.RandomState, lambda x: x.randn(), lambda x: x.get_state()[2:]),
    "python": (random.Random, lambda x: x.random(), random.Random.getstate),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_is_noticed_and_undone(kind):
    make, change, read = KINDS[kind]
    module = nn.Module()
    module.held = make()
    before = read(module.held)
    saved = Snapshot([module], with_weights=False)
    assert not saved.has_changed()
    change(module.held)
    assert saved.has_changed() and read(module.held) != before
    saved.restore()
    assert read(module.held) == before


def test_a_global_is_restored():
    names = {"count": 0}
    saved = Snapshot([Variable.of_item(names, "count")], with_weights=False)
    names["count"] += 1
    saved.restore()
    assert names == {"count": 0}


@pytest.mark.parametrize("with_weights", [False, True])
def test_weights_are_copied_only_where_an_optimizer_may_step(with_weights):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1, momentum=0.5)
    saved = Snapshot([layer], [optimizer], with_weights=with_weights)
    layer(torch.ones(1)).backward()
    optimizer.step()
    assert not saved.has_changed()
    saved.restore()
    assert (layer.weight.item(), layer.weight.grad, optimizer.state) == (with_weights, None, {})


def test_frozen_weights_are_the_first_to_be_left_out(monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_BYTES", 100)
    frozen, buffer = nn.Parameter(torch.zeros(10), requires_grad=False), torch.zeros(20)
    saved = Snapshot([frozen, buffer], with_weights=False)
    frozen += 1
    buffer += 1
    saved.restore()
    assert (frozen.sum().item(), buffer.sum().item()) == (10, 0)
