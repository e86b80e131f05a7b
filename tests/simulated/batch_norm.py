"""Stand-ins for the CUDA-only kernels behind SyncBatchNorm, as fussy about types and empty input as those are."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from simulated import device

KERNELS = {}


def kernel(function):
    @functools.wraps(function)
    def on_host(*args):
        (where,) = {each.device for each in args if isinstance(each, torch.Tensor)}
        device.native.count_kernel()
        results = function(*tree_map_only(torch.Tensor, device.host, args))
        return tree_map_only(torch.Tensor, lambda result: torch.ops.simulated.relabel(result, where), results)

    KERNELS[function.__name__] = on_host
    return function


def _wide(dtype):
    return torch.promote_types(dtype, torch.float32)


def _all_but_channels(x):
    return [0, *range(2, x.ndim)]


def _by_channel(values, x):
    return values.view(1, -1, *[1] * (x.ndim - 2))


@kernel
def batch_norm_stats(x, eps):
    assert x.numel(), "the kernel cannot be launched on no values"
    variance, mean = torch.var_mean(x.to(_wide(x.dtype)), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_gather_stats_with_counts(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    dtype = x.dtype if running_mean is None else running_mean.dtype
    assert (counts.dtype, means.dtype, invstds.dtype) == (dtype, _wide(dtype), _wide(dtype))
    mean = squares = torch.zeros_like(means[0])
    seen = means.new_zeros(())
    for own_mean, own_invstd, count in zip(means, invstds, counts):  # A first count of 0 gives NaN, as on a GPU.
        share = count / (seen + count)
        squares = squares + (own_invstd**-2 - eps) * count + (own_mean - mean).square() * seen * share
        mean = mean + (own_mean - mean) * share
        seen = seen + count
    if running_mean is not None:
        running_mean.lerp_(mean.to(dtype), momentum)
        running_var.lerp_((squares / (seen - 1)).to(dtype), momentum)
    return mean, (squares / seen + eps).rsqrt()


@kernel
def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    assert x.numel(), "the kernel cannot be launched on no values"
    scale = invstd if weight is None else invstd * weight
    result = (x - _by_channel(mean, x)) * _by_channel(scale, x)
    return (result if bias is None else result + _by_channel(bias, x)).to(x.dtype)


@kernel
def batch_norm_backward_reduce(gradient, x, mean, invstd, weight, for_input, for_weight, for_bias):
    assert x.numel() and gradient.dtype == x.dtype
    summed = gradient.to(mean.dtype).sum(_all_but_channels(x))
    centred = (gradient * (x - _by_channel(mean, x))).sum(_all_but_channels(x))
    return (
        summed if for_input else None,
        centred if for_input else None,
        (centred * invstd).to(weight.dtype) if for_weight else None,
        summed.to(weight.dtype, copy=True) if for_bias else None,
    )


@kernel
def batch_norm_backward_elemt(gradient, x, mean, invstd, weight, summed, centred, counts):
    assert counts.dtype == torch.int32 and counts.is_contiguous()
    assert weight is None or weight.dtype == mean.dtype
    total = counts.sum()
    along_x = (x - _by_channel(mean, x)) * _by_channel(invstd.square() * centred / total, x)
    scale = invstd if weight is None else invstd * weight
    return ((gradient - _by_channel(summed / total, x) - along_x) * _by_channel(scale, x)).to(x.dtype)
