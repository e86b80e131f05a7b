"""The base class of the loaders that take the place of the user's, and the batches that they yield."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from lightning_dpx.comm.group import Group
from lightning_dpx.data.bookmark import Bookmark
from lightning_dpx.data.lookahead import Lookahead, settings_of
from lightning_dpx.data.saved_place import LoaderRecord, SavedPlace, compare
from lightning_dpx.data.slicing import Layout, RowRange
from lightning_dpx.errors import ConfigurationError, IdleDevicesWarning, Notes
from lightning_dpx.options import Options
from lightning_dpx.plan import Verdict
from lightning_dpx.seeding import derive_seed
from lightning_dpx.view_choice import AlwaysSlices, ViewSelector

UserBatch: TypeAlias = Any  # Whatever the user's loader collates, or the user's step returns.
# How a process has got a batch: collated by slice, collated unsliced, or collated by some rank and then cut.
Form = Literal["sliced", "unsliced", "cut"]


class Cursor(NamedTuple):
    """A place within an epoch. ``lap`` counts restarts of a loader that cycles beside a longer one."""

    lap: int = 0
    batches: int = 0
    samples: int | None = 0  # None: unknown, so go by batches.


class MicroBatch(NamedTuple):
    """One collated slice or micro-batch. ``rows`` is 0 for a stand-in."""

    batch: UserBatch
    start: int
    rows: int


@dataclass(slots=True)
class GlobalBatch:
    """This process's part of one global batch."""

    micro_batches: list[list[MicroBatch]]  # For each own device.
    size: int  # Of the global batch.
    cursor: Cursor = field(default_factory=Cursor)  # Just after this batch.
    checksum: int = 0  # Equal on ranks that sliced the same global batch.
    indices: Any = None
    recut: Callable[[], list[list[MicroBatch]]] | None = None  # Collates again, at the micro-batch size now in force.
    micro_batch_size: int | None = None  # What `micro_batches` were cut at.
    bookmark: Bookmark | None = None  # Of a stream, just after this batch.
    is_dealt: bool = False  # It runs unsliced on one device. In the other processes it has no micro-batches.
    form: Form = "sliced"
    cuts: Sequence[tuple[int, int] | None] = ()  # Of a cut batch: for each tensor, the dimension and its length.
    collates_rows_alone: bool = False
    load: Callable[[list[RowRange]], list[UserBatch]] | None = None  # Loads and collates any of its rows again.
    idle_ranks: tuple[int, ...] | None = None  # Of sharded data: the ranks that have run out.

    def index_list(self) -> list[int]:
        if self.indices is None:
            return []
        return list(self.indices.tolist() if hasattr(self.indices, "tolist") else self.indices)


@dataclass(frozen=True, kw_only=True)
class Context:
    """The settings and parts of a run that all its sliced loaders share."""

    options: Options
    layout: Layout
    group: Group
    seed: int
    notes: Notes
    local_processes: int = 1
    on_gpu: bool = False
    view: ViewSelector = field(default_factory=AlwaysSlices)  # Of the loader's stage.
    tunes_workers: bool = True
    measured_workers: int | None = None  # The training loader's, which validation takes over.


def as_micro_batches(row_ranges: list[list[RowRange]], batches: list[UserBatch]) -> list[list[MicroBatch]]:
    """Pair the row ranges of each device with their batches, which come in the same order."""
    remaining = iter(batches)
    return [[MicroBatch(next(remaining), *row_range) for row_range in own] for own in row_ranges]


def load_unsliced(global_batch: GlobalBatch) -> None:
    """Load and collate all of a batch's rows in this process, if its loader can do that again."""
    if global_batch.load is not None:
        all_rows = [RowRange(0, global_batch.size)]
        global_batch.micro_batches = as_micro_batches([all_rows], global_batch.load(all_rows))
        global_batch.form = "unsliced"


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


class SlicedLoader(ABC):
    """The stand-in for a user's loader, which yields this process's part of each global batch.

    It yields nothing until ``set_epoch``, because Lightning starts loaders before it knows where a run resumes.
    """

    verdict: Verdict = "sliced"
    reason = ""
    length: int | None = None
    global_batch_size: int | None = None
    has_own_state = False
    own_seed: int | None = None  # Of the generators that the user has given the loader and its sampler.
    may_deal = False
    collates_rows_alone = False  # A slice, collated by itself, is sure to be those rows of the collated batch.
    unwraps = False  # For a step that fetches for itself: yield plain batches, and keep the latest one.
    last_batch: GlobalBatch | None = None

    def __init__(self, loader: Any, name: str, context: Context) -> None:
        self.loader = loader
        self.name = name
        self.context = context
        self.samples = length_of(self.dataset)
        self.workers: int = getattr(loader, "num_workers", 0)
        self.epoch: int | None = None
        self._next = Cursor()
        self._saved: SavedPlace | None = None

    @property
    def trains(self) -> bool:
        return self.name.startswith("train")

    @property
    def dataset(self) -> Any:
        """The user's dataset, which Lightning's batch-size finder asks for."""
        return getattr(self.loader, "dataset", None)

    @property
    def pins_memory(self) -> bool:
        wanted = self.context.options.pin_memory
        return self.context.on_gpu and (self.loader.pin_memory if wanted is None else wanted)

    @property
    def sampler(self) -> "SlicedLoader":
        """This loader itself, since Lightning announces each epoch through ``loader.sampler.set_epoch``."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._next = Cursor()

    def seek(self, cursor: Cursor) -> None:
        """Start the next pass at ``cursor``."""
        self._next = cursor

    def batches_before(self, cursor: Cursor) -> int:
        """How many batches of today's size lie wholly before ``cursor``."""
        if cursor.samples is None or self.global_batch_size is None:
            return cursor.batches
        return cursor.samples // self.global_batch_size

    @property
    def is_too_small_to_slice(self) -> bool:
        """Whether its batches would leave devices idle, and each runs in one forward."""
        size = self.global_batch_size
        micro = self.context.options.micro_batch_size
        if size is None or size >= self.context.layout.devices:
            return False
        return micro is None or size <= (1 if micro == "auto" else micro)

    @property
    def is_dealt(self) -> bool:
        return self.may_deal and self.verdict == "sliced" and self.is_too_small_to_slice

    @property
    def collates_unsliced(self) -> bool:
        """Whether batches are collated unsliced, as the global view needs unless a rank's rows can do alone."""
        context = self.context
        has_own_rows = self.collates_rows_alone and context.group.size > 1 and not self.is_too_small_to_slice
        return context.view.is_global and context.layout.devices > 1 and not has_own_rows

    def note_sharded(self, reason: str) -> None:
        self.verdict = "sharded"
        self.reason = reason
        self.context.view.report(f"the project shards the {self.name} loader itself")

    def say_if_devices_idle(self) -> None:
        context = self.context
        evaluates = self.name.startswith(("val", "test")) and not context.view.is_global
        if evaluates and self.verdict == "sliced" and self.is_too_small_to_slice and not self.may_deal:
            size = self.global_batch_size
            assert size
            devices = context.layout.devices
            context.notes.warn(
                f"idle {self.name}",
                f"The {self.name} loader's batch of {size} leaves {devices - size} of "
                f"{devices} devices idle. Pass deal_batches=True to give each device whole batches. Lists and counters "
                "that the step keeps by hand are then each rank's own.",
                IdleDevicesWarning,
            )

    @property
    def shards(self) -> int | None:
        if self.verdict == "undecided":
            return None
        return self.context.group.size if self.verdict == "sharded" else 1

    @property
    def can_reshard(self) -> bool:
        """Whether a number of samples marks the same place for any number of shards."""
        return False

    def record(self) -> LoaderRecord:
        return LoaderRecord(self.samples, self.global_batch_size, self.shards, seed=self.own_seed)

    def between_passes(self) -> Bookmark | None:
        """Where the next pass would start."""
        return None

    def saved_bookmark(self) -> Bookmark | None:
        return None

    def has_other_batch_size(self, record: LoaderRecord) -> bool:
        is_comparable = self.verdict != "undecided" or record.shards == 1
        return is_comparable and record.global_batch != self.global_batch_size

    def resume(self, saved: SavedPlace) -> None:
        self._saved = saved
        self.own_seed = saved.record.seed  # Like the run's seed, it is the checkpoint's.
        self.compare_with_checkpoint()

    def compare_with_checkpoint(self) -> None:
        if self._saved is not None and self.verdict != "undecided":
            compare(
                self.name, self._saved, self.record(), self.context.layout.devices, self.can_reshard, self.context.notes
            )

    def replay(self, epochs: range) -> None:  # noqa: B027
        """Bring a sampler that keeps state of its own to where these epochs would have left it."""

    def close(self) -> None:  # noqa: B027
        """End worker processes."""

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError(f"The {self.name} loader has no length.")
        return self.length

    def __iter__(self) -> Iterator[GlobalBatch | UserBatch]:
        if self.epoch is None:
            return
        start = self._next
        self._next = Cursor(lap=self._next.lap + 1)
        settings = [] if self.workers else list(settings_of(self.loader).values())
        self._pass = Lookahead(self.read(start), settings, load_unsliced)
        for global_batch in self._pass:
            global_batch.collates_rows_alone = self.collates_rows_alone
            if self.unwraps:
                self.last_batch = global_batch
            yield global_batch.micro_batches[0][0].batch if self.unwraps else global_batch

    def following(self, batch: GlobalBatch, count: int) -> list[GlobalBatch]:
        """Load the batches that come after the one under way. The pass still yields them."""
        return self._pass.after(batch, count)

    @abstractmethod
    def read(self, start: Cursor) -> Iterator[GlobalBatch]:
        """One pass over the loader."""

    def pass_seed(self, epoch: int | None, lap: int) -> int:
        own = () if self.own_seed is None else (self.own_seed,)
        return derive_seed(self.context.seed, self.name, epoch or 0, lap, *own)

    def refusal(self, because: str) -> ConfigurationError:
        message = (
            f"The {self.name} loader ({type(self.loader).__name__}) cannot be split: {because}. Every device would "
            "run all of it. Use a DataLoader that does the batching, over a dataset of single samples. If each rank "
            "already gets its own data, use dpx_ddp with Trainer(use_distributed_sampler=False)."
        )
        if self.name.startswith(("val", "test")):
            message += " Or pass deal_batches=True, which gives each device whole batches."
        return ConfigurationError(message)
