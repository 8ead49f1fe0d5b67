"""Find references and memory that native code loses or keeps."""

import gc
import sys

ROUNDS = 8
SPARE_BLOCKS = 100


def assert_no_leak(run, *objects):
    """Check that `run`, which repeats something 200 times or more, leaves memory and `objects` as they were.

    The counts are the whole process's, so other threads and the interpreter's own caches move them now and then.
    A leak moves them in every round.
    """

    def counts():
        run()
        gc.collect()
        return [sys.getrefcount(each) for each in objects], sys.getallocatedblocks()

    rounds = [counts()]
    for _ in range(ROUNDS):
        rounds.append(counts())
        (references, blocks), (later_references, later_blocks) = rounds[-2:]
        if later_references == references and later_blocks - blocks < SPARE_BLOCKS:
            return
    raise AssertionError(f"references and blocks after each round: {rounds}")
