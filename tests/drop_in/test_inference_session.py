"""One program, run on ONNX Runtime and on `fusewright.onnxruntime`, must see the same."""

import copy
import json
import pickle
import queue
import threading
import time

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, normal, parse, run, runtime
from processes import run_python

import fusewright as fw
import fusewright.onnxruntime as ours
from fusewright.support.threads import allowed_here, pool_size

MODEL = parse("g (float[n,3] x) => (float[n,2] y, float[n,3] z) { y = MatMul(x, w)  z = Neg(x) }", w=(3, 2))
MODEL.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
BYTES, X, W = MODEL.SerializeToString(), normal(5, 3), normal(3, 2, seed=100)
CPU = "CPUExecutionProvider"
ERRORS = ours.capi.onnxruntime_pybind11_state


@pytest.fixture(params=["ours", "theirs"])
def ort(request):
    """A test that passes on theirs expects the right thing."""
    return ours if request.param == "ours" else runtime()


def options_of(ort, **settings):
    options = ort.SessionOptions()
    for name, value in ({"log_severity_level": 4} | settings).items():
        setattr(options, name, value)
    return options


def test_a_subclass_with_every_argument(ort, tmp_path):
    class Counting(ort.InferenceSession):
        runs = 0

        def run(self, *arguments):
            self.runs += 1
            return super().run(*arguments)

    onnx.save(MODEL, path := tmp_path / "m.onnx")
    options = options_of(ort, enable_mem_pattern=False, execution_mode=ort.ExecutionMode.ORT_PARALLEL)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = Counting(
        path_or_bytes=path, sess_options=options, providers=[CPU], provider_options=[{}], disabled_optimizers=["X"]
    )
    assert_close(session.run(["z", "y"], {"x": X}), [-X, X @ W])
    assert (session.runs, session._model_path, session._model_bytes) == (1, str(path), None)
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    kept = session.get_session_options()
    assert not kept.enable_mem_pattern and kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert isinstance(session.get_inputs()[0], ort.NodeArg) and isinstance(session.get_modelmeta(), ort.ModelMetadata)
    session.get_inputs()[0].shape[0] = 1
    assert session.get_inputs()[0].shape == ["n", 3] and session.end_profiling() == ""
    with pytest.raises(RuntimeError):
        kept.get_session_config_entry("absent")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_defaults_and_enums_are_theirs():
    theirs = runtime()
    for name in ours.__all__:
        own, other = getattr(ours, name), getattr(theirs, name)
        if hasattr(own, "__members__"):
            assert own.__members__ == {key: int(each) for key, each in other.__members__.items()}
    for own, other in (ours.SessionOptions(), theirs.SessionOptions()), (ours.RunOptions(), theirs.RunOptions()):
        settings = [name for name in dir(other) if name[0] != "_" and not callable(getattr(other, name))]
        assert [str(getattr(own, name)) for name in settings] == [str(getattr(other, name)) for name in settings]


def test_an_unavailable_provider_leaves_the_cpu(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(BYTES, providers=[("CUDAExecutionProvider", {"device_id": 0})])
    assert session.get_providers() == [CPU] and CPU in ort.get_available_providers()
    session.set_providers([CPU], [{}])
    assert_close(session.run(["z"], {"x": X}), [-X])


def test_the_exceptions_that_clients_catch(ort, tmp_path):
    errors, session = ort.capi.onnxruntime_pybind11_state, ort.InferenceSession(BYTES, options_of(ort))
    with pytest.raises(errors.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf) as raised:
        ort.InferenceSession(b"no model")
    assert not isinstance(raised.value, errors.NoSuchFile)
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": X.astype(float)})
    with pytest.raises(errors.InvalidArgument):
        session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X.astype(float))})
    with pytest.raises(ValueError, match="missing"):
        session.run(None, {})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint16", "int64", "bool"])
def test_a_value_describes_itself_as_theirs_does(dtype):
    def described(ort, array):
        x = ort.OrtValue.ortvalue_from_numpy(array)
        made = ort.OrtValue.ortvalue_from_shape_and_type([2, 0], x.element_type())
        kinds = x.is_tensor(), x.has_value(), x.is_tensor_sequence(), x.is_sparse_tensor(), x.device_name()
        return (
            x.shape(),
            x.data_type(),
            x.element_type(),
            x.data_ptr(),
            x.tensor_size_in_bytes(),
            kinds,
            made.data_type(),
        )

    array = X.astype(dtype)
    assert described(ours, array) == described(runtime(), array)


def test_values_share_memory_and_can_be_fed(ort):
    session, array = ort.InferenceSession(BYTES), X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    value.update_inplace(2 * X)
    assert_close([array, np.from_dlpack(value), ort.OrtValue.from_dlpack(array).numpy()], [2 * X] * 3)
    assert_close(session.run(["z"], {"x": value}), [-2 * X])
    assert_close([each.numpy() for each in session.run_with_ort_values(None, {"x": value})], [2 * X @ W, -2 * X])
    with pytest.raises(RuntimeError):
        value.update_inplace(X[1:])


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_bound_memory_is_read_and_written_on_each_run(ort, rows):
    session, x, y = ort.InferenceSession(BYTES, options_of(ort)), X.copy(), np.zeros((6, 2), "f")
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, (rows, 3), x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, (rows, 2), y.ctypes.data)
    for _ in range(2):
        x *= 2
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [-x[:rows], x[:rows] @ W])
        assert_close([y[:rows], binding.get_outputs()[0].numpy()], [x[:rows] @ W, -x[:rows]])
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(y))
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not y[rows:].any()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("absent", x)


def test_an_output_may_be_bound_over_an_input():
    session, value = ours.InferenceSession(BYTES), ours.OrtValue.ortvalue_from_numpy(X.copy())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("z", value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), [-X, X @ W])


def test_a_callback_gets_the_outputs_or_the_fault(ort):
    session, calls = ort.InferenceSession(BYTES, options_of(ort, intra_op_num_threads=2)), queue.Queue()
    for feed in X, X.astype(float):
        session.run_async(["z"], {"x": feed}, lambda *given: calls.put((threading.get_ident(), *given)), "mine")
        thread, outputs, data, fault = calls.get(timeout=60)
        assert thread != threading.get_ident() and data == "mine" and bool(fault) == (feed is not X)
        assert_close(outputs, [] if fault else [-X])


@pytest.mark.parametrize(("kind", "name"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_a_free_extent_is_fixed(ort, kind, name):
    options = options_of(ort)
    getattr(options, f"add_free_dimension_override_by_{kind}")(name, 5)
    session = ort.InferenceSession(BYTES, options)
    assert [each.shape for each in (*session.get_inputs(), *session.get_outputs())] == [[5, 3], [5, 2], [5, 3]]
    assert_close(session.run(["y"], {"x": X}), [X @ W])
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument):
        session.run(None, {"x": X[1:]})


@pytest.mark.parametrize("way", ["shared", "external", "file in memory", "folder"])
def test_weights_from_the_options(ort, way, tmp_path):
    other, options = W + 1, options_of(ort)
    value, path = ort.OrtValue.ortvalue_from_numpy(other), tmp_path / "m.onnx"
    onnx.save(copy.deepcopy(MODEL), path, save_as_external_data=way != "shared", location="w.bin", size_threshold=0)
    (tmp_path / "w.bin").write_bytes(other.tobytes())
    if way == "shared":
        options.add_initializer("w", value)
        options.add_initializer("of_another_model", value)
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [other], [other.nbytes])
    else:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_close(ort.InferenceSession(path.read_bytes(), options).run(["y"], {"x": X}), [X @ other])


@pytest.mark.parametrize(("name", "array"), [("w", W.T), ("w", W.astype(float)), ("absent", W)])
def test_weights_that_do_not_fit_are_refused(name, array):
    options = ours.SessionOptions()
    options.add_external_initializers([name], [ours.OrtValue.ortvalue_from_numpy(array)])
    with pytest.raises(fw.ModelError, match=repr(name)):
        ours.InferenceSession(BYTES, options)


def test_the_optimized_model_and_the_profile_are_written(ort, tmp_path):
    model = parse("g (float[n,3] x) => (float[n,2] y) { v = Neg(w)  y = MatMul(x, v) }", w=(3, 2))
    saved, prefix = str(tmp_path / "optimized.onnx"), str(tmp_path / "profile")
    options = options_of(ort, optimized_model_filepath=saved, enable_profiling=True, profile_file_prefix=prefix)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert [each.op_type for each in onnx.load(saved).graph.node] == ["MatMul"]
    for _ in range(2):
        assert_close(session.run(None, {"x": X}), run(saved, {"x": X}))
    with open(path := session.end_profiling()) as file:
        assert path.startswith(prefix) and [each["name"] for each in json.load(file)].count("model_run") == 2


def test_what_cannot_be_honoured_raises(ort):
    options = ort.SessionOptions()
    with pytest.raises(fw.UnsupportedError, match="only the ONNX format"):
        options.add_session_config_entry("session.load_model_format", "ORT")
        fw.load(BYTES, options)
    with pytest.raises(fw.UnsupportedError, match="custom_ops"):
        ours.SessionOptions().register_custom_ops_library("ops.so")
    with pytest.raises(fw.UnsupportedError, match="host's memory"):
        ours.OrtValue.ortvalue_from_numpy(X, "cuda")
    with pytest.raises(TypeError, match="SessionOptions"):
        fw.load(BYTES, object())
    with pytest.raises(TypeError, match="RunOptions"):
        fw.load(BYTES).run(None, {"x": X}, object())


def test_a_seed_repeats_the_draws(monkeypatch):
    def drawn(seed):
        ours.set_seed(seed)
        return fw.load(model).run(None, {"x": X})[0].tolist()

    monkeypatch.setattr("fusewright.support.seeds._source", None)
    model = parse("g (float[n,3] x) => (float[n,3] y) { y = RandomNormalLike(x) }")
    assert drawn(1) == drawn(1) != drawn(2)


def threads_allowed(x):
    return np.array(allowed_here())


PROBE = parse("g (float[n,3] x) => (int64 y) { y = my.Probe(x) }", domains=["my"])


@pytest.mark.skipif(pool_size() < 2, reason="there is no limit to lower")
def test_a_limit_on_threads_holds_for_its_session_alone(ort):
    """`fw.load` takes the options of either."""
    sessions = [
        fw.load(PROBE, options_of(ort, intra_op_num_threads=threads), custom_ops={"my::Probe": threads_allowed})
        for threads in (1, 0, 1000)
    ]
    assert type(sessions[0]) is ours.InferenceSession
    for options in None, ort.RunOptions():
        assert [each.run(None, {"x": X}, options)[0] for each in sessions] == [1, pool_size(), pool_size()]
    assert pickle.loads(pickle.dumps(sessions[0])).run(None, {"x": X})[0] == 1


def test_one_thread_starts_no_other_even_to_compile(cache_folder):
    source = """
import threading, traceback, onnx, fusewright.onnxruntime as ort
model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 18]>'
    'g (float[n,1024] x) => (float[n,1024] y) { a = MatMul(x, u) b = Softmax(a) c = MatMul(b, v) y = Tanh(c) }')
model.graph.initializer.extend(onnx.numpy_helper.from_array(np.full((1024, 1024), ord(x), "f"), x) for x in "uv")
threading.Thread.start = lambda thread: print(*traceback.format_stack())
before = len(os.listdir("/proc/self/task")) if os.path.isdir("/proc") else None
ort.InferenceSession(model, ort.SessionOptions(intra_op_num_threads=1)).run(None, {"x": np.ones((64, 1024), "f")})
assert before is None or len(os.listdir("/proc/self/task")) <= before + 1  # the allocator's sweeper, which sleeps
"""
    assert run_python(source, FUSEWRIGHT_NUM_THREADS="4") == ""


LOOPS = {
    "native": """g (int64 n, float[m] x) => (float[m] y) { y = Loop(n, "", x) <
        body = b (int64 i, bool c, float[m] s) => (bool d, float[m] t) { d = Identity(c)  t = Cos(s) }> }""",
    "steered from Python": """g (int64 n, float[m] x) => (float[m] y) <string word = {"a"}> {
        y, same = Loop(n, "", x, word) <body = b (int64 i, bool c, float[m] s, string u)
            => (bool d, float[m] t, string v) { d = Identity(c)  v = Identity(u)  t = Cos(s) }> }""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_another_thread_terminates_a_long_run(ort, loop):
    """The run options are those of either."""
    model, options, x = parse(LOOPS[loop]), ort.RunOptions(), normal(1000)
    session, short = fw.load(model), {"n": np.array(3), "x": x}
    session.run(None, short, options)
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    started = time.monotonic()
    with pytest.raises(ERRORS.Fail, match="terminate"):
        session.run(None, {"n": np.array(10**8), "x": x}, options)
    assert time.monotonic() - started < 10
    with pytest.raises(ERRORS.Fail, match="terminate"):
        session.run(None, short, options)
    assert_close(session.run(None, short), [np.cos(np.cos(np.cos(x)))])


class Labelled(ours.InferenceSession):
    def __init__(self, label):
        super().__init__(BYTES)
        self.label = label


def test_options_edit_a_model_that_a_download_cache_links_to(ort, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    onnx.save(copy.deepcopy(MODEL), blobs / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in "m.onnx", "w.bin":
        (snapshot / name).symlink_to(blobs / name)
    (options := ort.SessionOptions()).add_free_dimension_override_by_name("other", 3)
    assert_close(ort.InferenceSession(snapshot / "m.onnx", options).run(None, {"x": X}), run(MODEL, {"x": X}))


def test_outputs_may_be_hashed_and_named_by_an_iterator(ort):
    session = ort.InferenceSession(MODEL.SerializeToString())
    for _ in range(3):
        names = (each.name for each in dict.fromkeys(session.get_outputs()))
        assert_close(session.run(names, {"x": X}), run(MODEL, {"x": X}))


def test_a_subclass_pickles_with_its_attributes():
    got = pickle.loads(pickle.dumps(Labelled("first")))
    assert (type(got), got.label, got.get_providers()) == (Labelled, "first", [CPU])
    assert_close(got.run(["y"], {"x": X}), [X @ W])


def test_a_pickle_under_the_former_name_of_the_class():
    state = pickle.dumps(fw.load(BYTES)._engine.arguments(), 2)[2:-1]
    got = pickle.loads(b"\x80\x02cfusewright.pickling\nSession\n)\x81" + state + b"b.")
    assert type(got) is ours.InferenceSession and got.get_providers() == [CPU]
    assert_close(got.run(["y"], {"x": X}, ours.RunOptions()), [X @ W])
