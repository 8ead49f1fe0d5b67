"""What runs on a worker. A kernel travels as a graph, and is compiled there, once, for that machine."""

from __future__ import annotations

import io
import pickle
from collections.abc import Hashable, Sequence

import cloudpickle  # type: ignore[import-untyped]
import numpy as np

from fusewright.driver.compiler import Compiler
from fusewright.driver.executable import Binding, Executable
from fusewright.driver.pipeline import Options
from fusewright.driver.specialization import classify
from fusewright.errors import InputError, UnsupportedError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import Array, TensorType
from fusewright.ops.reductions import Reduce
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import COMPILING
from fusewright.support.threads import MOST_THREADS, limited_to, runs_dask_tasks
from fusewright.symbolic import dims
from fusewright.symbolic.dims import Values
from fusewright.targets.lookup import target_for_arrays
from fusewright.targets.sizing.guards import GuardSet
from fusewright.targets.target import Launch

_MOST_OPTIONS, _MOST_KERNELS = 8, 256

_compilers: BoundedDict[bytes, Compiler] = BoundedDict(_MOST_OPTIONS)
_executables: BoundedDict[tuple[bytes, bytes], _ChunkExecutable] = BoundedDict(_MOST_KERNELS)


class ChunkKernel:
    """A function of chunks. It is all bytes and types, so that it is quick to unpickle and equal ones hash alike."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = _packed(graph), cloudpickle.dumps(options)
        self._types = [node.type for node in graph.inputs]

    def __dask_tokenize__(self) -> Hashable:
        return "fusewright", self._graph, self._options

    def __call__(self, *chunks: object) -> object:
        arrays = [_admitted(chunk, kind) for chunk, kind in zip(chunks, self._types, strict=True)]
        key = self._graph, self._options
        executable = _executables.get(key)
        launch = executable and executable.cached(arrays)
        if launch is None:
            with COMPILING:  # a worker's threads all come here at once
                executable = _executables.get(key) or _executables.put(key, _ChunkExecutable(*key))
                launch = executable.bind(arrays)
        assert launch
        with limited_to(1 if runs_dask_tasks() else MOST_THREADS):
            return launch(arrays)[0][()]


class _ChunkExecutable(Executable[Sequence[Array], Launch]):
    """A chunk kernel's executable. It needs no guards, since its graph holds for chunks of any extents."""

    def __init__(self, graph: bytes, options: bytes) -> None:
        compiler = _compilers.get(options) or _compilers.put(options, Compiler(pickle.loads(options)))
        super().__init__(GuardSet((), {}))
        self._planner = compiler.planner(target_for_arrays(None))
        self._graph = _unpacked(graph)

    def signature(self, inputs: Sequence[Array]) -> Hashable:
        return tuple([(array.shape, array.strides) for array in inputs])

    def measure(self, inputs: Sequence[Array]) -> Values:
        sizes: dict[str, int] = {}
        for array, node in zip(inputs, self._graph.inputs, strict=True):
            for size, extent in zip(array.shape, node.shape, strict=False):
                if name := dims.symbol_name(extent):
                    sizes.setdefault(name, size)
            if array.ndim != node.type.rank or array.shape != node.type.substitute(sizes).shape:
                raise InputError(f"a chunk has the shape {array.shape}, which is not what its Dask array declares")
        return sizes

    def specialize(self, inputs: Sequence[Array], sizes: Values) -> Launch | None:
        key, sizes = classify(self._graph, inputs, (tuple(range(self._graph.outputs[0].type.rank)),), sizes)
        return Binding(self._planner(key, sizes), sizes).link()


def combine(op: Reduce, partials: Array, **settings: object) -> object:
    """One step of a tree. Like kernels, it gives no floating-point warnings."""
    with np.errstate(all="ignore"):
        return op.evaluate(partials)


def refuse(chunk: object, reason: str) -> None:
    raise UnsupportedError(reason)


def _admitted(chunk: object, kind: TensorType) -> Array:
    """Dask does not hold chunks to what their array declares, and a kernel reads raw memory."""
    while type(chunk) is list:  # along an axis that the result lacks
        (chunk,) = chunk
    if type(chunk) not in (np.ndarray, np.memmap) and not np.isscalar(chunk):
        raise InputError(f"a chunk is a {type(chunk).__name__}, but its Dask array declares ndarrays (give it `meta=`)")
    array = np.asarray(chunk)
    if not np.can_cast(array.dtype, kind.dtype, "safe"):
        raise InputError(f"a chunk is of {array.dtype}, but its Dask array declares {kind.dtype}")
    return array.astype(kind.dtype, copy=False)


def _packed(graph: Graph) -> bytes:
    places = {node: place for place, node in enumerate(dict.fromkeys((*graph.inputs, *graph.nodes)))}
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # without a memo, the bytes do not depend on which equal objects are the same one
    nodes = [(node.op, [places[each] for each in node.inputs]) for node in places]
    pickler.dump((nodes, len(graph.inputs), places[graph.outputs[0]]))
    return file.getvalue()


def _unpacked(packed: bytes) -> Graph:
    listed, count, output = pickle.loads(packed)
    nodes: list[Node] = []
    for op, inputs in listed:
        nodes.append(Node(op, *(nodes[place] for place in inputs)))
    return Graph(tuple(nodes[:count]), (nodes[output],))
