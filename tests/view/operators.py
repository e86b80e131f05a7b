"""Compare the view's rules with the unsliced call, on torch's own samples for its operators."""

import random
import re
import warnings
from dataclasses import dataclass, field
from itertools import islice

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from lightning_dpx.comm.rank import Rank
from lightning_dpx.comm.threads import ReplicaThreads
from lightning_dpx.data.slicing import Layout
from lightning_dpx.errors import Notes
from lightning_dpx.view import dispatch
from lightning_dpx.view.pending import Pending
from lightning_dpx.view.sliced import Sliced
from lightning_dpx.view.split import Rows, Split
from lightning_dpx.view.view import View

CPU = torch.device("cpu")
RANKS = 3
# What these return is random, not set, or about memory.
UNCOMPARABLE = re.compile(
    "empty|rand|dropout|normal$|bernoulli|uniform|multinomial|rrelu|fractional|as_strided|resize|exponential|cauchy"
    "|geometric|lowrank|multi_head"
)


def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    known = [op for op in op_db if not UNCOMPARABLE.search(op.name)]
    return [op for op in known if op.supported_dtypes("cpu") & {torch.float64, torch.int64}]


class Counting(dict):
    """The table of rules, which notes those that are asked for."""

    used = set()  # noqa: RUF012

    def get(self, func):
        if func in self:
            self.used.add(func)
        return super().get(func)


def splits_of(length):
    """Ways to read a dimension as (outer, rows, inner)."""
    return [(1, 1)] * (length > 1) + [(2, 1), (1, 2)] * (length > 2 and length % 2 == 0)


def _copies(leaves):
    return [
        each.detach().clone().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in leaves
    ]


def _results_and_gradients(op, operands, structure, leaves, rank=0):
    first, args, kwargs = tree_unflatten(operands, structure)
    results = op(first, *args, **kwargs)
    results = tree_map_only(Pending, Pending.as_plain, results)
    results = tree_map_only(Sliced, lambda each: each.gathered("the test"), results)
    outputs = [each for each in tree_leaves(results) if torch.is_tensor(each) and each.requires_grad]
    inputs = [each for each in leaves if torch.is_tensor(each) and each.requires_grad]
    if not (
        outputs and inputs and all(each.dtype == torch.float64 and each.layout == torch.strided for each in outputs)
    ):
        return results, []
    weighed = sum((each * torch.arange(each.numel()).view(each.shape).sin()).sum() for each in outputs)
    gradients = torch.autograd.grad(weighed * (rank == 0), inputs, allow_unused=True, materialize_grads=True)
    return results, [each.to_dense() for each in gradients]


def _compare(threads, op, sample, place, dim, outer, inner, *, alike_too):
    """Slice the operand at ``place``, and with ``alike_too`` every other that has the same length there.

    False if torch itself cannot run the sample, so that nothing was compared.
    """
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    length = leaves[place].shape[dim]
    sizes = Layout(RANKS, ()).slices(length // outer // inner)

    def operands_of(own, rank):
        view = View(Rank(threads.groups[rank], CPU, None), Notes(speaks=False))
        split = Split(dim, Rows(sizes, rank), outer, inner)
        return [
            Sliced(split.cut(each), split, view)
            if number == place or (alike_too and _is_dense(each) and each.shape[dim : dim + 1] == (length,))
            else each
            for number, each in enumerate(own)
        ]

    def on_rank(rank):
        """The last rank runs the rule itself. The others have it recorded first, and then replay it."""
        first, args, kwargs = tree_unflatten(operands_of(_copies(leaves), rank), structure)
        op(first, *args, **kwargs)
        own = _copies(leaves)
        operands = operands_of(own, rank)
        operands[place].view_.has_replicas = rank == RANKS - 1
        return _results_and_gradients(op, operands, structure, own, rank)

    own = _copies(leaves)
    try:
        expected, expected_gradients = _results_and_gradients(op, own, structure, own)
    except Exception:  # The sample is for another device or type, or has no gradient.
        return False
    by_rank = threads.run(on_rank)
    for results, _ in by_rank:
        if any(map(torch.is_tensor, tree_leaves(expected))):
            torch.testing.assert_close(results, expected, atol=1e-9, rtol=1e-9, equal_nan=True)
        else:
            assert repr(results) == repr(expected)
    gradients = [sum(parts) for parts in zip(*(own for _, own in by_rank))]
    if all(each.isfinite().all() for each in expected_gradients):
        torch.testing.assert_close(gradients, expected_gradients, atol=1e-9, rtol=1e-9)
    return True


def _is_dense(value):
    return torch.is_tensor(value) and value.layout == torch.strided


def _cases(op):
    dtype = torch.float64 if torch.float64 in op.supported_dtypes("cpu") else torch.int64
    for sample in op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype.is_floating_point):
        if sample.kwargs.get("dropout_p"):
            continue
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        for place, leaf in enumerate(leaves):
            for dim in range(leaf.ndim) if _is_dense(leaf) else ():
                for outer, inner in splits_of(leaf.shape[dim]):
                    yield sample, place, dim, outer, inner


@dataclass
class Findings:
    compared: int = 0
    skipped: int = 0
    with_rules: set = field(default_factory=set)  # The operators that were compared, and have reached a rule.
    failures: list = field(default_factory=list)


def check(cases_each=None, seed=0, names=None):
    """Compare every operator, or those of ``names``. One that reaches no rule in its first cases is left there."""
    warnings.simplefilter("ignore")
    dispatch.RULES = Counting(dispatch.RULES)
    dice, threads = random.Random(seed), ReplicaThreads([CPU] * RANKS, timeout=20)
    found = Findings()

    def compare(op, cases, most):
        compared = 0
        for sample, *how in cases:
            try:
                has_run = _compare(threads, op, sample, *how, alike_too=dice.random() < 0.5)
            except Exception as error:
                found.failures.append(f"{op.full_name} {how} {sample.summary()}: {type(error).__name__}: {error}")
                break
            compared += has_run
            found.skipped += not has_run
            if compared == most:
                break
        found.compared += compared

    for op in operators():
        if names is not None and op.name not in names:
            continue
        Counting.used = set()
        compare(op, islice(_cases(op), 20), 1 if cases_each else 2)
        if Counting.used:
            found.with_rules.add(op.full_name)
            cases = list(_cases(op))
            dice.shuffle(cases)
            compare(op, cases, cases_each)
    return found
