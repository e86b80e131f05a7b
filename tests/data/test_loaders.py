"""Every kind of loader is sliced, recognised as sharded, or refused."""

import os
import random
import resource
import signal
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import CombinedLoader
from ranks import assert_all_fail, on_ranks, outcomes, succeeded
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)
from toys import (
    Augmented,
    PlainSGD,
    Stream,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    global_batches,
    loader,
    report,
    rows,
    trainer,
    with_loss,
)


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def flat(run):
    by_rank = [run["seen"]] if run["plan"].view == "global" else run["by_rank"]
    return sorted(index for own in by_rank for piece in own for index in piece)


class Private:
    """A sampler with unseeded generators of its own, and no set_epoch."""

    def __init__(self):
        self.generators = np.random.default_rng(), random.Random()
        self.order = list(range(12))

    def __len__(self):
        return 12

    def __iter__(self):
        self.generators[1].shuffle(self.order)
        return iter(self.generators[0].permutation(self.order).tolist())


class Lazy:
    def __len__(self):
        return 600

    def __iter__(self):
        return (random.randrange(12) for _ in range(600))


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: RandomSampler(range(12), replacement=True, num_samples=40),
        lambda: WeightedRandomSampler(range(1, 13), 17),
        lambda: SubsetRandomSampler([1, 3, 5, 7, 9], generator=torch.Generator().manual_seed(rank())),
        Private,
        Lazy,
    ],
)
def test_random_samplers_give_one_order(kind, sampler):
    def data(workers=0):
        return DataLoader(rows(12), batch_size=len(sampler()) // 4 + 1, sampler=sampler(), num_workers=workers)

    assert_same(fit(kind, 2, data=lambda: data(1), options={"seed": 0}), fit("ddp", 1, data=data, options={"seed": 0}))


def test_forty_draws_over_eight_rows():
    data = lambda: DataLoader(rows(8), batch_size=8, sampler=RandomSampler(range(8), True, 40))  # noqa: E731
    assert len(flat(fit("ddp", 2, data=data, max_epochs=1))) == 40


class Varying:
    def __iter__(self):
        yield from ([0, 1, 2], [3], [4, 5, 6, 7, 8], [9, 10])


class VaryingWithLength(Varying):
    def __len__(self):
        return 4


@pytest.mark.parametrize("batch_sampler", [Varying, VaryingWithLength, lambda: list(Varying())])
def test_plain_batch_samplers(kind, batch_sampler):
    data = lambda: DataLoader(rows(11), batch_sampler=batch_sampler())  # noqa: E731
    assert_matches_stock(kind, 2, data=data, val=data)


def test_a_batch_samplers_set_epoch_is_called():
    class Told(VaryingWithLength):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    def go():
        trainer("ddp", 2, max_epochs=3).fit(PlainSGD(), DataLoader(rows(11), batch_sampler=Told()))
        return epochs

    epochs = []
    assert on_ranks(go, 2) == [[0, 1, 2]] * 2


def test_batch_size_none_with_a_batch_sampler_as_sampler(kind):
    data = lambda: DataLoader(rows(11), batch_size=None, sampler=BatchSampler(SequentialSampler(range(11)), 5, False))  # noqa: E731
    assert_matches_stock(kind, 2, data=data)


@dataclass(slots=True)
class Graphs:
    nodes: torch.Tensor
    labels: torch.Tensor


class GraphLoader(DataLoader):
    """Graph i has i + 1 nodes."""

    def __init__(self, count, scale):
        super().__init__(range(count), batch_size=5, collate_fn=self.join)
        self.scale, self.table = scale, rows(count)

    def join(self, graphs):
        nodes, labels, _ = self.table[[node for graph in graphs for node in range(graph + 1)]]
        return Graphs(nodes, labels)

    def __iter__(self):
        return (Graphs(batch.nodes * self.scale, batch.labels) for batch in super().__iter__())


def test_a_subclass_with_its_own_constructor_and_a_loss_over_nodes(kind):
    class Nodes(PlainSGD):
        def training_step(self, batch, batch_idx):
            assert type(self.trainer.train_dataloader) is GraphLoader
            return F.cross_entropy(self(batch.nodes), batch.labels)

    assert_matches_stock(kind, 3, model=Nodes, data=lambda: GraphLoader(11, 2.0))


def test_getitems_and_dict_batches(kind):
    class Columns(Dataset):
        def __len__(self):
            return 11

        def __getitems__(self, indices):
            return dict(enumerate(rows(11)[indices]))

    assert_matches_stock(kind, 2, data=lambda: DataLoader(Columns(), batch_size=5, collate_fn=lambda batch: batch))


def test_each_rank_loads_only_its_own_slice():
    class Recording(Augmented):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    def go():
        trainer("ddp", 2, max_epochs=1).fit(PlainSGD(), DataLoader(Recording(8), batch_size=4))
        return loaded

    loaded = []
    assert on_ranks(go, 2) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_user_code_can_read_the_trainers_loader_on_one_rank():
    class Peeking(PlainSGD):
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                assert len(next(iter(self.trainer.train_dataloader))[0]) == 8

    assert_matches_stock("ddp", 2, model=Peeking)


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle", "max_size"])
def test_combined_loaders(kind, mode):
    class Both(PlainSGD):
        def training_step(self, batch, batch_idx):
            return sum(self.loss(part) for part in batch.values() if part is not None)

        def validation_step(self, batch, batch_idx):
            self.log("val", self.training_step(batch, batch_idx), batch_size=len(batch["a"][0]))

    data = lambda: CombinedLoader({"a": loader(20, 4), "b": loader(12, 6)}, mode)  # noqa: E731
    assert_matches_stock(kind, 2, model=Both, data=data, val=data)


@pytest.mark.slices
def test_a_combined_batch_smaller_than_the_world_is_said():
    model = with_loss(lambda s, b: PlainSGD.loss(s, b[0]) + PlainSGD.loss(s, b[1]))
    run = fit("ddp", 2, model=model, data=lambda: [loader(8, 4), loader(5, 4)])
    assert any("[4, 1]" in warning and "drop_last" in warning for warning in run["warnings"])


def test_reloaded_loaders(kind):
    class Growing(PlainSGD):
        def train_dataloader(self):
            return loader(5 + 3 * self.current_epoch, 4, num_workers=1)

    assert_matches_stock(kind, 2, model=Growing, data=lambda: None, reload_dataloaders_every_n_epochs=1, max_epochs=3)


SCALE = 1.0


class Knobs(Dataset):
    factor = 1.0

    def __init__(self):
        self.rows, self.shift = rows(8), 0.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        x, y, _ = self.rows[index]
        return x * self.factor * SCALE + self.shift, y, torch.tensor(os.getpid())


@pytest.mark.parametrize(
    "turn",
    [
        lambda dataset: setattr(dataset, "shift", 1.0),
        lambda dataset: setattr(Knobs, "factor", 2.0),
        lambda dataset: globals().update(SCALE=3.0),
        lambda dataset: dataset.rows.tensors[0].neg_(),
    ],
)
def test_workers_that_the_strategy_adds_see_what_changed_between_epochs(turn):
    class Turning(PlainSGD):
        def on_train_epoch_start(self):
            if self.current_epoch == 2:
                turn(self.trainer.train_dataloader.dataset)

    setup = {"model": Turning, "data": lambda: DataLoader(Knobs(), 8), "max_epochs": 3}
    run = assert_matches_stock("ddp", 1, {"num_workers": 1}, **setup)
    assert len({step[0] for step in run["seen"]}) == 3


@pytest.mark.parametrize("persistent", [False, True])
def test_the_loaders_own_workers_follow_its_setting(persistent):
    class Lazily(Dataset):
        value = None

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.value = self.value or int(Path("value").read_text())
            return *rows(4)[index][:2], self.value

    class Rewriting(PlainSGD):
        def on_train_epoch_start(self):
            if self.global_rank == 0:
                Path("value").write_text(str(1 + self.current_epoch))

    data = lambda: DataLoader(Lazily(), 4, num_workers=1, persistent_workers=persistent)  # noqa: E731
    assert global_batches(fit("ddp", 2, model=Rewriting, data=data)) == [[1] * 4, [1 if persistent else 2] * 4]


def test_workers_that_run_out_of_shared_memory_are_explained():
    def data():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, resource.RLIM_INFINITY))  # Shared memory is a file.
        return DataLoader(torch.zeros(4, 2**16), 4, num_workers=1)

    assert_all_fail(attempt("ddp", 2, data=data), "ran out of shared memory", 'num_workers="auto"')


@pytest.mark.parametrize("batch_size", [8, 7])
def test_a_declared_batch_size_is_not_divided_twice(batch_size):
    class Dividing(pl.LightningDataModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()

        def train_dataloader(self):
            return loader(16, self.hparams.batch_size // self.trainer.world_size)

        val_dataloader = train_dataloader

    run = assert_matches_stock("ddp", 2, data=lambda: Dividing(batch_size))
    assert run["plan"].global_batch == batch_size
    assert "divided" in str(run["plan"])


@pytest.mark.parametrize("nested", [False, True])
def test_a_distributed_sampler_is_not_sliced_again(nested):
    class Own(PlainSGD):
        def train_dataloader(self):
            sampler = DistributedSampler(range(16), shuffle=False)
            return DataLoader(
                rows(16),
                **{"batch_sampler": BatchSampler(sampler, 4, False)}
                if nested
                else {"sampler": sampler, "batch_size": 4},
            )

    run = fit("ddp", 2, model=Own, data=lambda: None)
    assert run["by_rank"][1][:2] == [[1, 3, 5, 7], [9, 11, 13, 15]]
    assert run["plan"].loaders[0].verdict == "sharded"
    assert_same(run, fit("stock", 1))


def test_uneven_own_shards_stop_together_in_training_and_count_fully_in_evaluation():
    def data():
        return DataLoader(torch.utils.data.Subset(rows(20), [range(12), range(12, 19)][rank()]), batch_size=4)

    run = fit("ddp", 2, data=data, val=data, use_distributed_sampler=False, max_epochs=1)
    assert run["steps"] == 2
    assert "rank 1 ran out after 2 batches" in run["warnings"][0]
    model = PlainSGD()
    model.load_state_dict(run["weights"])
    assert run["metrics"]["val"] == pytest.approx(model.loss(rows(20)[:19]).item(), abs=1e-12)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_whole_stream_gives_each_row_once(kind, workers):
    data = lambda: DataLoader(Stream(rows(17)), batch_size=4, num_workers=workers)  # noqa: E731
    assert assert_matches_stock(kind, 2, data=data, val=data)["plan"].loaders[0].verdict == "sliced"


def test_a_streams_random_draws_do_not_make_it_look_sharded():
    data = lambda: DataLoader(Stream(Augmented(9)), batch_size=4)  # noqa: E731
    assert_same(fit("ddp", 3, data=data, options={"seed": 2}), fit("ddp", 1, data=data, options={"seed": 2}))


def test_items_looked_at_are_not_lost():
    class Once(Stream):
        def __init__(self):
            self.items = iter(rows(8))

        def __iter__(self):
            return self.items

    assert flat(fit("ddp", 2, data=lambda: DataLoader(Once(), batch_size=4), max_epochs=1)) == list(range(8))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("second", [8, 0])
def test_a_stream_that_shards_itself(batched, second):
    def data(second=8):
        own = DataLoader(Stream(rows(20), [range(12), range(12, 12 + second)][rank()]), batch_size=4)
        return type("Batches", (), {"__iter__": lambda _: iter(own)})() if batched else own

    run = fit("ddp", 2, data=data, val=lambda: data(second), max_epochs=1)
    assert global_batches(run) == [[0, 1, 2, 3, 12, 13, 14, 15], [4, 5, 6, 7, 16, 17, 18, 19]]
    growth, shortest = run["warnings"]
    assert ("Divide its batch size by 2" if batched else "batch_size=2") in growth
    assert "rank 1 ran out after 2 batches" in shortest
    model = PlainSGD()
    model.load_state_dict(run["weights"])
    assert run["metrics"]["val"] == pytest.approx(model.loss(rows(20)[: 12 + second]).item(), abs=1e-12)


@pytest.mark.parametrize("stream", [False, True])
def test_per_device_batch_size(kind, stream):
    def data(size):
        return DataLoader(Stream(rows(20)) if stream else rows(20), batch_size=size)

    run = fit(kind, 3, data=lambda: data(2), options={"batch_size_is": "per_device"})
    assert_same(run, fit("stock", 1, data=lambda: data(6)))


@pytest.mark.parametrize(
    "data", [lambda: set(map(tuple, loader(8))), lambda: DataLoader(list(loader()), batch_size=None)]
)
@pytest.mark.slices
def test_finished_batches_are_refused_on_several_devices_only(kind, data):
    assert_all_fail(attempt(kind, 2, data=data), "cannot be split", "use_distributed_sampler=False")
    assert_matches_stock(kind, 1, data=data)


def test_a_sampler_that_differs_by_rank_is_refused():
    data = lambda: DataLoader(rows(16), batch_size=4, sampler=range(rank(), 16, 2))  # noqa: E731
    assert_all_fail(attempt("ddp", 2, data=data), "different global batches", "use_distributed_sampler=False")


def test_datasets_of_different_length_are_refused():
    assert_all_fail(attempt("ddp", 2, data=lambda: loader(16 * rank())), "[0, 16]", "same data on every rank")


def test_a_training_loader_with_no_batch_warns_and_trains_nothing(kind):
    run = fit(kind, 2, data=lambda: loader(0))
    assert_same(run, fit("stock", 1, data=lambda: loader(0)))
    assert run["steps"] == 0
    assert "0 samples" in run["warnings"][0]


class Splitting(pl.LightningDataModule):
    def prepare_data(self):
        torch.rand(3)

    def setup(self, stage):
        self.train, self.val = random_split(rows(16), [12, 4])

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=4)


def test_an_unseeded_split_in_setup_is_one_split():
    def go():
        torch.seed()
        data, model, fitted = Splitting(), PlainSGD(), trainer("ddp", 2)
        fitted.fit(model, data)
        first = data.val.indices
        fitted.test(model, loader(), verbose=False)
        fitted.fit(model, data)
        return first, data.val.indices, report(fitted, model)["steps"]

    first, second = on_ranks(go, 2)
    assert first == second
    assert first[0] == first[1]


def test_an_unseeded_split_before_the_trainer_is_refused():
    def data():
        torch.seed()
        return DataLoader(random_split(rows(64), [48, 16])[0], batch_size=4)

    assert_all_fail(attempt("ddp", 2, data=data), "random_split", "seed_everything")


def test_a_users_combined_loader_is_given_back():
    def go():
        own = loader()
        combined = CombinedLoader([own], "sequential")
        trainer("dp", 2).test(PlainSGD(), combined, verbose=False)
        return combined.flattened[0] is own

    assert succeeded(outcomes(go))[0].value
