"""Streams give each sample once an epoch, and resume where they were."""

import os
import random
from itertools import chain
from pathlib import Path

import datasets
import lightning.pytorch as pl
import pytest
import torch
import webdataset
from adapter.test_resume import saving
from datasets.distributed import split_dataset_by_node
from ranks import assert_all_fail, on_ranks
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import Augmented, PlainSGD, Stream, assert_matches_stock, assert_same, attempt, fit, global_batches, rows

COUNT = 48
ROWS = rows(64)


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def world():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def made_late(make):
    """The arguments of a fit whose loader is made once the ranks are connected."""
    return {"model": type("Model", (PlainSGD,), {"train_dataloader": lambda self: make()}), "data": lambda: None}


def trained_rows(run, kind="ddp"):
    return list(chain(*(global_batches(run) if kind == "ddp" else run["seen"])))


def assert_each_row_once_an_epoch(run, kind="ddp", epochs=2):
    seen = trained_rows(run, kind)
    assert [sorted(seen[start : start + COUNT]) for start in range(0, len(seen), COUNT)] == [
        list(range(COUNT))
    ] * epochs


def resumed_like_unbroken(folder, setup, before, after, steps):
    """Resumes from each of `steps` give the unbroken run's rows and weights. Returns their warnings."""
    unbroken = fit("ddp", before, **setup, **saving(folder, every_n_train_steps=1, filename="{step}"))
    warnings = []
    for step in steps:
        resumed = fit("ddp", after, **setup, ckpt_path=folder / f"step={step}.ckpt")
        assert global_batches(resumed) == global_batches(unbroken)[step:], f"from step {step}"
        assert_same(resumed, unbroken)
        warnings += [warning for warning in resumed["warnings"] if warning not in unbroken["warnings"]]
    return warnings


class Resetting(IterableDataset):
    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == 12:
            raise StopIteration
        self.place += 1
        return ROWS[self.place - 1]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_stream_that_resets_and_returns_itself(devices):
    run = assert_matches_stock("ddp", devices, data=lambda: DataLoader(Resetting(), 4))
    assert trained_rows(run) == list(range(12)) * 2


class Moving(IterableDataset):
    """16 rows an epoch, from where the last epoch stopped. It notes the rows that it reads."""

    place = 0

    def __iter__(self):
        while True:
            self.place += 1
            with open("read", "a") as file:
                file.write(f"{self.place - 1}\n")
            yield ROWS[self.place - 1]
            if self.place % 16 == 0:
                return

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class SizedMoving(Moving):
    def __len__(self):
        return 16


class Delegating(DataLoader):
    def state_dict(self):
        return self.dataset.state_dict()

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


@pytest.mark.parametrize("stream", [Moving, SizedMoving])
@pytest.mark.parametrize("kind_of_loader", [Delegating, StatefulDataLoader])
def test_a_stream_that_moves_on_resumes_from_its_own_state(tmp_path, stream, kind_of_loader):
    setup = {"data": lambda: kind_of_loader(stream(), batch_size=4)}
    assert resumed_like_unbroken(tmp_path, setup, 2, 3, [1, 3, 4, 5, 7]) == []
    os.remove("read")
    assert trained_rows(fit("ddp", 2, **setup, ckpt_path=tmp_path / "step=6.ckpt")) == list(range(24, 32))
    assert min(map(int, Path("read").read_text().split())) == 24


class Batches:
    """Finished batches, and a place that it forgets at the end."""

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 24:
            self.place += 4 * world()
            first = self.place - 4 * (world() - rank())
            yield ROWS[first : first + 4]
        self.place = 0

    def state_dict(self):
        return {"place": self.place, "rank": rank()}

    def load_state_dict(self, state):
        assert state["rank"] == rank()
        self.place = state["place"]


@pytest.mark.parametrize("devices", [1, 2])
def test_each_rank_gets_its_own_state_back(tmp_path, devices):
    assert resumed_like_unbroken(tmp_path, {"data": Batches}, devices, devices, [1, 2, 3, 4]) == []


@pytest.mark.parametrize(("step", "workers"), [(5, 0), (5, 2), (14, 2)])
def test_a_stream_that_moves_on_without_a_state_or_has_other_workers_is_said(tmp_path, step, workers):
    if workers:
        before, after = (lambda count=count: DataLoader(Stream(ROWS), 4, num_workers=count) for count in (0, workers))
    else:
        before = after = lambda: DataLoader(Moving(), 4)
    fit("ddp", 1, data=before, **saving(tmp_path, every_n_train_steps=step, filename="{step}"))
    warnings = fit("ddp", 2, data=after, ckpt_path=tmp_path / f"step={step}.ckpt")["warnings"]
    assert any(("num_workers=0" if workers else "gave other data") in warning for warning in warnings)


def by_rank():
    return DataLoader(Stream(ROWS, range(rank(), COUNT, world())), 4)


def test_a_sharded_stream_warns_that_the_batch_grows():
    (warning,) = fit("ddp", 2, **made_late(by_rank))["warnings"]
    assert "global batch is 8" in warning and "batch_size=2" in warning
    assert fit("ddp", 2, **made_late(by_rank), options={"batch_size_is": "per_device"})["warnings"] == []


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_a_sharded_stream_changes_its_ranks_only_between_epochs(tmp_path, before, after):
    fit("ddp", before, **made_late(by_rank), **saving(tmp_path, every_n_train_steps=2, filename="{step}"))
    refused = attempt("ddp", after, **made_late(by_rank), ckpt_path=tmp_path / "step=2.ckpt")
    assert_all_fail(refused, f"with {before} shards", f"This run has {after}")
    resumed = fit("ddp", after, **made_late(by_rank), ckpt_path=tmp_path / f"step={12 // before}.ckpt")
    assert_each_row_once_an_epoch(resumed, epochs=1)


@pytest.mark.parametrize("after", [1, 3])
def test_a_whole_stream_keeps_its_place_when_the_global_batch_changes(tmp_path, after):
    class Sized(Stream):
        def __len__(self):
            return COUNT

    setup = {"data": lambda: StatefulDataLoader(Sized(ROWS, range(COUNT)), 2), "max_epochs": 1}
    setup["options"] = {"batch_size_is": "per_device"}
    fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=3, filename="{step}"))
    resumed = fit("ddp", after, **setup, ckpt_path=tmp_path / "step=3.ckpt")
    assert trained_rows(resumed) == list(range(12, COUNT))


class Drawing(Stream):
    """Augments its rows, and knows its place."""

    def __init__(self):
        super().__init__(Augmented(24))
        self.start = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.place, self.start = self.start, 0
        worker = torch.utils.data.get_worker_info()
        for index in (self.indices[worker.id :: worker.num_workers] if worker else self.indices)[self.place :]:
            self.place += 1
            yield self.dataset[index]

    def state_dict(self):
        return {"place": getattr(self, "place", 0)}

    def load_state_dict(self, state):
        self.start = state["place"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", [Drawing, lambda: Stream(Augmented(24))], ids=["with state", "without"])
def test_torchdata_is_sliced_and_resumes_with_its_augmentation(tmp_path, workers, stream):
    setup = {"data": lambda: StatefulDataLoader(stream(), 4, num_workers=workers), "options": {"seed": 0}}
    plain = fit("ddp", 1, **{**setup, "data": lambda: DataLoader(stream(), 4, num_workers=workers)})
    assert_same(fit("dp", 2, **setup), plain)
    assert resumed_like_unbroken(tmp_path, setup, 2, 1, [3, 8]) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_over_a_map_style_dataset(tmp_path, workers):
    setup = {"data": lambda: StatefulDataLoader(Augmented(12), 4, shuffle=True, num_workers=workers)}
    assert resumed_like_unbroken(tmp_path, setup, 2, 3, [2, 3]) == []


def test_a_datamodule_that_saves_the_loaders_state_too(tmp_path):
    class Saving(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.loader = StatefulDataLoader(Moving(), 4)
            self.state_dict, self.load_state_dict = self.loader.state_dict, self.loader.load_state_dict
            self.state_dict()

        def train_dataloader(self):
            return self.loader

    assert resumed_like_unbroken(tmp_path, {"data": Saving}, 2, 2, [2, 4]) == []


# Hugging Face


def as_row(example):
    return ROWS[int(example["row"])]


def collate_rows(examples):
    return torch.utils.data.default_collate([as_row(example) for example in examples])


def hugging_face(shuffled=False, split=False):
    stream = datasets.Dataset.from_dict({"row": list(range(COUNT))}).to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=0, buffer_size=6) if shuffled else stream
    return split_dataset_by_node(stream, rank(), world()) if split else stream


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.soak)])
@pytest.mark.parametrize(
    ("kind_of_loader", "shuffled", "split"),
    [
        (DataLoader, True, False),
        (StatefulDataLoader, False, False),
        (StatefulDataLoader, True, False),
        (StatefulDataLoader, False, True),
    ],
)
def test_hugging_face(tmp_path, workers, kind_of_loader, shuffled, split):
    def make():
        return kind_of_loader(hugging_face(shuffled, split), 6, collate_fn=collate_rows, num_workers=workers)

    setup = made_late(make)
    assert_each_row_once_an_epoch(fit("ddp", 2, **setup) if split else assert_matches_stock("ddp", 2, **setup))
    assert resumed_like_unbroken(tmp_path, setup, 2, 2 if split else 3, [3, 4] if split else [3, 8, 11]) == []


# WebDataset


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=12, verbose=0) as writer:
        for row in range(COUNT):
            writer.write({"__key__": str(row), "row": str(row)})
    return sorted(map(str, folder.glob("*.tar")))


def web(tars, splitter=None, buffer=0):
    stream = webdataset.WebDataset(tars, nodesplitter=splitter, shardshuffle=False)
    return stream.shuffle(buffer).map(as_row)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("splitter", [None, webdataset.split_by_node], ids=["whole", "split by node"])
def test_webdataset(tmp_path, tars, workers, splitter):
    setup = {"data": lambda: DataLoader(web(tars, splitter), 6, num_workers=workers)}
    assert_each_row_once_an_epoch(fit("ddp", 2, **setup) if splitter else assert_matches_stock("ddp", 2, **setup))
    assert resumed_like_unbroken(tmp_path, setup, 2, 2 if splitter else 3, [5]) == []


def test_webdatasets_own_loader_over_shuffled_shards(tmp_path, tars):
    setup = {"data": lambda: webdataset.WebLoader(web(tars, webdataset.split_by_node, 10), batch_size=4, num_workers=1)}
    assert_each_row_once_an_epoch(fit("ddp", 2, **setup, **saving(tmp_path, every_n_train_steps=3, filename="{step}")))
    warnings = fit("ddp", 2, **setup, ckpt_path=tmp_path / "step=3.ckpt")["warnings"]
    assert any("gave other data" in warning for warning in warnings)


@pytest.mark.parametrize("kind_of_loader", [DataLoader, webdataset.WebLoader])
def test_a_whole_stream_with_an_unseeded_shuffle_is_not_taken_for_shards(tars, kind_of_loader):
    results = attempt("ddp", 2, data=lambda: kind_of_loader(web(tars, buffer=10), batch_size=8))
    assert_all_fail(results, "unseeded shuffle", 'stream_is="whole"')


@pytest.mark.parametrize("workers", [0, 2])
def test_declared_whole_it_gives_48_rows_each_once(tars, workers):
    data = lambda: DataLoader(web(tars, buffer=10), 8, num_workers=workers)  # noqa: E731
    assert_each_row_once_an_epoch(fit("ddp", 2, data=data, options={"stream_is": "whole"}))


def test_shards_drawn_with_replacement_are_not_taken_for_one_stream():
    def data():
        dice = random.Random(os.environ["LOCAL_RANK"])
        return DataLoader(Stream(ROWS, dice.choices(range(64), k=256)), 16)

    assert fit("ddp", 2, data=data, max_epochs=1, options={"batch_size_is": "per_device"})["warnings"] == []


# LitData


@pytest.fixture(scope="module")
def chunks(tmp_path_factory):
    streaming = pytest.importorskip("litdata.streaming")
    folder = str(tmp_path_factory.mktemp("chunks"))

    def write():
        cache = streaming.Cache(folder, chunk_size=6)
        for row in range(COUNT):
            cache[row] = {"row": row}
        cache.done()
        cache.merge()

    on_ranks(write)
    return lambda: streaming.StreamingDataset(folder, shuffle=True)


def lit_loader(dataset, own, workers=0):
    import litdata

    return (litdata.StreamingDataLoader if own else DataLoader)(
        dataset, batch_size=6, collate_fn=collate_rows, num_workers=workers
    )


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.soak)])
@pytest.mark.parametrize("own", [False, True], ids=["plain loader", "its own"])
@pytest.mark.parametrize(("devices", "late"), [(1, False), (2, False), (2, True)], ids=["one", "whole", "by rank"])
def test_litdata(tmp_path, chunks, workers, own, devices, late):
    make = lambda: lit_loader(chunks(), own, workers)  # noqa: E731
    setup = {**(made_late(make) if late else {"data": make}), "max_epochs": 3}
    run = fit("ddp", devices, **setup) if late else assert_matches_stock("ddp", devices, **setup)
    assert_each_row_once_an_epoch(run, epochs=3)
    assert resumed_like_unbroken(tmp_path, setup, devices, devices, [4, 5] if late else [8, 11]) == []


def test_litdata_datasets_combined(tmp_path, chunks):
    import litdata

    setup = {"data": lambda: lit_loader(litdata.CombinedStreamingDataset([chunks(), chunks()], seed=0), own=True)}
    assert_matches_stock("ddp", 2, **setup)
    assert resumed_like_unbroken(tmp_path, setup, 2, 1, [5]) == []


def test_litdata_made_before_torchrun_has_connected_the_ranks_is_refused(chunks, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_all_fail(attempt("ddp", 2, data=lambda: lit_loader(chunks(), own=True)), "setup()", "never be read")
