"""The models and datasets of the benchmark."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
    steps: int  # Timed. Stock takes about two seconds for them, on two CPU ranks.
    usual_workers: int = 0  # What one would choose without measuring. If there are any, the tuner has its say too.
    tuned_workers: int = 0  # Its count, once it has been asked.
    spare_batches: int = 100  # So that workers still read ahead in the last timed step.

    @property
    def samples(self) -> int:
        return (self.warm_up + self.steps + 1 + self.spare_batches) * self.batch


def mlp(*widths: int) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Transformer(nn.Module):
    def __init__(self, *, layers: int = 2, width: int = 256, dropout: float = 0.0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, CLASSES)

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


def tokens(count: int, length: int = 64) -> Dataset:
    return TensorDataset(torch.randint(1000, (count, length)), torch.randint(CLASSES, (count,)))


class Rows(Dataset):
    """Indexes two tensors, as a TensorDataset does, in code that a strategy knows nothing about."""

    def __init__(self, count: int) -> None:
        self.inputs = torch.randn(count, 64)
        self.labels = torch.randint(CLASSES, (count,))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


class Lookups(Dataset):
    """One tensor lookup a sample: the least that a dataset can do, so that any cost of seeding shows."""

    def __init__(self, count: int) -> None:
        self.inputs = torch.randn(count, 64)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], index % CLASSES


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


small_model = partial(mlp, 64, 64, CLASSES)

WORKLOADS = {
    "small": Workload(small_model, vectors(64), 64, 20, 120),
    "many rows": Workload(small_model, Rows, 8192, 2, 14, spare_batches=1),
    "one lookup": Workload(small_model, Lookups, 8192, 2, 40, spare_batches=1),
    "deep": Workload(partial(Transformer, layers=12, width=16), partial(tokens, length=4), 8, 3, 20),
    "wide": Workload(partial(mlp, 1024, 2048, 2048, 2048, CLASSES), vectors(1024), 64, 3, 10),
    "transformer": Workload(Transformer, tokens, 16, 3, 14),
    "dropout": Workload(partial(Transformer, dropout=0.1), tokens, 16, 3, 12),
    "waiting": Workload(small_model, Waiting, 32, 70, 100, usual_workers=4),
    "jpeg": Workload(conv_net, Jpegs, 64, 3, 20),
}
