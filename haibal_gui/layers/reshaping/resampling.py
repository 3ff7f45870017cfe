"""Resample image axes in ONNX as Keras does, or as PyTorch does where that differs."""

import math
from collections.abc import Sequence

from haibal_gui.core.lowering.onnx_builder import OnnxOps, OnnxValue
from haibal_gui.core.sizes.traced import Shape, Size, max_size
from haibal_gui.layers.onnx_helpers import create_range

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos3", "lanczos5")
PYTORCH_INTERPOLATIONS = ("nearest_pytorch", "bicubic_pytorch")
_CUBIC_COEFFICIENTS = {"bicubic": -0.5, "bicubic_pytorch": -0.75}


def resample_image(
    image: OnnxValue,
    shape: Shape,
    target_sizes: Sequence[Size],
    interpolation: str,
    antialias: bool = False,
    align_corners: bool = False,
) -> OnnxValue:
    """Resize a channels-first `image` of `shape` to the height and width in `target_sizes`."""
    builder = image.graph
    size_pairs = list(zip(shape[2:], target_sizes, strict=True))
    if all(source == target for source, target in size_pairs):
        return image
    if interpolation.startswith("nearest"):
        # Integer arithmetic, because Resize rounds ties unpredictably.
        for axis, (source, target) in enumerate(size_pairs, 2):
            doubled_samples = create_range(builder, target) * 2 + int(interpolation == "nearest")
            indices = doubled_samples * builder.get_size(source) / builder.get_size(2 * target)
            image = builder.add_op("Gather", image, indices, axis=axis)
        return image
    if antialias:  # PyTorch's antialiased bicubic kernel is the same as Keras's.
        interpolation = interpolation.removesuffix("_pytorch")
    if antialias or interpolation != "bilinear":
        # ONNX Runtime's optimizer can make a Resize channels-last, which its cubic mode rejects.
        rows, columns = (
            _build_resampling_matrix(
                builder, source, target, interpolation, antialias, align_corners
            )
            for source, target in size_pairs
        )
        return rows.transpose([1, 0]) @ image @ columns
    options = {"coordinate_transformation_mode": "align_corners"} if align_corners else {}
    return builder.add_op(
        "Resize", image, None, None, [*shape[:2], *target_sizes], mode="linear", **options
    )


def _build_resampling_matrix(
    builder: OnnxOps,
    source_size: Size,
    target_size: Size,
    interpolation: str,
    antialias: bool,
    align_corners: bool,
) -> OnnxValue:
    """Return `[source_size, target_size]`: the weight of each input element in each output."""
    step = builder.get_size(source_size).cast("float32") / builder.get_size(target_size).cast(
        "float32"
    )
    sources = create_range(builder, source_size).cast("float32").unsqueeze([1])
    samples = (create_range(builder, target_size).cast("float32") + 0.5) * step - 0.5
    if align_corners:
        source_span, target_span = (
            builder.get_size(size).cast("float32")
            for size in (source_size - 1, max_size(target_size - 1, 1))
        )
        samples = create_range(builder, target_size).cast("float32") * (source_span / target_span)
    if interpolation == "bicubic_pytorch":
        # Taps outside the image read the edge element, instead of being left out.
        taps = [builder.add_op("Floor", samples) + offset for offset in (-1, 0, 1, 2)]
        last_source = builder.get_size(source_size).cast("float32") - 1
        terms = [
            builder.add_op("Equal", builder.add_op("Clip", tap, 0, last_source), sources).cast(
                "float32"
            )
            * _evaluate_kernel(builder.add_op("Abs", samples - tap), interpolation)
            for tap in taps
        ]
        return builder.add_op("Sum", *terms)
    distance = builder.add_op("Abs", samples - sources)
    if antialias:
        distance = distance / builder.add_op("Max", step, 1)
    weights = _evaluate_kernel(distance, interpolation)
    return weights / weights.reduce("Sum", [0])


def _evaluate_kernel(distance: OnnxValue, interpolation: str) -> OnnxValue:
    builder = distance.graph
    if interpolation == "bilinear":
        radius, weights = 1, -distance + 1
    elif coefficient := _CUBIC_COEFFICIENTS.get(interpolation):
        inner = (distance * (coefficient + 2) - (coefficient + 3)) * distance * distance + 1
        outer = (distance - 1) * (distance - 2) * (distance - 2) * coefficient
        radius, weights = (
            2,
            builder.add_op("Where", builder.add_op("Less", distance, 1), inner, outer),
        )
    else:
        radius = int(interpolation[-1])
        angle = builder.add_op("Max", distance, 1e-4) * math.pi  # Avoids 0 / 0; the limit is 1.
        weights = (
            builder.add_op("Sin", angle)
            * builder.add_op("Sin", angle / radius)
            * radius
            / (angle * angle)
        )
    return builder.add_op("Where", builder.add_op("Greater", distance, radius), 0, weights)
