"""Say when random draws inside a step on slices make the run depend on the device count."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_dpx.parallel.base import Parallelism
from lightning_dpx.seeding import random_state
from lightning_dpx.sync import lazy_layers


def note_about_draws(parallelism: Parallelism, hook: str) -> tuple[str, str] | None:
    """The topic and the message, or None where draws are the same on any device count."""
    topic = f"draws in {hook}"
    what = f"{hook} draws random numbers, as dropout and sampling do"
    if parallelism.share_a_generator:
        who = "CPU threads" if parallelism.home.device.type == "cpu" else "Replicas on one card"
        return topic, f"{what}. {who} share one generator, so the run cannot be repeated. dpx_ddp can repeat it."
    if parallelism.layout.devices > 1 and not isinstance(parallelism.options.micro_batch_size, int):
        return topic, f"{what}. On slices, the draws depend on the device count, unless you fix micro_batch_size."
    return None


def _random_state(device: torch.device) -> object:
    with lazy_layers.building:  # Another thread's lazy layer borrows the generator, and gives it back as it was.
        return random_state(device)


@contextmanager
def warning_of_draws(parallelism: Parallelism, hook: str, device: torch.device) -> Iterator[None]:
    before = _random_state(device)
    yield
    if before != _random_state(device) and (note := note_about_draws(parallelism, hook)):
        parallelism.notes.warn(*note)
