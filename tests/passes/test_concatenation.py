"""Arrays that grow piece by piece: NumPy's values, from a graph that stays shallow."""

import numpy as np
import pytest
from oracle import normal

import fusewright as fw
from fusewright.ir.graph import Graph
from fusewright.ir.node import Input, Node
from fusewright.ir.types import TensorType
from fusewright.ops.joining import Concatenate, concatenate
from fusewright.ops.tensor import Tensor
from fusewright.passes.concatenation import flatten_concatenations, limit_nesting
from fusewright.symbolic import dims
from fusewright.symbolic.index_map import are_tangled

GROWTH = {
    "appended": lambda grown, row: np.append(grown, row.max()),
    "prepended": lambda grown, row: np.concatenate([row[:2], grown]),
    "on both sides": lambda grown, row: np.concatenate([row[:1], grown, row[3:]]),
    "from its last": lambda grown, row: np.append(grown, grown[-1] + row[0]),
    "scaled": lambda grown, row: np.append(grown * 0.5, row[1]),
    "from all of it": lambda grown, row: np.append(grown, grown.min() - row[0]),
    "slid": lambda grown, row: np.concatenate([grown, row[:3]])[2:],
    "flipped": lambda grown, row: np.concatenate([grown, row[:3]])[::-1],
    "padded": lambda grown, row: np.pad(grown, 2)[1:] + row[0],
    "doubled": lambda grown, row: np.concatenate([grown, grown]) if len(grown) < 500 else grown + row[0],
}


@pytest.mark.parametrize("grow", GROWTH.values(), ids=GROWTH)
def test_a_growing_array_has_numpys_values(grow):
    def function(rows):
        grown = rows[0]
        for row in rows:
            grown = grow(grown, row)
        return grown

    jitted = fw.jit(function, strict=True)
    for rows in normal(12, 20), normal(12, 33, seed=1):
        np.testing.assert_array_equal(jitted(rows), function(rows), strict=True)


def chain(count, between=lambda x: x):
    """The inputs, and each state of an array that takes them in one by one."""
    inputs = tuple(Node(Input(f"x{n}", TensorType(np.dtype(float), (20,)))) for n in range(count))
    states = [Tensor(inputs[0])]
    for each in inputs[1:]:
        states.append(concatenate(between(states[-1]), Tensor(each)))
    return inputs, [each.node for each in states]


def test_a_chain_becomes_one_concatenation():
    inputs, states = chain(30)
    assert flatten_concatenations(Graph(inputs, (states[-1],))).outputs == (Node(Concatenate(0), *inputs),)


def test_a_part_that_is_needed_anyway_is_not_taken_apart():
    inputs, states = chain(6)
    middle, last = flatten_concatenations(Graph(inputs, (states[2], states[-1]))).outputs
    assert (middle.inputs, last.inputs) == (inputs[:3], (middle, *inputs[3:]))


@pytest.mark.parametrize(
    "between", [lambda x: x * x, lambda x: x[1:], lambda x: -x[::-1]], ids=["map", "slice", "both"]
)
def test_only_the_first_few_levels_of_a_chain_may_fuse(between):
    inputs, states = chain(8, between)
    graph = limit_nesting(Graph(inputs, (states[-1],)))
    assert [x.op.may_fuse for x in graph.nodes if isinstance(x.op, Concatenate)] == [True] * 4 + [False] * 3


def test_clamps_are_nested_only_so_deep():
    at = clamped = dims.symbol("i")
    verdicts = []
    for level in range(12):
        clamped = dims.minimum(clamped + at, dims.symbol(f"n{level}"))
        verdicts.append(are_tangled((dims.maximum(at - 1, 0),), (clamped,)))
    assert verdicts == [False] * 7 + [True] * 5
