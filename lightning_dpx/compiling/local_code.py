"""Turn a trace into a function of plain tensors, and compile that once for all segments that have the same source."""

import linecache
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import sympy
import torch
from torch import Tensor

from lightning_dpx.compiling import dynamo
from lightning_dpx.compiling.tracing import Trace, local_tensors

_FEWEST_CALLS = 3  # Fewer between two exchanges have nothing to fuse, and are not worth a compilation.
_numbers = count()
_libraries: list[tuple[object, dict[object, Callable[..., Any]]]] = []  # By backend, which may have no hash.


def _library_of(compiler: dynamo.Compiler) -> dict[object, Callable[..., Any]]:
    library = next((own for identity, own in _libraries if identity == compiler.identity), None)
    if library is None:
        _libraries.append((compiler.identity, library := {}))
    return library


def _new_file(source: str) -> str:
    """Name a source and make its text readable. In older torch, functions without text share one recompile limit."""
    name = f"<segment {next(_numbers)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    return name


class LocalCode:
    """A segment's code for a rank's rows.

    It takes the weights, the ``inputs``, the draws, and then the ``numbers`` that do not follow from any of those
    tensors' sizes. An integer comes as the length of an empty tensor, since only sizes can be marked as dynamic.
    """

    def __init__(self, trace: Trace, results: Sequence[Tensor], compiler: dynamo.Compiler) -> None:
        recorder = trace.view.recorder
        body = [*recorder.body(), f"return {recorder.text(tuple(results))}"]
        text = "\n".join(body)
        given = [(place, tensor) for place, value in enumerate(trace.given) for tensor in local_tensors(value)]
        used = dict.fromkeys(place for place, _ in given if f"x{place}_" in text)
        self.inputs = list(used)  # Places among the live values.
        tensors = [tensor for place, tensor in given if place in used]
        names = list(map(recorder.text, tensors))

        self.dynamic_dims: list[tuple[int, int]] = []  # Each is a place among the tensors of `inputs`, and a dimension.
        sizes: dict[Any, sympy.Symbol] = {}
        preamble: list[str] = []
        for place, tensor in enumerate(tensors):
            for dim, size in enumerate(tensor.shape):
                if isinstance(size, torch.SymInt) and not (expression := dynamo.expression_of(size)).is_number:
                    self.dynamic_dims.append((place, dim))
                    if expression not in sizes:
                        sizes[expression] = sympy.Symbol(f"size{len(sizes)}")
                        preamble.append(f"{sizes[expression]} = {names[place]}.size({dim})")

        self.numbers: list[Any] = []
        fields = [self._source_of(number, sizes) for number in recorder.numbers]
        parameters = [f"w{place}" for place in range(len(trace.weights))]
        parameters += [*names, "draws", *(f"n{place}" for place in range(len(self.numbers)))]
        lines = "\n    ".join([f"def on_rows({', '.join(parameters)}):", *preamble, *body]).format(*fields)
        weights = [trace.values[node] for node in trace.weights]
        is_whole = trace.start == 0 and trace.end == len(trace.program.calls)
        is_compiled = len(recorder.lines) >= (1 if is_whole or weights else _FEWEST_CALLS)
        key = lines, *recorder.constants, *map(_static_kind, (*weights, *tensors)), is_compiled
        library = _library_of(compiler)
        if key not in library:
            function = recorder.define(lines, _new_file(lines))
            library[key] = torch.compile(function, backend=compiler.backend) if is_compiled else function
        self.run = library[key]

    def _source_of(self, number: Any, sizes: dict[Any, sympy.Symbol]) -> str:
        expression = dynamo.expression_of(number)
        is_integer = isinstance(number, torch.SymInt)
        in_sizes = expression.xreplace(sizes)
        is_known = in_sizes.free_symbols <= set(sizes.values()) and not in_sizes.atoms(sympy.Function)
        if is_integer and is_known and in_sizes.is_polynomial():
            return f"({in_sizes})"
        sign = -1 if is_integer and dynamo.example_number(number) < 0 else 1
        expressions = list(map(dynamo.expression_of, self.numbers))
        positive = number * sign if is_integer else number
        if (own := dynamo.expression_of(positive)) not in expressions:
            self.numbers.append(positive)
            expressions.append(own)
        name = f"n{expressions.index(own)}"
        return f"({'-' * (sign < 0)}{name}.size(0))" if is_integer else name


def _static_kind(tensor: Tensor) -> object:
    return tuple(size if type(size) is int else None for size in tensor.shape), tensor.dtype, tensor.requires_grad
