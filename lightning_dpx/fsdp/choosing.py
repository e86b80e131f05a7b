"""Choose the parameters that are sharded, and the units in which they are gathered."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lightning_dpx.errors import ConfigurationError
from lightning_dpx.options import nearest
from lightning_dpx.parallel.replicas import is_compiled
from lightning_dpx.shards import is_shard
from lightning_dpx.sync.module_state import shared_tensors

LEAST_ELEMENTS = 2**21  # Smaller layers are grouped, since a collective's latency would outweigh them.
_MOST_OF_MODEL = 4  # A block with more than a quarter of the model is split.
_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass
class Choice:
    """The layers of one unit."""

    name: str
    parameters: list[Tensor] = field(default_factory=list)
    # Each module whose forward needs it, and the modules whose own parameters are then plain.
    entries: list[tuple[nn.Module, list[nn.Module]]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(each.numel() for each in self.parameters)


def wanted_units(
    model: nn.Module, option: object, configured: Sequence[Sequence[nn.Module]] = ()
) -> tuple[Sequence[Sequence[nn.Module]], set[Tensor]]:
    """The units that the option ``shard_units`` asks for, and all the parameters that are to be sharded."""
    if isinstance(option, tuple):
        return _layers_of_classes(model, option), _shardable(model)
    if option == "auto":
        return configured, _shardable(model)
    if not configured:
        raise ConfigurationError(
            'shard_units="configured" keeps the units that configure_model makes, and that has not called fully_shard. '
            "Call it there, or leave the option out."
        )
    within = {each for layers in configured for layer in layers for each in layer.parameters()}
    return configured, _shardable(model) & within


def _shardable(model: nn.Module) -> set[Tensor]:
    """The parameters to shard. The others stay on every rank, as under dpx_ddp."""
    # cuDNN keeps a recurrent layer's weights in one buffer, and sparse gradients would become dense.
    special = (
        each for each in model.modules() if isinstance(each, nn.RNNBase) or getattr(each, "sparse", None) is True
    )
    left_out = {parameter for each in special for parameter in each.parameters(recurse=False)}
    named = shared_tensors(model, model.named_parameters()).values()
    plain = [each for each in named if type(each) is nn.Parameter and each.layout == torch.strided]
    plain = [each for each in plain if each.dtype in _TYPES and each.ndim and each.numel() and each not in left_out]
    addresses = Counter(each.data_ptr() for each in plain)  # Some are tied through `.data`.
    alone = {each for each in plain if each.is_meta or addresses[each.data_ptr()] == 1}
    return alone | set(filter(is_shard, model.parameters()))


def _layers_of_classes(model: nn.Module, classes: Sequence[type | str]) -> list[list[nn.Module]]:
    """One unit for each layer of the classes that the option ``shard_units`` names."""
    layers = list(model.modules())
    for wanted in classes:
        if not any(_is_of(layer, wanted) for layer in layers):
            hint = nearest(str(wanted), {type(each).__name__.lower(): type(each).__name__ for each in layers})
            raise ConfigurationError(
                f"shard_units names {getattr(wanted, '__name__', wanted)!r}, and the model has no such layer.{hint} "
                'Pass classes of its layers, or "auto".'
            )
    wrappers = {layer._modules["_orig_mod"]: layer for layer in layers if "_orig_mod" in layer._modules}
    return [[wrappers.get(layer, layer)] for layer in layers if any(_is_of(layer, wanted) for wanted in classes)]


def _is_of(layer: nn.Module, wanted: type | str) -> bool:
    return any(
        wanted in (kind, kind.__name__, f"{kind.__module__}.{kind.__qualname__}") for kind in type(layer).__mro__
    )


def choose_units(model: nn.Module, sharded: set[Tensor], given: Sequence[Sequence[nn.Module]] = ()) -> list[Choice]:
    """Cut a model into units. Each of ``given`` becomes one as it is, and the layers around those are grouped."""
    names = {module: name or type(module).__name__ for name, module in model.named_modules()}
    given_units = {layer: unit for layers in given for unit in [Choice(names[layers[0]])] for layer in layers}
    heads = {*given_units, *_blocks(model, sharded, set(given_units))}
    units: list[Choice] = []
    small: Choice | None = None  # The unit that takes further layers.
    taken: set[Tensor] = set()
    for module, owners in _pieces(model, heads):
        own = [each for owner in owners for each in owner.parameters(recurse=False) if each in sharded]
        if not own:
            continue
        unit = given_units.get(module) or small or Choice(names[module])
        unit.parameters += [each for each in dict.fromkeys(own) if each not in taken]
        unit.entries.append((module, owners))
        taken.update(own)
        units += [unit] * (len(unit.entries) == 1)
        small = None if module in given_units or unit.size >= LEAST_ELEMENTS else unit
    return units


def _blocks(model: nn.Module, sharded: set[Tensor], given: set[nn.Module]) -> Iterator[nn.Module]:
    """The layers that are gathered in one piece: the members of lists and sequences, unless they are very large."""
    most = max(LEAST_ELEMENTS, sum(each.numel() for each in sharded) // _MOST_OF_MODEL)
    todo = [model]
    while todo:
        parent = todo.pop()
        for child in (each for each in parent.children() if each not in given):
            is_listed = (
                isinstance(parent, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
            )
            size = sum(each.numel() for each in child.parameters() if each in sharded)
            is_block = (is_listed or is_compiled(child)) and size <= most and given.isdisjoint(child.modules())
            if is_block or isinstance(child, nn.MultiheadAttention):  # That reads its parts' weights itself.
                yield child
            else:
                todo.append(child)


def _pieces(model: nn.Module, heads: set[nn.Module]) -> list[tuple[nn.Module, list[nn.Module]]]:
    """Each module that gathers weights when it is called, with the modules that hold those."""
    pieces: dict[nn.Module, list[nn.Module]] = {}

    def visit(module: nn.Module, head: nn.Module | None) -> None:
        head = module if module in heads else head
        pieces.setdefault(module if head is None else head, []).append(module)
        for child in module.children():
            visit(child, head)

    visit(model, None)
    return list(pieces.items())
