"""Data that is written to under workers that the strategy has added gives the one-device run, or is refused."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from ranks import assert_all_fail
from torch.utils.data import DataLoader, Dataset
from toys import PlainSGD, attempt, fit, rows

from lightning_dpx.data.changes import ChangeWatch
from lightning_dpx.errors import ConfigurationError, Notes

ROWS = rows(12)


class Holding(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return *ROWS[index][:2], self.data[-1]


def watch(data, last=100):
    return ChangeWatch(DataLoader(Holding(data)), "train", Notes(speaks=False), first=1, last=last)


@dataclass(slots=True)
class Record:
    label: int


def write(target, key=-1):
    target[key] = 7


def frame(size):
    return pd.DataFrame({"label": np.zeros(size), "name": "a", "day": pd.Timestamp(0, tz="UTC")})


WRITES = {
    "an array": (np.zeros, write),
    "a shuffle": (np.arange, np.random.default_rng(0).shuffle),
    "a transposed array": (lambda size: np.zeros((4, size)).T, write),
    "an array of objects": (lambda size: np.array(["a"] * size, object), write),
    "a tensor's data": (torch.zeros, lambda tensor: write(tensor.data)),
    "a tensor of bfloat16": (lambda size: torch.zeros(size, dtype=torch.bfloat16), write),
    "a list": (lambda size: [0] * size, write),
    "a dict": (lambda size: dict.fromkeys(range(size)), lambda table: write(table, 3)),
    "a list of dicts": (lambda size: [{"label": 0} for _ in range(size)], lambda items: write(items[5], "label")),
    "a list of arrays": (lambda size: list(np.zeros((size // 50, 2))), lambda items: write(items[5])),
    "records": (lambda size: [Record(0) for _ in range(size // 50)], lambda items: setattr(items[5], "label", 1)),
    "objects": (
        lambda size: [SimpleNamespace(label=0, path=Path("a")) for _ in range(size // 50)],
        lambda items: setattr(items[5], "label", 1),
    ),
    "a data frame": (lambda size: frame(size // 50), lambda table: write(table.loc, (5, "label"))),
}


@pytest.mark.parametrize("size", [5000, 300_000])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_shows_and_data_at_rest_does_not(name, size):
    make, change = WRITES[name]
    data = make(size)
    changes = watch(data)
    assert not changes.has_changed(fully=True)
    change(data)
    assert changes.is_batch_stale(2)


def test_a_late_write_into_small_data_shows_at_the_next_batch():
    data = np.zeros(100_000)
    changes = watch(data)
    assert not any(map(changes.is_batch_stale, range(1, 10)))
    write(data)
    assert changes.is_batch_stale(10)


@pytest.mark.parametrize(("last", "found_at"), [(100, 11), (6, 6)], ids=["at an interval", "at the last batch"])
def test_a_late_write_into_large_data_is_refused(last, found_at):
    data = np.zeros(2**20)
    changes = watch(data, last)
    assert not any(map(changes.is_batch_stale, range(1, 4)))
    write(data)
    assert not any(map(changes.is_batch_stale, range(4, found_at)))
    with pytest.raises(ConfigurationError, match=f"dataset.data was written to .* up to {found_at - 3} batches"):
        changes.is_batch_stale(found_at)


def test_a_list_that_holds_itself_is_no_change():
    data = list(range(100))
    data.append(data)
    assert not watch(data).has_changed(fully=True)


def writing(at_steps):
    """The setup of a run whose module writes the number of steps into its dataset's array of 64 MiB."""

    class Writing(PlainSGD):
        def on_train_batch_end(self, *_):
            if self.global_step in at_steps:
                self.trainer.train_dataloader.dataset.data[-1] = self.global_step

    def data():
        return DataLoader(Holding(np.zeros(2**23, int)), 2)

    return {"model": Writing, "data": data, "options": {"num_workers": 1}}


def test_a_large_array_that_each_step_writes_to_gives_the_one_device_values():
    assert fit("ddp", 2, **writing(range(6)), max_epochs=1)["seen"] == [[step] * 2 for step in range(6)]


def test_a_large_array_that_is_written_to_between_epochs_keeps_its_workers():
    run = fit("ddp", 1, **writing([6]), max_epochs=2)
    assert (run["seen"], run["warnings"]) == ([[0, 0]] * 6 + [[6, 6]] * 6, [])


def test_a_large_array_that_one_late_step_writes_to_ends_the_run():
    assert_all_fail(attempt("ddp", 2, **writing([3])), "dataset.data was written to", "num_workers=0")


def test_an_epoch_that_is_cut_short_after_such_a_write_says_so():
    (warning,) = fit("ddp", 1, **writing([3]), max_steps=4)["warnings"]
    assert "dataset.data was written to near an epoch's end" in warning
