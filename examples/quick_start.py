"""Two ordinary NumPy functions, timed as they are and under `fw.jit`."""

import time
import timeit

import numpy as np

import fusewright as fw


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def great_circle_km(lat1, lon1, lat2, lon2):
    h = np.sin((lat2 - lat1) / 2) ** 2 + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    return 12742 * np.arcsin(np.sqrt(h))


def milliseconds(function, arguments):
    return 1e3 * min(timeit.repeat(lambda: function(*arguments), number=1, repeat=10))


def compare(function, *arguments):
    jitted = fw.jit(function)
    start = time.perf_counter()
    result = jitted(*arguments)
    first = time.perf_counter() - start
    np.testing.assert_allclose(result, function(*arguments), rtol=1e-5)
    plain, fused = milliseconds(function, arguments), milliseconds(jitted, arguments)
    print(jitted.explain(*arguments))
    print(f"  NumPy {plain:.2f} ms, fusewright {fused:.2f} ms: {plain / fused:.1f}x (first call {first:.2f} s)\n")


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    compare(softmax, rng.standard_normal((2048, 1000), np.float32))
    compare(great_circle_km, *rng.uniform(-1.2, 1.2, (4, 1_000_000)))
