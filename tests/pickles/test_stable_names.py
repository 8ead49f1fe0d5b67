"""A pickle outlives the version that wrote it."""

import io
import pickle
import sys
from pathlib import Path

import pytest
import samples
from processes import run_python

import fusewright as fw
from fusewright import pickling

HERE = Path(__file__).parent
BYTECODE = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds bytecode of Python 3.11")


@pytest.mark.parametrize("name", ["portable", pytest.param("by_value", marks=BYTECODE)])
def test_what_the_first_release_pickled_works_in_a_fresh_process(name):
    source = f"""
import pickle, sys
sys.path.insert(0, {str(HERE)!r})
pickled = open({str(HERE / f"{name}.pickle")!r}, "rb").read()
pickle.loads(pickled)  # before anything else has imported the package
import samples
samples.check_{name}(pickled)
"""
    run_python(source, preamble="")


def test_new_pickles_hold_only_stable_names(tmp_path):
    modules = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    portable, by_value = samples.portable(tmp_path), samples.by_value()
    samples.check_portable(portable)
    samples.check_by_value(by_value)
    Spy(io.BytesIO(portable)).load()
    Spy(io.BytesIO(by_value)).load()
    ours = {each for each in modules if each.startswith("fusewright")}
    assert ours == {"fusewright", *(f"fusewright.{x}" for x in ("backend", "errors", "onnxruntime", "pickling"))}


def test_every_listed_name_leads_somewhere():
    assert all(pickling.find(name).__module__ == "fusewright.pickling" for name in pickling._HOMES)
    for module, names in pickling._RELEASED.items():
        for name in names:
            assert callable(pickle.loads(f"cfusewright.{module}\n{name}\n.".encode()))


def test_nothing_else_is_made_up():
    with pytest.raises(ModuleNotFoundError):
        import fusewright.nothing  # noqa: F401
    with pytest.raises(AttributeError, match="make_plan"):
        pickle.loads(b"cfusewright.pipeline\nmake_plan\n.")
    with pytest.raises(ImportError, match="must list"):
        pickling.stable(fw.Error)
