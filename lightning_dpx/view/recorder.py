"""Write down the calls that the view's rules make on a rank's own rows, as the source of a Python function."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import groupby
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_dpx.view.arguments import leaves
from lightning_dpx.view.parts import Parts
from lightning_dpx.view.sliced import Sliced

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NAMED = (str, float, torch.dtype, torch.device, torch.memory_format, torch.layout)
_WITHOUT_RESULT = ("__setitem__", "_assert_async")
_OF_AUTOGRAD = ("__set__", "requires_grad_", "detach_", "register_hook", "retain_grad", "backward", "grad")


class Modes(NamedTuple):
    """The state of the thread that decides what an operation does."""

    has_grad: bool
    is_inference: bool
    autocasts: tuple[tuple[str, torch.dtype, bool], ...]

    @classmethod
    def now(cls, device: torch.device) -> "Modes":
        kinds = [kind for kind in dict.fromkeys(("cpu", device.type)) if torch.amp.is_autocast_available(kind)]
        autocasts = tuple((kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)) for kind in kinds)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocasts)

    def as_source(self, outer: "Modes") -> str:
        """The context managers that lead here from ``outer``."""
        contexts = [f"torch.autocast{each}" for each in self.autocasts if each not in outer.autocasts]
        contexts += [f"torch.inference_mode({self.is_inference})"] * (self.is_inference != outer.is_inference)
        contexts += [f"torch.set_grad_enabled({self.has_grad})"] * (self[:2] != outer[:2])
        return ", ".join(contexts)


@cache
def _method_names() -> dict[object, str]:
    return {method: name for name in dir(Tensor) if callable(method := getattr(Tensor, name)) and method.__hash__}


class Recorder(TorchFunctionMode, ABC):
    """Sends calls on sliced tensors to the rules, and runs and writes down all others."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.lines: list[tuple[Modes, str]] = []  # With a field for each of `numbers`, as `str.format` takes it.
        self.numbers: list[Any] = []  # The symbolic ones.
        self.constants: dict[tuple[type, object], str] = {}  # Each one's name, by its class and value.
        self.written: list[Sliced] = []
        self.is_in_call = False
        self._device = device
        self._outer = Modes.now(device)
        self._names: dict[int, tuple[str, Tensor]] = {}

    @abstractmethod
    def refuse(self) -> None:
        """Called where the rules do something that the source would miss."""

    def note_question(self, name: str) -> None:
        """Called when a rule has asked something about a tensor, and may go by the answer."""

    def name(self, tensor: Tensor, name: str) -> None:
        self._names.setdefault(id(tensor), (name, tensor))

    def __torch_function__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if self.is_in_call or func is torch._C._set_grad_enabled:
            return func(*args, **kwargs)
        for kind in (Sliced, Parts):
            if kind in types:
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        is_custom = isinstance(func, torch._ops.OperatorBase | torch._ops.OpOverloadPacket) and "aten." not in str(func)
        if is_custom or func.__name__ in _OF_AUTOGRAD or kwargs.get("requires_grad"):
            self.refuse()
        return self.record(func, *args, **kwargs)

    def record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a call, and write it down as one, whatever it does within."""
        modes = Modes.now(self._device)
        self.is_in_call = True
        try:
            result = func(*args, **kwargs)
            tensors = [each for each in leaves([result]) if isinstance(each, Tensor)]
            is_of_shapes = any(each.is_meta for each in tensors or leaves(args) if isinstance(each, Tensor))
        finally:
            self.is_in_call = False
        if is_of_shapes:
            return result
        if tensors or func.__name__ in _WITHOUT_RESULT:
            name = f"v{len(self.lines)}"
            self.lines.append((modes, f"{name} = {self._call(func, args, kwargs)}"))
            self._name_all(result, name)
        else:
            self.note_question((func.__self__ if func.__name__ == "__get__" else func).__name__)
        return result

    def _name_all(self, result: object, name: str) -> None:
        if isinstance(result, Tensor):
            self.name(result, name)
        for place, each in enumerate(result) if isinstance(result, list | tuple) else ():
            self._name_all(each, f"{name}[{place}]")

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        texts = [*map(self.text, args), *(f"{name}={self.text(value)}" for name, value in kwargs.items())]
        if func.__name__ == "__get__":
            return f"{texts[0]}.{func.__self__.__name__}"
        if func.__name__ in ("__getitem__", "__setitem__"):
            return f"operator.{func.__name__.strip('_')}({', '.join(texts)})"
        if func in _method_names():
            return f"{texts[0]}.{_method_names()[func]}({', '.join(texts[1:])})"
        return f"{self.constant(func)}({', '.join(texts)})"

    def constant(self, value: object) -> str:
        """The name under which the source finds a value."""
        return self.constants.setdefault((type(value), value), f"c{len(self.constants)}")

    def text(self, value: Any) -> str:
        """The source for a value."""
        if isinstance(value, Tensor) and id(value) in self._names:
            return self._names[id(value)][0]
        if isinstance(value, SYMBOLIC):
            self.numbers.append(value)
            return f"{{{len(self.numbers) - 1}}}"
        if isinstance(value, list | tuple):
            items = "".join(f"{self.text(each)}, " for each in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if type(value) is slice:
            return f"slice{self.text((value.start, value.stop, value.step))}"
        is_literal = type(value) in (bool, int) or (type(value) is float and math.isfinite(value))
        if is_literal or value is None or value is ...:
            return repr(value)
        if type(value) in _NAMED:
            return self.constant(value)
        self.refuse()
        return "None"

    def body(self) -> list[str]:
        """The lines so far, within the contexts that they have run in."""
        body = []
        for modes, lines in groupby(self.lines, lambda line: line[0]):
            contexts = modes.as_source(self._outer)
            body += [f"with {contexts}:"] * bool(contexts)
            body += ["    " * bool(contexts) + line for _, line in lines]
        return body

    def define(self, source: str, file: str = "<rules>") -> Callable[..., Any]:
        """Make the function ``on_rows`` that a source defines."""
        names: dict[str, Any] = {"torch": torch, "operator": operator}
        names |= {name: value for (_, value), name in self.constants.items()}
        exec(_code_of(source, file), names)
        return names["on_rows"]


@lru_cache(1024)
def _code_of(source: str, file: str) -> CodeType:
    return compile(source, file, "exec")
