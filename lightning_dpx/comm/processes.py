"""The group of a DDP job: its tensors' collectives, on top of the host's exchanges."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from typing_extensions import override

from lightning_dpx.comm.butterfly import patient_socket_threads
from lightning_dpx.comm.control import ControlGroup
from lightning_dpx.comm.gpu_queue import GPUQueue

_INLINE_BYTES = 2**16  # Up to here, a CPU tensor travels as a value.
# Below this many bytes in all, gloo is faster when every rank sends all of its tensor to every other.
_DIRECT_BYTES = 2**21
_BROADCAST_BYTES = 2**28
# Both gloo and NCCL can add these up. Tensors of other types are gathered, and added up here.
_SUMMED_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32)


class ProcessGroup(ControlGroup):
    """The group of a DDP job, with collectives of tensors.

    On the CPU, ranks compare tags before each collective. Under NCCL the host runs ahead, and the next frame does.
    All our NCCL collectives share one communicator, so all ranks must start them in one order.
    """

    def __init__(self, store: dist.Store, device: torch.device, timeout: timedelta) -> None:
        with patient_socket_threads():
            super().__init__(store, timeout, polls=device.type == "cpu")
        self._has_gpu_backend = dist.get_backend() != "gloo"
        self.runs_ahead = device.type == "cuda" and self._has_gpu_backend
        self.gpu = GPUQueue(device) if self.runs_ahead else None
        self.was_aborted = False
        self.before_collective: Callable[[], None] = lambda: None  # On a GPU. Gradient sums that it starts come first.

    def _carrier(self, tensor: Tensor) -> Any:
        """The torch group for a tensor. Under gloo, gradients have one to themselves, and may leave at any moment."""
        return self._own if self._has_gpu_backend and not tensor.is_cpu else self._bulk

    def _start(self, collective: Callable[..., Any], tensor: Tensor, group: Any) -> dist.Work:
        start = partial(collective, group=group, async_op=True)
        return self.gpu.add(start) if self.gpu is not None and tensor.is_cuda else start()

    def _start_tagged(self, tag: str, collective: Callable[..., Any], tensor: Tensor) -> dist.Work:
        may_be_asked = self.serve is not None  # A request's collective must not overtake this one.
        if self.runs_ahead and tensor.is_cuda and not (self.agrees_before_collectives or may_be_asked):
            self.before_collective()
            self._unchecked.append(tag)
        else:
            self.barrier(tag)
        return self._start(collective, tensor, self._carrier(tensor))

    @override
    def all_gather(self, tag: str, tensor: Tensor) -> Tensor:
        if self.broken:
            return torch.stack([tensor] * self.size)
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
        if tensor.is_cpu and 0 < tensor.nbytes <= _INLINE_BYTES:
            parts = self.exchange(tag, _as_bytes(tensor).numpy().tobytes())
            joined = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)
            return joined.view(tensor.dtype).view(self.size, *tensor.shape)
        stacked = tensor.new_empty(self.size, *tensor.shape)
        gather = partial(dist.all_gather, list(_as_bytes(stacked).unbind()), _as_bytes(tensor))
        if self._carrier(tensor) is self._own:  # Without a copy for each rank. gloo lacks this form for a GPU.
            single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 has renamed it.
            gather = partial(single, _as_bytes(stacked).view(-1), _as_bytes(tensor).view(-1))
        self.wait(self._start_tagged(tag, gather, tensor), tag)
        return stacked

    @override
    def reduce_scatter(self, tag: str, stacked: Tensor) -> Tensor:
        if stacked.is_cpu and stacked.nbytes <= _INLINE_BYTES:
            return self.all_gather(tag, stacked)[:, self.rank].sum(0)
        stacked = stacked.resolve_conj().resolve_neg().contiguous()
        rows = torch.empty_like(stacked)
        swap = partial(dist.all_to_all_single, _as_bytes(rows), _as_bytes(stacked))
        self.wait(self._start_tagged(tag, swap, stacked), tag)
        return rows.sum(0)

    @override
    def swap_rows(self, tag: str, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        if self.broken:
            return arrived.zero_()
        outbox = _as_bytes(rows.resolve_conj().resolve_neg().contiguous())
        swap = partial(dist.all_to_all_single, _as_bytes(arrived), outbox, list(received), list(sent))
        self.wait(self._start_tagged(tag, swap, rows), tag)
        return arrived

    @override
    def start_all_reduce(self, tag: str, tensor: Tensor) -> Callable[[], Tensor]:
        if tensor.dtype not in _SUMMED_TYPES or (tensor.is_cpu and tensor.nbytes <= _INLINE_BYTES):
            return super().start_all_reduce(tag, tensor)
        work = self._start_tagged(tag, partial(dist.all_reduce, tensor), tensor)

        def result() -> Tensor:
            self.wait(work, tag)
            return tensor

        return result

    def start_gradient_sum(self, flat: Tensor, compression: torch.dtype | None) -> Callable[[], None]:
        """Sum a vector in place. It has no tag, since ranks send it at different moments."""
        wire = flat.to(compression) if compression and flat.is_floating_point() else flat
        rows = None
        collective = partial(dist.all_reduce, wire)
        if wire.is_cpu and wire.nbytes * self.size <= _DIRECT_BYTES:
            rows = wire.new_empty(self.size, len(wire))
            collective = partial(dist.all_to_all_single, rows, wire.expand_as(rows).contiguous())
        work = self._start(collective, wire, self._own)

        def arrive() -> None:
            self.wait(work, "exchanging gradients")
            if rows is not None:
                torch.sum(rows.to(flat.dtype), 0, out=flat)
            elif wire is not flat:
                flat.copy_(wire)

        return arrive

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite tensors with rank 0's. Call it right after an exchange, which has shown that all are here."""
        dense = []
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_quantized:
                # Undo `expand`, whose result cannot be written to.
                unexpanded = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
                dense.append(_as_bytes(unexpanded))
            else:
                tensor.copy_(self.broadcast("copying a sparse or quantized tensor", tensor.cpu()).to(tensor.device))
        for on_cpu in (True, False):
            if own := [tensor for tensor in dense if tensor.is_cpu == on_cpu]:
                dist._broadcast_coalesced(self._carrier(own[0]), own, _BROADCAST_BYTES, 0)

    def waits_for_others(self) -> bool | None:
        """Whether this rank waits for others. None if it may be in a collective that is not ours. For any thread."""
        if self.gpu is not None and (gpu_waits := self.gpu.waits_for_others()) is not None:
            return gpu_waits
        return True if self._waiters else None

    def free_gpu(self) -> None:
        """Abort the collectives that a failure has left waiting, which would block any read from the GPU."""
        if self.gpu is None:
            return
        self.was_aborted = not self.gpu.drains()
        self.has_spoiled_weights = self.gpu.has_unsound_update()  # A GPU also drains once NCCL has aborted by itself.
        if self.was_aborted:
            self.gpu.abort()


def _as_bytes(tensor: Tensor) -> Tensor:
    """The same memory, with each element's bytes as a last dimension. gloo and NCCL lack some types, such as int16."""
    return tensor.detach().unsqueeze(-1).view(torch.uint8)
