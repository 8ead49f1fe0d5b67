"""Interning and traversal for the two kinds of graph: tensor nodes and kernel expressions."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from fusewright.support.locks import BOOKKEEPING

T = TypeVar("T")


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, each once and after its children. Depth is no limit."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[tuple[T, Iterator[T]]] = []  # each item that is open, with the siblings that come after it
    pending = iter(roots)
    while True:
        for item in pending:
            if item not in seen:
                seen.add(item)
                if below := children(item):
                    path.append((item, pending))
                    pending = iter(below)
                    break
                order.append(item)
        else:
            if not path:
                return order
            item, pending = path.pop()
            order.append(item)


class _Entry(weakref.ref[T]):
    __slots__ = ("key",)
    key: Hashable


class InternTable(Generic[T]):
    """One object per key for as long as anything holds it, so that equality is identity.

    It is a `WeakValueDictionary` cut down to what interning needs, which halves its cost.
    """

    def __init__(self) -> None:
        entries = self._entries = dict[Hashable, _Entry[T]]()
        remove_if_dead = weakref._remove_dead_weakref  # type: ignore[attr-defined]  # atomic, so it needs no lock
        self._forget: Callable[[Any], None] = lambda entry: remove_if_dead(entries, entry.key)

    def get(self, key: Hashable, create: Callable[..., T], *arguments: object) -> T:
        if (entry := self._entries.get(key)) is not None and (found := entry()) is not None:
            return found
        created = create(*arguments)
        entry = _Entry(created, self._forget)
        entry.key = key
        with BOOKKEEPING:
            if (found := self._entries.setdefault(key, entry)()) is None:  # one that has died and is not yet forgotten
                self._entries[key], found = entry, created
        return found
