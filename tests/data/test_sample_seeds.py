"""Samples are those that a seed for each would give, whichever way they are loaded."""

import random
from collections import Counter
from random import getstate

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_dpx.data import sample_seeds
from lightning_dpx.data.loader_copy import request_loader
from lightning_dpx.data.sample_seeds import SampleRequest
from lightning_dpx.seeding import derive_seed, seed_host

SAMPLES = 1600


def put_back(get_state, draw, set_state):
    state, drawn = get_state(), draw()
    set_state(state)
    return drawn


def forked():
    with torch.random.fork_rng():
        return torch.rand(()).item()


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "torch's seed": torch.initial_seed,
    "numpy": np.random.random,
    "numpy, normal": np.random.randn,
    "python": random.random,
    "python, normal": lambda: random.gauss(0, 1),
    "python, one bit": lambda: random.getrandbits(1),
    "a seed of its own": lambda: random.seed(3) or random.random(),
    "torch, put back": forked,
    "torch's generator, put back": lambda: put_back(
        torch.default_generator.get_state, lambda: torch.rand(()).item(), torch.set_rng_state
    ),
    "torch's generator, by name": lambda: torch.rand((), generator=torch.default_generator).item(),
    "numpy, put back": lambda: put_back(np.random.get_state, np.random.random, np.random.set_state),
    "python, put back": lambda: put_back(getstate, random.random, random.setstate),
}


class Sometimes(Dataset):
    def __init__(self, draw=random.random, at=()):
        self.draw = draw
        self.at = at
        self.loads = Counter()

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        self.loads[index] += 1
        return self.draw() if index in self.at else index

    @property
    def loaded_twice(self):
        return [index for index, loads in self.loads.items() if loads > 1]


def requests(rows=100, seed=7):
    return [SampleRequest(list(range(SAMPLES))[row : row + rows], seed, row) for row in range(0, SAMPLES, rows)]


def copy_of(dataset, sample_requests, collate=list, workers=0):
    return request_loader(DataLoader(dataset, 1, collate_fn=collate), sample_requests, num_workers=workers)


def with_every_seed(dataset, sample_requests, collate=list):
    def load(index, seed):
        seed_host(derive_seed(seed, index))
        return dataset[index]

    return [collate([load(index, request.seed) for index in request.indices]) for request in sample_requests]


@pytest.fixture
def seeds_set(monkeypatch):
    seeds = []
    monkeypatch.setattr(sample_seeds, "seed_host", lambda seed: seeds.append(seed) or seed_host(seed))
    return seeds


@pytest.mark.parametrize("name", DRAWS)
def test_rare_draws_get_their_own_seeds(name):
    at = (1250, 1251, 1298, 1299, 1300, 1555)
    dataset = Sometimes(DRAWS[name], at)
    assert list(copy_of(dataset, requests())) == with_every_seed(Sometimes(DRAWS[name], at), requests())
    assert dataset.loaded_twice == list(range(1201, 1251 if "by name" in name else 1299))


@pytest.mark.parametrize("rows", [1, 32, 1025, SAMPLES])
def test_samples_do_not_depend_on_the_size_of_a_request(rows):
    loaded = [sample for batch in copy_of(Sometimes(at=(1500, 1598)), requests(rows)) for sample in batch]
    assert [loaded] == with_every_seed(Sometimes(at=(1500, 1598)), requests(SAMPLES))


def test_a_worker_gives_the_same_samples():
    dataset = Sometimes(np.random.random, (1250, 1555))
    assert list(copy_of(dataset, requests(), workers=1)) == with_every_seed(dataset, requests())


@pytest.mark.parametrize("at", [(), range(SAMPLES)], ids=["never", "always"])
def test_ordinary_datasets_load_each_sample_once(at):
    dataset = Sometimes(at=at)
    assert list(copy_of(dataset, requests())) == with_every_seed(Sometimes(at=at), requests())
    assert dataset.loads == Counter(range(SAMPLES))


def test_draws_that_begin_with_an_epoch_load_nothing_twice():
    dataset = Sometimes()
    sample_requests = requests(seed=1)
    loader = copy_of(dataset, sample_requests)
    list(loader)
    dataset.at = range(SAMPLES)
    sample_requests[:] = requests(seed=2)
    second_epoch = list(loader)
    assert set(dataset.loads.values()) == {2}
    assert second_epoch == with_every_seed(dataset, sample_requests)


def test_collation_draws_on_from_the_last_sample():
    def collate(samples):
        return [draw() for draw in DRAWS.values()]

    assert list(copy_of(Sometimes(), requests(), collate)) == with_every_seed(Sometimes(), requests(), collate)


def test_an_error_that_only_the_wrong_seed_causes_is_not_raised():
    seed_host(derive_seed(7, 1250))
    right = random.random()
    dataset = Sometimes(lambda: {right: "found"}[random.random()], (1250,))
    assert list(copy_of(dataset, requests()))[12][50] == "found"


def test_an_error_is_raised_and_leaves_the_generators_in_place():
    def generators():
        return torch.default_generator, torch.random.default_generator, np.random.get_bit_generator()

    before = generators()
    with pytest.raises(ZeroDivisionError):
        list(copy_of(Sometimes(lambda: 1 / 0, (1250,)), requests()))
    assert generators() == before
    assert type(random.getstate.__self__) is random.Random


def test_a_dataset_that_never_draws_is_spared_its_seeds(seeds_set):
    list(copy_of(Sometimes(), requests()))
    assert seeds_set == [derive_seed(7, position) for position in range(99, SAMPLES, 100)]
