"""Microkernels of bytes and of blocked weights, for each instruction set, against exact arithmetic."""

import itertools
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper
from other_processors import PROCESSORS, pretend

import fusewright as fw
from fusewright.ir.graph import Graph
from fusewright.ir.interpreter import interpret
from fusewright.kernel.encodings import Blocks, Halves, Quads
from fusewright.ops.lowering import LoweringContext
from fusewright.ops.nn.blocked import blocked_matmul, prepare_blocks
from fusewright.ops.nn.integer_products import integer_matmul, prepare_integer_matrix
from fusewright.ops.tensor import as_tensor
from fusewright.symbolic.sizes import Sizes
from fusewright.targets.cpu.codegen import llvm, machine, microkernel, processors

BYTES = [np.uint8, np.int8]
ROWS = [9, 1, 2, 3, 4, 5, 6, 7, 200]


def model_of(op_type, x, result, *constants, **attributes):
    """One node, whose first input is fed and has a first axis of any length. A constant may be None."""
    names = ["" if each is None else f"c{n}" for n, each in enumerate(constants)]
    domain = "com.microsoft" * (op_type == "MatMulNBits")
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *names], ["y"], domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])],
        [helper.make_tensor_value_info("y", result, None)],
        [numpy_helper.from_array(np.asarray(each), name) for name, each in zip(names, constants, strict=True) if name],
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return fw.load(helper.make_model(graph, opset_imports=imports))


def extreme(dtype, *shape, limits=None):
    """Two thirds of them are the least or the largest, where a sum of 16 bits would saturate."""
    least, most = limits or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rng = np.random.default_rng(shape)
    return np.choose(rng.integers(3, size=shape), [least, most, rng.integers(least, most + 1, shape)]).astype(dtype)


def check_matmul(x, weights, zero, weight_zero):
    model = model_of("MatMulInteger", x, TensorProto.INT32, weights, zero, weight_zero)
    centred = weights.astype(int) - (0 if weight_zero is None else weight_zero)
    for rows in ROWS:
        want = (x[:rows].astype(int) - (0 if zero is None else zero)) @ centred
        np.testing.assert_array_equal(model.run(None, {"x": x[:rows]})[0], want)
    assert model.cache_info().traces == 1


@pytest.mark.parametrize("limits", [(-128, 127), (-64, 64), (-65, 64), (-64, 65)])
def test_no_sum_of_bytes_saturates(limits, each_width):
    check_matmul(extreme(np.uint8, 200, 131), extreme(np.int8, 131, 83, limits=limits), None, None)


def mostly_small(depth, columns, largest):
    """As trained weights are. Here and there, some that share a 16-bit sum reach the most that fits, or one more."""
    weights, rng = extreme(np.int8, depth, columns, limits=(-32, 32)), np.random.default_rng(0)
    runs = [[32, 32, 32, 33], [64, 64, 0, 1], [64, 64, -64, -64], [64, 64, 64, 64], [largest, 129 - largest, 0, 0]]
    for n, step in enumerate(rng.permutation(depth // 8)[: 2 * len(runs)]):
        places = 8 * step + 2 * rng.integers(2) + np.roll([0, 1, 4, 5], 2 * rng.integers(2))
        weights[places, rng.integers(columns)] = np.clip(runs[n // 2], -largest, largest) * (-1) ** n
    return weights


@pytest.mark.parametrize("largest", [64, 127])
def test_each_step_is_as_wide_as_its_weights_need(largest, each_width):
    x, weights = extreme(np.uint8, 200, 1048), mostly_small(1048, 83, largest)
    x[::2], s = 255, LoweringContext(Sizes({}), microkernel.tile_for(processors.host()))
    assert prepare_integer_matrix(s, as_tensor(weights), None).encoding == Quads(largest == 64, s.tile.takes_grades)
    check_matmul(x, weights, np.uint8(1), None)


@pytest.mark.parametrize("groups", [1, 2])
def test_the_grades_of_filters_follow_all_their_taps(groups):
    filters = mostly_small(9 * 32, 40, 127).T.reshape(40, 3, 3, 32).transpose(0, 3, 1, 2)
    x = np.full((1, 32 * groups, 5, 5), 255, np.uint8)
    (got,) = model_of("ConvInteger", x, TensorProto.INT32, filters, group=groups).run(None, {"x": x})
    assert (got == 255 * filters.sum((1, 2, 3))[:, None, None]).all()


@pytest.mark.parametrize(("dtype", "weight_dtype"), [*itertools.product(BYTES, BYTES)])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (22, 7), (2052, 70)])
def test_zero_points_of_bytes(dtype, weight_dtype, depth, columns):
    weights = extreme(weight_dtype, depth, columns)
    check_matmul(extreme(dtype, 200, depth), weights, dtype(101), extreme(weight_dtype, columns))


@pytest.mark.parametrize(("limits", "zero"), [((0, 255), 128), ((0, 127), 64), ((0, 127), 0), ((0, 255), None)])
def test_unsigned_weights_are_centred_if_they_fit(limits, zero):
    weights = extreme(np.uint8, 40, 33, limits=limits)
    check_matmul(extreme(np.int8, 200, 40), weights, None, None if zero is None else np.uint8(zero))


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "channels", "results", "groups", "size", "stride", "dilation", "pad"),
    [
        (np.uint8, np.int8, 3, 20, 1, 3, 2, 1, 1),
        (np.int8, np.int8, 32, 48, 1, 3, 1, 2, 2),
        (np.uint8, np.uint8, 16, 10, 2, 2, 1, 1, 1),
        (np.int8, np.uint8, 5, 17, 1, 3, 1, 1, 0),
        (np.uint8, np.int8, 8, 8, 1, 1, 1, 1, 0),
        (np.uint8, np.int8, 8, 8, 1, 3, 1, 1, 1),
        (np.uint8, np.int8, 6, 4, 2, 3, 1, 1, 1),
        (np.uint8, np.int8, 12, 12, 12, 3, 2, 1, 1),
    ],
)
def test_convolutions_of_bytes(dtype, weight_dtype, channels, results, groups, size, stride, dilation, pad):
    x, filters = extreme(dtype, 3, channels, 9, 7), extreme(weight_dtype, results, channels // groups, size, size)
    zero, filter_zero = dtype(77), extreme(np.uint8, results) if weight_dtype == np.uint8 else np.int8(0)
    steps = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad] * 4}
    model = model_of("ConvInteger", x, TensorProto.INT32, filters, zero, filter_zero, group=groups, **steps)

    image, span = np.pad(x.astype(int) - zero, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), dilation * (size - 1) + 1
    seen = sliding_window_view(image, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
    centred = filters.astype(int) - np.reshape(filter_zero, (-1, 1, 1, 1))
    pairs = zip(np.split(seen, groups, 1), np.split(centred, groups), strict=True)
    want = np.concatenate([np.einsum("ncyxij,ocij->noyx", *pair) for pair in pairs], 1)
    for batch in 3, 1:
        np.testing.assert_array_equal(model.run(None, {"x": x[:batch]})[0], want[:batch])


def packed(codes, bits):
    """Along the last axis."""
    parts = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return (parts.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)


def blocked_case(bits, block, depth, columns, has_zeros):
    """Whole numbers and scales of 1 or 2, with 127 in each block of a row. So no method may round anything."""
    count, limits = -(-depth // block), (0, (1 << bits) - 1)
    codes, scales = extreme(np.uint8, columns, count, block, limits=limits), extreme("f", columns, count, limits=(1, 2))
    zeros = extreme(np.uint8, columns, count, limits=limits) if has_zeros else np.full((columns, count), 1 << bits - 1)
    x = extreme(np.float32, 200, depth, limits=(-127, 127))
    x[:, ::block], x[0], x[1], codes[0] = -127, 127, -127, limits[1]
    matrix = ((codes - zeros[..., None].astype(float)) * scales[..., None]).reshape(columns, -1)[:, :depth]
    x[::3] /= 4
    return x, packed(codes, bits), scales, zeros if has_zeros else None, x @ matrix.T


def check_blocks(bits, block, depth, columns, has_zeros, level):
    x, codes, scales, zeros, want = blocked_case(bits, block, depth, columns, has_zeros)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    zeros = None if zeros is None else packed(zeros, bits)
    model = model_of("MatMulNBits", x, TensorProto.FLOAT, codes, scales, zeros, **sizes)
    for rows in ROWS:
        np.testing.assert_array_equal(model.run(None, {"x": x[:rows]})[0], want[:rows])
    assert model.cache_info().traces == 1
    return model


@pytest.mark.parametrize(("bits", "level"), [(4, 0), (4, 4), (8, 4)])
def test_blocks_at_each_width(bits, level, each_width):
    check_blocks(bits, 32, 96, 83, has_zeros=bits == 8, level=level)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "columns", "has_zeros"),
    [
        (4, 16, 70, 1, True),
        (4, 256, 500, 20, False),
        (4, 10, 33, 7, True),
        (2, 64, 128, 33, False),
        (8, 16, 16, 40, False),
    ],
)
def test_blocks_of_any_size(bits, block, depth, columns, has_zeros, level):
    check_blocks(bits, block, depth, columns, has_zeros, level)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has that file")
def test_the_features_of_the_host_are_found():
    """An older kernel may not list all that there are."""
    host, flags = processors.host(), set(Path("/proc/cpuinfo").read_text().split())
    assert host.has_dot_products or not flags & {"asimddp", "avx_vnni", "avx512_vnni"}
    assert host.has_pair_products or not flags & {"bf16", "avx512_bf16"}


@pytest.mark.parametrize(("cpu", "gains"), [("znver4", True), ("sapphirerapids", False), ("graniterapids", False)])
def test_factors_are_rounded_only_where_that_is_allowed_and_quicker(cpu, gains):
    processor = replace(processors.AVX512, cpu=cpu, features="+avx512bf16,+avx512vl")
    assert [microkernel.tile_for(processor, may_round).rounds for may_round in (False, True)] == [False, gains]


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_kernels_of_other_processors(name, monkeypatch):
    used = pretend(monkeypatch, name)
    check_matmul(extreme(np.uint8, 200, 131), extreme(np.int8, 131, 83), np.uint8(3), None)
    check_matmul(extreme(np.int8, 200, 1048), mostly_small(1048, 20, 127), None, None)
    for bits in 4, 8:
        check_blocks(bits, 64, 128, 83, has_zeros=True, level=4)
    target = processors.host()
    on_x86, on_arm = ({"vpdpbusd"}, {"sdot"}) if target.has_dot_products else ({"pmaddubsw", "pmaddwd"}, set())
    assert used == (on_x86 if target.is_x86 else on_arm)


@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
def test_rows_are_rounded_only_if_the_file_allows_it(level):
    codes, x = np.full((8, 1, 16), 0x99, np.uint8), np.full((1, 32), 0.25, np.float32)
    x[0, 0], sizes = 127, {"K": 32, "N": 8, "block_size": 32, "accuracy_level": level}
    model = model_of("MatMulNBits", x, TensorProto.FLOAT, codes, np.ones((8, 1), "f"), **sizes)
    assert model.run(None, {"x": x})[0].tolist() == [[127 if level == 4 else 127 + 31 / 4] * 8]


def test_rounded_rows_that_are_zero_tiny_or_not_finite():
    x, sizes = np.zeros((4, 64), np.float32), {"K": 64, "N": 8, "block_size": 32, "accuracy_level": 4}
    x[1], x[2, 40], x[3, 7] = 1e-42, np.nan, np.inf
    model = model_of("MatMulNBits", x, TensorProto.FLOAT, extreme(np.uint8, 8, 2, 16), np.ones((8, 2), "f"), **sizes)
    (y,) = model.run(None, {"x": x})
    assert abs(y[:2]).max() < 1e-35 and not np.isfinite(y[2:]).any()


@pytest.mark.parametrize("processor", [processors.AVX2, processors.NEON], ids=lambda each: each.name)
def test_the_reference_reads_what_is_packed(processor):
    s = LoweringContext(Sizes({}), microkernel.tile_for(processor))

    def value_of(result):
        return interpret(Graph((), (result.node,)), [])[0]

    x, weights, zeros = extreme(np.uint8, 5, 22), extreme(np.uint8, 22, 19), extreme(np.uint8, 19)
    matrix = prepare_integer_matrix(s, as_tensor(weights), as_tensor(zeros))
    got = value_of(integer_matmul(s, as_tensor(x), as_tensor(np.uint8(3)), matrix))
    assert matrix.encoding and (got == (x.astype(int) - 3) @ (weights.astype(int) - zeros)).all()
    x, weights = extreme(np.uint8, 5, 400), mostly_small(400, 19, 127)
    got = value_of(integer_matmul(s, as_tensor(x), None, prepare_integer_matrix(s, as_tensor(weights), None)))
    assert (got == x.astype(int) @ weights).all()
    for bits, may_round in itertools.product((4, 8), (False, True)):
        x, *parts, want = blocked_case(bits, 16, 40, 19, has_zeros=True)
        matrix = prepare_blocks(s, *map(as_tensor, parts), bits=bits, block=16, depth=40, may_round=may_round)
        assert matrix.encoding and (value_of(blocked_matmul(s, as_tensor(x), matrix, 16)) == want).all()


@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [
        (processors.SSE, "", "pmaddubsw"),
        (processors.AVX2, "", "vpmaddubsw"),
        (processors.AVX2, "+avxvnni", "vpdpbusd"),
        (processors.AVX512, "", "vpmaddubsw"),
        (processors.AVX512, "+avx512vnni,+avx512vl", "vpdpbusd"),
        (processors.NEON, "+neon", "mul"),
        (processors.NEON, "+neon,+dotprod", "sdot"),
    ],
)
@pytest.mark.parametrize("encoding", [Quads(is_reduced=True), Blocks(4, 32, 8, has_byte_rows=True)], ids=str)
def test_each_processor_gets_its_own_instruction(processor, features, instruction, encoding):
    """The host need not be able to run it."""
    processor = replace(processor, features=features)
    row_dtype = np.int8 if microkernel.tile_for(processor).has_signed_rows else np.uint8
    check_instruction(processor, encoding, row_dtype, instruction)


@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [(processors.AVX512, "+avx512bf16,+avx512vl", "vdpbf16ps"), (processors.NEON, "+neon,+bf16", "bfdot")],
)
def test_each_processor_gets_its_own_instruction_for_bfloat16(processor, features, instruction):
    check_instruction(replace(processor, features=features), Halves(are_paired=True), np.uint16, instruction)


def check_instruction(processor, encoding, row_dtype, instruction):
    tile, module, word = microkernel.tile_for(processor), llvm.Module(processor), np.dtype(np.int32)
    narrow = microkernel._NarrowKey(encoding, np.dtype(row_dtype), True)
    dtype = word if isinstance(encoding, Quads) else np.dtype(np.float32)
    key = microkernel._MicrokernelKey(dtype, word, tile.narrow_rows, tile.width(word), 1, False, True, False, narrow)
    microkernel._define(module, key)
    sums = tile.narrow_rows * tile.row_bytes // tile.vector_bytes
    assert machine.assembly(module.text(), processor).count(f"\t{instruction}\t") >= sums
