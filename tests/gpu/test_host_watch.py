"""The user learns when the host bounds a run, and the host does not wait for that."""

import pytest
from ranks import on_ranks
from simulated import cuda, device
from toys import PlainSGD, loader, trainer

from lightning_dpx.parallel.host_watch import SAMPLES, WARM_UP

STEPS = WARM_UP + SAMPLES + 2


def notes_of(model, kind="ddp", devices=1, batch_size=4, **settings):
    fitted = trainer(kind, devices, max_epochs=1, **settings)
    fitted.fit(model, loader(STEPS * batch_size * settings.get("accumulate_grad_batches", 1), batch_size))
    return [each for each in fitted.strategy.plan.warnings if "host bounds" in each]


@pytest.mark.gpu
def test_a_tiny_model_is_bound_by_the_host():
    ((note,),) = on_ranks(lambda: notes_of(PlainSGD()))
    assert "torch.compile" in note


@pytest.mark.simulated
def test_so_are_dealt_batches():
    assert len(on_ranks(lambda: notes_of(PlainSGD(), "ddp", 2, 1, accumulate_grad_batches=2), 2)[0]) == 1


@pytest.mark.simulated
def test_a_gpu_with_work_left_is_not_reported_and_nothing_waits(monkeypatch):
    monkeypatch.setattr(cuda.Event, "elapsed_time", lambda self, later: 50.0)

    class Counting(PlainSGD):
        def training_step(self, batch, batch_idx):
            self.seen.append(len(device.waits))
            return self.loss(batch)

    def run():
        model = Counting()
        return notes_of(model), model.seen[WARM_UP - 1 :]

    ((notes, waits),) = on_ranks(run)
    assert notes == []
    assert len(set(waits)) == 1
