"""Ranks compare their datasets, and a loader's own seed counts."""

import os
import random
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import torch
from adapter.test_resume import FIXTURE, saving
from ranks import assert_all_fail
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler, get_worker_info
from toys import PlainSGD, assert_same, attempt, fit, rows

ROWS = rows(40)
SEED = {"seed": 0}


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


class Files(Dataset):
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = getattr(self.names, "iloc", self.names)[index]
        return ROWS[int(str(name).rpartition("/")[2])]


@pytest.mark.parametrize("container", [list, sorted, np.array, pd.Series, lambda names: names * 8])
def test_files_that_each_rank_has_split_in_its_own_way_are_refused(container):
    data = lambda: DataLoader(Files(container(random.Random(rank()).sample(range(40), 32))), 4)  # noqa: E731
    assert_all_fail(attempt("ddp", 2, data=data), "another subset on each rank", "dataset.names", "seed_everything")


def test_tensors_that_each_rank_has_drawn_for_itself_are_refused():
    assert_all_fail(attempt("ddp", 2, data=lambda: DataLoader(rows(16, seed=rank()), 4)), "dataset.tensors[0]")


def test_the_same_files_in_another_folder_on_each_rank_are_the_same_data():
    data = lambda: DataLoader(Files([f"node{rank()}/{number}" for number in range(32)]), 4)  # noqa: E731
    run = fit("ddp", 2, data=data)
    assert run["warnings"] == []
    assert_same(run, fit("stock", 1, data=data))


def shuffled(seed):
    return DataLoader(
        rows(16), 4, shuffle=True, generator=None if seed is None else torch.Generator().manual_seed(seed)
    )


def weighted(seed):
    sampler = WeightedRandomSampler([1] * 16, 16, generator=torch.Generator().manual_seed(seed))
    return DataLoader(rows(16), 4, sampler=sampler)


class Permuting:
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(16).tolist())


@pytest.mark.parametrize("make", [shuffled, weighted, lambda seed: DataLoader(rows(16), 4, sampler=Permuting(seed))])
def test_a_loaders_own_seed_gives_its_own_order(make):
    def order(devices, seed):
        return fit("ddp", devices, data=lambda: make(seed), options=SEED)["seen"]

    assert order(2, 1) == order(1, 1) != order(1, 2)


def test_a_loader_that_is_made_anew_with_one_generator_resumes(tmp_path):
    class Reloading(PlainSGD):
        generator = torch.Generator().manual_seed(1)

        def train_dataloader(self):
            return DataLoader(rows(16), 4, shuffle=True, generator=self.generator)

    setup = {"model": Reloading, "data": lambda: None, "reload_dataloaders_every_n_epochs": 1, "max_epochs": 3}
    unbroken = fit("ddp", 1, **setup, **saving(tmp_path, every_n_train_steps=6, filename="{step}"))
    assert fit("ddp", 1, **setup, ckpt_path=tmp_path / "step=6.ckpt")["seen"] == unbroken["seen"][6:]


def test_the_stored_format_4_checkpoint_resumes_with_its_loaders_seed():
    """The fixture was saved on 2 ranks after two steps, with the generator's seed 1."""
    resumed = fit("ddp", 3, data=lambda: shuffled(2), ckpt_path=FIXTURE.with_name("format-4.ckpt"))
    assert_same(resumed, fit("ddp", 1, data=lambda: shuffled(1), options=SEED))


def as_format_3(path):
    checkpoint = torch.load(path)
    entry = checkpoint["lightning_dpx"]
    entry["version"] = 3
    for record in entry["loaders"]:
        del record["seed"], record["unseeded_epoch"]
    torch.save(checkpoint, path)
    return path


def test_a_format_3_checkpoint_keeps_the_order_that_ignored_the_loaders_generator(tmp_path):
    saves = saving(tmp_path, every_n_train_steps=2, filename="{step}")
    unbroken = fit("ddp", 1, data=lambda: shuffled(None), options=SEED, **saves)
    assert_same(fit("ddp", 2, data=lambda: shuffled(1), ckpt_path=as_format_3(tmp_path / "step=2.ckpt")), unbroken)


class Shuffling(IterableDataset):
    """By its worker's seed and by a generator of its own, or else by the two numbers that those gave in format 3."""

    def __init__(self, is_fixed):
        self.is_fixed, self.generator = is_fixed, random.Random(5)

    def __iter__(self):
        seeds = get_worker_info().seed, self.generator.random()
        if self.is_fixed:
            seeds = (
                int(torch.empty((), dtype=torch.int64).random_(generator=torch.Generator())),
                random.Random(5).random(),
            )
        return (ROWS[index] for index in random.Random(str(seeds)).sample(range(16), 16))


def test_a_format_3_checkpoint_finishes_its_streams_epoch_in_the_old_order(tmp_path):
    def run(is_fixed, folder, **settings):
        saves = saving(tmp_path / folder, every_n_train_steps=1, filename="{step}")
        return fit("ddp", 1, data=lambda: DataLoader(Shuffling(is_fixed), 4, num_workers=1), **saves, **settings)

    old = run(True, "old")["seen"]
    resumed = run(False, "new", ckpt_path=as_format_3(tmp_path / "old" / "step=1.ckpt"))
    assert resumed["seen"][:3] == old[1:4] and resumed["seen"][3:] != old[4:]
    assert sorted(chain(*resumed["seen"][3:])) == list(range(16))
    assert run(False, "again", ckpt_path=tmp_path / "new" / "step=2.ckpt")["seen"] == resumed["seen"][1:]
