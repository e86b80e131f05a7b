"""Generators that a dataset holds give distinct draws, and the same ones on any devices and workers."""

import os
import random
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from adapter.test_resume import saving
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, get_worker_info
from toys import PlainSGD, fit, rows

from lightning_dpx.data import tuning
from lightning_dpx.data.loader_copy import request_loader
from lightning_dpx.data.sample_seeds import SampleRequest

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Its import would ask the network.

import albumentations as A
import monai

ROWS = rows(16)
SEED = {"seed": 0}
SHARED = np.random.default_rng()


class Drawing(Dataset):
    """A sample's last field is what ``draw`` gives."""

    def __init__(self, draw=None, **held):
        vars(self).update(held, draw=draw)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return *ROWS[index][:2], torch.tensor(float(self.draw(self)), dtype=torch.float64)


class OnItsClass:
    generator = np.random.RandomState()

    def __call__(self, _):
        return self.generator.rand()


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random()

    def __call__(self, _):
        return self.generator.random()


def from_a_global():
    return SHARED.random()


def lazily(dataset):
    if dataset.generator is None:
        dataset.generator = np.random.default_rng()
    return dataset.generator.random()


def anew_for_each_sample(dataset):
    dataset.inner = random.Random(dataset.generator.random())
    return dataset.inner.random()


def enclosing(generator):
    return lambda _: generator.random()


def seed_by_worker(_):
    info = get_worker_info()
    info.dataset.generator = np.random.default_rng(info.seed)


def of_generator(dataset):
    return dataset.generator.random()


def albumentations(seed=None):
    pipeline = A.Compose([A.HorizontalFlip(), A.OneOf([A.GaussNoise(p=1), A.MultiplicativeNoise(p=1)], p=1)], seed=seed)
    image = np.full((4, 4, 3), 0.5, np.float32)
    return Drawing(lambda self: self.transform(image=image)["image"].sum(dtype=float), transform=pipeline)


def monai_pipeline():
    transforms = monai.transforms
    return transforms.Compose([transforms.RandFlip(0.5), transforms.RandGaussianNoise(1.0)])


def with_monai():
    return Drawing(lambda self: self.transform(torch.zeros(1, 4, 4)).double().sum(), transform=monai_pipeline())


HOLDERS = {
    "NumPy's Generator": lambda: Drawing(of_generator, generator=np.random.default_rng()),
    "another bit generator": lambda: Drawing(of_generator, generator=np.random.Generator(np.random.Philox())),
    "RandomState": lambda: Drawing(of_generator, generator=np.random.RandomState()),
    "RandomState of PCG64": lambda: Drawing(of_generator, generator=np.random.RandomState(np.random.PCG64())),
    "Python's": lambda: Drawing(of_generator, generator=random.Random()),
    "torch's": lambda: Drawing(lambda self: torch.rand((), generator=self.own), own=torch.Generator()),
    "on a class": lambda: Drawing(OnItsClass()),
    "in a slot": lambda: Drawing(Slotted()),
    "in a closure": lambda: Drawing(enclosing(random.Random())),
    "in a partial": lambda: Drawing(partial(lambda draw, _: draw(), random.Random().random)),
    "a global of a helper": lambda: Drawing(lambda _: from_a_global()),
    "made lazily": lambda: Drawing(lazily, generator=None),
    "made for each sample": lambda: Drawing(anew_for_each_sample, generator=random.Random()),
    "in containers": lambda: Subset(ConcatDataset([Drawing(lazily, generator=None) for _ in "ab"]), range(8, 24)),
    "albumentations": albumentations,
    "MONAI": with_monai,
    "MONAI, on its base class": lambda: Drawing(
        lambda self: self.noise(torch.zeros(1, 4)).double().sum(), noise=monai.transforms.RandGaussianNoise(1.0)
    ),
}


def drawn(dataset, rows_at_once, **options):
    requests = [
        SampleRequest(list(range(row, row + rows_at_once)), epoch, row)
        for epoch in range(3)
        for row in range(0, 16, rows_at_once)
    ]
    workers = options.pop("num_workers", 0)
    batches = request_loader(DataLoader(dataset, 1, **options), requests, num_workers=workers)
    return torch.cat([batch[-1] for batch in batches]).tolist()


@pytest.mark.parametrize("name", HOLDERS)
def test_draws_are_distinct_and_do_not_depend_on_slices_or_workers(name):
    whole = drawn(HOLDERS[name](), 16)
    assert len(set(whole)) == 48
    assert drawn(HOLDERS[name](), 2) == whole
    assert drawn(HOLDERS[name](), 4, num_workers=2) == whole


def test_a_generator_that_worker_init_fn_replaces_is_seeded_too():
    make = HOLDERS["NumPy's Generator"]
    assert drawn(make(), 2, num_workers=2, worker_init_fn=seed_by_worker) == drawn(make(), 16)


def test_a_spawned_worker_seeds_the_generators_of_its_own_copy():
    dataset = monai.data.Dataset([torch.zeros(1, 4)] * 2, monai_pipeline())

    def load(workers, context=None):
        loader = monai.data.DataLoader(dataset, num_workers=workers, multiprocessing_context=context)
        (batch,) = request_loader(loader, [SampleRequest([0, 1], 0, 0)], num_workers=workers)
        return batch.tolist()

    assert load(1, "spawn") == load(0)


def test_a_generator_that_is_made_from_the_workers_seed_and_dropped():
    dataset = Drawing(lambda _: np.random.default_rng(get_worker_info().seed).random())
    draws = drawn(dataset, 2, num_workers=2)
    assert len(set(draws)) == 48 and draws == drawn(dataset, 16, num_workers=1)


def test_loading_leaves_a_generator_to_whoever_else_draws_from_it():
    generator = random.Random(1)
    drawn(Drawing(of_generator, generator=generator), 4)
    assert generator.random() == random.Random(1).random()


def flips(*steps):
    return A.Compose([step(p=0.5) for step in steps], seed=137)


def test_an_image_and_its_mask_with_one_seed_stay_together():
    image = np.arange(4, dtype=np.uint8).reshape(2, 2)

    def corners(self):
        return 10 * self.of_image(image=image)["image"][0, 0] + self.of_mask(image=image)["image"][0, 0]

    steps = A.HorizontalFlip, A.VerticalFlip
    # All four corners come up, so the two flips of one pipeline are independent.
    assert set(drawn(Drawing(corners, of_image=flips(*steps), of_mask=flips(*steps)), 4)) == {0, 11, 22, 33}


def test_monais_array_dataset_keeps_images_and_segmentations_together():
    blank = [torch.zeros(1, 4)] * 16
    dataset = monai.data.ArrayDataset(blank, monai_pipeline(), blank, monai_pipeline())
    requests = [SampleRequest([index], 0, index) for index in range(16)]
    batches = list(request_loader(DataLoader(dataset), requests, num_workers=0))
    assert all(torch.equal(image, segmentation) for image, segmentation in batches)
    assert len({float(image.sum()) for image, _ in batches}) == 16


def draws_of(run):
    return list(chain(*run["seen"]))


def train(devices, make, options=SEED, **settings):
    return draws_of(fit("ddp", devices, data=make, options=options, max_epochs=3, **settings))


@pytest.mark.parametrize(
    ("loader", "dataset"), [(DataLoader, albumentations), (monai.data.DataLoader, with_monai)], ids=["A", "MONAI"]
)
def test_libraries_give_one_run_on_any_devices_and_workers_and_across_a_resume(tmp_path, loader, dataset):
    def data(workers=0):
        return loader(dataset(), batch_size=4, shuffle=True, num_workers=workers)

    one = train(1, data, **saving(tmp_path, every_n_train_steps=6, filename="{step}"))
    assert len(set(one)) == 48
    assert train(2, data) == one
    assert train(2, partial(data, 2), ckpt_path=tmp_path / "step=6.ckpt") == one[24:]
    assert not set(train(1, partial(data, 2), {"seed": 1})) & set(one)


def test_workers_that_the_tuner_adds_change_no_sample(monkeypatch):
    time_loading = tuning._time_loading

    def favouring_two(loader, requests, workers, seconds, *others):
        time_loading(loader, requests, workers, 0.01, *others)
        return tuning._Measurement({2: 2000}.get(workers, 1), 0, 1, 1)

    monkeypatch.setattr(tuning, "_time_loading", favouring_two)
    data = lambda: DataLoader(albumentations(137), 4)  # noqa: E731
    run = fit("ddp", 1, data=data, options={**SEED, "num_workers": "auto"}, max_epochs=3)
    assert (run["plan"].loaders[0].num_workers, run["warnings"]) == (2, [])
    assert draws_of(run) == train(1, data)


def counting(dataset):
    dataset.calls += 1
    return dataset.calls


def test_a_dataset_that_counts_gets_no_workers_and_the_tuner_does_not_advance_it():
    data = lambda: DataLoader(Drawing(counting, calls=0), 4)  # noqa: E731
    for workers in ("auto", 2):
        assert train(1, data, {"num_workers": workers}) == list(range(1, 49))


def test_a_dataset_that_counts_is_named_on_several_ranks():
    (warning,) = fit("ddp", 2, data=lambda: DataLoader(Drawing(counting, calls=0), 4))["warnings"]
    assert "dataset.calls" in warning


def test_a_dataset_with_an_open_file_gets_no_workers(tmp_path):
    (tmp_path / "data").write_text("1")
    with open(tmp_path / "data") as file:
        run = fit("ddp", 1, data=lambda: DataLoader(Drawing(len, file=file), 4), options={"num_workers": 2})
    assert run["plan"].loaders[0].num_workers == 0 and "open file dataset.file" in str(run["plan"])


def test_each_worker_of_each_rank_starts_each_epoch_with_another_seed():
    def note_seed(_):
        info = get_worker_info()
        info.dataset.first_seed = info.seed % 2**50

    def seeds(seed):
        data = lambda: DataLoader(Drawing(lambda self: self.first_seed), 4, num_workers=2, worker_init_fn=note_seed)  # noqa: E731
        return set(train(2, data, {"seed": seed}))

    assert len(seeds(0) | seeds(1)) == 2 * 3 * 2 * 2


class LazyCollator:
    """As transformers' collators with a seed do."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        x, y, _ = torch.utils.data.default_collate([samples.pop() for _ in samples[:]])
        return x, y, torch.rand(len(x), generator=self.generator, dtype=torch.float64)


def test_a_collators_generator_is_seeded_for_each_batch():
    def data(workers=0):
        return DataLoader(Drawing(len), 4, collate_fn=LazyCollator(), num_workers=workers)

    one = train(1, data)
    assert len(set(one)) == 48
    assert train(2, data) == train(2, partial(data, 2)) == one


class Shuffled(IterableDataset):
    """Each worker shuffles all rows, and takes its share. The last field is the row plus a draw below 1."""

    def __init__(self, by_worker_seed):
        self.by_worker_seed, self.generator, self.transform = by_worker_seed, random.Random(), Slotted()

    def __iter__(self):
        info, order = get_worker_info(), list(range(16))
        (random.Random(info.seed - info.id) if self.by_worker_seed else self.generator).shuffle(order)
        for index in order[info.id :: info.num_workers] if info else order:
            yield *ROWS[index][:2], index + self.transform(None)


@pytest.mark.parametrize(
    ("by_worker_seed", "options"),
    [(False, {}), (False, {"num_workers": 2}), (True, {"num_workers": 2, "persistent_workers": True})],
    ids=["its own generator", "the same in workers", "the seed of workers that stay"],
)
def test_a_stream_gets_a_new_order_and_new_draws_in_each_epoch(tmp_path, by_worker_seed, options):
    data = lambda: DataLoader(Shuffled(by_worker_seed), 4, **options)  # noqa: E731
    one = train(1, data, **saving(tmp_path, every_n_train_steps=6, filename="{step}"))
    orders = {tuple(map(int, one[start : start + 16])) for start in (0, 16, 32)}
    assert [sorted(order) for order in orders] == [list(range(16))] * 3
    assert len({round(each % 1, 9) for each in one}) == 48
    assert train(2, data, ckpt_path=tmp_path / "step=6.ckpt") == one[24:]


def test_the_workers_of_a_stream_that_is_said_to_be_sharded_get_other_seeds_on_each_rank():
    class Endless(IterableDataset):
        def __iter__(self):
            return ((*ROWS[0][:2], draw) for draw in np.random.default_rng(get_worker_info().seed).random(4))

    data = lambda: DataLoader(Endless(), 2, num_workers=1)  # noqa: E731
    run = fit("ddp", 2, model=PlainSGD, data=data, options={"stream_is": "sharded"})
    assert len(set(chain(*chain(*run["by_rank"])))) == 16
