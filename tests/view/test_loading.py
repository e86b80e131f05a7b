"""A collator sees the whole batch, and each sample is still loaded once."""

import os
import threading
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from toys import PlainSGD, assert_same, fit, rows, with_loss

from lightning_dpx.data import turns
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


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_take_turns_to_load(tmp_path, workers):
    def run(devices):
        data = lambda: DataLoader(Counted(tmp_path / str(devices)), 5, True, collate_fn=mixup, num_workers=workers)  # noqa: E731
        return fit("ddp", devices, data=data, options=AUTO, max_epochs=1)

    assert_same(run(3), run(1))
    indices, ranks = zip(*map(str.split, (tmp_path / "3").read_text().splitlines()))
    assert sorted(map(int, indices)) == list(range(23))
    assert [ranks.count(rank) for rank in "012"] == [10, 8, 5]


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


def test_a_batch_above_the_limit_is_collated_by_slice(monkeypatch):
    monkeypatch.setattr(turns, "MOST_BYTES", 100)
    run = fit("ddp", 2, data=lambda: DataLoader(rows(16), 8, collate_fn=mixup), options=AUTO, max_epochs=1)
    assert "Each slice is collated on its own" in run["warnings"][0]
    assert run["seen"] == [[0, 1, 2, 3], [8, 9, 10, 11]]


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
