"""Look through the code that some hooks name, before it has run. It errs towards finding too much."""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NEVER_READ = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics", "lightning_dpx"}
_NEVER_READ |= {"transformers", "lightning_utilities"}  # The first names collectives for set-ups that are not ours.
_MOST_VALUES = 20_000
_TRUTH = ("UNARY_NOT", "TO_BOOL")


def package_of(value: object) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def own_names(function: Any) -> set[str]:
    """The attributes and globals that a function's own lines name."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else {name for each in _codes(code) for name in each.co_names}


@cache
def _may_be_for_ranks(module_name: str) -> bool:
    """Whether a module is the project's own, or a library's that imports torch.distributed."""
    module = sys.modules.get(module_name)
    path = getattr(module, "__file__", None) or ""
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return False
    if not (path.startswith(_INSTALLED) or "site-packages" in path):
        return True
    modules = [value for value in vars(module).values() if isinstance(value, ModuleType)]
    return any(each.__name__.startswith("torch.distributed") for each in modules)


class Reading:
    """What the hooks name, and what that names in turn: functions, and with ``follows_objects`` their methods too."""

    def __init__(self, hooks: Iterable[object], holders: Collection[object], *, follows_objects: bool) -> None:
        self.names: set[str] = set()
        self.codes: list[CodeType] = []
        self.variables: list[object] = []  # The values of the globals and closures that are named.
        self._packages = {package_of(each) for holder in holders for each in type(holder).__mro__}
        self._packages -= sys.stdlib_module_names
        self._follows_objects = follows_objects
        self._owners = list(holders)
        self._seen: dict[int, object] = {id(holder): holder for holder in holders}
        todo = list(hooks)
        while todo and len(self._seen) < _MOST_VALUES:
            value = todo.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                todo += self._named_by(value)
            if not todo:
                todo = [
                    each for owner in self._owners for each in self._attributes(owner) if id(each) not in self._seen
                ]

    @property
    def functions(self) -> list[Any]:
        return [value for value in self._seen.values() if isinstance(value, FunctionType)]

    def _is_read(self, value: Any) -> bool:
        package = package_of(value)
        return package not in _NEVER_READ and (package in self._packages or _may_be_for_ranks(value.__module__ or ""))

    def _named_by(self, value: Any) -> list[object]:
        kind = type(value)
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return [value.fget]
        if kind is partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind is FunctionType:
            return [vars(value).get("__wrapped__"), *(self._read(value) if self._is_read(value) else ())]
        if self._follows_objects and self._is_read(value if issubclass(kind, type) else kind):
            self._owners.append(value)
        return []

    def _read(self, function: FunctionType) -> list[object]:
        codes = list(_codes(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.codes += codes
        self.names |= names
        variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        cells = zip(function.__code__.co_freevars, function.__closure__ or ())
        variables |= {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        self.variables += variables.values()
        return [*variables.values(), *(each for code in codes for each in _from_modules(code, dict(variables)))]

    def _attributes(self, owner: Any) -> list[object]:
        kind = owner if issubclass(type(owner), type) else type(owner)
        scopes = [vars(each) for each in kind.__mro__ if self._is_read(each)]
        if kind is not owner and kind.__dictoffset__:
            scopes += [vars(owner), vars(owner).get("_modules") or {}]
        names = self.names | {"__call__", "forward"} if self._follows_objects and not _has_hooks(kind) else self.names
        return [scope[name] for scope in scopes for name in names & scope.keys()]

    def uses_beyond_comparing(self, names: Collection[str]) -> bool:
        """Whether one of these attributes is read for more than asking if it is 0."""
        for code in self.codes:
            steps = list(dis.get_instructions(code))
            for step, following in pairwise(steps):
                is_asked = following.argval == 0 or "JUMP_IF" in following.opname or following.opname in _TRUTH
                if step.opname == "LOAD_ATTR" and step.argval in names and not is_asked:
                    return True
        return False


def _from_modules(code: CodeType, variables: dict[str, object]) -> Iterator[object]:
    """What the code takes out of modules, as in ``dist.all_reduce`` and in an import of its own."""
    latest: object = None  # The value that the last instruction has loaded, if it is known.
    imported: object = None
    for step in dis.get_instructions(code):
        name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        if step.opname == "IMPORT_NAME":
            latest = imported = sys.modules.get(name)
            variables.setdefault(name.partition(".")[0], sys.modules.get(name.partition(".")[0]))
        elif step.opname == "IMPORT_FROM":
            latest = vars(imported).get(name, imported) if isinstance(imported, ModuleType) else None
            yield latest
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            latest = vars(latest).get(name) if isinstance(latest, ModuleType) else None
            yield latest
        elif step.opname.startswith("STORE") and isinstance(latest, ModuleType):
            variables.setdefault(name, latest)
        elif step.opname.startswith("LOAD"):
            latest = variables.get(name) if step.opname != "LOAD_CONST" and isinstance(name, str) else None


def _has_hooks(kind: type) -> bool:
    return hasattr(kind, "on_train_start")


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def uses_arguments(function: Callable[..., object], places: Collection[int]) -> bool:
    """Whether a function does anything with its arguments at ``places``."""
    bound = 1 if isinstance(function, MethodType) else 0
    inner: Any = getattr(function, "__func__", function)
    while hasattr(inner, "__wrapped__") and inner.__code__.co_filename.endswith(("rank_zero.py", "_contextlib.py")):
        inner = inner.__wrapped__  # These decorators only pass them on.
    if not isinstance(inner, FunctionType):
        return True
    code = inner.__code__
    names = {code.co_varnames[place + bound] for place in places if place + bound < code.co_argcount}
    if len(names) < len(places) and code.co_flags & inspect.CO_VARARGS:
        names.add(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    for step in dis.get_instructions(code):
        used = step.argval if isinstance(step.argval, tuple) else [step.argval]
        if ("FAST" in step.opname or step.opcode in dis.hasfree) and not names.isdisjoint(used):
            return True
    return "locals" in code.co_names
