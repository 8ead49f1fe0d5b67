"""Random networks of convolutions, against ONNX Runtime. Set RANDOM_PROGRAMS=first:last for a long run."""

import os
import random

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run

import fusewright as fw
from fusewright.schedule.gemm import bands, blocking

FIRST, LAST = map(int, os.environ.get("RANDOM_PROGRAMS", "0:30").split(":"))

ALWAYS_BLOCKS = blocking.Costs(tile_reading=-1, short_rows=-1, window=-1, mixing=0)
BOTH_FORMS = blocking.Costs(tile_reading=1, short_rows=-9, window=-9, second_copy=0)


class Network:
    def __init__(self, seed):
        self.choose = choose = random.Random(seed)
        self.rank, self.lines, self.weights, self.fed = choose.choice([1, 1, 2, 2, 2, 3]), [], {}, {}
        self.channels = first = choose.choice([1, 3, 6, 32])
        self.last, outputs = "x", []
        for number in range(choose.randint(1, 4)):
            choose.choice([self.convolution] * 3 + [self.transposed, self.residual, self.pool])(number)
            if choose.random() < 0.5:
                self.add(choose.choice(["Relu", "Tanh", "HardSigmoid"]) + f"({self.last})")
            outputs += [self.last] * (choose.random() < 0.15)
        self.extents = [choose.choice([name, choose.randint(9, 12)]) for name in "hwd"[: self.rank]]
        inputs = [f"float[n, {first}, {', '.join(map(str, self.extents))}] x"]
        inputs += [f"float{list(values.shape)} {name}" for name, values in self.fed.items()]
        results = (f"float[{', '.join('?' * (self.rank + 2))}] {name}" for name in dict.fromkeys([*outputs, self.last]))
        self.text = f"net ({', '.join(inputs)}) => ({', '.join(results)}) {{\n" + "\n".join(self.lines) + "}"

    def add(self, call):
        self.last = f"v{len(self.lines)}"
        self.lines.append(f"{self.last} = {call}")

    def each(self, *options):
        return [self.choose.choice(options) for _ in range(self.rank)]

    def weight(self, name, *shape):
        values = normal(*shape, seed=len(self.lines)) / np.float32(np.sqrt(np.prod(shape[1:])))
        (self.fed if self.choose.random() < 0.15 else self.weights)[name] = values
        return name

    def layer(self, op, number, settings):
        choose, kernel = self.choose, self.each(1, 1, 2, 3, 3)
        groups = choose.choice([n for n in (1, 1, 1, 2, 3, self.channels) if self.channels % n == 0])
        each = choose.choice([1, 1, 2] if groups == self.channels > 1 else [1, 2, 5, 16, 32, 48])
        shape = (groups * each, self.channels // groups) if op == "Conv" else (self.channels, each)
        operands = [self.last, self.weight(f"w{number}", *shape, *kernel)]
        self.channels = groups * each
        operands += [self.weight(f"b{number}", self.channels)] if choose.random() < 0.7 else []
        self.add(f"{op}<group={groups}, {settings}>({', '.join(operands)})")

    def padding(self):
        if self.choose.random() < 0.2:
            return f'auto_pad="{self.choose.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
        return f"pads={self.each(0, 1, 1, 2) + self.each(0, 1, 1, 3)}, dilations={self.each(1, 1, 1, 2)}"

    def convolution(self, number):
        self.layer("Conv", number, f"strides={self.each(1, 1, 2)}, {self.padding()}")

    def transposed(self, number):
        strides, padding = self.each(1, 2, 2, 3 if self.rank < 3 else 1), self.padding()
        extra = [self.choose.randrange(stride) * ("auto" not in padding) for stride in strides]
        self.layer("ConvTranspose", number, f"strides={strides}, output_padding={extra}, {padding}")

    def residual(self, number):
        skip, is_depthwise = self.last, self.choose.random() < 0.5
        filters = self.weight(f"w{number}", self.channels, 1 if is_depthwise else self.channels, *[3] * self.rank)
        self.add(f"Conv<group={self.channels if is_depthwise else 1}, pads={[1] * 2 * self.rank}>({skip}, {filters})")
        self.add(f"Add({self.last}, {skip})")

    def pool(self, number):
        op, pads = self.choose.choice(["MaxPool", "AveragePool"]), self.each(0, 1) + self.each(0, 1)
        self.add(f"{op}<kernel_shape={self.each(2, 3)}, strides={self.each(1, 2)}, pads={pads}>({self.last})")


@pytest.mark.parametrize("number", range(FIRST, LAST))
def test_random_network(number, each_width, monkeypatch):
    monkeypatch.setattr(blocking, "COSTS", [blocking.COSTS, ALWAYS_BLOCKS, BOTH_FORMS][number % 3])
    network = Network(f"{number} {each_width}")
    print(network.text)
    model = parse(network.text, **network.weights)
    loaded = fw.load(model)
    for sizes in {"n": 2, "h": 19, "w": 13, "d": 9}, {"n": 3, "h": 24, "w": 18, "d": 10}:
        feeds = feeds_for(model, **sizes) | network.fed
        try:
            want = run(model, feeds)
        except Exception:  # the image has shrunk to nothing
            continue
        assert_close(loaded.run(None, feeds), want)


CHAIN = """
chain (float[n, 3, 20, 20] x) => (float[n, 32, 10, 10] y) {
    stem = Conv<pads=[1, 1, 1, 1]>(x, w0)
    active = Relu(stem)
    pooled = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(active)
    spread = Conv<group=128, pads=[1, 1, 1, 1]>(pooled, w1)
    y = Conv(spread, w2)
}"""


def explained_chain():
    model = parse(CHAIN, w0=(128, 3, 3, 3), w1=(128, 1, 3, 3), w2=(32, 128, 1, 1))
    loaded, feeds = fw.load(model), feeds_for(model)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    return loaded.explain(feeds)


def test_a_chain_of_layers_is_converted_only_at_its_ends():
    report = explained_chain()
    moving = [kernel for kernel in report.kernels if kernel.bytes_read]  # the others fill margins
    assert not report.calls and len(moving) == 5
    assert moving[0].bytes_read == moving[0].bytes_written == 3 * 3 * 20 * 20 * 4
    assert moving[1].ops == ["Conv", "Relu"]


def test_one_product_reads_the_result_of_another_where_it_lies():
    text = "pair (float[1, 8, 5, 5] x) => (float[1, 16, 5, 5] y) { v = Conv(x, w0, b) y = Conv(v, w1) }"
    model = parse(text, w0=(24, 8, 1, 1), b=(24,), w1=(16, 24, 1, 1))
    _, *layers = fw.load(model).explain(feeds_for(model)).kernels
    assert ["tile" in kernel.loops for kernel in layers] == [True, True]


@pytest.mark.parametrize(("groups", "width"), [(5, 4), (3, 8), (2, 20), (3, 24)])
def test_a_grouped_layer_has_its_epilogue(groups, width):
    text = f"""grouped (float[n, 3, h, w] x) => (float[?, ?, ?, ?] y) {{
        a = Conv(x, w0)  g = Conv<group={groups}, pads=[1, 1, 1, 1]>(a, w1, b)  s = Add(g, a)  r = Relu(s)
        y = Conv<pads=[1, 1, 1, 1]>(r, w2) }}"""
    count = groups * width
    model = parse(text, w0=(count, 3, 1, 1), w1=(count, width, 3, 3), b=(count,), w2=(8, count, 3, 3))
    loaded = fw.load(model)
    for feeds in feeds_for(model, n=2, h=5, w=7), feeds_for(model, n=1, h=1, w=1):
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert any("Relu" in each.ops and "for group" in each.loops for each in loaded.explain(feeds).kernels)


@pytest.mark.parametrize(("kernel", "activation"), [((600, 1, 1), "Sin"), ((5, 3, 3), "Erf")])
def test_tiles_of_three_vectors(kernel, activation, each_width):
    results = 9 * int(each_width.removesuffix("-bit")) // 32
    text = f"g (float[n, {kernel[0]}, h, w] x) => (float[?, ?, ?, ?] y) {{ c = Conv(x, k, b) y = {activation}(c) }}"
    model = parse(text, k=normal(results, *kernel) / 100, b=(results,))
    loaded = fw.load(model)
    for n, h, w in (2, 7, 5), (1, kernel[1], kernel[2]), (1, kernel[1] + 1, kernel[2]):
        feeds = feeds_for(model, n=n, h=h, w=w)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert each_width == "128-bit" or f"column < {results // 3}:" in loaded.explain(feeds).kernels[-1].loops


def test_a_layer_may_see_only_its_padding():
    """No kernel then reads its input."""
    text = """g (float[n, 4, h, w] x, float[2, 4, 5, 5] other) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {
        y = Conv<group=4, dilations=[1, 2], pads=[1, 1, 1, 3]>(x, w0, b)  z = Conv(other, w1) }"""
    model = parse(text, w0=(8, 1, 3, 3), b=(8,), w1=(16, 4, 3, 3))
    feeds = feeds_for(model, w=1)
    assert_close(fw.load(model).run(None, feeds), run(model, feeds))


def test_every_kind_of_layer_runs_on_blocks(monkeypatch):
    monkeypatch.setattr(blocking, "COSTS", ALWAYS_BLOCKS)
    _, *layers = (kernel for kernel in explained_chain().kernels if kernel.bytes_read)
    assert len(layers) == 4 and all("_in_blocks" in kernel.loops for kernel in layers)


@pytest.mark.parametrize(
    ("layer", "channels", "is_blocked"),
    [
        ("Conv<group=96, pads=[1, 1, 1, 1]>(a, w1)", 96, True),
        ("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)", 128, False),
        ("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)", 960, True),
    ],
)
def test_blocks_are_chosen_for_filters_and_where_a_pixel_overflows_the_cache(layer, channels, is_blocked, monkeypatch):
    monkeypatch.setattr(bands, "_DEEPEST", 0)  # or the image would never be stored
    text = f"wide (float[1, 8, 7, 7] x) => (float[1, 8, 7, 7] y) {{ a = Conv(x, w0) b = {layer} y = Conv(b, w2) }}"
    model = parse(text, w0=(channels, 8, 1, 1), w1=(channels, 1, 3, 3), w2=(8, channels, 1, 1))
    loaded, feeds = fw.load(model), feeds_for(model)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert any("_in_blocks" in each.loops for each in loaded.explain(feeds).kernels) == is_blocked


@pytest.mark.parametrize(("width", "divides"), [(47, False), (7, True)])
def test_tiles_stop_at_the_end_of_a_long_line(width, divides):
    text = f"stem (float[2, 3, 5, {width}] x) => (float[?, ?, ?, ?] y) {{ y = Conv<pads=[1, 1, 1, 1]>(x, w) }}"
    model = parse(text, w=(16, 3, 3, 3))
    loaded, feeds = fw.load(model), feeds_for(model)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert ("//" in loaded.explain(feeds).kernels[-1].loops) == divides


@pytest.mark.parametrize(
    ("settings", "shape", "words"),
    [
        ("group=1", (1, 4, 9), r"shape \[1, 4, 9\], where \[1, 3, 9\] is needed"),
        ("group=1", (1, 3, 2), "window does not fit"),
        ("strides=[-1]", (1, 3, 9), "strides must be 1 numbers from 1 up"),
        ("kernel_shape=[5]", (1, 3, 9), "does not fit its input or its kernel_shape"),
        (f"strides=[{2**62}]", (1, 3, 9), "strides must be"),
        ("pads=[1]", (1, 3, 9), "pads must be 2 numbers"),
        ('auto_pad="FOO"', (1, 3, 9), "auto_pad is 'FOO'"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(settings, shape, words):
    model = parse(f"bad (float[?, ?, ?] x) => (float[?, ?, ?] y) {{ y = Conv<{settings}>(x, w) }}", w=(8, 3, 3))
    with pytest.raises(fw.InputError, match=words):
        fw.load(model).run(None, {"x": normal(*shape)})


@pytest.mark.parametrize("counts_pads", [0, 1])
def test_a_window_far_larger_than_its_image_takes_no_room(counts_pads):
    settings = f"kernel_shape=[900, 900], strides=[900, 900], ceil_mode=1, count_include_pad={counts_pads}"
    model = parse(f"pool (float[n, 8, h, 7] x) => (float[n, 8, 1, 1] y) {{ y = AveragePool<{settings}>(x) }}", 22)
    loaded = fw.load(model)
    for height in 7, 30:
        x = normal(2, 8, height, 7)
        assert_close(loaded.run(None, {"x": x}), [x.mean((2, 3), keepdims=True)])
        assert loaded.explain({"x": x}).temporary_bytes < x.nbytes


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_large_windows_are_pooled_an_axis_at_a_time(op):
    settings = "kernel_shape=[9, 7], strides=[1, 2], pads=[4, 3, 2, 1], ceil_mode=1"
    model = parse(f"pool (float[n, 8, h, w] x) => (float[n, 8, ?, ?] y) {{ y = {op}<{settings}>(x) }}", 22)
    loaded, feeds = fw.load(model), feeds_for(model, h=20, w=22)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert sum(kernel.bytes_read > 0 for kernel in loaded.explain(feeds).kernels) == 3  # the first pads the input


@pytest.mark.parametrize(("groups", "channels"), [(1, 4), (4, 1), (2, 2)])
def test_fed_filters_of_any_size_have_a_kernel(groups, channels):
    inputs = f"float[1, 4, 20, 20] x, float[12, {channels}, k, l] w"
    model = parse(
        f'fed ({inputs}) => (float[?, ?, ?, ?] y) {{ y = Conv<group={groups}, auto_pad="SAME_UPPER">(x, w) }}'
    )
    loaded = fw.load(model)
    for sizes in {"k": 5, "l": 4}, {"k": 3, "l": 6}, {"k": 1, "l": 2}:
        feeds = feeds_for(model, **sizes)
        assert_close(loaded.run(None, feeds), run(model, feeds))
        assert not loaded.explain(feeds).calls


def test_fed_filters_must_have_the_declared_size():
    inputs = "float[1, 4, 9] x, float[12, 4, k] w"
    model = parse(f"fed ({inputs}) => (float[?, ?, ?] y) {{ y = Conv<kernel_shape=[3]>(x, w) }}")
    loaded, feeds = fw.load(model), feeds_for(model, k=3)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    with pytest.raises(fw.InputError, match=r"extents \[2\], which do not fit its kernel_shape"):
        loaded.run(None, feeds_for(model, k=2))


def test_the_padded_images_of_a_deep_chain_share_memory():
    layers = " ".join(f"v{n + 1} = Conv<pads=[1, 1, 1, 1]>(v{n}, w)" for n in range(12))
    model = parse(f"deep (float[1, 16, 30, 30] v0) => (float[1, 16, 30, 30] v12) {{ {layers} }}", w=(16, 16, 3, 3))
    assert fw.load(model).explain(feeds_for(model)).temporary_bytes == 2 * 16 * 32 * 32 * 4


@pytest.mark.parametrize(
    ("dtype", "nodes", "bytes_each"),
    [
        (np.float16, "h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p)", 2),
        (np.float16, "f = Cast<to=1>(w) y = MatMul(x, f)", 2),
        (np.int8, "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) y = Cast<to=1>(p)", 1),
        (np.uint8, "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) y = Cast<to=1>(p)", 1),
    ],
)
def test_narrow_weights_stay_narrow(dtype, nodes, bytes_each, each_width):
    limits = (0, 255) if dtype == np.uint8 else (-63, 63)  # with AVX2, ONNX Runtime saturates wider signed ones
    weights = np.clip(normal(200, 256) * 60, *limits)
    model = parse(f"narrow (float[7, 200] x) => (float[7, 256] y) {{ {nodes} }}", w=weights.astype(dtype))
    loaded, feeds = fw.load(model), feeds_for(model)
    (got,), (want,) = loaded.run(None, feeds), run(model, feeds)
    np.testing.assert_allclose(got, want, atol=2e-3 * abs(want).max() * (dtype == np.float16))
    assert max(each.bytes_read for each in loaded.explain(feeds).kernels) // weights.size == bytes_each


@pytest.mark.parametrize("settings", ['auto_pad="SAME_UPPER"', "output_shape=[10]"])
def test_a_transposed_layer_takes_an_empty_batch(settings):
    node = f"y = ConvTranspose<strides=[2], {settings}>(x, w)"
    loaded = fw.load(parse(f"up (float[n, 3, 5] x) => (float[n, ?, ?] y) {{ {node} }}", w=(3, 4, 3)))
    assert [loaded.run(None, {"x": normal(n, 3, 5)})[0].shape for n in (0, 2)] == [(0, 4, 10), (2, 4, 10)]


@pytest.mark.parametrize(
    ("node", "x", "shape", "axis", "is_narrow"),
    [
        ("MatMul(x, f)", [2, 7, 200], (200, 256), 1, True),
        ("MatMul(x, f)", [7, 200], (200, 256), None, True),
        ("MatMul(x, f)", [7, 256], (256, 256), 0, False),
        ("Gemm<transB=1, alpha=2.0>(x, f, b)", [7, 200], (256, 200), -2, True),
        ("Gemm<beta=2.0>(x, f, b)", [7, 200], (200, 256), 1, False),
        ("Conv(x, f, b)", [1, 64, 3, 4], (256, 64, 3, 3), 0, True),
    ],
)
def test_dequantized_weights_stay_narrow_if_their_scale_can_wait(node, x, shape, axis, is_narrow):
    count = () if axis is None else (shape[axis],)
    weights = {"w": (normal(*shape) * 20).astype(np.int8), "s": normal(*count), "z": np.full(count, 3, np.int8)}
    text = f"f = DequantizeLinear<axis={axis or 0}>(w, s, z) y = {node}"
    model = parse(f"q (float{x} x) => (float[{', '.join('?' * len(x))}] y) {{ {text} }}", **weights, b=(256,))
    loaded, feeds = fw.load(model), feeds_for(model)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert max(each.bytes_read for each in loaded.explain(feeds).kernels) // weights["w"].size == (
        1 if is_narrow else 4
    )


@pytest.mark.parametrize("settings", ["strides=[0]", "kernel_shape=[5]", 'auto_pad="FOO"'])
def test_a_transposed_layer_that_does_not_fit_is_refused(settings):
    model = parse(
        f"bad (float[1, 3, 9] x) => (float[?, ?, ?] y) {{ y = ConvTranspose<{settings}>(x, w) }}", w=(3, 8, 3)
    )
    with pytest.raises(fw.InputError, match=settings.partition("=")[0]):
        fw.load(model).run(None, {"x": normal(1, 3, 9)})


@pytest.mark.parametrize("settings", ["strides=[2]", "strides=[5]", "strides=[2], dilations=[3]", "dilations=[2]"])
def test_infinity_reaches_only_the_results_that_it_touches(settings):
    text = f"up (float[1, 1, 4] x) => (float[?, ?, ?] y) {{ y = ConvTranspose<{settings}>(x, w) }}"
    model, feeds = parse(text, w=np.ones((1, 4, 3), "f")), {"x": np.float32([[[1, np.inf, 1, 1]]])}
    np.testing.assert_array_equal(fw.load(model).run(None, feeds), run(model, feeds))


@pytest.mark.parametrize("layer", ["Conv<{}>({}, w)", "AveragePool<kernel_shape=[3, 4], {}>({})"])
@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
def test_padding_to_fit_takes_one_trace_for_all_sizes(layer, side):
    first, second = (layer.format(f'auto_pad="SAME_{side}", strides=[2, 3]', name) for name in "xv")
    model = parse(f"same (float[1, 8, h, n] x) => (float[?, ?, ?, ?] y) {{ v = {first} y = {second} }}", w=(8, 8, 3, 4))
    loaded = fw.load(model)
    for extent in range(40, 50):
        feeds = feeds_for(model, h=extent, n=2 * extent)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info().traces == 1


def test_an_empty_batch_needs_no_weights(tmp_path):
    model = parse("layer (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=(64, 64))
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    loaded = fw.load(path)
    path.unlink()
    assert loaded.run(None, {"x": normal(0, 64)})[0].shape == (0, 64)


@pytest.mark.parametrize("rows", [1, 8])
def test_a_deep_product_keeps_its_digits(rows):
    model = parse(f"deep (float[{rows}, k] a, float[k, 20] b) => (float[{rows}, 20] y) {{ y = MatMul(a, b) }}")
    feeds = {"a": np.full((rows, 20_000), 0.1, "f"), "b": np.ones((20_000, 20), "f")}
    loaded = fw.load(model)
    np.testing.assert_allclose(loaded.run(None, feeds)[0], 2000, rtol=4e-6)
    assert any("tile" in each.loops for each in loaded.explain(feeds).kernels) == (rows > 1)


@pytest.mark.parametrize("channels", [24, 40])
def test_a_depthwise_layer_goes_along_rows_of_pixels_even_without_blocks(channels, each_width):
    layer = f"Conv<group={channels}, pads=[1, 1, 1, 1]>(a, w1)"
    text = f"thin (float[n, 8, 19, 21] x) => (float[n, 8, 19, 21] y) {{ a = Conv(x, w0) b = {layer} y = Conv(b, w2) }}"
    model = parse(text, w0=(channels, 8, 1, 1), w1=(channels, 1, 3, 3), w2=(8, channels, 1, 1))
    loaded, feeds = fw.load(model), feeds_for(model, n=2)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    (loops,) = (kernel.loops for kernel in loaded.explain(feeds).kernels if "fma" in kernel.loops)
    assert [line for line in loops.splitlines() if "for " in line][-1].endswith("< 21:")


def test_a_depthwise_layer_is_computed_once_for_the_normalization_after_it():
    text = """block (float[n, 8, 19, 21] x) => (float[n, 19, 21, 24] y) {
        a = Conv(x, w0)  b = Conv<group=24, pads=[2, 2, 2, 2]>(a, w1)
        c = Transpose<perm=[0, 2, 3, 1]>(b)  d = LayerNormalization(c, gain)  y = MatMul(d, w2)
    }"""
    model = parse(text, w0=(24, 8, 1, 1), w1=(24, 1, 5, 5), gain=(24,), w2=(24, 24))
    loaded, feeds = fw.load(model), feeds_for(model, n=2)
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert 0 < sum(kernel.loops.count("fma") for kernel in loaded.explain(feeds).kernels) <= 25
