"""Tell shards from one unsharded stream that every rank has shuffled in its own way."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from lightning_dpx.comm.group import Group
from lightning_dpx.errors import ConfigurationError, Notes

# Each rank keeps its smallest checksums. Those are the same random sample of the data on every rank.
_KEPT = 256
_CAUSE = (
    "The {name} stream looked sharded, but about {share:.0%} of the samples of ranks 0 and 1 are the same, so they "
    "count once for each rank. Every rank probably reads all of it, in an order from an unseeded shuffle. Seed the "
    'shuffle, split the stream by rank, or pass stream_is="whole". If the repeats are meant, pass stream_is="sharded".'
)


@dataclass
class OverlapWatch:
    """A comparison of the samples that ranks 0 and 1 read in a stream's first pass."""

    name: str
    group: Group
    notes: Notes
    _seen: Counter[int] = field(default_factory=Counter)

    def add(self, checksums: Iterable[int]) -> None:
        self._seen.update(checksums)
        if len(self._seen) > 2 * _KEPT:
            self._seen = Counter(dict(sorted(self._seen.items())[:_KEPT]))

    def check(self, batches: int, is_last: bool) -> None:
        """Compare, on all ranks after each batch. Early on it only warns, since shards may overlap by chance."""
        is_power_of_two = batches & (batches - 1) == 0
        if not (is_last or is_power_of_two):
            return
        own = self._seen if self.group.rank < 2 else Counter()
        first, second, *_ = self.group.exchange(f"comparing the {self.name} stream's shards", own)
        sample = sorted(first.keys() | second.keys())[:_KEPT]
        # The part of the samples that both ranks have. Those that also repeat within a rank say nothing.
        share = sum(first[checksum] == second[checksum] == 1 for checksum in sample) / (len(sample) or 1)
        message = _CAUSE.format(name=self.name, share=share)
        if is_last and share >= 0.7 and len(first) >= 4:
            raise ConfigurationError(message)
        if share >= 0.5 and len(first) >= 32:
            self.notes.warn(f"overlap {self.name}", message)
