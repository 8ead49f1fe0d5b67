"""`load`. The ONNX packages are slow to import, so that waits for the first call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fusewright.errors import UnsupportedError
from fusewright.support.locks import IMPORTING

if TYPE_CHECKING:
    from onnx import ModelProto

    from fusewright.onnx.running.session import Session


def load(
    model: str | os.PathLike[str] | bytes | ModelProto,
    *,
    device: str = "cpu",
    custom_ops: Mapping[str, Callable[..., Any]] | None = None,
) -> Session:
    """An ONNX model that runs on generated kernels, with the methods of `onnxruntime.InferenceSession`.

    `custom_ops` has a function for each op that the standard lacks, under "domain::Name". It is called with the node's
    inputs as arrays and its attributes as keywords, and gives an array or a tuple of them.

    A bad file raises `ModelError`, and a model with ops that cannot be run `UnsupportedError`.
    """
    if device != "cpu":
        raise UnsupportedError(f"there is no back end for the device {device!r}; there is one for 'cpu'")
    with IMPORTING:
        from fusewright.onnx.running.session import Session

    return Session(model, custom_ops or {})
