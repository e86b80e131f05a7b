"""How a global batch is shared between devices."""

from dataclasses import dataclass
from typing import NamedTuple

from lightning_dpx.errors import ConfigurationError

MAX_MICRO_BATCHES = 65_536


class RowRange(NamedTuple):
    """Rows of a global batch that run in one forward.

    A range of no rows is a stand-in: its device runs the batch's first sample, which counts for nothing, in order to
    meet the other devices in every collective.
    """

    start: int
    rows: int

    @property
    def window(self) -> slice:
        return slice(self.start, self.start + self.rows) if self.rows else slice(0, 1)


def cut(batch_size: int, devices: int, device: int, micro_batch_size: int | None = None) -> list[RowRange]:
    """One device's row ranges.

    10 rows on 2 devices are [0:5] and [5:10]. In micro-batches of 4 they are [0:4], [4:8] and [8:10], whatever the
    device count, and the first device runs two of them.
    """
    if micro_batch_size and batch_size > MAX_MICRO_BATCHES * micro_batch_size:
        raise ConfigurationError(
            f"micro_batch_size={micro_batch_size} cuts a batch of {batch_size:,} into more micro-batches than the "
            f"limit of {MAX_MICRO_BATCHES:,}. Raise micro_batch_size, or lower the batch size."
        )
    unit = micro_batch_size or 1
    units, extra = divmod(-(-batch_size // unit), devices)
    start = (device * units + min(device, extra)) * unit
    stop = min(batch_size, start + (units + (device < extra)) * unit)
    if start >= stop:
        return [RowRange(batch_size, 0)]
    step = micro_batch_size or stop - start
    return [RowRange(row, min(step, stop - row)) for row in range(start, stop, step)]


@dataclass
class Layout:
    """The run's devices, those of them that this process drives, and the micro-batch size in force."""

    devices: int
    own: tuple[int, ...]
    micro_batch_size: int | None = None

    def row_ranges(self, batch_size: int, *, sharded: bool = False) -> list[list[RowRange]]:
        """The row ranges of each own device. A batch that the project has sharded is this device's already."""
        if sharded:
            return [cut(batch_size, 1, 0, self.micro_batch_size)]
        return [cut(batch_size, self.devices, device, self.micro_batch_size) for device in self.own]

    def is_dealt_here(self, batch_number: int) -> bool:
        """Whole batches go to the devices in turn."""
        return batch_number % self.devices in self.own

    def idle_devices(self, batch_size: int) -> range:
        return range(-(-batch_size // (self.micro_batch_size or 1)), self.devices)

    def slices(self, batch_size: int) -> tuple[int, ...]:
        """How many rows each device of the run gets."""
        cuts = (cut(batch_size, self.devices, device, self.micro_batch_size) for device in range(self.devices))
        return tuple(sum(row_range.rows for row_range in row_ranges) for row_ranges in cuts)
