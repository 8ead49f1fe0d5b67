"""`fusewright.load` behind the interface of `onnx.backend`, which the standard's test suite drives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from fusewright.errors import InputError, ModelError, UnsupportedError
from fusewright.frontends.onnx.library import NEWEST_OPSET
from fusewright.onnxruntime.session import InferenceSession, load

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The inputs go by name, or in the model's order. The outputs can be indexed in both ways."""
        if not isinstance(inputs, Mapping):
            names = [each.name for each in self.session.get_inputs()]
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(values) != len(names):
                raise InputError(f"the model takes {len(names)} inputs, and was given {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        feeds = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in inputs.items()}
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, feeds))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether it loads."""
        try:
            cls.prepare(model, device, **options)
        except (ModelError, UnsupportedError):
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """Of the options it reads `custom_ops`. The test suite passes others."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the backend runs on the CPU, not on {device!r}; for a GPU, see fusewright.load")
        return PreparedModel(load(model, custom_ops=options.get("custom_ops")))

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has an array for each input that the node names. `opset_version` is the newest by default."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        formals = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        graph = helper.make_graph([node], "node", formals, [ValueInfoProto(name=name) for name in node.output if name])
        versions = {node.domain: 1, "": options.get("opset_version", NEWEST_OPSET)}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*each) for each in versions.items()])
        return cls.prepare(model, device, **options).run(feeds)


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
