"""For each rewrite, draws a small model whose last node it should fit."""

import numpy as np
from ai_edge_litert import schema_py_generated as lite

from outboard_workers.litert.formats.editable import Node, Subgraph, Tensor
from tests.tflite.graphs import SAME, VALID, Net, constant, scaled

FLOAT, QUANTIZED = ("float32",), ("int8", "uint8")
#: By the rewrite's name: the function that draws, and whether every bit must be the same.
CASES = {}


def case(*names, exact=False):
    def register(draw):
        CASES.update(dict.fromkeys(names or [draw.__name__], (draw, exact)))

    return register


class Drawn(Net):
    def number(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def pick(self, *choices):
        return choices[self.number(0, len(choices) - 1)]

    def flag(self):
        return self.pick(False, True)

    def shape(self, low=1, high=5, largest=4):
        return [self.number(1, largest) for _ in range(self.number(low, high))]

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def scale(self, dtype, low=2, high=12):
        if dtype not in QUANTIZED:
            return None
        return scaled(self.number(low, high) / 100, np.iinfo(dtype).min + self.number(0, 255))

    def x(self, shape=None, types=FLOAT + QUANTIZED, dynamic=True):
        dtype = self.pick(*types)
        dynamic = dynamic and self.pick(False, False, True)
        return self.input(shape or self.shape(), dtype, self.scale(dtype), dynamic)

    def another(self, x, shape=None):
        return self.input(shape or x.shape, x.dtype, x.quantization, x.is_dynamic)

    def image(self, low=1, high=7, **choices):
        sides = [self.number(low, high) for _ in range(2)]
        return self.x([self.number(1, 2), *sides, self.number(1, 3)], **choices)

    def widths(self, x, most=2):
        return [[self.number(0, most), self.number(0, most)] for _ in x.shape]

    def pool(self, op, x, window, stride, padding, activation=0):
        fields = dict(zip(("filterHeight", "filterWidth"), window, strict=True))
        fields |= dict(zip(("strideH", "strideW"), stride, strict=True))
        fields |= {"padding": padding, "fusedActivationFunction": activation}
        return self.add(op, x, options=("Pool2D", fields))


@case(exact=True)
def as_reshape(g):
    x = g.x([*g.shape(1, 3), 1])
    if g.flag():
        g.add("SQUEEZE", x, options=("Squeeze", {"squeezeDims": [-1]}))
    else:
        g.add("EXPAND_DIMS", x, g.axis(len(x.shape) + 1))


@case(exact=True)
def split_as_slices(g):
    shape, lengths = g.shape(), g.shape(1, 6, 3)
    axis, even = g.axis(len(shape)), g.flag()
    shape[axis] = lengths[0] * len(lengths) if even else sum(lengths)
    x, count = g.x(shape), {"numSplits": len(lengths)}
    if even:
        g.add("SPLIT", axis, x, options=("Split", count), outputs=len(lengths))
    else:
        lengths[0] = g.pick(lengths[0], -1)
        x.signature = x.signature if axis % len(shape) else None
        g.add("SPLIT_V", x, lengths, axis, options=("SplitV", count), outputs=len(lengths))


@case(exact=True)
def unpack_as_slices(g):
    shape = g.shape()
    axis = g.axis(len(shape))
    x, fields = g.x(shape, dynamic=axis % len(shape)), {"axis": axis, "num": shape[axis]}
    g.add("UNPACK", x, options=("Unpack", fields), outputs=shape[axis])


@case(exact=True)
def pack_as_concatenation(g):
    x = g.x(g.shape(1, 4))
    parts = [x, *(g.another(x) for _ in range(g.number(0, 3)))]
    fields = {"axis": g.axis(len(x.shape) + 1), "valuesCount": len(parts)}
    g.add("PACK", *parts, options=("Pack", fields))


@case(exact=True)
def concatenate_in_groups(g):
    x = g.x()
    parts = [x, *(g.another(x) for _ in range(g.pick(0, 4, 8, 17)))]
    g.add("CONCATENATION", *parts, options=("Concatenation", {"axis": g.axis(len(x.shape))}))


@case(exact=True)
def gather_as_slices(g):
    shape = g.pick(g.shape(), [2, 9, 8, 2], [8, 9, 1, 4, 2])
    axis = g.axis(len(shape))
    size = shape[axis] = g.pick(shape[axis], 6, 12)
    every = np.arange(size)
    indices = g.pick(
        g.number(0, size - 1),
        g.random.integers(0, size, g.shape(1, 2, 3)),
        every[g.number(0, size - 1) :: g.number(1, 4)],
        every.repeat(g.number(2, 6)),
        every.reshape(2 - size % 2, -1).T.ravel(),
    )
    given = constant(indices, g.pick("int32", "int64"))
    g.add("GATHER", g.x(shape), given, options=("Gather", {"axis": axis}))


@case(exact=True)
def gather_nd_as_slices(g):
    x = g.x(g.shape(1, 4))
    rows = x.shape[: g.number(1, len(x.shape))]
    g.add("GATHER_ND", x, g.random.integers(0, rows, [*g.shape(1, 2, 3), len(rows)]))


@case(exact=True)
def strided_slice_as_slices(g):
    x = g.x(g.pick(g.shape(1, 4, 9), [1, 3, 10, 12]))
    kinds = [g.pick("range", "range", "all", "shrink") for _ in x.shape]
    sizes = list(x.shape)
    if g.flag():
        place = g.number(0, len(kinds) - 1)
        if g.flag():
            kinds[place] = "ellipsis"
        else:
            kinds.insert(place, "newAxis")
            sizes.insert(place, 1)
    masks, bounds = dict.fromkeys(("begin", "end", "shrinkAxis", "ellipsis", "newAxis"), 0), []
    for place, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        begin, step = g.axis(size), g.pick(1, 2, 3, -1, -2) if kind == "range" else 1
        end = begin % size + step * g.number(1, 9) if kind == "range" else begin + 1
        set_masks = {
            "all": ["begin", "end"],
            "shrink": ["shrinkAxis"],
            "range": ["end"] * (end < 0),
        }
        for name in set_masks.get(kind, [kind]):
            masks[name] |= 1 << place
        bounds.append((begin, end, step))
    fields = {f"{name}Mask": bits for name, bits in masks.items()}
    g.add("STRIDED_SLICE", x, *zip(*bounds, strict=True), options=("StridedSlice", fields))


@case(exact=True)
def reverse_as_slices(g):
    x = g.x()
    g.add("REVERSE_V2", x, [g.axis(len(x.shape))])


@case(exact=True)
def tile_as_concatenation(g):
    x = g.x(g.shape(1, 4, 3))
    if g.flag():
        g.add("TILE", x, [g.pick(1, 1, 2, 6) for _ in x.shape])
    else:
        x.signature = None
        wanted = [size if size > 1 else g.number(1, 5) for size in x.shape]
        g.add("BROADCAST_TO", x, g.shape(0, 1) + wanted)
        g.nodes[-1].version = 2


@case(exact=True)
def resize_as_copies(g):
    x = g.image()
    size = [g.pick(side * 2, side * 3, side * 8, g.number(1, 20)) for side in x.shape[1:3]]
    fields = g.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    g.add("RESIZE_NEAREST_NEIGHBOR", x, size, options=("ResizeNearestNeighbor", fields))


@case(exact=True)
def mirror_pad_as_slices(g):
    x, symmetric = g.x(g.shape(1, 4)), g.number(0, 1)
    widths = [[g.number(0, size - 1 + symmetric) for _ in range(2)] for size in x.shape]
    g.add("MIRROR_PAD", x, widths, options=("MirrorPad", {"mode": symmetric}))


@case("pad_with_zeros_then_add", "pad_as_concatenation", exact=True)
def _(g):
    x = g.x(g.shape(1, 4), types=FLOAT * 2 + QUANTIZED)
    fill = g.values((), x.dtype) if x.quantization else g.pick(0, 2.5, -np.inf)
    g.add("PADV2", x, g.widths(x), constant(fill, x.dtype, x.quantization))


@case(exact=True)
def narrow_indices(g):
    x = g.x(g.shape(1, 4))
    if g.flag():
        g.add("PAD", x, constant(g.widths(x), "int64"))
    else:
        starts = [g.number(0, size - 1) for size in x.shape]
        g.add("SLICE", x, constant(starts, "int64"), constant([-1] * len(starts), "int64"))


@case(exact=True)
def space_to_batch_as_transpose(g):
    x, block = g.image(), g.shape(2, 2, 3)
    before = [g.number(0, 2) for _ in block]
    widths = [[n, -(size + n) % k] for n, size, k in zip(before, x.shape[1:], block, strict=False)]
    g.add("SPACE_TO_BATCH_ND", x, block, widths)


@case(exact=True)
def batch_to_space_as_transpose(g):
    block = g.shape(2, 2, 3)
    x = g.x([block[0] * block[1] * g.number(1, 2), 3, 4, 2])
    g.add("BATCH_TO_SPACE_ND", x, block, [[g.number(0, 1), g.number(0, 1)] for _ in block])


@case()
def elementwise_in_fewer_axes(g):
    x = g.x(g.shape(5, 5, 3))
    if x.dtype == "float32" and g.flag():
        g.add("TANH", x)
    else:
        other = [g.pick(1, size, size) for size in x.shape][g.number(1, 4) :]
        g.add("ADD", x, g.input(other, x.dtype, x.quantization), options=("Add",))


@case(exact=True)
def concatenation_in_fewer_axes(g):
    x = g.x(g.shape(5, 6, 3))
    fields = {"axis": g.axis(len(x.shape))}
    g.add("CONCATENATION", x, g.another(x), options=("Concatenation", fields))


@case()
def batch_in_fewer_axes(g):
    x = g.x(g.shape(5, 5, 3), FLOAT)
    if g.flag():
        g.add("SOFTMAX", x, options=("Softmax", {"beta": 1.0}))
    else:
        g.add("BATCH_MATMUL", x, g.another(x), options=("BatchMatMul", {"adjY": True}))


@case()
def reduction_in_fewer_axes(g):
    x = g.x(g.shape(5, 6, 3), FLOAT)
    axes = sorted({g.axis(len(x.shape)) % len(x.shape) for _ in range(2)})
    op = g.pick("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    g.add(op, x, axes, options=("Reducer", {"keepDims": g.flag()}))


@case(exact=True)
def window_in_fewer_axes(g):
    x = g.x(g.shape(5, 5, 3), dynamic=False)
    if g.flag():
        g.add("PAD", x, g.widths(x, 1))
    else:
        starts = [g.number(0, size - 1) for size in x.shape]
        g.add("SLICE", x, starts, [g.pick(-1, 1) for _ in starts])


@case(exact=True)
def transpose_in_fewer_axes(g):
    x = g.x([g.pick(1, 2, 2, 3) for _ in range(g.number(5, 6))])
    g.add("TRANSPOSE", x, g.random.permutation(len(x.shape)))


@case(exact=True)
def max_pool_with_own_padding(g):
    x, window, stride = g.image(4, 9), g.number(2, 5), g.number(1, 2)
    sides = [g.pick([(window - 1) // 2, window // 2], [g.number(0, 2), g.number(0, 2)])] * 2
    widths = [[0, 0], *sides, [0, 0]]
    if g.flag():
        padded = g.add("MIRROR_PAD", x, widths, options=("MirrorPad", {"mode": g.number(0, 1)}))
    else:
        lowest = np.iinfo(x.dtype).min if x.quantization else -np.inf
        padded = g.add("PADV2", x, widths, constant(lowest, x.dtype, x.quantization))
    window = min(window, *(side + sum(sides[0]) for side in x.shape[1:3]))
    g.pool("MAX_POOL_2D", padded, [window] * 2, [stride] * 2, VALID)


@case()
def pool_then_subsample(g):
    op, window = g.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), g.shape(2, 2, 2)
    g.pool(op, g.image(2, 9), window, [g.number(1, 4), 3], g.pick(SAME, VALID))


@case()
def average_pool_as_mean(g):
    x = g.image()
    g.pool("AVERAGE_POOL_2D", x, x.shape[1:3], g.pick(x.shape[1:3], (1, 1)), g.pick(SAME, VALID))


@case()
def average_pool_as_convolution(g):
    x, padding = g.image(4, 8), g.pick(VALID, VALID, SAME)
    g.pool("AVERAGE_POOL_2D", x, g.shape(2, 2), g.shape(2, 2, 2), padding, g.pick(0, 1, 3))


@case()
def mean_as_average_pool(g):
    g.add("MEAN", g.image(), g.pick([1, 2], [2, -3]), options=("Reducer", {"keepDims": g.flag()}))


@case()
def softmax_without_nan(g):
    x, lowest = g.x([*g.shape(1, 3), g.number(2, 5)], FLOAT), np.finfo(np.float32).min

    def masked(shape, _):
        scores = g.values(shape)
        for value in (lowest, -np.inf):
            scores[g.random.random(shape) < 0.2] = value
            scores[g.random.random(shape[:-1]) < 0.2] = value
        return scores

    g.given[x] = masked
    weights = g.add("SOFTMAX", x, options=("Softmax", {"beta": 1.0}))
    is_nan = g.add("NOT_EQUAL", weights, weights, dtype="bool")
    g.add("SELECT_V2", is_nan, constant(0, "float32"), weights, dtype="float32")


@case(exact=True)
def select_as_clamp(g):
    x = g.x([*g.shape(1, 3), g.number(2, 5)], FLOAT)
    g.given[x] = lambda shape, _: np.where(g.values(shape) > 6, -np.inf, g.values(shape))
    shape = [1, *(g.pick(1, size) for size in x.shape[1:])]
    mask = g.input(shape, "bool") if g.flag() else constant(g.values(shape, "bool"), "bool")
    other = g.another(x) if g.flag() else constant(g.pick(0, -1e9, -np.inf), "float32")
    g.add("SELECT_V2", mask, *[x, other][:: g.pick(1, -1)], dtype="float32")


def coordinates(g, rows, columns, count):
    """The row and the column of each channel's peak, as a keypoint decoder finds them."""
    heat = g.x([rows * columns, count], dynamic=False)
    g.given[heat] = lambda shape, dtype: g.values(shape, dtype) // 3  # With ties.
    peak = g.add("ARG_MAX", heat, 0, options=("ArgMax", {"outputType": 2}), **INDEX)
    row = g.add("FLOOR_DIV", peak, columns)
    if g.flag():
        return row, g.add("FLOOR_MOD", peak, columns)
    return row, g.add("SUB", peak, g.add("MUL", row, columns, options=("Mul",)), options=("Sub",))


INDEX = {"dtype": "int32", "quantization": None}


@case(exact=True)
def index_in_float(g):
    g.add("CAST", g.pick(*coordinates(g, *g.shape(3, 3, 9))), dtype="float32")


@case(exact=True)
def gather_as_products(g):
    rows, columns, count = g.number(2, 7), *g.shape(2, 2, 7)
    fields = {"axis": 1, "valuesCount": 2}
    indices = g.add("PACK", *coordinates(g, rows, columns, count), options=("Pack", fields))
    g.add("GATHER_ND", g.x([rows, columns, *g.shape(0, 2)], dynamic=False), indices)


@case(exact=True)
def clamp_as_maximum_and_minimum(g):
    g.add(g.pick("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), g.x(types=FLOAT))


@case()
def hard_swish_as_product(g):
    g.add("HARD_SWISH", g.x(types=FLOAT))


@case()
def leaky_relu_as_sum(g):
    x = g.x(g.shape(1, 4), FLOAT)
    if g.flag():
        g.add("PRELU", x, g.another(x))
    else:
        g.add("LEAKY_RELU", x, options=("LeakyRelu", {"alpha": g.pick(0.1, 2.0, -0.5)}))


@case()
def as_multiplication(g):
    x, op = g.x(g.shape(1, 4), FLOAT), g.pick("SQUARE", "NEG", "SQUARED_DIFFERENCE")
    g.add(op, x, *([g.another(x)] if op == "SQUARED_DIFFERENCE" else []))


@case()
def power_as_products(g):
    x, exponent = g.x(g.shape(1, 4), FLOAT), g.pick(0.5, -0.5, -3, -1, 1, 2, 3, 5, 8)
    if abs(exponent) < 1:
        g.given[x] = lambda shape, _: np.abs(g.values(shape))
    g.add("POW", x, constant(exponent, "float32"))


@case()
def sum_in_pairs(g):
    x = g.x(types=FLOAT)
    g.add("ADD_N", x, *(g.another(x) for _ in range(g.number(1, 4))))


@case()
def divide_then_floor(g):
    x = g.x(g.shape(1, 4), FLOAT)
    g.add("FLOOR_DIV", x, g.another(x))


@case()
def scale_before_softmax(g):
    g.add("SOFTMAX", g.x(types=FLOAT), options=("Softmax", {"beta": g.pick(0.25, 3.0)}))


@case()
def log_softmax_in_steps(g):
    g.add("LOG_SOFTMAX", g.x(g.shape(1, 4), FLOAT))


@case()
def normalization_in_steps(g):
    x, size = g.x(g.shape(1, 4), FLOAT), g.pick(1, 1e-8, 0)
    g.given[x] = lambda shape, _: g.values(shape) * np.float32(size)
    g.add("L2_NORMALIZATION", x, options=("L2Norm",))


@case()
def running_sum_as_product(g):
    x, fields = g.x(types=FLOAT), {"exclusive": g.flag(), "reverse": g.flag()}
    g.add("CUMSUM", x, g.axis(len(x.shape)), options=("Cumsum", fields))


@case()
def computed_weights_as_product(g):
    x, units = g.x(g.shape(2, 3), FLOAT), g.number(1, 4)
    weights, bias = g.input([units, x.shape[-1]]), g.input([units]) if g.flag() else None
    fields = {"keepNumDims": g.flag(), "fusedActivationFunction": g.number(0, 3)}
    g.add("FULLY_CONNECTED", x, weights, bias, options=("FullyConnected", fields))


@case()
def through_float(g):
    x = g.image(2, 6, types=QUANTIZED)
    op = g.pick("HARD_SWISH", "SOFTMAX", "AVERAGE_POOL_2D", "QUANTIZE", "MAXIMUM", "GELU", "SUB")
    if op == "SOFTMAX":
        fractions = scaled(1 / 256, np.iinfo(x.dtype).min)
        g.add(op, x, options=("Softmax", {"beta": 1.0}), quantization=fractions)
    elif op == "AVERAGE_POOL_2D":
        g.pool(op, x, [3, 2], [1, 2], SAME)
    elif op == "QUANTIZE":
        g.add(op, x, dtype=(dtype := g.pick(*QUANTIZED)), quantization=g.scale(dtype))
    elif op in ("MAXIMUM", "SUB"):
        g.add(op, x, constant(g.values(x.shape[3:], x.dtype), x.dtype, x.quantization))
    else:
        g.add(op, x, options=("Gelu",) if op == "GELU" else None, quantization=g.scale(x.dtype))


@case()
def as_fused_addition(g):
    x = g.x(types=QUANTIZED)
    g.add(g.pick("RELU", "RELU6", "RELU_N1_TO_1", "QUANTIZE"), x, quantization=g.scale(x.dtype))


@case()
def rescale_before_concatenation(g):
    shape = g.shape(1, 4)
    parts = [g.input(shape, "uint8", g.scale("uint8")) for _ in range(g.number(2, 4))]
    g.add("CONCATENATION", *parts, options=("Concatenation", {"axis": g.axis(len(shape))}))


@case(exact=True)
def drop_added_zero(g):
    x, op = g.x(types=QUANTIZED), g.pick("Add", "Sub")
    g.add(op.upper(), x, constant([7], x.dtype, scaled(1e-8, 7)), options=(op,))


@case(exact=True)
def negligible_result_as_zero(g):
    shape, dtype, op = g.shape(1, 4), g.pick(*QUANTIZED), g.pick("Add", "Sub", "Mul")
    parts = [g.input(shape, dtype, scaled(g.pick(1e-5, 3e-5, 1e-4, 1e-3), 9)) for _ in range(2)]
    g.add(op.upper(), *parts, options=(op,), quantization=g.scale(dtype))


@case()
def hard_swish_in_integers(g):
    x = g.x(types=QUANTIZED)
    g.add("HARD_SWISH", x, quantization=g.scale(x.dtype))


@case(exact=True)
def reshape_with_constant_shape(g):
    x = g.input([g.number(1, 3), 4, 6], dynamic=True)
    sizes = g.add("SHAPE", x, options=("Shape", {"outType": 2}), dtype="int32")
    batch = g.add(
        "STRIDED_SLICE", sizes, [0], [1], [1], options=("StridedSlice", {"shrinkAxisMask": 1})
    )
    doubled = g.pick(False, True) and g.add("MUL", batch, 2, options=("Mul",))
    wanted = (
        [doubled, g.pick(-1, 12)] if doubled else g.pick([batch, -1], [3, batch, 8], [batch, 2, -1])
    )
    g.add("RESHAPE", x, g.add("PACK", *wanted, options=("Pack", {"valuesCount": len(wanted)})))


@case()
def correct_depth_multiplier(g):
    x = g.image(2, 5, types=("float32", "int8"))
    channels = x.shape[3] * g.number(1, 2)
    weights = constant(
        g.values([1, 2, 2, channels], x.dtype), x.dtype, x.quantization and scaled(0.002)
    )
    if x.quantization:
        bias = constant(
            np.arange(channels), "int32", scaled(x.quantization.scale * weights.quantization.scale)
        )
    else:
        bias = constant(g.values([channels]), "float32")
    fields = {"padding": SAME, "strideH": 1, "strideW": 1, "depthMultiplier": 0}
    g.add("DEPTHWISE_CONV_2D", x, weights, bias, options=("DepthwiseConv2D", fields))


@case()
def activation_after_transpose_conv(g):
    x, channels = g.image(types=("float32", "int8"), dynamic=False), g.number(1, 3)
    scale = x.quantization and scaled(0.002)
    weights = constant(g.values([channels, 2, 2, x.shape[3]], x.dtype), x.dtype, scale)
    if scale:
        bias = constant(np.arange(channels), "int32", scaled(x.quantization.scale * scale.scale))
    else:
        bias = constant(g.values([channels]), "float32")
    shape = [x.shape[0], 2 * x.shape[1], 2 * x.shape[2], channels]
    fields = {"strideH": 2, "strideW": 2, "fusedActivationFunction": g.number(0, 3)}
    operands = [shape, weights, x, bias][: g.number(3, 4)]
    g.add("TRANSPOSE_CONV", *operands, options=("TransposeConv", fields))
    g.nodes[-1].version = 4


@case(exact=True)
def dense_weights(g):
    rows, columns = g.shape(2, 2, 6)
    kept = g.random.random((rows, columns)) < 0.5
    kept[0, 0] = True
    vectors = np.append(0, kept.sum(1).cumsum()), kept.nonzero()[1]
    segments, indices = (lite.Int32VectorT(each.tolist()) for each in vectors)
    axes = [
        lite.DimensionMetadataT(0, rows),
        lite.DimensionMetadataT(1, 0, 1, segments, 1, indices),
    ]
    weights = Tensor("weights", "float32", (rows, columns), None, g.values(kept.sum()).tobytes())
    weights.table = lite.TensorT(sparsity=lite.SparsityParametersT([0, 1], None, axes))
    g.add("ADD", g.input([rows, columns]), g.add("DENSIFY", weights), options=("Add",))


@case()
def inline_composite(g):
    x = g.x(g.shape(1, 4), FLOAT, dynamic=False)
    given, inner, result = (x.like(name) for name in ("given", "inner", "result"))
    body = [
        Node(g.pick("TANH", "ABS"), [given], [inner]),
        Node("MAXIMUM", [inner, given], [result]),
    ]
    g.subgraphs.append(Subgraph([given], [result], body))
    g.add("STABLEHLO_COMPOSITE", x)
    g.nodes[-1].options = lite.StableHLOCompositeOptionsT("test.composite", 1, [0])
