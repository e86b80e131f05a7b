"""Decide what becomes of each loader, and refuse data that cannot give the same run."""

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_dpx.data.agreement import check_same_data, check_same_lengths
from lightning_dpx.data.generators import own_seed
from lightning_dpx.data.indexed import IndexedLoader
from lightning_dpx.data.lockstep import agree_on_length
from lightning_dpx.data.order import Order, sampler_parts
from lightning_dpx.data.probing import open_file, probe
from lightning_dpx.data.sliced_loader import Context, SlicedLoader
from lightning_dpx.data.streams import libraries
from lightning_dpx.data.streams.batches import BatchStream
from lightning_dpx.data.streams.samples import SampleStream
from lightning_dpx.data.tuning import search_workers
from lightning_dpx.errors import ConfigurationError
from lightning_dpx.plan import LoaderPlan, Verdict
from lightning_dpx.seeding import derive_seed


def slice_loader(loader: object, name: str, context: Context, *, opted_out: bool, declared: int | None) -> SlicedLoader:
    """Build the sliced loader for one of the user's. All ranks call this together.

    ``opted_out`` is ``use_distributed_sampler=False``, and ``declared`` is a batch size that the project has divided.
    """
    sliced: SlicedLoader
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        sliced = _indexed_loader(loader, name, context, opted_out, declared)
    else:
        sliced = _stream_loader(loader, name, context, opted_out, declared)
    sliced.own_seed = context.group.broadcast(f"setting up the {name} loader", _own_seed(loader))
    if sliced.verdict != "sliced":
        agree_on_length(sliced)
    elif not isinstance(sliced, IndexedLoader):
        check_same_lengths(sliced)
    if sliced.trains and sliced.length == 0:
        context.notes.warn(
            f"empty {name}",
            f"The {name} loader has 0 batches, so nothing is trained: its dataset has {sliced.samples or 0} samples "
            f"on rank {context.group.rank} and the global batch is {sliced.global_batch_size}. Check that the dataset "
            "is not empty on any rank, and that drop_last=True does not drop its only batch.",
        )
    _note_limits(sliced)
    return sliced


def own_batch_size(loader: object) -> int | None:
    """The batch size that a loader was built with, wherever it keeps it."""
    for holder in (loader, getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
        if isinstance(size := getattr(holder, "batch_size", None), int):
            return size
    return None


def _own_seed(loader: object) -> int | None:
    """One number for the seeds of a loader's ``generator`` and of those in its sampler."""
    if not isinstance(loader, DataLoader):
        return None
    parts = [loader.generator, *sampler_parts([loader.sampler, loader.batch_sampler])]
    seeds = {seed for seed in map(own_seed, parts) if seed is not None}
    return derive_seed(*sorted(seeds)) if seeds else None


def _growth(loader: object, context: Context, declared: int | None) -> tuple[int, int | None, str]:
    """How a loader's batches grow into global ones: the factor, the declared size if that applies, and why."""
    devices = context.layout.devices
    processes = context.group.size
    if declared and processes > 1 and own_batch_size(loader) == declared // processes:
        return processes, declared, f"the project divided its batch_size of {declared} by {processes}"
    if context.options.batch_size_is == "per_device":
        return devices, None, "batch size is per device"
    return 1, None, ""


def _indexed_loader(
    loader: DataLoader, name: str, context: Context, opted_out: bool, declared: int | None
) -> SlicedLoader:
    keep_last = name.startswith("predict")  # As in Lightning, a prediction is never dropped.
    order = Order(loader, keep_last=keep_last)
    distributed = any(isinstance(part, DistributedSampler) for part in order.parts)
    if context.group.size > 1 and (distributed or opted_out):
        sliced = IndexedLoader(loader, name, context, order, sharded=True)
        sliced.note_sharded("it has a DistributedSampler" if distributed else "use_distributed_sampler=False")
    else:
        times, batch_size, reason = _growth(loader, context, declared)
        order = Order(loader, times=times, batch_size=batch_size, keep_last=keep_last)
        sliced = IndexedLoader(loader, name, context, order, sharded=False)
        sliced.reason = reason
        check_same_data(sliced)
    if context.options.num_workers == "auto":
        if context.measured_workers is not None:
            sliced.workers = min(context.measured_workers, sliced.length or context.measured_workers)
        else:
            sliced.workers = search_workers(sliced).workers if context.tunes_workers else 0
    elif context.options.num_workers is not None:
        sliced.workers = context.options.num_workers
    adds_workers = sliced.workers and not loader.num_workers and sliced.length != 0
    mine = sliced.workers, _why_no_workers(loader) if adds_workers else None
    counts, reasons = zip(*context.group.exchange(f"setting up the {name} loader", mine))
    if obstacle := next(filter(None, reasons), None):
        sliced.workers = 0
        context.notes.add(f"no workers {name}", f"No workers are added to the {name} loader, because {obstacle}.")
    sliced.loads_ahead = any(counts) and not obstacle
    return sliced


def _why_no_workers(loader: DataLoader) -> str | None:
    """What would make workers give other samples than this process does."""
    if path := open_file(loader):
        return f"they would share the position of the open file {path}"
    if (found := probe(loader)) is None:
        return "loading fails in a worker"
    return f"loading changes {found.own_state[0]}, of which each would have its own" if found.own_state else None


def _stream_loader(loader: object, name: str, context: Context, opted_out: bool, declared: int | None) -> SlicedLoader:
    times, batch_size, _ = _growth(loader, context, declared)
    sliced: BatchStream | SampleStream
    if isinstance(loader, DataLoader) and loader.batch_size and libraries.passes_batches_on(loader):
        global_batch = batch_size or loader.batch_size * times
        sliced = SampleStream(loader, name, context, global_batch, is_divided=batch_size is not None)
    else:
        sliced = BatchStream(loader, name, context, is_divided=batch_size is not None)
    sliced.declare(*_stream_verdict(sliced, opted_out))
    return sliced


def _stream_verdict(sliced: SlicedLoader, opted_out: bool) -> tuple[Verdict, str]:
    stream_is = sliced.context.options.stream_is
    is_alone = sliced.context.group.size == 1
    if not is_alone and _is_sharded_by_litdata(sliced):
        return "sharded", "LitData splits it by rank"
    if is_alone or stream_is == "whole":
        return "sliced", "an unsharded stream"
    if stream_is == "sharded":
        return "sharded", 'stream_is="sharded"'
    if opted_out:
        return "sharded", "use_distributed_sampler=False"
    return "undecided", "its first items will tell whether it is sharded"


def _is_sharded_by_litdata(sliced: SlicedLoader) -> bool:
    group = sliced.context.group
    shards = group.exchange(f"setting up the {sliced.name} loader", libraries.litdata_shards(sliced.dataset))
    if all(own <= {(0, 1)} for own in shards):
        return False
    if all(own == {(rank, group.size)} for rank, own in enumerate(shards)):
        return True
    raise ConfigurationError(
        f"The {sliced.name} LitData dataset was made before the ranks were connected, and takes them for (rank, world "
        f"size) {[sorted(own) for own in shards[:4]]}. Part of the data would never be read. Make it in setup() or in "
        "the dataloader hook."
    )


def _note_limits(sliced: SlicedLoader) -> None:
    if sliced.context.layout.devices > 1 and sliced.verdict == "sharded":
        sliced.context.notes.add(
            f"sharded {sliced.name}",
            f"The project shards the {sliced.name} loader itself, so its batches, and any padding, depend on the "
            "device count.",
        )


def describe(sliced: SlicedLoader) -> LoaderPlan:
    """A loader's entry in the plan."""
    context = sliced.context
    size = sliced.global_batch_size
    micro = context.layout.micro_batch_size
    slices: tuple[int, ...] = ()
    if size:
        devices = context.layout.devices
        if sliced.is_dealt:
            slices = (size,)
        elif sliced.verdict == "sharded":
            slices = (size // devices,) * devices
        else:
            slices = context.layout.slices(size)
    unmeasured = (
        context.options.num_workers == "auto" and not context.tunes_workers and isinstance(sliced, IndexedLoader)
    )
    return LoaderPlan(
        name=sliced.name,
        verdict="dealt" if sliced.is_dealt else sliced.verdict,
        reason=sliced.reason,
        samples=sliced.samples,
        batches=sliced.length,
        global_batch=size,
        slices=slices,
        micro_batches=sum(-(-rows // micro) for rows in slices) if micro and size else None,
        num_workers="auto" if unmeasured else sliced.workers,
    )
