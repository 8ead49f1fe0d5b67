"""Interning and traversal for the two kinds of graph: tensor nodes and kernel expressions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from fusewright.support.locks import BOOKKEEPING

T = TypeVar("T")


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, each once and after its children. Depth is no limit."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


class InternTable(Generic[T]):
    """One object per key for as long as anything holds it, so that equality is identity."""

    def __init__(self) -> None:
        self._objects: WeakValueDictionary[Hashable, T] = WeakValueDictionary()

    def get(self, key: Hashable, create: Callable[[], T]) -> T:
        if (found := self._objects.get(key)) is not None:
            return found
        created = create()
        with BOOKKEEPING:
            return self._objects.setdefault(key, created)
