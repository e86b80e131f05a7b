"""One call of a declared kernel: how it runs on some rows, how the results are joined, and the check of both."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten

from lightning_dpx.devices import widest_float
from lightning_dpx.view import rng
from lightning_dpx.view.agreement import ROUNDING
from lightning_dpx.view.declarations import Arguments, Declaration, Outputs, ask

REDUCED = ("sum", "mean")


class KernelCall:
    """A call whose row arguments are known. All its methods take plain tensors, but for ``joined``."""

    structure: TreeSpec  # Of the results, once the kernel has run.

    def __init__(
        self, kernel: Callable[[Arguments], Any], declared: Declaration, outputs: Outputs, dims: dict[str | int, int]
    ) -> None:
        """``dims`` has the dimension of each argument that is cut."""
        self.kernel = kernel
        self.dims = dims
        self._count = declared.count
        self._outputs = outputs
        self._first, self._dim = next(iter(dims.items()))

    def output(self, place: int) -> Any:
        """The dimension of a result's rows, or its reduction."""
        output = self._outputs[place] if isinstance(self._outputs, tuple) else self._outputs
        return self._dim if output is ... else output

    def results(self, arguments: Arguments) -> list[Any]:
        results, self.structure = tree_flatten(self.kernel(arguments))
        return results

    def on_rows(self, arguments: Arguments) -> list[Any]:
        """The results for some rows, and last their count. That, a sum and a mean get a first dimension of 1."""
        first = arguments[self._first]
        is_empty = not first.shape[self._dim]
        counts = None
        if is_empty:  # Few kernels take no rows, and every rank needs the same graph.
            arguments = arguments | {name: _with_stand_in(arguments[name], dim) for name, dim in self.dims.items()}
        if is_empty or "mean" in (self._outputs if isinstance(self._outputs, tuple) else [self._outputs]):
            count = first.shape[self._dim] if is_empty or self._count is None else ask(self._count, arguments)
            counts = first.new_zeros(1, dtype=widest_float(first.device)) + count
            arguments = {name: _guarded(value, counts) for name, value in arguments.items()}
        with torch.cuda.device_of(first):  # Triton launches on the current device.
            results = self.results(arguments)
        for place, result in enumerate(results):
            if isinstance(result, Tensor) and (dim := self.output(place)) in REDUCED:
                results[place] = result[None][:0].sum(0, dtype=result.dtype)[None] if is_empty else result[None]
            elif isinstance(result, Tensor) and is_empty:
                results[place] = result.narrow(dim, 0, 0).clone()
        return [*results, counts]

    def joined(self, columns: Sequence[Any], join: Callable[[Any, int | None], Tensor]) -> list[Any]:
        """Make the call's results from those of ``on_rows``. ``join`` gets a dimension of rows, or None for terms."""
        results = []
        for place, column in enumerate(columns[:-1]):
            if not isinstance(column, Tensor | list):
                results.append(column)
            elif (output := self.output(place)) not in REDUCED:
                results.append(join(column, output))
            else:
                terms = join(column, None)
                total = terms.sum(0) if output == "sum" else _mean(terms, join(columns[-1], None))
                results.append(total.to(terms.dtype))
        return results

    def check(self, sample: Arguments) -> tuple[str, set[str | int] | None]:
        """Compare the call on a sample of the rows with two calls on its parts.

        Returns what differs, and the arguments that the kernel writes to. Those are None if it draws.
        """
        device = sample[self._first].device
        length = sample[self._first].shape[self._dim]
        inputs = {name: _leaf(value) for name, value in sample.items()}
        before = rng.states(device)
        written: set[str | int] = set()

        def run(start: int, stop: int, call: Callable[[Arguments], list[Any]]) -> tuple[list[Any], list[Tensor]]:
            own = inputs | {name: inputs[name].narrow(dim, start, stop - start) for name, dim in self.dims.items()}
            copies = {name: value.clone() if _is_plain(value) else value for name, value in own.items()}
            results = call(copies)
            written.update(name for name, value in own.items() if _is_plain(value) and _differs(copies[name], value))
            return results, [copies[name] for name in self.dims]

        try:
            expected, left = run(0, length, self.results)
            if rng.has_drawn(before, device):
                return "", None
            pieces, lefts = zip(run(0, length // 3 or 1, self.on_rows), run(length // 3 or 1, length, self.on_rows))
            columns = [list(each) if isinstance(each[0], Tensor) else each[0] for each in zip(*pieces)]
            actual = self.joined(columns, lambda column, dim: torch.cat(column, dim or 0))
            if not any(map(torch.is_tensor, expected)):  # Its results are what it has written.
                expected, actual = left, [torch.cat(own, dim) for own, dim in zip(zip(*lefts), self.dims.values())]
                written.update(self.dims)
            return _difference(expected, actual, inputs, device), written
        finally:
            rng.set_states(before, device)


def _is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter)


def _differs(copy: Tensor, original: Tensor) -> bool:
    return (not copy.is_inference() and copy._version > 0) or not copy.equal(original)


def _leaf(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if _is_plain(value) else value


def _with_stand_in(empty: Tensor, dim: int) -> Tensor:
    row = empty.new_full((*empty.shape[:dim], 1, *empty.shape[dim + 1 :]), empty.is_floating_point())
    return torch.cat([empty, row], dim)


def _guarded(value: Any, count: Tensor) -> Any:
    """Give an argument a gradient of 0 if the rows count for nothing. The kernel's may then be 0 / 0."""
    if not (_is_plain(value) and value.requires_grad and torch.is_grad_enabled()):
        return value
    value = value.view_as(value)
    value.register_hook(lambda gradient: None if gradient is None else gradient.where(count[0] > 0, 0))
    return value


def _mean(means: Tensor, counts: Tensor) -> Tensor:
    """Weigh the devices' means. If nothing counts at all, it is what the kernel says, be that 0 or NaN."""
    counts = counts.view(-1, *[1] * (means.ndim - 1))
    total = counts.sum(0)
    weighted = (means.where(counts > 0, 0) * counts).sum(0)
    return torch.where(total > 0, weighted / total.clamp(min=1e-30), means.detach().to(counts.dtype).mean(0))


def _difference(expected: list[Any], actual: list[Any], inputs: Arguments, device: torch.device) -> str:
    """Describe the first result or gradient that differs by more than rounding."""
    dtypes = [
        each.dtype for each in (*expected, *inputs.values()) if torch.is_tensor(each) and each.is_floating_point()
    ]
    dtypes += [torch.get_autocast_dtype(device.type)] * torch.is_autocast_enabled(device.type)
    rounding = max([ROUNDING.get(device.type, 0), *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
    for place, pair in enumerate(zip(expected, actual, strict=True)):
        if fault := _fault(*pair, rounding):
            return f"output {place} {fault}"

    places = [place for place, each in enumerate(expected) if isinstance(each, Tensor) and each.requires_grad]
    wanted = {name: value for name, value in inputs.items() if _is_plain(value) and value.requires_grad}
    if not (places and wanted):
        return ""

    def gradients(results: list[Any]) -> Sequence[Tensor]:
        draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
        outputs = [results[place] for place in places]
        seeds = [(draw(each.shape) - 0.25).to(each) for each in outputs]
        with torch.autocast(device.type, enabled=False):
            return torch.autograd.grad(outputs, list(wanted.values()), seeds, materialize_grads=True)

    pairs = list(zip(gradients(expected), gradients(actual)))
    floor = max(_norm(first) for first, _ in pairs) / 100  # A gradient that should be 0 is all rounding.
    faults = ((name, _fault(*pair, rounding, floor)) for name, pair in zip(wanted, pairs))
    return next((f"the gradient of {name} {fault}" for name, fault in faults if fault), "")


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().nan_to_num(0, 0, 0).abs().float().norm())


def _fault(expected: Any, actual: Any, rounding: float, floor: float = 0) -> str:
    if not isinstance(expected, Tensor):
        return "" if expected == actual else f"is {actual}, and not {expected}"
    if expected.shape != actual.shape:
        return f"has the shape {list(actual.shape)}, and not {list(expected.shape)}"
    error = _norm(actual - expected if expected.dtype != torch.bool else actual ^ expected)
    error = error if expected.isfinite().equal(actual.isfinite()) else math.inf
    size = _norm(expected) + floor
    return "" if error <= rounding * size else f"is off by {error / max(size, 1e-30):.2g} of its size"
