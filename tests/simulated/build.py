"""Compile C++ on first use, and keep the result for this source and this torch."""

import hashlib
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(torch.__file__).parent


def obstacle():
    """Why devices cannot be simulated here, or None."""
    if torch.version.cuda or torch.version.hip:
        return "torch is a GPU build, and simulated devices need the CPU build"
    if sys.platform != "linux":
        return "simulated devices need Linux"
    if shutil.which("c++") is None:
        return "simulated devices need a C++ compiler, and c++ is not on the PATH"
    return None


def compiled(source, *options):
    """The path of a shared library."""
    identity = hashlib.sha256(f"{source}{torch.__version__} {TORCH}".encode()).hexdigest()[:16]
    path = SOURCE.with_name("build") / f"{identity}.so"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            unfinished = path.with_suffix(".part")
            command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", "-x", "c++", "-", *options, "-o", unfinished]
            subprocess.run(command, input=source, text=True, check=True)
            unfinished.rename(path)
    return path


@cache
def library():
    linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    return compiled(SOURCE.read_text(), "-fno-access-control", f"-I{TORCH}/include", *linking)
