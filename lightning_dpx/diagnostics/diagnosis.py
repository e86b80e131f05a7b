"""Compare two recordings, and work out why they differ."""

import math
from typing import NamedTuple

import torch

from lightning_dpx.diagnostics.recording import Recording, Step, Trial
from lightning_dpx.exact.batch_norm import batch_norm_layers

_CAUSES = {
    "batch divided twice": (
        "the project divides its batch by the device count, and the strategy slices it again",
        "leave the loader's batch size undivided, or declare the undivided size as `batch_size` on the datamodule",
    ),
    "batch grows": (
        "the global batch grows with the device count, because the batch size is per device",
        'drop batch_size_is="per_device", the DistributedSampler and use_distributed_sampler=False',
    ),
    "samples": (
        "the loader gives other samples on several devices",
        "build the same loader on every rank, without a DistributedSampler or anything else that reads the rank",
    ),
    "dropout": (
        "the step draws random numbers, as dropout does, and each slice draws its own",
        "set micro_batch_size under dpx_ddp, which seeds each micro-batch; or accept a run that is statistically alike",
    ),
    "batch norm": (
        "per-device BatchNorm uses each slice's own statistics",
        'leave batch_norm at "global" and micro_batch_size unset',
    ),
    "collation": (
        "collation looks across samples or draws random numbers, and each slice is collated on its own",
        "move that work into the dataset, or into the step after gather_batch",
    ),
    "compression": ("gradient compression is lossy", "leave grad_compression out"),
    "denominator": (
        "the loss has an unknown denominator, or terms with different ones, so slices get the wrong weights",
        'pass loss_weight=lambda batch: <the denominator>, or loss_weight="sum" for a summed loss',
    ),
    "compares samples": (
        "the loss or the model compares samples, and each device sees only its own slice",
        "pass the tensors that are compared through lightning_dpx.gather_batch",
    ),
    "replica state": (
        "the step changes state on its module, and dpx_dp keeps only the first replica's",
        "use dpx_ddp",
    ),
}


class Difference(NamedTuple):
    step: int
    what: str  # "samples", "loss" or "gradients"
    detail: str


def gradient_distance(one: Step, many: Step) -> float:
    """Relative to the size of the whole gradient."""
    gaps = []
    for name in one.gradients.keys() | many.gradients.keys():
        gaps.append(float((one.gradients.get(name, 0) - many.gradients.get(name, 0)).norm()))  # type: ignore[union-attr]
        gaps.append(one.norms.get(name, 0) - many.norms.get(name, 0))
    return math.hypot(*gaps) / (math.hypot(*one.norms.values()) or 1)


def first_difference(one: Recording, many: Recording, tolerance: float) -> Difference | None:
    for number, (ours, theirs) in enumerate(zip(one.steps, many.steps)):
        if ours.sizes != theirs.sizes:
            return Difference(number, "samples", f"a global batch of {ours.sizes[0]} became {theirs.sizes[0]}")
        if ours.indices != theirs.indices:
            return Difference(number, "samples", "the batches hold other samples")
        for loss, other in zip(ours.losses, theirs.losses):
            if not math.isclose(loss, other, rel_tol=tolerance, abs_tol=tolerance * 1e-3):
                return Difference(number, "loss", f"{loss:.9g} became {other:.9g}")
        if not (distance := gradient_distance(ours, theirs)) <= tolerance:
            return Difference(number, "gradients", f"they are {distance:.2g} of their size apart")
    if len(one.steps) != len(many.steps):
        return Difference(len(many.steps), "samples", f"{len(one.steps)} steps became {len(many.steps)}")
    return None


def explain(trial: Trial, one: Recording, many: Recording, difference: Difference, tolerance: float) -> tuple[str, str]:
    """The cause and the fix."""
    return _CAUSES[_cause(trial, one, many, difference, tolerance)]


def _cause(trial: Trial, one: Recording, many: Recording, difference: Difference, tolerance: float) -> str:
    if difference.step >= min(len(one.steps), len(many.steps)):
        return "samples"
    ours = one.steps[difference.step]
    theirs = many.steps[difference.step]
    if difference.what == "samples":
        size = ours.sizes[0]
        other = theirs.sizes[0]
        return "batch divided twice" if other < size else "batch grows" if other > size else "samples"
    if "draws in training_step" in many.notes:
        return "dropout"
    if "batch norm" in many.notes and not isinstance(trial.options.get("micro_batch_size"), int):
        return "batch norm"
    if not math.isclose(ours.energy, theirs.energy, rel_tol=1e-6):
        return "collation" if "collation" in many.notes else "samples"
    if "compression" in many.notes and difference.what == "gradients":
        return "compression"
    if "different denominators" in many.notes:
        return "denominator"
    if trial.strategy == "dpx_dp":  # Only processes show each slice's gradient.
        many = trial.record(strategy="dpx_ddp")
        if first_difference(one, many, tolerance) is None:
            return "replica state"
    if batch_norm_layers(trial.model):  # Global statistics mix the slices' gradients.
        one = trial.record(devices=1, freeze_batch_norm=True)
        many = trial.record(strategy="dpx_ddp", freeze_batch_norm=True)
    reweighable = all(_is_reweighable(*pair, tolerance) for pair in zip(one.steps, many.steps))
    return "denominator" if reweighable else "compares samples"


def _is_reweighable(one: Step, many: Step, tolerance: float) -> bool:
    """Whether some weights for the slices' gradients add up to the one-device gradient."""
    if not one.gradients or not many.parts:
        return False
    target = torch.cat(list(one.gradients.values()))
    columns = [torch.cat([part.get(name, 0 * own) for name, own in one.gradients.items()]) for part in many.parts]
    parts = torch.stack(columns, dim=1).nan_to_num(0, 0, 0)
    nearest = parts @ (torch.linalg.pinv(parts) @ target)
    return bool((nearest - target).norm() <= tolerance * target.norm())
