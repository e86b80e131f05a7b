"""Cut a replicated activation where it enters a layer with weights, so that the devices share the work again.

That takes no other rank and changes no value. It serves whatever has left the batch's rows behind: noise, text that the
step tokenizes, images that it pads, the nodes of graphs, and the results of operations without a rule.
"""

from collections.abc import Callable, Iterator, Sequence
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
_has_weights: dict[type, bool | None] = {}  # None for a class whose layers differ in that.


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
        is_known = issubclass(kind, (nn.Linear, nn.modules.conv._ConvNd, nn.RNNCellBase, *_SEQUENCE_LAYERS))
        _has_weights[kind] = is_known or (False if issubclass(kind, _LOOKS_AT_ALL_ROWS) else None)
    if (of_class := _has_weights[kind]) is not None:
        return of_class
    weight = None if layer._modules else layer._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.ndim > 1


class LayerInputs:
    """The hook that sees every module's input during one step, in its forward and in its backward."""

    def __init__(self, view: View) -> None:
        self._view = view
        # By layer and shape. A checkpointed forward runs again in the backward, and must cut as it did at first.
        self._cut_in: dict[tuple[object, torch.Size], View | None] = {}

    @property
    def has_cut(self) -> bool:
        return any(self._cut_in.values())

    @contextmanager
    def cutting(self) -> Iterator[None]:
        view = self._view
        self._add_hook()
        try:
            with attributes_set(view, {"layer_inputs": self, "eager_only": (*view.eager_only, self._without_hook)}):
                yield
        finally:
            self._hook.remove()

    def _add_hook(self) -> None:
        self._hook = nn.modules.module.register_module_forward_pre_hook(self.before_layer)

    @contextmanager
    def _without_hook(self) -> Iterator[None]:
        self._hook.remove()
        try:
            yield
        finally:
            self._add_hook()

    def before_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        if not (args and has_weights(layer)):
            return None
        given = args[0]
        if type(given) is Sliced and given.replica is None:  # The usual case, at the least cost.
            self._view.policy.note_shared_input(given.global_shape.numel(), given.global_shape[given.split_.dim])
            return None
        is_packed = type(given) is PackedSequence
        x = given.data if is_packed else without_class(given)
        if type(x) not in (Sliced, Tensor):
            return None
        sliced = self.enter(layer, x, (lambda: [0]) if is_packed else lambda: row_dims(layer, x.ndim))
        if sliced is None:
            return None
        sliced = with_class_of(given, sliced)
        cut = given._replace(data=sliced) if is_packed else sliced
        return tuple(cut if each is given else each for each in args)

    def enter(self, layer: object, x: Any, dims: Callable[[], Sequence[int]]) -> Sliced | None:
        """Note a layer's input, and cut it along the first of ``dims`` that suits. None if it stays as it is."""
        if type(x) is Sliced:
            if not x.stands_for_replica():
                self._view.policy.note_shared_input(x.numel(), x.split_.length)
                return None
            x = x.replica
        dim = None if x.is_nested else next((dim for dim in dims() if x.shape[dim] > 1), None)
        return None if dim is None else self.cut(layer, x, dim)

    def cut(self, layer: object, x: Tensor, dim: int) -> Sliced | None:
        """Cut the input of a layer or of a declared kernel, unless it is to stay replicated."""
        view = self._view_for(layer, x, dim) if self._can_cut(x) else None
        if view is None:
            return None
        view.sums.origin = origins.of_layer(layer, self._view.names) if isinstance(layer, nn.Module) else 0
        view.policy.note_shared_input(x.numel(), x.shape[dim])
        return view.cut(x, dim)

    def _can_cut(self, x: Tensor) -> bool:
        is_dense = x.layout == torch.strided and not (x.is_nested or x.is_meta)
        is_transformed = torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None
        is_free = self._view.owns_this_thread and self._view.may_cut
        return x.is_floating_point() and is_dense and not is_transformed and is_free

    def _view_for(self, layer: object, x: Tensor, dim: int) -> View | None:
        """The view in which to cut an input, or None to leave it replicated."""
        view = self._view
        key = layer, x.shape
        if view.backwards:
            return self._cut_in.get(key)
        self._cut_in[key] = view.to_cut_in() if view.policy.should_cut(layer, x.shape, dim) else None
        return self._cut_in[key]
