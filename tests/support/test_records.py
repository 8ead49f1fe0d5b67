"""`immutable` compares, hashes and prints as a frozen dataclass does."""

import dataclasses
import itertools
import math
import pickle

import pytest

from fusewright.support.records import immutable, interned


def instances(declare):
    @declare
    class Empty:
        pass

    @declare
    class One(Empty):
        first: float

    @declare
    class Three(One):
        second: int = dataclasses.field(default=0, repr=False)
        note: str = dataclasses.field(default="", compare=False)

    made = [Empty(), Empty(), One(1), One(1.0), One(2), One(math.nan), One(math.nan), Three(1), Three(1, 2)]
    return [*made, dataclasses.replace(made[-1], note="ignored")]


def test_it_agrees_with_a_frozen_dataclass():
    ours, theirs = instances(immutable), instances(dataclasses.dataclass(frozen=True))
    assert list(map(repr, ours)) == list(map(repr, theirs))
    for (a, x), (b, y) in itertools.product(zip(ours, theirs, strict=True), repeat=2):
        assert (a == b) == (x == y) or math.isnan(a.first)  # Python 3.13 no longer takes a NaN to be itself
        assert a != b or hash(a) == hash(b)


@pytest.mark.parametrize("eq", [False, True])
def test_its_own_methods_stay(eq):
    @immutable(eq=eq)
    class Named:
        name: str

        def __repr__(self):
            return self.name

    assert repr(Named("a")) == "a" and (Named("a") == Named("a")) == eq


@interned
class Span:
    start: int
    stop: int = 0


def test_equal_fields_give_one_interned_record():
    kept = Span(1, 0)
    others = [Span(start, 2) for start in range(20_000)]  # more than are memoized
    assert len(set(others)) == len(others)
    copies = Span(1), Span(stop=0, start=1), dataclasses.replace(others[1], stop=0), pickle.loads(pickle.dumps(kept))
    assert all(each is kept for each in copies)
