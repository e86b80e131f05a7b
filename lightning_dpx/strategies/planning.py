"""Put a run's decisions into its plan, with notes on what depends on the device count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.parameter import is_lazy

from lightning_dpx.adapter.hooks import STAGES, has_compiled_steps
from lightning_dpx.adapter.lightning_types import Trainer
from lightning_dpx.adapter.loaders import STEP_OF_STAGE, Loaders
from lightning_dpx.adapter.steps import Steps
from lightning_dpx.call_seeds import Seeds
from lightning_dpx.data.routing import describe
from lightning_dpx.data.slicing import Layout
from lightning_dpx.optim.sharding import is_sharded
from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.plan import LoaderPlan, Plan
from lightning_dpx.slices.draws import note_about_draws
from lightning_dpx.strategies import memory
from lightning_dpx.sync.batch_norm import batch_norm_layers
from lightning_dpx.view_choice import ViewChoice


@dataclass(frozen=True, kw_only=True)
class Topology:
    """The hardware of a run, which in a dry run need not be there."""

    strategy: str
    accelerator: str
    nodes: int


def _has_dropout(module: nn.Module) -> bool:
    for layer in module.modules():
        rate = layer.p if isinstance(layer, nn.modules.dropout._DropoutNd) else getattr(layer, "dropout", 0)
        if layer.training and isinstance(rate, float) and rate > 0:
            return True
    return False


def _note_limits(parallelism: Parallelism, choice: ViewChoice) -> None:
    module = parallelism.module
    options = parallelism.options
    notes = parallelism.notes
    if choice.name == "slice" and _has_dropout(module) and (note := note_about_draws(parallelism, "training_step")):
        notes.add(*note)
    if batch_norm_layers(module) and options.micro_batch_size is not None:
        notes.add(
            "batch norm",
            "BatchNorm uses the statistics of each micro-batch, and its running statistics depend on the device count.",
        )
    if parallelism.layout.devices == 1:
        return
    if batch_norm_layers(module) and options.batch_norm == "per_device":
        notes.add("batch norm", "BatchNorm uses each device's own statistics, which depend on the device count.")
    if options.batch_size_is == "per_device":
        notes.add("per device", 'With batch_size_is="per_device", the global batch grows with the device count.')
    if compression := options.grad_compression:
        notes.add("compression", f"Gradients are rounded to {compression} for the exchange, which is lossy.")
    if choice.name == "slice" and has_compiled_steps(module) and options.loss_weight is None:
        notes.add(
            "unknown denominator",
            "A compiled training_step hides its loss's denominator, so slices are weighted by their samples. That is "
            "exact for a mean over samples. For any other loss, pass loss_weight.",
        )


def _gradient_bytes(parallelism: Parallelism) -> int:
    if parallelism.layout.devices == 1:
        return 0
    trained = [each for each in parallelism.module.parameters() if each.requires_grad and not is_lazy(each)]
    if parallelism.options.grad_compression is not None:
        return sum(2 * parameter.numel() for parameter in trained)
    return sum(parameter.nbytes for parameter in trained)


def _describe_loaders(steps: Steps, loaders: Loaders) -> Iterator[LoaderPlan]:
    for stage, step in STEP_OF_STAGE.items():
        own = loaders.by_stage.get(stage, ())
        may_deal = stage in ("val", "test") or (stage == "train" and len(own) == 1)
        for plan in map(describe, own):
            yield steps.dealing.describe(STAGES[step], plan) if may_deal else plan


def _idle_devices(described: Sequence[LoaderPlan], layout: Layout) -> Iterator[str]:
    """A note for each training loader whose batches do not reach all devices."""
    cut = f" in micro-batches of {layout.micro_batch_size}" if layout.micro_batch_size else ""
    for plan in described:
        if plan.name.startswith("train") and plan.verdict in ("sliced", "undecided") and (idle := plan.slices.count(0)):
            yield (
                f"A global batch of {plan.global_batch}{cut} leaves {idle} of {layout.devices} devices idle. "
                "The result is the same, but those devices add no speed."
            )


def make_plan(trainer: Trainer, topology: Topology, steps: Steps, loaders: Loaders, seeds: Seeds) -> Plan:
    """The plan of a call, from what its parts have decided so far."""
    parallelism = steps.parallelism
    optimizers = steps.optimizers
    module = parallelism.module
    options = parallelism.options
    devices = parallelism.layout.devices
    described = tuple(_describe_loaders(steps, loaders))

    training, evaluation = steps.selectors.training.choice, steps.selectors.evaluation.choice
    choice = training if loaders.training else evaluation
    factor = 1.0
    layers = gradient_bytes = 0
    steps_per_epoch = None
    shards_weights = topology.strategy == "dpx_fsdp" and devices > 1
    sharded = False
    if loaders.training:
        _note_limits(parallelism, choice)
        factor = optimizers.full_factor()
        gradient_bytes = _gradient_bytes(parallelism)
        if parallelism.global_batch_norm and described[0].verdict != "dealt":
            layers = sum(layer.training for layer in batch_norm_layers(module).values())
        if math.isfinite(trainer.num_training_batches):
            steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        sharded = parallelism.group.size > 1 and (options.shard_optimizer or any(map(is_sharded, trainer.optimizers)))

    sizes = memory.estimate(parallelism, trainer.optimizers if loaders.training else (), trains=bool(loaders.training))
    state = sizes.optimizer
    unsharded_bytes = sizes.unsharded - sharded * (state or 0) * (devices - 1) // devices
    sharded |= shards_weights and bool(loaders.training)
    room = memory.capacity(topology.accelerator, parallelism.device, devices // topology.nodes)
    needed = sizes.sharded if shards_weights else unsharded_bytes
    too_large = memory.advice(needed, sizes.sharded, room, is_sharded=topology.strategy == "dpx_fsdp")
    return Plan(
        strategy=topology.strategy,
        accelerator=topology.accelerator,
        devices=devices,
        nodes=topology.nodes,
        processes=parallelism.group.size,
        seed=seeds.base,
        loaders=described,
        global_batch=described[0].global_batch if described else None,
        slices=described[0].slices if described else (),
        micro_batch_size=parallelism.layout.micro_batch_size or options.micro_batch_size,
        accumulate_grad_batches=trainer.accumulate_grad_batches,
        steps_per_epoch=steps_per_epoch,
        base_lr=optimizers.base_lr,
        lr_factor=factor,
        effective_lr=tuple(rate * factor for rate in optimizers.base_lr),
        lr_warmup_steps=options.lr_warmup_steps,
        global_batch_norm_layers=layers,
        batch_norm_exchanges=2 * layers,
        fused_optimizer=bool(optimizers.fusing),
        sharded_optimizer=sharded,
        gradient_bytes=gradient_bytes,
        model_bytes=sizes.model // (devices if shards_weights else 1),
        optimizer_bytes=None if state is None else state // (devices if sharded else 1),
        memory_bytes=unsharded_bytes,
        sharded_memory_bytes=sizes.sharded,
        sharded_units=sizes.units * shards_weights,
        view=choice.name,
        view_reason=choice.reason,
        evaluation_view=evaluation.name,
        evaluation_view_reason=evaluation.reason,
        warnings=(*too_large, *_idle_devices(described, parallelism.layout), *parallelism.notes.by_topic.values()),
    )
