"""A jitted function in an installed package compiles as it does in a script."""

import importlib
import sys
import textwrap

import numpy as np
import pytest
import scipy.special
from oracle import agrees, assert_same, normal

import fusewright as fw

HELPERS = """
    import dataclasses
    import numpy as np

    WEIGHTS = np.linspace(0, 1, 40)
    calls = 0

    def shifted(x):
        return np.asarray(x) - x.max() + np.ones(len(x)) * WEIGHTS

    def count():
        global calls
        calls += 1
        WEIGHTS[0] += 1

    @dataclasses.dataclass
    class Scale:
        factors: np.ndarray

        def apply(self, x):
            return x * self.factors
"""
MAIN = """
    import numpy as np
    from . import helpers
    from .helpers import WEIGHTS, Scale, shifted

    def softmax(x):
        weights = np.exp(shifted(x))
        return weights / weights.sum()

    def scaled(x):
        return Scale(x + 1).apply(helpers.shifted(x))

    def counting(x):
        before = x * WEIGHTS
        helpers.count()
        return before, x * WEIGHTS

    def as_text(x):
        return x.astype(str)

    class Heat:
        def __init__(self, u):
            self.u = u

        def step(self):
            self.u = self.u * 0.5 + shifted(self.u)

        def __call__(self, x):
            return self.u * x
"""
DECORATED = """
    import fusewright as fw
    softmax = fw.jit(softmax, strict=True)
    Heat.step = fw.jit(Heat.step, strict=True)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    name = tmp_path.name.lower()
    (folder := tmp_path / "site-packages" / name).mkdir(parents=True)
    monkeypatch.syspath_prepend(folder.parent)

    def install(ending=""):
        (folder / "helpers.py").write_text(textwrap.dedent(HELPERS))
        (folder / "__init__.py").write_text(textwrap.dedent(MAIN + ending))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield install
    del sys.modules[name], sys.modules[f"{name}.helpers"]


@pytest.mark.parametrize("name", ["softmax", "scaled"])
def test_a_function_compiles_with_its_helpers(install, name):
    package = install()
    jitted = fw.jit(getattr(package, name), strict=True)
    for _ in range(3):
        agrees(jitted, normal(40), tolerance=8)
        package.WEIGHTS += 1
    assert jitted.cache_info() == (2, 1, 1)


def test_a_method_keeps_its_state_in_its_instance(install):
    package = install(DECORATED)
    ours, theirs = package.Heat(normal(40)), package.Heat(normal(40))
    for _ in range(3):
        ours.step()
        package.Heat.step.__wrapped__(theirs)
    assert_same(ours.u, theirs.u)
    assert package.Heat.step.cache_info() == (2, 1, 1)


def test_a_callable_object(install):
    jitted = fw.jit(install().Heat(normal(40)), strict=True)
    for _ in range(2):
        agrees(jitted, normal(40, seed=1))
    assert jitted.cache_info() == (1, 1, 1)


def test_a_script_takes_in_a_packages_jitted_function(install):
    package = install(DECORATED)
    jitted = fw.jit(lambda x: package.softmax(x * 2) + 1, strict=True)
    for _ in range(2):
        assert_same(jitted(normal(40)), package.softmax.__wrapped__(normal(40) * 2) + 1, tolerance=8)
    assert jitted.cache_info() == (1, 1, 1)


def test_a_helper_that_changes_the_packages_globals(install):
    package = install()
    before, after = fw.jit(package.counting, strict=True)(np.ones(40))
    assert (before[0], after[0], package.helpers.calls) == (0, 1, 1)


def test_a_fallback_names_the_line_in_the_package(install):
    package = install()
    with pytest.raises(fw.UnsupportedError, match="cannot compile") as caught:
        fw.jit(package.as_text, strict=True)(normal(40))
    assert caught.value.where == (package.__file__, package.as_text.__code__.co_firstlineno + 1)


def test_a_library_with_compiled_parts_stays_a_library():
    fw.jit(scipy.special.logsumexp)
    with pytest.raises(fw.UnsupportedError, match=r"the call to scipy\.special\.factorial"):
        fw.jit(lambda x: scipy.special.factorial(x), strict=True)(normal(40))
