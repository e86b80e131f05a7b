"""Race dpx on real architectures, eager and compiled: python benchmarks/models.py [--accelerator cuda] [--quick]

The models are Llama, BERT, GPT-2 and ResNet, as transformers builds them. On the CPU they are so narrow that a step is
all host time. On CUDA they have real sizes, and run in bf16. Contenders take turns within each round, in the same
processes, so that each compiles once. Each ratio is taken within a round.
"""

import argparse
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

import lightning.pytorch as pl
import torch
import transformers
from contenders import QUIET
from lightning.pytorch.strategies import DDPStrategy
from processes import in_turns, measure, prepare_to_fork
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_dpx import DPXDDPStrategy

WARM_UP = 4
NARROW = {"vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2, "num_hidden_layers": 8, "num_attention_heads": 2}


class Workload(NamedTuple):
    model: Callable[[], nn.Module]
    sample: Callable[[], dict[str, Tensor]]
    rows: int  # Of a device.


def of_text(name: str, head: str, rows: int, length: int, **sizes: object) -> Workload:
    config = getattr(transformers, f"{name}Config")(use_cache=False, **sizes)

    def sample() -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), torch.randint(3, config.vocab_size, (length,)))

    return Workload(lambda: getattr(transformers, name + head)(config), sample, rows)


def of_images(rows: int, side: int, **sizes: object) -> Workload:
    config = transformers.ResNetConfig(num_labels=10, **sizes)

    def sample() -> dict[str, Tensor]:
        return {"pixel_values": torch.randn(3, side, side), "labels": torch.randint(10, ())}

    return Workload(lambda: transformers.ResNetForImageClassification(config), sample, rows)


SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
WORKLOADS: dict[str, dict[str, Callable[[], Workload]]] = {
    "cpu": {
        "Llama": partial(of_text, "Llama", "ForCausalLM", 2, 8, hidden_size=16, intermediate_size=32, **NARROW),
        "BERT": partial(of_text, "Bert", "ForMaskedLM", 2, 8, hidden_size=16, intermediate_size=32, **NARROW),
        "GPT-2": partial(of_text, "GPT2", "LMHeadModel", 2, 8, hidden_size=16, **NARROW),
        "ResNet": partial(of_images, 2, 64, layer_type="basic", depths=[2] * 4, embedding_size=8, hidden_sizes=[8] * 4),
    },
    "cuda": {
        "Llama": partial(of_text, "Llama", "ForCausalLM", 2, 2048, num_key_value_heads=3, **SMOL),  # As SmolLM-135M.
        "BERT": partial(of_text, "Bert", "ForMaskedLM", 32, 128),
        "GPT-2": partial(of_text, "GPT2", "LMHeadModel", 8, 1024),
        "ResNet": partial(of_images, 64, 224),
    },
}
# For a number of ranks, the strategy. All but stock have the fused AdamW that dpx chooses by itself.
CONTENDERS: dict[str, Callable[[int], Any]] = {
    "stock": lambda ranks: "ddp" if ranks > 1 else "auto",
    "tuned": lambda ranks: DDPStrategy(gradient_as_bucket_view=True) if ranks > 1 else "auto",
    "dpx_ddp": lambda ranks: DPXDDPStrategy(),
}


class Cost(NamedTuple):
    seconds: float  # Of a step.
    megabytes: float  # The device's peak. 0 on the CPU.


class Module(pl.LightningModule):
    def __init__(self, model: nn.Module, *, is_fused: bool) -> None:
        super().__init__()
        self.model = model
        self.is_fused = is_fused

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        if batch_idx in (WARM_UP, self.trainer.num_training_batches - 1):
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self.began, self.ended = getattr(self, "ended", 0.0), time.perf_counter()
        loss: Tensor = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=self.is_fused or None)


def cost_of_a_step(module: Module, contender: str, data: list[Any], rows: int, given: argparse.Namespace) -> Cost:
    on_cuda = given.accelerator == "cuda"
    settings = {"accelerator": given.accelerator, "devices": given.ranks, "max_epochs": 1, **QUIET}
    strategy = CONTENDERS[contender](given.ranks)
    trainer = pl.Trainer(strategy=strategy, precision="bf16-mixed" if on_cuda else None, **settings)
    batch_size = rows * given.ranks if contender == "dpx_ddp" else rows
    device = int(os.environ["LOCAL_RANK"])
    gc.collect()
    if on_cuda and torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats(device)
    trainer.fit(module, DataLoader(data, batch_size, pin_memory=on_cuda))  # type: ignore[arg-type]
    assert contender != "dpx_ddp" or trainer.strategy.plan.view == "global", trainer.strategy.plan.view_reason
    peak = torch.cuda.max_memory_allocated(device) / 2**20 if on_cuda else 0.0
    return Cost((module.ended - module.began) / given.steps, peak)


def rounds(name: str, mode: str, given: argparse.Namespace) -> dict[str, list[Cost]]:
    """Each contender's cost in each round. Call it on all ranks."""
    torch.manual_seed(0)
    workload = WORKLOADS[given.accelerator][name]()
    samples = [workload.sample() for _ in range(workload.rows * given.ranks)]
    data = samples * (WARM_UP + given.steps + 1)
    modules = {}
    for each in given.contenders:
        model = workload.model()
        modules[each] = Module(torch.compile(model) if mode == "compiled" else model, is_fused=each != "stock")

    def run(contender: str, _: int) -> Cost:
        return cost_of_a_step(modules[contender], contender, data, workload.rows, given)

    return in_turns(given.contenders, given.rounds, run)


def print_row(name: str, costs: dict[str, list[Cost]]) -> None:
    cells = []
    for contender, own in costs.items():
        seconds, megabytes = map(statistics.median, zip(*own))
        cell = f"{seconds * 1e3:.1f} ms" + f", {megabytes:.0f} MB" * bool(megabytes)
        if contender != "dpx_ddp":
            ratios = [ours.seconds / theirs.seconds for ours, theirs in zip(costs["dpx_ddp"], own)]
            cell += f"; {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        cells.append(cell)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", choices=WORKLOADS, default="cpu")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=30, help="timed steps of each run")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS["cpu"], default=list(WORKLOADS["cpu"]))
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    parser.add_argument("--peers", nargs="+", choices=["stock", "tuned"], default=["stock", "tuned"])
    parser.add_argument("--quick", action="store_true", help="three short rounds, and only BERT compiled")
    given = parser.parse_args()
    given.contenders = [*given.peers, "dpx_ddp"]
    if given.quick:
        given.rounds, given.steps = 3, 10
    prepare_to_fork()
    print(f"torch {torch.__version__}, {given.ranks} x {given.accelerator}")
    print("A peer's cell has its time for a step, and then dpx_ddp's as a multiple of that: the median and the range.")
    print(f"\n| model | {' | '.join(given.contenders)} |\n{'|---' * (1 + len(given.contenders))}|")
    for mode in given.modes:
        for name in ["BERT"] if given.quick and mode == "compiled" else given.models:
            print_row(f"{name}, {mode}", measure(partial(rounds, name, mode, given), given.ranks)[0])


if __name__ == "__main__":
    main()
