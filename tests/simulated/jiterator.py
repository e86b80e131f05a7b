"""The jiterator, for elementwise kernels of int64: the host's compiler takes the place of NVRTC."""

import ctypes
import re
import subprocess

import torch

from simulated import build, device

_LOOP = """
extern "C" void run(long* values, long count, const long* extra) {{
  for (long index = 0; index < count; index++) values[index] = {name}<long>(values[index]{extra});
}}"""


def create(code, **defaults):
    name = re.search(r"(\w+)\(", code)[1]
    extra = "".join(f", extra[{place}]" for place in range(len(defaults)))
    try:
        library = ctypes.CDLL(str(build.compiled(code + _LOOP.format(name=name, extra=extra))))
    except subprocess.CalledProcessError as error:
        raise RuntimeError("nvrtc: the kernel does not compile") from error

    def kernel(tensor, **given):
        assert tensor.is_cuda and tensor.dtype == torch.int64
        result = tensor.clone(memory_format=torch.contiguous_format)
        values = (ctypes.c_long * len(defaults))(*(defaults | given).values())
        library.run(ctypes.c_void_p(device.host(result).data_ptr()), ctypes.c_long(result.numel()), values)
        return result

    return kernel
