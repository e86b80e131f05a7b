"""``torch.cuda`` for simulated devices."""

import contextlib
import types

import torch
import torch._dynamo  # It looks at CUDA when it is imported, and must find none.

from simulated import attention, batch_norm, device, jiterator, nccl, recurrent


def _nothing(*args, **kwargs):
    pass


def _index(given=None):
    index = given if isinstance(given, int | None) else torch.device(given).index
    return device.native.get_device() if index is None else index


def _exchange_device(index):
    previous = _index()
    if index >= 0:
        device.native.set_device(index)
    return previous


class Event:
    def __init__(self, **options):
        self.blockers = []

    def record(self, stream=None):
        self.blockers = list(device.blockers)

    def query(self):
        if has_happened := device.is_past(self.blockers):
            device.native.finish_copies()
        return has_happened

    def elapsed_time(self, later):
        """Kernels take no time here."""
        return 0.0

    def synchronize(self):
        device.wait("an event", self.blockers)


class Stream:
    """All streams of a device are one here, so a missing wait between two cannot show."""

    __init__ = wait_stream = wait_event = _nothing

    def record_event(self):
        (event := Event()).record()
        return event


def _synchronize(given=None):
    device.wait("the device", [*device.blockers, *nccl.under_way()])


def install(count):
    generators = device.install("cuda", count)
    torch.cuda._initialized = True
    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        _exchange_device=_exchange_device,
        _is_in_bad_fork=lambda: False,
        _lazy_init=_nothing,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        current_device=_index,
        current_stream=Stream,
        default_generators=generators,
        device_count=lambda: count,
        empty_cache=_nothing,
        get_device_capability=lambda given=None: (7, 0),
        get_device_properties=lambda given=None: types.SimpleNamespace(total_memory=2**34, major=7, minor=0),
        get_device_name=lambda given=None: "simulated",
        get_rng_state=lambda given=None: generators[_index(given)].get_state(),
        init=_nothing,
        is_available=lambda: True,
        is_bf16_supported=lambda **options: True,
        is_current_stream_capturing=lambda: False,
        is_initialized=lambda: True,
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        set_device=lambda given: device.native.set_device(_index(given)),
        set_rng_state=lambda state, given=None: generators[_index(given)].set_state(state),
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=_synchronize,
    )
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    device.add_kernels("CUDA", batch_norm.KERNELS)
    torch.cuda.jiterator._create_jit_fn = jiterator.create
    attention.install()
    recurrent.install()
    nccl.install()
