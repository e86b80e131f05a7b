"""Let the ranks share the loading of a batch that each of them collates.

Each rank loads its own rows when the step asks for the batch, and sends them to all. So a collator sees every batch,
and a dataset is read at the same moments, as on one device.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass

from lightning_dpx.comm.group import Group
from lightning_dpx.data.slicing import cut
from lightning_dpx.data.small_batches import RowPickler
from lightning_dpx.seeding import host_states, set_host_states

MOST_BYTES = 2**30  # Of a global batch that is sent. A rank holds a few copies of it.


@dataclass
class Pool:
    """One loader's exchange of samples. ``is_open`` is alike on all ranks."""

    group: Group
    tag: str
    on_failure: Callable[[], None]
    is_open: bool = True

    def samples(self, size: int, load: Callable[[slice], list[object]]) -> list[object]:
        """All samples of a batch, with the global generators as its last sample has left them."""
        if not self.is_open:
            return load(slice(0, size))
        (own,) = cut(size, self.group.size, self.group.rank)
        samples = load(own.window) if own.rows else []
        has_last = own.rows and own.start + own.rows == size
        messages = self.group.exchange(self.tag, self._message(samples, host_states() if has_last else None))
        if not all(messages):
            self.is_open = False
            self.on_failure()
            return load(slice(0, size))
        pooled: list[object] = []
        for rank, message in enumerate(messages):
            theirs, states = (samples, None) if rank == self.group.rank else pickle.loads(message)
            pooled += theirs
            if states is not None:
                set_host_states(states)
        return pooled

    def _message(self, samples: list[object], states: object) -> bytes:
        """Empty for samples that cannot be sent."""
        file = io.BytesIO()
        try:
            RowPickler(file, pickle.HIGHEST_PROTOCOL).dump((samples, states))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
            return b""
        return file.getvalue() if file.tell() * self.group.size <= MOST_BYTES else b""
