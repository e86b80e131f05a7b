"""The check at the start: does the gradient of a few rows come out the same, unsliced and as two slices?"""

from contextlib import ExitStack
from typing import NoReturn

import torch
from torch import Tensor

from lightning_dpx.comm.group import Group
from lightning_dpx.comm.rank import Forward
from lightning_dpx.data.cutting import rows_of
from lightning_dpx.data.sliced_loader import GlobalBatch, MicroBatch
from lightning_dpx.data.slicing import RowRange
from lightning_dpx.patching import attributes_set
from lightning_dpx.seeding import random_state
from lightning_dpx.slices.losses import terms_of
from lightning_dpx.slices.shares import unit_of
from lightning_dpx.step.base import StepContext
from lightning_dpx.step.losses import loss_of
from lightning_dpx.step.snapshot import Snapshot

_ENTRIES = 1024  # Of each gradient, evenly spread.
_MOST_ROWS = 3  # Of a part.


class CannotCheckError(Exception):
    """The step does something that involves the other ranks, or that should not be done twice."""


class _Unreachable(Group):
    size = 2

    def start(self, tag: str, value: object) -> NoReturn:
        raise CannotCheckError


def check_slicing(context: StepContext, loaded: GlobalBatch, args: tuple[object, ...], reason: str) -> None:
    """Warn if slicing changes the gradient. Rank 0 does this alone, and says nothing where it cannot tell."""
    parallelism, framework = context.parallelism, context.framework
    is_said = not parallelism.notes.by_topic.keys().isdisjoint(("unknown denominator", "different denominators"))
    is_sharded = loaded.idle_ranks is not None
    if parallelism.layout.devices == 1 or parallelism.group.rank or is_said or is_sharded:
        return
    if framework.has_compiled_code():  # Other shapes would have it compiled again.
        return
    home = parallelism.home
    with ExitStack() as stack:
        stack.enter_context(attributes_set(home, {"group": _Unreachable(), "apart": True, "is_checking": True}))
        stack.enter_context(attributes_set(home, {"forward": home.forward}))
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # A compiled collective would pass the watch by.
        for parameter in parallelism.module.parameters():  # A backward of the step's own must not add to them.
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        for layer in parallelism.module.modules():  # Dropout is said elsewhere, and BatchNorm is exact.
            is_torchs = type(layer).__module__.startswith("torch.nn.")
            if is_torchs or isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                stack.enter_context(attributes_set(layer, {"training": isinstance(layer, torch.nn.RNNBase)}))
        try:
            micro_batches = _few_rows(loaded, parallelism.layout.devices)
            state = framework.snapshot("training_step")
            stack.callback(state.restore)
            distance = _distance(context, micro_batches, args, state)
        except Exception:
            return
    if distance > framework.rounding(home.device):
        parallelism.notes.warn(
            "parts",
            f"The gradient of {micro_batches[0].rows} samples moves by {distance:.2g} of its size when they run as two "
            "slices, so this run depends on the device count. The loss, the model or the collator looks across "
            f"samples. The global view would give the one-device run, but this one takes slices because {reason}.",
        )


def _few_rows(loaded: GlobalBatch, devices: int) -> list[MicroBatch]:
    """A few rows together, and then in two parts, which are uneven if the run's slices are."""
    first = loaded.micro_batches[0][0]
    can_cut = loaded.collates_rows_alone and first.rows > 1
    available = first.rows if can_cut else loaded.size
    larger = min(_MOST_ROWS, (available + 1) // 2)
    smaller = min(larger - (loaded.size % devices > 0 and larger > 1), available - larger)
    if loaded.size % devices == 0:
        larger = smaller
    ranges = [RowRange(0, larger + smaller), RowRange(0, larger), RowRange(larger, smaller)]
    if smaller and can_cut:
        batches = [rows_of(first.batch, first.rows, each.window) for each in ranges]
    elif smaller and loaded.load:
        batches = loaded.load(ranges)
    else:
        raise CannotCheckError
    return [MicroBatch(batch, *each) for batch, each in zip(batches, ranges)]


def _distance(context: StepContext, runs: list[MicroBatch], args: tuple[object, ...], state: Snapshot) -> float:
    parallelism, framework = context.parallelism, context.framework
    home = parallelism.home
    parameters = [each for each in parallelism.module.parameters() if each.requires_grad]

    def gradient_of(micro_batch: MicroBatch) -> tuple[Tensor, str, float]:
        state.restore()
        draws = random_state(home.device)
        batch = framework.transfer(home.module, micro_batch.batch, home.device, 0)
        home.forward = Forward(range(micro_batch.rows), micro_batch.rows, in_step=True, logs=[])
        output = framework.call_step(home.module, "training_step", batch, *args[1:])
        loss = loss_of(output)
        if loss is None or draws != random_state(home.device):
            raise CannotCheckError
        term, *_ = terms_of(loss, output, micro_batch._replace(batch=batch), parallelism.options, is_unsliced=False)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        flat = (each.to_dense().flatten() for each in gradients)
        sample = torch.cat([each[:: len(each) // _ENTRIES | 1].cpu().double() for each in flat])
        return sample, unit_of(term.source), float(term.denominator)

    unsliced, _, _ = gradient_of(runs[0])
    gradients, units, weights = zip(*map(gradient_of, runs[1:]))
    if len(set(units)) > 1:
        weights = tuple(each.rows for each in runs[1:])
    total = 1 if set(units) == {"sum"} else sum(weights)
    joined = sum(gradient * weight / total for gradient, weight in zip(gradients, weights) if weight)
    return float((joined - unsliced).norm() / unsliced.norm().clamp(min=1e-12))
