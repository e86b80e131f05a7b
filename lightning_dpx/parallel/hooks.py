"""The user's hooks on parameters, during a backward whose gradients are not yet the true ones."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

Hook = Callable[..., Any]


@contextmanager
def hooks_replaced(hooks: dict[int, Hook], replace: Callable[[Hook], Hook]) -> Iterator[None]:
    """Replace each of a tensor's hooks for the length of a block. One that is removed meanwhile stays so."""
    originals = dict(hooks)
    hooks.update({key: replace(hook) for key, hook in originals.items()})
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})


class DeferredHooks:
    """Puts off the hooks of ``register_post_accumulate_grad_hook``, until ``.grad`` holds the true gradient."""

    def __init__(self, own: Hook | None = None) -> None:
        """``own`` is the strategy's hook, which runs as ever."""
        self._own = own
        self._restore = ExitStack()
        self._arrived: dict[Tensor, None] = {}  # In order.
        self._expected: list[Tensor] = []

    def hold(self, parameters: Iterable[Tensor]) -> bool:
        """Call before the gradients are put aside. False if none of these has such a hook."""
        self.drop()
        own = self._own is not None
        hooked = [each for each in parameters if len(each._post_accumulate_grad_hooks or ()) > own]
        for parameter in hooked:
            self._restore.enter_context(hooks_replaced(parameter._post_accumulate_grad_hooks, self._in_place_of))
        self._expected = [parameter for parameter in hooked if parameter.grad is None]
        return bool(hooked)

    def _in_place_of(self, hook: Hook) -> Hook:
        return hook if hook == self._own else self._arrived.setdefault

    def run(self) -> None:
        """For each parameter that has got a gradient, if only on another device."""
        due = dict.fromkeys([*self._arrived, *self._expected])
        self.drop()
        for parameter in due:
            if parameter.grad is not None:
                with torch.no_grad():  # As in a backward.
                    for hook in list(parameter._post_accumulate_grad_hooks.values()):
                        if hook != self._own:
                            hook(parameter)

    def drop(self) -> None:
        self._restore.close()
        self._arrived.clear()
        self._expected = []
