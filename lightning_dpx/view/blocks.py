"""Blocks of torch.nn that are known to treat rows alone run on the local rows as a whole, with one detour in all."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_dpx.patching import Patches
from lightning_dpx.view.rules.table import NoRuleError, need, part
from lightning_dpx.view.tensor import Sliced

_PARTS = (nn.MultiheadAttention, nn.Linear, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU)


def hasten_blocks(module: nn.Module, patches: Patches) -> None:
    for block in module.modules():
        if type(block) is nn.TransformerEncoderLayer and "forward" not in vars(block):
            patches.wrap(block, "forward", partial(_forward, block))


def _is_as_torch_made_it(block: nn.TransformerEncoderLayer) -> bool:
    """And draws nothing. Anything of the user's inside it must see the global view."""
    for layer in block._modules.values():
        if type(layer) not in _PARTS or layer is None or "forward" in vars(layer):
            return False
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
            return False
        if layer.training and (vars(layer).get("p") or vars(layer).get("dropout")):
            return False
    has_global_hooks = nn.modules.module._has_any_global_hook()
    return (block.activation in (F.relu, F.gelu) or isinstance(block.activation, nn.Module)) and not has_global_hooks


def _forward(
    block: nn.TransformerEncoderLayer,
    forward: Callable[..., Tensor],
    src: Any,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    if (
        type(src) is Sliced
        and (src.whole is None or src.view_.backwards)
        and block.training
        and _is_as_torch_made_it(block)
    ):
        split = src.split_
        try:
            need(src.ndim == 3 and split.dim == (0 if block.self_attn.batch_first else 1))
            need(all(split.rows.sizes) and not split.rows.devices)
            need(src.view_.on_gather is None)  # A meter must see the work.
            need(src_mask is None or (type(src_mask) is Tensor and src_mask.ndim == 2))
            padding = part(src_key_padding_mask, split.at(0))
        except NoRuleError:
            pass
        else:
            return src.like(forward(src.local, src_mask, padding, is_causal))
    return forward(src, src_mask, src_key_padding_mask, is_causal)
