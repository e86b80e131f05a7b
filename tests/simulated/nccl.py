"""A process group with NCCL's temper, on gloo.

It takes only contiguous tensors on the rank's own GPU. A rank runs the collectives of all its groups in the order in
which it started them. One that the others do not match never ends. Waiting for it blocks the stream and not the
host, which blocks only when it next waits for the device.
"""

import os
import queue
import threading
import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from simulated import device


class Call(NamedTuple):
    group: int
    operation: str
    elements: int
    kernels: int  # That had been queued before it.


calls = []
# Kernels run at once, so the host has to wait for a collective's result after all. After this many seconds it takes
# the collective for lost and goes on, as it would have at once on a GPU. Tests of faults set it low.
patience = 60.0
# What follows a peer's death. "nothing", as over NVLink. "error", as over a network: every collective counts as
# completed, and the GPU still stands in it. "abort": NCCL's watchdog also frees the GPU, with garbage for a result.
after_a_death = "nothing"
_LACKING = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_SUCCESS, _COMM_ERROR = 0, 2
_ranks_queue = None


def under_way():
    return [] if _ranks_queue is None else list(_ranks_queue.works)


class _Work(dist.Work):
    def __init__(self, description, run, tensors):
        super().__init__()
        self.description = description
        self.run = run
        self.tensors = tensors
        self.behind = list(device.blockers)
        self.done = threading.Event()
        self.result = torch.futures.Future()

    def is_completed(self):
        return self.done.is_set() or self.result.done()

    def get_future_result(self):
        return self.result

    def fail(self):
        if not self.result.done():
            self.result.set_result(_COMM_ERROR)
            if after_a_death == "abort":
                self.abort()

    def abort(self):
        if not self.done.is_set():
            device.host(tree_leaves(self.tensors)[0]).fill_(101)
            self.done.set()

    def wait(self, timeout=None):
        if not self.done.wait(patience if device.is_past(device.blockers) else 0):
            _ranks_queue.is_wedged = True
            device.blockers.append(self)
        return True

    def get_future(self):
        """NCCL's futures are complete at once, and their callbacks are queued behind the collective."""
        self.wait()
        future = torch.futures.Future()
        future.set_result(self.tensors)
        return future


class _Queue:
    def __init__(self, gloo):
        self.gloo = gloo
        self.groups = 0
        self.works = []
        self.is_wedged = False
        self.has_error = False
        self._waiting = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="simulated NCCL", daemon=True).start()

    def put(self, work):
        self.works = [*(other for other in self.works if not other.done.is_set()), work]
        work.fail() if self.has_error else self._waiting.put(work)
        return work

    def _is_matched(self, work):
        own = torch.tensor([zlib.crc32(repr(work.description).encode())], device="cpu")
        theirs = [torch.empty_like(own) for _ in range(self.gloo.size())]
        self.gloo.allgather([theirs], [own]).wait()
        return all(other == own for other in theirs)

    @torch.inference_mode()
    def _serve(self):
        try:
            while device.is_past((work := self._waiting.get()).behind) and self._is_matched(work):
                work.run(self.gloo).wait()
                if self.is_wedged:
                    return
                work.done.set()
                work.result.set_result(_SUCCESS)
        except RuntimeError:  # A peer has gone.
            self.has_error = after_a_death != "nothing"
            for work in self.works if self.has_error else ():
                work.fail()


class StrictGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        global _ranks_queue
        super().__init__(rank, size)
        self._device = torch.device("cuda", torch.cuda.current_device())
        store.set(f"gpu/{rank}", f"{self._device} on {os.environ.get('NCCL_HOSTID')}")
        if len({store.get(f"gpu/{other}") for other in range(size)}) < size:
            raise dist.DistBackendError("Duplicate GPU detected")
        if not dist.is_initialized():
            _ranks_queue = _Queue(dist.ProcessGroupGloo(store, rank, size, timeout))
        self._number = _ranks_queue.groups
        _ranks_queue.groups += 1

    def _start(self, operation, *args):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        for tensor in tensors:
            if tensor.device != self._device or tensor.dtype in _LACKING:
                raise RuntimeError(f"NCCL on {self._device} cannot {operation} {tensor.dtype} on {tensor.device}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        calls.append(Call(self._number, operation, tensors[-1].numel(), device.native.kernel_count()))
        on_host = tree_map_only(torch.Tensor, device.host, args)
        description = (self._number, operation, tensors[-1].numel(), tensors[-1].dtype)
        return _ranks_queue.put(_Work(description, lambda gloo: getattr(gloo, operation)(*on_host), args[0]))

    def allreduce(self, tensors, opts=None):
        if opts is not None and opts.reduceOp == dist.ReduceOp.AVG:
            tensors[0].div_(self.size())
            opts = None
        return self._start("allreduce", tensors, opts or dist.AllreduceOptions())

    def broadcast(self, tensors, opts):
        return self._start("broadcast", tensors, opts)

    def allgather(self, outputs, inputs, opts=None):
        return self._start("allgather", outputs, inputs)

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor])

    def all_to_all_single(self, output, tensor, output_sizes, sizes, opts=None):
        return self._start("alltoall_base", output, tensor, output_sizes, sizes, dist.AllToAllOptions())

    def reduce_scatter_single(self, output, tensor, opts=None):
        return self._start("_reduce_scatter_base", output, tensor, dist.ReduceScatterOptions())

    _allgather_base = all_gather_single  # Older versions of torch use these names.
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=self._device)])
        work.wait()
        device.wait("a barrier")
        return work

    def abort(self):
        _ranks_queue.is_wedged = True
        for work in _ranks_queue.works:
            work.abort()

    def getBackendName(self):
        return "strict"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name


def install():
    c10d = dist.distributed_c10d
    init_process_group = dist.init_process_group
    object_device = c10d._get_object_coll_device

    def init_strictly(backend=None, *args, device_id=None, **kwargs):
        init_process_group("strict" if backend == "nccl" else backend, *args, **kwargs)

    def device_for_objects(group=None):
        return "cuda" if isinstance(group or dist.group.WORLD, StrictGroup) else object_device(group)

    dist.Backend.register_backend("strict", StrictGroup, devices=["cuda"])
    dist.init_process_group = init_strictly
    dist.is_nccl_available = lambda: True
    c10d._get_object_coll_device = device_for_objects
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # Stock DDP has no timer for a simulated device.
