"""Put a run's decisions into its plan, with notes on what depends on the device count."""

from typing import TYPE_CHECKING

from torch import nn

from lightning_dpx.data.routing import describe
from lightning_dpx.optim.memory import state_bytes
from lightning_dpx.optim.sharding import is_sharded
from lightning_dpx.plan import Plan
from lightning_dpx.sync.batch_norm import batch_norm_layers

if TYPE_CHECKING:
    from lightning_dpx.strategies.run import Run


def note_random_draws(run: "Run", hook: str, *, late: bool = True) -> None:
    say = run.notes.warn if late else run.notes.add
    topic, what = f"draws in {hook}", f"{hook} draws random numbers, as dropout and sampling do"
    if len(run.crew.seats) > 1 and run.crew.home.device.type == "cpu":
        say(topic, f"{what}. CPU threads share one generator, so the run cannot be repeated. dpx_ddp can repeat it.")
    elif run.crew.layout.devices > 1 and not isinstance(run.options.micro_batch_size, int):
        say(topic, f"{what}. The draws depend on the device count, unless you fix micro_batch_size.")


def _has_dropout(module: nn.Module) -> bool:
    rates = (
        layer.p if isinstance(layer, nn.modules.dropout._DropoutNd) else getattr(layer, "dropout", 0)
        for layer in module.modules()
        if layer.training
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _note_limits(run: "Run") -> None:
    options, notes, several = run.options, run.notes, run.crew.layout.devices > 1
    if _has_dropout(run.module):
        note_random_draws(run, "training_step", late=False)
    if batch_norm_layers(run.module) and options.micro_batch_size is not None:
        notes.add(
            "batch norm",
            "BatchNorm uses the statistics of each micro-batch, and its running statistics depend on the device count.",
        )
    elif batch_norm_layers(run.module) and several and options.batch_norm == "per_device":
        notes.add("batch norm", "BatchNorm uses each device's own statistics, which depend on the device count.")
    if several and options.batch_size_is == "per_device":
        notes.add("per device", 'With batch_size_is="per_device", the global batch grows with the device count.')
    if several and options.grad_compression:
        notes.add(
            "compression", f"Gradients are rounded to {options.grad_compression} for the exchange, which is lossy."
        )
    if several and getattr(run.module, "_compiler_ctx", None) and options.loss_weight is None:
        notes.add(
            "unknown denominator",
            "A compiled training_step hides its loss's denominator, so slices are weighted by their samples. That is "
            "exact for a mean over samples. For any other loss, pass loss_weight.",
        )


def make_plan(run: "Run") -> Plan:
    trainer, strategy, crew, module = run.trainer, run.strategy, run.crew, run.module
    loaders = tuple(
        describe(feed) for stage in ("train", "val", "test", "predict") for feed in run.loaders.by_stage.get(stage, ())
    )
    training, devices = bool(run.loaders.training), crew.layout.devices
    optimizers = strategy.optimizers if training else []
    if training:
        _note_limits(run)
    accumulate, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
    factor = run.optimizers.full_factor() if training else 1.0
    layers = (
        sum(layer.training for layer in batch_norm_layers(module).values())
        if training and crew.global_batch_norm
        else 0
    )
    trained = [
        parameter
        for parameter in module.parameters()
        if training and parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    ]
    compressed = run.options.grad_compression is not None
    sharded = run.processes > 1 and (run.options.shard_optimizer or any(map(is_sharded, optimizers)))
    states = [state_bytes(optimizer) for optimizer in optimizers]
    return Plan(
        strategy=run.name,
        accelerator=run.accelerator,
        devices=devices,
        nodes=run.nodes,
        processes=run.processes,
        seed=run.seeds.base,
        loaders=loaders,
        global_batch=loaders[0].global_batch if loaders else None,
        slices=loaders[0].slices if loaders else (),
        micro_batch_size=crew.layout.micro_batch_size or run.options.micro_batch_size,
        accumulate_grad_batches=accumulate,
        steps_per_epoch=-(-int(batches) // accumulate) if training and batches != float("inf") else None,
        base_lr=run.optimizers.base_lr,
        lr_factor=factor,
        effective_lr=tuple(rate * factor for rate in run.optimizers.base_lr),
        lr_warmup_steps=run.options.lr_warmup_steps,
        global_batch_norm_layers=layers,
        batch_norm_exchanges=2 * layers,
        fused_optimizer=bool(run.optimizers.fusing),
        sharded_optimizer=sharded and training,
        gradient_bytes=sum(2 * p.numel() if compressed else p.nbytes for p in trained) if devices > 1 else 0,
        model_bytes=sum(t.nbytes for t in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(t)),
        optimizer_bytes=None if None in states else sum(filter(None, states)) // (devices if sharded else 1),
        warnings=tuple(run.notes.by_topic.values()),
    )
