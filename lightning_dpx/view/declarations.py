"""A declaration says how a kernel maps rows. Those for libraries stand here by name, so that none is imported."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import EllipsisType
from typing import Any, Literal

from torch import Tensor

Dim = int | EllipsisType  # `...` is any dimension but the last.
Output = Dim | Literal["sum", "mean"]
Outputs = Output | tuple[Output, ...]
Arguments = dict[str | int, Any]  # Of one call: by name, or by position where they have none.


@dataclass(frozen=True, eq=False)
class Declaration:
    """The arguments of ``local_map``."""

    inputs: Mapping[Any, Dim]
    outputs: Outputs | Callable[..., Outputs | None]
    count: Callable[..., Tensor | int] | None = None


@cache
def names_read_by(reader: Callable[..., object]) -> list[str]:
    return list(inspect.signature(reader).parameters)


def ask(reader: Callable[..., Any], arguments: Arguments) -> Any:
    """Call a function of a declaration with those of the kernel's arguments that it names."""
    return reader(*[arguments[name] for name in names_read_by(reader)])


def _by_token(*names: str) -> Declaration:
    return Declaration(dict.fromkeys(names, ...), ...)


def _attention(*names: str) -> Declaration:
    inputs = dict.fromkeys(names, 0) | {"alibi_slopes": -2}
    return Declaration(inputs, lambda return_softmax: None if return_softmax else 0)


def _cross_entropy(reduction: Any, weight: Tensor | None) -> Outputs | None:
    """The loss, the z-loss, the accuracy and the predictions. With class weights, their means have two counts."""
    if reduction == "none":
        return 0
    return (reduction, reduction, "mean", 0) if weight is None else None


def _labelled(target: Tensor, ignore_index: int) -> Tensor:
    return (target != ignore_index).sum()


_QUANTIZED = Declaration({"A": ...}, lambda out: ... if out is None else None)
_DISTILLATION = Declaration(
    {"student_input": 0, "teacher_input": 0, "true_labels": 0},
    "mean",
    lambda true_labels, ignore_index: _labelled(true_labels, ignore_index),
)
# In xformers 0.0.36 it is a class of mslk. The query, key, value and bias have no names.
_XFORMERS = Declaration({2: 0, 3: 0, 4: 0, 5: 0}, 0)

# By package and class, or by an operator's namespace and name.
OF_LIBRARIES = {
    "bitsandbytes.MatMul4Bit": _QUANTIZED,
    "bitsandbytes.MatMul8bitFp": _QUANTIZED,
    # It finds its outliers, and the scales for the weight's gradient, across all rows.
    "bitsandbytes.MatMul8bitLt": Declaration(
        {"A": ...}, lambda B, state: None if state is None or state.threshold or B.requires_grad else ...
    ),
    "bitsandbytes.gemm_4bit": _by_token("A"),
    "bitsandbytes.gemv_4bit": _by_token("A"),
    "flash_attn.FlashAttnFunc": _attention("q", "k", "v"),
    "flash_attn.FlashAttnKVPackedFunc": _attention("q", "kv"),
    "flash_attn.FlashAttnQKVPackedFunc": _attention("qkv"),
    "xformers._fMHA": _XFORMERS,
    "mslk._fMHA": _XFORMERS,
    "liger_kernel.LigerRMSNormFunction": _by_token("X"),
    "liger_kernel.LigerFusedAddRMSNormFunction": _by_token("X", "R"),
    "liger_kernel.LigerLayerNormFunction": _by_token("X"),
    "liger_kernel.LigerGroupNormFunction": Declaration({"X": 0}, 0),
    "liger_kernel.LigerSiLUMulFunction": _by_token("a", "b"),
    "liger_kernel.LigerGELUMulFunction": _by_token("a", "b"),
    "liger_kernel.LigerFusedGateUpSiLUMulFunction": _by_token("y"),
    "liger_kernel.LigerMLPFunction": _by_token("input"),
    "liger_kernel.LigerRopeFunction": Declaration(
        {"q": 0, "k": 0, "cos": -3, "sin": -3}, lambda cos: 0 if cos.ndim < 4 else None
    ),
    "liger_kernel.LigerCrossEntropyFunction": Declaration({"_input": 0, "target": 0}, _cross_entropy, _labelled),
    "liger_kernel.LigerFusedLinearCrossEntropyFunction": Declaration(
        {"_input": 0, "target": 0}, lambda reduction, ce_weight: _cross_entropy(reduction, ce_weight), _labelled
    ),
    "liger_kernel.LigerFusedLinearJSDFunction": _DISTILLATION,
    "liger_kernel.LigerFusedLinearCosineSimilarityFunction": _DISTILLATION,
    "liger_kernel._ChunkedSelectiveLogProbFunction": Declaration({"hidden": 0, "targets": 0}, 0),
}
