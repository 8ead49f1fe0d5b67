"""The entry point for translating one call."""

from __future__ import annotations

from typing import Any

from fusewright.frontends.numpy.array import Symbolic, are_equal, call, new_array
from fusewright.frontends.numpy.context import Context
from fusewright.frontends.numpy.handlers import NeedsValues, handler_for, translates
from fusewright.frontends.numpy.library import call_in_plan
from fusewright.frontends.numpy.operands import operand
from fusewright.ops.composite import enclose
from fusewright.ops.tensor import as_tensor
from fusewright.support.records import immutable
from fusewright.support.tree import leaves_of, map_leaves


def translate_call(context: Context, function: Any, arguments: Any, keywords: dict[str, Any], by_library: bool) -> Any:
    """By its handler, or as a library call. Each array in the result owns its storage, or shares an argument's."""
    if keywords.get("out", ...) is None:
        keywords = {key: value for key, value in keywords.items() if key != "out"}
    handler = handler_for(function)
    if "out" in keywords and (by_library or not handler or "out" not in _parameters(handler.translate)):
        return _through_a_new_array(context, function, arguments, keywords, by_library)
    result = (call_in_plan if by_library else call)(context, function, *arguments, **keywords)
    leaves = leaves_of((arguments, keywords))
    given = {leaf.storage for leaf in leaves if isinstance(leaf, Symbolic)}

    def owning(array: Any) -> Any:
        if not isinstance(array, Symbolic) or array.storage in given or array.index_map is None:
            return array
        return new_array(context, array.tensor, array.placement_like("K"), as_scalar=False)

    return map_leaves(owning, result)


def _parameters(function: Any) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]  # type: ignore[no-any-return]


def _through_a_new_array(
    context: Context, function: Any, arguments: Any, keywords: dict[str, Any], by_library: bool
) -> Any:
    """For a handler without `out`. Each function has its own rules for another dtype or shape, so NumPy gets those."""
    out = keywords["out"][0] if type(keywords["out"]) is tuple and len(keywords["out"]) == 1 else keywords["out"]
    others = {key: value for key, value in keywords.items() if key != "out"}
    if not isinstance(out, Symbolic) or out.is_scalar or not out.is_writeable or (by_library and "where" in others):
        raise NeedsValues
    result = translate_call(context, function, arguments, others, by_library)
    has_its_dtype = isinstance(result, Symbolic) and result.dtype == out.dtype
    if not (has_its_dtype and are_equal(context.sizes, result.shape, out.shape)):
        raise NeedsValues
    out[...] = result
    return out


@immutable
class Enclose:
    """Recorded after a user's composite op has run, with its result and its operands. Translating it wraps what was
    computed in one node, so that rules can match it by name. On real arrays it does nothing."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, result: Any, *operands: Any) -> None:
        pass


@translates(Enclose, numbers="data")
def _enclose(mark: Enclose, result: Symbolic, *operands: Any) -> None:
    nodes = [as_tensor(operand(each).value).node for each in operands]
    result.storage.tensor = enclose(mark.name, dict(mark.settings), nodes, result.tensor.node)
