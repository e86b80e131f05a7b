"""Cut a replicated activation where it enters a layer with weights, so that the devices share the work again.

That takes no other rank and changes no value. It serves whatever has left the batch's rows behind: noise, text that the
step tokenizes, images that it pads, the nodes of graphs, and the results of operations without a rule.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_dpx.patching import attributes_set
from lightning_dpx.view import origins
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import with_class_of, without_class
from lightning_dpx.view.view import View

_LOOKS_AT_ALL_ROWS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, torch.jit.ScriptModule)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_has_weights: dict[type, bool] = {}  # For the classes of which every layer has, or none.


def row_dims(layer: Any, ndim: int) -> Sequence[int]:
    """The dimensions of an input along which the devices can share a layer with weights, the best first."""
    if isinstance(layer, _SEQUENCE_LAYERS):
        batch, time = (0, 1) if layer.batch_first else (1, 0)
        return [] if ndim != 3 else [batch] if isinstance(layer, nn.RNNBase) else [batch, time]
    if isinstance(layer, nn.modules.conv._ConvNd):
        return range(ndim == len(layer.kernel_size) + 2)
    if isinstance(layer, nn.Linear | nn.RNNCellBase) or layer.weight.ndim == 2:
        return range(ndim - 1)
    return range(ndim == layer.weight.ndim)


def has_weights(layer: nn.Module) -> bool:
    """Whether a module is a single layer that multiplies its input by weights."""
    kind = type(layer)
    if kind not in _has_weights:
        if issubclass(kind, (nn.Linear, nn.modules.conv._ConvNd, nn.RNNCellBase, *_SEQUENCE_LAYERS)):
            _has_weights[kind] = True
        elif issubclass(kind, _LOOKS_AT_ALL_ROWS):
            _has_weights[kind] = False
        else:
            weight = layer._parameters.get("weight")
            return type(weight) is nn.Parameter and weight.ndim > 1 and not layer._modules
    return _has_weights[kind]


class LayerInputs:
    """The hook that sees every module's input during one step, in its forward and in its backward."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._thread = threading.get_ident()
        # By layer and shape. A checkpointed forward runs again in the backward, and must cut as it did at first.
        self._cut_in: dict[tuple[object, torch.Size], View | None] = {}

    @property
    def has_cut(self) -> bool:
        return any(self._cut_in.values())

    @contextmanager
    def cutting(self) -> Iterator[None]:
        hook = nn.modules.module.register_module_forward_pre_hook(self._before_layer)
        with hook, attributes_set(self._view, {"cut_input": self._cut}):
            yield

    def _before_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        if not args or not has_weights(layer):
            return None
        given = args[0]
        is_packed = type(given) is PackedSequence
        x = given.data if is_packed else without_class(given)
        if type(x) is Sliced:
            if not x.stands_for_replica():
                self._view.policy.note_shared_input(x, x.split_.length)
                return None
            x = x.replica
        if type(x) is not Tensor or x.is_nested:
            return None
        dim = next((dim for dim in ([0] if is_packed else row_dims(layer, x.ndim)) if x.shape[dim] > 1), None)
        sliced = None if dim is None else self._cut(layer, x, dim)
        if sliced is None:
            return None
        sliced = with_class_of(given, sliced)
        cut = given._replace(data=sliced) if is_packed else sliced
        return tuple(cut if each is given else each for each in args)

    def _cut(self, layer: object, x: Tensor, dim: int) -> Sliced | None:
        """Cut the input of a layer or of a declared kernel, unless it is to stay replicated."""
        view = self._view_for(layer, x, dim) if self._can_cut(x) else None
        if view is None:
            return None
        view.sums.origin = origins.of_layer(layer, self._view.names) if isinstance(layer, nn.Module) else 0
        view.policy.note_shared_input(x, x.shape[dim])
        return view.cut(x, dim)

    def _can_cut(self, x: Tensor) -> bool:
        is_dense = x.layout == torch.strided and not (x.is_nested or x.is_meta)
        is_transformed = torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None
        is_of_step = self._view.backwards or threading.get_ident() == self._thread  # A GPU's backward has a thread.
        return x.is_floating_point() and is_dense and not is_transformed and bool(is_of_step) and self._view.may_cut

    def _view_for(self, layer: object, x: Tensor, dim: int) -> View | None:
        """The view in which to cut an input, or None to leave it replicated."""
        view = self._view
        key = layer, x.shape
        if view.backwards:
            return self._cut_in.get(key)
        is_cut = self._cut_in[key] is not None if key in self._cut_in else view.policy.should_cut(x, dim)
        self._cut_in[key] = view.to_cut_in() if is_cut else None
        return self._cut_in[key]
