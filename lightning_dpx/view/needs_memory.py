"""Tell from a custom function's code, without running it, whether it hands its tensors' memory to something else.

Either answer is safe. A false yes only runs the function on all rows, and a false no shows when it runs.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import Function

from lightning_dpx.errors import ViewError

_TELLING_NAMES = {"data_ptr", "untyped_storage", "numpy", "to_dlpack", "from_dlpack"}
_TELLING_NAMES |= {"compile", "vmap", "grad_and_value"}  # These too take only plain tensors.
_COMPILERS = {"triton", "cupy", "numba", "warp", "ctypes"}
_FOLLOWED = {"torch", "numpy", "lightning_dpx", *sys.stdlib_module_names}  # The view follows these by itself.


@lru_cache(1024)
def needs_memory(function: type[Function]) -> bool:
    """Follow the names in the class's methods through functions and modules, to a kernel or an extension."""
    found = [getattr(each, "__func__", each) for base in function.__mro__ for each in vars(base).values()]
    seen = set()
    for value in found:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _is_kernel(value):
            return True
        if isinstance(value, FunctionType):
            is_followed = _package(value.__globals__.get("__name__")) in _FOLLOWED  # Its closure may hold the user's.
            names = set() if is_followed else set(_names(value.__code__))
            if names & _TELLING_NAMES:
                return True
            found += _reached([*map(value.__globals__.get, names), *_closure(value)], names)
    return False


@contextlib.contextmanager
def refusing_extensions() -> Iterator[None]:
    """Raise a ViewError in the place of any call of an extension's function. It slows all Python calls in the block.

    An extension that only reads a sliced tensor's memory gets no error from torch, but a null pointer.
    """

    def before_call(frame: object, event: str, called: Any) -> None:
        if event == "c_call" and _is_kernel(called):
            raise ViewError(f"It calls {called.__module__}.{called.__name__}, which may need its tensors' memory.")

    if sys.getprofile() is not None:  # A profiler, or this one in a function further out.
        yield
        return
    sys.setprofile(before_call)
    try:
        yield
    finally:
        sys.setprofile(None)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _reached(values: list[object], names: set[str]) -> list[object]:
    """The values, and what these names give as attributes of the modules among them."""
    for each in values:
        if isinstance(each, ModuleType) and _package(each.__name__) not in _FOLLOWED:
            known = set(map(id, values))
            values += [value for value in map(vars(each).get, names) if id(value) not in known]
    return values


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in filter(inspect.iscode, code.co_consts):
        yield from _names(each)


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            yield cell.cell_contents


def _is_kernel(value: object) -> bool:
    """Whether this is compiled code: a kernel, or a function of a C++ extension."""
    if isinstance(value, torch.jit.ScriptFunction) or _package(type(value).__module__) in _COMPILERS:
        return True
    return inspect.isbuiltin(value) and _package(value.__module__ or "builtins") not in _FOLLOWED
