"""The package works once it is installed: outside the checkout, with only what it declares, and with no compiler."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import onnx
import pytest
from onnx_oracle import parse
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
IS_WINDOWS = sys.platform == "win32"
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")

BOTH_JOBS = """
import sys
import numpy as np
import fusewright as fw

assert fw.__file__.startswith(sys.prefix), fw.__file__
total = fw.jit(lambda x: np.sqrt(x * x).sum(axis=1), strict=True)
assert total(np.full((2, 100), -3.0)).tolist() == [300, 300]
assert total.cache_info().compiles == 1
assert fw.load("smaller.onnx").run(None, {"x": [-1, 2]})[0].tolist() == [0, 2]
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """What a build reads, as it is now, committed or not."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source, environment):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source, env=environment)
    (built,) = (source / "dist").iterdir()
    assert built.name.endswith("-py3-none-any.whl")
    return built


def git_url(source, environment):
    if not (git := shutil.which("git")):
        pytest.skip("needs git")
    if IS_WINDOWS:  # where a program finds its libraries beside it
        environment["PATH"] += os.pathsep + os.path.dirname(git)
    else:
        Path(environment["PATH"], "git").symlink_to(git)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        run(git, *command.split(), cwd=source, env=environment)
    return f"git+{source.as_uri()}"


def link_dependencies(site):
    """Those that the installed package declares, and theirs. They come from this environment, to save a download.

    On Windows they are copied, since a symbolic link takes a privilege there.
    """
    pending, seen = list(importlib.metadata.distributions(path=[str(site)])), set()
    while pending:
        for needed in map(Requirement, pending.pop().requires or ()):
            if needed.name in seen or (needed.marker and not needed.marker.evaluate({"extra": ""})):
                continue
            seen.add(needed.name)
            pending.append(found := importlib.metadata.distribution(needed.name))
            for name in {file.parts[0] for file in found.files} - {"..", *os.listdir(site)}:
                origin = Path(found.locate_file(name))
                copy = shutil.copytree if origin.is_dir() else shutil.copy
                (copy if IS_WINDOWS else os.symlink)(origin, site / name)


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_copy_runs_both_jobs(origin, source, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    environment = {"PATH": str(programs), "HOME": str(tmp_path)}
    if IS_WINDOWS:  # its own variables, and the search path for the libraries of a conda Python
        environment = os.environ | {"PATH": sys.base_prefix, "PYTHONPATH": ""}
    venv.create(prefix := tmp_path / "venv", symlinks=not IS_WINDOWS)
    site, scripts = (Path(sysconfig.get_path(each, "venv", {"base": prefix})) for each in ("purelib", "scripts"))
    python = scripts / ("python.exe" if IS_WINDOWS else "python")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, origin(source, environment), env=environment)
    link_dependencies(site)

    written = {x.relative_to(source / "src") for x in source.glob("src/fusewright/**/*.*") if x.suffix != ".pyc"}
    assert Path("fusewright/py.typed") in written and not [each for each in written if not (site / each).exists()]
    shutil.rmtree(source)

    onnx.save(parse("g (float[n] x) => (float[n] y) { same = Identity(x) y = Relu(same) }"), tmp_path / "model.onnx")
    (command,) = site.glob("bin/fusewright*")  # on Windows a launcher, which Python runs as a zip file
    run(python, command, "optimize", "model.onnx", "smaller.onnx", cwd=tmp_path, env=environment)
    assert [node.op_type for node in onnx.load(tmp_path / "smaller.onnx").graph.node] == ["Relu"]
    run(python, "-c", BOTH_JOBS, cwd=tmp_path, env=environment)


def imported_by(statements):
    program = f"import sys, numpy; before = set(sys.modules); {statements}; print(*sys.modules.keys() - before)"
    return set(run(sys.executable, "-c", program).split())


def test_importing_the_package_leaves_the_compiler_for_later():
    """This is what keeps the import to milliseconds, as benchmarks/overheads.py measures."""
    modules = imported_by("import fusewright")
    others = {name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {name.partition(".")[0] for name in others} == {"fusewright", "threadpoolctl"}
    assert len(others) < 12 and len(modules) < 40


def test_jit_imports_nothing_that_only_other_jobs_need():
    modules = imported_by("import fusewright; fusewright.jit(lambda x: x + 1)(numpy.ones(3))")
    assert "llvmlite" in modules
    assert not modules & {"onnx", "onnxruntime", "sympy", "rich", "dask", "cupy", "cuda", "scipy"}
    assert "fusewright.explain.report" not in modules
