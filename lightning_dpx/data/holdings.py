"""Find what a dataset or a collator holds: its attributes at any depth, its class's, and the globals that it names."""

import argparse
import sys
from collections import UserDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import chain
from operator import is_
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils.data import Dataset

PLAIN = (bool, int, float, str, bytes, type(None))
MOST_ITEMS = 64  # A longer container holds data, unless it begins with a dataset or a transform.
_MOST_NEW = 256
_DEEPEST = 16
_DEEPEST_CALL = 3
# Their objects are values, and their code keeps nothing that a sample depends on.
_OPAQUE = sys.stdlib_module_names | {"numpy", "pandas", "pyarrow", "PIL"}
_LOADING = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")
_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
_WITHOUT_OWN_GLOBALS = _OPAQUE | _LIGHTNING | {"torch", "lightning_dpx"}


class Held(NamedTuple):
    """A value that an object holds, and the path by which it is reached."""

    path: str  # Such as "dataset.transform.transforms[0].rng".
    value: Any
    in_transform: bool = False  # Something callable holds it.
    step: type | None = None  # The class of the nearest list item that holds it, such as one step of a pipeline.


@dataclass(frozen=True)
class _Live:
    """Values that are read anew for each iteration, like a dict's ``values()``."""

    read: Callable[[], Mapping[str, object]]

    def __iter__(self) -> Iterator[object]:
        return iter(self.read().values())


class Holdings:
    """All values that some objects hold at one moment, nearest first."""

    def __init__(self, known: Container[int] = (), /, **roots: object) -> None:
        """``known`` has the ids of values that need not be looked into."""
        self._known = known
        self.found: list[Held] = []
        self._views: list[Iterable[object]] = []
        self._lengths: list[tuple[Any, int]] = []
        self.names: set[str] = set()  # That the code on the way uses.
        self._seen: set[int] = set()
        self._of_lightning: list[Held] = []
        self._walk([Held(name, root) for name, root in roots.items()])
        # A module or a Trainer holds everything. Only what the code names matters, and its methods may name more.
        followed: set[str] = set()
        while fresh := [each for each in self._named_parts() if each[0] not in followed]:
            for path, owner, name in fresh:
                followed.add(path)
                self._walk([Held(path, self._watch(partial(_lightning_attribute, owner, name))[name])])
        self._before = list(chain.from_iterable(self._views))
        self._ids = self._seen.union(map(id, self._before))

    @classmethod
    def of_loader(cls, loader: Any) -> "Holdings":
        return cls(dataset=loader.dataset, collate_fn=loader.collate_fn)

    @property
    def is_stale(self) -> bool:
        """Whether a value has been replaced, added or removed since. This costs far less than finding them again."""
        now = list(chain.from_iterable(self._views))
        is_same = len(now) == len(self._before) and all(map(is_, now, self._before))
        return not is_same or any(len(container) != length for container, length in self._lengths)

    def may_have_gained(self, kinds: tuple[type, ...]) -> bool:
        """Whether a new value of these kinds may be held by now. It looks only into what has been replaced since."""
        new = [value for value in chain.from_iterable(self._views) if id(value) not in self._ids]
        if not 0 < len(new) <= _MOST_NEW:
            return bool(new)
        found = Holdings(self._ids, **{str(number): value for number, value in enumerate(new)}).found
        return any(issubclass(type(held.value), kinds) and id(held.value) not in self._ids for held in found)

    def _walk(self, level: list[Held]) -> None:
        for _ in range(_DEEPEST):
            self.found += level
            level = [part for held in level if type(held.value) not in PLAIN for part in self._parts(held)]

    def _named_parts(self) -> list[tuple[str, object, str]]:
        return [
            (f"{held.path}.{name}", held.value, name)
            for held in self._of_lightning
            for name in sorted(self.names)
            if _lightning_attribute(held.value, name)[name] is not None
        ]

    def _parts(self, held: Held) -> list[Held]:
        path, value, in_transform, step = held
        if id(value) in self._seen or id(value) in self._known:
            return []
        self._seen.add(id(value))
        kind = type(value)
        if issubclass(kind, dict | list | tuple | deque):
            is_list = not issubclass(kind, dict)
            items = self._items(value)
            return [Held(f"{path}[{key}]", item, in_transform, type(item) if is_list else step) for key, item in items]
        if issubclass(kind, type):
            path = value.__name__
        elif any(_package(base) in _LIGHTNING for base in kind.__mro__):
            self._of_lightning.append(held)
            return []
        elif callable(value) and not issubclass(kind, Dataset):
            in_transform = True
        return [Held(f"{path}.{name}", item, in_transform, step) for name, item in self._attributes(value).items()]

    def _items(self, container: Any) -> Iterable[tuple[object, object]]:
        is_dict = isinstance(container, dict)
        values = dict.values(container) if is_dict else container
        if len(values) > MOST_ITEMS and not (callable(first := next(iter(values))) or isinstance(first, Dataset)):
            self._lengths.append((values, len(values)))
            return ()
        self._views.append(values)
        if not is_dict:
            return enumerate(values)
        # Other keys may print their address, which differs between processes.
        return zip((repr(key) if type(key) in PLAIN else number for number, key in enumerate(container)), values)

    def _attributes(self, value: Any) -> Mapping[str, object]:
        kind = type(value)
        if kind in (MethodType, BuiltinMethodType):
            return {"__func__": getattr(value, "__func__", None), "__self__": value.__self__}
        if issubclass(kind, partial):
            return {"func": value.func, "args": value.args, "keywords": value.keywords}
        if kind is FunctionType or issubclass(kind, type):
            if _package(value) in _WITHOUT_OWN_GLOBALS:
                return {}
            code = _Code.of(value)
            self.names |= code.names
            return self._watch(partial(_of_code, value, code))
        is_opaque = _package(kind) in _OPAQUE and kind not in (SimpleNamespace, argparse.Namespace, UserDict)
        if is_opaque or issubclass(kind, ModuleType | Tensor | Enum):
            return {}
        if _package(kind) == "omegaconf":  # Each node of a config has a dozen attributes beside its value.
            return self._watch(lambda: {"value": vars(value).get("_content", vars(value).get("_val"))})
        own: Mapping[str, object] = {}
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
        self._views.append(own.values())
        slots = self._watch(partial(_slots, value)) if hasattr(kind, "__slots__") else {}
        return {**own, **slots, "__class__": kind}

    def _watch(self, read: Callable[[], Mapping[str, object]]) -> Mapping[str, object]:
        self._views.append(_Live(read))
        return read()


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_installed(thing: Any) -> bool:
    return "-packages" in str(getattr(sys.modules.get(thing.__module__), "__file__", ""))


def _slots(value: object) -> dict[str, object]:
    found = {}
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot).__name__ == "member_descriptor":
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _lightning_attribute(owner: Any, name: str) -> dict[str, object]:
    """An attribute of a module, datamodule, callback or Trainer. Properties are not run: some are collectives."""
    if name in ("global_step", "current_epoch"):
        return {name: getattr(owner, name, None)}
    own = vars(owner)
    places = (own, own.get("_buffers", {}), own.get("_parameters", {}), own.get("_modules", {}))
    found = chain(place[key] for place in places for key in (name, f"_{name}") if key in place)
    inherited = (vars(base)[name] for base in type(owner).__mro__ if name in vars(base))
    value = next(chain(found, inherited), None)
    return {name: value.fget if isinstance(value, property) else value}


class _Code(NamedTuple):
    """What a function, or the methods of a class, refer to by name."""

    names: set[str]
    places: dict[str, tuple[Mapping[str, object], str]]  # The namespace and the name of each variable, by its label.

    @classmethod
    def of(cls, owner: Any) -> "_Code":
        if owner not in _codes:
            code = _codes[owner] = cls(set(), {})
            for function in _methods(owner) if isinstance(owner, type) else [owner]:
                code.add(function, _DEEPEST_CALL)
        return _codes[owner]

    def add(self, function: FunctionType, depth: int) -> None:
        if _package(function) in _WITHOUT_OWN_GLOBALS:
            return
        names = sorted(_names(function.__code__))
        self.names.update(names)
        namespaces: list[Mapping[str, Any]] = [function.__globals__]
        for namespace in namespaces:
            for name in names:
                if name not in namespace or name.startswith("__"):
                    continue
                value = namespace[name]
                if type(value) is FunctionType:
                    if depth and (_package(value) == _package(function) or not _is_installed(value)):
                        self.add(value, depth - 1)
                elif _is_variable(value):
                    self.places[f"{namespace.get('__name__', '')}.{name}".replace("__mp_", "__")] = namespace, name
                elif isinstance(value, type | ModuleType) and namespace is function.__globals__:  # As in config.level.
                    package = _package(value) if isinstance(value, type) else value.__name__.partition(".")[0]
                    namespaces += [vars(value)] * (package not in _WITHOUT_OWN_GLOBALS)


_codes: WeakKeyDictionary[object, _Code] = WeakKeyDictionary()


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _is_variable(value: object) -> bool:
    return not (issubclass(type(value), type | ModuleType) or hasattr(type(value), "__get__"))


def _methods(kind: type) -> list[FunctionType]:
    """The methods that may run for a sample. Most of an installed library's do not, and they name much of it."""
    has_all = not _is_installed(kind)
    members = (each for name, each in vars(kind).items() if name in _LOADING or (has_all and name != "__init__"))
    unwrapped = (each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in members)
    functions = (each.fget if isinstance(each, property) else each for each in unwrapped)
    return [each for each in functions if type(each) is FunctionType]


def _of_code(owner: Any, code: _Code) -> dict[str, object]:
    """The variables of a function or a class."""
    found = {label: namespace.get(name) for label, (namespace, name) in code.places.items()}
    if not isinstance(owner, type):
        return found | _closure(owner) | {"__defaults__": owner.__defaults__, "__kwdefaults__": owner.__kwdefaults__}
    found |= {name: value for name, value in vars(owner).items() if name[:2] != "__" and _is_variable(value)}
    for method in _methods(owner) if "<locals>" in owner.__qualname__ else ():
        found |= _closure(method)
    return found | {base.__name__: base for base in owner.__bases__}


def _closure(function: FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found
