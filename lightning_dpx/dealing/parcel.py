"""Bring what dealt batches have given to the first device of every rank."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_dpx.data.small_batches import RowPickler
from lightning_dpx.devices import to_device


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1, value.is_cpu


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, tensors: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(io.BytesIO(outline))
        self._tensors = tensors
        self._device = device

    def persistent_load(self, reference: tuple[int, bool]) -> Tensor:
        place, is_on_host = reference
        return self._tensors[place] if is_on_host else to_device(self._tensors[place], self._device)


def split(value: object) -> tuple[bytes, list[Tensor]]:
    """A value's outline, and its tensors where they are."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(value)
    return file.getvalue(), packer.tensors


def joined(outline: bytes, tensors: Sequence[Tensor], device: torch.device) -> Any:
    """Undo ``split``. Tensors that were on an accelerator go to ``device``."""
    return _Unpacker(outline, tensors, device).load()


def as_bytes(tensors: Sequence[Tensor]) -> bytes:
    """Tensors on the host, for ``pickle.loads``."""
    file = io.BytesIO()
    RowPickler(file, pickle.HIGHEST_PROTOCOL).dump(tensors)
    return file.getvalue()
