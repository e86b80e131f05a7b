"""Notice that a dataset or a collator has changed since the workers that the strategy added have copied it.

A replaced value shows by its identity, and a write to a tensor by its version. Other writes leave no trace, so arrays,
data frames and long containers are checksummed. That is done for each batch as far as a budget reaches. The rest is
read at intervals, and if it has changed after unchecked batches were used, the run is refused.
"""

import dataclasses
import pickle
import zlib
from collections import deque
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_dpx.data.holdings import MOST_ITEMS, PLAIN, Held, Holdings
from lightning_dpx.errors import ConfigurationError, Notes

_BUDGET = 2**20  # Bytes to checksum for each batch, which take about half a millisecond.
# What other work costs, in bytes that could be checksummed in the same time.
_OBJECT_COST = 4096
_PICKLED_BYTE_COST = 16


class _Checksum(pickle.Pickler):
    """The checksum of one value's contents, and the cost of taking it. The pickler only serves to walk containers."""

    def __init__(self, held: Held) -> None:
        super().__init__(SimpleNamespace(write=self._add))
        self.fast = True  # Without a memo, equal values give equal bytes.
        self.held = held
        self.crc = self.cost = 0
        with suppress(ValueError, RecursionError):  # A container holds itself.
            self.dump(held.value)

    @property
    def is_stale(self) -> bool:
        return _Checksum(self.held).crc != self.crc

    def _add(self, data: bytes) -> None:
        self.crc = zlib.crc32(data, self.crc)
        self.cost += _PICKLED_BYTE_COST * len(data)

    def reducer_override(self, value: Any) -> Any:
        """Called for all but Python's plain values and containers."""
        if value is tuple:  # From the line below.
            return NotImplemented
        self.cost += _OBJECT_COST
        return tuple, (self._contents(value),)

    def _contents(self, value: Any) -> list[object]:
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_shared():
            with suppress(BufferError, RuntimeError):  # NumPy lacks its dtype.
                value = np.from_dlpack(value.detach())
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.hasobject:
                return [value.tolist()]
            self.cost += value.nbytes
            return [zlib.crc32(np.asarray(value).ravel("K").view(np.uint8).data)]
        if hasattr(type(value), "iloc"):  # pandas
            return [column for _, column in value.items()] if value.ndim > 1 else [value.to_numpy()]
        if isinstance(value, dict | list | tuple | deque):
            return list(dict.items(value) if isinstance(value, dict) else value)
        if dataclasses.is_dataclass(type(value)):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        parts = [each if type(each) in PLAIN else id(each) for each in getattr(value, "__dict__", {}).values()]
        with suppress(TypeError):
            return [hash(value), parts]  # By value where it can be: pandas makes its timestamps anew each time.
        return [id(value), parts]


def _can_change_unseen(value: Any) -> bool:
    """Whether a value needs a checksum. Mapped files and shared memory do not: workers have no copy of them."""
    if type(value) is np.ndarray:
        owner: object = value
        while isinstance(owner, np.ndarray):
            owner = owner.base
        is_private = not owner.is_shared() if isinstance(owner, torch.Tensor) else isinstance(owner, bytes | None)
        return value.flags.writeable and (is_private or value.nbytes <= _BUDGET // 4)
    if issubclass(type(value), dict | list | tuple | deque):
        return len(value) > MOST_ITEMS  # The items of a short one are held values themselves.
    return type(value) in (torch.Tensor, set, bytearray) or hasattr(type(value), "iloc")


class ChangeWatch:
    """A watch on a loader's data for one pass, which tells for each batch whether the workers' copy was current."""

    def __init__(self, loader: Any, name: str, notes: Notes, *, first: int, last: int | None) -> None:
        """``first`` and ``last`` are the numbers of the pass's batches."""
        self._first = first
        self._last = last
        self._loader = loader
        self._name = name
        self._notes = notes
        self._has_changed = False
        self._unchecked = 0  # Batches that were used since the large values were last read.
        self.take_snapshot()

    def take_snapshot(self) -> None:
        """Take the data as it is now for what the workers have."""
        self._holdings = Holdings.of_loader(self._loader)
        values = {id(held.value): held for held in reversed(self._holdings.found)}.values()
        tensors = (held.value for held in values if type(held.value) in (torch.Tensor, torch.nn.Parameter))
        self._versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
        self._small: list[_Checksum] = []
        self._large: list[_Checksum] = []
        checksums = (_Checksum(held) for held in values if _can_change_unseen(held.value))
        cost = 0
        for checksum in sorted(checksums, key=lambda each: each.cost):
            cost += checksum.cost
            (self._small if cost <= _BUDGET else self._large).append(checksum)
        self._interval = cost // _BUDGET

    def is_batch_stale(self, number: int) -> bool:
        """Call it when a batch is asked for. The second gets a full check, to find data that every step writes to."""
        if number == self._first:  # The snapshot has just been taken.
            return False
        return self.has_changed(fully=number in (self._first + 1, self._last) or self._unchecked >= self._interval)

    def has_changed(self, *, fully: bool) -> bool:
        """Whether the data has changed since the snapshot. ``fully`` reads the large values too."""
        if self._has_changed:
            return True
        is_written = any(tensor._version != version for tensor, version in self._versions)
        self._has_changed = is_written or self._holdings.is_stale or any(each.is_stale for each in self._small)
        if fully and not self._has_changed and (path := self._changed_large_value()):
            if self._unchecked:
                raise ConfigurationError(self._stale_batches_message(path, "within an epoch"))
            self._has_changed = True
        self._unchecked = 0 if fully or self._has_changed else self._unchecked + 1
        if self._has_changed:
            self._notes.warn(
                f"stale workers {self._name}",
                f"The {self._name} dataset or its collator changes within an epoch, which the workers that the "
                "strategy has added cannot see. Such batches are loaded again without them. The result is the same, "
                "but it comes sooner with the option num_workers=0.",
            )
        return self._has_changed

    def close(self) -> None:
        """Check a pass that was cut short. A change may have come after its last batch, so this only warns."""
        if self._unchecked and (path := self._changed_large_value()):
            self._notes.warn(f"late change {self._name}", self._stale_batches_message(path, "near an epoch's end"))
        self._unchecked = 0

    def _changed_large_value(self) -> str | None:
        return next((each.held.path for each in self._large if each.is_stale), None)

    def _stale_batches_message(self, path: str, when: str) -> str:
        return (
            f"The {self._name} loader's {path} was written to {when}. The workers that the strategy has added cannot "
            f"see that, and it is too large to check for each batch, so up to {self._unchecked} batches may have had "
            "its old values. Assign a new value in place of writing into it, or pass the option num_workers=0."
        )
