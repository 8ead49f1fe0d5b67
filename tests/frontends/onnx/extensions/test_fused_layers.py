"""The fused ops other than attention, and the experimental ones."""

import numpy as np
import pytest
from fused_nodes import FusedNode, below, integers
from onnx_oracle import parse, run

import fusewright as fw

SIZES = {"b": 3, "s": 5}, {"b": 1, "s": 1}
ROWS, IMAGES, TABLE = "b s 6", "b 4 s 7", (9, 6)
STREAMS = below("3 b s", 9, np.int64)


def old(op_type, *inputs, **attributes):
    return FusedNode(op_type, *inputs, domain="", opset=8, **attributes)


CASES = {
    "layer norm": old("LayerNormalization", ROWS, (6,), (6,), outputs=3, epsilon=0.1),
    "RMS norm of two axes": old("SimplifiedLayerNormalization", "b s 2 3", (2, 3), outputs=2, axis=2),
    "skip norm": FusedNode("SkipLayerNormalization", ROWS, ROWS, (6,), (6,), (6,), outputs=[True, False, False, True]),
    "skip norm, broadcast": FusedNode("SkipLayerNormalization", ROWS, "s 6", (6,), outputs=3, epsilon=0.5),
    "skip RMS norm": FusedNode("SkipSimplifiedLayerNormalization", ROWS, "1 s 6", (6,), (6,), outputs=4),
    "gated norm": FusedNode("GatedRMSNorm", ROWS, (3,), ROWS),
    "embeddings": FusedNode(
        "EmbedLayerNormalization",
        below("b s", 9),
        below("b s", 2),
        TABLE,
        TABLE,
        (2, 6),
        (6,),
        (6,),
        below("b s", 2),
        outputs=3,
    ),
    "embeddings at positions": FusedNode(
        "EmbedLayerNormalization",
        below("b s", 9),
        None,
        TABLE,
        TABLE,
        None,
        (6,),
        (6,),
        None,
        below("1 s", 9),
        outputs=2,
    ),
    "rotation": FusedNode("RotaryEmbedding", "b s 12", below("b s", 9, np.int64), (9, 3), (9, 3)),
    "rotation from a start": FusedNode(
        "RotaryEmbedding", "b 2 s 6", below("1", 4, np.int64), (9, 3), (9, 3), interleaved=1
    ),
    "rotation of a part": FusedNode(
        "RotaryEmbedding", "b s 12", below("b s", 9, np.int64), (9, 2), (9, 2), num_heads=2, rotary_embedding_dim=4
    ),
    "rotation in sections": FusedNode(
        "MRotaryEmbedding", "b s 24", STREAMS, TABLE, TABLE, num_heads=2, mrope_section=[1, 3, 2]
    ),
    "rotation in turns": FusedNode(
        "MRotaryEmbedding",
        "b 2 s 16",
        STREAMS,
        TABLE,
        TABLE,
        mrope_section=[3, 2, 1],
        mrope_layout=1,
        scale=1.5,
        num_heads=2,
        rotary_embedding_dim=12,
    ),
    "causal convolution": FusedNode(
        "CausalConvWithState", "b 6 s", (6, 1, 4), (6,), "b 6 3", outputs=2, activation="silu"
    ),
    "dilated causal convolution": FusedNode(
        "CausalConvWithState", "b s 2 3", (6, 1, 2), outputs=2, dilation=2, channels_last=1
    ),
    "gates": FusedNode("LinearAttentionGate", ROWS, (6,), (6,), ROWS, outputs=2),
    "gated delta rule": FusedNode(
        "LinearAttention", ROWS, ROWS, "b s 8", "b 4 3 2", "b s 4", "b s 4", outputs=2, q_num_heads=2, kv_num_heads=4
    ),
    "delta rule": FusedNode(
        "LinearAttention",
        ROWS,
        ROWS,
        ROWS,
        None,
        None,
        "b s 1",
        outputs=2,
        q_num_heads=2,
        kv_num_heads=2,
        update_rule="delta",
    ),
    "gated linear attention": FusedNode(
        "LinearAttention",
        "b s 12",
        ROWS,
        "b s 8",
        None,
        ROWS,
        outputs=2,
        q_num_heads=4,
        kv_num_heads=2,
        update_rule="gated",
        scale=0.7,
    ),
    "experts": FusedNode("MoE", ROWS, "b*s 5", (5, 4, 6), (5, 4), (5, 6, 4), (5, 6), k=2, activation_type="gelu"),
    "experts that tie": FusedNode("MoE", ROWS, below("b*s 5", 2, np.float32), (5, 4, 6), None, (5, 6, 4), k=2),
    "gated experts": FusedNode(
        "MoE",
        "s 6",
        "s 9",
        (9, 8, 6),
        None,
        (9, 6, 4),
        k=8,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        swiglu_limit=0.8,
        activation_alpha=1.7,
        activation_beta=1.0,
    ),
    "Gelu": FusedNode("Gelu", ROWS),
    "BiasGelu": FusedNode("BiasGelu", ROWS, (6,)),
    "FastGelu": FusedNode("FastGelu", ROWS, (6,)),
    "QuickGelu": FusedNode("QuickGelu", ROWS),
    "ScaledSiLU": FusedNode("ScaledSiLU", ROWS, alpha=0.3),
    "GatedAdd": FusedNode("GatedAdd", ROWS, ROWS, "b s 1"),
    "clipped convolution": FusedNode(
        "FusedConv",
        IMAGES,
        (6, 2, 3, 3),
        (6,),
        "b 6 s 7",
        group=2,
        pads=[1] * 4,
        activation="Clip",
        activation_params=[0.0, 1.5],
    ),
    "strided convolution": FusedNode(
        "FusedConv", IMAGES, (3, 4, 1, 3), strides=[2, 2], activation="HardSigmoid", activation_params=[0.3, 0.4]
    ),
    "leaky product": FusedNode("FusedGemm", "b s", "4 s", (4,), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    "scaled product": FusedNode("FusedGemm", "6 s", (6, 9), transA=1, alpha=0.5, activation="Tanh"),
    "transposed product": FusedNode("FusedMatMul", "b 6 s", TABLE, transA=1, transB=1, alpha=0.5),
    "product of heads": FusedNode("FusedMatMul", "s b 2 6", "s b 2 6", transBatchA=1, transBatchB=1, transB=1),
    "product with a vector": FusedNode("TransposeMatMul", "6", "b s 6", transA=1, transB=1),
    "distances": FusedNode("CDist", "s 6", TABLE, metric="euclidean"),
    "Affine": old("Affine", ROWS, alpha=2.0, beta=0.5),
    "ParametricSoftplus": old("ParametricSoftplus", ROWS, alpha=2.0, beta=0.5),
    "Scale": old("Scale", ROWS, scale=3.0),
    "ScaledTanh": old("ScaledTanh", ROWS, alpha=2.0, beta=0.5),
    "ThresholdedRelu": old("ThresholdedRelu", ROWS),
    "ImageScaler": old("ImageScaler", IMAGES, scale=0.5, bias=[0.0, 1.0, 2.0, 3.0]),
    "normalized channels": old("MeanVarianceNormalization", IMAGES, across_channels=0, normalize_variance=1),
    "centred images": old("MeanVarianceNormalization", IMAGES, across_channels=1, normalize_variance=0),
    "cropped borders": old("Crop", "b 2 s+3 7", border=[1, 2, 3, 1]),
    "cropped to a size": old("Crop", "b 2 s+3 7", border=[1, 2, 0, 0], scale=[2, 4]),
    "DynamicSlice": old(
        "DynamicSlice", ROWS, integers("1", lambda shape, s, **_: [s - 1], np.int64), np.array([-1]), np.array([2])
    ),
    "GatherND": FusedNode("GatherND", ROWS, below("4 2", 1)),
    "GridSample": FusedNode("GridSample", IMAGES, "b 2 3 2", padding_mode="border"),
    "Trilu": FusedNode("Trilu", ROWS, np.array(1), upper=0),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_onnx_runtime(name):
    CASES[name].check(*SIZES)


@pytest.mark.parametrize("name", ["skip norm", "embeddings", "BiasGelu", "transposed product"])
def test_a_batch_of_nothing_gives_nothing(name):
    node = CASES[name]
    session = fw.load(node.model)
    empty, full = (session.run(None, node.feeds(b=b, s=5)) for b in (0, 2))
    assert [x.shape for x in empty] == [(0, *x.shape[1:]) for x in full]


UNFUSED = {
    "BiasAdd": ([ROWS, "6", ROWS], {}, "y0 = Sum(x0, x1, x2)"),
    "BiasSplitGelu": (
        [ROWS, "6"],
        {},
        "t = Add(x0, x1) a, g = Split<axis=2, num_outputs=2>(t) h = Gelu(g) y0 = Mul(a, h)",
    ),
    "GemmFastGelu": ([ROWS, "6 4", "4"], {}, 'p = MatMul(x0, x1) t = Add(p, x2) y0 = Gelu<approximate="tanh">(t)'),
    "GroupNorm": (
        [IMAGES, "4", "4"],
        {"groups": 2, "activation": 0, "channels_last": 0},
        "y0 = GroupNormalization<num_groups=2>(x0, x1, x2)",
    ),
    "SkipGroupNorm": (
        ["b s 3 6", "6", "6", "b 1 1 6", "6"],
        {"groups": 3, "activation": 1, "outputs": 2},
        """y1 = Sum(x0, x3, x4) planes = Transpose<perm=[0, 3, 1, 2]>(y1)
        n = GroupNormalization<num_groups=3>(planes, x1, x2) g = Sigmoid(n) a = Mul(n, g)
        y0 = Transpose<perm=[0, 2, 3, 1]>(a)""",
    ),
}


@pytest.mark.parametrize("op_type", UNFUSED)
def test_an_op_for_gpus_agrees_with_its_unfused_form(op_type):
    inputs, attributes, text = UNFUSED[op_type]
    node, unfused = FusedNode(op_type, *inputs, **attributes), parse(f"g () => () {{ {text} }}", opset=21)
    unfused.graph.input.extend(node.model.graph.input)
    unfused.graph.output.extend(node.model.graph.output)
    node.check(SIZES[0], expected=lambda feeds: run(unfused, feeds))


@pytest.mark.parametrize(
    ("node", "sizes", "changes", "message"),
    [
        (CASES["embeddings"], {"s": 10}, {}, "embeddings for 9 positions, not 10"),
        (CASES["embeddings"], {"s": 1}, {"x0": np.int32([[9]])}, "the index 9 in the input 'x0'"),
        (CASES["embeddings"], {"s": 1}, {"x1": np.int32([[-1]])}, "the index -1"),
        (CASES["rotation from a start"], {"s": 5}, {"x1": np.array([5])}, "the index 9"),
        (old("Crop", IMAGES, border=[0, 2, 0, 0], scale=[4, 4]), {"s": 5}, {}, "does not lie within"),
        (FusedNode("BiasGelu", ROWS, (5,)), {"s": 5}, {}, r"\[5\], where \[6\] is needed"),
    ],
)
def test_operands_that_do_not_fit_are_reported(node, sizes, changes, message):
    with pytest.raises(fw.InputError, match=message):
        fw.load(node.model).run(None, node.feeds(b=1, **sizes) | changes)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (FusedNode("FusedConv", IMAGES, (3, 4, 1, 1), activation="Clip"), "without its parameters"),
        (FusedNode("FusedGemm", "s 6", (6, 2), activation="Mish"), "the activation Mish"),
        (FusedNode("CDist", "s 6", TABLE, metric="cosine"), "the metric cosine"),
        (old("ScaledTanh", ROWS, alpha=1.0), "without its beta"),
    ],
)
def test_other_forms_are_refused_on_loading(node, cause):
    with pytest.raises(fw.UnsupportedError, match=cause):
        fw.load(node.model)
