"""Find the number of loader workers by measuring it."""

import contextlib
import copy
import json
import math
import os
import pickle
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from types import FunctionType

import numpy as np
import psutil
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader

from lightning_dpx.data.holdings import PLAIN, Holdings
from lightning_dpx.data.indexed import IndexedLoader
from lightning_dpx.data.loader_copy import request_loader, stop_workers
from lightning_dpx.data.order import Order, is_index_list
from lightning_dpx.data.probing import in_worker
from lightning_dpx.data.sample_seeds import SampleRequest
from lightning_dpx.data.sliced_loader import Cursor
from lightning_dpx.data.slicing import Layout
from lightning_dpx.machine import cpus_per_process, free_memory, free_shared_memory, usable_cpus
from lightning_dpx.seeding import derive_seed

CANDIDATES = (0, 1, 2, 4, 8, 12, 16, 24, 32)
TIME_LIMIT = 20.0
# Lightning alone spends about this long on a step, so a loader that is faster is no bottleneck.
SHORTEST_STEP = 0.001
_TOLERANCE = 0.05
_FEWEST_BATCHES = 4
_TRIAL_SECONDS = 1.0
_WORKER_BYTES = 64 * 2**20  # Assumed until a worker has been measured.


@dataclass(frozen=True)
class Trial:
    """One timed worker count, and how fast the slowest rank loaded with it."""

    workers: int
    batches_per_second: float


@dataclass(frozen=True)
class Search:
    """The result of a search: the chosen count, those that were timed, and why it stopped."""

    workers: int
    trials: tuple[Trial, ...]
    reason: str


@dataclass(frozen=True)
class _Measurement:
    rate: float
    cpu_share: float  # Of the time spent loading, without workers.
    worker_bytes: int
    batch_bytes: int


def search_workers(
    sliced: IndexedLoader,
    *,
    candidates: Sequence[int] = CANDIDATES,
    time_limit: float = TIME_LIMIT,
    step_time: float = SHORTEST_STEP,
    use_cache: bool = True,
    on_trial: Callable[[Trial], object] | None = None,
) -> Search:
    """Time ever more workers, on all ranks at once, and take the fewest within 5% of the best."""
    group = sliced.context.group
    processes = sliced.context.local_processes
    key = _cache_key(sliced, candidates, step_time)
    by_rank = group.exchange("tuning workers", _read_cache().get(key) if use_cache else None)
    cached = [workers for workers in by_rank if workers is not None]
    if len(cached) == len(by_rank):
        return Search(min(cached), (), "this machine has measured the dataset before")
    lengths = [length for length in group.exchange("tuning workers", sliced.order.length()) if length is not None]
    if lengths and min(lengths) < _FEWEST_BATCHES:
        return Search(0, (), f"{min(lengths)} batches are too few to measure")
    try:  # Reading the user's own sampler could change its state, and with it the run.
        order = copy.deepcopy(sliced.order, {id(sliced.loader.dataset): sliced.loader.dataset})
    except (TypeError, RuntimeError, pickle.PickleError):
        return Search(sliced.workers, (), "its sampler cannot be copied, so the loader keeps its own count")
    deadline = time.monotonic() + time_limit
    most = max(candidates)
    trials: list[Trial] = []
    reason = "every count was tried"
    for workers in sorted(set(candidates)):
        if workers > most:
            reason = "the cores, memory or length of an epoch allow no more"
            break
        began = time.monotonic()
        mine = _measure(sliced, order, workers, min(_TRIAL_SECONDS, time_limit / 12), deadline)
        # The next trial starts more workers and waits for a longer backlog.
        late = time.monotonic() + 1.5 * (time.monotonic() - began) > deadline
        allowed = _most_workers(mine, workers, processes)
        rates, lates, limits = zip(*group.exchange("tuning workers", (mine.rate, late, allowed)))
        trials.append(Trial(workers, min(rates)))
        if on_trial is not None:
            on_trial(trials[-1])
        most = min(most, *limits, *lengths)
        if min(rates) * step_time >= 1:
            reason = "loading is no longer the bottleneck"
        elif len(trials) > 3 and _fewest_near_best(trials) in [trial.workers for trial in trials[:-2]]:
            reason = "more workers stopped helping"
        elif any(lates):
            reason = "the time was up"
        else:
            continue
        break
    search = Search(_fewest_near_best(trials), tuple(trials), reason)
    _write_cache(key, search.workers)
    return search


def _fewest_near_best(trials: list[Trial]) -> int:
    best = max(trial.batches_per_second for trial in trials)
    return min(trial.workers for trial in trials if trial.batches_per_second >= (1 - _TOLERANCE) * best)


def _most_workers(measured: _Measurement, workers: int, processes: int) -> int:
    """The most workers that half of the free memory holds, and whose computing the cores can do."""
    limits = [
        free_memory() / 2 / processes / (measured.worker_bytes + 2 * measured.batch_bytes),
        free_shared_memory() / 2 / processes / max(1, 2 * measured.batch_bytes),
    ]
    if not workers:
        # Waking an idle core counts as computing, so the share of a dataset that waits reads high and gets more slack.
        share = min(max(measured.cpu_share, 0.01), 1)
        limits.append(max(2, (4 - 2 * share) * cpus_per_process(processes) / share))
    return int(min(limits))


def _endless_requests(layout: Layout, order: Order, seed: int, *, sharded: bool) -> Iterator[SampleRequest]:
    """This process's rows of real batches. Each trial has its own order, lest it read what the last one cached."""
    for lap in count():
        for indices in order.batches(derive_seed(seed, lap), Cursor()):
            if is_index_list(indices):
                row_ranges = layout.row_ranges(len(indices), sharded=sharded)
                indices = [index for own in row_ranges for row_range in own for index in indices[row_range.window]]
            yield SampleRequest(indices, seed, lap)


def _measure(sliced: IndexedLoader, order: Order, workers: int, seconds: float, deadline: float) -> _Measurement:
    group = sliced.context.group
    seed = derive_seed("tuning", workers)
    requests = partial(_endless_requests, sliced.context.layout, order, seed, sharded=sliced.verdict == "sharded")
    time_loading = partial(_time_loading, sliced.loader, requests, workers, seconds, deadline)
    if workers:
        return time_loading(partial(group.barrier, "tuning workers"))
    group.barrier("tuning workers")
    try:  # In this process, loading could advance the dataset's state, or open files that workers would then share.
        return in_worker(sliced.loader, partial(time_loading, bool))
    except Exception:  # Unless the data itself fails here too, it works only without workers.
        return replace(time_loading(bool), rate=math.inf)


def _time_loading(
    original: DataLoader,
    requests: Callable[[], Iterator[SampleRequest]],
    workers: int,
    seconds: float,
    deadline: float,
    wait_for_ranks: Callable[[], object],
) -> _Measurement:
    loader = request_loader(original, requests(), num_workers=workers, persistent_workers=True, pin_memory=False)
    batches = iter(loader)
    try:
        sizes: list[int] = []
        apply_to_collection(next(batches), torch.Tensor, lambda tensor: sizes.append(tensor.nbytes))
        wait_for_ranks()
        # Workers fill their queues while others start. Those batches arrive at once and would flatter the count.
        for _ in range(workers * ((loader.prefetch_factor or 0) + 1) - 1):
            if time.monotonic() > deadline:
                return _Measurement(0.0, 1.0, _WORKER_BYTES, sum(sizes))
            next(batches)
        began = time.perf_counter()
        cpu_began = time.process_time()
        done = 0
        # Workers deliver in rounds, so time whole rounds.
        while not done or (done < 256 and time.perf_counter() - began < seconds and time.monotonic() < deadline):
            done += sum(1 for _ in islice(batches, workers or 1))
        elapsed = time.perf_counter() - began
        cpu_share = (time.process_time() - cpu_began) / elapsed
        return _Measurement(done / elapsed, cpu_share, _worker_bytes(batches), sum(sizes))
    finally:
        stop_workers(loader)


def _worker_bytes(batches: object) -> int:
    with contextlib.suppress(psutil.Error, IndexError):
        return psutil.Process(getattr(batches, "_workers", [])[0].pid).memory_full_info().uss
    return _WORKER_BYTES


def _cache_path() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightning_dpx" / "workers.json"


def _setting(value: object) -> object:
    """What tells a dataset's part from another's. Its contents, such as a split's indices, may vary between runs."""
    if isinstance(value, (*PLAIN, Path)):
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.shape
    return value.__qualname__ if isinstance(value, FunctionType) else type(value)


def _cache_key(sliced: IndexedLoader, candidates: Sequence[int], step_time: float) -> str:
    context = sliced.context
    machine = platform.node(), usable_cpus(), context.local_processes, context.layout.devices // len(context.layout.own)
    found = Holdings.of_loader(sliced.loader).found
    data = [(held.path, _setting(held.value)) for held in found if held.path.count(".") <= 3]
    facts = machine, data, sliced.samples, sliced.global_batch_size, list(candidates), step_time
    return f"{type(sliced.dataset).__name__}-{derive_seed(repr(facts)):08x}"


def _read_cache() -> dict[str, int]:
    try:
        return {key: value for key, value in json.loads(_cache_path().read_text()).items() if isinstance(value, int)}
    except (OSError, ValueError, AttributeError):
        return {}


def _write_cache(key: str, workers: int) -> None:
    path = _cache_path()
    with contextlib.suppress(OSError):  # Without a cache, the next run measures again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({**_read_cache(), key: workers}, file)
        os.replace(file.name, path)
