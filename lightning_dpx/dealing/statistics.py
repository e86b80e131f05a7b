"""BatchNorm in a batch that runs ahead: the layers note the batch's statistics, and their running ones wait."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dpx.dealing.guards import Guard, Write, swapped
from lightning_dpx.patching import Patches
from lightning_dpx.step.snapshot import Variable
from lightning_dpx.sync.batch_norm import rerouted_forward

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class _BufferGuard(Guard):
    def add_(self, count: int) -> None:
        self.writes.append(Write(self.path, "add_", (count,)))


class RunningStatistics:
    """The buffers of the BatchNorm layers that are in training mode."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._layers = {name: layer for name, layer in layers.items() if layer.training}
        self._places = {
            f"self.{name}.{key}": Variable.of_item(layer._buffers, key)
            for name, layer in self._layers.items()
            for key in _BUFFERS
            if layer._buffers.get(key) is not None
        }
        self.by_path: dict[str, Tensor] = {path: place.get() for path, place in self._places.items()}

    @contextmanager
    def noting(self, writes: list[Write]) -> Iterator[None]:
        guards = [(place, _BufferGuard(self.by_path[path], path, writes)) for path, place in self._places.items()]
        with swapped(guards), Patches() as patches:
            for layer in self._layers.values():
                patches.wrap(layer, "forward", partial(rerouted_forward, lambda: _batch_norm))
            yield


def _batch_norm(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, momentum: float, eps: float) -> Tensor:
    """``F.batch_norm`` in training. From zero and with a momentum of 1, running statistics become the batch's own."""
    if type(mean) is not _BufferGuard or type(variance) is not _BufferGuard:
        return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)
    own = [torch.zeros_like(guard.guarded, device=x.device) for guard in (mean, variance)]
    result = F.batch_norm(x, own[0], own[1], weight, bias, True, 1.0, eps)
    mean.writes.extend(Write(guard.path, "lerp_", (value, momentum)) for guard, value in zip((mean, variance), own))
    return result
