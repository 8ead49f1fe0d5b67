"""Work that is shared among helper threads is all done, in order, and leaves no thread behind."""

import threading

import pytest

from fusewright.support.threads import map_on_threads, meanwhile


@pytest.mark.parametrize("threads", [1, 3, 100])
def test_results_keep_their_order_and_the_helpers_are_gone(threads):
    before = set(threading.enumerate())
    assert map_on_threads(str, range(50), threads) == [str(each) for each in range(50)]
    assert set(threading.enumerate()) <= before


def test_an_error_reaches_the_caller_even_if_it_is_an_index_error():
    with pytest.raises(IndexError):
        map_on_threads([0, 1].__getitem__, range(5), 2)


def test_the_caller_does_it_all_if_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert map_on_threads(abs, [-1, -2, -3], 3) == [1, 2, 3]


def test_background_work_runs_during_the_block_and_gets_past_an_error(monkeypatch):
    monkeypatch.setattr("fusewright.support.threads.pool_size", lambda: 2)
    done = threading.Event()
    with meanwhile(lambda: 1 / 0, done.set):
        assert done.wait(30)
