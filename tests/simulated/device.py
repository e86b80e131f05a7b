"""The Python side of device.cpp: a stream that can be blocked, and a record of the host's waits."""

import ctypes
import sys
import threading
import time
import warnings
from typing import NamedTuple

import torch

from simulated import build

_NOT_THE_CALLER = ("lightning_dpx/view/", "/simulated/", "/torch/", "lightning_utilities")


class Wait(NamedTuple):
    what: str
    where: str
    kernels: int  # That had been queued before it.


waits = []
blockers = []  # Work that the stream cannot get past until its `done` is set.
native = None
_kept_alive = []


def _caller():
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in _NOT_THE_CALLER):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def is_past(some_blockers):
    return all(blocker.done.is_set() for blocker in some_blockers)


def wait(what, some_blockers=blockers):
    waits.append(Wait(what, _caller(), native.kernel_count()))
    while not is_past(some_blockers):
        time.sleep(0.02)
    native.finish_copies()


class _EndlessKernel:
    done = threading.Event()


def stick():
    """Queue a kernel that never ends."""
    blockers.append(_EndlessKernel)


def host(tensor):
    """The tensor's own memory, as a CPU tensor."""
    return torch.ops.simulated.host(tensor.detach())


def _dropout(values, rate, train):
    """The CPU's kernel would draw from the CPU's generator."""
    kept = torch.empty_like(values).bernoulli_(1 - rate)
    return values * kept / (1 - rate), kept.bool()


class Generator(torch.Generator):
    """Fused attention starts at ``offset`` in its stream, as with CUDA's Philox."""

    offset = 0

    def manual_seed(self, seed):
        self.offset = 0
        return super().manual_seed(seed)

    def set_state(self, state):
        self.offset = 0
        return super().set_state(state)

    def set_offset(self, offset):
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self.offset = offset
        return self


def add_kernels(key, kernels):
    library = torch.library.Library("aten", "IMPL")
    _kept_alive.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)


def install(kind, count):
    """Returns a generator for each device."""
    global native
    torch.set_num_threads(1)  # This renews the thread pool after the fork, which autograd's threads would race to do.
    native = ctypes.CDLL(str(build.library()))
    hook = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda what: wait(what.decode()))
    _kept_alive.append(hook)
    native.install(kind == "mps", count, hook)
    add_kernels(kind.upper(), {"native_dropout": _dropout})
    generators = tuple(Generator() for _ in range(count))
    for generator in generators:
        torch.ops.simulated.add_generator(generator)

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    torch.UntypedStorage.clone = lambda self: as_bytes(self).clone().untyped_storage()
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: as_bytes(self).to(device).untyped_storage()
    torch.UntypedStorage.mps = lambda self: self.to(device="mps")
    return generators
