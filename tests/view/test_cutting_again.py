"""Work that has no row for each sample stays in the global view, and is shared."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate
from toys import assert_matches_stock, loader, rows

from lightning_dpx.data.cutting import cut_dims, tensors_in
from lightning_dpx.view.cut_policy import CutPolicy
from view.sharing import Model, assert_shared, run_cases


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 16), nn.Linear(16, outputs))


def with_mlp(step, **options):
    return lambda: (Model(step, lambda: {"net": mlp()}), loader(16, 8, **options))


def with_words(step, collate=None, **options):
    parts = lambda: {"words": nn.Embedding(20, 8), "net": mlp(8, 20)}  # noqa: E731
    return lambda: (Model(step, parts), DataLoader(range(16), 8, collate_fn=collate, **options))


def tokens(numbers, length=20):
    return (torch.tensor(numbers)[:, None] * 7 + torch.arange(length) ** 2) % 20


def next_token(model, ids):
    return F.cross_entropy(model.net(model.words(ids))[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def pairs(numbers):
    return {"ids": torch.cat([tokens(numbers), tokens(numbers).flip(1)])}


def preference(model, batch):
    ids = batch["ids"]
    scores = model.net(model.words(ids)).log_softmax(-1).gather(-1, ids[..., None]).mean((1, 2))
    chosen, rejected = scores.chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def detector():
    def step(model, batch):
        images, targets = batch
        padded = images[0].new_zeros(len(images), 3, 8, 8)
        for image, place in zip(images, padded):
            place[:, : image.shape[1], : image.shape[2]].copy_(image)
        boxes = model.net(padded).mean((2, 3))
        model.seen += [len(boxes.tolist())]
        return sum(F.mse_loss(box, target["box"]) for box, target in zip(boxes, targets))

    def parts():
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout2d(0.2), nn.Conv2d(8, 4, 3)
        return {"net": nn.Sequential(*layers)}

    samples = [(torch.randn(3, 5 + n % 4, 8 - n % 3).double(), {"box": torch.rand(4).double()}) for n in range(16)]
    return Model(step, parts), DataLoader(samples, 8, collate_fn=lambda own: tuple(zip(*own)))


class Opaque:
    def __init__(self, samples):
        self.x = default_collate(samples)[0].repeat(3, 1)[1:]


def forces(model, batch):
    positions = batch.x.requires_grad_()
    energy = model.net(positions).sum()
    (force,) = torch.autograd.grad(energy, positions, create_graph=True)
    return energy.square() / 100 + force.square().mean()


def crops(model, batch):
    made = torch.zeros(8, 4)
    for number, row in enumerate(batch[0]):
        made[number] = row.flip(0)
    return F.cross_entropy(model.net(made), batch[1])


def checkpointed(model, batch):
    return checkpoint(model.net, torch.randn(30, 4), use_reentrant=False).square().mean()


CASES = {
    "noise": with_mlp(lambda model, batch: model.net(torch.randn(len(batch[0]), 4)).square().mean()),
    "a checkpoint": with_mlp(checkpointed),
    "crops": with_mlp(crops),
    "forces": with_mlp(forces, collate_fn=Opaque),
    "a list of images": detector,
    "pairs": with_words(preference, pairs),
    "pairs from workers": with_words(preference, pairs, num_workers=1),
    "one packed row": with_words(next_token, lambda numbers: tokens(numbers).view(1, -1)),
    "blocks": with_words(next_token, lambda numbers: tokens(numbers).view(-1, 16)),
    "texts": with_words(
        lambda model, texts: next_token(model, tokens(list(map(int, texts)))), lambda n: [*map(str, n)]
    ),
}


def test_each_is_the_one_device_run_with_dropout_and_is_shared():
    assert_shared(CASES, others=[("ddp", 3), ("dp", 2)])


def test_a_layer_that_writes_to_a_replicated_input_is_not_wrong_in_silence():
    class Scaling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    def step(model, batch):
        x = torch.linspace(0, 1, 120).view(30, 4)
        return model.net(x).mean() * x.mean() + 0 * model.net(batch[0]).mean()

    assert_matches_stock("ddp", 2, {"view": "auto"}, model=lambda: Model(step, lambda: {"net": Scaling(4, 3)}))


def test_a_tensor_that_differs_between_ranks_is_named():
    def step(model, batch):
        return model.net(batch[0] * torch.tensor(np.random.default_rng().random(4))).mean()

    run = run_cases({"case": with_mlp(step)}, "ddp", 2)[0]["case"]
    assert "differs between the ranks (test_cutting_again.py:" in run["plan"].view_reason


def test_a_batch_is_cut_by_its_tensors_own_rows_but_not_within_samples():
    batch = {
        "by sample": torch.zeros(5, 4),
        "time first": torch.zeros(9, 5),
        "nodes": torch.zeros(70, 4),
        "edges": torch.zeros(2, 300),
        "offsets": torch.zeros(300),
        "table": torch.zeros(3, 3),
        "images": [torch.zeros(3, 16, 16) for _ in range(5)],
    }
    assert cut_dims(batch, tensors_in(batch), [5]) == [0, 1, 0, *[None] * 8]


def test_only_a_small_side_input_of_a_shared_path_stays_replicated():
    policy, table = CutPolicy(), torch.zeros(30, 8)
    policy.note_shared_input(4 * 16 * 8, 4)
    assert [policy.should_cut(layer, table.shape, 0) for layer in range(3)] == [False, False, True]
    assert policy.should_cut(0, (4, 1), 0)
    policy.note_gather()
    assert not policy.should_cut(0, (3, 8), 0)


class TestReport:
    @staticmethod
    def warnings(step, devices=2):
        parts = lambda: {"net": nn.Linear(4, 512), "mixer": Mixer()}  # noqa: E731
        cases = {"case": lambda: (Model(step, parts), DataLoader(rows(256), 128))}
        run = run_cases(cases, "ddp", devices)[0]["case"]
        assert run["plan"].view == "global"
        return run["warnings"]

    def test_replicated_work_is_reported_once_with_its_share_layer_and_line(self):
        (said,) = self.warnings(lambda model, batch: model.mixer(model.net(batch[0])).mean())
        assert said.startswith("About 9") and "tensordot in the layer mixer (test_cutting_again.py:" in said

    def test_a_kernel_that_torch_cannot_look_into_counts_too(self):
        (said,) = self.warnings(
            lambda model, batch: (
                in_numpy(model.net(batch[0]).detach(), model.mixer.weight.detach()).mean() + model.net(batch[0]).mean()
            )
        )
        assert "in_numpy" in said and "local_map" in said

    @pytest.mark.parametrize("devices", [1, 2])
    def test_shared_work_is_not(self, devices):
        assert self.warnings(lambda model, batch: (model.net(batch[0]) @ model.mixer.weight).mean(), devices) == []


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(512))

    def forward(self, x):
        return torch.tensordot(x, self.weight, 1)


@torch.library.custom_op("dpx_tests::in_numpy", mutates_args=())
def in_numpy(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() @ weight.numpy())
