"""The group of a DDP job, on torch.distributed."""

import contextlib
import pickle
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_dpx.comm.group import SAVING, Group, check_tags, remedy_for
from lightning_dpx.errors import RankFailedError

T = TypeVar("T")
_HEADER = struct.Struct("<q")  # The length of a frame's message, negative for a rank's last words.
_INLINE_BYTES = 2**16  # Up to here, a CPU tensor travels with its tag.


class PeerLostError(RankFailedError):
    """A collective failed because another rank has gone. Supervision finds out which, and why."""

    def __init__(self, doing: str, last_words: str | None = None) -> None:
        super().__init__(f"{doing} {last_words or ''}".strip())
        self.doing = doing
        self.last_words = last_words


def _as_tensor(data: bytes | bytearray) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _Exchange:
    def __init__(self, tag: str, message: bytes, inbox: Tensor, work: dist.Work) -> None:
        self.tag = tag
        self.message = message
        self.inbox = inbox
        self.work = work
        self.values: list[Any] = []


class ProcessGroup(Group):
    """Host values travel over gloo on any accelerator, so that agreeing on them never waits for a GPU.

    Each exchange is one all-to-all of frames of a fixed size, which any two calls can safely be paired with. A longer
    message follows in a second round. On gloo, an all-to-all takes one trip where an all-reduce takes several.
    """

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.exchanges = 0
        self.waiting = False  # For the watchdog.
        self._world = weakref.ref(dist.group.WORLD)
        self._frame_bytes = max(1024, 2**14 // self.size)
        self._frames = dist.new_group(backend="gloo", timeout=timeout)
        self._bulk = dist.new_group(backend="gloo", timeout=timeout)
        self.tensors = self._bulk if device.type == "cpu" else dist.group.WORLD
        # Buckets leave at moments that differ by rank, so they must not queue with BatchNorm's exchanges.
        self.gradients = dist.new_group(timeout=timeout)
        self._open: deque[_Exchange] = deque()

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        self.broken |= self._world() is None or self._world() is not dist.group.WORLD  # The user has destroyed it.
        if self.broken:  # Lets code that runs after the others have gone, such as save_on_exception, finish alone.
            return lambda: [value] * self.size
        self.settle()
        exchange = self._post(tag, value)

        def wait() -> list[T]:
            self.settle()
            return exchange.values

        return wait

    def _send(self, length: int, message: bytes) -> tuple[Tensor, dist.Work]:
        frame = (_HEADER.pack(length) + message)[: self._frame_bytes].ljust(self._frame_bytes, b"\0")
        outbox = _as_tensor(frame * self.size)
        inbox = torch.empty_like(outbox)
        return inbox, dist.all_to_all_single(inbox, outbox, group=self._frames, async_op=True)

    def _post(self, tag: str, value: object) -> _Exchange:
        message = pickle.dumps((tag, value), protocol=pickle.HIGHEST_PROTOCOL)
        self._open.append(_Exchange(tag, message, *self._send(len(message), message)))
        return self._open[-1]

    def settle(self) -> None:
        while self._open:
            self._receive(self._open.popleft())

    def _receive(self, exchange: _Exchange) -> None:
        self.wait(exchange.work, exchange.tag)
        frames = exchange.inbox.numpy().reshape(self.size, -1)
        lengths = [_HEADER.unpack_from(frame.data)[0] for frame in frames]
        messages = [frame.data[_HEADER.size : _HEADER.size + abs(length)] for frame, length in zip(frames, lengths)]
        if min(lengths) < 0:
            self.broken = True
            last_words = bytes(messages[lengths.index(min(lengths))]).decode(errors="ignore")
            raise PeerLostError("Another rank failed.", last_words)
        if max(lengths) > self._frame_bytes - _HEADER.size:
            inbox = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu")
            outbox = _as_tensor(exchange.message * self.size)
            sent = [len(exchange.message)] * self.size
            self.wait(dist.all_to_all_single(inbox, outbox, lengths, sent, self._bulk, async_op=True), exchange.tag)
            messages = [part.numpy().data for part in inbox.split(lengths)]
        tags, values = zip(*map(pickle.loads, messages))
        self.exchanges += 1
        check_tags(tags)
        exchange.values = list(values)

    def wait(self, work: dist.Work | torch.futures.Future[Tensor], tag: str) -> None:
        self.waiting = True
        try:
            work.wait()
        except RuntimeError as error:
            self.broken = True
            hint = f" If that rank never made this call: {remedy_for([tag])}" if tag == SAVING else ""
            raise PeerLostError(f"Rank {self.rank} lost another rank (in: {tag}).{hint}") from error
        finally:
            self.waiting = False

    def _announce(self, tag: str, tensor: Tensor) -> None:
        """Compare tags before a tensor collective. On a GPU the host runs ahead, and checks them in ``settle``."""
        self._post(tag, None)
        if tensor.device.type == "cpu":
            self.settle()

    def _carrier(self, tensor: Tensor) -> dist.ProcessGroup | None:
        return self._bulk if tensor.device.type == "cpu" else self.tensors

    def all_gather(self, tag: str, tensor: Tensor) -> Tensor:
        if self.broken:
            return torch.stack([tensor] * self.size)
        tensor = tensor.contiguous()
        if tensor.device.type == "cpu" and 0 < tensor.nbytes <= _INLINE_BYTES:
            parts = self.exchange(tag, tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes())
            return _as_tensor(b"".join(parts)).view(tensor.dtype).view(self.size, *tensor.shape)
        self._announce(tag, tensor)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        self.wait(dist.all_gather(list(stacked.unbind()), tensor, self._carrier(tensor), async_op=True), tag)
        return stacked

    def reduce_scatter(self, tag: str, stacked: Tensor) -> Tensor:
        if stacked.device.type == "cpu" and stacked.nbytes <= _INLINE_BYTES:
            return self.all_gather(tag, stacked)[:, self.rank].sum(0)
        self._announce(tag, stacked)
        stacked = stacked.contiguous()
        rows = torch.empty_like(stacked)
        self.wait(dist.all_to_all_single(rows, stacked, group=self._carrier(stacked), async_op=True), tag)
        return rows.sum(0)

    def gather_to_first(self, tag: str, value: T) -> list[T]:
        """Like ``exchange`` for values too large to give to everyone: only rank 0 gets them."""
        self.barrier(tag)
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._bulk)
        return values

    def abandon(self, last_words: str, patience: float) -> None:
        """Tell the ranks that wait for this one that it will not come."""
        if self.broken:
            return
        self.broken = True
        message = last_words.encode()[: self._frame_bytes - _HEADER.size]
        with contextlib.suppress(RuntimeError):  # They may be gone already.
            _, work = self._send(-len(message), message)
            deadline = time.monotonic() + patience
            while not work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.01)

    def close(self) -> None:
        if not self.broken:  # Destroying a group waits for its collectives, which a failure may have left open.
            for group in (self._frames, self._bulk, self.gradients):
                with contextlib.suppress(ValueError):  # The user has destroyed all groups.
                    dist.destroy_process_group(group)
        self.broken = True
