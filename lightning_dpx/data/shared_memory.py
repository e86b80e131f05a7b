"""Explain torch's errors for loader workers that have run out of shared memory."""

from lightning_dpx.errors import DPXError
from lightning_dpx.machine import free_shared_memory

_SIGNS = ("out of shared memory", "unable to allocate shared memory", " file </torch_")  # The last: a file in /dev/shm.


def lacks_shared_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and not isinstance(error, DPXError) and any(s in str(error) for s in _SIGNS)


def shared_memory_error() -> DPXError:
    return DPXError(
        "The loader's workers ran out of shared memory, through which they hand over their batches "
        f"({free_shared_memory() / 2**20:.0f} MB of /dev/shm is free now). Give the machine more, as with Docker's "
        '--shm-size, use fewer workers, or pass the strategy num_workers="auto", which stays within it.'
    )
