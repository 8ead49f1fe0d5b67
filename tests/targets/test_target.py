"""A third back end, which interprets plans. It shares no code with the others, so it shows that `Target` suffices."""

import functools

import numpy as np
import pytest
from onnx_oracle import assert_close, feeds_for, parse, run

import fusewright as fw
from fusewright.kernel.expr import Apply, Expr, Load, Number, Position, StateField, Store
from fusewright.kernel.loops import ForLoop, Reload
from fusewright.kernel.printer import format_stage
from fusewright.ops.products import WHOLE
from fusewright.schedule.plan import Kernel
from fusewright.schedule.scheduler import Capabilities
from fusewright.symbolic import dims
from fusewright.targets.common.aliasing import check_writes
from fusewright.targets.lookup import DEVICES, Device

REDUCERS = {"sum": np.add, "max": np.maximum}


class InterpreterTarget:
    passes = ()
    tile = WHOLE
    capabilities = Capabilities(has_vector_registers=False, has_caches=False, has_slow_threads=False)
    compiles = 0

    def compile(self, plan, host_scalars):
        self.compiles += 1
        return InterpretedProgram(plan)

    def write_check(self, examples, written, used):
        return functools.partial(check_writes, written=written, used=used)

    def source(self, kernel, plan, host_scalars, sizes):
        return "interpreted loops", "\n".join(map(format_stage, kernel.stages))


class InterpretedProgram:
    def __init__(self, plan):
        self.plan = plan

    def bind(self, sizes, device):
        def launch(inputs):
            geometries = [each.geometry(sizes) for each in self.plan.outputs]
            outputs = [np.ndarray(shape, dtype, strides=strides) for shape, dtype, strides in geometries]
            arrays = dict(zip(self.plan.arrays, [*inputs, *self.plan.constants, *outputs], strict=True))
            Interpreter(arrays, dict(sizes)).run_steps(self.plan.steps)
            return outputs

        return launch


class Interpreter:
    """For dense arrays, elementwise ops, sums, maxima and library calls."""

    def __init__(self, arrays, symbols):
        self.arrays, self.symbols, self.values = arrays, symbols, {}

    def view(self, buffer, offset, shape=(), strides=()):
        if buffer not in self.arrays:
            self.arrays[buffer] = np.empty(dims.evaluate(buffer.length, self.symbols), buffer.dtype)
        shape, strides = dims.evaluate_all(shape, self.symbols), dims.evaluate_all(strides, self.symbols)
        return np.ndarray(shape, buffer.dtype, self.arrays[buffer], dims.evaluate(offset, self.symbols), strides)

    def run_steps(self, steps):
        for step in steps:
            if isinstance(step, Kernel):
                for stage in step.stages:
                    self.run(stage.body)
            else:
                sides = step.operands, step.results
                step.op.run(*([self.view(x.buffer, x.offset, x.type.shape, x.strides) for x in xs] for xs in sides))

    def run(self, body):
        for statement in body:
            match statement:
                case ForLoop():
                    self.run_loop(statement)
                case Store():
                    self.view(statement.buffer, statement.index)[()] = self.values[statement.value]
                case Reload(expr, source):
                    self.values[expr] = self.view(source.buffer, source.index)[()]
                case Expr():
                    self.values[statement] = self.evaluate(statement)

    def run_loop(self, loop):
        totals = {each: each.result.dtype.type(each.reducer.identity[0]) for each in loop.accumulators}
        for index in range(dims.evaluate(loop.axis.extent, self.symbols)):
            self.symbols[loop.axis.name] = index
            self.run(loop.body)
            totals = {x: REDUCERS[x.reducer.name](total, self.values[x.item[0]]) for x, total in totals.items()}
        self.values |= {each.result: total for each, total in totals.items()}

    def evaluate(self, expr):
        match expr.form:
            case Number(value):
                return expr.dtype.type(value)
            case Position(index):
                return dims.evaluate(index, self.symbols)
            case Load(buffer, index):
                return self.view(buffer, index)[()]
            case Apply(op):
                return op.evaluate(*(np.asarray(self.values[each]) for each in expr.operands))
            case StateField(0):
                return self.values[expr.operands[0]]
        raise NotImplementedError(expr.form)


@pytest.fixture
def as_the_hosts_target(monkeypatch):
    monkeypatch.setitem(DEVICES, "cpu", DEVICES["cpu"]._replace(target=InterpreterTarget))


def attention(x, w, scale):
    scores = x @ w * scale
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def test_it_runs_a_function_at_new_sizes_and_shows_its_code(as_the_hosts_target, tmp_path):
    jitted, rng = fw.jit(attention, strict=True), np.random.default_rng(0)
    for rows in 17, 18:
        arguments = rng.normal(size=(rows, 5)), rng.normal(size=(5, 19)), 0.5
        np.testing.assert_allclose(jitted(*arguments), attention(*arguments), rtol=1e-13)
    assert jitted.cache_info() == (1, 1, 1)
    jitted.explain(*arguments).save_html(tmp_path / "report.html")
    assert "interpreted loops" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_it_runs_writes_and_has_them_checked(as_the_hosts_target):
    @fw.jit(strict=True)
    def accumulate(total, x):
        total += x

    total, x = np.zeros(20), np.arange(20.0)
    for _ in range(40):  # enough for the dispatch fast path
        accumulate(total, x)
    assert np.array_equal(total, 40 * x)
    memory = np.zeros(21)
    with pytest.raises(fw.UnsupportedError, match="partly overlaps"):
        accumulate(memory[1:], memory[:-1])


def test_it_runs_dask_tasks(as_the_hosts_target, monkeypatch):
    da, tasks = pytest.importorskip("dask.array"), pytest.importorskip("fusewright.frontends.python.dask.tasks")
    for name in "_compilers", "_executables":
        monkeypatch.setattr(tasks, name, type(getattr(tasks, name))(8))
    x = np.arange(40.0)
    assert np.array_equal(fw.jit(lambda x: x * x + 1)(da.from_array(x, 20)).compute(scheduler="sync"), x * x + 1)
    (compiler,) = tasks._compilers.values()
    assert compiler.target(InterpreterTarget).compiles == 1


def test_it_runs_a_model_once_it_is_listed(monkeypatch, cache_folder):
    model = parse("g (float[N,20] x) => (float[N,24] y) { m = MatMul(x, w)  y = Softmax(m) }", w=(20, 24))
    with pytest.raises(fw.UnsupportedError, match="no back end for the device 'interpreter'"):
        fw.load(model, device="interpreter")
    monkeypatch.setitem(DEVICES, "interpreter", Device(InterpreterTarget, "interpreter", "CPUExecutionProvider"))
    loaded = fw.load(model, device="interpreter")
    for rows in 17, 18:
        feeds = feeds_for(model, N=rows)
        assert_close(loaded.run(None, feeds), run(model, feeds))
    assert loaded.cache_info() == (1, 1, 1) and not cache_folder.exists()
