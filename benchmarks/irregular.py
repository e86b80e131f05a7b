"""Race the global view on batches without a row for each sample: python benchmarks/irregular.py [--rounds 5]

The workloads are a graph net, a detector and packed rows. Contenders take turns within each round, on one thread a
rank, and each ratio is taken within a round. Bytes are all that rank 0 sends, with its gradients and its batches.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import lightning.pytorch as pl
import psutil
import torch
import torch.nn.functional as F
from processes import in_turns, measure, prepare_to_fork, spread
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINConv, global_add_pool

from lightning_dpx import DPXDDPStrategy
from lightning_dpx.comm.rank import current_rank

WARM_UP = 2
CLASSES = 20


class GraphNet(nn.Module):
    """A GIN of four layers, on graphs with the size and the degree of molecules."""

    def __init__(self, width: int = 300) -> None:
        super().__init__()
        self.atoms = nn.Embedding(100, width)
        self.convs = nn.ModuleList(
            GINConv(nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)))
            for _ in range(4)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(4))
        self.head = nn.Linear(width, CLASSES)

    @staticmethod
    def sample() -> Data:
        nodes = int(torch.randint(12, 40, ()))
        bonds = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
        return Data(torch.randint(100, (nodes,)), torch.cat([bonds, bonds.flip(0)], 1), y=torch.randint(CLASSES, (1,)))

    collate = staticmethod(Batch.from_data_list)

    def forward(self, graphs: Batch) -> Tensor:
        x = self.atoms(graphs.x)
        for conv, norm in zip(self.convs, self.norms):
            x = F.dropout(norm(conv(x, graphs.edge_index)).relu(), 0.1)
        return F.cross_entropy(self.head(global_add_pool(x, graphs.batch)), graphs.y)


class Detector(nn.Module):
    """In the manner of torchvision's RetinaNet: it pads a list of images, and matches and scores each image alone."""

    STRIDE = 8
    SIDES = (16, 32, 64)

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            layer
            for (inputs, outputs), stride in zip(pairwise((3, 32, 64, 64, 128, 128, 128)), (2, 2, 1, 2, 1, 1))
            for layer in (nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
        ]
        tower = [layer for _ in range(4) for layer in (nn.Conv2d(128, 128, 3, 1, 1), nn.ReLU())]
        self.backbone = nn.Sequential(*blocks, nn.Dropout2d(0.1), *tower)
        self.classes, self.boxes = (nn.Conv2d(128, len(self.SIDES) * each, 3, 1, 1) for each in (CLASSES, 4))

    @staticmethod
    def sample() -> tuple[Tensor, dict[str, Tensor]]:
        corners = torch.rand(5, 2) * 100
        boxes = torch.cat([corners, corners + 12 + torch.rand(5, 2) * 50], 1)
        image = torch.rand(3, *torch.randint(161, 193, (2,)).tolist())
        return image, {"boxes": boxes, "labels": torch.randint(CLASSES, (5,))}

    @staticmethod
    def collate(samples: list[Any]) -> tuple[Any, ...]:
        return tuple(zip(*samples))

    def forward(self, batch: tuple[Any, ...]) -> Tensor:
        images, targets = batch
        padded = images[0].new_zeros(len(images), 3, 192, 192)
        for place, image in enumerate(images):
            padded[place, :, : image.shape[1], : image.shape[2]].copy_(image)
        features = self.backbone(padded)
        logits = self.classes(features).permute(0, 2, 3, 1).reshape(len(images), -1, CLASSES)
        offsets = self.boxes(features).permute(0, 2, 3, 1).reshape(len(images), -1, 4)
        steps = (torch.arange(features.shape[-1]) + 0.5) * self.STRIDE
        grid = torch.cartesian_prod(steps, steps, torch.tensor(self.SIDES) / 2)
        anchors = torch.cat([grid[:, :2] - grid[:, 2:], grid[:, :2] + grid[:, 2:]], 1)
        return sum(map(partial(self.loss_of_image, anchors), logits, offsets, targets)) / len(images)

    @staticmethod
    def loss_of_image(anchors: Tensor, logits: Tensor, offsets: Tensor, target: dict[str, Tensor]) -> Tensor:
        boxes = target["boxes"][:, None]
        overlaps = (boxes[..., 2:].minimum(anchors[:, 2:]) - boxes[..., :2].maximum(anchors[:, :2])).relu().prod(-1)
        areas = [(each[..., 2:] - each[..., :2]).prod(-1) for each in (boxes, anchors)]
        best, matches = (overlaps / (areas[0] + areas[1] - overlaps)).max(0)
        is_object, is_clear = best > 0.5, (best > 0.5) | (best < 0.4)
        truth = torch.zeros_like(logits)
        truth[is_object, target["labels"][matches[is_object]]] = 1.0
        logits, truth = logits[is_clear], truth[is_clear]
        focal = F.binary_cross_entropy_with_logits(logits, truth, reduction="none") * (logits.sigmoid() - truth) ** 2
        wanted = (target["boxes"][matches[is_object]] - anchors[is_object]) / 16
        return (focal.sum() + F.l1_loss(offsets[is_object], wanted, reduction="sum")) / is_object.sum().clamp(min=1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.inputs = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *layers, nn.Dropout(0.1))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.inputs(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.output(F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PackedRows(nn.Module):
    """A language model on one row [1, T] of all the batch's texts, with a block-causal mask."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(1000, width), nn.Embedding(192, width)
        self.blocks = nn.ModuleList(Block(width, 4) for _ in range(3))
        self.head = nn.Linear(width, 1000)

    @staticmethod
    def sample() -> Tensor:
        return torch.randint(1000, (int(torch.randint(32, 192, ())),))

    @staticmethod
    def collate(texts: list[Tensor]) -> tuple[Tensor, Tensor]:
        return torch.cat(texts)[None], torch.cat([torch.arange(len(text)) for text in texts])[None]

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        tokens, places = batch
        texts = (places[0] == 0).cumsum(0)
        mask = (texts[:, None] == texts).tril()
        x = self.words(tokens) + self.places(places)
        for block in self.blocks:
            x = block(x, mask)
        return F.cross_entropy(self.head(x)[0, :-1], tokens.masked_fill(places == 0, -100)[0, 1:])


class Cost(NamedTuple):
    """Of rank 0, since it began or for a step."""

    seconds: float
    cpu_seconds: float
    bytes_sent: float
    exchanges: float

    @classmethod
    def so_far(cls) -> "Cost":
        rank = current_rank()
        exchanges = getattr(rank and rank.group, "exchanges", 0)
        return cls(time.perf_counter(), time.process_time(), psutil.Process().io_counters().write_chars, exchanges)


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.costs: list[Cost] = []

    def training_step(self, batch: Any) -> Tensor:
        self.costs.append(Cost.so_far())
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)


WORKLOADS: dict[str, tuple[Any, int]] = {
    "graphs": (GraphNet, 128),
    "detector": (Detector, 8),
    "packed": (PackedRows, 16),
}
CONTENDERS: dict[str, tuple[Callable[[], Any], int]] = {
    "default": (DPXDDPStrategy, 2),
    "slices": (partial(DPXDDPStrategy, view="slice"), 2),
    "one device": (DPXDDPStrategy, 1),
    "stock, one device": (lambda: "auto", 1),
}


def cost_of_a_step(workload: str, contender: str, steps: int) -> Cost:
    (kind, batch), (strategy, ranks) = WORKLOADS[workload], CONTENDERS[contender]
    torch.manual_seed(0)
    total = WARM_UP + steps + 1
    loader = DataLoader([kind.sample() for _ in range((total + 4) * batch)], batch, collate_fn=kind.collate)
    module = Module(kind())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(strategy=strategy(), accelerator="cpu", devices=ranks, max_steps=total, **quiet)
    trainer.fit(module, loader)
    assert contender != "default" or trainer.strategy.plan.view == "global", trainer.strategy.plan.view_reason
    return Cost(*((last - first) / steps for first, last in zip(module.costs[-1 - steps], module.costs[-1])))


def race(workload: str, contenders: list[str], rounds: int, steps: int) -> None:
    def run(contender: str, _: int) -> Cost:
        return measure(partial(cost_of_a_step, workload, contender, steps), CONTENDERS[contender][1])[0]

    costs = in_turns(contenders, rounds, run)
    columns = "ms a step", "CPU ms", "MB sent", "exchanges", f"speed of {contenders[0]}, times this (range)"
    print(f"\n| {workload} | {' | '.join(columns)} |\n{'|---' * 6}|")
    for each, own in costs.items():
        seconds, cpu_seconds, sent, exchanges = map(statistics.median, zip(*own))
        ratios = [theirs.seconds / first.seconds for theirs, first in zip(own, costs[contenders[0]])]
        cells = f"{seconds * 1e3:.0f} | {cpu_seconds * 1e3:.0f} | {sent / 1e6:.2f} | {exchanges:.0f} | {spread(ratios)}"
        print(f"| {each} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=6, help="timed steps of each run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    given = parser.parse_args()
    prepare_to_fork()
    for workload in given.workloads:
        race(workload, given.contenders, given.rounds, given.steps)


if __name__ == "__main__":
    main()
