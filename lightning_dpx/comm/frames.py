"""Frames, which open every exchange among processes: vectors of one length, whatever the rank is doing.

So any two exchanges can be paired safely, and ranks that are out of step find that out.
"""

import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_dpx.comm.butterfly import Butterfly, Wait
from lightning_dpx.comm.packed_sums import EXACT, Vector

_INLINE_BYTES = 2**14  # For the messages of all ranks together.
_HEADER = 9  # Numbers, as `_pack` lists them.


def fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") % EXACT


class Frame(NamedTuple):
    """What one rank says at the start of an exchange."""

    doing: int = 0  # A fingerprint of the tag.
    message: bytes = b""
    sums: Sequence[float] = ()
    maxima: Sequence[float] = ()
    has_extras: bool = False  # The sums and maxima are not all that the rank has to say.
    is_early: bool = False  # The rank still waits for its GPU, and will come again.
    failed_rank: int = -1
    asks: bool = False  # The rank needs the others for a collective on shards, wherever they are.


class Answer(NamedTuple):
    """The frames of all ranks, reduced."""

    in_step: bool
    has_extras: bool
    is_early: bool
    failed_rank: int
    is_asked: bool
    messages: list[bytes] | None  # Each rank's, or one for all if they are alike. None if they did not fit.
    sums: Vector
    maxima: Vector


class Frames:
    """Packs frames into vectors, and all-reduces them."""

    def __init__(self, butterfly: Butterfly, rank: int, size: int) -> None:
        self.width = 64  # Room for so many sums, and as many maxima. All ranks raise it together.
        self._butterfly = butterfly
        self._rank = rank
        self._inline_numbers = _INLINE_BYTES // size // 8 if butterfly.is_one_trip else 0

    def start(self, frame: Frame, wait: Wait) -> Callable[[], Answer]:
        sums_start = _HEADER + self.width
        receive = self._butterfly.start(self._pack(frame), sums_start, self.width, wait)

        def answer() -> Answer:
            reduced, rows = receive()
            header = reduced[:_HEADER].tolist()
            doing, least_doing, said, least_said, length, has_extras, is_early, failed_rank, is_asked = header
            messages = None
            if said == -least_said:
                messages = [frame.message]
            elif length <= 8 * self._inline_numbers:
                messages = [row[len(reduced) :].tobytes() for row in rows]  # Pickle ignores the padding.
            return Answer(
                in_step=doing == -least_doing,
                has_extras=bool(has_extras),
                is_early=bool(is_early),
                failed_rank=int(failed_rank),
                is_asked=bool(is_asked),
                messages=messages,
                sums=reduced[sums_start:],
                maxima=reduced[_HEADER:sums_start],
            )

        return answer

    def _pack(self, frame: Frame) -> Vector:
        doing, message, sums, maxima, has_extras, is_early, failed_rank, asks = frame
        said = fingerprint(message) if len(message) <= _INLINE_BYTES else self._rank
        header = doing, -doing, said, -said, len(message), has_extras, is_early, failed_rank, asks
        sums_start = _HEADER + self.width
        message_start = sums_start + self.width
        vector = np.zeros(message_start + self._inline_numbers)
        struct.pack_into(f"{_HEADER + len(maxima)}d", vector.data, 0, *header, *maxima)
        struct.pack_into(f"{len(sums)}d", vector.data, 8 * sums_start, *sums)
        if 0 < len(message) <= 8 * self._inline_numbers:
            vector[message_start:].view(np.uint8)[: len(message)] = np.frombuffer(message, np.uint8)
        return vector
