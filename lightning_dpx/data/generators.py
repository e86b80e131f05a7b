"""Seed the random generators that a dataset, its transforms or a collator hold, as in albumentations and MONAI."""

import hashlib
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from lightning_dpx.data.holdings import Held, Holdings

T = TypeVar("T")

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_GLOBAL = (torch.default_generator, np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed)
        except TypeError:  # Only a Mersenne Twister can be seeded in place.
            bits = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(np.random.RandomState(bits(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)


def own_seed(generator: object) -> int | None:
    """The seed that the user has given a generator, where it remembers one."""
    if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
        if isinstance(entropy, int) and entropy < 2**64:  # Without a seed, NumPy takes 128 random bits.
            return entropy
    return None


def set_worker_seed(seed: int) -> None:
    """Set ``get_worker_info().seed``, if this is a loader's worker."""
    if (info := get_worker_info()) is not None:
        object.__setattr__(info, "seed", seed)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def state_checksum(generator: object) -> int:
    return zlib.crc32(pickle.dumps(state_of(generator)))


def _seed_from(generator: Any, digest: bytes) -> None:
    """Seed a generator from 32 bytes. NumPy's default one takes them as its state, at a tenth of the cost."""
    if type(generator) is np.random.Generator and type(generator.bit_generator) is np.random.PCG64:
        state: Any = {"state": int.from_bytes(digest[:16], "little"), "inc": int.from_bytes(digest[16:], "little") | 1}
        generator.bit_generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        reseed(generator, int.from_bytes(digest[:4], "little"))


class HeldGenerators:
    """The generators that one object holds in this process, other than the global ones.

    Each is seeded by the path that leads to it. Generators with equal states stay equal, as an image's and its mask's
    must. Different steps of a pipeline do not, though albumentations starts them all from its one seed.
    """

    def __init__(self, name: str, holder: object) -> None:
        self.found: list[Held] = []
        self._name = name
        self._holder = holder
        self._holdings: Holdings | None = None
        self._keys: dict[str, bytes] = {}  # By path.
        self._made_each_time: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out what was found, so that a spawned worker finds the generators of its own copy."""
        return HeldGenerators, (self._name, self._holder)

    @property
    def may_draw(self) -> bool:
        """Whether the holder has a generator, or could make one from its worker's seed."""
        return bool(self.found) or (self._holdings is not None and "get_worker_info" in self._holdings.names)

    def refresh(self) -> set[str]:
        """Look again, and return the paths of generators that are new."""
        if self._holdings is not None and not self._holdings.may_have_gained(GENERATORS):
            return set()
        self._holdings = Holdings(**{self._name: self._holder})
        known = {id(held.value) for held in self.found}
        nearest: dict[int, Held] = {}
        for held in self._holdings.found:
            if issubclass(type(held.value), GENERATORS) and not isinstance(held.value, random.SystemRandom):
                nearest.setdefault(id(held.value), held)
        self.found = [held for held in nearest.values() if held.value not in _GLOBAL]
        new = {held.path for held in self.found if id(held.value) not in known}
        if new - self._made_each_time or any(held.path not in self._keys for held in self.found):
            first_paths: dict[object, str] = {}
            for held in self.found:
                twins = state_checksum(held.value), held.step
                self._keys[held.path] = first_paths.setdefault(twins, held.path).encode()
        return new

    def seed(self, seed: int, only: Iterable[Held] | None = None) -> None:
        for held in self.found if only is None else only:
            _seed_from(held.value, hashlib.blake2b(b"%d %s" % (seed, self._keys[held.path]), digest_size=32).digest())

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put their states back after the block, since the step or a sampler may draw from one of them too."""
        states = [(held.value, state_of(held.value)) for held in self.found]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)

    def run(self, load: Callable[[], T]) -> T:
        """Call ``load``, which seeds them. If it has made a generator on the way, call it again to seed that too."""
        if self._holdings is None:
            self.refresh()
        with self.borrowed():
            result = load()
        if self.refresh() - self._made_each_time:
            with self.borrowed():
                result = load()
            self._made_each_time |= self.refresh()
        return result
