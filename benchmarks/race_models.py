"""Race `fusewright.load` against whichever of ONNX Runtime and OpenVINO are installed, in float32 on all cores.

Takes pairs of a model and an .npz of its inputs. Prints a Markdown table of milliseconds. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import importlib.util
import multiprocessing
import os
import statistics
import time
from pathlib import Path

import floors
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ROUNDS, SECONDS = 3, 1.0


def in_onnxruntime(path, feeds):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda: session.run(None, feeds)


def in_openvino(path, feeds):
    import openvino

    model = (core := openvino.Core()).read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds).to_tuple()


def in_fusewright(path, feeds):
    import fusewright

    model = fusewright.load(path)
    return lambda: model.run(None, feeds)


CONTESTANTS = {"onnxruntime": in_onnxruntime, "openvino": in_openvino, "fusewright": in_fusewright}


def measure(name, path, inputs):
    """The median milliseconds of a run, and its results."""
    run = CONTESTANTS[name](path, dict(np.load(inputs)))
    results, times = [np.array(each) for each in run()], []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, results


def race(names, path, inputs, tolerance):
    """Each turn has a process of its own, so that no contestant's threads spin during another's."""
    turns = {name: [] for name in names}
    for name in names * ROUNDS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            turns[name].append(pool.apply(measure, (name, str(path), inputs)))
    for got, want in zip(turns["fusewright"][0][1], turns[names[0]][0][1], strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance * np.abs(want).max())
    return [min(turn[0] for turn in turns[name]) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="MODEL INPUTS")
    parser.add_argument(
        "--tolerance", type=float, default=1e-3, help="of the largest result; quantized models need more"
    )
    options = parser.parse_args()
    files, names = options.files, [name for name in CONTESTANTS if importlib.util.find_spec(name)]
    if len(files) % 2 or len(names) < 2:
        parser.error("it needs inputs for each model, and a peer")
    print(
        f"| Inputs | {' | '.join(names)} | Over the faster other | Share of floor |\n|---{'|--:' * (len(names) + 2)}|"
    )
    ratios = []
    for path, inputs in zip(files[::2], files[1::2], strict=True):
        times = race(names, path, inputs, options.tolerance)
        ratios.append(min(times[:-1]) / times[-1])
        share = floors.share_text(floors.floor_of_model(path, dict(np.load(inputs))), times[-1] / 1e3)
        print(
            f"| `{inputs.stem}` | {' | '.join(f'{x:.3g}' for x in times)} | {ratios[-1]:.2f}x | {share} |", flush=True
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x.")


if __name__ == "__main__":
    main()
