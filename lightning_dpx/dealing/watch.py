"""Notice when a batch changes state that a later one may read, and undo that."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, chain, zip_longest
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_dpx.dealing.state import State, is_atom
from lightning_dpx.shards import is_shard
from lightning_dpx.step.snapshot import Variable, contents_differ, contents_of, put_contents
from lightning_dpx.view.rules.attributes import DATA

_MOST_BYTES = 2**26  # Of the tensors whose values are kept and compared.
_plainly = torch._C.DisableTorchFunctionSubclass


class Scope(NamedTuple):
    """What to watch, by name."""

    roots: Mapping[str, object]  # With all that they lead to.
    surfaces: Mapping[str, dict[str, Any] | Variable]  # Only for values that are replaced.


class Tensors:
    """Some tensors as they are at one moment.

    Each is known by its version and its memory. Kernels and ``.data`` write without a new version, so small tensors
    that are no weights are also copied and compared, and the weights' aliases from ``.data`` are followed.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        with _plainly():
            self._dense = [each for each in tensors if _is_dense(each)]
            others = sorted((each for each in self._dense if type(each) is Tensor), key=attrgetter("nbytes"))
            totals = accumulate(each.nbytes for each in others)
            copied = [each for each, total in zip(others, totals) if total <= _MOST_BYTES]
            self._memory = [each.detach() for each in self._dense]
            self._copied = {id(each) for each in copied}
            self._versioned = [each for each in tensors if id(each) not in self._copied and not each.is_inference()]
            self._sharded = [place for place, each in enumerate(self._versioned) if is_shard(each)]
            self._trains, self._addresses, self._versions = self._marks()
        self._by_device: dict[torch.device, list[Tensor]] = {}
        for each in copied:
            self._by_device.setdefault(each.device, []).append(each.detach())
        self._values = [_joined(own) for own in self._by_device.values()]

    def _marks(self) -> tuple[list[bool], list[int], list[int]]:
        with _plainly():
            trains = list(map(attrgetter("requires_grad"), self.tensors))
            versions = list(map(attrgetter("_version"), self._versioned))
            for place in self._sharded:
                versions[place] += self._versioned[place].writes  # type: ignore[attr-defined]
            return trains, list(map(Tensor.data_ptr, self._dense)), versions

    def overwritten(self) -> list[Tensor]:
        """Those that have been written to, and of which there is no copy."""
        *_, versions = self._marks()
        written = {id(owner) for owner, alias in DATA.aliases or () if not alias.is_inference() and alias._version}
        if versions == self._versions and not written:
            return []
        pairs = zip(self._versioned, versions, self._versions)
        return [each for each, now, before in pairs if now != before or id(each) in written]

    def changed(self) -> list[Tensor]:
        """Those whose change shows without a look at their values."""
        trains, addresses, _ = self._marks()
        if trains == self._trains and addresses == self._addresses:
            return self.overwritten()
        triples = chain(zip(self.tensors, trains, self._trains), zip(self._dense, addresses, self._addresses))
        return [each for each, now, before in triples if now != before]

    def value_flags(self) -> list[Tensor]:
        """For each device, whether a copied tensor has other values. The host does not wait for them."""
        return [(_joined(own) != saved).any() for own, saved in zip(self._by_device.values(), self._values)]

    def with_other_values(self) -> list[Tensor]:
        addresses = {each.data_ptr() for each, saved in self._pairs() if not torch.equal(_joined([each]), saved)}
        return [each for each, address in zip(self._dense, self._addresses) if address in addresses]

    def _pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        for own, saved in zip(self._by_device.values(), self._values):
            yield from zip(own, saved.split([each.nbytes for each in own]))

    def restore(self) -> None:
        for tensor, memory in zip(self._dense, self._memory):
            if not tensor.is_set_to(memory):
                tensor.data = memory
        for tensor, trains in zip(self.tensors, self._trains):
            if tensor.requires_grad != trains and tensor.is_leaf:
                tensor.requires_grad_(trains)
        for tensor, saved in self._pairs():
            if not torch.equal(_joined([tensor]), saved):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(saved.clone().view(tensor.dtype).view(tensor.shape))


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """The bytes of tensors on one device. As bytes, NaN equals NaN."""
    flat = (each.resolve_conj().resolve_neg().contiguous() for each in tensors)
    return torch.cat([each.as_strided((each.numel(),), (1,)).view(torch.uint8) for each in flat])


class _Contents:
    """What some holders have in them at one moment. Most are dicts and most of those empty, which is quick to check."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._empty = []
        self._saved = []
        for holder in holders:
            if isinstance(holder, np.ndarray):
                self._saved.append((holder, [holder.tobytes()]))
            elif contents := contents_of(holder):
                self._saved.append((holder, contents))
            else:
                self._empty.append(holder)
        self._flatten()

    def _flatten(self) -> None:
        self._dicts = [holder for holder, _ in self._saved if isinstance(holder, dict)]
        self._others = [pair for pair in self._saved if not isinstance(pair[0], dict)]
        self._values = self._dict_values()

    def _dict_values(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))

    def changed(self) -> list[tuple[Any, list[Any]]]:
        """Each holder that has changed, and what it held."""
        values = self._dict_values()
        are_dicts_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        pairs = self._others if are_dicts_same else self._saved
        found = [(holder, before) for holder, before in pairs if contents_differ(_contents(holder), before)]
        return found + [(holder, []) for holder in filter(None, self._empty)]

    def take_in_numbers(self) -> bool:
        """Accept the present contents, if no value that has come or gone holds state of its own."""
        for holder, before in self.changed():
            now = _contents(holder)
            pairs = (pair for pair in zip_longest(now, before) if pair[0] is not pair[1])
            if not (before and all(map(is_atom, chain.from_iterable(pairs)))):  # An empty holder is listed apart.
                return False
            before[:] = now
        self._values = self._dict_values()
        return True

    def restore(self) -> None:
        for holder, before in self.changed():
            if isinstance(holder, np.ndarray):
                np.copyto(holder, np.ndarray(holder.shape, holder.dtype, before[0]))
            else:
                put_contents(holder, before)


def _contents(holder: Any) -> list[Any]:
    return [holder.tobytes()] if isinstance(holder, np.ndarray) else contents_of(holder)


class Watch:
    """The state that steps and hooks can reach, from ``begin`` on.

    Finding that state takes long, and so is done again only once its structure has changed. A check is quick.
    """

    def __init__(self, scope: Callable[[], Scope], left_out: Callable[[], Collection[object]]) -> None:
        self._scope = scope
        self._left_out = left_out
        self._contents: _Contents | None = None
        self.held_lists: set[str] = set()  # The paths of lists that batches may add to, and do nothing else with.

    def begin(self, left_out: Collection[Tensor]) -> None:
        """Take the present state as the one to keep. ``left_out`` are tensors that may change."""
        scope = self._scope()
        if self._contents is None or not self._contents.take_in_numbers():
            self._contents = None  # Let go of the old state first.
            self.state = State(scope.roots, self._left_out(), self.held_lists)
            self._contents = _Contents(self.state.holders)
            self.held_places = self.state.places_of(self.state.held.values())
        self._surfaces = _Contents(scope.surfaces.values())
        self._names = {id(surface): name for name, surface in scope.surfaces.items()}
        excluded = set(map(id, left_out))
        self.tensors = Tensors([each for each in self.state.tensors if id(each) not in excluded])
        DATA.aliases = []

    def end(self) -> None:
        DATA.aliases = None

    def close(self) -> None:
        """Let go of the state."""
        self.end()
        vars(self).update(dict.fromkeys(("state", "tensors", "held_places", "_contents", "_surfaces")))

    def twin(self) -> "Watch":
        """A watch of the same things, which has not begun."""
        twin = Watch(self._scope, self._left_out)
        twin.held_lists = self.held_lists
        return twin

    def changes(self) -> tuple[list[str], list[str]]:
        """The paths of what has changed, apart from values of tensors, and the paths of lists that have only grown."""
        assert self._contents is not None
        changed = list(map(self.state.path_of, self.tensors.changed()))
        grown = []
        for holder, before in (*self._contents.changed(), *self._surfaces.changed()):
            path = self._names.get(id(holder)) or self.state.path_of(holder)
            now = _contents(holder)
            if type(holder) is list and not contents_differ(now[: len(before)], before):
                grown.append(path)
            else:
                changed.append(path + _changed_key(holder, before))
        return changed, grown

    def changed_values(self) -> list[str]:
        """The paths of the tensors whose values have changed. This waits for a GPU."""
        has_changed = any(self.tensors.value_flags())
        return list(map(self.state.path_of, self.tensors.with_other_values())) if has_changed else []

    def hold(self, lists: Collection[str]) -> None:
        """From the next ``begin`` on, leave these lists to their guards."""
        if lists:
            self.held_lists = self.held_lists.union(lists)
            self._contents = None

    def overwritten(self) -> list[str]:
        """The paths of the tensors whose change cannot be undone."""
        return list(map(self.state.path_of, self.tensors.overwritten()))

    def restore(self) -> None:
        assert self._contents is not None
        self._contents.restore()
        self._surfaces.restore()
        self.tensors.restore()


def _changed_key(holder: object, before: list[Any]) -> str:
    """The end of the path to a dict's first changed item."""
    if not isinstance(holder, dict):
        return ""
    earlier = dict(zip(before[::2], before[1::2]))
    keys = (key for key in holder if key not in earlier or contents_differ([holder[key]], [earlier[key]]))
    return next((f".{key}" for key in keys if is_atom(key)), "")
