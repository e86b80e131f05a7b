import pytest
import torch
from ranks import assert_all_fail, on_ranks
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric
from toys import (
    Augmented,
    PlainSGD,
    Stream,
    assert_matches_stock,
    assert_same,
    attempt,
    fit,
    loader,
    trainer,
    with_loss,
)

from slices.test_losses import FOUND


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", ["class weights", "sum / mask.sum()"])
def test_pieces_add_up_to_the_global_batch(kind, devices, name):
    setup = {"data": lambda: loader(25, 11), "val": lambda: loader(9, 7), "accumulate_grad_batches": 2}
    assert_matches_stock(kind, devices, {"micro_batch_size": 2}, model=with_loss(FOUND[name]), **setup)


def test_dropout_gives_the_same_weights_on_any_process_count():
    def run(devices):
        options = {"micro_batch_size": 3, "seed": 0}
        return fit(
            "ddp", devices, model=lambda: PlainSGD(nn.Dropout(0.5)), data=lambda: loader(23, 10), options=options
        )

    one = run(1)
    assert_same(run(2), one)
    assert_same(run(3), one)


def test_peak_activation_memory_follows_the_piece():
    def peak(micro):
        live = [0, 0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                live[0] += tensor.nbytes
                live[1] = max(live)

            def __del__(self):
                live[0] -= self.tensor.nbytes

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            trainer("ddp", 1, {"micro_batch_size": micro}, max_epochs=1).fit(PlainSGD(), loader(4096, 4096))
        return live[1]

    whole, eighth = on_ranks(lambda: (peak(None), peak(512)))[0]
    assert eighth / whole == pytest.approx(1 / 8, rel=0.01)


class Hungry(PlainSGD):
    """Runs out of memory on more than `fits` rows, but only on the slice that has row 9."""

    fits, in_backward = 2, False

    def __init__(self):
        super().__init__()
        self.rows = SumMetric()

    def loss(self, batch):
        self.rows.update(len(batch[0]))
        self.log("rows", self.rows, on_step=False, on_epoch=True)
        loss = super().loss(batch)
        if len(batch[0]) > self.fits and 9 in batch[2] and getattr(self.trainer.strategy, "options", None):
            if not self.in_backward:
                self.fail()
            loss.register_hook(self.fail)
        return loss

    def fail(self, *_):
        raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_auto_halves_and_counts_nothing_twice(kind, in_backward, stream):
    def data():
        return DataLoader(Stream(Augmented(40)) if stream else Augmented(40), batch_size=16, num_workers=1)

    model = type("Model", (Hungry,), {"in_backward": in_backward})
    setup = {"data": data, "accumulate_grad_batches": 2}
    run = fit(kind, 2, model=model, options={"micro_batch_size": "auto", "seed": 0}, **setup)
    assert_same(run, fit("ddp", 1, model=type("Roomy", (Hungry,), {"fits": 99}), options={"seed": 0}, **setup))
    assert run["metrics"]["rows"] == 40
    assert run["plan"].micro_batch_size == 2


def test_auto_gives_up_at_one_sample():
    model = type("Model", (Hungry,), {"fits": 0})
    assert_all_fail(attempt("ddp", 2, model=model, options={"micro_batch_size": "auto"}), "micro-batches of 1 sample")


def test_the_plan_says_when_devices_stay_idle():
    plan = fit("ddp", 3, options={"micro_batch_size": 4})["plan"]
    assert plan.slices == (4, 4, 0)
    assert any("leaves 1 of 3 devices idle" in note for note in plan.warnings)


@pytest.mark.parametrize(("kind", "devices", "micro"), [("ddp", 1, 3), ("dp", 3, None)])
def test_batch_hooks_see_the_whole_batch_once(kind, devices, micro):
    class Watching(PlainSGD):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "rows": batch[2]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.seen.append((batch[2].tolist(), outputs["rows"].tolist(), round(outputs["loss"].item(), 9)))

    setup = {"model": Watching, "data": lambda: loader(10, 8)}
    assert fit(kind, devices, options={"micro_batch_size": micro}, **setup)["seen"] == fit("stock", 1, **setup)["seen"]


@pytest.mark.slices
def test_a_hook_that_edits_the_joined_batch_is_refused():
    class Editing(PlainSGD):
        def on_train_batch_start(self, batch, batch_idx):
            batch[0].mul_(2)

    assert_all_fail(attempt("dp", 2, model=Editing), "on_after_batch_transfer")


def test_transfer_hooks_run_on_every_piece(kind):
    class Transferring(PlainSGD):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] + 1, *batch[1:]]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [batch[0] * 2, *batch[1:]]

    assert_matches_stock(kind, 2, {"micro_batch_size": 3}, model=Transferring, val=loader)
