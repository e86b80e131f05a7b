"""Fresh processes for each measurement."""

import contextlib
import gc
import io
import logging
import os
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from lightning_dpx.supervision.subprocesses import on_processes

T = TypeVar("T")


def peak_megabytes() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def _quietly(function: Callable[[], T], processes: int) -> T:
    os.environ.update(RANK=os.environ["LOCAL_RANK"], WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(io.StringIO()):
        return function()


def prepare_to_fork() -> None:
    """Do once what would otherwise fall into the timed steps of each fresh process."""
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # The first optimizer imports torch's compiler, which takes seconds.
    gc.collect()  # After the imports a full collection is due, which takes half a second in a fork.


def measure(function: Callable[[], T], processes: int) -> list[T]:
    """The result of each rank, which has one compute thread."""
    return on_processes(partial(_quietly, function, processes), processes)


def in_turns(contenders: Sequence[str], rounds: int, run: Callable[[str, int], T]) -> dict[str, list[T]]:
    """Each contender's result in each round. Another one goes first each time."""
    results: dict[str, list[T]] = {each: [] for each in contenders}
    for number in range(rounds):
        turn = number % len(contenders)
        for each in (*contenders[turn:], *contenders[:turn]):
            results[each].append(run(each, number))
    return results


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
