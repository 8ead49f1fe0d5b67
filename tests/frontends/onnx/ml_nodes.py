"""Models of one node of `ai.onnx.ml`, and random forests to put in them."""

import numpy as np
import onnx
from one_node import Watcher
from onnx import helper, numpy_helper
from onnx_oracle import assert_close, run

import fusewright as fw
from fusewright.frontends.onnx.interpreter import interpret
from fusewright.frontends.onnx.io.loading import load
from fusewright.frontends.onnx.io.reader import read
from fusewright.onnxruntime.session import run_watched

MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
EDGES = np.array([-np.inf, -2, -1, -0.0, 0.0, 1e-45, 0.5, 1, 2, 3, 40, np.inf, np.nan], np.float32)
"""Few enough that features often equal thresholds."""
FEATURES = 5


def type_of(value):
    if isinstance(value, dict):
        key, item = (8 if isinstance(x, str) else 7 if isinstance(x, int) else 1 for x in next(iter(value.items())))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(item, []))
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(value.dtype), ["N", *value.shape[1:]][: value.ndim]
    )


def model_of(op_type, *examples, opset=3, domain="ai.onnx.ml", **attributes):
    """It imports no other domain. The first axis of each input is dynamic."""
    inputs = [helper.make_value_info(name, type_of(x)) for name, x in feeds_of(examples).items()]
    outputs = ["y", "scores"] if op_type.endswith("Classifier") else ["y"]
    given = {k: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for k, x in attributes.items()}
    node = helper.make_node(op_type, [each.name for each in inputs], outputs, domain=domain, **given)
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, opset)], ir_version=9)


def feeds_of(values):
    return {f"x{place}": each for place, each in enumerate(values)}


def check(op_type, *inputs, on_host=(), counts=(None, 1), **attributes):
    """On so many rows, its kernels and its reference give ONNX Runtime's results, in the inferred types."""
    model = model_of(op_type, *inputs, **attributes)
    loaded, graph = fw.load(model), read(load(model)).graph
    for count in counts:
        feeds = feeds_of(x if count is None else x[:count] for x in inputs)
        want = run(model, feeds)
        assert_close(run_watched(loaded, watcher := Watcher(), feeds), want)
        assert watcher.in_numpy == list(on_host)
        assert_close(interpret(graph, list(feeds.values())), want)
    assert [(x.dtype, len(x.shape)) for x in graph.outputs] == [(x.dtype, x.ndim) for x in want]


def results(op_type, *inputs, **attributes):
    return fw.load(model_of(op_type, *inputs, **attributes)).run(None, feeds_of(inputs))


def rows(count=37, dtype=np.float32):
    return np.random.default_rng(1).choice(EDGES, (count, FEATURES)).astype(dtype)


def random_trees(sizes, modes=MODES, seed=0):
    """The nodes_ attributes, for trees with so many tests each, and the pairs of a tree and a leaf.

    The ids of trees have gaps. Most new tests go under the latest one, so that trees are deep.
    """
    random, nodes = np.random.default_rng(seed), []
    for tree, size in enumerate(sizes):
        children, leaves = {}, [0]
        for _ in range(size):
            first = 2 * len(children) + 1
            children[leaves.pop(-1 if random.random() < 0.6 else random.integers(len(leaves)))] = first, first + 1
            leaves += random.permutation([first, first + 1]).tolist()
        for node in range(2 * size + 1):
            yes, no = children.get(node, (0, 0))
            nodes.append((2 * tree, node, yes, no, str(random.choice(modes)) if yes else "LEAF"))
    names = "treeids", "nodeids", "truenodeids", "falsenodeids", "modes"
    attributes = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes, strict=True), strict=True)}
    attributes["nodes_featureids"] = random.integers(0, FEATURES, len(nodes)).tolist()
    attributes["nodes_values"] = random.choice(EDGES, len(nodes)).tolist()
    attributes["nodes_missing_value_tracks_true"] = random.integers(0, 2, len(nodes)).tolist()
    return attributes, [node[:2] for node in nodes if node[4] == "LEAF"]


def ensemble(prefix, targets_of=lambda tree, leaf: [0], sizes=(9, 0, 30, 1, 4, 12), low=-1.0, high=1.0, **settings):
    """All the attributes that describe the trees. `targets_of` says which targets a leaf has weights for."""
    attributes, leaves = random_trees(sizes, **settings)
    triples = [(tree, leaf, target) for tree, leaf in leaves for target in targets_of(tree // 2, leaf)]
    for name, column in zip(("treeids", "nodeids", "ids"), zip(*triples, strict=True), strict=True):
        attributes[f"{prefix}_{name}"] = list(column)
    return attributes | {f"{prefix}_weights": np.random.default_rng(2).uniform(low, high, len(triples)).tolist()}
