"""The plan: everything that a strategy decided for a run, as data that can be printed."""

from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any, Literal

from tqdm import tqdm

Verdict = Literal["sliced", "sharded", "dealt", "undecided"]


@dataclass(frozen=True, kw_only=True)
class LoaderPlan:
    """The decisions for one loader. A size is None where the loader does not tell it in advance."""

    name: str
    verdict: Verdict
    reason: str
    samples: int | None
    batches: int | None
    global_batch: int | None
    slices: tuple[int, ...]
    micro_batches: int | None
    num_workers: int | Literal["auto"]

    def describe(self, processes: int) -> str:
        cut = f" in {self.micro_batches} micro-batches" if self.micro_batches else ""
        if self.verdict == "dealt":
            batch = f"a whole batch for each device{cut}"
        elif self.global_batch is None:
            batch = f"global batches of the loader's own sizes{cut}"
        else:
            batch = f"global batch {self.global_batch} = {describe_slices(self.slices, cut)}"
        if self.num_workers == "auto":
            workers = "workers measured at start"
        else:
            workers = f"{self.num_workers} workers a process, {self.num_workers * processes} in all"
        verdict = f"{self.verdict} ({self.reason})" if self.reason else self.verdict
        return f"{self.name}: {verdict}, {batch}, {workers}"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a strategy decided for one call.

    ``str(plan)`` is what rank 0 prints at the start, and ``plan.to_dict()`` is ready for JSON.
    """

    strategy: str
    accelerator: str
    devices: int
    nodes: int
    processes: int
    seed: int
    loaders: tuple[LoaderPlan, ...]
    global_batch: int | None
    slices: tuple[int, ...]
    micro_batch_size: int | Literal["auto"] | None
    accumulate_grad_batches: int
    steps_per_epoch: int | None
    base_lr: tuple[float, ...]
    lr_factor: float
    effective_lr: tuple[float, ...]
    lr_warmup_steps: int
    global_batch_norm_layers: int
    batch_norm_exchanges: int
    fused_optimizer: bool
    sharded_optimizer: bool
    gradient_bytes: int
    model_bytes: int
    optimizer_bytes: int | None
    warnings: tuple[str, ...]
    view: Literal["slice", "global"] = "slice"  # In a fit, that of training.
    view_reason: str = ""  # Why it is slices.
    evaluation_view: Literal["slice", "global"] = "slice"
    evaluation_view_reason: str = ""
    # Weights, gradients and optimizer state on a device, without activations:
    memory_bytes: int = 0  # Without dpx_fsdp.
    sharded_memory_bytes: int = 0  # With it.
    sharded_units: int = 0  # In which this run gathers its weights. 0 if they are not sharded.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe_rate(self) -> str:
        base = ", ".join(f"{rate:g}" for rate in self.base_lr)
        if self.lr_factor == 1:
            return f"lr {base} unchanged"
        scaled = ", ".join(f"{rate:g}" for rate in self.effective_lr)
        warm_up = f" after {self.lr_warmup_steps} warm-up steps" if self.lr_warmup_steps else ""
        return f"lr {base} x {self.lr_factor:g} = {scaled}{warm_up}"

    def describe_view(self) -> str:
        def describe(view: str, reason: str) -> str:
            return "the global batch" if view == "global" else f"slices, because {reason}"

        text = describe(self.view, self.view_reason)
        if self.evaluation_view != self.view and any(loader.name.startswith("val") for loader in self.loaders):
            text += f"; in validation {describe(self.evaluation_view, self.evaluation_view_reason)}"
        return text

    def __str__(self) -> str:
        nodes = f" on {self.nodes} nodes" if self.nodes > 1 else ""
        lines = [f"{self.strategy}: {self.devices} x {self.accelerator}{nodes}, seed {self.seed}"]
        lines.append(f"view: {self.describe_view()}")
        lines += [loader.describe(self.processes) for loader in self.loaders]
        if self.base_lr:
            steps = "" if self.steps_per_epoch is None else f", {self.steps_per_epoch} steps an epoch"
            extras = ", fused optimizer" * self.fused_optimizer + ", sharded optimizer" * self.sharded_optimizer
            lines.append(self.describe_rate() + steps + extras)
        if self.sharded_units:
            own, unsharded = map(describe_bytes, (self.sharded_memory_bytes, self.memory_bytes))
            sizes = f"{own} a device, and {unsharded} unsharded"
            lines.append(f"weights sharded in {self.sharded_units} unit{'s' * (self.sharded_units > 1)}: about {sizes}")
        if self.batch_norm_exchanges:
            layers = f"{self.global_batch_norm_layers} layer{'s' * (self.global_batch_norm_layers > 1)}"
            lines.append(f"BatchNorm over the global batch: {layers}, {self.batch_norm_exchanges} exchanges a step")
        lines += [f"note: {warning}" for warning in self.warnings]
        return "\n  ".join(lines)


def describe_bytes(count: int | None) -> str:
    return "unknown" if count is None else str(tqdm.format_sizeof(count, "B"))


def describe_slices(slices: tuple[int, ...], cut: str = "") -> str:
    """The sizes in short, such as "1 x 4 + 2 x 3" for (4, 3, 3). Then come ``cut``, and any idle devices."""
    busy = [size for size in slices if size]
    text = " + ".join(f"{len(list(run))} x {size}" for size, run in groupby(busy)) + cut
    idle = len(slices) - len(busy)
    if not idle:
        return text
    remedies = [f"raise the batch size to {len(slices) * max(busy)}"]
    if max(busy) > 1:  # Only micro-batches give one device several rows while another has none.
        remedies.append("lower micro_batch_size")
    remedies.append(f"or use {len(busy)} device{'s' * (len(busy) > 1)}")
    return f"{text}, so {idle} of {len(slices)} devices {'is' if idle == 1 else 'are'} idle ({', '.join(remedies)})"
