"""NVIDIA GPUs as a `Target`: one for functions on CuPy arrays, and one for models, whose arrays are NumPy's."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from fusewright.ir.graph import Graph
from fusewright.ir.node import Node
from fusewright.ir.types import NO_ARRAY, Array
from fusewright.ops.calls import Check, Fence
from fusewright.ops.memory import CLAMPED, WRAPPED
from fusewright.ops.products import WHOLE, Contract
from fusewright.passes.manager import Pass
from fusewright.schedule.plan import Kernel, Plan
from fusewright.schedule.scheduler import Capabilities
from fusewright.support.devices import address, host_alias, is_on_gpu
from fusewright.symbolic.dims import Values
from fusewright.targets.common.aliasing import Overlap, check_writes, collisions
from fusewright.targets.cuda.codegen.kernel import write_kernel
from fusewright.targets.cuda.codegen.mapping import map_threads
from fusewright.targets.cuda.runtime.launch import CudaLaunch, Replay, StreamArena
from fusewright.targets.cuda.runtime.memory import Constants
from fusewright.targets.cuda.runtime.program import CudaCodeCache, CudaProgram
from fusewright.targets.target import Launch, WriteCheck


def follow_cupy(graph: Graph) -> Graph:
    """An index that is out of range wraps around, since raising would mean waiting for the GPU. cuBLAS has float16."""

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        match node.op:
            case Check(error) if error is IndexError:
                return Node(Fence(0), *(each for each in inputs if each.type == NO_ARRAY))
            case Contract() if node.dtype == np.float16:
                return Node(Contract(takes_half=True), *inputs)
        return Node(WRAPPED, *inputs) if node.op is CLAMPED else None

    return graph.rebuild(visit)


class CudaTarget:
    """Launches on CuPy arrays, on whichever GPU has them."""

    passes: Sequence[Pass] = (("following CuPy", follow_cupy),)
    tile = WHOLE  # for cuBLAS
    capabilities = Capabilities(has_vector_registers=False, has_caches=False, has_slow_threads=True)

    def __init__(self) -> None:
        self._code, self._constants = CudaCodeCache(), Constants()

    @property
    def compiles(self) -> int:
        return self._code.compiles

    def compile(self, plan: Plan, host_scalars: Collection[int]) -> CudaProgram:
        return CudaProgram(plan, self._code, host_scalars, self._launch)

    def _launch(self, program: CudaProgram, sizes: Values, device: int | None) -> Launch:
        assert device is not None
        return CudaLaunch(program, sizes, device, self._constants)

    def write_check(self, examples: Sequence[Array], written: Collection[int], used: Collection[int]) -> WriteCheck:
        pairs = list(collisions(list(map(host_alias, examples)), written, used)) if used else []

        def check(inputs: Sequence[Array]) -> None:
            if not all(is_on_gpu(inputs[place]) for place in written):
                raise Overlap("cannot compile a write to a NumPy array beside CuPy ones (keep it on the GPU)")
            # Bounds first: the exact check takes longer than a kernel takes to launch.
            if any(address(inputs[b]) - address(inputs[a]) in too_near for a, b, too_near in pairs):
                check_writes(list(map(host_alias, inputs)), written, used)

        return check

    def source(self, kernel: Kernel, plan: Plan, host_scalars: Collection[int], sizes: Values) -> tuple[str, str]:
        by_value = [plan.arrays[place] for place in host_scalars]
        return "CUDA C", "\n".join(write_kernel(x, map_threads(x, sizes), by_value).text for x in kernel.stages)


class CudaModelTarget(CudaTarget):
    """Launches on NumPy arrays, which it copies to and from the GPU that is current when it is made."""

    passes = ()  # a model's indices are checked, as on the CPU

    def __init__(self) -> None:
        super().__init__()
        self._workspace = StreamArena()

    def _launch(self, program: CudaProgram, sizes: Values, device: int | None) -> Launch:
        return Replay(program, sizes, self._workspace, self._constants)
