"""Act on a module once the program itself has imported it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from lightning_dpx.patching import Override, attributes_set


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        with attributes_set(self, {"_is_searching": True}):
            spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = Override(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action()


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Call ``action`` once the module is imported, which may be now."""
    if sys.modules.get(name) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))
