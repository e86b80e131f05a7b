"""Look at a loader's next batches before the loop takes them."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import is_
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def settings_of(loader: object) -> dict[str, dict[str, Any]]:
    """The attributes of a loader's collator and datasets, through which a hook may change what it gives."""
    found = {"collate_fn": getattr(loader, "collate_fn", None)}
    name, dataset = "dataset", getattr(loader, "dataset", None)
    while dataset is not None and all(dataset is not each for each in found.values()):
        found[name] = dataset
        name, dataset = f"{name}.dataset", getattr(dataset, "__dict__", {}).get("dataset")
    return {name: vars(each) for name, each in found.items() if hasattr(each, "__dict__")}


class Lookahead(Generic[T]):
    """One pass over a loader. A batch that was loaded early is loaded again if the loader's settings have changed."""

    def __init__(self, batches: Iterator[T], settings: list[dict[str, Any]], reload: Callable[[T], None]) -> None:
        self._batches = batches
        self._settings = settings
        self._reload = reload
        self._latest: T | None = None
        self._waiting: deque[tuple[T, list[object]]] = deque()

    def _values(self) -> list[object]:
        return list(chain.from_iterable(each.values() for each in self._settings))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        self._latest = None
        if not self._waiting:
            self._latest = next(self._batches)
            return self._latest
        self._latest, values = self._waiting.popleft()
        if not all(map(is_, values, self._values())):
            self._reload(self._latest)
        return self._latest

    def after(self, batch: T, count: int) -> list[T]:
        """The batches after this one, which is the latest or, since Lightning may fetch one ahead, the one before."""
        fetched = [] if self._latest is None or self._latest is batch else [self._latest]
        loaded = list(islice(self._batches, max(0, count - len(fetched) - len(self._waiting))))
        values = self._values()
        self._waiting.extend((each, values) for each in loaded)
        return [*fetched, *(each for each, _ in self._waiting)][:count]
