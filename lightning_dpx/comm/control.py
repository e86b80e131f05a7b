"""The host's side of a DDP job's group: values and packed sums travel over gloo, and never wait for a GPU."""

import contextlib
import pickle
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from lightning_dpx.comm.butterfly import Butterfly
from lightning_dpx.comm.frames import Answer, Frame, Frames, fingerprint
from lightning_dpx.comm.group import SAVING, Group, check_tags, remedy_for
from lightning_dpx.comm.packed_sums import PackedSums, VectorLayout
from lightning_dpx.errors import RankFailedError

T = TypeVar("T")
_MOST_KEYS = 1024  # A layout that has gathered more is begun anew at its next change.
_GPU_PATIENCE = 1.0
_POLLING_SECONDS = 0.005
_PROBE = 0x647078  # A tag that nobody sends with.
_LOST_PEER = re.compile(r"gloo.*([Cc]onnection|Broken pipe|Socket .*closed)|NCCL.*remote process exited", re.DOTALL)
# Freeing a gloo group waits for its collectives, which a failure may leave open. So only `close` lets go of one.
_left_open: list[Frames] = []


class PeerLostError(RankFailedError):
    """A collective failed because another rank has gone. Supervision finds out which, and why."""

    def __init__(self, doing: str, known_cause: str | None = None) -> None:
        super().__init__(doing)
        self.doing = doing
        self.known_cause = known_cause


class ControlGroup(Group):
    """Exchanges values and packed sums between processes, on the host.

    Packed sums take one frame while their keys stay, and so does a value that the ranks have alike.
    Other values are sent along with the frame among a few ranks, and else follow it.
    """

    def __init__(self, store: dist.Store, timeout: timedelta, *, polls: bool = False) -> None:
        """``polls`` is for ranks that compute on the CPU. On a GPU, a wait only tells the stream to wait."""
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.exchanges = 0
        self._waiters = 0
        self._polling_seconds = _POLLING_SECONDS * polls
        self._world = weakref.ref(dist.group.WORLD)
        self._frames = Frames(Butterfly(store, self.rank, self.size, timeout), self.rank, self.size)
        _left_open.append(self._frames)
        self._bulk: Any = dist.new_group(backend="gloo", timeout=timeout)  # For large values.
        self._own: Any = dist.new_group(timeout=timeout)  # Of the job's backend, for gradients and GPU tensors.
        self._layouts: defaultdict[str, VectorLayout] = defaultdict(VectorLayout)
        self._unchecked: list[str] = []  # The tags of GPU collectives since the last frame.
        self._finish_open: Callable[[], object] | None = None

    # Values

    def start(self, tag: str, value: T) -> Callable[[], list[T]]:
        if self._is_alone():
            return lambda: [value] * self.size
        message = pickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL)

        def finish(answer: Answer) -> list[T]:
            values = list(map(pickle.loads, answer.messages or self._gather(tag, message)))
            return values * self.size if len(values) == 1 else values

        return self._open(tag, Frame(message=message), finish)

    def broadcast(self, tag: str, value: T, source: int = 0) -> T:
        if self._is_alone():
            return value
        message = pickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL) if self.rank == source else b""
        messages = self._meet(tag, Frame(message=message)).messages
        if messages is not None:
            return pickle.loads(messages[source])
        holder = [message]
        with self.waiting(tag):
            dist.broadcast_object_list(holder, source, self._bulk)
        return pickle.loads(holder[0])

    def gather_to_first(self, tag: str, value: T) -> list[T]:
        if self._is_alone():
            return [value] if self.rank == 0 else []
        self.barrier(tag)
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with self.waiting(tag):
            dist.gather_object(value, values or None, dst=0, group=self._bulk)
        return values

    def all_to_all(self, tag: str, messages: Sequence[bytes]) -> list[bytes]:
        sent = list(map(len, messages))
        expected = [theirs[self.rank] for theirs in self.exchange(tag, sent)]
        outbox = torch.from_numpy(np.frombuffer(bytearray().join(messages), np.uint8))
        inbox = outbox.new_empty(sum(expected))
        with self.waiting(tag):
            dist.all_to_all_single(inbox, outbox, expected, sent, self._bulk)
        return [part.numpy().tobytes() for part in inbox.split(expected)]

    def _gather(self, tag: str, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.waiting(tag):
            dist.all_gather_object(values, value, self._bulk)
        return values

    # Requests

    def ask(self, tag: str, request: T) -> list[T | None]:
        """Make a request, which a rank in any other exchange answers with ``serve``. Returns those of all ranks."""
        if self._finish_open is not None:
            self._finish_open()
        in_step = self._meet(tag, Frame(asks=True)).in_step
        return [request] * self.size if in_step else self._gather(tag, request)

    # Packed sums

    def start_reduction(self, tag: str, packed: PackedSums) -> Callable[[], PackedSums]:
        if self._is_alone():
            return lambda: packed
        layout = self._layouts[tag]
        if layout.lacks(packed):
            return self._open(tag, Frame(has_extras=True), lambda _: self._reduce_with_extras(tag, packed, None))

        def finish(answer: Answer) -> PackedSums:
            if answer.has_extras:
                return self._reduce_with_extras(tag, packed, answer)
            return layout.unpack(answer.sums, answer.maxima)

        sums, maxima = layout.pack(packed)
        return self._open(tag, Frame(sums=sums, maxima=maxima, has_extras=bool(packed.extras)), finish)

    def _reduce_with_extras(self, tag: str, packed: PackedSums, answer: Answer | None) -> PackedSums:
        """Finish a reduction in which some rank has extras or new keys. New keys make the first answer useless."""
        layout = self._layouts[tag]
        columns, extras = zip(*self.exchange(tag, (layout.lacks(packed), packed.extras)))
        if answer is None or any(columns):
            if len(layout) > _MOST_KEYS:
                layout = self._layouts[tag] = VectorLayout()
                columns = tuple(self.exchange(tag, layout.lacks(packed)))
            for own in columns:
                layout.extend(own)
            sums, maxima = layout.pack(packed)
            self._frames.width = max(self._frames.width, len(sums), len(maxima))
            answer = self._meet(tag, Frame(sums=sums, maxima=maxima))
        total = layout.unpack(answer.sums, answer.maxima)
        total.extras = [extra for own in extras for extra in own]
        return total

    # Frames

    def _is_alone(self) -> bool:
        """Whether the others have gone. Code such as save_on_exception then finishes without them."""
        if self.before_next_exchange is not None:
            self.before_next_exchange()
        if self._finish_open is not None and not self.broken:
            self._finish_open()
        self.broken |= self._world() is None or self._world() is not dist.group.WORLD  # The user has destroyed it.
        return self.broken

    def _open(self, tag: str, frame: Frame, finish: Callable[[Answer], T]) -> Callable[[], T]:
        """Send a frame now. Its exchange ends when the result is asked for, or else before the next one begins."""
        receive = self._post(tag, frame)

        @cache
        def result() -> T:
            self._finish_open = None
            return finish(receive())

        self._finish_open = result
        return result

    def _meet(self, tag: str, frame: Frame) -> Answer:
        return self._post(tag, frame)()

    def _post(self, tag: str, frame: Frame) -> Callable[[], Answer]:
        tags = [*self._unchecked, tag]
        frame = frame._replace(doing=fingerprint("\n".join(tags).encode()))
        send = partial(self._frames.start, frame, partial(self.wait, tag=tag))
        first = send()

        def receive() -> Answer:
            with self.waiting(tag):
                answer = self._checked(first(), frame, tags)
                while (answer.is_early or answer.is_asked) and not (frame.is_early or frame.asks):
                    answer = self._checked(send()(), frame, tags)
            if not answer.is_early:
                del self._unchecked[: len(tags) - 1]
                self.exchanges += 1
            return answer

        return receive

    def _checked(self, answer: Answer, frame: Frame, tags: list[str]) -> Answer:
        if answer.failed_rank >= 0:
            self.broken = True
            raise PeerLostError("Another rank failed.", f"rank {answer.failed_rank} failed")
        if answer.is_asked:
            assert self.serve is not None
            if not frame.asks:
                self.serve(self._gather(tags[-1], None))
        elif not answer.in_step:
            self._unchecked = []
            for by_rank in zip(*self._gather(tags[-1], tags)):
                check_tags(by_rank)
        return answer

    # Waiting

    def wait_for_gpu(self, tag: str, event: torch.cuda.Event) -> None:
        """Wait, and ask after the other ranks meanwhile: a GPU stands for ever in a collective that one lacks."""
        patient_until = time.monotonic() + _GPU_PATIENCE
        while not event.query():
            time.sleep(0)
            if time.monotonic() > patient_until and not self._is_alone():
                self._meet(tag, Frame(is_early=True))
                patient_until = time.monotonic() + _GPU_PATIENCE
        event.synchronize()

    def wait(self, work: Any, tag: str) -> None:
        """Wait for a collective. A CPU polls at first, since a core that has gone idle is slow to resume."""
        polls_until = time.monotonic() + self._polling_seconds
        while time.monotonic() < polls_until and not work.is_completed():
            time.sleep(0)
        with self.waiting(tag):
            work.wait()

    @contextlib.contextmanager
    def waiting(self, tag: str) -> Iterator[None]:
        """Mark a block that waits for other ranks. Only a lost connection in it counts as another rank's failure."""
        self._waiters += 1
        try:
            yield
        except RuntimeError as error:
            if not is_connection_error(error):
                raise
            self.broken = True
            hint = f" If that rank never made this call: {remedy_for([tag])}" if tag == SAVING else ""
            raise PeerLostError(f"Rank {self.rank} lost another rank (in: {tag}).{hint}") from error
        finally:
            self._waiters -= 1

    # For supervision, whose thread may call the first

    def is_gone(self, rank: int) -> bool:
        """Whether a rank's connection is closed, in which case gloo refuses to expect a message from it."""
        try:
            if rank != self.rank:
                self._bulk.recv([torch.empty(1, device="cpu")], rank, _PROBE)
        except RuntimeError:
            return True
        return False

    def abandon(self, patience: float) -> None:
        """Tell the ranks that wait for this one that it will not come."""
        if self.broken:
            return
        self.broken = True
        deadline = time.monotonic() + patience

        def wait(work: dist.Work) -> None:
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(0.01)

        with contextlib.suppress(RuntimeError, TimeoutError):  # They may be gone already, or elsewhere.
            self._frames.start(Frame(failed_rank=self.rank), wait)()

    def close(self) -> None:
        if not self.broken:
            _left_open.remove(self._frames)
            for group in (self._bulk, self._own):
                with contextlib.suppress(ValueError):  # The user has destroyed all groups.
                    dist.destroy_process_group(group)
            del self._frames, self._bulk, self._own
        self.broken = True


def is_connection_error(error: BaseException) -> bool:
    """Whether a collective has lost its peer, in gloo's words or in NCCL's."""
    return isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) is not None
