"""Detectors give the one-device run, and never gather their feature maps."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_dpx.view.rules import pieces
from view.sharing import Model, assert_shared

CHANNELS, SIDE = 8, 24


def images(side):
    def sample(number):
        corners = torch.rand(1 + number % 3, 2).double() * side / 3
        boxes = torch.cat([corners, corners + 2 + torch.rand_like(corners) * side / 2], 1)
        image = torch.rand(3, side - number % 4, side - number % 3).double()
        return image, {"boxes": boxes, "labels": torch.randint(1, 3, (len(boxes),))}

    return DataLoader(list(map(sample, range(6))), 4, collate_fn=lambda own: tuple(zip(*own)))


def backbone():
    layers = nn.Conv2d(3, CHANNELS, 3, 2, 1), nn.BatchNorm2d(CHANNELS), nn.Tanh(), nn.Dropout2d(0.2)
    return nn.Sequential(*layers, nn.Conv2d(CHANNELS, CHANNELS, 3, 1, 1))


def pixels_at_corners(x, regions, scale, height, width, sampling_ratio, aligned):
    image, left, top = (regions[:, :3] * torch.tensor([1, scale, scale])).long().T
    return x[image, :, top, left, None, None].repeat(1, 1, height, width)


def two_stages():
    """With an operator of roi_align's name and schema, where torchvision is not installed."""
    try:
        import torchvision  # noqa: F401
    except (ImportError, RuntimeError):
        if not hasattr(torch.ops.torchvision, "roi_align"):
            schema = "(Tensor x, Tensor rois, float scale, int height, int width, int ratio, bool aligned) -> Tensor"
            torch.library.define("torchvision::roi_align", schema)
            torch.library.impl("torchvision::roi_align", "CompositeImplicitAutograd", pixels_at_corners)

    def step(model, batch):
        pictures, targets = batch
        padded = pictures[0].new_zeros(len(pictures), 3, SIDE, SIDE)
        for picture, place in zip(pictures, padded):
            place[:, : picture.shape[1], : picture.shape[2]].copy_(picture)
        features = model.backbone(padded)
        regions = torch.cat([F.pad(each["boxes"], (1, 0), value=place) for place, each in enumerate(targets)])
        levels = (regions[:, 3] - regions[:, 1]).argsort().argsort().clamp(max=1)  # The first has one region.
        pooled = torch.zeros(len(regions), CHANNELS, 2, 2, dtype=features.dtype)
        for level in (1, 0, 2):
            (own,) = torch.where(levels == level)
            pooled[own] = torch.ops.torchvision.roi_align(features * (level + 1), regions[own], 0.5, 2, 2, 2, False)
        return F.cross_entropy(model.head(F.dropout(pooled.flatten(1), 0.2)), torch.cat([t["labels"] for t in targets]))

    return Model(step, lambda: {"backbone": backbone(), "head": nn.Linear(4 * CHANNELS, 3)}), images(SIDE)


def test_regions_are_pooled_where_their_images_are():
    assert_shared({"two stages": two_stages}, others=[("ddp", 3), ("dp", 2)], most_gathered=4 * CHANNELS)


@pytest.mark.slow
def test_torchvisions_detectors(monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_ELEMENTS", 1000)  # So that RetinaNet's images stay on their devices.
    detection = pytest.importorskip("torchvision.models.detection", exc_type=ImportError)

    def case(kind, **options):
        def parts():
            body = nn.Sequential(backbone(), nn.Conv2d(CHANNELS, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 2, 1))
            pyramid = detection.backbone_utils.BackboneWithFPN(body, {"1": "0", "2": "1"}, [16, 16], 32)
            anchors = detection.anchor_utils.AnchorGenerator(((16,), (32,), (64,)), ((1.0,),) * 3)
            name = "rpn_anchor_generator" if "RCNN" in kind.__name__ else "anchor_generator"
            return {"net": kind(pyramid, 3, min_size=64, max_size=64, **{name: anchors}, **options)}

        return lambda: (Model(lambda model, batch: sum(model.net(*batch).values()), parts), images(64))

    cases = {"Faster R-CNN": case(detection.FasterRCNN, box_batch_size_per_image=8)}
    cases |= {kind.__name__: case(kind) for kind in (detection.RetinaNet, detection.FCOS)}
    assert_shared(cases, [("ddp", 3)], most_gathered=4 * 336 * 4)  # The heads' four numbers an anchor.
