"""Questions about a tensor, its place in autograd, and copies of it."""

from typing import Any

import torch
from torch import Tensor

from lightning_dpx.errors import ViewError
from lightning_dpx.shards import is_shard
from lightning_dpx.view.parts import parts_of
from lightning_dpx.view.rules.table import first_sliced, maybe_leaf, only_sliced, part, rule
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.wrapper import WrapperTensor


def _local(value: object) -> object:
    return value.local if type(value) is Sliced else value


@rule(
    "is_cuda is_cpu is_mps is_xpu is_xla is_meta is_quantized is_mkldnn is_leaf layout itemsize "
    "requires_grad retains_grad grad_fn output_nr _version is_floating_point is_complex is_signed is_inference "
    "element_size get_device result_type",
)
def _same_as_for_its_rows(func: Any, *args: object) -> object:
    return func(*map(_local, args))


@rule("new_zeros new_ones new_full new_empty new_tensor")
def _takes_only_its_type(func: Any, x: Sliced, *args: object, **kwargs: object) -> object:
    """One of the same shape, such as for shifted labels, is sliced too."""
    x = only_sliced(x, (*args, *kwargs.values()))
    if func is Tensor.new_tensor or not args or type(args[0]) is not torch.Size or args[0] != x.shape:
        return func(parts_of(x.local)[0], *args, **kwargs)
    local = x.split_.rows.each(lambda _, local: func(local, local.shape, *args[1:], **kwargs), x.local)
    return maybe_leaf(x.like(local))


@rule("data_ptr untyped_storage storage __dlpack__")
def _address(func: Any, x: Sliced, *args: object, **kwargs: object) -> None:
    raise ViewError(
        f"{func.__name__} asks for the memory of a tensor of the batch, as a custom kernel does. "
        "Declare how the kernel maps rows, with lightning_dpx.local_map."
    )


@rule(torch.numel, "nelement")
def _count(func: Any, x: Sliced) -> int:
    return x.numel()


@rule("ndimension")
def _rank(func: Any, x: Sliced) -> int:
    return x.ndim


@rule("is_contiguous")
def _is_contiguous(func: Any, x: Sliced, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    """A slice of one row would answer otherwise than its neighbours. Any ``view`` of a sliced tensor works."""
    return memory_format == torch.contiguous_format


@rule("to type type_as float double half bfloat16 long int short bool byte cpu cuda pin_memory detach_")
def _convert(func: Any, x: Tensor, *args: object, **kwargs: object) -> object:
    models = [parts_of(each.local)[0] if type(each) is Sliced else each for each in args]  # Of the type and device.
    result = func(_local(x), *models, **kwargs)
    if type(x) is not Sliced or not isinstance(result, Tensor):
        return result
    return x if result is x.local and "memory_format" not in kwargs else x.like(result)


@rule("contiguous clone detach data zeros_like ones_like full_like empty_like")
def _copy(func: Any, x: Sliced, *args: object, **kwargs: object) -> Sliced:
    x = only_sliced(x, (*args, *kwargs.values()))
    result = x.like(func(x.local, *args, **kwargs))
    return maybe_leaf(result) if kwargs else result


@rule("requires_grad_", Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(func: Any, x: Sliced, requires_grad: bool = True) -> Sliced:
    x.local.requires_grad_(requires_grad)
    return maybe_leaf(x)


class _Data(property):
    """``Tensor.data`` during a run. torch's setter asks only its target, and would take a wrapper's null pointer."""

    __name__ = "data"
    aliases: list[tuple[Tensor, Tensor]] | None = None  # While it is a list, it gets each weight and what was given.


_TORCHS_DATA: Any = Tensor.data


def _read_data(tensor: Tensor) -> Tensor:
    alias: Tensor = _TORCHS_DATA.__get__(tensor)
    if DATA.aliases is not None and isinstance(tensor, torch.nn.Parameter):
        DATA.aliases.append((tensor, alias))
    return alias


def _assign_data(target: Tensor, value: Tensor) -> None:
    if isinstance(value, WrapperTensor) and not isinstance(target, WrapperTensor):
        value.__torch_function__(DATA.__set__, (Tensor, type(value)), (target, value))
    else:
        _TORCHS_DATA.__set__(target, value.gathered().clone() if is_shard(value) else value)


DATA = _Data(_read_data, _assign_data)
rule(DATA.__get__)(_copy)


@rule(_TORCHS_DATA.__set__, DATA.__set__)
def _set_data(func: Any, x: Tensor, value: Tensor) -> None:
    x = first_sliced([x])  # A plain tensor becomes a view of the gathered value.
    if value.shape != x.shape:
        raise ViewError(f"A tensor of the batch gets data of shape {list(value.shape)}, and has {list(x.shape)}.")
    is_alike = type(value) is Sliced and value.split_ == x.split_
    x.local.data = part(value, x.split_) if is_alike else part(value, x.split_).clone()
    x.layout_ = value.layout_ if type(value) is Sliced and is_alike else None
    x.form = None
    x.origin = x.view_.sums.origin
