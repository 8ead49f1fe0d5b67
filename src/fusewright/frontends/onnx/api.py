"""`optimize`. The ONNX packages are slow to import, so that waits for the first call."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fusewright.errors import NotCheckedWarning
from fusewright.support.locks import IMPORTING

if TYPE_CHECKING:
    from onnx import ModelProto


def optimize(
    model: str | os.PathLike[str] | bytes | ModelProto,
    *,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    outputs: Iterable[str] = (),
    keep: Iterable[str] = (),
    fold_shared: bool = True,
    skip: Iterable[str] = (),
    max_growth: int | None = None,
    opset: int | None = None,
    trust_names: bool = False,
    check: bool = True,
    check_inputs: str | os.PathLike[str] | Mapping[str, object] | None = None,
    tolerance: float | Mapping[str, float] | None = None,
) -> ModelProto:
    """A smaller ONNX model with the same interface and the same answers. The one that is given is left as it is.

    `input_shapes` fixes or renames the extents of inputs, and `outputs` names other values as the outputs. Values in
    `keep` are neither folded nor fused away, and rules in `skip` are not applied. Folding may add `max_growth` bytes;
    without `fold_shared` it leaves alone whatever reads a constant that has other readers. `opset` converts the model.
    With `trust_names`, extents that share a name are taken to be equal, though no op of the graph may require it.

    With `check`, both models are run, on `check_inputs` (arrays by name, an .npz or .pb file, or a folder of .pb files)
    and on made-up ones. A difference beyond the `tolerance` (one for all float types, or one by name for each) raises
    `MismatchError`. If the original cannot be run, or a branch is not reached, there is a `NotCheckedWarning`. A bad
    model or option raises `ModelError`.
    """
    with IMPORTING:
        from fusewright.frontends.onnx import job

    options = job.OptimizeOptions(
        input_shapes=input_shapes or {},
        outputs=_names(outputs),
        keep=_names(keep),
        fold_shared=fold_shared,
        skip=_names(skip),
        max_growth=max_growth,
        opset=opset,
        trust_names=trust_names,
        check=check,
        check_inputs=check_inputs,
        tolerance=tolerance,
    )
    outcome = job.run(model, options)
    if outcome.verdict.status == "not checked":
        warnings.warn(f"the result was not checked: {outcome.verdict.detail}", NotCheckedWarning, stacklevel=2)
    elif outcome.verdict.unreached:
        warnings.warn(f"not all of the result was checked: {outcome.verdict.detail}", NotCheckedWarning, stacklevel=2)
    return outcome.result.whole()


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)
