"""Kernels that differ only in their buffers are scheduled once, and no others are taken for one another."""

import numpy as np
import pytest
from oracle import check

from fusewright.explain.report import run_log_of
from fusewright.kernel.loops import Stage, structural_key
from fusewright.schedule.reuse import StageCopy

RNG = np.random.default_rng(0)
X, Y = RNG.integers(-3, 4, (2, 72, 72)).astype(float)
Q, K = RNG.random((2, 3, 400, 20))


def stages_of(function, *arguments):
    (run,) = run_log_of(check(function, *arguments, tolerance=256).explain(*arguments)).parts
    return run.planned.plan.stages


def attend(q, k):
    weights = np.exp(q @ k.swapaxes(1, 2) / 20)
    return weights / weights.sum(-1, keepdims=True) @ k


def rectified(x, w):
    return np.maximum(x @ w, 0)


def centred(x):
    return x - x.max()


def cumulated(x):
    return np.cumsum(x * 0.5, 1)


LAYERS = {
    "products": (lambda x, w: rectified(rectified(rectified(rectified(x, w), w), w), w), Q[0, :99], K[0, :20]),
    "shared reductions": (lambda x: cumulated(centred(cumulated(centred(cumulated(centred(cumulated(x))))))), X),
    "strips": (lambda q, k: attend(attend(attend(attend(q, k), k), k), k), Q, K),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_copy_is_its_original_on_other_buffers(name):
    copies = [stage for stage in stages_of(*LAYERS[name]) if isinstance(stage, StageCopy)]
    assert copies
    for copy in copies:
        assert structural_key(Stage(copy.body))[0] == structural_key(copy.original)[0]
        assert Stage(copy.body).buffers == copy.buffers != copy.original.buffers


def test_each_copy_has_temporaries_of_its_own():
    stages = stages_of(*LAYERS["shared reductions"])
    users = [sum(buffer in stage.buffers for stage in stages) for each in stages for buffer in each.buffers]
    assert max(users) <= 3


NEAR_MISSES = {
    "a number": lambda x, y: (cumulated(x + 1), cumulated(y + 2)),
    "an op": lambda x, y: (cumulated(x + 1), cumulated(y - 1)),
    "the order of operands": lambda x, y: (cumulated(x - x * y), cumulated(x * y - x)),
    "one array for two": lambda x, y: (cumulated(x + y), cumulated(x + x)),
    "an offset": lambda x, y: (cumulated(x[1:]), cumulated(y[:-1])),
    "a dtype": lambda x, y: (cumulated(x.astype(np.int8)), cumulated(y.astype(np.uint8))),
    "the view that a product reads": lambda x, y: (x[1:] @ y, x[:-1] @ y),
    "the view that a gather reads": lambda x, y: (cumulated(x[1:][[3, 1, 2]]), cumulated(y[:-1][[3, 1, 2]])),
}


@pytest.mark.parametrize("difference", NEAR_MISSES)
def test_kernels_that_differ_are_kept_apart(difference):
    check(NEAR_MISSES[difference], X, Y)


def test_arrays_that_differ_in_strides_are_kept_apart():
    check(lambda x, y: (cumulated(x), cumulated(y)), X, np.tile(Y, 2)[:, ::2])
