"""GroupQueryAttention. The sizes are the batch, the queries, the rows of the cache, and the longest length."""

import numpy as np
import pytest
from fused_nodes import Fed, FusedNode, below, integers
from onnx_oracle import assert_close, normal, parse, run

import fusewright as fw

PROMPT = {"b": 3, "s": 5, "p": 0, "t": 5, "short": 2}
TOKEN = {"b": 3, "s": 1, "p": 6, "t": 7, "short": 2}
CHUNK = {"b": 1, "s": 3, "p": 6, "t": 9, "short": 0}
ROOMY_PROMPT, ROOMY_TOKEN = PROMPT | {"p": 11}, TOKEN | {"p": 11}

LAST = integers("b", lambda shape, b, t, short, **_: t - 1 - short * np.arange(b))
TOTAL = integers("", lambda shape, t, **_: t)
LEFT_PADDING = Fed("b 1 s t", lambda shape, t, **_: np.where(np.arange(t) < 2, -np.inf, normal(*shape)))
SEPARATE, PACKED = ("b s 64", "b s 32", "b s 32"), ("b s 128", None, None)
CACHES = ("b 2 p 16",) * 2
TABLES = (40, 8), (40, 8)


def grouped(qkv, *others, outputs=3, **attributes):
    inputs = *qkv, *CACHES, LAST, TOTAL, *others
    return FusedNode("GroupQueryAttention", *inputs, outputs=outputs, num_heads=4, kv_num_heads=2, **attributes)


CASES = {
    "packed and rotated": (grouped(PACKED, *TABLES, do_rotary=1), PROMPT, TOKEN, CHUNK, ROOMY_TOKEN),
    "capped, in a window": (grouped(SEPARATE, local_window_size=3, softcap=0.7, scale=0.4), ROOMY_PROMPT, TOKEN),
    "with given positions": (
        grouped(SEPARATE, *TABLES, below("b s", 30, np.int64), do_rotary=1, rotary_interleaved=1),
        PROMPT,
        CHUNK,
    ),
    "biased, with sinks and scores": (
        grouped(SEPARATE, None, None, None, "b 1 s t", (4,), outputs=4, qk_output=1, local_window_size=4),
        PROMPT,
        CHUNK,
    ),
    "with a bias that hides all from some": (grouped(SEPARATE, None, None, None, LEFT_PADDING), PROMPT),
    "smooth, with weights": (grouped(SEPARATE, smooth_softmax=1, outputs=4, qk_output=2), TOKEN),
    "not causal": (grouped(SEPARATE, causal=0), PROMPT),
    "with another layer's keys": (grouped(("b s 64", "b 0 32", "b 0 32"), *TABLES, do_rotary=1), CHUNK | {"p": 9}),
    "without a cache": (
        FusedNode(
            "GroupQueryAttention",
            "b s 32",
            "b s 16",
            "b s 16",
            None,
            None,
            LAST,
            TOTAL,
            outputs=3,
            num_heads=2,
            kv_num_heads=1,
        ),
        PROMPT,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime(name):
    node, *sizes = CASES[name]
    node.check(*sizes)


@pytest.mark.parametrize(("bits", "kind", "scales"), [(8, "PER_CHANNEL", (1, 2, 1, 16)), (4, "PER_TENSOR", (1,))])
def test_a_quantized_cache_holds_the_same_integers(bits, kind, scales):
    cache = below(f"b 2 p {2 * bits}", 256, np.int8 if bits == 8 else np.uint8)
    scales = [(1 + abs(normal(*scales, seed=seed))) / np.float32(1 << (bits - 2)) for seed in (1, 2)]
    inputs = *SEPARATE, cache, cache, LAST, TOTAL, *[None] * 5, *scales
    quantization = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    node = FusedNode("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **quantization)
    node.check(PROMPT, ROOMY_TOKEN)


def test_a_cache_of_quantized_floats_is_refused():
    quantization = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    with pytest.raises(fw.UnsupportedError, match="8-bit integers"):
        fw.load(grouped(SEPARATE, *[None] * 5, (1,), (1,), **quantization).model)


def test_padded_queries_stay_out_of_the_cache():
    counts = [4, 1, 0]
    node = grouped(SEPARATE, *TABLES, *[None] * 7, integers("b", lambda shape, **_: counts), do_rotary=1)

    def specified(results, t, short, **_):
        rows = [results[0][n, :count] for n, count in enumerate(counts)]
        return rows + [cache[n, :, : t - short * n] for cache in results[1:] for n in range(3)]

    node.check({"b": 3, "s": 4, "p": 14, "t": 9, "short": 2}, compared=specified)


def test_a_sliding_cache_keeps_the_latest_rows():
    node = grouped(SEPARATE, *TABLES, None, "1 4 s t", do_rotary=1, local_window_size=3, sliding_window_cache=1)

    def specified(results, b, p, t, short, **_):
        held = [length if length <= p else 3 + (length - 3) % (p - 2) for length in t - short * np.arange(b)]
        return [results[0], *(cache[n, :, :count] for cache in results[1:] for n, count in enumerate(held))]

    tokens = [{"b": 3, "s": 1, "p": 5, "t": t, "short": 2} for t in (6, 12, 13)]
    chunks = [{"b": 1, "s": 7, "p": p, "t": t, "short": 0} for p, t in ((5, 7), (5, 18), (3, 9))]
    node.check(*tokens, *chunks, compared=specified)


def test_queries_and_keys_are_normalized_before_they_are_rotated():
    tables, gains = (normal(40, 8), normal(40, 8, seed=1)), (normal(16, seed=2), normal(16, seed=3))
    plain = grouped(SEPARATE, *tables, do_rotary=1).model

    def expected(feeds):
        for name, gain, epsilon in zip(("x0", "x1"), gains, (0.25, 0.5), strict=True):
            heads = feeds[name].reshape(*feeds[name].shape[:2], -1, 16)
            heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * gain
            feeds = feeds | {name: heads.reshape(feeds[name].shape)}
        return run(plain, feeds)

    node = grouped(SEPARATE, *tables, *[None] * 5, *gains, do_rotary=1, qk_norm_epsilon=0.25, k_norm_epsilon=0.5)
    node.check(CHUNK, expected=expected)


def test_what_lies_beyond_a_sequence_in_its_cache_does_no_harm():
    node = grouped(SEPARATE)
    feeds = node.feeds(**ROOMY_TOKEN)
    want = run(node.model, feeds)
    feeds["x3"][:, :, 6:] = feeds["x4"][1, :, 4:] = np.nan
    assert_close(fw.load(node.model).run(None, feeds), want)


def test_decoding_needs_one_trace_for_the_prompt_and_all_tokens():
    text = """g (float[b, s, 128] x, int64[b, t] mask, float[b, 2, p, h] k, float[b, 2, p, h] v) => (y, k2, v2) {
        lengths = ReduceSum<keepdims=0>(mask, ones)
        lasts = Sub(lengths, ones)
        last = Cast<to=6>(lasts)
        shape = Shape(mask)
        longest = Gather(shape, one)
        total = Cast<to=6>(longest)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            x, "", "", k, v, last, total, cos, sin)
    }"""
    model = parse(text, domains=["com.microsoft"], ones=[1], one=1, cos=(40, 8), sin=(40, 8))
    session, total = fw.load(model), 0
    k = v = np.zeros((1, 2, 0, 16), np.float32)
    for step, length in enumerate([3, *[1] * 16]):
        total += length
        feeds = {"x": normal(1, length, 128, seed=step), "mask": np.ones((1, total), np.int64), "k": k, "v": v}
        _, k, v = got = session.run(None, feeds)
        assert_close(got, run(model, feeds))
    assert session.cache_info()[1:] == (1, 1)


@pytest.mark.parametrize(
    ("sizes", "changes", "message"),
    [
        (TOKEN, {"x5": [6, 7, 0]}, "the seqlens_k 7 in the input 'x5'.* from 0 to 6"),
        (TOKEN, {"x5": [6, -1, 0]}, "the seqlens_k -1"),
        (CHUNK, {"x5": [1]}, "the seqlens_k 1 .* from 2 to 8"),
        (TOKEN | {"t": 9}, {}, "the seqlens_k 8 .* from 0 to 6"),
        (TOKEN | {"p": 40, "t": 41}, {}, "the index 40 .* from 0 to 39"),
        (CHUNK, {"x6": 2}, "total_sequence_length is 2"),
    ],
)
def test_lengths_that_do_not_fit_are_reported(sizes, changes, message):
    node = CASES["packed and rotated"][0]
    with pytest.raises(fw.InputError, match=message):
        fw.load(node.model).run(None, node.feeds(**sizes) | {name: np.int32(x) for name, x in changes.items()})


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"do_rotary": 1}, "without tables"),
        ({"local_window_size": 2, "causal": 0}, "not causal"),
        ({"kv_cache_bit_width": 8}, "two scales"),
        ({"sliding_window_cache": 1}, "no window"),
    ],
)
def test_other_forms_are_refused_on_loading(attributes, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(grouped(PACKED, **attributes).model)
