"""The manual's examples run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_on_a_page(page):
    done = subprocess.run([sys.executable, "-c", EXAMPLES[page]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_quick_start_shows_both_timings():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/quick_start.py"], capture_output=True, text=True, check=True
    )
    assert len(re.findall(r"NumPy [\d.]+ ms, fusewright [\d.]+ ms", done.stdout)) == 2


def test_the_list_of_what_is_compiled_is_current():
    """Some functions come and go with NumPy's version, so the page may name more than this one has."""
    made = runpy.run_path(str(ROOT / "tools/list_compiled.py"))["page"]()
    now, listed = (set(re.findall("`(.+?)`", text)) for text in (made, (ROOT / "docs/compiled.md").read_text()))
    assert now <= listed, "run tools/list_compiled.py"
    assert not [name for name in listed - now if hasattr(np, name)]
