"""Times one token of a decoder, and gives its share of the memory's bandwidth, which is all that should bound it.

Takes models whose inputs are named as Optimum names them. Prints a Markdown table. Run nothing else meanwhile.
"""

import argparse
import statistics
import time
from pathlib import Path

import floors
import numpy as np

import fusewright as fw

STEPS = 24


def feeds_for(model, past, count):
    """So many more tokens."""
    length = next(iter(past.values())).shape[2]
    places, mask = np.arange(length, length + count, dtype=np.int64)[None], np.ones((1, length + count), np.int64)
    feeds = past | {"input_ids": places % 1000, "position_ids": places, "attention_mask": mask}
    return {each.name: feeds[each.name] for each in model.get_inputs()}


def caches_for(model, length, head_size):
    shapes = {each.name: each.shape for each in model.get_inputs() if each.name.startswith("past_key_values")}
    return {
        name: np.ones((1, heads, length, size if isinstance(size, int) else head_size), np.float32)
        for name, (_, heads, _, size) in shapes.items()
    }


def seconds_per_token(model, past):
    """The median of some steps, each at a length that is new."""
    names, seconds = [each.name.replace("present", "past_key_values") for each in model.get_outputs()[1:]], []
    for _ in range(STEPS):
        feeds, started = feeds_for(model, past, 1), time.perf_counter()
        _, *present = model.run(None, feeds)
        seconds.append(time.perf_counter() - started)
        past = dict(zip(names, present, strict=True))
    return statistics.median(seconds)


def reading_bandwidth():
    """Bytes in a second on all cores. Memory that is written as well moves more, but a step only reads."""
    x, largest = np.ones(1 << 27, np.int32), fw.jit(lambda x: x.max())
    return x.nbytes / floors.least_seconds(lambda: largest(x), 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--past", type=int, nargs="+", default=[16, 256, 1000, 4000], help="tokens in the caches")
    parser.add_argument("--head-size", type=int, default=64, help="if the model does not declare it")
    options, bandwidth = parser.parse_args(), reading_bandwidth()
    print(f"The memory is read at {bandwidth / 1e9:.1f} GB/s.\n")
    print("| Model | Past | ms | Weights, MB | Caches, MB | Share, by weights | Share, by both |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for path in options.models:
        model = fw.load(path)
        empty = caches_for(model, 0, options.head_size)
        model.run(None, feeds_for(model, empty, 16))
        # All that a first token reads is the weights as they are held, but for a few rows of activations.
        weights = sum(each.bytes_read * each.runs for each in model.explain(feeds_for(model, empty, 1)).kernels)
        for length in options.past:
            past = caches_for(model, length, options.head_size)
            seconds, caches = seconds_per_token(model, past), sum(each.nbytes for each in past.values())
            figures = f"{length} | {seconds * 1e3:.1f} | {weights / 1e6:.0f} | {caches / 1e6:.0f}"
            shares = " | ".join(f"{moved / seconds / bandwidth:.0%}" for moved in (weights, weights + caches))
            print(f"| {path.stem} | {figures} | {shares} |")


if __name__ == "__main__":
    main()
