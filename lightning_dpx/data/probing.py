"""Learn how a dataset behaves by loading from its copy in a short-lived worker. The original stays as it is."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils._pytree import keystr, tree_leaves_with_path
from torch.utils.data import DataLoader, SequentialSampler

from lightning_dpx.data.fingerprint import content_checksum, sparse_checksum, thinned
from lightning_dpx.data.holdings import MOST_ITEMS, PLAIN, Holdings
from lightning_dpx.data.loader_copy import copy_loader, request_loader
from lightning_dpx.data.order import Order
from lightning_dpx.data.sample_seeds import Proxy, SampleRequest
from lightning_dpx.data.sliced_loader import Cursor

T = TypeVar("T")

_PLACES = 4  # In the epoch, at which a probe loads.
_ROWS = 4  # At each.
_TIME_LIMIT = 300  # Seconds. A dataset that does not survive a fork may hang in its worker.


class _Calling(Proxy):
    def __getitem__(self, index: int) -> list[object]:
        return [self._function()]


def in_worker(loader: DataLoader, function: Callable[[], T]) -> T:
    """Call a function in a new worker of this loader, after its ``worker_init_fn``."""
    dataset: Any = _Calling(loader.dataset, _function=function)
    single = DataLoader(dataset, None, sampler=[0], worker_init_fn=loader.worker_init_fn)
    vars(single).update(num_workers=1, timeout=_TIME_LIMIT)
    single.multiprocessing_context = loader.multiprocessing_context
    ((result,),) = copy_loader(single, list, num_workers=1)
    return result


def _summary(value: Any) -> object:
    """A small value that is equal for equal values, in any process. Of large ones it reads an even spread."""
    kind = type(value)
    if kind in PLAIN or issubclass(kind, np.generic) or kind.__module__ in ("itertools", "pathlib"):
        return repr(value)
    if issubclass(kind, np.ndarray) or (kind is torch.Tensor and value.layout == torch.strided):
        return value.shape, sparse_checksum(_spread(value) if value.ndim else value)
    if hasattr(kind, "iloc"):  # pandas
        return len(value), content_checksum(_spread(value.iloc, len(value)).to_numpy())
    if kind in (list, tuple):  # The items of a short one have summaries of their own.
        return len(value), sparse_checksum(_spread(value)) if len(value) > MOST_ITEMS else None
    if issubclass(kind, dict):
        return len(value), content_checksum([key for key in islice(value, MOST_ITEMS) if type(key) in PLAIN])
    return None


def _spread(rows: Any, count: int | None = None) -> Any:
    return rows[:: max(1, (len(rows) if count is None else count) // MOST_ITEMS)]


def summaries(holdings: Holdings, *, with_transforms: bool = True) -> dict[str, object]:
    """A small value for each path, to compare with another moment's or another rank's."""
    return {held.path: _summary(held.value) for held in holdings.found if with_transforms or not held.in_transform}


def open_file(loader: DataLoader) -> str | None:
    """The path to a file that is open for reading, whose position forked workers would share."""
    for path, file, *_ in Holdings.of_loader(loader).found:
        is_file = type(file) in (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
        if is_file and not file.closed and file.readable():
            return path
    return None


@dataclass(frozen=True)
class Probe:
    """The result of loading the same few samples twice, with the same seeds."""

    values: list[Any]  # Of the first load: some entries of each array, or else one checksum.
    repeats: bool
    own_state: list[str]  # Paths of what went on changing. Caches, and a transform's latest parameters, do not.

    @property
    def state_in_samples(self) -> list[str]:
        """The dataset's own state, if its samples may depend on that."""
        return [] if self.repeats else [path for path in self.own_state if not path.startswith("collate_fn")]


def probe(loader: DataLoader) -> Probe | None:
    """Load a few samples twice in a worker. None if the dataset does not work there."""
    try:
        return in_worker(loader, partial(_probe, loader))
    except Exception:  # If the data itself is at fault, the error comes again in the run.
        return None


def _probe(loader: DataLoader) -> Probe:
    requests = [SampleRequest(indices, 0, place * _ROWS) for place, indices in enumerate(_few_batches(loader))]
    batches = request_loader(loader, requests, num_workers=0, pin_memory=False)
    first = _values(list(batches))
    before = summaries(Holdings.of_loader(loader))
    second = _values(list(batches))
    after = summaries(Holdings.of_loader(loader))
    return Probe(first, are_close(first, second), [path for path in before if before[path] != after.get(path)])


def _few_batches(loader: DataLoader) -> list[Any]:
    """The first rows of some real batches. Those of an unshuffled epoch are spread over it."""
    order = Order(loader, keep_last=True)
    order.seed_private_generators(0)
    if loader.batch_size and type(loader.sampler) is SequentialSampler:
        numbers = {place * (len(loader) - 1) // (_PLACES - 1) for place in range(_PLACES)}
        batches = [next(order.batches(0, Cursor(0, number, None))) for number in sorted(numbers)]
    else:
        batches = list(islice(order.batches(0, Cursor()), _PLACES))
    return batches if loader.batch_sampler is None else [list(indices)[:_ROWS] for indices in batches]


def _values(batch: object) -> list[Any]:
    """Numbers to compare a batch by. Strings count only without arrays, since a folder may differ by node."""
    by_path = sorted(tree_leaves_with_path(batch), key=lambda each: keystr(each[0]))  # A dict's order may differ.
    leaves = [leaf for _, leaf in by_path]
    arrays = [thinned(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    found = [torch.tensor(each.tolist()) for each in arrays if each is not None]
    return found or [torch.tensor(content_checksum(leaves))]


def are_close(first: list[Any], second: list[Any]) -> bool:
    """Whether two probes' values agree, up to the rounding of what each rank has computed on its own device."""

    def is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not one.is_floating_point():
            return torch.equal(one, other)
        one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
        return bool((one - other).norm() <= 1e-2 * (one - one.mean()).norm())

    return len(first) == len(second) and all(map(is_close, first, second))
