"""Ops whose weights are quantized in blocks."""

import ml_dtypes
import numpy as np
import pytest
from onnx_oracle import normal
from quantized_nodes import QuantizedNode, assert_one_trace, integers, scales

import fusewright as fw


def nbits(rows=(2, 7), depth=70, columns=21, bits=4, block=16, zeros=None, groups=None, bias=None, dtype="f4", **more):
    blocks = -(-depth // block)
    packed = integers(columns, blocks, block * bits // 8)
    points = {"packed": integers(columns, -(-blocks * bits // 8), seed=1), "float": normal(columns, blocks) + 2}
    operands = normal(*rows, depth, dtype=dtype), packed, scales(columns, blocks, dtype=dtype), points.get(zeros)
    return QuantizedNode(
        "MatMulNBits", *operands, groups, bias, K=depth, N=columns, bits=bits, block_size=block, **more
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_matmul_nbits_of_each_width(bits, zeros):
    nbits(bits=bits, zeros=zeros).check()


@pytest.mark.parametrize(
    "form",
    [
        {"zeros": "float", "bias": normal(21)},
        {"block": 128, "rows": (1,), "columns": 1},
        {"block": 32, "rows": (), "depth": 64, "columns": 64},
        {"rows": (7, 89), "zeros": "packed", "bias": normal(21)},
        {"rows": (24,), "dtype": "f2"},
        {"dtype": "f2"},
        {"zeros": "packed", "fed": (0, 1, 2, 3)},
    ],
    ids=lambda form: "-".join(form),
)
def test_matmul_nbits(form):
    nbits(**form).check()


def test_rows_that_name_their_blocks():
    """ONNX Runtime overlooks packed zero points here, so it is given the same ones as floats."""
    groups = np.random.default_rng(0).integers(0, 4, 64, np.int32)
    packed, plain = (nbits(depth=64, zeros=zeros, groups=groups) for zeros in ("packed", "float"))
    pairs = packed.inputs["x3"]
    plain.inputs["x3"] = np.stack([pairs % 16, pairs // 16], -1).reshape(-1, 4).astype("f4")
    packed.check(*plain.expected())


def test_matmul_nbits_of_no_rows():
    nbits(rows=(0, 3)).check(is_native=False)


def test_empty_weights_leave_the_bias():
    operands = normal(3, 32), integers(0, 2, 8), scales(0), None, None, normal(5)
    QuantizedNode("MatMulNBits", *operands, K=32, N=5, block_size=16).check(is_native=False)


@pytest.mark.parametrize(("form", "cause"), [({"bits": 3}, "of 3 bits"), ({"weight_prepacked": 1}, "for a GPU")])
def test_unknown_packings_are_refused(form, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(nbits(**form).model()[0])


def test_a_group_that_does_not_exist_is_an_error():
    with pytest.raises(fw.InputError, match=r"the group 5 .* from 0 to 4"):
        nbits(groups=np.full(70, 5, np.int32)).run()


def test_weights_of_another_size_are_an_error():
    with pytest.raises(fw.InputError, match=r"MatMulNBits.*the shape \[4, 2, 8\]"):
        QuantizedNode("MatMulNBits", normal(3, 32), integers(4, 2, 8), scales(10), K=32, N=5, block_size=16).run()


def bnb4(x, **settings):
    return QuantizedNode("MatMulBnb4", x, integers(81), scales(11), K=23, N=7, block_size=16, **settings)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type):
    bnb4(normal(3, 23), quant_type=quant_type).check()


def test_matmul_bnb4_backwards():
    """ONNX Runtime has this form only on a GPU."""
    (matrix,) = bnb4(np.eye(23, dtype="f4"), quant_type=1).expected()
    bnb4(normal(3, 7), quant_type=1, transB=0).check(normal(3, 7) @ matrix.T)


def lookup(indices, bits=4, has_zeros=False, dtype="f4", **more):
    zeros = integers(9, -(-3 * bits // 8), seed=1) if has_zeros else None
    operands = integers(9, 40 * bits // 8), indices, scales(9, 3, dtype=dtype), zeros
    return QuantizedNode("GatherBlockQuantized", *operands, bits=bits, block_size=16, **{"fed": (1,)} | more)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gathering_packed_rows(bits, has_zeros):
    lookup(np.array([[0, 8, -1], [-9, 3, 3]]), bits, has_zeros).check()


def test_gathering_other_forms():
    lookup(np.int32(4), dtype="f2").check()
    lookup(np.array([1, 2]), has_zeros=True, fed=(0, 1, 2, 3)).check()
    lookup(np.zeros((2, 0), np.int64)).check(is_native=False)


def test_an_index_out_of_range_gives_zeros():
    lookup(np.array([9, 2, -10, 1 << 40])).check()


@pytest.mark.parametrize(
    ("dtype", "axis", "block_axis"),
    [(ml_dtypes.int4, 0, 2), (ml_dtypes.uint4, 1, 1), (ml_dtypes.int4, -1, 0), (ml_dtypes.uint4, 0, 1)],
)
def test_gathering_from_four_bit_tensors(dtype, axis, block_axis):
    shape, blocks = [18, 19, 20], [18, 19, 20]
    blocks[block_axis] = 2
    zeros = integers(*blocks, dtype=dtype, bits=4, seed=1) if axis else None
    operands = integers(*shape, dtype=dtype, bits=4), np.array([[17, -1, 0], [5, -18, 16]]), scales(*blocks), zeros
    settings = {"gather_axis": axis, "quantize_axis": block_axis, "block_size": 16}
    QuantizedNode("GatherBlockQuantized", *operands, fed=(1,), **settings).check()


def test_gathering_from_a_float8_table_with_one_scale():
    operands = normal(5, 24).astype(ml_dtypes.float8_e4m3fn), np.array([4, 0]), scales(1, 1)
    QuantizedNode("GatherBlockQuantized", *operands, fed=(1,), block_size=0).check()


def test_a_new_batch_needs_no_new_trace():
    assert_one_trace(nbits(rows=(2, 17)), nbits(rows=(3, 40)))
    assert_one_trace(lookup(np.ones((2, 5), np.int64)), lookup(np.ones((3, 11), np.int64)))
