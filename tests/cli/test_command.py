"""`fusewright optimize`: its files, its report and its errors."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_oracle import assert_close, feeds_for, ops_in, parse, run

from fusewright.cli import main
from fusewright.frontends.onnx.io import saving
from fusewright.frontends.onnx.passes import pipeline
from fusewright.frontends.onnx.rules.declaring import OnnxRule, op, var

MODEL = parse(
    """g (float[N,64] x) => (float[N,64] y) {
        t = Transpose(u)  a = MatMul(x, t)  b = Sin(a)  c = MatMul(b, w)  y = Add(c, k)
    }""",
    u=(64, 64),
    w=(64, 64),
    k=(64,),
)
FEEDS = feeds_for(MODEL)
COMMAND = [sys.executable, "-m", "fusewright", "optimize"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "in.onnx")


def optimize(*arguments):
    try:
        return main(["optimize", *arguments])
    except SystemExit as exit:
        return exit.code


def save_with_data(path="in.onnx", location="weights.bin", **options):
    copy = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0, **options)


def assert_right(path):
    onnx.checker.check_model(path, full_check=True)
    assert_close(run(path, FEEDS), run(MODEL, FEEDS))
    assert ops_in(onnx.load(path)) == {"MatMul": 1, "Sin": 1, "Gemm": 1}


def link(target, path):
    with contextlib.suppress(OSError):
        os.symlink(Path(target), path)
    if not os.path.islink(path):
        pytest.skip("on Windows a symbolic link takes a privilege, and wine makes none")


def files():
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, message, *arguments, status=1):
    Path("out.onnx").write_bytes(b"what was there")
    before = files()
    assert optimize(*arguments or ("in.onnx", "out.onnx")) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert files() == before


def test_the_report(capsys):
    assert optimize("in.onnx", "out.onnx") == 0
    assert_right("out.onnx")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all(row in rows for row in (["Transpose", "1", "0"], ["Nodes", "5", "3"], ["Parameters", "8,256", "8,256"]))
    assert rows[-2][:2] == ["Checked", "on"]


def test_json(capsys):
    assert optimize("in.onnx", "new folder/out.onnx", "--json", "--no-check") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["before"]["nodes"], report["after"]["ops"]) == (5, {"Gemm": 1, "MatMul": 1, "Sin": 1})
    assert (report["after"]["bytes"], report["check"]["status"]) == (os.path.getsize(report["files"][0]), "skipped")
    assert report["rules"]["make_gemm"] == 1
    assert optimize("nothing.onnx", "out.onnx", "--json") == 1
    assert "nothing.onnx" in json.loads(capsys.readouterr().out)["error"]


def test_every_listed_rule_can_be_skipped(capsys):
    assert optimize("--list-rules") == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert optimize("in.onnx", "out.onnx", "--skip", ",".join(names[:5]), *names[5:]) == 0
    assert ops_in(onnx.load("out.onnx")) == ops_in(MODEL)


@pytest.mark.parametrize(
    "arguments",
    [
        "in.onnx out.onnx --input-shape x:3,64",
        "in.onnx out.onnx --overwrite-input-shape 3,64",
        "in.onnx out.onnx --input-shapes=x:[3,64]",
        "--input-shape x:3x64 in.onnx out.onnx",
        "in.onnx --keep b --input-shape x:3,64 out.onnx",
    ],
)
def test_input_shapes(arguments):
    assert optimize(*arguments.split()) == 0
    assert [each.dim_value for each in onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim] == [3, 64]


def test_names_in_the_report_stay_text(capsys):
    model = parse("g (float[N] x) => (float[N] y) { y = lab.Op(x) }", domains=["lab"])
    model.graph.node[0].op_type = "[red]\x1b[2J"
    onnx.save(model, "in.onnx")
    assert optimize("in.onnx", "out.onnx") == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and r"lab.[red]\x1b[2J" in shown and "Not checked: " in shown


# Files


def test_in_place():
    os.chmod("in.onnx", 0o640)
    mode = os.stat("in.onnx").st_mode
    assert optimize("in.onnx", "in.onnx") == 0
    assert_right("in.onnx")
    assert (os.listdir(), os.stat("in.onnx").st_mode) == (["in.onnx"], mode)


@pytest.mark.parametrize("options", [{}, {"all_tensors_to_one_file": False}, {"location": "in.onnx.data"}])
@pytest.mark.parametrize("target", ["in.onnx", "other/out.onnx"])
def test_external_data(options, target):
    save_with_data(**options)
    assert optimize("in.onnx", target) == 0
    for name in set(files()) - {target, f"{target}.data"}:
        os.remove(name)
    assert_right(target)
    assert os.path.getsize(target) < 1024


def test_save_as_external_data():
    assert optimize("in.onnx", "out.onnx", "--save-as-external-data") == 0
    assert_right("out.onnx")
    assert os.path.getsize("out.onnx.data") == 2 * 64 * 64 * 4


def test_the_originals_data_is_spared():
    save_with_data(location="out.onnx.data")
    assert optimize("in.onnx", "out.onnx") == 0
    assert_right("out.onnx")
    assert_close(run("in.onnx", FEEDS), run(MODEL, FEEDS))


def test_the_target_is_not_the_originals_data(capsys):
    save_with_data()
    assert_refused(capsys, "holds the weights of in.onnx", "in.onnx", "weights.bin")


def test_sparse_weights_stay_in_the_model():
    model = parse("g (float[900] x) => (float[900] y) { y = Add(x, s) }")
    parts = onnx.numpy_helper.from_array(np.ones(800, "f"), "s"), onnx.numpy_helper.from_array(np.arange(800))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [900]))
    onnx.save(model, "in.onnx")
    assert optimize("in.onnx", "out.onnx", "--save-as-external-data") == 0
    assert onnx.load("out.onnx").graph.sparse_initializer == model.graph.sparse_initializer
    assert sorted(files()) == ["in.onnx", "out.onnx"]


def test_a_model_and_data_that_are_links_into_a_cache():
    os.makedirs("blobs")
    os.makedirs("snapshot")
    save_with_data("blobs/a")
    os.rename("blobs/weights.bin", "blobs/b")
    link("../blobs/a", "snapshot/model.onnx")
    link("../blobs/b", "snapshot/weights.bin")
    assert optimize("snapshot/model.onnx", "out.onnx") == 0
    assert_right("out.onnx")


def test_weights_in_constant_nodes_and_in_typed_fields():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    u, w, _ = model.graph.initializer
    w.CopyFrom(onnx.helper.make_tensor("w", w.data_type, w.dims, onnx.numpy_helper.to_array(w).ravel().tolist()))
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["u"], value=u))
    del model.graph.initializer[0]
    onnx.save(model, "in.onnx")
    assert optimize("in.onnx", "out.onnx", "--save-as-external-data") == 0
    assert_right("out.onnx")
    assert os.path.getsize("out.onnx") < 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_a_weight_is_never_in_memory_whole():
    rows = 3 << 18
    model = parse("g (int64[N] x) => (float[N,128] y) { a = Gather(u, x) b = Gather(v, x) y = Add(a, b) }")
    for name in "uv":
        tensor = model.graph.initializer.add(name=name, data_type=1, dims=[rows, 128], data_location=1)
        tensor.external_data.add(key="location", value="weights.bin")
    onnx.save(model, "in.onnx")
    with open("weights.bin", "wb") as file:
        file.truncate(rows * 128 * 4)
    peak = "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
    shown = subprocess.check_output([sys.executable, "-c", peak, *COMMAND, "in.onnx", "out/a.onnx", "--no-check"])
    assert os.path.getsize("out/a.onnx.data") == os.path.getsize("weights.bin")
    assert int(shown.split()[-1]) * 1024 < os.path.getsize("weights.bin") / 2
    os.remove("out/a.onnx.data")


# Bad input


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (MODEL.SerializeToString()[:5000], "is truncated"),
        (MODEL.SerializeToString()[:-3], "is truncated"),
        (MODEL.SerializeToString()[:2], "has no graph"),
        (b"just some words\n", "not an ONNX model"),
        (np.random.default_rng(0).bytes(9000), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"PK\x03\x04archive/data.pkl", "a zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(capsys, contents, message):
    Path("in.onnx").write_bytes(contents)
    assert_refused(capsys, message)


def nested(depth):
    model = parse("g (bool p) => (bool y) { y = Identity(p) }")
    for _ in range(depth):
        body = onnx.GraphProto(node=model.graph.node, output=model.graph.output)
        model.graph.node[0].CopyFrom(onnx.helper.make_node("Loop", ["", "p"], ["y"], body=body))
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (parse("g (float[1] x) => (float[1] y) { a = Add(x, y) y = Neg(a) }"), "has a cycle"),
        (parse("g (float[1] x) => (float[1] y) { y = Add(x, lost) }"), "reads 'lost'"),
        (parse("g (float[1] x) => (float[1] y) { a = Neg(x) }"), "reads 'y'"),
        (parse("g (float[1] x) => (float[1] y) { y = Neg(x) y = Abs(x) }"), "'y'"),
        (parse("g (float[1] x) => (float[1] y) { y = Neg(x) }", opset=6), "with --opset"),
        (parse(f"g (float[{','.join('1' * 65)}] x) => (float[1] y) {{ y = Neg(x) }}"), "more than 64 axes"),
        (nested(25), "nested more than 24 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_graph_that_is_not_valid(capsys, model, message):
    onnx.save(model, "in.onnx")
    assert_refused(capsys, message)


def test_a_tensor_with_too_little_data(capsys):
    model = onnx.load("in.onnx")
    model.graph.initializer[0].dims[0] = 65
    onnx.save(model, "in.onnx")
    assert_refused(capsys, "'u' does not fit its type")


def test_a_missing_or_short_data_file(capsys):
    save_with_data()
    os.truncate("weights.bin", 20_000)
    assert_refused(capsys, "'weights.bin' is short")
    os.remove("weights.bin")
    assert_refused(capsys, "'weights.bin' is missing")


@pytest.mark.parametrize("location", ["../weights.bin", "..\\weights.bin", "link.bin", "{cwd}/weights.bin"])
def test_data_outside_the_folder(capsys, location):
    save_with_data()
    model = onnx.load("in.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(cwd=os.getcwd())
    os.mkdir("inner")
    if location == "link.bin":
        link("../weights.bin", "inner/link.bin")
    Path("inner/in.onnx").write_bytes(model.SerializeToString())
    assert_refused(capsys, "outside the model's folder", "inner/in.onnx", "out.onnx")


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("missing.onnx out.onnx", "cannot read missing.onnx: No such file", 1),
        (". out.onnx", "cannot read .", 1),
        ("in.onnx .", "it is a folder", 1),
        ("in.onnx out.onnx/inner.onnx", "cannot write", 1),
        ("in.onnx new/", "not of a folder", 1),
        ("in.onnx", "OUT is needed", 2),
        ("in.onnx out.onnx --max-growth lots", "not a size", 2),
        ("in.onnx out.onnx --input-shape x:1,2.5", "not a shape", 2),
        ("in.onnx out.onnx --check-inputs missing.npz", "cannot read missing.npz", 1),
    ],
)
def test_a_bad_argument(capsys, arguments, message, status):
    assert_refused(capsys, message, *arguments.split(), status=status)


def test_a_mismatch_writes_nothing(capsys, monkeypatch):
    rule = OnnxRule("faulty_rule", op.Sin(var.x), lambda at, x: at.make.Cos(x), False, frozenset({"x"}))
    monkeypatch.setattr(pipeline, "RULES", [rule])
    assert_refused(capsys, "first at 'b'", status=3)


@pytest.mark.parametrize("options", [[], ["--save-as-external-data"]])
def test_a_disk_that_takes_no_more(options):
    resource = pytest.importorskip("resource")
    Path("out.onnx").write_bytes(b"what was there")
    before = files()
    done = subprocess.run(
        [*COMMAND, "in.onnx", "out.onnx", "--no-check", *options],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (done.returncode, done.stderr) == (1, "error: cannot write out.onnx: File too large\n")
    assert files() == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_while_writing(capsys, monkeypatch, number):
    monkeypatch.setattr(saving.os, "fsync", lambda file: signal.raise_signal(number))
    assert_refused(capsys, "interrupted", "in.onnx", "out.onnx", "--save-as-external-data", status=130)
