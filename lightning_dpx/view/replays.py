"""Skip a rule's reasoning for a call that it has seen before, and only repeat what it did on the local rows.

A rule decides by shapes, types, splits and plain arguments. Together those are a call's key. Once a key has come a few
times, the rule runs under a recorder. Unless it has read a value, exchanged or changed the view, later calls with that
key run what was written down.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_dpx.patching import attributes_set
from lightning_dpx.view import autograd, origins
from lightning_dpx.view.fallback import with_global_shapes
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.recorder import Recorder
from lightning_dpx.view.rules.table import writing
from lightning_dpx.view.sliced import Form, Sliced, with_form
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import State, View

SIGHTINGS = 8  # Before a key is recorded, which takes as long as several calls. Sizes that never return stay below it.
_MOST_KEYS = 2**14
_IN_KEY = "shape ndim dtype device is_cpu is_cuda layout is_sparse size dim numel __len__ is_floating_point is_complex"
_HARMLESS = "is_nested is_contiguous"  # Either answer leads to a way that is right.
_ASKED = frozenset(f"{_IN_KEY} {_HARMLESS}".split())
_ASKED_OF_THIN = _ASKED | {"stride", "storage_offset", "untyped_storage"}  # Their keys have the strides.
_ATOMS = frozenset([float, bool, str, type(...), torch.dtype, torch.device, torch.memory_format, torch.layout])
_ENDS = frozenset([int, type(None)])
_CLOSED = State.CLOSED
_has_grad = torch.is_grad_enabled
_has_autocast = torch._C._is_any_autocast_enabled
_is_autocast = torch.is_autocast_enabled
_autocast_dtype = torch.get_autocast_dtype
NOT_REPLAYED = object()
_PLAIN = (Tensor, nn.Parameter)

Key = tuple[object, ...]
Call = tuple[Any, Sequence[Any], dict[str, Any]]  # A function and its arguments.
known: dict[Key, Any] = {}  # A replay, or how often the key has come, or None if it cannot have one.
_forms: dict[Key, Form] = {}


class NoKeyError(Exception):
    """An argument is of a kind that keys do not describe."""


def form_of(x: Sliced) -> Form:
    split, rows = x.split_, x.split_.rows
    if type(rows) is not Rows or x.view_.is_traced:
        raise NoKeyError
    parts = parts_of(x.local)
    strides = tuple((part.stride(), part.storage_offset()) for part in parts) if rows.are_thin else None
    key = x.global_shape, split, rows.rank, tuple(rows.devices), x.layout_, strides, parts[0].dtype, parts[0].device
    if key not in _forms:
        _forms[key] = Form(x.global_shape, split, x.layout_, parts[0].dtype, parts[0].device, rows.are_thin)
    x.form = _forms[key]
    return x.form


def describe(values: Any, key: list[object], tensors: list[Tensor]) -> None:
    """Add some arguments to a key, and list their tensors."""
    for value in values:
        kind = type(value)
        if kind is Sliced:
            key.append(value.form or form_of(value))
            tensors.append(value)
        elif kind is int or value is None:
            key.append(value)
        elif kind in _PLAIN:
            key += value.shape, value.dtype, value.device, value.layout
            tensors.append(value)
        elif kind in _ATOMS:
            key += kind, value if value else repr(value)  # 0.0 equals -0.0.
        elif kind is slice:
            ends = value.start, value.stop, value.step
            if not _ENDS.issuperset(map(type, ends)):
                raise NoKeyError
            key += kind, *ends
        elif kind is tuple or kind is list or kind is torch.Size:
            key += kind, len(value)
            describe(value, key, tensors)
        else:
            raise NoKeyError


class _Observer(Recorder):
    """Records a rule while it runs on real tensors."""

    def __init__(self, view: View, tensors: Sequence[Tensor], *, has_strides: bool) -> None:
        super().__init__(view.rank.device)
        self.is_spoiled = False
        self.origins = origins.of_tensors(tensors, view.names or {})  # A write changes them.
        self._view = view
        self._tensors = tensors
        self._has_strides = has_strides
        for place, tensor in enumerate(tensors):
            path = "" if type(tensor) is not Sliced else ".local.parts[{}]" if view.devices else ".local"
            for number, local in enumerate(_locals(tensor)):
                self.name(local, f"t{place}{path.format(number)}")

    @override
    def refuse(self) -> None:
        self.is_spoiled = True
        self._names.clear()  # The rule may go on to count who holds a tensor's memory.

    @override
    def note_question(self, name: str) -> None:
        if name not in (_ASKED_OF_THIN if self._has_strides else _ASKED):
            self.refuse()

    @override
    def name(self, tensor: Tensor, name: str) -> None:
        """The latest name counts: where ``contiguous`` has given its operand back, it may give a copy next time."""
        if not self.is_spoiled:
            self._names[id(tensor)] = name, tensor

    def replay(self, call: Call, result: object, origin: int) -> Callable[..., object] | None:
        """Return a function of the view and the call's tensors, which does all that the rule has done."""
        returned = self._source_of(result, origin)
        written = [place for place, each in enumerate(self._tensors) if any(each is x for x in self.written)]
        if self.is_spoiled or len(written) < len(self.written):
            return None
        names = [f"t{place}" for place in range(len(self._tensors))]
        operands = [
            f"{name}.origin" if type(each) is Sliced else f"names.get(id({name}), 0)"
            for name, each in zip(names, self._tensors)
        ]
        lines = [
            f"def on_rows(view, {', '.join(names)}):",
            "names, sums = view.names, view.sums",
            f"origin = sums.origin if names is None or view.is_in_rule else {origins.as_source(*call, operands)}",
            *(f"{self.constant(writing)}(t{place})" for place in written),
            *(f"t{place}.origin = origin + {self._tensors[place].origin - origin}" for place in written),  # type: ignore[attr-defined]
            *self.body(),
            f"sums.origin = origin + {self._view.sums.origin - origin}",
            f"return {returned}",
        ]
        return self.define("\n    ".join(lines))

    def _source_of(self, result: Any, origin: int) -> str:
        if isinstance(result, list | tuple):
            return f"{self.constant(type(result))}([{', '.join(self._source_of(each, origin) for each in result)}])"
        if type(result) is not Sliced:
            self.is_spoiled |= not (result is None or isinstance(result, Tensor))
            return self.text(result)
        if (place := next((place for place, each in enumerate(self._tensors) if each is result), None)) is not None:
            return f"t{place}"
        rows = result.split_.rows
        if type(rows) is not Rows or (rows.are_thin and not self._has_strides):
            self.refuse()
            return "None"
        local = self.text(list(parts_of(result.local)) if rows.devices else result.local)
        local = f"{self.constant(Parts)}({local}, view.devices)" if rows.devices else local
        form = self.constant(form_of(result))
        return f"{self.constant(with_form)}({local}, {form}, view, origin + {result.origin - origin})"


def replayed(func: Any, args: Sequence[Any], kwargs: Any, by_rule: Callable[..., object]) -> object:
    """Replay a call, or run it ``by_rule`` and learn from that. Gives ``NOT_REPLAYED`` if it does neither."""
    key = [func, _has_grad()]
    tensors: list[Any] = []
    try:
        describe(args, key, tensors)
        if kwargs:
            key += kwargs
            describe(kwargs.values(), key, tensors)
    except (NoKeyError, RuntimeError):  # A nested tensor has no shape.
        return NOT_REPLAYED
    for first in tensors:
        if type(first) is Sliced:
            break
    else:
        return NOT_REPLAYED
    view = first.view_
    form: Any = first.form
    if view.recorder or view.operands or view.aliases.in_use or view.has_replicas or view.state is _CLOSED:
        return NOT_REPLAYED
    key.append(view.policy.batch_sizes)
    if _has_autocast():
        key += _autocast_dtype(kind := form.device.type), _is_autocast(kind)
    if form.is_thin:
        key += [each.stride() for each in tensors if type(each) is not Sliced and each.layout == torch.strided]
    replay = known.get(tuple(key), 0)
    if replay is None:
        return NOT_REPLAYED
    if type(replay) is int:
        return _learn(tuple(key), (func, args, kwargs or {}), tensors, first, by_rule)
    try:
        return replay(view, *tensors)
    except (RuntimeError, ValueError, IndexError) as error:
        raise with_global_shapes(error, func, args, kwargs or {}) from error.__cause__


def _learn(key: Key, call: Call, tensors: Sequence[Tensor], first: Sliced, by_rule: Callable[..., object]) -> object:
    """Run a call by its rule, and count its key or record it."""
    if len(known) >= _MOST_KEYS or len(_forms) >= _MOST_KEYS:
        known.clear()
        _forms.clear()
    count = known.get(key, 0)
    given = [each for tensor in tensors for each in _locals(tensor)]
    if count < SIGHTINGS or len(set(map(id, given))) < len(given):  # The source could not tell such operands apart.
        known[key] = count + 1
        return by_rule(*call)
    if call[0] in autograd.OF_AUTOGRAD:
        known[key] = None
        return by_rule(*call)
    view = first.view_
    observer = _Observer(view, tensors, has_strides=first.split_.rows.are_thin)
    before = view.sums.origin
    with attributes_set(view, {"recorder": observer}), observer:
        result = by_rule(*call)
    origin = before if view.names is None or view.is_in_rule else origins.of_call(*call, view.names, observer.origins)
    known[key] = observer.replay(call, result, origin)
    return result


def _locals(tensor: Tensor) -> Sequence[Tensor]:
    return parts_of(tensor.local) if type(tensor) is Sliced else [tensor]
