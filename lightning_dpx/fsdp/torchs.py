"""torch's ``fully_shard``, and all of FSDP's private names.

It is applied to modules of our own, which only hold parameters. So the user's modules keep their classes, and FSDP's
hooks, which would gather the global view's tensors, never see a step. We tell it when to gather and when to reduce.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.optim import optimizer
from torch.utils import _foreach_utils

from lightning_dpx.comm.processes import ProcessGroup
from lightning_dpx.fsdp import gloo
from lightning_dpx.fsdp.peers import TAG


class _Holder(nn.ParameterList):
    """A module without a forward of its own. ``fully_shard`` refuses torch's other containers."""


class Sharder:
    """The FSDP modules of one Trainer call, which share their streams and buffers."""

    def __init__(self, group: ProcessGroup, device: torch.device, shapes: Sequence[Sequence[Tensor]]) -> None:
        """``shapes`` has meta tensors of one type for each bucket."""
        own = group._own
        mesh = DeviceMesh.from_group(own, device.type, mesh_dim_names=(own.group_name,))  # Meshes are cached by name.
        holders: list[Any] = [_Holder(map(nn.Parameter, each)) for each in shapes]
        root: Any = nn.Sequential(*holders)
        for module in (*holders, root):
            fully_shard(module, mesh=mesh)
        root.to_empty(device=device)
        self._state = root._get_fsdp_state()
        self._state._lazy_init()
        self._modules = [root, *holders]
        self._is_reducing = False
        self.buckets = [Bucket(holder, group, self) for holder in holders]
        if device.type == "cpu" and hasattr(FSDPModule, "set_custom_all_gather"):  # From torch 2.9 on.
            scratch = gloo.Scratch(max((bucket.padded_bytes for bucket in self.buckets), default=0))
            for holder in holders:
                holder.set_custom_all_gather(gloo.AllGather(group, scratch))
                holder.set_custom_reduce_scatter(gloo.ReduceScatter(group, scratch))

    def wait_for_gradients(self) -> None:
        """Make the device wait for all reductions so far, which run on a stream of their own."""
        if self._is_reducing:
            self._is_reducing = False
            self._state._root_post_backward_final_callback()

    def close(self) -> None:
        for module in self._modules:
            _module_state_mapping.pop(module, None)
            module._parameters.clear()  # FSDP's objects refer to each other, and would keep the memory for a while.
        for bucket in self.buckets:
            bucket.close()


class Bucket:
    """Parameters of one type, which one collective gathers or reduces."""

    def __init__(self, holder: Any, group: ProcessGroup, sharder: Sharder) -> None:
        holder.set_gradient_divide_factor(1.0)  # Under the global view, the true gradient is the ranks' sum.
        holder.set_force_sum_reduction_for_comms(True)  # gloo lacks the other way to that.
        self._group = group
        self._sharder = sharder
        self._fsdp = holder._get_fsdp_state()._fsdp_param_group
        self._parameters = self._fsdp.fsdp_params

    def __len__(self) -> int:
        return len(self._parameters)

    @property
    def padded_bytes(self) -> int:
        return self._group.size * sum(each._sharded_param_data.nbytes for each in self._parameters)

    def own_rows(self) -> list[Tensor]:
        """The memory that it gathers from."""
        return [each.sharded_param._local_tensor.data for each in self._parameters]

    def start_gather(self) -> Callable[[bool], list[Tensor]]:
        """The returned function waits, and gives the full weights if they are wanted."""
        fsdp = self._fsdp

        def start() -> Any:
            fsdp.unshard(async_op=True)
            return fsdp._all_gather_result.all_gather_work

        work = start() if self._group.gpu is None else self._group.gpu.add(start)
        result, fsdp._all_gather_result = fsdp._all_gather_result, None

        def finish(is_wanted: bool) -> list[Tensor]:
            if work is not None:
                self._group.wait(work, TAG)
            if not is_wanted:
                return []
            fsdp._all_gather_result = result
            fsdp.wait_for_unshard()
            weights = [each._unsharded_param.data for each in self._parameters]
            for each in self._parameters:  # FSDP would free their memory under any alias. Now it goes with the last.
                each.all_gather_outputs = []
                del each._unsharded_param
            fsdp._to_sharded()
            return weights

        if work is None:  # It has ended, and the next one will use its buffer.
            weights = finish(True)
            return lambda is_wanted: weights
        return finish

    def reduce(self, gradients: Sequence[Tensor | None]) -> None:
        """Sum the ranks' gradients, and add this rank's rows to those that wait to be taken."""
        for each, gradient in zip(self._parameters, gradients):
            if gradient is not None:
                each._unsharded_param = SimpleNamespace(grad=gradient)
        self._sharder._is_reducing = True
        try:
            with self._group.waiting(TAG):
                self._fsdp.post_backward()
        finally:
            for each in self._parameters:
                vars(each).pop("_unsharded_param", None)

    def take_gradients(self, wanted: Sequence[bool]) -> list[Tensor | None]:
        """The rows of some reduced gradients. Call ``wait_for_gradients`` before they are read."""
        gradients = []
        for each, is_wanted in zip(self._parameters, wanted):
            gradient = each.sharded_param.grad if is_wanted else None
            gradients.append(None if gradient is None else gradient._local_tensor)
            if gradient is not None:
                each.sharded_param.grad = None
        return gradients

    def close(self) -> None:
        for each in (*self._parameters, self._fsdp):
            vars(each).clear()


@contextmanager
def with_foreach_kernels(kind: type[Tensor]) -> Iterator[None]:
    """Let optimizers and clipping take their kernels for lists, which they keep from unknown classes."""
    lists: tuple[Any, ...] = (optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types)
    for each in lists:
        each.append(kind)
    try:
        yield
    finally:
        for each in lists:
            each.remove(kind)


class Configured(NamedTuple):
    """One call of ``fully_shard`` in the user's ``configure_model``."""

    modules: Sequence[nn.Module]
    settings: list[str]  # Those that change the numbers or the layout.


def configured_units(model: nn.Module) -> list[Configured]:
    states = dict.fromkeys(each._get_fsdp_state() for each in model.modules() if isinstance(each, FSDPModule))
    return [Configured(state._modules, _unusual_settings(state._fsdp_param_group)) for state in states]


def _unusual_settings(group: Any) -> list[str]:
    if group is None:
        return []
    is_unusual = {
        "mp_policy": group.mp_policy != MixedPrecisionPolicy(),
        "offload_policy": type(group.offload_policy) is not OffloadPolicy,
        "a mesh that is not one row of all ranks": group.mesh_info.mesh.shape != (torch.distributed.get_world_size(),),
        "tensor parallelism": any(each.is_dtensor for each in group.fsdp_params),
        "shard_placement_fn": any(each.fsdp_placement.dim for each in group.fsdp_params),
    }
    return [name for name, is_so in is_unusual.items() if is_so]


def remove_fsdp(model: nn.Module) -> None:
    """Take FSDP's classes and hooks off a model. Its parameters stay DTensors."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state: Any = _module_state_mapping.pop(module)()
            state._pre_forward_hook_handle.remove()
            state._post_forward_hook_handle.remove()
            for each in state._fsdp_param_group.fsdp_params if state._fsdp_param_group else ():
                each._post_load_hook_handle.remove()
            module.__class__ = type(module).__bases__[1]
        for name in [name for name in vars(module) if name.startswith(("_fsdp_", "_is_fsdp_", "__composable_api"))]:
            del vars(module)[name]
