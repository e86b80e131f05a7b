"""What this process may really use, and what started it."""

import ctypes
import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from lightning_dpx.errors import ConfigurationError

T = TypeVar("T")
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
_OMP_PAUSE_SOFT = 1


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> list[Path]:
    """This process's groups and all above them, in cgroup versions 1 and 2: a limit on any of them binds."""
    folders = [CGROUP_ROOT, CGROUP_ROOT / controller]
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            folders += [CGROUP_ROOT / (controller if controllers else "") / part for part in (own, *own.parents)]
    return folders


def usable_cpus() -> int:
    """The cores left by CPU affinity and cgroup quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        limit = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(limit) == 2 and limit[0].isdigit():
            cpus = min(cpus, math.ceil(int(limit[0]) / int(limit[1])))
    return max(1, cpus)


def cpus_per_process(processes: int) -> int:
    """A rank's share of the node. SLURM may have narrowed each task's affinity to its share already."""
    launch = external_launch()
    if launch is not None and launch.launcher == "SLURM" and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable_cpus(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, usable_cpus() // processes)


def end_compute_threads() -> None:
    """End OpenMP's threads, for which a fork's child would wait for ever. They start again when next needed."""
    if (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)) is not None:
        pause(_OMP_PAUSE_SOFT)


def return_free_memory() -> None:
    """Give the system the freed blocks that glibc keeps between those in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)


def free_memory() -> int:
    """Bytes that new processes can take before the machine or the cgroup runs out."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        stat = _words(folder / "memory.stat")
        usage = dict(zip(stat[::2], stat[1::2]))
        if limit and limit[0].isdigit():  # The page cache gives way, so only anonymous memory counts as used.
            free = min(free, int(limit[0]) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(0, free)


def free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else free_memory()


def restore_environment(saved: Mapping[str, str | None]) -> None:
    """Put environment variables back. None stands for one that was not set."""
    for name, value in saved.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@dataclass(frozen=True)
class Launch:
    """The job that torchrun or SLURM started this process in."""

    launcher: str
    tasks_per_node: int
    nodes: int
    rank: int


def external_launch() -> Launch | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        tasks = int(env.get("LOCAL_WORLD_SIZE", 1))
        return Launch("torchrun", tasks, int(env.get("WORLD_SIZE", tasks)) // tasks, int(env.get("RANK", 0)))
    # Like Lightning, take an interactive allocation for a plain machine.
    if "SLURM_NTASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        tasks = int(env["SLURM_NTASKS"])
        nodes = int(env.get("SLURM_NNODES", env.get("SLURM_JOB_NUM_NODES", 1)))
        if tasks % nodes:
            raise ConfigurationError(
                f"SLURM started {tasks} tasks on {nodes} nodes, and every node needs the same number. "
                "Use --ntasks-per-node in place of --ntasks."
            )
        return Launch("SLURM", tasks // nodes, nodes, int(env.get("SLURM_PROCID", 0)))
    return None


def with_room_for_frames(call: Callable[[], T]) -> T:
    """Make a call whose Python frames all lie in one block of memory.

    CPython keeps frames in blocks of 16 KiB, and maps and unmaps one for each call that crosses a block's end. That
    takes 10 microseconds, and a step's stack is deep enough to cross one with each operation.
    """
    return call()


# A frame of this many words gets a block of twice its size.
with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**15)
