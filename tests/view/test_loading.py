"""A collator sees the whole batch, and each sample is still loaded once."""

import os
import threading
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info
from toys import Augmented, PlainSGD, assert_same, fit, rows, with_loss

from lightning_dpx.data import pooling, turns
from lightning_dpx.data.cutting import map_leaves, rows_of
from view.test_strategy import mixup

AUTO = {"view": "auto", "seed": 0}


class Counted(Dataset):
    def __init__(self, path):
        self.path, self.rows = path, rows(23)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            print(index, os.environ.get("LOCAL_RANK"), file=file)
        return self.rows[index]


@pytest.mark.parametrize(("workers", "loads"), [(0, [9, 9, 5]), (1, [10, 8, 5])], ids=["by rows", "in turns"])
def test_ranks_share_the_loading(tmp_path, workers, loads):
    def run(devices):
        data = lambda: DataLoader(Counted(tmp_path / str(devices)), 5, True, collate_fn=mixup, num_workers=workers)  # noqa: E731
        return fit("ddp", devices, data=data, options=AUTO, max_epochs=1)

    assert_same(run(3), run(1))
    indices, ranks = zip(*map(str.split, (tmp_path / "3").read_text().splitlines()))
    assert sorted(map(int, indices)) == list(range(23))
    assert [ranks.count(rank) for rank in "012"] == loads


class Noisy:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, samples):
        x, *rest = default_collate(samples)
        return [x + torch.randn(x.shape, generator=self.generator), *rest]


def with_a_lock(samples):
    return [*mixup(samples), threading.Lock()]


def time_first(samples):
    x, y, _ = default_collate(samples)
    return {"x": x.T.contiguous(), "y": y, "names": [str(label) for label in y.tolist()]}


def of_time_first(self, batch):
    assert batch["names"] == [str(label) for label in batch["y"].tolist()]
    self.seen.append(batch["x"].local.shape[0])
    return PlainSGD.loss(self, [batch["x"].T, batch["y"]])


@pytest.mark.parametrize(
    ("collator", "model"),
    [(Noisy, PlainSGD), (lambda: with_a_lock, PlainSGD), (lambda: time_first, with_loss(of_time_first))],
    ids=["a generator of its own", "no pickle", "time first"],
)
def test_other_collators_give_the_one_device_run(collator, model):
    setup = {
        "model": model,
        "data": lambda: DataLoader(rows(16), 5, drop_last=True, collate_fn=collator()),
        "options": AUTO,
    }
    run = fit("ddp", 2, **setup)
    assert run["plan"].view == "global"
    assert_same(run, fit("ddp", 1, **setup))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_above_the_limit_is_loaded_whole_by_every_rank(monkeypatch, workers):
    for module in (turns, pooling):
        monkeypatch.setattr(module, "MOST_BYTES", 100)
    setup = {"data": lambda: DataLoader(Augmented(16), 8, collate_fn=mixup, num_workers=workers), "options": AUTO}
    run = fit("ddp", 2, **setup)
    assert "too large to send" in str(run["plan"])
    assert_same(run, fit("ddp", 1, **setup))


class Counting:
    calls = 0

    def __call__(self, samples):
        x, y, indices = default_collate(samples)
        self.calls += 1
        return x + torch.rand(()), y, indices * 0 + self.calls


@pytest.mark.parametrize("workers", [None, 2], ids=["no workers", "the strategy may add workers"])
def test_a_collator_that_counts_its_calls_sees_every_batch(workers):
    def run(devices, workers):
        data = lambda: DataLoader(Augmented(8), 2, collate_fn=Counting())  # noqa: E731
        return fit("ddp", devices, data=data, options={**AUTO, "num_workers": workers})

    counted = run(3, workers)
    assert [step[0] for step in counted["seen"]] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert ("loading changes collate_fn.calls" in str(counted["plan"])) == bool(workers)
    assert_same(counted, run(1, None))


class Levels(Dataset):
    def __init__(self):
        self.rows, self.level, self.table = rows(8), 0, np.zeros(1, int)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return *self.rows[index][:2], self.level + self.table[0]


class Raising(PlainSGD):
    """Changes its dataset at each step, in one of three ways."""

    def __init__(self, how, collate):
        super().__init__()
        self.how, self.collate, self.data = how, collate, Levels()

    def train_dataloader(self):
        return DataLoader(self.data, 2, collate_fn=self.by_step if self.how == "step" else self.collate)

    def by_step(self, samples):
        x, y, levels = default_collate(samples)
        return x, y, levels + self.trainer.global_step

    def on_train_batch_end(self, *_):
        self.data.level += self.how == "attribute"
        self.data.table += self.how == "array"


@pytest.mark.parametrize("workers", [None, 1], ids=["no workers", "added workers"])
@pytest.mark.parametrize(("how", "collate"), [("attribute", mixup), ("array", None), ("step", None)])
def test_data_that_the_module_changes_at_each_step(how, collate, workers):
    model, options = lambda: Raising(how, collate), {**AUTO, "num_workers": workers}
    run = fit("ddp", 2, model=model, data=lambda: None, options=options, max_epochs=1)
    assert run["seen"] == [[0, 0], [1, 1], [2, 2], [3, 3]]


def test_a_collator_of_the_module_keeps_its_added_workers():
    class Collating(PlainSGD):
        def train_dataloader(self):
            return DataLoader(Levels(), 2, collate_fn=self.collate)

        def collate(self, samples):
            x, y, levels = default_collate(samples)
            return x * self.hparams.get("scale", 1), y, levels + (get_worker_info() is not None)

    run = fit("ddp", 2, model=Collating, data=lambda: None, options={**AUTO, "num_workers": 1}, max_epochs=1)
    assert (run["seen"], run["warnings"]) == ([[1, 1]] * 4, [])


@dataclass(frozen=True, slots=True)
class Fields:
    x: torch.Tensor
    more: object


def test_containers_keep_their_classes_and_the_original_its_tensors():
    batch = Fields(torch.zeros(3), UserDict(y=[torch.ones(3)], names=["a", "b", "c"]))
    mapped = map_leaves(batch, lambda tensor: tensor + 1)
    assert (type(mapped.more), mapped.more["y"][0].sum(), batch.more["y"][0].sum()) == (UserDict, 6, 3)
    part = rows_of(batch, 3, slice(1, 3))
    assert (len(part.x), len(part.more["y"][0]), part.more["names"]) == (2, 2, ["b", "c"])
