"""A machine with GPUs, for a process that has not started CUDA.

``is_available`` starts the driver and leaves ``is_initialized`` false. A later fork still finds CUDA available, and
cannot start it.
"""

import os

import torch
import torch._dynamo  # It looks at CUDA when it is imported, and must find none.


def install():
    askers = set()

    def is_available():
        askers.add(os.getpid())
        return True

    def is_in_bad_fork():
        return bool(askers - {os.getpid()})

    vars(torch.cuda).update(is_available=is_available, _is_in_bad_fork=is_in_bad_fork, device_count=lambda: 2)
    torch.cuda.random.device_count = torch.cuda.device_count
