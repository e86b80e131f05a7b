"""The worker tuner's decisions, on measurements made up here, and real runs that check no clock."""

import time

import pytest
import torch
from ranks import on_ranks
from torch.utils.data import DataLoader
from toys import Augmented, Stream, assert_close, assert_same, fit, loader, rows

from lightning_dpx import DPXError, find_num_workers, machine
from lightning_dpx.data import tuning
from lightning_dpx.data.loader_copy import copy_loader
from lightning_dpx.diagnostics.workers import search


def choice(monkeypatch, rate, cpu_share=0.0, cpus=64, memory=2**40, shared=2**40, data=None, **settings):
    def measure(feed, order, workers, seconds, deadline):
        return tuning._Measurement(rate(workers), cpu_share, 2**20, 2**20)

    monkeypatch.setattr(tuning, "_measure", measure)
    monkeypatch.setattr(machine, "usable_cpus", lambda: cpus)
    monkeypatch.setattr(tuning, "free_memory", lambda: memory)
    monkeypatch.setattr(tuning, "free_shared_memory", lambda: shared)
    return find_num_workers(loader(4000, 8) if data is None else data, **settings)


def linear(workers):
    return 10 * max(1, workers)


def test_the_fewest_workers_within_five_percent_of_the_best(monkeypatch):
    assert choice(monkeypatch, {0: 10, 1: 10, 2: 20, 4: 94, 8: 96, 12: 100, 16: 99}.__getitem__) == 8


def test_the_search_stops_once_loading_is_no_bottleneck(monkeypatch):
    assert choice(monkeypatch, linear, step_time=1 / 35) == 4


@pytest.mark.parametrize(
    ("limit", "workers"),
    [
        ({"cpus": 2, "cpu_share": 1.0}, 4),
        ({"cpus": 2, "cpu_share": 0.02}, 32),
        ({"cpus": 1, "cpu_share": 0.07}, 32),
        ({"memory": 48 * 2**20}, 8),
        ({"shared": 16 * 2**20}, 4),
    ],
    ids=["computing", "waiting", "waiting, with dear wake-ups", "memory", "shared memory"],
)
def test_the_machine_limits_the_count(monkeypatch, limit, workers):
    assert choice(monkeypatch, linear, **limit) == workers


def test_results_are_cached_by_dataset(monkeypatch):
    assert choice(monkeypatch, linear) == 32
    assert choice(monkeypatch, lambda workers: 10) == 32
    assert choice(monkeypatch, lambda workers: 10, data=loader(4001, 8)) == 0
    assert choice(monkeypatch, lambda workers: 10, cache=False) == 0


def test_streams_and_short_datasets_are_not_measured(monkeypatch):
    assert choice(monkeypatch, linear, data=DataLoader(Stream(rows(99)), num_workers=1)) == 1
    assert choice(monkeypatch, linear, data=loader(16, 8)) == 0


def test_a_dataset_needs_a_batch_size():
    with pytest.raises(DPXError, match="batch_size"):
        find_num_workers(rows(8))


class Waiting(Augmented):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


def test_a_real_search_on_two_ranks_tries_each_count_and_takes_the_fewest_near_the_best():
    (found,) = on_ranks(lambda: search(DataLoader(Waiting(64), 4), 2, 2, candidates=(0, 2), time_limit=12))
    assert [trial.workers for trial in found.trials] == [0, 2]
    alone, with_workers = (trial.batches_per_second for trial in found.trials)
    assert 0 < alone <= 50  # A slice of 2 samples sleeps for 20 ms.
    assert found.workers == (0 if alone >= 0.95 * with_workers else 2)


def test_auto_uses_the_measured_count_and_changes_no_result(kind, monkeypatch):
    rates = {0: 10, 1: 10, 2: 30, 4: 30}
    monkeypatch.setattr(tuning, "_measure", lambda _, __, workers, *___: tuning._Measurement(rates[workers], 0, 1, 1))
    data = lambda: DataLoader(Augmented(8), batch_size=2, shuffle=True)  # noqa: E731
    run = fit(kind, 2, data=data, options={"seed": 0, "num_workers": "auto"})
    assert_same(run, fit("ddp", 1, data=data, options={"seed": 0}))
    assert run["plan"].loaders[0].num_workers == 2


def test_batches_from_workers_arrive_as_they_were():
    sample = {
        "small": torch.arange(6).view(2, 3).T,
        "brain": torch.ones(2, dtype=torch.bfloat16),
        "flag": torch.tensor(True),
        "empty": torch.zeros(0, 3),
        "large": torch.ones(10**5),
    }
    (batch,) = copy_loader(DataLoader([sample], batch_size=None), dict, num_workers=1)
    assert_close(batch, sample, tolerance=0)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "100000", "cpu/job/cpu.cfs_period_us": "100000"}),
    ],
)
def test_cgroup_quota_and_affinity_limit_the_cores(tmp_path, monkeypatch, own, files):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    assert machine.usable_cpus() == 6
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cpus() == 1
