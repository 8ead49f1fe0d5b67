"""Non-maximum suppression: of boxes that overlap too much, the one with the best score stays."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fusewright.ir.types import Array
from fusewright.kernel.builder import BOOL, INT, State, Value, greater, lesser
from fusewright.targets.cpu.routines.arrays import MOST_LANES, DenseArray
from fusewright.targets.cpu.routines.heaps import BinaryHeap, sort_key
from fusewright.targets.cpu.routines.launching import PerThread, run

if TYPE_CHECKING:
    from fusewright.targets.cpu.codegen.llvm import Function

_WORK_PER_BOX = 4
_OUTLINE = 5  # a box's two lower bounds, its two upper ones, and its area


def suppress(
    boxes: Array, scores: Array, most: int, most_overlap: float, least_score: float | None, are_centered: bool
) -> Array:
    """The image, the class and the number of each box that stays, with at most `most` for an image and a class.

    The arrays are float32, of the shapes (images, boxes, 4) and (images, classes, boxes). A box is two opposite corners
    or, if they `are_centered`, its centre and its sides. Of equal scores the first is better, and NaN is the worst.
    """
    images, classes, count = scores.shape
    assert boxes.shape == (images, count, 4) and boxes.dtype == scores.dtype == np.float32 and most > 0
    most = min(most, count)
    kept, counts = np.empty((images * classes, most), INT), np.empty(images * classes, INT)
    heap = PerThread((count,), np.int32), PerThread((count,), INT)
    outlines = PerThread((_OUTLINE, most + MOST_LANES), np.float32)
    operands = most_overlap, least_score or 0, boxes, scores, kept, counts, outlines, *heap
    settings = {"are_centered": are_centered, "takes_all": least_score is None}
    run(_suppress, len(counts), _WORK_PER_BOX * count, *operands, **settings)
    rows = np.empty((sum(counts.tolist()), 3), INT)
    run(_list_boxes, 1, 0, kept.reshape(images, classes, most), counts, rows)
    return rows


def _suppress(
    f: Function,
    item: Value,
    most_overlap: Value,
    least_score: Value,
    *arrays: DenseArray,
    are_centered: bool,
    takes_all: bool,
) -> None:
    """For one image and class. Candidates wait in a heap, so that those which are never reached are never sorted."""
    all_boxes, all_scores, all_kept, counts, outlines, keys, positions = arrays
    image, category = item / all_scores.shape[1], item % all_scores.shape[1]
    boxes, scores, kept = all_boxes.at(image), all_scores.at(image, category), all_kept.at(item)
    heap, zero = BinaryHeap(keys, positions, has_last_on_top=False), f.constant(0)

    def is_candidate(score: Value, _: State) -> Value:
        return f.spread(f.constant(True, BOOL), score.lanes) if takes_all else score > least_score.cast(score.dtype)

    def enlist(box: Value, size: State) -> State:
        heap[size[0]] = sort_key(-scores[box]), box
        return (size[0] + 1,)

    def try_best(state: State) -> State:
        waiting, count = state
        box = heap.pop(waiting)
        outline = _outline(boxes.at(box), are_centered)
        is_new = ~_overlaps_any(outline, outlines, count, most_overlap.cast(boxes.dtype))
        with f.when(is_new):
            kept[count] = box
            for row, number in enumerate(outline):
                outlines.at(row)[count] = number
        return waiting - 1, count + is_new.cast(INT)

    (size,) = scores.visit_where(zero, is_candidate, enlist, (zero,))
    heap.heapify(size)
    _, counts[item] = f.loop(lambda state: (state[0] > 0) & (state[1] < kept.shape[0]), try_best, (size, zero))


def _outline(box: DenseArray, is_centered: bool) -> State:
    pairs = (box[0], box[2]), (box[1], box[3])
    bounds = [(a - b / 2, a + b / 2) if is_centered else (lesser(a, b), greater(a, b)) for a, b in pairs]
    (top, bottom), (left, right) = bounds
    return top, left, bottom, right, (bottom - top) * (right - left)


def _overlaps_any(own: State, outlines: DenseArray, count: Value, most_overlap: Value) -> Value:
    """Whether the intersection over the union is more than `most_overlap`, with any of the first `count` outlines."""
    f, lanes = outlines.f, outlines.lanes

    def compare(state: State) -> State:
        first = state[0]
        other = [outlines.at(row).load(first, lanes) for row in range(_OUTLINE)]
        sides = (lesser(own[n + 2], other[n + 2]) - greater(own[n], other[n]) for n in (0, 1))
        down, across = (greater(side, side.like(0)) for side in sides)
        shared = down * across
        is_kept = f.lane_numbers(lanes) < count - first
        return first + lanes, f.any_lane(is_kept & (shared / (own[4] + other[4] - shared) > most_overlap))

    return f.loop(lambda state: (state[0] < count) & ~state[1], compare, (f.constant(0), f.constant(False, BOOL)))[1]


def _list_boxes(f: Function, _: Value, kept: DenseArray, counts: DenseArray, rows: DenseArray) -> None:
    def list_class(item: Value, start: State) -> State:
        image, category = item / kept.shape[1], item % kept.shape[1]
        with f.each(counts[item]) as rank:
            row = rows.at(start[0] + rank)
            row[0], row[1], row[2] = image, category, kept.at(image, category)[rank]
        return (start[0] + counts[item],)

    f.count(f.constant(0), counts.shape[0], 1, list_class, (f.constant(0),))
