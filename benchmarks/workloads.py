"""The models and datasets of the benchmark."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    dataset: Callable[[int], Dataset]  # Of that many samples.
    batch: int  # Global.
    warm_up: int
    steps: int
    peer_workers: int = 0
    dpx_workers: int | str | None = None


def mlp(*widths: int) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, 256)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(256, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def conv_net() -> nn.Module:
    blocks = [
        layer
        for inputs, outputs in pairwise((3, 32, 64, 128, 128))
        for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))


def vectors(width: int) -> Callable[[int], Dataset]:
    return lambda count: TensorDataset(torch.randn(count, width), torch.randint(CLASSES, (count,)))


def tokens(count: int) -> Dataset:
    return TensorDataset(torch.randint(1000, (count, 64)), torch.randint(CLASSES, (count,)))


class Waiting(Dataset):
    """Each sample waits 4 ms, as on network storage."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(0.004)
        return torch.full((64,), index / self.count), index % CLASSES


class Jpegs(Dataset):
    """Decodes a 128 x 128 JPEG for each sample, and takes a random 64 x 64 crop."""

    def __init__(self, count: int) -> None:
        self.count, self.files = count, []
        for seed in range(64):
            coarse = np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)
            file = io.BytesIO()
            Image.fromarray(coarse).resize((128, 128), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        pixels = np.array(Image.open(io.BytesIO(self.files[index % len(self.files)])))
        top, left = torch.randint(64, (2,)).tolist()
        return torch.from_numpy(pixels[top : top + 64, left : left + 64]).permute(2, 0, 1) / 255, index % CLASSES


WORKLOADS = {
    "wide": Workload(lambda: mlp(1024, 2048, 2048, 2048, CLASSES), vectors(1024), 64, 4, 16),
    "transformer": Workload(Transformer, tokens, 16, 4, 30),
    "small": Workload(lambda: mlp(64, 64, CLASSES), vectors(64), 64, 30, 300),
    "waiting": Workload(lambda: mlp(64, 64, CLASSES), Waiting, 32, 100, 150, peer_workers=4, dpx_workers="auto"),
    "jpeg": Workload(conv_net, Jpegs, 64, 4, 30),
}
