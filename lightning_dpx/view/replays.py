"""Skip a rule's reasoning for a call that it has seen before, and only repeat what it did on the local rows.

Once a call's key (keys.py) has come a few times, the rule runs under a recorder. Unless it has read a value, exchanged
or changed the view, later calls with that key run what was written down.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import override

from lightning_dpx.patching import attributes_set
from lightning_dpx.view import autograd, origins
from lightning_dpx.view.keys import NOT_REPLAYED, Call, Key, form_of, repeats_unseen
from lightning_dpx.view.parts import Parts, parts_of
from lightning_dpx.view.recorder import Recorder
from lightning_dpx.view.rules.table import writing
from lightning_dpx.view.sliced import Sliced, maker_of
from lightning_dpx.view.split import Rows
from lightning_dpx.view.view import View

SIGHTINGS = 8  # Before a key is recorded, which takes as long as several calls. Sizes that never return stay below it.
_MOST_KEYS = 2**14
_IN_KEY = "shape ndim dtype device is_cpu is_cuda layout is_sparse size dim numel __len__ is_floating_point is_complex"
_HARMLESS = "is_nested is_contiguous"  # Either answer leads to a way that is right.
_ASKED = frozenset(f"{_IN_KEY} {_HARMLESS}".split())
_ASKED_OF_THIN = _ASKED | {"stride", "storage_offset", "untyped_storage"}  # Their keys have the strides.
_CONVERSIONS = ("to", "float", "type_as")

known: dict[Key, Any] = {}  # A replay, or how often the key has come, or None if it cannot have one.


class _Observer(Recorder):
    """Records a rule while it runs on real tensors."""

    def __init__(self, view: View, tensors: Sequence[Tensor], *, has_strides: bool) -> None:
        super().__init__(view.rank.device)
        self.is_spoiled = False
        self.origins = origins.of_tensors(tensors, view.names or {})  # A write changes them.
        self._view = view
        self._tensors = tensors
        self._has_strides = has_strides
        self._operands = {id(local) for tensor in tensors for local in _locals(tensor)}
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
    def record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Leave out a conversion to the type and device that an operand has by its key."""
        if func.__name__ not in _CONVERSIONS or "memory_format" in kwargs or id(args[0]) not in self._operands:
            return super().record(func, *args, **kwargs)
        name, _ = self._names.get(id(args[0]), ("", None))
        result = super().record(func, *args, **kwargs)
        if result is args[0]:
            self.lines.pop()
            self.name(result, name)
        return result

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
        lines = [*(f"{self.constant(writing)}(t{place})" for place in written), *self.body()]
        if self._view.names is not None:
            lines = self._with_origins(lines, call, origin, written)
        names = ", ".join(f"t{place}" for place in range(len(self._tensors)))
        return self.define("\n    ".join([f"def on_rows(view, {names}):", *lines, f"return {returned}"]))

    def _with_origins(self, lines: list[str], call: Call, origin: int, written: Sequence[int]) -> list[str]:
        operands = [
            f"t{place}.origin" if type(each) is Sliced else f"view.names.get(id(t{place}), 0)"
            for place, each in enumerate(self._tensors)
        ]
        return [
            f"origin = view.sums.origin if view.is_in_rule else {origins.as_source(*call, operands)}",
            *lines,
            *(f"t{place}.origin = origin + {self._tensors[place].origin - origin}" for place in written),  # type: ignore[attr-defined]
            f"view.sums.origin = origin + {self._view.sums.origin - origin}",
        ]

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
        own_origin = 0 if self._view.names is None else f"origin + {result.origin - origin}"
        return f"{self.constant(maker_of(form_of(result)))}({local}, view, {own_origin})"


def learn(by_rule: Callable[..., object], key: Key, call: Call, tensors: Sequence[Tensor], first: Sliced) -> object:
    """Run a call by its rule, and count its key or record it. Gives ``NOT_REPLAYED`` if it can have no replay."""
    if len(known) >= _MOST_KEYS:
        known.clear()
    count = known.get(key, 0)
    if count is None:
        return NOT_REPLAYED
    if count < SIGHTINGS or repeats_unseen(tensors):  # The source could not tell such operands apart.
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
