"""How `fusewright optimize --no-check` grows with the nodes and the weights. Prints a Markdown table.

It needs 8 GB of disk in the folder for temporary files. Run nothing else meanwhile.
"""

import blas_defaults  # noqa: F401

# isort: split
import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from race_optimize import measure

BLOCK = """
    shape = Shape x; batch = Gather shape zero; rows = Unsqueeze batch axes; target = Concat rows tail;
    split = Reshape x target; turned = Transpose split; back = Transpose turned; flat = Reshape back shape;
    product = MatMul flat weight; y = Tanh product"""


def model_of(nodes, initializers, last, x, y):
    graph = helper.make_graph(nodes, "graph", [x], [helper.make_tensor_value_info(last, 1, y)], initializers)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


def many_nodes(path, count):
    """Blocks of ten nodes, of which two are needed."""
    arrays = {"zero": np.array(0), "axes": np.array([0]), "tail": np.array([2, 4]), "weight": np.eye(8, dtype="f")}
    nodes = []
    for block in range(count // 10):
        for output, _, op_type, *inputs in map(str.split, BLOCK.split(";")):
            names = [x if x in arrays else f"y{block - 1}" if x == "x" else f"{x}{block}" for x in inputs]
            attributes = {"axis": 0} if op_type == "Concat" else {}
            nodes.append(
                helper.make_node(op_type, names, [f"{output}{block}"], f"{op_type}_{len(nodes)}", **attributes)
            )
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    x = helper.make_tensor_value_info("y-1", 1, ["batch", 8])
    onnx.save(model_of(nodes, initializers, nodes[-1].output[0], x, ["batch", 8]), path)


def large_weights(path, width=2048, table_rows=200_000, layers=90):
    """A table of 1.6 GB, and layers whose weights must each be transposed and scaled."""
    nodes, initializers = [helper.make_node("Gather", ["table", "x"], ["y-1"])], []
    piece = np.random.default_rng(0).standard_normal((width, width), np.float32)
    with open(path.with_suffix(".data"), "wb") as file:
        for name, rows in [("table", table_rows), *((f"weight{n}", width) for n in range(layers))]:
            initializers.append(tensor := onnx.TensorProto(name=name, data_type=1, dims=[rows, width], data_location=1))
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))
            for start in range(0, rows, width):
                file.write((piece[: rows - start] + len(initializers)).data)
    for n in range(layers):
        nodes.append(helper.make_node("Transpose", [f"weight{n}"], [f"turned{n}"]))
        nodes.append(helper.make_node("MatMul", [f"y{n - 1}", f"turned{n}"], [f"product{n}"]))
        nodes.append(helper.make_node("Mul", [f"product{n}", "scale"], [f"scaled{n}"]))
        nodes.append(helper.make_node("Tanh", [f"scaled{n}"], [f"y{n}"]))
    initializers.append(numpy_helper.from_array(np.float32(0.01), "scale"))
    x = helper.make_tensor_value_info("x", onnx.TensorProto.INT64, ["batch"])
    path.write_bytes(model_of(nodes, initializers, nodes[-1].output[0], x, ["batch", width]).SerializeToString())


MODELS = {
    "2,000 nodes": lambda path: many_nodes(path, 2000),
    "20,000 nodes": lambda path: many_nodes(path, 20_000),
    "200,000 nodes": lambda path: many_nodes(path, 200_000),
    "3.1 GB of weights": large_weights,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="default: all")
    print("| Model | Nodes left | Seconds | Peak MiB |\n|---|--:|--:|--:|")
    for row in parser.parse_args().rows or range(len(MODELS)):
        name, write = list(MODELS.items())[row]
        with tempfile.TemporaryDirectory() as folder:
            write(source := Path(folder, "model.onnx"))
            left, seconds, peak = measure("fusewright", source, folder)
        print(f"| {name} | {left:,} | {seconds:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
