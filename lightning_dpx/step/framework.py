"""What a step needs of the training framework around it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_dpx.data.sliced_loader import UserBatch
from lightning_dpx.step.snapshot import Snapshot


class BackwardRequest(NamedTuple):
    """How the backward of one global batch is to run."""

    optimizer: Optimizer | None = None
    zero_grad: Callable[[], None] | None = None  # Comes after the first forward, as in Lightning.
    accumulation: int = 1  # The loss is divided by it.
    wanted: bool = True  # Weight averaging turns the backward off while it updates BatchNorm.
    sync: bool = True  # If not, gradients stay on their ranks until a later backward.
    may_fail: bool = False  # On some rank. Gradients then leave only once every rank is known to have its own.
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = MappingProxyType({})


class Framework(Protocol):
    """The training framework, as far as a step calls back into it."""

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    def transfer(self, module: nn.Module, batch: UserBatch, device: torch.device, dataloader_idx: int) -> UserBatch:
        """Bring a batch to a device, through the user's hooks."""

    def call_step(self, module: nn.Module, hook: str, *args: object) -> object:
        """Call the user's step at the run's precision."""

    def snapshot(self, hook: str) -> Snapshot:
        """Save all that the step ``hook`` and its batch hooks may change."""

    def has_compiled_code(self) -> bool: ...

    def default_dtype(self) -> AbstractContextManager[object]:
        """Sets the default dtype that a step would."""

    def rounding(self, device: torch.device) -> float:
        """How far two ways to one gradient may end apart at the run's precision, relative to its size."""

    def prepare_loss(self, loss: Tensor, *, with_hooks: bool) -> Tensor:
        """Scale a loss for mixed precision. Only a process's first rank calls the user's hooks."""

    def backward(self, loss: Tensor, module: nn.Module, request: BackwardRequest) -> None: ...
