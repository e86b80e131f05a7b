"""Look through the code that some hooks name, before it has run. It errs towards finding too much."""

import dis
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lightning_dpx.errors import FRAMEWORKS, is_installed, is_projects, package_of
from lightning_dpx.step.snapshot import Variable

_NEVER_READ = FRAMEWORKS | {"transformers"}  # It names collectives for set-ups that are not ours.
_MOST_VALUES = 20_000
_TRUTH = ("UNARY_NOT", "TO_BOOL")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_CALLS = ("PUSH_NULL", "PRECALL", "CALL", "CALL_METHOD", "CALL_FUNCTION")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def own_names(function: Any) -> set[str]:
    """The attributes and globals that a function's own lines name."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return set() if code is None else {name for each in _codes(code) for name in each.co_names}


def definition_of(function: Any) -> str:
    """Where a function begins, as "train.py:42"."""
    return _line_of(getattr(inspect.unwrap(function), "__code__", None))


def _line_of(code: CodeType | None) -> str:
    return "" if code is None else f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"


@cache
def _imports_distributed(module_name: str) -> bool:
    values = list(getattr(sys.modules.get(module_name), "__dict__", {}).values())
    return any(isinstance(each, ModuleType) and each.__name__.startswith("torch.distributed") for each in values)


@cache
def _may_be_for_ranks(module_name: str) -> bool:
    """Whether a module is the project's own, or a library's that imports torch.distributed or a helper that does."""
    package = module_name.partition(".")[0]
    if is_projects(module_name) or package in sys.stdlib_module_names:
        return is_projects(module_name)
    values = list(vars(sys.modules[module_name]).values())
    helpers = {each.__module__ for each in values if type(each) is FunctionType and package_of(each) == package}
    return any(map(_imports_distributed, {module_name, *helpers}))


class Reading:
    """What the hooks name, and what that names in turn: functions, and with ``follows_objects`` their methods too."""

    def __init__(self, hooks: Iterable[object], holders: Collection[object], *, follows_objects: bool) -> None:
        self.names: set[str] = set()
        self.codes: list[CodeType] = []
        self.variables: list[Variable] = []  # The globals and closures that are named.
        self._packages = {package_of(each) for holder in holders for each in type(holder).__mro__}
        self._packages -= sys.stdlib_module_names
        self._modules: set[str] = set()  # Of the classes whose objects are followed.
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
        module = value.__module__ or ""
        if package in _NEVER_READ:
            return False
        return package in self._packages or module in self._modules or _may_be_for_ranks(module)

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
        classes = (value if issubclass(kind, type) else kind).__mro__
        if self._follows_objects and any(map(self._is_read, classes)):
            self._owners.append(value)
            self._modules |= {each.__module__ for each in classes} - sys.stdlib_module_names
        return []

    def _read(self, function: FunctionType) -> list[object]:
        codes = list(_codes(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.codes += codes
        self.names |= names
        variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        self.variables += [Variable.of_item(function.__globals__, name) for name in variables]
        closure = zip(function.__code__.co_freevars, function.__closure__ or ())
        cells = {name: Variable.of_attribute(cell, "cell_contents") for name, cell in closure if _is_filled(cell)}
        self.variables += cells.values()
        variables |= {name: cell.get() for name, cell in cells.items()}
        return [*variables.values(), *(each for code in codes for each in _from_modules(code, dict(variables)))]

    def _attributes(self, owner: Any) -> list[object]:
        kind = owner if issubclass(type(owner), type) else type(owner)
        scopes = [vars(each) for each in kind.__mro__ if self._is_read(each)]
        if kind is not owner and kind.__dictoffset__:
            scopes += [vars(owner), vars(owner).get("_modules") or {}]
        names = self.names | {"__call__", "forward"} if self._follows_objects and not _has_hooks(kind) else self.names
        return [scope[name] for scope in scopes for name in names & scope.keys()]

    def _after_reading(self, names: Collection[str]) -> Iterator[dis.Instruction]:
        """The instruction that follows each read of one of these attributes, or of a function's result."""
        for code in self.codes:
            steps = [step for step in dis.get_instructions(code) if step.opname not in _CALLS or step.arg]
            yield from (after for step, after in pairwise(steps) if step.opname in _LOADS and step.argval in names)

    def uses_beyond_comparing(self, names: Collection[str]) -> bool:
        """Whether one of these is read for more than asking if it is 0."""
        afters = self._after_reading(names)
        return not all(_loads(each, 0) or "_IF_" in each.opname or each.opname in _TRUTH for each in afters)

    def line_that_names(self, names: Collection[str]) -> str:
        """Where a function begins that names one of these, in the project if it can be. Empty if there is none."""
        codes = [code for code in self.codes if not set(code.co_names).isdisjoint(names)]
        return _line_of(min(codes, key=lambda code: is_installed(code.co_filename), default=None))

    def compares_with_one(self, names: Collection[str]) -> bool:
        return any(_loads(each, 1) for each in self._after_reading(names))


def _loads(step: dis.Instruction, number: int) -> bool:
    return step.opname.startswith("LOAD") and step.argval == number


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
