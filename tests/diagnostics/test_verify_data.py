"""`verify` loads as the real run does, and names a dataset's own state."""

import numpy as np
from torch.utils.data import DataLoader, get_worker_info
from toys import Augmented, Net

from lightning_dpx import verify


class OnlyInWorkers(Augmented):
    def __getitem__(self, index):
        x, y, index = super().__getitem__(index)
        return x + self.generator.random(), y, index


def give_a_generator(_):
    info = get_worker_info()
    info.dataset.generator = np.random.default_rng(info.seed)


def test_the_loaders_workers_are_used():
    result = verify(Net(), DataLoader(OnlyInWorkers(16), 4, num_workers=2, worker_init_fn=give_a_generator), steps=1)
    assert result and "the data against stock Lightning's" in result.checked, result


class Counting(Augmented):
    calls = 0

    def __getitem__(self, index):
        x, y, index = super().__getitem__(index)
        self.calls += 1
        return x + self.calls, y, index


def test_a_datasets_own_state_is_named():
    result = verify(Net(), DataLoader(Counting(16), 4, num_workers=1), steps=1)
    assert not result and "state of its own (dataset.calls)" in result.cause
