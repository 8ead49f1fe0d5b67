"""A decoder's caches grow in place, and nothing that its caller holds ever changes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run

import fusewright as fw
from fusewright.onnxruntime import OrtValue

LONG = 150  # tokens, for a cache that is worth sharing
INTERFACE = """(float[B,Q,384] q, float[B,Q,128] k, float[B,Q,128] v, float[B,2,P,64] keys, float[B,2,P,64] values,
    int32[B] last, int32 total) => (float[B,Q,384] y, float[B,2,T,64] new_keys, float[B,2,T,64] new_values)"""


def fused():
    text = f"""g {INTERFACE} {{ y, new_keys, new_values =
        com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2>(q, k, v, keys, values, last, total) }}"""
    return parse(text, domains=["com.microsoft"])


def exported():
    """Heads are repeated and masked as exporters write it."""
    split = "{0}1 = Reshape({0}, split) {0}2 = Transpose<perm=[0,2,1,3]>({0}1)"
    repeat = """new_{1} = Concat<axis=2>({1}, {0}2) {0}3 = Unsqueeze(new_{1}, two) {0}4 = Expand({0}3, thrice)
        {0}5 = Shape<end=1>({0}) {0}6 = Concat<axis=0>({0}5, joined) {0}7 = Reshape({0}4, {0}6)"""
    text = f"""g {INTERFACE} {{ {" ".join(map(split.format, "qkv"))}
        {repeat.format("k", "keys")} {repeat.format("v", "values")}
        kt = Transpose<perm=[0,1,3,2]>(k7) scores = MatMul(q2, kt) scaled = Mul(scores, scale)
        past = Shape<start=2, end=3>(keys) first = Squeeze(past) length = Cast<to=7>(total)
        places = Range(first, length, one) column = Unsqueeze(places, final) row = Range(zero, length, one)
        seen = LessOrEqual(row, column) mask = Where(seen, nothing, lowest) masked = Add(scaled, mask)
        p = Softmax(masked)
        heads = MatMul(p, v7) rows = Transpose<perm=[0,2,1,3]>(heads) y = Reshape(rows, merge) }}"""
    shapes = {"split": [0, 0, -1, 64], "thrice": [1, 1, 3, 1, 1], "joined": [6, -1, 64], "merge": [0, 0, -1]}
    return parse(text, zero=0, one=1, two=[2], final=[-1], scale=0.125, nothing=0.0, lowest=-1e30, **shapes)


def feeds_after(past, queries=1, seed=0):
    batch, _, length, _ = past[0].shape
    new = {x: normal(batch, queries, 384 if x == "q" else 128, seed=[seed, ord(x)]) for x in "qkv"}
    lengths = {"last": np.full(batch, length + queries - 1, np.int32), "total": np.array(length + queries, np.int32)}
    return new | lengths | {"keys": past[0], "values": past[1]}


def some_past(length=LONG, batch=1):
    return [normal(batch, 2, length, 64, seed=seed) for seed in (1, 2)]


class Decoder:
    def __init__(self, model):
        self.model, self.loaded = model, fw.load(model)

    def checked(self, feeds):
        want = run(self.model, {name: np.array(x, order="C") for name, x in feeds.items()})
        assert_close(got := self.loaded.run(None, feeds), want)
        return got[1:]

    def step(self, past, queries=1, seed=0):
        return self.checked(feeds_after(past, queries, seed))

    def shared(self, batch=1):
        """Caches that the next step can extend in place."""
        return self.step(self.step(some_past(batch=batch)))


@pytest.fixture(scope="module", params=[fused, exported])
def decoder(request):
    return Decoder(request.param())


def bytes_written(report):
    return sum(each.bytes_written * each.runs for each in report.kernels)


def share(a, b):
    return [np.shares_memory(*pair) for pair in zip(a, b, strict=True)]


@pytest.mark.parametrize("batch", [1, 3])
def test_a_cache_is_copied_only_when_it_is_full(decoder, batch):
    held, copies = [decoder.step(some_past(LONG + 30, batch))], []
    compiles = decoder.loaded.cache_info().compiles
    for seed in range(20):
        copies.append([each.copy() for each in held[-1]])
        held.append(decoder.step(held[-1], seed=seed))
    assert sum(not all(share(*pair)) for pair in pairwise(held)) == 2
    assert all(np.array_equal(a, b) for a, b in zip(held, copies, strict=False))
    assert decoder.loaded.cache_info().compiles == compiles


@pytest.mark.parametrize("model", [fused, exported])
def test_the_code_for_a_prompt_serves_all_that_follows(model):
    decoder = Decoder(model())
    for batch, prompt in (1, LONG), (2, 1), (3, 17), (1, 160):
        past = decoder.step(some_past(0, batch), prompt)
        for queries in (1, 5, 2, 1) if batch == 1 else (1, 1):  # ONNX Runtime refuses more
            before, past = past, decoder.step(past, queries)
    assert all(share(before, past))
    assert decoder.loaded.cache_info()[1:] == (1, 1)
    assert bytes_written(decoder.loaded.explain(feeds_after(past))) < past[0].nbytes, "one query packs no keys"


def test_a_prompt_takes_memory_in_proportion_to_its_length(decoder):
    short, long = (bytes_written(decoder.loaded.explain(feeds_after(some_past(0), n))) for n in (480, 960))
    assert long <= 2 * short


def test_wide_heads_take_memory_in_proportion_to_the_length():
    text = """g (float[1,2,N,256] q, float[1,2,256,N] k) => (float[1,2,N,256] y) {
        scores = MatMul(q, k) weights = Softmax(scores) y = MatMul(weights, q) }"""
    loaded = fw.load(model := parse(text))
    short, long = (bytes_written(loaded.explain(feeds_for(model, N=n))) for n in (480, 960))
    assert long <= 2 * short


def test_one_past_is_continued_in_several_ways(decoder):
    past = decoder.shared()
    branches = [decoder.step(past, seed=seed) for seed in range(4)]  # the last ones take the shortcut
    copies = [[each.copy() for each in branch] for branch in branches]
    assert [all(share(past, each)) for each in branches] == [True, False, False, False]
    for each in branches[0], past, [x[:, :, :-1] for x in branches[1]], [branches[2][0]] * 2, branches[3][::-1]:
        decoder.step(each, seed=9)
    assert np.array_equal(branches, copies)


def test_threads_continue_one_past(decoder):
    past = decoder.shared()
    feeds = [feeds_after(past, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: decoder.loaded.run(None, each), feeds))
    assert sum(share(past, each[1:])[0] for each in results) == 1
    for got, each in zip(results, feeds, strict=True):
        assert_close(got, run(decoder.model, each))


def test_what_is_shared_cannot_be_written(decoder):
    keys, _ = decoder.shared()
    with pytest.raises(ValueError, match="read-only"):
        keys[...] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        keys.flags.writeable = True


def test_a_write_before_the_first_feeding_back_counts(decoder):
    past = decoder.step(some_past())
    past[0][:, :, 3] = 7
    present = decoder.step(past)
    past[0][...] = 0
    assert (present[0][:, :, 3] == 7).all()


def test_other_callers_get_ordinary_arrays(decoder):
    def through_values(past):
        feeds = {name: OrtValue.ortvalue_from_numpy(x) for name, x in feeds_after(past).items()}
        return [each.numpy() for each in decoder.loaded.run_with_ort_values(None, feeds)[1:]]

    for step, length in (lambda x: decoder.step([a[...] for a in x]), LONG), (through_values, LONG), (decoder.step, 3):
        for _ in range(3):  # so that there are shortcuts for these shapes, which are for a caller who feeds back
            decoder.shared()
        past = step(step(some_past(length)))
        assert all(each.flags.c_contiguous and each.flags.writeable for each in past)


def test_the_bits_do_not_depend_on_sharing(decoder):
    feeds = feeds_after(decoder.shared())
    copied = decoder.loaded.run(None, {name: x.copy() for name, x in feeds.items()})
    assert all(map(np.array_equal, decoder.loaded.run(None, feeds), copied))


@pytest.mark.parametrize("earlier_runs", [0, 3])
def test_a_padded_sequence_overwrites_rows_of_a_copy(earlier_runs):
    decoder = Decoder(fused())
    for _ in range(earlier_runs):  # they leave a shortcut
        decoder.step(decoder.shared(batch=2))
    past = decoder.shared(batch=2)
    copies, feeds = [each.copy() for each in past], feeds_after(past)
    feeds["last"][1] -= 5
    decoder.step(decoder.checked(feeds))
    assert np.array_equal(past, copies)


def test_caches_grow_in_place_from_the_disk_cache(cache_folder):
    for traces in 1, 0:
        decoder = Decoder(fused())
        past = decoder.shared()
        assert all(share(past, decoder.step(past)))
        assert decoder.loaded.cache_info().traces == traces


def test_compiling_keeps_no_feed_alive():
    feeds, loaded = feeds_after(some_past(0), 5), fw.load(exported())
    gc.disable()
    try:
        loaded.run(None, feeds)
        query = weakref.ref(feeds.pop("q"))
        assert query() is None
    finally:
        gc.enable()


def test_a_step_is_explained(decoder):
    report = decoder.loaded.explain(feeds_after(decoder.shared()))
    assert bytes_written(report) < LONG * 128 * 4
    assert "new_keys" in report._repr_html_()


def test_an_empty_cache_that_its_op_reads_otherwise():
    text = "g (float[P,3] past, float[Q,3] x) => (float[T,3] a, float[?,?] b) { a = Concat<axis=0>(past, x) %s }"
    for other in "b = ReduceSum(past, axes)", "b = Concat<axis=0>(x, past)", "b = Transpose(past)", "b = Abs(past)":
        loaded = fw.load(model := parse(text % other, axes=[0]))
        for length in 0, 2, 0:
            feeds = {"past": normal(length, 3), "x": normal(2, 3)}
            assert_close(loaded.run(None, feeds), run(model, feeds))


def test_a_cache_that_others_read_too():
    text = """g (float[P,300] past, float[Q,300] x) => (float[T,300] a, float[T,300] b, float[P,300] c, int64[2,N] d) {
        twice = Add(x, x) a = Concat<axis=0>(past, x, twice) b = Concat<axis=0>(past, twice) c = Identity(past)
        before = NonZero(past) after = NonZero(a) d = Concat<axis=1>(before, after) }"""
    model, held = parse(text), [normal(60, 300)]
    loaded = fw.load(model)
    for seed in range(4):
        feeds = {"past": held[-1], "x": normal(1, 300, seed=seed)}
        assert_close(results := loaded.run(None, feeds), run(model, feeds))
        assert not any(np.shares_memory(each, results[0]) for each in results[1:])
        held.append(results[0])
    assert np.shares_memory(*held[-2:])
