"""An ONNX node as an op of the graph. It stays whole, in its model's opset, so it can be written back as it was."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from onnx import NodeProto

from fusewright.frontends.onnx import facts, library
from fusewright.frontends.onnx.attributes import Attribute, AttributeType, with_changes
from fusewright.frontends.onnx.facts import NotKnown
from fusewright.frontends.onnx.io.encoding import attribute_proto
from fusewright.frontends.onnx.nodes import ABSENT, Body, Weight, floats_in, optional, trimmed, types_around
from fusewright.ir.node import Node, Op
from fusewright.ir.types import DType, TensorType
from fusewright.ops.lowering import LoweringContext, Prepared
from fusewright.ops.tensor import Tensor
from fusewright.support.bounded import BoundedDict
from fusewright.support.locks import IMPORTING
from fusewright.support.records import immutable
from fusewright.symbolic.dims import Dim, Shape

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.source import SourceNode

T = TypeVar("T", bound="type[Operator]")
E = TypeVar("E", bound="type[Extension]")

DOES_NOT_FIT = (NotKnown, ValueError, IndexError, ZeroDivisionError)
"""What an op's own rules raise. A branch that is never taken may well hold nodes that make no sense."""

IN_PYTHON = 1 << 14
"""The effort of one element, for a reference that loops in Python."""

_MOST_TYPES = 8192

_RARE_FAMILIES = "detection", "recurrent", "resizing", "signals"

OPERATORS: dict[str, type[Operator]] = {}
"""Those of the families that have been imported."""


def defines(names: str) -> Callable[[T], T]:
    """Register the class of some standard ops. Any other has the onnx package's inference and reference."""

    def register(kind: T) -> T:
        OPERATORS.update(dict.fromkeys(names.split(), kind))
        return kind

    return register


def class_of(op_type: str) -> type[Operator]:
    """The class of a standard op. The families that most models do without are imported only now."""
    if op_type not in OPERATORS:
        _import_rare_families()
    return OPERATORS.get(op_type, Operator)


@functools.cache
def _import_rare_families() -> None:
    with IMPORTING:
        for family in _RARE_FAMILIES:
            importlib.import_module(f"{__package__}.ops.{family}")


@immutable(eq=False)
class Dialect:
    """The ops of one model. Calling an attribute builds a node: `dialect.Transpose(x, perm=[1, 0])`."""

    opset: int
    imports: Mapping[str, int] = field(default_factory=dict, repr=False)
    """The opset of each domain."""
    inferred: BoundedDict[Hashable, TensorType] = field(default_factory=lambda: BoundedDict(_MOST_TYPES), repr=False)
    """A memo of types. Repeated layers ask the same, and so does every node after one that a pass has changed."""
    identities: dict[Hashable, object] = field(default_factory=dict, repr=False)
    """A token for each distinct op, which is quicker to hash than its attributes."""

    def has(self, op_type: str) -> bool:
        return library.schema_for(op_type, self.opset) is not None

    def __getattr__(self, op_type: str) -> Callable[..., Node]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        op = class_of(op_type)(self, op_type)
        return lambda *inputs, **attributes: op.on(*inputs, **attributes)


@immutable(eq=False)
class Operator(Op):
    """A standard op. Whatever a subclass in `ops/` does not define is left to the onnx package."""

    dialect: Dialect
    op_type: str
    given: Mapping[str, Attribute] = field(default_factory=dict)
    """The attributes, other than bodies."""
    outputs: tuple[bool, ...] = (True,)
    """Which outputs are present."""
    bodies: tuple[Body, ...] = ()
    captures: int = 0
    """How many of its last inputs are values that its bodies read from the scope around them."""
    source: SourceNode | None = None
    is_kept: bool = False
    """Whether the user keeps it. No rule matches it then, and it is not folded."""

    is_distinct: ClassVar[bool] = False
    """Whether it is exempt from CSE: two of them stay two, even on the same inputs."""
    is_quick: ClassVar[bool] = False
    """Whether its reference takes time in proportion to its operands and result, at NumPy's speed."""
    only_moves: ClassVar[bool] = False
    """Whether it does no arithmetic on floats, so that NaN and infinity are values like any other."""

    sizes_at: ClassVar[tuple[int, ...]] = ()
    """The inputs that `lower` takes as arrays of size expressions, or of floats."""
    settings_at: ClassVar[tuple[int, ...]] = ()
    """The inputs that it takes as plain arrays. A trace is specialized on their values."""
    weights_at: ClassVar[int | None] = None
    """The input that it takes as `Prepared`."""
    weights_with: ClassVar[tuple[int, ...]] = ()
    """The inputs that are prepared together with it. `lower` is given None for them."""
    widens_weights: ClassVar[bool] = False
    """Whether `prepare` takes constants of types that kernels do not hold, such as int4."""
    takes_empty: ClassVar[bool] = False
    """Whether it takes operands that have no elements."""

    @functools.cached_property
    def name(self) -> str:
        return f"kept {self.op_type}" if self.is_kept else self.op_type

    @property
    def opset(self) -> int:
        return self.dialect.opset

    def operands(self, inputs: tuple[Node, ...]) -> tuple[Node, ...]:
        return inputs[: len(inputs) - self.captures] if self.captures else inputs

    def attributes(self) -> dict[str, object]:
        return {name: each.value for name, each in self.given.items()}

    @property
    def defaults(self) -> Mapping[str, Any]:
        return library.defaults_for(self.op_type, self.opset)

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default, or None."""
        return self.given[name].value if name in self.given else self.defaults.get(name)

    def setting(self, name: str, inputs: Sequence[Any], place: int) -> list[int] | None:
        """Integers that older opsets take as an attribute, and newer ones as an input."""
        if name in self.given:
            return list(self[name])
        operand = optional(inputs, place)
        return None if operand is None else facts.integers_in(operand)

    def on(self, *inputs: Node, **attributes: object) -> Node:
        """A node of this op, with some attributes changed. None removes one."""
        return Node(replace(self, given=with_changes(self.given, attributes)) if attributes else self, *trimmed(inputs))

    def detached(self) -> Operator:
        """Without references to the model's other nodes, so that it can be pickled alone."""
        given = {name: each._replace(source=None) for name, each in self.given.items()}
        return replace(self, dialect=Dialect(self.opset, self.dialect.imports), given=given, source=None)

    # Equality

    @functools.cached_property
    def identity(self) -> Hashable:
        if self.is_distinct or self.is_kept or self.bodies:
            return object()
        defaults = self.defaults  # giving a default is the same as giving nothing
        attributes = [(name, x.key) for name, x in self.given.items() if not x.is_default(defaults.get(name))]
        return self.dialect.identities.setdefault((self.name, self.outputs, frozenset(attributes)), object())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and self.identity is other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    # Types

    def infer(self, *inputs: Node) -> TensorType:
        if self.bodies:
            return self._inferred(*inputs)
        key = self.identity, *map(_what_is_known, inputs)
        if (of := self.dialect.inferred.get(key)) is None:
            of = self._inferred(*inputs)
            if not _has_new_symbol(of, inputs):  # which would be this node's own
                self.dialect.inferred.put(key, of)
        return of

    def _inferred(self, *inputs: Node) -> TensorType:
        try:
            types = self.types(*inputs)
            if any(isinstance(x, int) and x < 0 for each in types for x in facts.shape_if_known(each) or ()):
                raise ValueError("a negative extent")
        except DOES_NOT_FIT:
            types = self.weaker_types(*inputs)
        if all(map(_may_hold_sizes, types)):
            with contextlib.suppress(*DOES_NOT_FIT):
                contents = self.contents(*inputs)
                pairs = zip(types, contents if len(types) > 1 else [contents], strict=True)
                types = [facts.with_contents(of, np.asarray(each, object).reshape(of.shape)) for of, each in pairs]
        return facts.several(types) if len(types) > 1 else types[0]

    def types(self, *inputs: Node) -> list[TensorType]:
        if len(self.outputs) > 1:
            raise NotKnown
        return [TensorType(self.dtype(*inputs), tuple(map(facts.tamed, self.shape(*inputs))))]

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        """What is known where `types` raises."""
        return library.inferred(self.proto([each is not ABSENT for each in inputs]), self.opset, inputs)

    def dtype(self, *inputs: Node) -> DType:
        return inputs[0].dtype

    def shape(self, *inputs: Node) -> Shape:
        raise NotKnown

    def contents(self, *inputs: Node) -> Any:
        """The elements of a small result, as `facts.contents` has them. A tuple, if it has several outputs."""
        raise NotKnown

    def equalities(self, *inputs: Node) -> Iterable[tuple[Dim, Dim]]:
        """Extents that are equal, or else the node fails."""
        return ()

    def positive_sizes(self, *inputs: Node) -> Iterable[Dim]:
        """Sizes that are not zero, or else the node fails."""
        return ()

    # Values

    def evaluate(self, *arrays: Any, **options: Any) -> Any:
        """A tuple, if it has several outputs. An absent input is None. A subclass may name its operands."""
        results = library.evaluated(self.proto([each is not None for each in arrays]), self.opset, arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def may_fold(self, *inputs: Node) -> bool:
        """Whether it should become a constant if its inputs do."""
        return not (self.is_distinct or self.is_kept)

    def is_settled(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Whether runtimes agree on these results. The standard seldom says what comes of NaN and infinity."""
        return self.only_moves or all(np.isfinite(each).all() for each in floats_in(*operands, *results))

    def effort(self, node: Node) -> int:
        """A bound on the time of its reference, in about nanoseconds."""
        return sum(map(facts.bulk, types_around(node))) * (1 if self.is_quick else IN_PYTHON)

    # Kernels

    @property
    def has_kernel(self) -> bool:
        return hasattr(self, "lower")

    @property
    def refusal(self) -> str | None:
        """Why this form of the op cannot be run at all, if it cannot."""
        return None

    if TYPE_CHECKING:
        lower: ClassVar[Callable[..., Any]]
        """`lower(context, *inputs)`: its result, or a sequence of them, as primitives. An absent input is None, and
        float16 arrives as float32 unless it `only_moves`. It may raise `NotLowered`."""

    def prepare(self, s: LoweringContext, weights: Tensor, *others: Any) -> Prepared:
        """Its weights, and those of `weights_with`, as its kernel reads them. Constants are prepared only once."""
        return Prepared(weights.shape, weights)

    def with_weights_prepared(self, s: LoweringContext, operands: Sequence[Any]) -> list[Any]:
        """The operands as `lower` takes them. Weights that are already `Prepared` stay as they are."""
        if (place := self.weights_at) is None or not isinstance(operands[place], Tensor):
            return list(operands)
        prepared = self.prepare(s, operands[place], *(optional(operands, n) for n in self.weights_with))
        return [prepared if n == place else None if n in self.weights_with else x for n, x in enumerate(operands)]

    def proto(self, present: Sequence[bool]) -> NodeProto:
        return NodeProto(
            op_type=self.op_type,
            input=[f"in{place}" * each for place, each in enumerate(present)],
            output=[f"out{place}" * each for place, each in enumerate(self.outputs)],
            attribute=[attribute_proto(name, each) for name, each in self.given.items()],
        )


class Extension(Operator):
    """An op that ONNX Runtime has beside the standard's, or one of `ai.onnx.ml`.

    The onnx package is not asked about it, so its class says everything. No rule matches it, and it is not folded.
    """

    domain: ClassVar[str] = ""
    takes: ClassVar[range] = range(1, 2)
    """How many inputs it may have."""
    needs: ClassVar[tuple[int, ...]] = ()
    """The inputs that must be given, though optional ones come before them."""
    required: ClassVar[tuple[str, ...]] = ()
    """The attributes that must be given."""
    default_values: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def fits(cls, source: SourceNode) -> bool:
        """A node that does not fit is treated as foreign."""
        necessary = [optional(source.inputs, place) for place in (*range(cls.takes.start), *cls.needs)]
        has_operands = len(source.inputs) in cls.takes and None not in necessary
        attributes = source.attributes
        is_plain = not source.bodies and all(each.type != AttributeType.OPAQUE for each in attributes.values())
        return has_operands and is_plain and bool(source.outputs) and all(each in attributes for each in cls.required)

    @functools.cached_property
    def name(self) -> str:
        return f"{self.domain}::{'kept ' * self.is_kept}{self.op_type}"

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self.default_values

    def weaker_types(self, *inputs: Node) -> list[TensorType]:
        return [facts.Unranked() for _ in self.outputs]

    def may_fold(self, *inputs: Node) -> bool:
        return False

    def written_out(self, *inputs: Node) -> Sequence[Node] | None:
        """Its results by other nodes, if a loaded model is to run those in its place."""
        return None


EXTENSIONS: dict[tuple[str, str], type[Extension]] = {}
"""By domain and name. One in the standard's domain serves only the opsets that lack an op of its name."""


def extends(names: str) -> Callable[[E], E]:
    """Register the class of some ops of its `domain`."""

    def register(kind: E) -> E:
        EXTENSIONS.update({(kind.domain, name): kind for name in names.split()})
        return kind

    return register


@immutable(eq=False)
class Foreign(Operator):
    """An op that we do not know. All that is known of it is what the file declares."""

    declared: tuple[TensorType, ...] = ()
    is_distinct = True

    @functools.cached_property
    def name(self) -> str:
        return f"foreign {self.op_type}"

    def types(self, *inputs: Node) -> list[TensorType]:
        return list(self.declared)

    def evaluate(self, *arrays: Any) -> Any:
        raise ValueError(f"the op {self.op_type} is not a standard one")


def bodies_in(node: Node) -> tuple[Body, ...]:
    return node.op.bodies if isinstance(node.op, Operator) else ()


def is_kept(node: Node) -> bool:
    return isinstance(node.op, Operator) and node.op.is_kept


def op_of(node: Node) -> Operator:
    if not isinstance(node.op, Operator):
        raise NotKnown("an operand is not computed by a standard op")
    return node.op


def _has_new_symbol(of: TensorType, inputs: Sequence[Node]) -> bool:
    symbols = facts.symbols_of(of)
    for each in inputs:
        if symbols and not each.is_constant:
            symbols -= facts.symbols_of(each.type)
    return bool(symbols)


def _what_is_known(operand: Node) -> Hashable:
    """All that inference reads of it. It reads no large weight, and the memo must not keep one alive."""
    is_read = operand.is_constant and not isinstance(operand.op, Weight)
    return operand if is_read or operand is ABSENT else operand.type


def _may_hold_sizes(of: TensorType) -> bool:
    is_static = of.dtype in (facts.INT64, facts.INT32, facts.BOOL) and facts.static_size(of) is not None
    return is_static and facts.bulk(of) <= facts.MOST_CONTENTS
