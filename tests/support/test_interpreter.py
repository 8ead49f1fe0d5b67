"""Compiling puts off full collections, and leaves the collector's settings as the user has them."""

import gc
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.support.interpreter import no_full_collections, quick_thread_switches


@pytest.fixture(autouse=True)
def own_thresholds():
    usual = gc.get_threshold()
    gc.set_threshold(800, 11, 12)
    yield
    gc.set_threshold(*usual)


def test_the_settings_are_as_before_after_compiling_and_after_an_error():
    before = gc.get_threshold()
    fw.jit(lambda x: x + 1)(np.ones(50))
    with pytest.raises(ZeroDivisionError), no_full_collections(), no_full_collections():
        raise ZeroDivisionError
    assert gc.get_threshold() == before and gc.isenabled()


def test_a_setting_that_is_made_meanwhile_stays():
    with no_full_collections():
        gc.set_threshold(900, 13, 14)
        chosen = gc.get_threshold()
    assert gc.get_threshold() == chosen


def test_threads_switch_quickly_only_within_the_outermost_block():
    usual = sys.getswitchinterval()
    with pytest.raises(ZeroDivisionError), quick_thread_switches():
        with quick_thread_switches():
            pass
        within = sys.getswitchinterval()
        raise ZeroDivisionError
    assert within < usual / 10 and sys.getswitchinterval() == usual


@pytest.mark.parametrize("chosen", [1e-5, 1e-2])
def test_a_switch_interval_that_is_set_meanwhile_stays(chosen):
    usual = sys.getswitchinterval()
    with quick_thread_switches():
        sys.setswitchinterval(chosen)
    after = sys.getswitchinterval()
    sys.setswitchinterval(usual)
    assert after == pytest.approx(chosen, abs=2e-6)
