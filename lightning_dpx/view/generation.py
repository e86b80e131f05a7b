"""Let transformers' ``generate()`` keep each row's cache on its device, and take one exchange a token.

It gives the same tokens without any of this. The rules here read values on the host or change a tensor's class, which
is harmless only in such a loop: it waits for the device at each token anyway, and its buffers are its own.
"""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from lightning_dpx.patching import Patches
from lightning_dpx.view import dispatch  # noqa: F401  It registers the rules that these go before.
from lightning_dpx.view.rules.scatters import sliced_in_place
from lightning_dpx.view.rules.table import RULES, NoRuleError, dims_of, first_sliced, named, need, only_sliced, plain
from lightning_dpx.view.sliced import Sliced

_AFTER_TOKEN = "_update_model_kwargs_for_generation"
_is_generating = ContextVar("is_generating", default=False)


def watch_generation(module: nn.Module, patches: Patches) -> None:
    """Wrap the methods of each model in ``module`` that can generate."""
    for model in module.modules():
        if hasattr(type(model), _AFTER_TOKEN):
            patches.wrap(model, "generate", _generate)
            patches.wrap(model, _AFTER_TOKEN, _with_replicated_masks)


def _generate(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    token = _is_generating.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_generating.reset(token)


def _with_replicated_masks(original: Callable[..., Any], /, *args: object, **kwargs: object) -> object:
    """Gather the padding masks once, after the prompt. Each forward asks whether they hide anything."""
    inputs = original(*args, **kwargs)
    for name in ("attention_mask", "decoder_attention_mask"):
        if name in inputs:
            inputs[name] = plain(inputs[name], name)
    return inputs


def _while_generating(names: str) -> Callable[[Callable[..., object]], None]:
    """Register a rule that is tried before the usual one, within ``generate()``."""

    def register(first: Callable[..., object]) -> None:
        def before(usual: Callable[..., object]) -> Callable[..., object]:
            @wraps(usual)
            def both(func: Any, /, *args: object, **kwargs: object) -> object:
                if _is_generating.get() and not (kwargs or torch.is_grad_enabled()):
                    with suppress(NoRuleError):
                        return first(func, *args)
                return usual(func, *args, **kwargs)

            return both

        for func in named(names):
            RULES[func] = before(RULES[func])

    return register


@_while_generating("index_select")
def _reorder_beams(func: Any, x: Tensor, dim: int, index: Tensor) -> Sliced:
    """Each beam goes on from a beam of the same sample, which is on the same device."""
    x = only_sliced(x)
    split = x.split_
    need(dims_of(x, dim) == [split.dim] and split.outer == 1 and index.shape == (split.length,))
    beams = index.narrow(0, 0, split.length).view(-1, split.inner)  # As a view, it is gathered once for all layers.
    need(split.inner > 1 and type(beams) is Tensor)
    need((beams // split.inner == torch.arange(len(beams), device=beams.device)[:, None]).all())

    def of_rows(rows: range, local: Tensor, beams: Tensor) -> Tensor:
        return local.index_select(dim, beams[rows.start : rows.stop].flatten() - rows.start * split.inner)

    return x.like(split.rows.each(of_rows, x.local, beams))


@_while_generating("index_copy_ scatter_")
def _cut_buffer(func: Any, buffer: Tensor, dim: int, *operands: object) -> object:
    """A plain tensor that gets the batch's rows, as a static cache does, becomes a sliced one in place."""
    x = first_sliced(operands)
    split = x.split_
    need(type(buffer) is Tensor and buffer.ndim == x.ndim and buffer.shape[split.dim] == split.length)
    need(dims_of(x, dim) != [split.dim])
    sliced_in_place(buffer, x, split)
    raise NoRuleError  # The usual rule does the writing.
