"""Find everything that a step or a hook can reach and change, and give each its path, such as ``self.model.cache``."""

import queue
import random
import re
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from operator import setitem
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dpx.data.generators import GENERATORS
from lightning_dpx.errors import is_projects, package_of
from lightning_dpx.patching import Override
from lightning_dpx.step.snapshot import CONTAINERS, Variable, has_state, slots_of, state_of_generator

_MOST_ITEMS = 50_000
_MOST_ARRAY_BYTES = 2**20
_ATOMS = {bool, int, float, complex, str, bytes, type(None)}
_WITHOUT_NATIVE_STATE = {"torch", "numpy", "tokenizers"}  # Other than in tensors, arrays and generators.
_KNOWN = _WITHOUT_NATIVE_STATE | sys.stdlib_module_names
_MUTABLE = (
    "bytearray",
    "array",
    "mmap",
    "Connection",
    "socket",
    "SwigPyObject",
)  # Of classes that Python's modules claim.
_IS_IMMUTABLE = 1 << 8  # Among the flags of a class. None that is written in Python has it.
_REGISTRIES = re.compile(r"\._(modules|parameters|buffers)(?=\.)")


def is_atom(value: object) -> bool:
    """Whether a value holds no state."""
    return type(value) in _ATOMS


def _is_opaque(value: Any) -> bool:
    """Whether changes to a value cannot be seen and undone, or not cheaply, as with a file or a large table."""
    kind: Any = type(value)
    if issubclass(kind, (*CONTAINERS, tuple)):
        return len(value) > _MOST_ITEMS
    if issubclass(kind, np.ndarray):
        return value.nbytes > _MOST_ARRAY_BYTES
    is_service = has_state(value) and kind.__dictoffset__ and not issubclass(kind, nn.Module)
    held = vars(value).values() if is_service else ()
    has_threads = any(issubclass(type(each), threading.Thread | queue.Queue) for each in (value, *held))
    return has_threads or issubclass(kind, Iterator) or _has_native_state(kind)


@cache
def _has_native_state(kind: type) -> bool:
    """Whether objects keep state in compiled code, as an index of faiss or a connection to a database does."""
    if package_of(kind) in _WITHOUT_NATIVE_STATE:
        return False
    compiled = (each for each in kind.__mro__ if each.__flags__ & _IS_IMMUTABLE or _has_compiled_constructor(each))
    return any(package_of(each) not in _KNOWN or each.__name__ in _MUTABLE for each in compiled)


def _has_compiled_constructor(kind: type) -> bool:
    return type(vars(kind).get("__new__")) is BuiltinFunctionType


class State:
    """What can be reached from some roots: through containers, attributes, and the project's classes and globals."""

    def __init__(self, roots: Mapping[str, object], left_out: Collection[object], held_lists: Collection[str]) -> None:
        """The lists at the paths ``held_lists`` are not looked into."""
        self.holders: list[Any] = []  # Containers, variables and small arrays.
        self.tensors: list[Tensor] = []
        self.devices: list[torch.device] = []
        self.held: dict[str, object] = {}  # Those lists and the opaque values, by path.
        self._paths: dict[int, str] = dict.fromkeys(map(id, left_out), "")
        self._seen: list[object] = []  # So that no `id` is given out again.
        self._roots = set(map(id, roots.values()))
        todo = deque(roots.items())
        while todo:
            path, value = todo.popleft()
            if is_atom(value) or id(value) in self._paths:
                continue
            self._paths[id(value)] = path
            self._seen.append(value)
            if _is_opaque(value) or (type(value) is list and self.path_of(value) in held_lists):
                self.held[self.path_of(value)] = value
            else:
                todo += self._look_into(path, value)

    def path_of(self, value: object) -> str:
        return _REGISTRIES.sub("", self._paths[id(value)])

    def places_of(self, values: Collection[object]) -> list[Variable]:
        """Every place that holds one of these."""
        wanted = set(map(id, values))
        places = []
        for holder in self.holders if wanted else ():
            if type(holder) is Variable:
                places += [holder] * (id(holder.get()) in wanted)
            elif isinstance(holder, dict):
                places += [Variable.of_item(holder, key) for key, each in holder.items() if id(each) in wanted]
            elif isinstance(holder, list):
                indices = (index for index, each in enumerate(holder) if id(each) in wanted)
                places += [Variable(partial(_item, holder, each), partial(setitem, holder, each)) for each in indices]
        return places

    def _look_into(self, path: str, value: Any) -> list[tuple[str, object]]:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors.append(value)
            return []
        if issubclass(kind, (*CONTAINERS, Variable, np.ndarray)):
            self.holders.append(value)
        if kind is torch.device:
            self.devices.append(value)
        if kind is Variable:
            return [(path, value.get())]
        if issubclass(kind, dict):
            return [(f"{path}.{key}" if is_atom(key) else path, each) for key, each in dict.items(value)]
        if issubclass(kind, list | tuple | deque):
            return [(f"{path}[{index}]", each) for index, each in enumerate(value)]
        if issubclass(kind, GENERATORS):
            return [] if kind is random.SystemRandom else [(path, state_of_generator(value))]
        if kind in (FunctionType, MethodType, partial, Override, staticmethod, classmethod, property):
            return _named_by(path, value)
        if issubclass(kind, type):
            return _of_class(value)
        if not (has_state(value) or id(value) in self._roots):
            return []
        slots = [(f"{path}.{name}", Variable.of_attribute(value, name)) for name in slots_of(kind)]
        return [(path, getattr(value, "__dict__", None)), *slots, *((path, each) for each in kind.__mro__)]


def _item(items: list[object], index: int) -> object:
    return items[index] if index < len(items) else None


def _of_class(kind: type) -> list[tuple[str, object]]:
    """The methods and attributes of one of the project's classes."""
    if not is_projects(kind.__module__) or package_of(kind) == "lightning_dpx":
        return []
    own = {name: each for name, each in vars(kind).items() if not name.startswith("__") or type(each) is FunctionType}
    return [
        (f"{kind.__name__}.{name}", each if hasattr(type(each), "__get__") else Variable.of_attribute(kind, name))
        for name, each in own.items()
    ]


def _named_by(path: str, function: Any) -> list[tuple[str, object]]:
    """What a callable wraps or is bound to, its closure, and in the project the globals that its lines name."""
    if type(function) is not FunctionType:
        parts = ("__wrapped__", "__func__", "__self__", "fget", "func", "args", "keywords")
        return [(path, getattr(function, part, None)) for part in parts]
    found: list[tuple[str, object]] = [(path, vars(function).get("__wrapped__"))]
    module = str(function.__globals__.get("__name__"))
    if module.startswith("lightning_dpx."):
        return found
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    found += [(f"{function.__name__}.{name}", _unless_code(_of_cell(cell))) for name, cell in cells]
    if not is_projects(module):
        return found
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if type(each) is type(code)]
    names = sorted({name for code in codes for name in code.co_names})
    scopes = [function.__globals__]
    imported = (each for each in map(function.__globals__.get, names) if type(each) is ModuleType)
    scopes += [vars(each) for each in imported if is_projects(each.__name__)]
    for scope in scopes:
        variables = {name: Variable.of_item(scope, name) for name in names if name in scope}
        found += [(f"{scope.get('__name__')}.{name}", _unless_code(each)) for name, each in variables.items()]
    return [*found, (path, function.__defaults__)]


def _unless_code(variable: Variable) -> object:
    """A name for a function, class or module is taken to stay, and only its value is looked into."""
    value = variable.get()
    return value if issubclass(type(value), FunctionType | type | ModuleType) else variable


def _of_cell(cell: Any) -> Variable:
    def get() -> object:
        try:
            return cell.cell_contents
        except ValueError:  # It is still empty.
            return None

    return Variable(get, partial(setattr, cell, "cell_contents"))
