"""`fusewright run`, `bench` and `explain`."""

import itertools
import json
import os
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, feeds_for, normal, parse, run, runtime
from other_processors import WITH_BFLOAT16, pretend

import fusewright as fw
from fusewright.cli import main
from fusewright.frontends.onnx.session.reporting import Profiler
from fusewright.onnxruntime.session import InferenceSession, run_watched

MODEL = parse(
    """g (float[N,32] x, float[N,32] z) => (float[N,32] y, int64[2,?] where) {
        [first] a = MatMul(x, u)  [first_relu] b = Relu(a)
        [second] c = MatMul(b, w)  [second_relu] d = Relu(c)
        [find] where = NonZero(d)
        [wave] y = Sin(z)
    }""",
    u=(32, 32),
    w=(32, 32),
)
FEEDS = feeds_for(MODEL, N=5)
HOSTILE = "\x1b[2J[bold]\nx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "m.onnx")
    np.savez("in.npz", **FEEDS)
    np.save("x.npy", FEEDS["x"])
    np.save("z.npy", FEEDS["z"])


def command(*arguments):
    try:
        return main(arguments)
    except SystemExit as exit:
        return exit.code


def reported(capsys, *arguments):
    assert command(*arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def written(path="out.npz"):
    with np.load(path) as archive:
        return dict(archive)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def negations(input_name, *output_names):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    graph, (output,) = model.graph, model.graph.output
    graph.input[0].name = input_name
    del graph.node[:], graph.output[:]
    for name in output_names:
        graph.node.append(onnx.helper.make_node("Neg", [input_name], [name], name))
        graph.output.add(name=name, type=output.type)
    return model


@pytest.mark.parametrize(
    "inputs", ["--inputs in.npz", "--input x=x.npy --input z=z.npy", "--inputs in.npz --input z=z.npy"]
)
def test_run_writes_each_output_by_name(inputs):
    assert command("run", "m.onnx", *inputs.split(), "--output", "out.npz") == 0
    assert list(written()) == ["y", "where"]
    assert_close(written().values(), run(MODEL, FEEDS))


@pytest.mark.parametrize("given", ["a=b=v=1.npy", "v=1.npy"])
def test_run_takes_any_name(given):
    names = "file", "allow_pickle", "/layer.0/out:0", "größe", HOSTILE
    onnx.save(negations("a=b", *names), "m.onnx")
    np.save("v=1.npy", normal(3))
    assert command("run", "m.onnx", "--input", given, "--output", "out") == 0
    assert tuple(written("out")) == names
    assert_close(written("out").values(), [-normal(3)] * len(names))


def test_run_writes_strings_and_sequences_without_pickles():
    text = (
        "g (string[2] x, float[2] z) => (string[2] y, seq(float[2]) s) { y = Identity(x) s = SequenceConstruct(z, z) }"
    )
    onnx.save(parse(text), "m.onnx")
    np.savez("in.npz", x=["a", "bc"], z=normal(2))
    assert command("run", "m.onnx", "--inputs", "in.npz", "--output", "out.npz") == 0
    lists = {name: each.tolist() for name, each in written().items()}
    assert lists == {"y": ["a", "bc"], "s/0": normal(2).tolist(), "s/1": normal(2).tolist()}


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("run m.onnx --input x=x.npy --output out.npz", "the input 'z' is missing", 1),
        ("run m.onnx --inputs in.npz --input xx=x.npy --output out.npz", "did you mean 'x'?", 1),
        ("run m.onnx --input x.npy --output out.npz", "needs the name of its input", 1),
        ("run m.onnx --input x=in.npz --output out.npz", "give it with --inputs", 1),
        ("run m.onnx --inputs none.npz --output out.npz", "cannot read none.npz", 1),
        ("run m.onnx --inputs m.onnx --output out.npz", "m.onnx is not an .npz", 1),
        ("run m.onnx --inputs in.npz --output m.onnx", "it holds the model", 1),
        ("run m.onnx --inputs in.npz --output .", "it is a folder", 1),
        ("run m.onnx --output y.npy", "it holds one output, and the model has 'y', 'where'", 1),
        ("run m.onnx --output y.pb", "it holds one output", 1),
        ("run m.onnx --inputs .", "has no input_0.pb", 1),
        ("run in.npz --inputs in.npz", "in.npz", 1),
        ("run --inputs in.npz", "MODEL is needed", 2),
        ("bench m.onnx --precision half", "invalid choice: 'half'", 2),
        ("bench m.onnx --runs 0", "not a whole number above zero", 2),
        ("bench m.onnx --input-shape x:3,31", "the input 'x' has the shape [3, 31]", 1),
        ("bench m.onnx --input-shape x:100000000,32", "too large", 1),
        ("explain m.onnx --input-shape w:3", "no input named 'w'", 1),
        ("explain m.onnx --input-shape x:1;2", "is not a shape", 2),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(capsys, arguments, message, status):
    Path("out.npz").write_bytes(b"what was there")
    before = files()
    assert command(*arguments.split()) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert files() == before


def test_a_full_disk_leaves_the_old_output(monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    Path("out.npz").write_bytes(b"what was there")
    before = files()
    assert command("run", "m.onnx", "--inputs", "in.npz", "--output", "out.npz") == 1
    assert "cannot write out.npz: No space" in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("arguments", ["run --input v.npy", "bench --runs 1", "explain"])
def test_names_stay_text(capsys, arguments):
    model = negations(f"in{HOSTILE}", HOSTILE)
    model.graph.name = HOSTILE
    onnx.save(model, "m.onnx")
    np.save("v.npy", normal(3))
    assert command(*arguments.split(), "m.onnx") == 0
    shown = capsys.readouterr().out
    assert r"\x1b[2J[bold]\nx" in shown and "\x1b" not in shown and "\nx" not in shown


def test_bench_sums_like_kernels_and_shows_what_numpy_runs(capsys):
    runtime()
    summary = reported(capsys, "bench", "--input-shape", "x:7,32", "m.onnx", "--runs", "3", "--against", "onnxruntime")
    assert summary["inputs"] == {"x": [7, 32], "z": [7, 32]}
    assert summary["latency_ms"]["runs"] == summary["against"]["latency_ms"]["runs"] == 3
    steps = {" ".join(each["ops"]): each for each in summary["steps"]}
    layers = steps["MatMul Relu"]
    assert (layers["calls"], layers["shape"], layers["runs_in"]) == (2, [7, 32], "kernel")
    assert layers["nodes"] == ["first", "first_relu", "second", "second_relu"]
    assert layers["gflops"] * layers["ms"] * 1e6 == pytest.approx(2 * 2 * 7 * 32 * 32)
    assert steps["Sin"]["gb_per_s"] * steps["Sin"]["ms"] * 1e6 == pytest.approx(2 * 7 * 32 * 4)
    assert (steps["NonZero"]["runs_in"], steps["NonZero"]["nodes"]) == ("numpy", ["find"])


def test_bench_reports_the_error_of_its_precision(capsys, monkeypatch):
    pretend(monkeypatch, WITH_BFLOAT16)
    text = "g (float[N,32] x, float[N,32] z) => (y, v, k) { y = MatMul(x, w) v = Neg(z) k = Shape(x) }"
    onnx.save(model := parse(text, w=(32, 20)), "m.onnx")
    arguments = "bench", "m.onnx", "--inputs", "in.npz", "--runs", "1", "--precision", "bfloat16"
    errors, want = reported(capsys, *arguments)["errors"], run(model, FEEDS)[0]
    error = fw.load(model, precision="bfloat16").run(None, FEEDS)[0] - want
    assert errors["y"]["largest"] == pytest.approx(abs(error).max(), 0.01) and errors["y"]["changed"] > 0.9
    assert errors["y"]["relative"] == pytest.approx(np.linalg.norm(error) / np.linalg.norm(want), 0.01)
    assert (errors["v"], errors["k"]) == ({"changed": 0, "largest": 0, "relative": 0}, {"changed": 0})
    assert command(*arguments) == 0 and f"{errors['y']['relative']:.2g}\n" in capsys.readouterr().out


PAIRED = parse(
    "g (float[N,L] x, float[N,L] z, float[N,K,2] w) => (float[N,L] y, float[N,K,2] v) { y = Add(x, z) v = Neg(w) }"
)


@pytest.mark.parametrize("shapes", [["x:1..4,8..40/8"], ["x:1..4,8..40/8", "z:1..4,8..40/8"]])
def test_bench_draws_one_extent_for_each_name_and_run(capsys, monkeypatch, shapes):
    onnx.save(PAIRED, "m.onnx")
    seen, plain = [], InferenceSession.run
    monkeypatch.setattr(InferenceSession, "run", lambda *given: seen.append(given[2]) or plain(*given))
    summary = reported(capsys, "bench", "m.onnx", "--runs", "60", "--input-shape", *shapes)
    timed = seen[-60:]
    assert all(each["x"].shape == each["z"].shape and len(each["w"]) == len(each["x"]) for each in timed)
    assert {each["x"].shape[1] for each in timed} == {8, 16, 24, 32, 40}
    assert len({each["w"].shape[1] for each in timed}) == 1
    varied = summary["varied"]
    assert varied["sizes"] == len({each["x"].shape for each in timed}) > 10
    assert (varied["smallest"]["z"], varied["largest"]["z"]) == ([1, 8], [4, 40])


def test_bench_gives_the_rival_as_many_varied_runs(capsys):
    runtime()
    assert command("bench", "m.onnx", "--input-shape", "x:2..9,32", "--against", "onnxruntime") == 0
    shown = capsys.readouterr().out
    own, rival = (line.split()[-7] for line in shown.splitlines()[-3:-1])
    assert own == rival and "8 sizes" in shown and "x[2..9,32] z[2..9,32]" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("bench --input-shape x:9..2,32", 2, "is not a range"),
        ("bench --input-shape x:2..9/0,32", 2, "is not a range"),
        ("bench --input-shape x:2,16..32", 1, "has a fixed extent"),
        ("bench --input-shape x:2..9,32 --input x=x.npy", 1, "cannot vary"),
        ("explain --input-shape x:2..9,32", 2, "is not a shape"),
    ],
)
def test_a_range_that_cannot_be_drawn_from(capsys, arguments, status, message):
    name, *options = arguments.split()
    assert command(name, "m.onnx", *options) == status and message in capsys.readouterr().err


def test_bench_lists_the_dearest_and_sums_the_rest(capsys):
    runtime()
    assert command("bench", "m.onnx", "--runs", "1", "--top", "2", "--against", "onnxruntime") == 0
    shown = capsys.readouterr().out
    assert all(each in shown for each in ("GFLOP/s", "those not listed", "all in NumPy", "p99", "times as fast"))


LOOP = parse(  # the string keeps it steered from Python
    """g (float[4,2] table, int64[N] ids) => (float[N,2] y) <int64 n = {3}, bool yes = {1}, string word = {"a"}> {
        start = Gather(table, ids)
        y, same = Loop(n, yes, start, word) <
          body = b (int64 i, bool c, float[N,2] s, string u) => (bool d, float[N,2] t, string v) {
            d = Identity(c)  v = Identity(u)  [turn] t = Sin(s)
        }>
    }"""
)
LOOP_FEEDS = {"table": normal(4, 2), "ids": np.array([3, 0, -1])}


def test_kernels_run_one_at_a_time_give_the_same_answers_and_errors():
    model = fw.load(LOOP)
    assert_close(run_watched(model, Profiler(), LOOP_FEEDS), run(LOOP, LOOP_FEEDS))
    with pytest.raises(fw.InputError, match="the index 4"):
        run_watched(model, Profiler(), LOOP_FEEDS | {"ids": np.array([3, 4, 0])})


def test_a_loop_is_not_charged_for_its_body(monkeypatch):
    """The clock moves on by one each time that it is read."""
    model, profiler = fw.load(LOOP), Profiler()
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    run_watched(model, profiler, LOOP_FEEDS)
    profiler.end_run()
    costs = {each.work.ops: (each.calls, each.seconds) for each in profiler.costs()}
    assert (costs["Sin",], costs["Loop",]) == ((3, 3), (1, 4))


def test_explain_names_the_nodes_and_marks_numpy(capsys):
    assert command("explain", "m.onnx", "--input", "x=x.npy") == 0
    shown = capsys.readouterr().out
    assert "z[5,32]" in shown and "(second, second_relu)" in shown and "NumPy runs NonZero (find)" in shown
    assert reported(capsys, "explain", "m.onnx")["calls"] == [
        {"op": "NonZero", "line": {"name": "find", "op": "NonZero"}, "runs": 1}
    ]


def test_explain_counts_the_turns_of_a_loop():
    report = fw.load(LOOP).explain(LOOP_FEEDS)
    assert [(each.ops, each.runs) for each in report.kernels][-1] == (["Sin"], 3)
    assert [each.op for each in report.calls] == ["Loop"]


def test_stretches_that_share_a_plan_keep_their_own_names():
    model = parse(
        """g (float[N] x) => (float[N] y) {
            [one] a = Sin(x)  b = my.Same(a)  [two] c = Sin(b)  d = my.Same(c)  [three] y = Sin(d)
        }""",
        domains=["my"],
    )
    report = fw.load(model, custom_ops={"my::Same": lambda x: x}).explain({"x": normal(40)})
    assert [[node.name for node in each.lines] for each in report.kernels] == [["one"], ["two"], ["three"]]


def test_made_up_inputs_grow_until_the_model_takes_them(capsys):
    onnx.save(parse("g (float[N,L] x) => (float[?,16] y) { y = Reshape(x, s) }", s=[-1, 16]), "m.onnx")
    assert np.prod(reported(capsys, "explain", "m.onnx")["inputs"]["x"]) % 16 == 0


# ONNX's own files of tensors


def save_tensor(path, array, name=None):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save_tensor(onnx.numpy_helper.from_array(array, name), path)


@pytest.mark.parametrize(
    "inputs",
    [
        "--inputs by_place",
        "--inputs by_name/",
        "--input by_place",
        "--input x=by_place/input_0.pb --input z=by_place/input_1.pb",
        "--input by_name/input_0.pb --input by_name/input_1.pb",
        "--inputs by_name/input_0.pb --input x=x.npy",
    ],
)
def test_run_takes_tensors_and_data_sets(inputs):
    feeds = {"x": FEEDS["x"], "z": FEEDS["z"]}
    for place, name in enumerate(feeds):
        save_tensor(f"by_place/input_{place}.pb", feeds[name], "another name")
        save_tensor(f"by_name/input_{1 - place}.pb", feeds[name], name)
    save_tensor("by_place/output_0.pb", normal(1))
    assert command("run", "m.onnx", *inputs.split(), "--output", "out.npz") == 0
    assert_close(written().values(), run(MODEL, feeds))


def test_every_command_takes_a_data_set(capsys):
    """The eleventh file is sorted by its number."""
    names = [f"x{place}" for place in range(11)]
    inputs = ", ".join(f"float[?] {name}" for name in names)
    onnx.save(parse(f"g ({inputs}) => (float[?] y) {{ y = Concat<axis=0>({', '.join(names)}) }}"), "m.onnx")
    for place in range(11):
        save_tensor(f"test_data_set_0/input_{place}.pb", normal(place + 1))
    shapes = {name: [place + 1] for place, name in enumerate(names)}
    assert reported(capsys, "explain", "m.onnx", "--inputs", "test_data_set_0")["inputs"] == shapes
    assert reported(capsys, "bench", "m.onnx", "--inputs", "test_data_set_0", "--runs", "1")["inputs"] == shapes
    check = reported(capsys, "optimize", "m.onnx", "out.onnx", "--check-inputs", "test_data_set_0")["check"]
    assert check["shapes"][0] == shapes


def test_run_writes_the_only_output_as_its_suffix_says():
    onnx.save(negations("x", "y"), "m.onnx")
    save_tensor("v.pb", normal(3))
    for path in "y.npy", "y.pb":
        assert command("run", "m.onnx", "--input", "v.pb", "--output", path) == 0
    tensor = onnx.load_tensor("y.pb")
    assert_close([np.load("y.npy"), onnx.numpy_helper.to_array(tensor)], [-normal(3)] * 2)
    assert tensor.name == "y"


def test_a_sequence_goes_in_and_out_as_a_message(capsys):
    onnx.save(parse("g (seq(float[?]) s, float[?] x) => (seq(float[?]) t) { t = SequenceInsert(s, x) }"), "m.onnx")
    save_tensor("set/input_1.pb", normal(3))
    Path("set/input_0.pb").write_bytes(onnx.numpy_helper.from_list([normal(2)]).SerializeToString())
    assert command("run", "m.onnx", "--inputs", "set", "--output", "t.pb") == 0
    items = onnx.numpy_helper.to_list(onnx.SequenceProto.FromString(Path("t.pb").read_bytes()))
    assert_close(items, [normal(2), normal(3)])
    assert command("run", "m.onnx", "--inputs", "set", "--output", "t.npy") == 1
    assert "the output is a seq" in capsys.readouterr().err


@pytest.mark.parametrize(
    "contents", [b"", b"some words", onnx.numpy_helper.from_array(normal(5, 32)).SerializeToString()[:-9]]
)
def test_a_bad_tensor(capsys, contents):
    Path("x.pb").write_bytes(contents)
    assert command("run", "m.onnx", "--inputs", "in.npz", "--input", "x=x.pb") == 1
    assert "x.pb is not a whole ONNX TensorProto" in capsys.readouterr().err
