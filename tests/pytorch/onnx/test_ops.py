"""Each ONNX op against onnxruntime, and its gradient against finite differences."""

import re
from itertools import product

import numpy as np
import pytest

from tests.pytorch.onnx_models import assert_close, in_onnxruntime, noise, written

SHAPE = (2, 4, 7, 6)
#: What the cases may read, beside x and z. A tuple is the shape of some noise.
ARRAYS = {
    "w": (6, 2, 3, 2),
    "wt": (4, 3, 3, 2),
    "b": (6,),
    "m": (6, 5),
    "c4": (4,),
    "d4": (4,),
    "w1": (3, 4, 2),
    "w3": (2, 1, 2, 2, 2),
    "slope": (4, 1, 1),
    "p4": [0.5, 1, 2, 3.0],
    "half": 0.5,
    "low": -0.3,
    "one": 1,
    "i0": [0],
    "i1": [1],
    "i2": [2],
    "last": [-1],
    "hw": [2, 3],
    "rows": [-1, 6],
    "line": [0, 0, -1],
    "cube": [2, 1, 4, 7, 6],
    "cuts": [1, 3],
    "picks": [[0, -1], [1, 1]],
    "starts": [-2, 1],
    "ends": [-99, 99],
    "steps": [-2, 2],
    "pads": [0, 0, 2, 1, 0, 0, 1, 3],
    "crops": [0, 0, -1, 2, 0, 1, 1, -2],
    "yes": True,
    "scales": [1, 1, 1.7, 0.6],
    "sizes": [2, 4, 3, 15],
    "copies": [1, 2, 1, 2],
    "flags": [True, False, True],
    "corner": [[0, 1], [1, -1]],
    "square": [2, 4, 6, 6],
    "regions": [[0, 1, 1, 9, 12.0], [1, 4.6, 3, 30, 5]],
}
UNARY = "Abs Atan Ceil Cos Cosh Erf Exp Floor HardSwish Identity Neg Relu Round Sigmoid Sign Sin"
UNARY += " Sinh Softplus Softsign Tanh Elu Celu Selu LeakyRelu HardSigmoid ThresholdedRelu Shape"
UNARY += " Size Flatten Softmax LogSoftmax Dropout GlobalAveragePool GlobalMaxPool Transpose"
WINDOWS = [
    "strides = [2, 2]",
    "pads = [1, 1, 1, 1], strides = [2, 3]",
    "pads = [0, 1, 2, 0], strides = [3, 1]",
    'auto_pad = "SAME_UPPER", strides = [2, 1]',
    'auto_pad = "SAME_LOWER"',
    'auto_pad = "VALID"',
    "dilations = [2, 2], pads = [1, 0, 0, 1]",
]
POOLS = [f"kernel_shape = [3, 2], {w}, ceil_mode = {c}" for w, c in product(WINDOWS, (0, 1))]
PLACINGS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROWS = "r = Reshape(x, rows) "
CASES = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"s = Sigmoid(x) y = {op}(s)" for op in ("Acos", "Asin", "Log", "Reciprocal", "Sqrt", "Tan")),
    *(f"y = {op}(x, z)" for op in ("Add", "Sub", "Mul", "Equal", "Greater", "Less", "CastLike")),
    *(f"y = {op}(x, z, b)" for op in ("Max", "Min", "Sum")),
    *(
        f"p = GreaterOrEqual(x, z) q = LessOrEqual(x, low) n = Not(q) "
        f"k = {op}(p, n) y = Where(k, x, z)"
        for op in ("And", "Or", "Xor")
    ),
    "y = Mean(x, z, x)",
    "e = Exp(z) y = Div(x, e)",
    "s = Shape(x) n = Neg(s) d = Div(n, i2) k = Mod(n, copies) y = Concat <axis = 0> (d, k)",
    "y = Mod <fmod = 1> (x, half)",
    "s = Sigmoid(x) y = Pow(s, b)",
    "l = Log(x) y = IsNaN(l)",
    "f = Floor(x) r = Reciprocal(f) y = IsInf(r)",
    "y = Cast <to = 6> (x)",
    "y = Clip(x, low, half)",
    'y = Clip(x, "", half)',
    "y = PRelu(x, slope)",
    "y = PRelu(x, b)",
    "y = HardSigmoid <alpha = 0.16666667> (x)",
    "y = CumSum <exclusive = 1, reverse = 1> (x, one)",
    'y = Einsum <equation = "nchw,wk->nkh"> (x, m)',
    *(
        f"s = Sigmoid(x) y = Reduce{op} <axes = [1, -1], keepdims = 0> (s)"
        for op in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
    ),
    "y = ReduceSum(x, hw)",
    "y = ReduceSum <noop_with_empty_axes = 1> (x)",
    "y = ReduceMean(x)",
    "y = MatMul(x, m)",
    ROWS + "y = Gemm <alpha = 0.5> (r, m)",
    ROWS + "y = Gemm <transA = 1, alpha = 2.0, beta = 0.5> (r, r, b)",
    ROWS + "y = Gemm <transB = 1> (r, r, half)",
    "y = BatchNormalization <epsilon = 0.1> (x, c4, d4, c4, p4)",
    "y = InstanceNormalization(x, c4, d4)",
    "y = LayerNormalization(x, b, b)",
    "y = LayerNormalization <axis = 2> (x, b)",
    "y = LpNormalization <axis = 1> (x)",
    "y = LRN <size = 3, alpha = 0.7, bias = 2.0> (x)",
    *(f"y = Conv <group = 2, {each}> (x, w, b)" for each in WINDOWS),
    *(f"y = ConvTranspose <group = 2, {each}> (x, wt, b)" for each in WINDOWS),
    "y = ConvTranspose <strides = [2, 2], output_padding = [1, 0]> (x, wt)",
    "y = ConvTranspose <strides = [2, 2], output_shape = [14, 11]> (x, wt)",
    "r = Reshape(x, line) y = Conv <pads = [2, 0]> (r, w1)",
    "r = Reshape(x, cube) y = Conv(r, w3)",
    "r = Reshape(x, cube) y = AveragePool <kernel_shape = [5, 1, 2], pads = [2,0,0,2,0,0]> (r)",
    "r = Reshape(x, line) y = MaxPool <kernel_shape = [3]> (r)",
    *(f"y, i = MaxPool <{each}> (x)" for each in POOLS),
    *(f"y = MaxPool <{each}> (x)" for each in POOLS[:6]),
    *(
        f"y = AveragePool <{each}, count_include_pad = {counted}> (x) # 19"
        for each, counted in product(POOLS, (0, 1))
    ),
    *(
        f'y = Resize <mode = "{mode}", coordinate_transformation_mode = "{placing}"> (x, {how})'
        for mode, placing, how in product(
            ("nearest", "linear", "cubic"), PLACINGS, ('"", scales', '"", "", sizes')
        )
    ),
    'y = Resize <nearest_mode = "ceil", axes = [3, 2]> (x, "", "", hw) # 18',
    'y = Resize <mode = "cubic", exclude_outside = 1> (x, "", scales)',
    'y = Resize <mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric"> '
    '(x, "", scales) # 19',
    "u = Unsqueeze(x, steps) y = Squeeze(u, i2)",
    "g = GlobalMaxPool(x) y = Squeeze(g)",
    "s = Shape <start = 1> (x) k = ConstantOfShape(s) e = Expand(b, s) y = Add(k, e)",
    "n = Size(x) y = Range(one, n, one)",
    "y = Tile(x, copies)",
    "y, i = Split <axis = 1> (x, cuts)",
    "y, i = Split <axis = 2, num_outputs = 2> (x) # 18",
    "y = Slice(x, starts, ends, hw, steps)",
    "y = Slice(x, i1, i2)",
    "y = Pad(x, crops, half)",
    *(f'y = Pad <mode = "{mode}"> (x, pads) # 19' for mode in ("edge", "reflect", "wrap")),
    *(f'y = DepthToSpace <blocksize = 2, mode = "{mode}"> (x)' for mode in ("DCR", "CRD")),
    'r = Resize(x, "", "", square) y = SpaceToDepth <blocksize = 2> (r)',
    "y = Trilu <upper = 0> (x, one)",
    "y = Gather <axis = 2> (x, picks)",
    "y = Gather <axis = -1> (x, one)",
    ROWS + "y = GatherElements <axis = 1> (r, picks)",
    "y = GatherND <batch_dims = 1> (x, corner)",
    ROWS + "g = GatherElements(r, picks) n = Neg(g) y = ScatterElements(r, corner, n)",
    'g = GatherND(z, corner) y = ScatterND <reduction = "add"> (x, corner, g)',
    "y = Compress <axis = 1> (x, flags)",
    "r = Relu(x) y = NonZero(r)",
    "r = Round(x) y, i = TopK <axis = 2> (r, i2)",
    "r = Round(x) y = ArgMax <axis = 1, select_last_index = 1> (r)",
    "y = ArgMin <keepdims = 0> (x)",
    "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, regions)",
    "r = Reshape(x, line) k = Transpose <perm = [0, 2, 1]> (r) s = Reshape(z, line) "
    "n = Size(b) y = NonMaxSuppression(k, s, n, half, low)",
    "y = If(yes) <then_branch = t () => (a) { a = Add(x, b) }, "
    "else_branch = e () => (n) { n = Neg(x) }>",
    ROWS + "y, i = Scan(b, r) <num_scan_inputs = 1, body = s (float[6] h, float[6] row) => (a, n) "
    "{ k = Mul(h, half) a = Add(k, row) n = Neg(a) }>",
    "y = Mish(x) # 18",
    "y = GroupNormalization <num_groups = 2> (x, c4, d4) # 21",
    'y = Gelu <approximate = "tanh"> (x) # 20',
    "y = Gelu(x) # 20",
    "y = RMSNormalization(x, b) # 23",
    "y = Swish <alpha = 0.5> (x) # 24",
    "y = Softmax <axis = 2> (x) # 9",
    'y = Upsample <mode = "nearest", scales = [1.0, 1.0, 2.0, 3.0]> (x) # 7',
    "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2]> (x) # 9",
    "y = Clip <min = 0.0, max = 0.5> (x) # 9",
    "y = Dropout <ratio = 0.3> (x) # 8",
    "y = Slice <starts = [1], ends = [3], axes = [1]> (x) # 9",
]
#: Their slopes are zero, or change within a finite difference's step for some elements.
ROUGH = re.compile(r"Ceil|Floor|Round|Sign|Thresholded|Mod|Where|Max|Min|Shape|Size|Cast <")


@pytest.fixture(scope="module")
def pytorch(workers):
    with workers.new_client() as client:
        yield client.pytorch


@pytest.mark.parametrize("case", CASES)
def test_an_op_equals_onnxruntimes(pytorch, case):
    body, _, opset = case.partition(" # ")
    used = set(re.findall(r"\w+", body))
    file = written(
        body,
        {"x": SHAPE, "z": SHAPE},
        "y i" if "y, i" in body else "y",
        int(opset or 17),
        **{name: value for name, value in ARRAYS.items() if name in used},
    )
    x, z = noise("x", *SHAPE), noise("z", *SHAPE)
    wanted = in_onnxruntime(file, x, z)
    model = pytorch.load(file, verify=False)
    assert_close(model.run({"x": x, "z": z}).values(), wanted)
    if wanted[0].dtype != np.float32 or ROUGH.search(body):
        return

    given, weights = pytorch.place(x, requires_grad=True), noise("weights", *wanted[0].shape)
    pytorch.backward(model.forward({"x": given, "z": z})["y"], weights)
    if "Dropout" in body or "BatchNorm" in body:  # Train mode differs, and has tests of its own.
        return
    step = noise("step", *SHAPE) * 1e-3
    ahead, behind = (in_onnxruntime(file, x + each, z)[0] for each in (step, -step))
    terms = pytorch.grad(given) * step
    assert ((ahead - behind) * weights).sum() / 2 == pytest.approx(
        terms.sum(), abs=0.01 * float(np.linalg.norm(terms))
    )
