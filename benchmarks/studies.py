"""Measurements beside the race: prediction, the worker tuner, per-sample seeding, dataset size, and memory."""

import os
import statistics
import threading
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from contenders import CONTENDERS, QUIET, Race, dpx_ddp
from processes import measure, peak_megabytes
from torch import nn
from torch.utils.data import DataLoader, Dataset
from workloads import WORKLOADS, Jpegs, Lookups, Transformer, Waiting, Workload, tokens, vectors

from lightning_dpx import find_num_workers
from lightning_dpx.data.changes import ChangeWatch
from lightning_dpx.data.loader_copy import request_loader
from lightning_dpx.data.sample_seeds import SampleRequest, SeededDataset
from lightning_dpx.data.tuning import CANDIDATES
from lightning_dpx.errors import Notes


def timed(contender: Callable[[Race], None], *arguments: object) -> tuple[float, float]:
    race = Race(*arguments)
    contender(race)
    return race.steps_per_second, peak_megabytes()


def _loading_rate(dataset: Dataset, batch: int, workers: int, ranks: int) -> float:
    """Through the loader that the strategies run, but not by the tuner's clock."""
    dist.init_process_group("gloo")
    loader = DataLoader(dataset, batch // ranks, shuffle=True)
    sample_requests = (SampleRequest(indices, 0, 0) for indices in loader.batch_sampler)
    batches = iter(request_loader(loader, sample_requests, num_workers=workers))
    next(batches)
    dist.barrier()
    sum(1 for _ in islice(batches, 4 * workers))
    began, done = time.perf_counter(), 0
    while time.perf_counter() - began < 1:
        done += sum(1 for _ in islice(batches, workers or 1))
    return done / (time.perf_counter() - began)


def tuner(ranks: int, rounds: int) -> None:
    print("\n| dataset | tuner's count | its time | best count | tuner's speed / best |\n|---|---|---|---|---|")
    for name, dataset in (("CPU-bound", Jpegs(10**6)), ("waiting", Waiting(10**6)), ("in memory", vectors(64)(10**6))):
        began = time.perf_counter()
        chosen = find_num_workers(dataset, batch_size=32, devices=ranks, cache=False)
        seconds = time.perf_counter() - began
        rates: dict[int, list[float]] = {workers: [] for workers in CANDIDATES}
        for _ in range(rounds):
            for workers, own in rates.items():
                own.append(min(measure(partial(_loading_rate, dataset, 32, workers, ranks), ranks)))
        medians = {workers: statistics.median(own) for workers, own in rates.items()}
        best = max(medians, key=medians.get)
        print(f"| {name} | {chosen} | {seconds:.1f} s | {best} | {medians[chosen] / medians[best]:.2f} |", flush=True)


class _Predicting(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(24)), nn.AdaptiveAvgPool2d(1))

    def on_predict_start(self) -> None:
        self(torch.zeros(1, 128, 32, 32, device=self.device))
        self.trainer.strategy.barrier()
        self.began = time.perf_counter()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image)

    def on_predict_end(self) -> None:
        self.seconds = time.perf_counter() - self.began


def _prediction_seconds(accelerator: str, strategy: str, ranks: int, count: int) -> float:
    model, images = _Predicting(), DataLoader(torch.randn(count, 128, 32, 32), batch_size=1)
    trainer = pl.Trainer(accelerator=accelerator, strategy=strategy, devices=ranks, **QUIET)
    assert len(trainer.predict(model, images)) == len(images)
    return model.seconds


def prediction(accelerator: str, ranks: int, rounds: int) -> None:
    """Whole images, one at a time, through a model that only computes."""
    count = 40 * ranks
    # The strategy, its devices, the images that it gets, and the processes.
    contenders = {
        "dpx_ddp on one rank": ("dpx_ddp", 1, count, 1),
        "stock Lightning on one device": ("auto", 1, count, 1),
        "separate processes with a share each": ("auto", 1, count // ranks, ranks),
        "all": ("dpx_ddp", ranks, count, ranks),
    }
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (*arguments, processes) in contenders.items():
            seconds[name].append(max(measure(partial(_prediction_seconds, accelerator, *arguments), processes)))
    print(f"\nPredicting with batch_size=1 on {ranks} ranks:")
    ours = seconds.pop("all")
    for peer, theirs in seconds.items():
        gains = [other / own for other, own in zip(theirs, ours)]
        print(f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f}) times as fast as {peer}")


class _Transformed(Dataset):
    def __init__(self, transform: Callable[..., object], sample: object) -> None:
        self.transform, self.sample = transform, sample

    def __getitem__(self, index: int) -> object:
        return self.transform(**self.sample) if isinstance(self.sample, dict) else self.transform(self.sample)


def _ten_of_albumentations() -> Dataset:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would ask the network.
    import albumentations as al

    steps = [
        al.RandomResizedCrop((224, 224)),
        al.HorizontalFlip(),
        al.VerticalFlip(),
        al.Rotate(),
        al.HueSaturationValue(),
    ]
    steps += [al.RandomBrightnessContrast(), al.RandomGamma(), al.GaussianBlur(), al.CoarseDropout(), al.Normalize()]
    image = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    return _Transformed(al.Compose(steps), {"image": image})


def _ten_of_monai() -> Dataset:
    from monai import transforms as mt

    steps = [mt.RandSpatialCrop(48), *(mt.RandFlip(0.5, axis) for axis in range(3)), mt.RandRotate90(0.5)]
    steps += [mt.RandScaleIntensity(0.1, 0.5), mt.RandShiftIntensity(0.1, prob=0.5), mt.RandGaussianNoise(0.2)]
    steps += [mt.RandAdjustContrast(0.2), mt.NormalizeIntensity()]
    return _Transformed(mt.Compose(steps), torch.rand(1, 64, 64, 64))


def seeding(rounds: int) -> None:
    """A sample's CPU time in the strategy's loader and without it, in slices of a usual size."""
    print("\n| sample | slice | plain | with its seeds | times |\n|---|---|---|---|---|")
    for name, dataset, rows in (
        ("one tensor lookup", Lookups(4096), 4096),
        ("a JPEG with a random crop", Jpegs(32), 32),
        ("ten transforms of albumentations, 256 x 256", _ten_of_albumentations(), 32),
        ("ten transforms of MONAI, 64 x 64 x 64", _ten_of_monai(), 4),
    ):
        seeded, indices = SeededDataset(dataset), list(range(rows))
        plain_times, seeded_times = [], []
        for number in range(30 * rounds):
            began = time.process_time()
            [dataset[index] for index in indices]
            between = time.process_time()
            seeded.__getitems__(SampleRequest(indices, number, 0))
            plain_times.append((between - began) / rows * 1e6)
            seeded_times.append((time.process_time() - between) / rows * 1e6)
        plain, with_seeds = statistics.median(plain_times), statistics.median(seeded_times)
        print(f"| {name} | {rows} | {plain:.1f} us | {with_seeds:.1f} us | {with_seeds / plain:.2f} |", flush=True)


def added_workers(rounds: int) -> None:
    """The CPU time of one full check of a dataset for writes, which workers that the strategy adds need."""
    print("\n| the dataset holds | a full check |\n|---|---|")
    for name, data in (
        ("an array of 150 MB", np.ones((50_000, 3, 32, 32), np.uint8).transpose(0, 2, 3, 1)),
        ("a list of a million paths and labels", [(f"train/{number}.jpg", number % 1000) for number in range(10**6)]),
    ):
        watch = ChangeWatch(DataLoader(data), "train", Notes(speaks=False), first=1, last=None)
        seconds = timeit.repeat(
            partial(watch.has_changed, fully=True), timer=time.process_time, repeat=rounds, number=1
        )
        print(f"| {name} | {statistics.median(seconds):.2f} s |", flush=True)


def dataset_size(accelerator: str, ranks: int, rounds: int) -> None:
    workload = replace(WORKLOADS["small"], dataset=_Generated, warm_up=30, steps=300)
    results: dict[int, list[tuple[float, float]]] = {10: [], 100: []}
    for _ in range(rounds):
        for factor, own in results.items():
            own.append(measure(partial(timed, CONTENDERS["dpx_ddp"], workload, accelerator, ranks, factor), ranks)[0])
    speed = statistics.median(large[0] / small[0] for small, large in zip(*results.values()))
    memory = [statistics.median(peak for _, peak in own) for own in results.values()]
    print(f"\nTen times the dataset: {speed:.2f} times the speed, peak memory {memory[0]:.0f} and {memory[1]:.0f} MB.")


class _Generated(Waiting):
    """Holds no samples, so that any growth in memory is the strategy's."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((64,), index / self.count), index % 10


def _watchdog_share(ranks: int) -> float:
    race = Race(replace(WORKLOADS["small"], steps=2000), "cpu", ranks)
    tick, used = race.tick, {}

    def tick_and_read_the_threads_clock(step: int) -> None:
        tick(step)
        if step in race.times:
            (watchdog,) = (thread for thread in threading.enumerate() if thread.name == "dpx-watchdog")
            used[step] = time.clock_gettime(time.pthread_getcpuclockid(watchdog.ident))

    race.tick = tick_and_read_the_threads_clock
    CONTENDERS["dpx_ddp"](race)
    return (max(used.values()) - min(used.values())) / (max(race.times.values()) - min(race.times.values()))


def watchdog(ranks: int) -> None:
    print(
        f"\nThe watchdog's CPU time is {max(measure(partial(_watchdog_share, ranks), ranks)):.2%} of the steps' time."
    )


def micro_batches(ranks: int) -> None:
    workload = Workload(Transformer, tokens, 512, 0, 1)
    print("\n| micro_batch_size | peak memory a rank |\n|---|---|")
    for size in (None, 128, 64, 16):
        contender = partial(dpx_ddp, micro_batch_size=size)
        peak = max(peak for _, peak in measure(partial(timed, contender, workload, "cpu", ranks), ranks))
        print(f"| {size or f'none ({workload.batch // ranks} a slice)'} | {peak:.0f} MB |", flush=True)


def sharding(ranks: int) -> None:
    peaks = []
    for sharded in (False, True):
        contender = partial(dpx_ddp, shard_optimizer=sharded)
        peaks.append(
            max(peak for _, peak in measure(partial(timed, contender, WORKLOADS["wide"], "cpu", ranks), ranks))
        )
    print(f"\nPeak memory a rank on wide: {peaks[0]:.0f} MB, and {peaks[1]:.0f} MB with shard_optimizer.")
