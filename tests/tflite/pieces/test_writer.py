"""A piece renumbers tensors, buffers and subgraphs, in every field that names one."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as lite

from outboard_workers.litert.formats import packing
from tests.hostile.packing import packed
from tests.hostile.samples import chain_of_nodes
from tests.support import fails

BLOCKS = lite.QuantizationDetails.BlockwiseQuantization
AXES = lite.QuantizationDetails.MultiAxisQuantization


def quantized(kind, details):
    """Tensors 0 to 2 are a chain, 3 is weights, 4 their scales, 5 the output, and 6 zero points."""
    model, random = chain_of_nodes(2), np.random.default_rng(0)
    graph, types = model.subgraphs[0], lite.TensorType
    for tensor in graph.tensors:
        tensor.shape = [1, 64]
    quantization = lite.QuantizationParametersT(detailsType=kind, details=details)
    graph.tensors += [
        lite.TensorT([4, 64], types.INT4, 1, "weights", quantization),
        lite.TensorT([4, 2], types.FLOAT16, 2, "scales"),
        lite.TensorT([1, 4], name="y"),
        lite.TensorT([4, 2], types.INT32, 3, "zeros"),
    ]
    stored = random.bytes(128), random.uniform(1, 2, 8).astype("f2").tobytes(), bytes(32)
    model.buffers += map(packing._AlignedBuffer, stored)
    dense = lite.BuiltinOperator.FULLY_CONNECTED
    model.operatorCodes.append(lite.OperatorCodeT(dense, version=12, builtinCode=dense))
    options = lite.BuiltinOptions.FullyConnectedOptions, lite.FullyConnectedOptionsT()
    graph.operators.append(lite.OperatorT(1, [2, 3, -1], [5], *options))
    graph.outputs = [5]
    return model


def last_piece(ob, model, folder, **cut):
    paths = ob.tflite.load(packed(model)).split(**cut).save(folder)
    return lite.ModelT.InitFromPackedBuf(paths[-1].read_bytes(), 0)


def test_blockwise_weights_give_the_same_bits(ob):
    content = packed(quantized(BLOCKS, lite.BlockwiseQuantizationT(4, -1, 32)))
    model, x = ob.tflite.load(content), np.linspace(-1, 1, 64, dtype="f")[None]
    assert model.run(x)["y"].all()
    for segments in (1, 2, 3):
        np.testing.assert_equal(model.split(segments=segments).run(x), model.run(x))


@pytest.mark.parametrize(
    ("kind", "details"),
    [
        (BLOCKS, lite.BlockwiseQuantizationT(4, 6, 32)),
        (AXES, lite.MultiAxisQuantizationT(4, 6, 32, [0, 1])),
    ],
)
def test_scales_and_zero_points_go_with_their_weights(ob, tmp_path, kind, details):
    piece = last_piece(ob, quantized(kind, details), tmp_path, at=[2])
    tensors = piece.subgraphs[0].tensors
    (got,) = [each.quantization.details for each in tensors if each.quantization]
    assert (tensors[got.scales].name, tensors[got.zeroPoints].name) == (b"scales", b"zeros")
    assert len(piece.buffers[tensors[got.scales].buffer].data) == 16


def test_scales_that_an_earlier_piece_computes_are_refused(ob):
    model = ob.tflite.load(packed(quantized(BLOCKS, lite.BlockwiseQuantizationT(1, -1, 32))))
    with fails("UNSUPPORTED", "parts tensor 3 from tensor 1"):
        model.split(at=[2])
