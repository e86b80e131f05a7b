"""Record the rules while they run on fake tensors, and stop at whatever compiled code must not contain."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from typing_extensions import override

from lightning_dpx.view.recorder import Recorder


class UntraceableError(BaseException):
    """A call has to run on real tensors. No rule may take this for an error of its own."""


class RefusingDraws(TorchDispatchMode):
    """Draws from torch's generators stay out of compiled code, since a backend may move them or replace them."""

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            given = {each.name: each.default_value for each in func._schema.arguments}
            given |= dict(zip(given, args)) | kwargs
            if given.get("dropout_p", 1) and given.get("train", True) is not False:
                raise UntraceableError
        return func(*args, **kwargs)


def _may_write(func: Any, kwargs: dict[str, Any]) -> bool:
    name = func.__name__
    is_in_place = name.startswith(("__i", "__setitem")) if name.endswith("__") else name.endswith("_")
    return is_in_place or isinstance(func, torch._ops.OpOverload) or "out" in kwargs or "inplace" in kwargs


class FakeRecorder(Recorder):
    """A rule may ask it anything, since fakes refuse a question about values."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.aranges: list[Tensor] = []  # Results of `arange(n)`, for as long as nothing may have written to them.

    @override
    def refuse(self) -> None:
        raise UntraceableError

    @override
    def record(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = func.__name__
        if name.startswith("_") and func is vars(torch).get(name):  # Dynamo may not know it.
            func = getattr(torch.ops.aten, name, func)
        result = super().record(func, *args, **kwargs)
        if func is torch.arange and args[:-1] in ((), (0,)) and kwargs.keys() <= {"device", "dtype"}:
            self.aranges.append(result)
        elif _may_write(func, kwargs):
            self.aranges.clear()
        return result
