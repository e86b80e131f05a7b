"""Plain weights: a ``state_dict`` with the model's own keys, for use without Lightning or this package."""

import os
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor, nn

from lightning_dpx.checkpoint.files import PathLike, find_damage, is_file, locate, root_cause, writing
from lightning_dpx.checkpoint.latest import Skipped, try_header
from lightning_dpx.errors import CheckpointError
from lightning_dpx.machine import external_launch

_WRAPPER_NAMES = ("module", "_orig_mod")


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError:
        raise CheckpointError(
            'A .safetensors file needs the safetensors extra: run pip install ".[safetensors]" in the lightning-dpx '
            "checkout, or use a .pt file."
        ) from None
    return safetensors.torch


def _is_safetensors(path: PathLike) -> bool:
    return os.fspath(path).endswith(".safetensors")


def _load(source: PathLike) -> Any:
    filesystem, path = locate(source)
    if not isinstance(filesystem, LocalFileSystem):
        with tempfile.TemporaryDirectory(prefix="dpx-") as folder:
            copy = os.path.join(folder, "weights.safetensors" if _is_safetensors(source) else "weights.pt")
            filesystem.get_file(path, copy)
            return _load(copy)
    if _is_safetensors(path):
        return _safetensors().load_file(path)
    with open(path, "rb") as file:
        if damage := find_damage(file):
            raise ValueError(damage)
    # Hyperparameters can be any objects. They are stubbed out, so that a file never runs code.
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(type("Unread", (Skipped,), {}), name) for name in unknown]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_state(path: PathLike) -> Mapping[str, Any]:
    try:
        if not is_file(path):
            raise CheckpointError(f"There is no file at {path}.")
        loaded = _load(path)
    except CheckpointError:
        raise
    except Exception as error:  # A file of another kind can fail in any way.
        cause = f"{type(error).__name__}: {error}".splitlines()[0].partition(". ")[0]
        raise CheckpointError(f"{path} is no checkpoint or weights file that can be read ({cause}).") from error
    state = loaded.get("state_dict", loaded) if isinstance(loaded, Mapping) else None
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise CheckpointError(f"{path} holds a {type(loaded).__name__}. Pass a state_dict or a Lightning checkpoint.")
    if state and not any(isinstance(value, Tensor) for value in state.values()):
        raise CheckpointError(f"{path} has no tensors in {list(state)[:3]}. Pass a state_dict or a checkpoint.")
    if unread := [key for key, value in state.items() if isinstance(value, Skipped)]:
        raise CheckpointError(f"{path} has objects in {unread[:3]} that only its code can rebuild. Use torch.load.")
    return state


def _plain_key(model: nn.Module, key: str) -> str:
    """``key`` of ``model``, without the names that wrappers add."""
    kept = []
    module = model
    for part in key.split("."):
        is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
        if part != "_orig_mod" and not (is_parallel and part == "module"):
            kept.append(part)
        if (child := module._modules.get(part)) is not None:
            module = child
    return ".".join(kept)


def _is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    launch = external_launch()
    return launch is None or launch.rank == 0


def export_weights(source: Any, path: PathLike) -> None:
    """Write the weights of a model, Trainer, ``state_dict`` or checkpoint file to ``path``, as .pt or .safetensors.

    Any rank may call it, and only rank 0 writes. It does not wait for other ranks.
    """
    source = getattr(source, "lightning_module", source)
    if isinstance(source, nn.Module):
        state = {_plain_key(source, key): value for key, value in source.state_dict().items()}
    else:
        loaded = source if isinstance(source, Mapping) else _read_state(source)
        state = {key.replace("_orig_mod.", ""): value for key, value in loaded.items()}
    if not _is_first_rank():
        return
    if try_header(path) is not None:
        raise CheckpointError(f"{path} is a checkpoint, whose optimizer state would be lost. Pick another name.")
    state = {key: value.detach().cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
    library = _safetensors() if _is_safetensors(path) else None
    try:
        with writing(path) as file:
            if library is None:
                torch.save(state, file)
            else:  # The format has no shared memory, so tied weights are copied.
                file.write(library.save({key: value.contiguous().clone() for key, value in state.items()}))
    except (OSError, RuntimeError, ImportError, ValueError) as error:  # fsspec may lack the URL's protocol.
        raise CheckpointError(f"Could not write the weights to {path} ({root_cause(error)}).") from error


def load_weights(model: nn.Module, path: PathLike, *, strict: bool = True) -> nn.Module:
    """Load a weights file or a Lightning checkpoint into ``model``, and return the model.

    Names that DataParallel, DistributedDataParallel or ``torch.compile`` put into the file's keys are matched against
    the model's own, so a real child that is called ``module`` keeps its name.
    """
    state = _read_state(path)
    own = _by_bare_key(model.state_dict())
    renamed = {}
    for bare, keys in _by_bare_key(state).items():
        targets = own[bare] if len(own.get(bare, ())) == len(keys) else keys
        renamed.update({target: state[key] for target, key in zip(targets, keys)})
    model.load_state_dict(renamed, strict=strict)
    return model


def _by_bare_key(keys: Iterable[str]) -> dict[str, list[str]]:
    """Group keys that differ only in wrappers' names, like "weight" and "module.weight", in an order that pairs up."""
    groups: dict[str, list[str]] = {}
    for key in sorted(keys, key=_depth):
        groups.setdefault(".".join(part for part in key.split(".") if part not in _WRAPPER_NAMES), []).append(key)
    return groups


def _depth(key: str) -> list[int]:
    """How many times "module" stands before each other part of a key."""
    counts = [0]
    for part in key.split("."):
        if part == "module":
            counts[-1] += 1
        elif part != "_orig_mod":
            counts.append(0)
    return counts
