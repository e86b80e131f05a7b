"""A bucket: many gradients in one tensor, which is all-reduced in one call. Gradients end up as views of it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx.errors import ConfigurationError


class Bucket:
    """Gradients of one type in one tensor, followed by a flag for each that says whether any rank produced it.

    The first methods are those of ``torch.distributed.GradBucket``, for communication hooks.
    """

    def __init__(self, parameters: list[nn.Parameter], index: int) -> None:
        self._parameters = parameters
        self._index = index
        self._kinds = [(parameter.dtype, parameter.shape) for parameter in parameters]
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = parameters[0].new_zeros(sum(sizes) + len(sizes))
        self.values, self.flags = self.flat.split([sum(sizes), len(sizes)])
        self.views = [_shaped_like(part, parameter) for part, parameter in zip(self.values.split(sizes), parameters)]
        self.held = [False] * len(parameters)  # The view holds a gradient from before this backward.
        self.used = list(self.held)
        self.missing = 0
        self.last = False
        self.has_left = False
        self.arrive: Callable[[], None] | None = None
        # Both count the model's own collectives in a backward, such as BatchNorm's.
        self.filled_after = 0  # How many preceded this rank's latest gradient.
        self.leaves_after: int | None = None  # How many precede the bucket on all ranks. None until they have agreed.
        self._buffer = self.values

    def index(self) -> int:
        return self._index

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def gradients(self) -> list[Tensor]:
        return self.views

    def parameters(self) -> list[nn.Parameter]:
        return self._parameters

    def is_last(self) -> bool:
        return self.last

    def fits(self) -> bool:
        """Whether the parameters still have their types and shapes. ArcFace's weight changes type under autocast."""
        return self._kinds == [(parameter.dtype, parameter.shape) for parameter in self._parameters]

    def hold(self) -> None:
        """Move the parameters' gradients into the bucket, before a backward."""
        for number, (parameter, view) in enumerate(zip(self._parameters, self.views)):
            gradient = parameter.grad
            parameter.grad = None
            self.held[number] = gradient is not None
            if gradient is not None and gradient is not view:
                view.copy_(gradient.detach())
        self.missing = sum(parameter.requires_grad for parameter in self._parameters)
        self.has_left = False
        self.filled_after = 0

    @torch.no_grad()
    def fill(self, held_factor: float, factor: Tensor | float, counted: Tensor | bool) -> None:
        """Set each view to held x held_factor + fresh x factor, where a factor of 0 also wipes out NaN."""
        wipes = factor == 0
        if isinstance(factor, Tensor):
            factor = factor.to(self.values.dtype)  # Kernels are slower on mixed types.
        holds_any = any(self.held)
        gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        is_usual = not holds_any and counted is True and type(factor) is float and factor == 1
        if is_usual and not any(each is None or each.is_sparse for each in gradients):  # One call for all.
            torch._foreach_copy_(self.views, gradients)
            for parameter in self._parameters:
                parameter.grad = None
            self.used = [True] * len(gradients)
            return
        if holds_any and held_factor != 1:
            self.values.mul_(held_factor)
        for number, (parameter, view, held) in enumerate(zip(self._parameters, self.views, self.held)):
            fresh = None if counted is False else parameter.grad
            parameter.grad = None
            self.used[number] = held or fresh is not None
            if fresh is not None and fresh.is_sparse:
                raise ConfigurationError("Only nn.Embedding and nn.EmbeddingBag may have sparse gradients.")
            if fresh is None or wipes is True:
                if not held:
                    view.zero_()
                continue
            if holds_any and isinstance(wipes, Tensor):
                fresh = fresh.masked_fill(wipes, 0)
            if not held:
                torch.mul(fresh, factor, out=view)
            elif isinstance(factor, Tensor):
                view.addcmul_(fresh, factor)
            else:
                view.add_(fresh, alpha=factor)
        if isinstance(wipes, Tensor) and not holds_any:  # One kernel for all.
            self.values.masked_fill_(wipes, 0)

    def write_flags(self, counted: Tensor | bool) -> None:
        is_certain = not isinstance(counted, Tensor) or self.held == self.used
        self.flags.fill_(1) if is_certain else self.flags.copy_(torch.as_tensor(counted))
        for number, (held, used) in enumerate(zip(self.held, self.used)):
            if not used or (held and not is_certain):
                self.flags[number].fill_(held)

    def lacks_a_gradient(self) -> bool:
        return any(parameter.requires_grad and not used for parameter, used in zip(self._parameters, self.used))

    def publish(self, used: Sequence[object]) -> None:
        """Give each parameter that was used its view as ``.grad``."""
        for parameter, view, is_used in zip(self._parameters, self.views, used):
            if parameter.grad is not None:
                raise ConfigurationError(
                    "A parameter got a second gradient after its first was sent, as with shared weights under "
                    "reentrant activation checkpointing. Pass use_reentrant=False to checkpoint()."
                )
            parameter.grad = view if is_used else None


CommunicationHook = Callable[[Bucket], torch.futures.Future[Tensor]]


def _shaped_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """A view with the parameter's memory layout, such as channels-last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
