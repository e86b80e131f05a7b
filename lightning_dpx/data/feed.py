"""A feed stands between a user's loader and Lightning, and yields this process's part of each global batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_dpx.data.slicing import Layout, Span
from lightning_dpx.errors import ConfigurationError, Notes
from lightning_dpx.options import Options
from lightning_dpx.plan import Verdict
from lightning_dpx.seeding import derive_seed
from lightning_dpx.sync.group import Group


class Cursor(NamedTuple):
    """A place within an epoch. ``lap`` counts restarts of a loader that cycles beside a longer one."""

    lap: int = 0
    batches: int = 0
    samples: int | None = 0  # None: unknown, so go by batches.


class Piece(NamedTuple):
    """One collated slice or micro-batch. ``rows`` is 0 for a stand-in."""

    batch: Any
    start: int
    rows: int


@dataclass(slots=True)
class Load:
    """This process's part of one global batch."""

    pieces: list[list[Piece]]  # For each own device.
    size: int  # Of the global batch.
    cursor: Cursor = field(default_factory=Cursor)  # Just after this batch.
    checksum: int = 0  # Equal on ranks that sliced the same global batch.
    indices: Any = None
    recut: Callable[[], list[list[Piece]]] | None = None  # Collates again, at the micro-batch size now in force.
    micro_batch_size: int | None = None  # What `pieces` were cut at.


@dataclass(frozen=True, kw_only=True)
class Context:
    """What all feeds of a run share."""

    options: Options
    layout: Layout
    group: Group
    seed: int
    notes: Notes
    local_processes: int = 1
    on_gpu: bool = False
    tunes_workers: bool = True
    measured_workers: int | None = None  # The training loader's, which validation takes over.


def as_pieces(spans: list[list[Span]], batches: list[Any]) -> list[list[Piece]]:
    """Pair the spans of each device with their batches, which come in the same order."""
    remaining = iter(batches)
    return [[Piece(next(remaining), *span) for span in own] for own in spans]


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


class Feed(ABC):
    """Yields nothing until ``set_epoch``, because Lightning starts loaders before it knows where a run resumes."""

    verdict: Verdict = "sliced"
    reason = ""
    length: int | None = None
    global_batch: int | None = None

    def __init__(self, loader: Any, name: str, context: Context) -> None:
        self.loader, self.name, self.context = loader, name, context
        self.samples = length_of(self.dataset)
        self.workers: int = getattr(loader, "num_workers", 0)
        self.epoch: int | None = None
        self._next = Cursor()

    @property
    def trains(self) -> bool:
        return self.name.startswith("train")

    @property
    def dataset(self) -> Any:
        """Lightning's batch-size finder asks for it."""
        return getattr(self.loader, "dataset", None)

    @property
    def pins_memory(self) -> bool:
        wanted = self.context.options.pin_memory
        return self.context.on_gpu and (self.loader.pin_memory if wanted is None else wanted)

    @property
    def sampler(self) -> "Feed":
        """Lightning announces each epoch through ``loader.sampler.set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._next = epoch, Cursor()

    def seek(self, cursor: Cursor) -> None:
        """Start the next pass at ``cursor``."""
        self._next = cursor

    def batches_before(self, cursor: Cursor) -> int:
        """How many batches of today's size cover the samples before ``cursor``."""
        if cursor.samples is None or self.global_batch is None:
            return cursor.batches
        return -(-cursor.samples // self.global_batch)

    def replay(self, epochs: range) -> None:  # noqa: B027
        """Bring a sampler that keeps state of its own to where these epochs would have left it."""

    def close(self) -> None:  # noqa: B027
        """End worker processes."""

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError(f"The {self.name} loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[Load]:
        if self.epoch is not None:
            start, self._next = self._next, Cursor(lap=self._next.lap + 1)
            yield from self.read(start)

    @abstractmethod
    def read(self, start: Cursor) -> Iterator[Load]:
        """One pass over the loader."""

    def pass_seed(self, epoch: int | None, lap: int) -> int:
        return derive_seed(self.context.seed, self.name, epoch or 0, lap)

    def refusal(self, because: str) -> ConfigurationError:
        return ConfigurationError(
            f"The {self.name} loader ({type(self.loader).__name__}) cannot be split: {because}. Every device would "
            "run all of it. Use a DataLoader that does the batching, over a dataset of single samples. If each rank "
            "already gets its own data, use dpx_ddp with Trainer(use_distributed_sampler=False)."
        )
