"""Cut a replicated activation where it enters a layer with weights, so that the devices share the work again.

That takes no other rank and changes no value. It serves whatever has left the batch's rows behind: noise, text that the
step tokenizes, images that it pads, the nodes of graphs, and the results of operations without a rule.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from lightning_dpx.parallel.replicas import all_modules
from lightning_dpx.patching import Replaced, attributes_set
from lightning_dpx.view import origins, shortcuts
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.subclasses import with_class_of, without_class
from lightning_dpx.view.view import View

_LOOKS_AT_ALL_ROWS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, torch.jit.ScriptModule)
_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)
_WITH_WEIGHTS = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNCellBase, *_SEQUENCE_LAYERS)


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


@lru_cache(1024)
def _class_has_weights(kind: Any) -> bool | None:
    """None for a class whose layers differ in that."""
    if issubclass(kind, _WITH_WEIGHTS):
        return True
    return False if issubclass(kind, _LOOKS_AT_ALL_ROWS) or kind.forward is nn.Module.forward else None


def has_weights(layer: nn.Module) -> bool:
    """Whether a module is a single layer that multiplies its input by weights."""
    kind: type = type(layer)
    if (of_class := _class_has_weights(kind)) is not None:
        return of_class
    weight = None if layer._modules else layer._parameters.get("weight")
    return type(weight) is nn.Parameter and weight.ndim > 1


def _calls_to_watch(model: nn.Module | None) -> set[tuple[type, str]]:
    """The classes of layers that may have weights, each with the method through which a layer is called.

    They are torch's, and the model's own, such as transformers' ``Conv1D``. The method is ``_call_impl`` where that
    will do, since a new ``__call__`` makes Python visit each subclass.
    """
    calls: set[tuple[type, str]] = {(kind, "_call_impl") for kind in _WITH_WEIGHTS}
    for module in [] if model is None else all_modules(model):
        kind: type = type(module)
        if module._compiled_call_impl is not None and has_weights(module):
            calls.add((kind, "__call__"))
        elif _class_has_weights(kind) is None:
            weight = module._parameters.get("weight")
            if weight is not None and (kind, "_call_impl") not in calls and (is_lazy(weight) or weight.ndim > 1):
                calls.add((kind, "_call_impl"))
    return calls


def _watched_call(kind: Any, name: str, view: View) -> Callable[..., object]:
    """A method for a class of layers, in the place of its own or of the one that it inherits."""
    own = vars(kind).get(name)

    def call(layer: Any, /, *args: Any, **kwargs: Any) -> object:
        if view.layer_inputs is not None:  # The user's code may keep this method for longer.
            args = view.layer_inputs.before_layer(layer, args) or args
        return own(layer, *args, **kwargs) if own else getattr(super(kind, layer), name)(*args, **kwargs)

    return call


class LayerInputs:
    """Sees the input of each layer with weights during one step, in its forward and in its backward.

    It wraps a method of those layers' classes. A global hook would send all modules down torch's slow path.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        # By layer and shape. A checkpointed forward runs again in the backward, and must cut as it did at first.
        self._cut_in: dict[tuple[object, torch.Size], View | None] = {}
        self._calls = _calls_to_watch(view.rank.module)

    @property
    def has_cut(self) -> bool:
        return any(self._cut_in.values())

    @contextmanager
    def cutting(self) -> Iterator[None]:
        view = self._view
        calls = {(kind, name): _watched_call(kind, name, view) for kind, name in self._calls}
        replaced = Replaced(shortcuts.in_torch() | calls)
        with replaced, attributes_set(view, {"layer_inputs": self, "eager_only": (*view.eager_only, replaced.paused)}):
            yield

    def before_layer(self, layer: nn.Module, args: tuple[Any, ...]) -> Any:
        """The arguments with the input cut, or None if they stay as they are."""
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
