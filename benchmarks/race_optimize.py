"""Race `fusewright optimize` against whichever of onnxsim, onnxslim and onnxscript are installed, file to file.

Prints a Markdown table of nodes, seconds and peak MiB. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import importlib.util
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fusewright.cli.optimize import describe
from fusewright.frontends.onnx.io.loading import load

ONNXSCRIPT = (
    "import sys, onnx_ir, onnxscript.optimizer as o;"
    "model = onnx_ir.load(sys.argv[1]); o.optimize(model); onnx_ir.save(model, sys.argv[2])"
)
COMMANDS = {
    "onnxsim": ["-m", "onnxsim"],
    "onnxslim": ["-m", "onnxslim"],
    "onnxscript": ["-c", ONNXSCRIPT],
    "fusewright": ["-m", "fusewright", "optimize", "--no-check"],
}
# A child inherits its parent's peak memory, so a small process stands between.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def nodes_in(path):
    return describe(load(path), [])["nodes"]


def measure(contestant, source, folder):
    """The nodes that are left, the seconds, and the peak MiB."""
    target, start = Path(folder, contestant, "model.onnx"), time.perf_counter()
    target.parent.mkdir()
    peak = subprocess.check_output([sys.executable, "-c", PEAK, sys.executable, *COMMANDS[contestant], source, target])
    seconds = time.perf_counter() - start
    return nodes_in(target), seconds, int(peak) / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    models, contestants = parser.parse_args().models, [each for each in COMMANDS if importlib.util.find_spec(each)]
    print(f"| Model | Nodes | {' | '.join(contestants)} |\n|---" + "|--:" * (len(contestants) + 1) + "|")
    for source in models:
        with tempfile.TemporaryDirectory() as folder:
            cells = ["{:,} / {:.1f} / {:,.0f}".format(*measure(each, source, folder)) for each in contestants]
        print(f"| `{source.stem}` | {nodes_in(source):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
