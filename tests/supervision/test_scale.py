"""What a rank asks of the others and of the store, in counts that do not depend on the machine."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import ROOT, on_ranks, outcomes, succeeded
from toys import PlainSGD, fit, loader, trainer

from lightning_dpx import latest_checkpoint
from lightning_dpx.checkpoint import latest
from lightning_dpx.supervision.stalls import StallWatch, Status


@pytest.fixture
def costs(monkeypatch):
    pytest.importorskip("PIL", reason="the benchmark needs pillow")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def in_a_process(*arguments):
        import scale

        return on_ranks(lambda: scale.costs(*arguments), environment=lambda _: {"LOCAL_RANK": "0"})[0]

    return in_a_process


def test_a_thousand_ranks_send_no_more_than_eight_and_leave_the_store_alone(costs):
    few, many = (costs(ranks, 20, 30, 0.05) for ranks in (8, 1024))
    assert many.control_bytes <= 5 * few.control_bytes  # 36 teammates against 8.
    assert many.requests == 0


def test_one_rank_reads_the_statuses_of_a_stall():
    class Counting:
        requests = 0

        def __getattr__(self, name):
            Counting.requests += 1
            return getattr(store, name)

    store = dist.HashStore()
    watches = [StallWatch(Counting(), rank, 1024, 100, lambda: "its stack\n") for rank in range(1024)]
    for quiet in (20, 60):
        for rank, watch in enumerate(watches):
            watch._exchanges = -1  # So that each look takes the wait for as long as the quiet.
            assert watch.look(Status(7, 3, waits=rank != 900), quiet) is None
    assert Counting.requests <= 4 * 1024


@pytest.mark.slices
def test_metric_states_at_a_save_reach_rank_0_only(tmp_path):
    class Measuring(PlainSGD):
        def __init__(self):
            super().__init__()
            self.rows = tm.CatMetric()

        def loss(self, batch):
            self.rows.update(batch[2])
            return super().loss(batch)

        def on_save_checkpoint(self, checkpoint):
            self.saved = checkpoint

    def go():
        fitted, model = trainer("ddp", 2, max_steps=1), Measuring()
        fitted.fit(model, loader())
        fitted.save_checkpoint(tmp_path / "a.ckpt")
        states = model.saved.get("lightning_dpx_tensors", {}).get("metrics", {}).get("rows", [])
        return [torch.cat(state["value"]).tolist() for state in states]

    assert on_ranks(go, 2) == [[[0, 1, 2, 3], [4, 5, 6, 7]], []]


def test_one_rank_reads_the_files_for_latest_checkpoint(tmp_path, monkeypatch):
    def reading(path, *, verify):
        with open("read", "a") as log:
            log.write(f"{Path(path).name}\n")
        time.sleep(0.3 * verify)
        return read_header(path, verify=verify)

    def on_three_ranks():
        Path("read").write_text("")
        results = succeeded(outcomes(lambda: latest_checkpoint("saved"), 3, environment=lambda _: {"WORLD_SIZE": "3"}))
        (answer,) = {(Path(result.value).name, len(result.warnings)) for result in results}
        return answer, sorted(Path("read").read_text().split())

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit("ddp", 1, callbacks=lambda: [saver], enable_checkpointing=True)
    read_header = latest._read_header
    monkeypatch.setattr(latest, "_read_header", reading)
    assert on_three_ranks() == (("epoch=1.ckpt", 0), ["epoch=0.ckpt", "epoch=1.ckpt", "epoch=1.ckpt"])
    Path("saved/epoch=1.ckpt").write_bytes(b"PK cut off")
    assert on_three_ranks() == (("epoch=0.ckpt", 1), ["epoch=0.ckpt", "epoch=0.ckpt", "epoch=1.ckpt"])
