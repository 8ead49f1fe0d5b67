"""The ONNX front end: `optimize` rewrites a model into a smaller one, and `load` runs one on generated kernels.

A model becomes a graph of the compiler's own IR. Each ONNX node is one `Operator`, which stays in its model's opset
and remembers its source, so that it is written back as it was. Interning nodes is then CSE, except for random,
quantizing and unknown ops.

    io/        files to a `Model`, a `Model` to a graph, and back
    ops/       each standard op's shapes, reference and lowering
    extensions/  the same for the ops of ONNX Runtime's own domain and of `ai.onnx.ml`
    rules/     local rewrites
    passes/    passes over the whole graph, and the pipeline that runs them and the rules to a fixed point
    check/     runs the original and the result, and compares them
    session/   a loaded model: lowers the optimized graph, compiles it and runs it

    facts        types, which hold whatever is known of a value
    attributes   the attributes of a node
    operator     `Operator`, the base class of all ops
    nodes        the other nodes: inputs, weights, absent operands, and the parts of a node with several outputs
    library      the onnx package's schemas, and its inference and reference for the ops that have none of ours
    interpreter  runs a graph by its ops' references
    job          one run of the optimizer, from the options to a checked model

`optimize` is in `api`, which imports the rest only when it is called. `load` is in `fusewright.onnxruntime`.
"""
