"""A tensor subclass in the batch is cut, and keeps its class and its metadata."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchmetrics import MeanAbsoluteError
from toys import assert_matches_stock, assert_same, fit

from view.sharing import Model, assert_shared


class Bare(Tensor):
    """Has torch's default: every result is of this class."""


class Measured(Tensor):
    """Hands its unit on, in the manner of MONAI's MetaTensor."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        source = next((each for each in args if isinstance(each, cls)), None)
        if isinstance(result, cls) and source is not None:
            result.__dict__ = dict(vars(source))
        return result


class Image(Tensor):
    """In the manner of torchvision's tv_tensors: it never calls on to its base, and most results are plain."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if not all(issubclass(cls, each) for each in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result.as_subclass(cls) if func in {Tensor.clone, Tensor.detach} or func is Tensor.to else result


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def described(x):
    kinds = [kind.__name__ for kind in (Bare, Measured, Image) if isinstance(x, kind)]
    return kinds, dict(vars(x)) if kinds else {}, list(x.shape)


def step(model, batch):
    x, y = batch
    hidden = checkpoint(model.first, x, use_reentrant=False)
    assert hidden.relu_() is hidden
    hidden.register_hook(lambda gradient: model.seen.append(round(gradient.norm().item(), 9)))
    made = torch.ones(2).as_subclass(type(x))
    others = x.clone(), x[0], x.as_subclass(Tensor), y[:, None] * x, made + 1, pickle.loads(pickle.dumps(x))
    model.seen += [described(each) for each in (x, hidden, *others)]
    model.kept.append(hidden.detach())
    again = model.last(hidden.roll(1, 0)[1:])
    return F.cross_entropy(model.last(Doubling.apply(hidden)), y) + again.square().mean() * y.double().mean()


class Keeping(Model):
    def __init__(self, rate):
        parts = lambda: {"first": nn.Sequential(nn.Linear(4, 16), nn.Dropout(rate)), "last": nn.Linear(16, 3)}  # noqa: E731
        super().__init__(step, parts)
        self.kept = []

    def on_train_epoch_end(self):
        kept = copy.deepcopy([each.as_subclass(Tensor) for each in self.kept])
        self.seen += [(type(each), described(each)) for each in self.kept] + [round(torch.cat(kept).sum().item(), 6)]


def samples(kind):
    values = torch.randn(14, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    made = [(row.as_subclass(kind), number % 3) for number, row in enumerate(values)]
    for number, (row, _) in enumerate(made if kind is Measured else ()):
        row.unit = number
    return made


def collating(kind):
    def collate(own):
        x, y = default_collate(own)
        x = x.as_subclass(kind)
        x.unit = y.tolist()
        return x, y

    return collate


LOADERS = {
    "bare": lambda: DataLoader(samples(Bare), 8),
    "with attributes": lambda: DataLoader(samples(Tensor), 8, collate_fn=collating(Measured)),
    "from workers": lambda: DataLoader(samples(Tensor), 8, collate_fn=collating(Measured), num_workers=1),
    "as in torchvision": lambda: DataLoader(samples(Tensor), 8, collate_fn=collating(Image)),
}


def test_subclasses_are_shared_with_dropout():
    cases = {name: lambda data=data: (Keeping(0.3), data()) for name, data in LOADERS.items()}
    one, *others = assert_shared(cases, others=[("dp", 2)])
    assert all(runs[name]["seen"] == one[name]["seen"] for runs in others for name in cases)


@pytest.mark.parametrize("name", ["with attributes", "as in torchvision"])
def test_classes_and_attributes_are_those_of_stock(name):
    setup = {"model": lambda: Keeping(0), "data": LOADERS[name], "max_epochs": 1}
    run = assert_matches_stock("ddp", 3, {"view": "global"}, **setup)
    assert run["seen"] == fit("stock", 1, **setup)["seen"]


def test_attributes_from_the_default_collator_are_those_of_all_rows():
    def collate(own, collate_fn_map):
        x = torch.stack(own)
        x.unit = [each.unit for each in own]
        return x

    setup = {"model": lambda: Keeping(0), "data": lambda: DataLoader(samples(Measured), 8), "max_epochs": 1}
    with mock.patch.dict(default_collate_fn_map, {Measured: collate}):
        run, stock = fit("ddp", 2, options={"view": "global"}, **setup), fit("stock", 1, **setup)
    assert_same(run, stock)
    assert run["by_rank"] == [stock["seen"]] * 2
    assert run["seen"][0] == (["Measured"], {"unit": list(range(8))}, [8, 4])


def segmentation():
    from monai import data, inferers, losses, metrics, networks, transforms

    class Segmenting(Model):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch["image"])
            assert isinstance(logits, data.MetaTensor) and logits.is_batch
            self.seen.append((logits.affine.tolist(), logits.meta["name"], logits[1].meta["name"]))
            return losses.DiceLoss(to_onehot_y=True, softmax=True)(logits, batch["label"])

        def validation_step(self, batch, batch_idx):
            logits = inferers.sliding_window_inference(batch["image"], (8, 8), 4, self.net)
            masks = [transforms.AsDiscrete(argmax=True)(each) for each in data.decollate_batch(logits)]
            self.seen += [(type(each), each.meta["name"], each.affine.tolist()) for each in masks]
            self.log("dice", metrics.DiceMetric()(masks, data.decollate_batch(batch["label"])).mean())

    def sample(number):
        image = data.MetaTensor(torch.randn(1, 12, 12), torch.eye(4) * (number + 1), {"name": f"scan {number}"})
        return {"image": image.double(), "label": (image > 0).double()}

    loader = data.DataLoader([sample(number) for number in range(8)], batch_size=4)
    parts = lambda: {"net": networks.nets.UNet(2, 1, 2, (4, 8), (2,), num_res_units=1, dropout=0.2)}  # noqa: E731
    return Segmenting(None, parts), loader, loader


@pytest.mark.slow
def test_monai():
    pytest.importorskip("monai")
    one, *ranks = assert_shared({"case": segmentation})
    assert [runs["case"]["seen"] for runs in ranks] == [one["case"]["seen"]] * 2
    assert one["case"]["seen"][0][1:] == (["scan 0", "scan 1", "scan 2", "scan 3"], "scan 1")


class Watching(Keeping):
    """Hands its tensors to what else a step may do with them."""

    def __init__(self, asks):
        super().__init__(0)
        self.asks, self.error = asks, MeanAbsoluteError().set_dtype(torch.float64)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]

    def training_step(self, batch, batch_idx):
        x = batch[0].requires_grad_()
        if self.asks and self.global_rank == 0:
            self.seen.append(described(x[1:]))
        logits = self.last(checkpoint(self.first, x, use_reentrant=True))
        penalty = self.last(self.first(x)).tanh().sum()
        (slope,) = torch.autograd.grad(penalty, x, create_graph=True)
        loss = F.cross_entropy(logits, batch[1]) + slope.square().mean()
        self.log_dict({"loss": loss, "error": self.error(logits[:, 0], batch[1])})
        return {"loss": loss, "logits": logits.detach(), "copy": copy.deepcopy(x.detach().as_subclass(Tensor))}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += [described(batch[0]), round(outputs["logits"].sum().item() + outputs["copy"].sum().item(), 9)]

    def on_train_epoch_end(self):
        pass


@pytest.mark.parametrize("asks", [False, True])
def test_hooks_logs_and_gradients_of_a_subclass(asks):
    setup = {"model": lambda: Watching(asks), "data": LOADERS["with attributes"], "max_epochs": 1}
    run = assert_matches_stock("ddp", 2, {"view": "global"}, **setup)
    assert run["seen"] == fit("stock", 1, **setup)["seen"]
