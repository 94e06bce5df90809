"""The layers with which SSD turns predictions into boxes."""

import math
from typing import Any

import numpy as np

from outboard.caffe.v1.schema_pb2 import PriorBoxParameter
from outboard_workers.caffe.layers.base import (
    LOWEST,
    Bottoms,
    LayerType,
    Rearranging,
    Shapes,
    Site,
    Tops,
    as_image,
    require,
    require_image,
)
from outboard_workers.caffe.layers.onnx_builder import Graph, Size, Value, as_float, concat, smaller

MAX_PRIOR_SETTINGS = 256  # Limit: Sizes, ratios and variances of a PriorBox (INVALID_MODEL)
_SAME_RATIO = 1e-6


class PriorBox(Rearranging):
    """One set of boxes serves the whole batch: their corners, then their variances."""

    settings_field = "prior_box_param"
    bottoms = 2

    def box_sizes(self) -> list[tuple[float, float]]:
        """The width and height of each box at one place. Caffe truncates the given sizes."""
        settings, ratios, sizes = self.settings, [1.0], []
        for ratio in settings.aspect_ratio:
            if all(abs(ratio - seen) >= _SAME_RATIO for seen in ratios):
                ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
        for index, side in enumerate(map(int, settings.min_size)):
            larger = [math.sqrt(side * int(each)) for each in settings.max_size[index : index + 1]]
            sizes += [(square, square) for square in (side, *larger)]
            sizes += [(side * math.sqrt(r), side / math.sqrt(r)) for r in ratios[1:]]
        return sizes

    def given(self, both: str, stem: str) -> tuple[float, float] | None:
        """The width and height that a setting gives, as one field or as two."""
        settings, apart = self.settings, [f"{stem}_w", f"{stem}_h"]
        if any(map(settings.HasField, apart)):
            require(not settings.HasField(both), f"it has both {both} and {stem}_h or {stem}_w")
        elif not settings.HasField(both):
            return None
        width, height = (getattr(settings, both) or getattr(settings, name) for name in apart)
        require(width > 0 and height > 0, f"{both}, {stem}_h and {stem}_w must be positive")
        return width, height

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings = self.settings
        numbers = (
            *settings.min_size,
            *settings.max_size,
            *settings.aspect_ratio,
            *settings.variance,
        )
        require(settings.min_size, "it needs a min_size")
        require(len(numbers) <= MAX_PRIOR_SETTINGS, f"it has over {MAX_PRIOR_SETTINGS} numbers")
        require(all(0 < n < math.inf for n in numbers), "its sizes and ratios must be positive")
        require(
            len(settings.max_size) in (0, len(settings.min_size)), "each min_size needs a max_size"
        )
        require(
            all(
                high > low for high, low in zip(settings.max_size, settings.min_size, strict=False)
            ),
            "each max_size must be above its min_size",
        )
        require(len(settings.variance) in (0, 1, 4), "it takes one variance, or four")
        self.given("img_size", "img")
        self.given("step", "step")
        (_, _, height, width), _ = map(require_image, bottoms)
        return Shapes([(1, 2, height * width * len(self.box_sizes()) * 4)])

    def emit(self, site: Site) -> Tops:
        """With fixed sizes, all but the last steps are NumPy's, and give a constant."""
        (cells, image), graph, settings = site.bottoms, site.graph, self.settings
        fixed_cells = math.prod(size or 1 for size in cells.shape[2:])
        graph.make_room(8 * len(self.box_sizes()) * fixed_cells)
        extents = self.given("img_size", "img") or [as_float(image.size(a)) for a in (3, 2)]
        steps, corners = self.given("step", "step"), []
        for index, (extent, shape) in enumerate(
            zip(extents, [(-1, 1, 1), (-1, 1, 1, 1)], strict=True)
        ):
            count = cells.size(3 - index)
            step = steps[index] if steps else extent / as_float(count)
            centres: Any = (graph.count_to(count) + settings.offset) * step
            halves = np.outer([size[index] for size in self.box_sizes()], [-0.5, -0.5, 0.5, 0.5])
            own_corners = np.array([1 - index, index] * 2)
            corners.append((centres.reshape(*shape) + halves) / extent * own_corners)
        boxes = corners[0] + corners[1]  # Rows, columns, boxes, corners.
        variances = boxes * 0 + np.array(settings.variance or [0.1])
        boxes, variances = (graph.constant(each.reshape(1, 1, -1)) for each in (boxes, variances))
        return concat([boxes.op("Clip", 0, 1) if settings.clip else boxes, variances], axis=1)


class DetectionOutput(LayerType):
    """A row for each detection: image, class, score and corners. Until it has run, there is one."""

    settings_field = "detection_output_param"
    bottoms = range(3, 5)

    @property
    def labels(self) -> list[int]:
        return [
            c for c in range(self.settings.num_classes) if c != self.settings.background_label_id
        ]

    def shapes(self, bottoms: Bottoms) -> Shapes:
        settings, nms = self.settings, self.settings.nms_param
        offsets, scores, priors = map(as_image, bottoms[:3])
        count, classes = priors[2] // 4, settings.num_classes
        require(classes, "it needs num_classes")
        require(nms.nms_threshold >= 0, "nms_threshold must not be negative")
        require(0 < nms.eta <= 1, "eta must be above 0, and at most 1")
        require(offsets[0] == scores[0], "its first two bottoms must have the same batch size")
        for noun, found, each in (
            ("offsets", offsets[1], 4 if settings.share_location else 4 * classes),
            ("scores", scores[1], classes),
        ):
            require(
                found == count * each, f"{count} priors need {count * each} {noun}, not {found}"
            )
        return Shapes([(1, 1, 1, 7)], counted_axis=2)

    def flops(self, bottoms: Bottoms, shapes: Shapes) -> int:
        return 4 * math.prod(bottoms[0]) + math.prod(bottoms[1])

    def emit(self, site: Site) -> Tops:
        (offsets, scores, priors, *_), graph, settings = site.bottoms, site.graph, self.settings
        nms = settings.nms_param
        graph.make_room(settings.num_classes)
        if not self.labels or settings.keep_top_k == 0 or (nms.HasField("top_k") and not nms.top_k):
            return _blank_rows(graph, offsets.size(0)).unsqueeze(0, 1)
        images, count = offsets.size(0), priors.size(2) // 4
        labels = graph.sizes(self.labels)
        best = smaller(count, nms.top_k) if nms.top_k > 0 else count

        # From here on, the axes are images, classes, and each class's best candidates in order.
        scores = scores.reshape(0, -1, settings.num_classes).op("Transpose", perm=[0, 2, 1])
        scores, places = scores.op("Gather", labels, axis=1).top_k(best, axis=2)
        boxes = self._decode(offsets, priors)
        if settings.share_location:
            boxes = boxes.squeeze(1).op("GatherND", places.unsqueeze(3), batch_dims=1)
        else:
            boxes = boxes.op("Gather", labels, axis=1).op(
                "GatherND", places.unsqueeze(3), batch_dims=2
            )

        kept = self._suppress(boxes.reshape(-1, best, 4), scores.reshape(-1, best), best)
        kept = kept.reshape(images, -1)
        if settings.keep_top_k > 0:
            ranked = kept.cast(bool).op(
                "Where", scores.reshape(0, -1), graph.constant(-math.inf), dtype=np.float32
            )
            _, winners = ranked.top_k(smaller(best * len(self.labels), settings.keep_top_k), axis=1)
            survived = kept.op("GatherElements", winners, axis=1)
            kept = (kept * 0).op("ScatterElements", winners, survived, axis=1)

        found = kept.reshape(0, len(self.labels), -1).op("NonZero", dtype=np.int64)
        found = found.op("Transpose", perm=[1, 0])
        columns = [
            found.slice([1], [0], [1]).cast(np.float32),
            labels.op("Gather", found.slice([1], [1], [2])).cast(np.float32),
            scores.op("GatherND", found).unsqueeze(1),
            boxes.op("GatherND", found),
        ]
        blanks = _blank_rows(graph, (1 - found.op("Size").reshape(1).op("Min", 1)) * images)
        return concat([concat(columns, axis=1), blanks], axis=0).unsqueeze(0, 1)

    def _decode(self, offsets: Value, priors: Value) -> Value:
        """Corners, by image, class and prior. The classes may all share one set."""
        settings = self.settings
        sets = 1 if settings.share_location else settings.num_classes
        offsets = offsets.reshape(0, -1, sets, 4).op("Transpose", perm=[0, 2, 1, 3])
        corners, variances = (
            priors.slice([0, 1], [0, i], [1, i + 1]).reshape(-1, 4) for i in (0, 1)
        )
        if not settings.variance_encoded_in_target:
            offsets = offsets * variances
        if settings.code_type == PriorBoxParameter.CORNER:
            return corners + offsets
        low, high = _halves(corners)
        size = high - low
        if settings.code_type == PriorBoxParameter.CORNER_SIZE:
            return corners + offsets * concat([size, size], axis=-1)
        shift, growth = _halves(offsets)
        centre, reach = shift * size + (low + high) / 2, growth.op("Exp") * size / 2
        return concat([centre - reach, centre + reach], axis=-1)

    def _suppress(self, boxes: Value, scores: Value, count: Size) -> Value:
        """1 for each candidate that survives, and otherwise 0. Each row is taken alone."""
        settings, nms, graph = self.settings, self.settings.nms_param, boxes.graph
        floor = (
            settings.confidence_threshold if settings.HasField("confidence_threshold") else LOWEST
        )
        low, high = _halves(boxes)
        high = high.op("Max", low)  # In Caffe a box that is inside out overlaps nothing.
        boxes = concat([low, high], axis=-1)
        if nms.eta < 1 and nms.nms_threshold > 0.5:
            return self._suppress_adaptively(boxes, scores.above(floor), count)
        chosen = boxes.op(
            "NonMaxSuppression",
            scores.unsqueeze(1),
            graph.sizes([count]),
            np.array([min(nms.nms_threshold, 1)]),
            np.array([floor]),
            dtype=np.int64,
        )
        ones = graph.full([chosen.op("Shape", end=1)], 1)
        zeros = graph.constant(0).op("Expand", scores.op("Shape", dtype=np.int64))
        return zeros.op("ScatterND", chosen.op("Gather", graph.sizes([0, 2]), axis=1), ones)

    def _suppress_adaptively(self, boxes: Value, eligible: Value, count: Size) -> Value:
        """The threshold falls with each survivor, which NonMaxSuppression cannot do."""
        nms, graph = self.settings.nms_param, boxes.graph
        ranks = graph.constant(graph.count_to(count))

        def consider(*values: Value) -> tuple[list[Value], Value]:
            kept, threshold, box, is_eligible, rank = values
            clashes = (_overlap(boxes, box.unsqueeze(1)).above(threshold) * kept).sum([1])
            survives = is_eligible.unsqueeze(1) * (1 - clashes.above(0))
            here = ranks.op("Equal", rank, dtype=bool).cast(np.float32)
            falls = (survives * threshold.above(0.5)).cast(bool)
            lowered = falls.op("Where", threshold * nms.eta, threshold, dtype=np.float32)
            return [kept + survives * here, lowered], survives

        first = [eligible * 0, eligible.sum([1]) * 0 + nms.nms_threshold]
        in_turn = [boxes.op("Transpose", perm=[1, 0, 2]), eligible.op("Transpose", perm=[1, 0])]
        (kept, _), _ = graph.scan(consider, first, [*in_turn, ranks])
        return kept


def _blank_rows(graph: Graph, count: Size) -> Value:
    """With no detection in the whole batch, each image gets a row of its number and -1."""
    numbers = graph.constant(graph.count_to(count)).unsqueeze(1)
    return numbers.op("Pad", graph.sizes([0, 0, 0, 6]), -1)


def _halves(boxes: Value) -> list[Value]:
    return boxes.ops("Split", [np.float32] * 2, axis=-1)


def _overlap(first: Value, second: Value) -> Value:
    """Intersection over union. It is NaN for two empty boxes, which is above no threshold."""

    def area(low: Value, high: Value) -> Value:
        return (high - low).op("Relu").op("ReduceProd", axes=[-1], keepdims=0)

    (low, high), (other_low, other_high) = _halves(first), _halves(second)
    shared = area(low.op("Max", other_low), high.op("Min", other_high))
    return shared / (area(low, high) + area(other_low, other_high) - shared)
