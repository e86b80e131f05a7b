"""Seeds as pure functions of a place in the run, so that no generator state is ever shared or saved."""

import hashlib
import pickle
import random
from typing import Any

import numpy as np
import torch

Place = tuple[int | str, ...]  # In the run, such as ("train", epoch, batch).


def derive_seed(*parts: int | str) -> int:
    """Hash a place, such as (seed, "order", epoch), to the 32 bits that torch's CPU generator uses.

    Adding the parts would make neighbouring seeds share their epochs.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def seed_host(seed: int) -> None:
    """Seed torch's CPU generator, NumPy's and Python's, at a twentieth of the cost of ``torch.manual_seed``."""
    torch.default_generator.manual_seed(seed)
    # NumPy and torch run the same Mersenne Twister, and equal seeds would tie their draws together.
    np.random.seed(seed ^ 0x9E3779B9)
    random.seed(seed)


def seed_device(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    seed_device(seed, device)


def seed_like_lightning(seed: int) -> None:
    """``seed_everything`` without its environment variables, which would change how stock strategies behave."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw_seed() -> int:
    """A seed that follows from ``torch.manual_seed``, if that was called, and leaves its stream as it is."""
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))


def host_states() -> tuple[Any, ...]:
    """The states of torch's CPU generator, NumPy's and Python's."""
    return torch.get_rng_state().numpy(), np.random.get_state(legacy=False), random.getstate()


def set_host_states(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.from_numpy(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])


def random_state(device: torch.device) -> bytes:
    """A value that changes with any draw from a global generator."""
    of_device = torch.get_device_module(device).get_rng_state(device) if device.type in ("cuda", "mps") else None
    return pickle.dumps((host_states(), None if of_device is None else of_device.numpy()))


def set_random_state(state: bytes, device: torch.device) -> None:
    of_host, of_device = pickle.loads(state)
    set_host_states(of_host)
    if of_device is not None:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(of_device), device)
