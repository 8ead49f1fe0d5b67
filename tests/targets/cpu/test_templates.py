"""Stages that share a template compute what each would with code of its own."""

import numpy as np
import pytest
from onnx_oracle import assert_close, parse, run
from oracle import agrees, normal

import fusewright as fw
from fusewright.targets.cpu.codegen import code
from fusewright.targets.cpu.codegen.templates import Instance


@pytest.fixture
def written(monkeypatch):
    stages, write_stage = [], code.write_stage
    monkeypatch.setattr(code, "write_stage", lambda *given, **how: stages.append(given) or write_stage(*given, **how))
    return stages


def layers(channels, kernel, stride):
    """Convolutions of many widths, each with limits of its own."""
    nodes, weights = [], {}
    for n, pair in enumerate(zip(channels[1:], channels, strict=False)):
        filters = normal(*pair, kernel, kernel, dtype=np.float32) / np.float32(pair[1] * kernel**2) ** 0.5
        weights |= {f"w{n}": filters, f"low{n}": np.float32(-1 - n / 7), f"high{n}": np.float32(2 + n / 3)}
        settings = f"strides = [{stride}, {stride}], pads = {[kernel // 2] * 4}"
        nodes += f"c{n} = Conv<{settings}>(x{n}, w{n})", f"x{n + 1} = Clip(c{n}, low{n}, high{n})"
    signature = f"(float[N, {channels[0]}, 45, 38] x0) => (float[N, ?, ?, ?] x{len(channels) - 1})"
    return parse(f"m {signature} {{ {' '.join(nodes)} }}", **weights)


@pytest.mark.parametrize(
    ("channels", "kernel", "stride"),
    [([16, 32, 64, 512, 128, 528, 64, 640, 48, 32], 1, 1), ([16, 32, 48, 32, 48, 16], 3, 2)],
)
def test_layers_of_many_sizes_share_code_and_keep_their_bits(channels, kernel, stride, written, monkeypatch):
    model = layers(channels, kernel, stride)
    all_feeds = [{"x0": normal(batch, channels[0], 45, 38, dtype=np.float32)} for batch in (2, 1)]
    session = fw.load(model)
    results, shared = [session.run(None, feeds) for feeds in all_feeds], len(written)
    monkeypatch.setattr(code, "as_instances", lambda stages: ((each, Instance(each, {}, {})) for each in stages))
    session = fw.load(model)
    for feeds, got in zip(all_feeds, results, strict=True):
        np.testing.assert_array_equal(got, session.run(None, feeds))
        assert_close(got, run(model, feeds))
    assert shared < len(written) - shared - 2


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float16, np.float32, np.float64])
def test_numbers_of_each_width_are_passed_by_their_bits(dtype, written):
    info = np.iinfo(dtype) if np.dtype(dtype).kind != "f" else None
    numbers = np.array([info.min, info.max, 3] if info else [-0.0, -6e4, 1e-7], dtype)
    choices = ", ".join(f"np.where({x} > 1, {x}, {number})" for x, number in zip("xyz", numbers.tolist(), strict=True))
    exec(f"def f(x, y, z): return {choices}", namespace := {"np": np})
    arrays = [(np.arange(size) % 4).astype(dtype) for size in (50, 70, 90)]
    results = fw.jit(namespace["f"], strict=True)(*arrays)
    assert [each.tobytes() for each in results] == [each.tobytes() for each in namespace["f"](*arrays)]
    assert len(written) == 1


def test_views_that_go_backwards_or_start_elsewhere(written):
    def f(x, y):
        return x[::-40, 1:] - x[::-40, :-1], y[::-70, 1:] - y[::-70, :-1]

    agrees(fw.jit(f, strict=True), normal(900, 33), normal(1400, 57))
    assert len(written) == 1
