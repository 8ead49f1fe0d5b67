"""A model's inputs and outputs as its user sees them, and the check of what is fed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusewright.errors import InputError
from fusewright.ir.types import NO_ARRAY, DType
from fusewright.pickling import stable


@stable
@dataclass(frozen=True)
class ValueInfo:
    """As `onnxruntime.NodeArg`. An extent is a number, a name or None."""

    name: str
    type: str
    shape: list[int | str | None] = field(hash=False)


@stable
@dataclass(frozen=True)
class Metadata:
    """As `onnxruntime.ModelMetadata`."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class ProgramKey(NamedTuple):
    """The ways in which a run undoes what the optimizer would assume. Each key has a program of its own."""

    overridden: tuple[str, ...] = ()
    """The initializers that are fed, and so are no constants."""
    ranks: tuple[tuple[str, int], ...] = ()
    """Of the inputs that are declared as scalars and fed with axes, which ONNX Runtime allows."""
    has_failed_speculation: bool = False
    """Whether they hold values for which a speculative method, such as Winograd's, has proved inaccurate."""
    outputs: tuple[int, ...] = ()
    """The places of those that are wanted, unless all are."""


_USUAL_KEY = ProgramKey()


class Signature:
    """Checks feeds against the declared inputs, as leniently as ONNX Runtime does."""

    def __init__(self, inputs: Sequence[DeclaredInput], with_default: Collection[str]) -> None:
        self._inputs = {each.name: each for each in inputs}
        self._required = [x.name for x in inputs if x.name not in with_default and x.kind != "optional_type"]
        self._with_default = sorted(with_default)
        self._scalars = [name for name, each in self._inputs.items() if each.is_scalar]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"the feeds are a dict from input names to arrays, not {type(feeds).__name__}")
        for name in (each for each in feeds.keys() - self._inputs.keys() if feeds[each] is not None):
            raise InputError(f"the model has no input {name!r}; {hint(name, self._required)}")
        for name in self._required:
            if name not in feeds:
                raise InputError(f"the input {name!r} is missing; the model needs {self._inputs[name]}")
        return {name: each.checked(feeds[name]) for name, each in self._inputs.items() if name in feeds}

    def program_key(self, feeds: Mapping[str, Any]) -> ProgramKey:
        """Of feeds that have been checked."""
        overridden = [name for name in self._with_default if name in feeds]
        ranks = [(name, feeds[name].ndim) for name in self._scalars if name in feeds and feeds[name].ndim]
        return ProgramKey(tuple(overridden), tuple(ranks)) if overridden or ranks else _USUAL_KEY


class ModelInterface(NamedTuple):
    """All that is known of a model without a look at its nodes."""

    inputs: list[ValueInfo]
    overridable: list[ValueInfo]
    """The initializers that may be fed."""
    outputs: list[ValueInfo]
    metadata: Metadata
    signature: Signature


def hint(name: object, names: Sequence[str]) -> str:
    """The end of a message about a name that is not among them."""
    import difflib

    close = difflib.get_close_matches(str(name), names, 1)
    return f"did you mean {close[0]!r}?" if close else f"it has {', '.join(map(repr, names[:20])) or 'none'}"


class DeclaredInput:
    def __init__(self, info: ValueInfo, kind: str, dtype: DType, has_shape: bool, inner: DeclaredInput | None) -> None:
        """`kind` is the field of its TypeProto. `inner` is for what a sequence or an optional holds."""
        self.name, self.kind, self._text, self._dtype, self._inner = info.name, kind, info.type, dtype, inner
        self._shape = info.shape if has_shape else None
        fixed = {axis: extent for axis, extent in enumerate(self._shape or ()) if isinstance(extent, int)}
        self._fixed_axes, self._fixed = list(fixed), list(fixed.values())
        self.is_scalar = self._shape == []

    def __str__(self) -> str:
        shown = ", ".join("?" if each is None else str(each) for each in self._shape or ())
        what = str(self._dtype) if self.kind == "tensor_type" else self._text
        return what if self._shape is None else f"{what} of the shape [{shown}]"

    def checked(self, value: Any) -> Any:
        if self._inner is None:
            return self._tensor(value) if self.kind == "tensor_type" else value
        if self.kind == "optional_type":
            return None if value is None else self._inner.checked(value)
        if not isinstance(value, list | tuple):
            raise self._mismatch(f"is {type(value).__name__}")
        return [self._inner.checked(each) for each in value]

    def _tensor(self, value: Any) -> Any:
        """A name for an extent promises nothing: exporters give one name to extents that differ."""
        array = value if type(value) is np.ndarray and value.dtype == self._dtype else self._array(value)
        if self._shape and not self._fits(array.shape):
            raise self._mismatch(f"has the shape {list(array.shape)}")
        return array

    def _fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self._shape or ()) and [shape[axis] for axis in self._fixed_axes] == self._fixed

    def _array(self, value: Any) -> Any:
        """Python's own numbers take the input's dtype, if that holds them. An array must have it."""
        is_typed = hasattr(value, "dtype")
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise self._mismatch(f"is not an array ({error})") from None
        if array.dtype == self._dtype or self._dtype == NO_ARRAY.dtype:
            return array
        if self._dtype.kind == "O" and array.dtype.kind in "UT":
            return array.astype(object)
        if array.dtype.newbyteorder("=") == self._dtype or not (is_typed or array.size):
            return array.astype(self._dtype)
        if not is_typed and array.dtype.kind in "biuf" and self._dtype.kind != "O":
            with np.errstate(all="ignore"):
                if self._dtype.kind == "f" or (array.astype(self._dtype) == array).all():
                    return array.astype(self._dtype)
        raise self._mismatch(f"is {array.dtype if array.dtype != object or is_typed else type(value).__name__}")

    def _mismatch(self, what: str) -> InputError:
        return InputError(f"the input {self.name!r} {what}, but the model takes {self}")
