"""The job that ``dpx train`` runs by default: a small convolutional net on handwritten digits.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). The net has no dropout, and no bias in front of BatchNorm, whose gradient would be
rounding noise.
"""

import math
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import lightning.pytorch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

from lightning_dpx.adapter import lightning_types
from lightning_dpx.errors import ConfigurationError


def _block(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.GELU())


class _Net(lightning_types.LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.1) -> None:
        super().__init__()
        if type(width) is not int or not 1 <= width <= 4096:
            raise ConfigurationError(f"width={width!r} is not valid. Pass a whole number from 1 to 4096.")
        if type(lr) is bool or not isinstance(lr, int | float) or not 0 <= lr < math.inf:
            raise ConfigurationError(f"lr={lr!r} is not valid. Pass a number of at least 0.")
        self.lr = lr
        self.features = nn.Sequential(_block(1, width, 1), _block(width, 2 * width, 2), nn.Flatten())
        self.head = nn.Linear(2 * width * 16, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels, label_smoothing=0.05)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def _evaluate(self, batch: list[Tensor], stage: str) -> None:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.log(f"{stage}_loss", F.cross_entropy(logits, labels))
        self.log(f"{stage}_accuracy", self.accuracy, prog_bar=True)

    def validation_step(self, batch: list[Tensor]) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: list[Tensor]) -> None:
        self._evaluate(batch, "test")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9, weight_decay=5e-4)
        steps = max(2, int(self.trainer.estimated_stepping_batches))

        def up_and_down(step: int) -> float:
            return max(0.0, min((step + 1) / (0.3 * steps), (steps - step) / (0.7 * steps)))

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, up_and_down)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Digits(lightning_types.LightningDataModule):
    def __init__(self, batch_size: int = 64) -> None:
        super().__init__()
        if find_spec("sklearn") is None:
            raise ConfigurationError(
                'The digits come with scikit-learn. Install the demo extra: pip install ".[demo]" in the '
                "lightning-dpx checkout, or pip install scikit-learn."
            )
        if type(batch_size) is not int or batch_size < 1:
            raise ConfigurationError(f"batch_size={batch_size!r} is not valid. Pass a whole number of at least 1.")
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
        everything = TensorDataset(images, torch.tensor(digits.target))
        self.train, self.val, self.test = random_split(everything, [1257, 180, 360], torch.Generator().manual_seed(0))

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size)


class DigitsNet(_Net, lightning.pytorch.LightningModule):
    """A small convolutional classifier for the digits."""


class Digits(_Digits, lightning.pytorch.LightningDataModule):
    """The 1,797 digits of 8 x 8 pixels, split for training, validation and test."""


@cache
def __getattr__(name: str) -> Any:
    """The same classes for ``pytorch_lightning``, which is imported only when they are wanted."""
    bases = {"_StandaloneNet": (_Net, "LightningModule"), "_StandaloneDigits": (_Digits, "LightningDataModule")}
    if name not in bases:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    own, lightnings = bases[name]
    return type(name, (own, getattr(import_module("pytorch_lightning"), lightnings)), {"__module__": __name__})


def model(namespace: str = "lightning.pytorch", **settings: Any) -> _Net:
    return __getattr__("_StandaloneNet")(**settings) if namespace == "pytorch_lightning" else DigitsNet(**settings)


def data(namespace: str = "lightning.pytorch", **settings: Any) -> _Digits:
    return __getattr__("_StandaloneDigits")(**settings) if namespace == "pytorch_lightning" else Digits(**settings)
