"""An Apple GPU, as far as it has a generator of its own and no float64."""

import platform

import torch
from lightning.fabric.accelerators import MPSAccelerator

from simulated import device


def install():
    (generator,) = device.install("mps", 1)
    platform.processor = lambda: "arm"
    torch.backends.mps.is_available = lambda: True
    MPSAccelerator.is_available.cache_clear()
    vars(torch.mps).update(
        device_count=lambda: 1,
        get_rng_state=lambda given=None: generator.get_state(),
        is_available=lambda: True,
        manual_seed=generator.manual_seed,
        set_rng_state=lambda state, given=None: generator.set_state(state),
    )
