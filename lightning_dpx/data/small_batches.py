"""Send small tensors from a worker inside its message.

torch hands each tensor over as shared memory, at the cost of a socket connection and a handshake: far more than
copying a few kilobytes of labels, masks or tokens.
"""

import io
import math
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

_MOST_BYTES = 2**15  # A message above the pipe's 64 KiB makes the worker wait for the reader.


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def _by_value(value: object, most_bytes: float) -> Any:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
        return NotImplemented
    plain = value.is_cpu and value.is_contiguous() and not (value.requires_grad or value.is_conj() or value.is_neg())
    if not (plain and 0 < value.nbytes <= most_bytes):
        return NotImplemented
    flat = value.as_strided((value.numel(),), (1,))
    return _rebuild, (bytearray(flat.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape))


class _Pickler(ForkingPickler):
    def reducer_override(self, value: object) -> Any:
        return _by_value(value, _MOST_BYTES)


class RowPickler(pickle.Pickler):
    """A pickler that writes only a tensor's own entries. torch would add all of the tensor of which it is a row."""

    def reducer_override(self, value: object) -> Any:
        return _by_value(value.contiguous() if type(value) is Tensor and not value.is_sparse else value, math.inf)


class _Parcel:
    """A pickled batch. It unpickles as the batch itself, so nothing in the main process ever sees it."""

    def __init__(self, batch: object) -> None:
        file = io.BytesIO()
        _Pickler(file).dump(batch)
        self._data = file.getvalue()

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self._data,)


def collate_for_sending(collate: Callable[..., object], samples: object) -> object:
    batch = collate(samples)
    return batch if get_worker_info() is None else _Parcel(batch)
