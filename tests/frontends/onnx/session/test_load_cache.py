"""Runs that the disk cache remembers. Each `fw.load` stands for a process, since two loads share only the disk."""

import copy
import os
import pickle
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run
from processes import run_python

import fusewright as fw
from fusewright.frontends.onnx.session import building
from fusewright.support import disk_cache

pytestmark = pytest.mark.usefixtures("cache_folder")

LAYER = parse("g (float[N,64] x) => (float[N,64] y) { m = MatMul(x, w)  y = Add(m, b) }", w=(64, 64), b=(64,))
FEEDS, NO_ROWS = feeds_for(LAYER), feeds_for(LAYER, N=0)
(OVERRIDABLE := copy.deepcopy(LAYER)).graph.input.append(onnx.helper.make_tensor_value_info("b", 1, [64]))
OVERRIDING = FEEDS | {"b": normal(64, seed=1)}
SELECTING = parse(
    """g (float[N,64] x) => (float[K,64] y) {
        m = MatMul(x, w)  first = Gather<axis=1>(x, zero)  is_wanted = Greater(first, least)
        rows = Compress<axis=0>(m, is_wanted)  y = Softmax(rows) }""",
    w=(64, 64),
    zero=0,
    least=0.0,
)


def was_cached(source, feeds=FEEDS, like=LAYER):
    loaded = fw.load(source)
    assert_close(loaded.run(None, feeds), run(like, feeds))
    return not loaded.cache_info().traces


def selecting(count, among=40):
    x = normal(among, 64)
    x[:, 0] = np.where(np.arange(among) < count, 1, -1)
    return {"x": x}


def with_last_weight_changed(model):
    weights = (model := copy.deepcopy(model)).graph.initializer[0]
    weights.raw_data = weights.raw_data[:-4] + np.float32(100).tobytes()
    return model


@pytest.fixture(params=["memory", "a file", "no room"])
def each_place_for_copies(request, tmp_path, monkeypatch):
    if request.param != "memory":
        monkeypatch.setattr("fusewright.frontends.onnx.io.blobs._NOT_WORTH_A_FILE", 0)
    if request.param == "no room":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))


def entries(kind):
    return [each.path for each in disk_cache.entries(disk_cache.folder()) if each.kind == kind]


def test_another_process_gives_the_same_bits_without_onnx_or_the_compiler(tmp_path):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    source = f"""
import sys
model = fw.load({str(path)!r})
print(model.run(None, {{"x": np.ones((3, 64), "f")}})[0].tobytes().hex(),
      any(map(sys.modules.get, ["onnx", "google.protobuf", "fusewright.passes", "fusewright.schedule"])))
"""
    (result,) = fw.load(path).run(None, {"x": np.ones((3, 64), "f")})
    assert run_python(source, FUSEWRIGHT_NUM_THREADS="3").split() == [result.tobytes().hex(), "False"]


def test_an_entry_serves_other_sizes_and_grows_by_those_that_it_does_not():
    model = parse("g (float[N,64] x, float[M,64] b) => (float[N,64] y) { m = MatMul(x, w)  y = Add(m, b) }", w=(64, 64))
    assert not was_cached(model, feeds_for(model, N=3, M=3), model)
    weights = entries("weights")
    all_feeds = [feeds_for(model, N=n, M=m) for n, m in ((1, 1), (4, 1), (5, 1), (40, 40))]
    assert [was_cached(model, each, model) for each in all_feeds] == [True, False, True, True]
    assert sorted(entries("weights")) == sorted(weights)


def test_an_entry_serves_shapes_that_depend_on_values():
    counts = 20, 20, 23, 1, 0, 1, 0, 22  # with no row, a run misses the cache half way
    cached = [was_cached(SELECTING, selecting(count), SELECTING) for count in counts]
    assert cached == [False, True, True, True, False, True, True, True]


def test_executables_of_a_graph_that_was_optimized_otherwise_are_not_mixed_in(monkeypatch):
    was_cached(SELECTING, selecting(20), SELECTING)
    with monkeypatch.context() as patch:
        patch.setattr(building, "narrow_products", lambda graph, tile: replace(graph, origins={}))
        was_cached(SELECTING, selecting(0), SELECTING)
    assert [was_cached(SELECTING, selecting(count), SELECTING) for count in (0, 20)] == [True, False]


def test_branches_and_loops_are_cached_as_they_are_taken():
    model = parse(
        """g (float[N,64] x, bool p, int64 n) => (float[N,64] y, float[T,N,64] all) {
            y, all = Loop(n, go, x) <
              body = b (int64 i, bool c, float[N,64] h) => (bool d, float[N,64] k, float[N,64] r) {
                d = Identity(c)  r = Tanh(h)
                k = If(p) <then_branch = t () => (float[N,64] a) { a = MatMul(r, w) },
                           else_branch = e () => (float[N,64] z) { z = Identity(h) }> }> }""",
        w=normal(64, 64) / 8,
        go=True,
    )
    all_feeds = [
        FEEDS | {"p": np.array(p), "n": np.array(n)} for p, n in ((False, 2), (False, 3), (True, 2), (True, 4))
    ]
    assert [was_cached(model, each, model) for each in all_feeds] == [False, True, False, True]
    for _ in range(2):
        assert (loaded := fw.load(model)).run(None, all_feeds[0] | {"n": np.array(0)})[1].shape == (0, 0, 64)
    assert not loaded.cache_info().traces


@pytest.mark.parametrize("seed", ["", "<seed=1.0>"])
def test_noise_is_drawn_as_without_the_cache(seed):
    model = parse(f"g (float[N] x) => (float[N] y) {{ r = RandomNormalLike{seed}(x)  y = Add(r, x) }}")

    def draws(loaded):
        return [loaded.run(None, {"x": np.zeros(n, "f")})[0][0] for n in (20, 20, 1)]

    first = draws(fw.load(model))
    disk_cache.clear(disk_cache.folder())
    fw.load(model).run(None, {"x": np.zeros(20, "f")})
    second = draws(fw.load(model))
    assert first == second if seed else len({*first, *second}) == 6


@pytest.mark.parametrize("is_external", [False, True])
def test_a_changed_weight_is_seen_though_the_size_and_the_time_are_the_same(is_external, tmp_path):
    for model in LAYER, with_last_weight_changed(LAYER):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(copy.deepcopy(model), path := tmp_path / "m.onnx", save_as_external_data=is_external, location="data")
        for each in path, *[tmp_path / "data"] * is_external:
            os.utime(each, (0, 0))
        assert [was_cached(path, like=model) for _ in range(2)] == [False, True]


def test_a_changed_node_is_seen():
    (other := copy.deepcopy(LAYER)).graph.node[1].op_type = "Sub"
    assert not was_cached(LAYER) and not was_cached(other, like=other)


def test_the_source_may_change_after_the_load(each_place_for_copies, tmp_path):
    onnx.save(proto := copy.deepcopy(LAYER), path := tmp_path / "model.onnx")
    assert not was_cached(path) and not was_cached(proto) and entries("model")
    from_file, from_proto = fw.load(path), fw.load(proto)
    proto.graph.initializer[0].raw_data = bytes(64 * 64 * 4)
    onnx.save(proto, path)
    for loaded in from_file, from_proto:
        assert_close(loaded.run(None, NO_ROWS), run(LAYER, NO_ROWS))
        assert loaded.cache_info().traces
        disk_cache.clear(disk_cache.folder())


def test_a_file_that_changes_behind_its_time_is_not_cached_as_the_old_one(tmp_path):
    onnx.save(OVERRIDABLE, path := tmp_path / "model.onnx")
    os.utime(path, (0, 0))
    loaded = fw.load(path)
    onnx.save(with_last_weight_changed(OVERRIDABLE), path)
    os.utime(path, (0, 0))
    with pytest.raises(fw.ModelError, match="has changed"):
        loaded.run(None, OVERRIDING)
    assert not was_cached(OVERRIDABLE, OVERRIDING, OVERRIDABLE)


def test_bytes_have_the_entry_of_their_file(tmp_path):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    assert not was_cached(path) and was_cached(path.read_bytes())


def test_files_that_differ_only_in_the_middle_have_entries_of_their_own(tmp_path):
    weights = normal(300, 300)
    for _ in range(2):
        model = parse("g (float[N,300] x) => (float[N,300] y) { y = MatMul(x, w) }", w=weights)
        onnx.save(model, path := tmp_path / "model.onnx")
        assert [was_cached(path, feeds_for(model), model) for _ in range(2)] == [False, True]
        weights[150, 150] += 100


def test_external_data_may_go_after_a_warm_load(tmp_path):
    onnx.save(copy.deepcopy(LAYER), path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    was_cached(path)
    loaded = fw.load(path)
    (tmp_path / "data").unlink()
    with pytest.raises(fw.ModelError, match="'data' is missing"):
        fw.load(path)
    path.unlink()
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_close(each.run(None, NO_ROWS) + each.run(None, FEEDS), run(LAYER, NO_ROWS) + run(LAYER, FEEDS))


def test_a_small_model_holds_no_file_open(tmp_path, monkeypatch):
    onnx.save(LAYER, path := tmp_path / "model.onnx")
    was_cached(path), was_cached(LAYER)
    monkeypatch.delattr(tempfile, "TemporaryFile")
    assert was_cached(path) and was_cached(LAYER)


def test_an_edit_to_a_loaded_message_reaches_no_run_pickle_or_entry(each_place_for_copies):
    loaded = fw.load(proto := copy.deepcopy(OVERRIDABLE))
    proto.graph.initializer[0].raw_data = bytes(64 * 64 * 4)
    for each in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_close(each.run(None, OVERRIDING), run(OVERRIDABLE, OVERRIDING))
    was_cached(OVERRIDABLE, OVERRIDING, OVERRIDABLE)


@pytest.mark.parametrize("kind", ["model", "run", "weights", "stage", "module"])
def test_what_is_damaged_is_made_again(kind):
    was_cached(LAYER)
    for path in entries(kind):
        with open(path, "r+b") as file:
            data = file.read()
            file.seek(len(data) - 1)
            file.write(bytes([data[-1] ^ 0x40]))
    assert not was_cached(LAYER)
    assert entries(kind) and was_cached(LAYER)


def test_indices_are_still_checked_and_results_are_the_callers_own():
    model = parse(
        """g (int64[N] ids) => (float[N,64] y, int64[N] same, float[64] bias, int64[2] size) {
            rows = Gather(table, ids)  y = Add(rows, b)  same = Identity(ids)  bias = Identity(b)  size = Shape(y) }""",
        table=(50, 64),
        b=(64,),
    )
    feeds = {"ids": np.array([1, 0, 49, 0, -3, 0])[::2]}
    was_cached(model, feeds, model)
    loaded = fw.load(model)
    with pytest.raises(fw.InputError, match=r"the index 50 in the input 'ids'.*from -50 to 49"):
        loaded.run(None, {"ids": np.array([1, 50, 2])})
    for each in loaded.run(None, feeds):
        each[...] = 0
    assert_close(loaded.run(None, feeds), run(model, feeds))
    assert feeds["ids"][0] == 1 and loaded.cache_info() == (2, 0, 0)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[6] x, int64[2] n) => (float[A,B] y) { r = Reshape(x, n)  y = Softmax(r) }",
        "g (float[6] x, int64[2] n) => (int64[1,A] y) { r = Sub(n, two)  y = NonZero(r) }",
    ],
)
def test_a_run_follows_the_values_that_it_depends_on(text):
    model = parse(text, two=2)
    was_cached(model, {"x": normal(6), "n": np.array([2, 3])}, model)
    assert all(was_cached(model, {"x": normal(6), "n": np.array(n)}, model) for n in ([2, 3], [3, 2]))


def test_text_that_is_cached_is_the_callers_own():
    model = parse(
        "g (float[N] x) => (float[N] y, string[2] same) { y = Neg(x)  same = Identity(words) }", words=["a", "b"]
    )
    fw.load(model).run(None, feeds := feeds_for(model))
    (loaded := fw.load(model)).run(None, feeds)[1][0] = "c"
    assert loaded.run(None, feeds)[1].tolist() == ["a", "b"] and not loaded.cache_info().traces


def test_an_initializer_that_is_fed_has_its_own_entry():
    all_feeds = FEEDS, OVERRIDING, FEEDS | {"b": normal(64, seed=2)}, FEEDS
    assert [was_cached(OVERRIDABLE, each, OVERRIDABLE) for each in all_feeds] == [False, False, True, True]


def test_load_reports_unsupported_ops_whatever_ran_before():
    model = parse("g (float[N] x) => (float[N] y) { y = my.Flip(x) }", domains=["my"])
    fw.load(model, custom_ops={"my::Flip": np.flip}).run(None, feeds_for(model))
    with pytest.raises(fw.UnsupportedError, match="my::Flip"):
        fw.load(model)


def test_a_cached_model_explains_pickles_and_is_built_once(monkeypatch):
    was_cached(LAYER)
    assert fw.load(LAYER).explain(FEEDS).kernels
    assert_close(pickle.loads(pickle.dumps(fw.load(LAYER))).run(None, FEEDS), run(LAYER, FEEDS))
    built, build, loaded = [], building.build, fw.load(LAYER)
    monkeypatch.setattr(building, "build", lambda *arguments: built.append(1) or build(*arguments))
    all_feeds = [FEEDS, NO_ROWS] * 4
    with ThreadPoolExecutor(8) as pool:
        for feeds, results in zip(all_feeds, pool.map(loaded.run, [None] * 8, all_feeds), strict=True):
            assert_close(results, run(LAYER, feeds))
    assert len(built) == 1


def test_entries_are_for_one_processor(monkeypatch):
    was_cached(LAYER)
    monkeypatch.setattr("fusewright.targets.cpu.codegen.machine.identity", lambda target: "another")
    assert not was_cached(LAYER)


def test_weights_that_would_crowd_out_the_rest_are_not_kept(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_MB", "1")
    model = parse("g (float[N,400] x) => (float[N,400] y) { y = MatMul(x, w) }", w=(400, 400))
    assert not was_cached(model, feeds_for(model), model) and not entries("weights")


def test_large_weights_are_packed_and_written_on_threads(monkeypatch):
    monkeypatch.setattr("fusewright.frontends.onnx.session.weights.allowed_here", lambda: 3)
    monkeypatch.setattr("fusewright.frontends.onnx.session.cache.allowed_here", lambda: 3)
    text = "g (float[N,1500] x) => (float[N,1500] y) { m = MatMul(x, a)  n = MatMul(m, b)  y = MatMul(n, a) }"
    model, threads = parse(text, a=(1500, 1500), b=(1500, 1500)), threading.active_count()
    assert [was_cached(model, feeds_for(model), model) for _ in range(2)] == [False, True]
    assert len(entries("weights")) == 2 and threading.active_count() == threads


def test_debugging_shows_the_compiler_at_work(monkeypatch, capsys):
    was_cached(LAYER)
    monkeypatch.setenv("FUSEWRIGHT_DEBUG", "1")
    assert not was_cached(LAYER) and "--- loops" in capsys.readouterr().err


def test_a_loop_of_no_iterations_keeps_the_shape_of_its_rows():
    model = parse(
        """g (float[3] x) => (float[3] y, float[] rows) {
            y, rows = Loop(none, "", x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] e, float[] row) {
                d = Identity(c)  e = Add(a, a)  row = Neg(a) }> }""",
        none=0,
    )
    assert [was_cached(model, {"x": normal(3)}, model) for _ in range(2)] == [False, True]


def test_a_repeated_run_may_reach_a_body_that_the_entry_lacks():
    model = parse(
        """g (float[N] x, int64 n) => (float[K] y) {
            r = Relu(x)
            y = Loop(n, "", r) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
                d = Identity(c)  u = Unique(s)  t = Concat<axis=0>(u, s) }> }"""
    )
    never, twice = ({"x": np.float32([3, -1, 2]), "n": np.array(count)} for count in (0, 2))
    assert not was_cached(model, never, model)
    loaded = fw.load(model)
    for feeds in never, never, never, twice:
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert was_cached(model, twice, model)
