"""Attention and MultiHeadAttention. The sizes are the batch, the queries, the past and the keys."""

import numpy as np
import pytest
from fused_nodes import FusedNode, below, integers
from onnx_oracle import normal, run

import fusewright as fw

ODD, SINGLE = {"b": 3, "s": 5, "p": 4, "k": 7}, {"b": 1, "s": 1, "p": 6, "k": 1}
FIRST = {"b": 2, "s": 3, "p": 0, "k": 3}
PROJECTED = "b s 6", (6, 24), (24,)
LOWEST = float(np.finfo(np.float32).min)

ENDS = integers("b", lambda shape, b, s, **_: s - np.arange(b))
SPANS = integers("2*b", lambda shape, b, s, **_: [*(s - np.arange(b) % 2), *np.arange(b)])

CASES = {
    "ends": (FusedNode("Attention", *PROJECTED, ENDS, num_heads=2), ODD, SINGLE, ODD | {"b": 0}),
    "ends and starts": (FusedNode("Attention", *PROJECTED, SPANS, num_heads=4, scale=0.3), ODD),
    "a weak mask for each query, and causal": (
        FusedNode("Attention", *PROJECTED, below("b s s", 2), num_heads=1, unidirectional=1, mask_filter_value=-2.0),
        ODD,
    ),
    "a mask of one column": (
        FusedNode("Attention", *PROJECTED, below("b 1", 1), num_heads=2, mask_filter_value=LOWEST),
        ODD,
    ),
    "narrow values and a bias": (
        FusedNode("Attention", "b s 6", (6, 20), (20,), None, None, "1 2 s s", num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
        ODD,
    ),
    "decoder": (
        FusedNode(
            "Attention",
            *PROJECTED,
            below("b p+s", 5),
            "2 b 2 p 4",
            outputs=2,
            num_heads=2,
            unidirectional=1,
            mask_filter_value=LOWEST,
        ),
        ODD,
        SINGLE,
        FIRST,
    ),
    "cross": (
        FusedNode("MultiHeadAttention", "b s 8", "b k 8", "b k 6", (22,), below("b k", 4), "b 1 s k", num_heads=2),
        ODD,
        SINGLE,
    ),
    "cross, already projected": (
        FusedNode("MultiHeadAttention", "b s 8", "b 2 k 4", "b 2 k 4", (24,), ENDS, num_heads=2, scale=1.0),
        ODD,
    ),
    "cached": (
        FusedNode(
            "MultiHeadAttention",
            *["b s 8"] * 3,
            *[None] * 3,
            *["b 2 p 4"] * 2,
            outputs=4,
            num_heads=2,
            unidirectional=1,
        ),
        ODD,
        SINGLE,
        FIRST,
    ),
    "causal over other keys": (
        FusedNode("MultiHeadAttention", "b s 8", "b k 8", "b k 8", num_heads=2, unidirectional=1),
        ODD,
        ODD | {"s": 1},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime(name):
    node, *sizes = CASES[name]
    node.check(*sizes)


@pytest.mark.parametrize("packed", [["b s 2 3 4"], ["b s 8", "b k 2 2 4"]])
def test_packed_operands_are_as_separate_ones(packed):
    bias = normal(24)
    separate = FusedNode("MultiHeadAttention", "b s 8", "b k 8", "b k 8", bias, num_heads=2).model

    def expected(feeds):
        parts = [y for x in feeds.values() for y in (np.moveaxis(x, 3, 0) if x.ndim == 5 else [x])]
        return run(separate, {f"x{n}": x.reshape(*x.shape[:2], 8) for n, x in enumerate(parts)})

    FusedNode("MultiHeadAttention", *[*packed, None, None][:3], bias, num_heads=2).check(ODD, expected=expected)


def test_rotation_and_a_mask_for_the_longest_sequence_are_as_their_parts():
    weights, mask = normal(6, 24) / np.float32(2), np.int32(normal(3, 1, 11, 11) > -1)
    angles = np.arange(11)[:, None] * 10000.0 ** -np.array([0, 0.5])
    tables = np.cos(angles).astype("f"), np.sin(angles).astype("f")
    rotation = FusedNode("RotaryEmbedding", "b s 8", np.array([4]), *tables).model
    parts = FusedNode(
        "MultiHeadAttention", *["b s 8"] * 3, None, mask[:, 0, 4:9, :9], None, *["b 2 p 4"] * 2, outputs=3, num_heads=2
    )

    def expected(feeds):
        query, key, value = np.split(feeds["x0"] @ weights, 3, -1)
        query, key = (run(rotation, {"x0": x})[0] for x in (query, key))
        result, *present = run(parts.model, dict(zip(parts.fed, [query, key, value, *feeds["x4"]], strict=True)))
        return [result, np.stack(present)]

    node = FusedNode("Attention", "b s 6", weights, None, mask, "2 b 2 p 4", outputs=2, num_heads=2, do_rotary=1)
    node.check(ODD, expected=expected)


@pytest.mark.parametrize("name", ["decoder", "cached"])
def test_new_sizes_need_no_new_trace(name):
    node = CASES[name][0]
    session = fw.load(node.model)
    for b, s, p in (3, 5, 4), (2, 2, 2), (4, 9, 3):
        session.run(None, node.feeds(b=b, s=s, p=p))
    assert session.cache_info().traces == 1


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (FusedNode("Attention", *PROJECTED, below("b k", 2), num_heads=2), r"shape \[3, 7\], where \[3, 5\]"),
        (FusedNode("Attention", *PROJECTED, below("k", 2), num_heads=2), r"a mask of the shape \[7\] does not fit"),
        (FusedNode("Attention", *PROJECTED, num_heads=3), "with 3 heads"),
        (FusedNode("Attention", *PROJECTED, None, "2 b 2 p 3", outputs=2, num_heads=2), "where .* is needed"),
        (FusedNode("MultiHeadAttention", "b s 8", "b k 8", "b p 8", num_heads=2), "where .* is needed"),
        (FusedNode("MultiHeadAttention", "b s 8", "b k 8", num_heads=2), "one each of queries, keys and values"),
    ],
)
def test_operands_that_do_not_fit_are_reported(node, message):
    with pytest.raises(fw.InputError, match=message):
        fw.load(node.model).run(None, node.feeds(**ODD))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (FusedNode("Attention", *PROJECTED, num_heads=2, past_present_share_buffer=1), "past_present_share_buffer"),
        (FusedNode("Attention", *PROJECTED, num_heads=0), "without heads"),
        (FusedNode("MultiHeadAttention", *["b s 8"] * 3, *[None] * 5, below("1", 3), num_heads=2), "in place"),
    ],
)
def test_other_forms_are_refused_on_loading(node, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(node.model)
