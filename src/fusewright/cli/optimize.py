"""`fusewright optimize`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.cli import feeds, onnxsim
from fusewright.cli.text import Commands, parse_shape, parse_size, parse_tolerance, report, say, shapes_text, size_text
from fusewright.errors import ModelError
from fusewright.support.text import printable

if TYPE_CHECKING:
    from fusewright.frontends.onnx.io.model import Model
    from fusewright.frontends.onnx.job import JobResult, OptimizeOptions


def add_to(commands: Commands) -> None:
    parser = commands.add_parser(
        "optimize",
        help="make an ONNX model smaller and simpler",
        description="Make an ONNX model smaller and simpler, check that its answers are the same, and write it.",
        usage="%(prog)s IN OUT [N] [options]",
        allow_abbrev=False,
    )
    parser.set_defaults(run=functools.partial(_run, parser))
    parser.add_argument("source", metavar="IN", nargs="?", help="the model")
    parser.add_argument("target", metavar="OUT", nargs="?", help="where to write the result; it may be IN")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = parser.add_argument_group("interface").add_argument
    shape_help = "fix an input's extents, as in x:1,3,224,224; a name or ? leaves one dynamic"
    add("--input-shape", "--input-shapes", "--overwrite-input-shape", metavar="NAME:SHAPE", help=shape_help, **several)
    add("--outputs", metavar="NAME", help="make these values the outputs", **several)
    add("--opset", "--target-opset", type=_parse_opset, metavar="N", help="convert the model to this opset first")

    add = parser.add_argument_group("optimization").add_argument
    add("--keep", metavar="NAME", help="never fold or fuse away this value", **several)
    add("--trust-names", action="store_true", help="take extents that share a name to be equal")
    add("--no-fold-shared", action="store_true", help="fold no node that reads a constant which has other readers")
    add("--skip", metavar="RULE", help="do not apply this rule", **several)
    add("--list-rules", "--list-default-optimizers", action="store_true", help="list the rules, and do nothing else")
    growth_help = "how much folding may add to the file (default: next to none)"
    add("--max-growth", type=parse_size, metavar="SIZE", help=growth_help)

    add = parser.add_argument_group("check").add_argument
    add("--no-check", action="store_true", help="do not run and compare the two models")
    add("--check-inputs", metavar="PATH", help="real inputs: an .npz or a .pb file, or a folder of .pb files")
    tolerance_help = "the relative error allowed (float64=1e-9, float32=1e-4, float16=1e-2, bfloat16=5e-2)"
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("--tolerance", "--check-rtol", type=parse_tolerance, metavar="[DTYPE=]X", help=tolerance_help, **repeated)

    add = parser.add_argument_group("output").add_argument
    add("--save-as-external-data", action="store_true", help="write the weights to OUT.data")
    add("--json", action="store_true", help="print the report as JSON")
    onnxsim.add_flags(parser)


def _parse_opset(text: str) -> int:
    if text == "latest":
        from fusewright.frontends.onnx.library import NEWEST_OPSET

        return NEWEST_OPSET
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not an opset, such as 18 or latest")
    return int(text)


def _run(parser: argparse.ArgumentParser, given: argparse.Namespace, stop_if_interrupted: Callable[[], None]) -> None:
    started = time.perf_counter()
    if not given.list_rules:
        _find_paths(parser, given)
    if given.check_inputs and given.input_data_path:
        parser.error("give --check-inputs or --input-data-path, not both")
    try:
        shapes = dict(map(parse_shape, given.input_shape))
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))

    from fusewright.frontends.onnx import job
    from fusewright.frontends.onnx.io import saving
    from fusewright.frontends.onnx.passes.pipeline import STEPS

    if given.list_rules:
        width = max(map(len, STEPS))
        report(given, STEPS, *(f"{name:{width}}  {text}" for name, text in STEPS.items()))
        return
    options = onnxsim.applied(_options(given, shapes), given)
    target = feeds.file_path("OUT", given.target)
    saving.check_target(target)
    with _progress() as tell:
        outcome = job.run(given.source, options, tell)
        if os.path.realpath(target) in outcome.original.data_paths:
            raise ModelError(f"cannot write {target}: it holds the weights of {given.source}")
        sources = {os.path.realpath(given.source), *outcome.original.data_paths}
        before = describe(outcome.original, sources)
        stop_if_interrupted()
        tell("Writing")
        is_in_place = os.path.realpath(target) == os.path.realpath(given.source) and not target.is_symlink()
        external = given.save_as_external_data or bool(outcome.original.data_paths)
        if given.external_data_threshold is not None:
            external |= saving.size_in_one_file(outcome.result) > given.external_data_threshold
        files = saving.save(outcome.result, target, external, spared=() if is_in_place else sources)
    with contextlib.suppress(OSError, KeyboardInterrupt):  # the work is done, whether or not it can be told
        summary = _summarize(outcome, before, files, time.perf_counter() - started)
        left = sorted(sources - set(map(os.path.realpath, files)))
        if is_in_place and left:
            summary["notes"].append(f"The model no longer uses {left[0]}{' and others' * (len(left) > 1)}.")
        print(json.dumps(summary)) if given.json else _show(summary)


def _options(given: argparse.Namespace, shapes: dict[str, list[int | str | None]]) -> OptimizeOptions:
    from fusewright.frontends.onnx.check.comparison import TOLERANCES
    from fusewright.frontends.onnx.job import OptimizeOptions

    return OptimizeOptions(
        input_shapes=shapes,
        outputs=given.outputs,
        keep=given.keep,
        fold_shared=not given.no_fold_shared,
        skip=[name for each in given.skip for name in each.split(",")],
        max_growth=given.max_growth,
        opset=given.opset,
        trust_names=given.trust_names,
        check=not given.no_check,
        check_inputs=given.check_inputs,
        tolerance={name: x for dtype, x in sorted(given.tolerance) for name in ([dtype] if dtype else TOLERANCES)},
    )


def _find_paths(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    """An option that takes several values swallows the paths that follow it."""
    missing = [given.source, given.target].count(None)
    lists = [each for each in (given.input_shape, given.outputs, given.keep, given.skip) if len(each) > missing > 0]
    for values in lists:
        if os.path.isfile(given.source or values[-missing]) and values[-1].endswith(".onnx"):
            given.source, given.target = filter(None, (given.source, *values[-missing:]))
            del values[-missing:]
            return
    if lists:
        parser.error("put IN and OUT before the options that take several values")
    if missing:
        parser.error("both IN and OUT are needed" if missing == 2 else "OUT is needed; it may be the same as IN")


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Starting") as status:
        yield status.update


def describe(model: Model, files: Iterable[str | Path]) -> dict[str, Any]:
    """Nodes are counted through subgraphs and functions. A Constant counts as its parameters only."""
    from fusewright.frontends.onnx.io.model import STANDARD_DOMAINS

    ops = Counter(x.op_type if x.domain in STANDARD_DOMAINS else f"{x.domain}.{x.op_type}" for x in model.nodes())
    del ops["Constant"]
    return {
        "nodes": ops.total(),
        "ops": dict(sorted(ops.items())),
        "parameters": sum(math.prod(each.dims) for each in (*model.tensors(), *model.sparse_parts())),
        "bytes": sum(map(os.path.getsize, filter(os.path.isfile, files))),
    }


def _summarize(outcome: JobResult, before: dict[str, Any], files: Sequence[Path], seconds: float) -> dict[str, Any]:
    return {
        "before": before,
        "after": describe(outcome.result, files),
        "rules": dict(outcome.fired.most_common()),
        "notes": list(outcome.notes),
        "check": dataclasses.asdict(outcome.verdict),
        "files": list(map(str, reversed(files))),
        "seconds": round(seconds, 2),
    }


def _show(summary: dict[str, Any]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    before, after, check = summary["before"], summary["after"], summary["check"]
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Before", "After"):
        table.add_column(heading, justify="right")

    def add_row(label: str, old: int, new: int, text: Callable[[int], str] = "{:,}".format) -> None:
        table.add_row(Text(printable(label)), text(old), Text(text(new), "bold green" if new < old else ""))

    for name in sorted({*before["ops"], *after["ops"]}):
        add_row(name, before["ops"].get(name, 0), after["ops"].get(name, 0))
    table.add_row()
    add_row("Nodes", before["nodes"], after["nodes"])
    add_row("Parameters", before["parameters"], after["parameters"])
    add_row("Size", before["bytes"], after["bytes"], size_text)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    Console().print(table)
    sizes = list(dict.fromkeys(map(shapes_text, check["shapes"])))
    runs = " and ".join(sizes[:2]) + f" ({len(check['shapes'])} sets of inputs in all)" * (len(check["shapes"]) > 2)
    lines = {
        "checked": f"Checked on {runs}: {check['detail']}.",
        "not checked": f"Not checked: {check['detail']}.",
        "skipped": "Not checked, as was asked.",
    }
    wrote = f"Wrote {' and '.join(summary['files'])} in {summary['seconds']:.1f} s."
    say("", lines[check["status"]], *summary["notes"], wrote)
