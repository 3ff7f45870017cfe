"""Test cases of the layers whose reference is PyTorch: pooling, resizing and pixel shuffling."""

import pytest

SEQ, IMG, VOL = [2, 7, 4], [2, 8, 7, 4], [2, 5, 6, 7, 4]
CHANNELS_FIRST, CEIL, CORNERS = (
    {"data_format": "channels_first"},
    {"ceil_mode": True},
    {"align_corners": True},
)


def has_pytorch_reference(layer_type, params):
    return layer_type.startswith(("Adaptive", "Pixel")) or bool(
        params.keys() & {"ceil_mode", "align_corners"}
    )


def compute_in_pytorch(layer_type, params, array):
    torch = pytest.importorskip("torch")
    functional, channel_axis = torch.nn.functional, 1 if "data_format" in params else -1
    x = torch.from_numpy(array).movedim(channel_axis, 1)
    pool = f"{'max' if 'Max' in layer_type else 'avg'}_pool{x.ndim - 2}d"
    if layer_type.startswith("Adaptive"):
        y = getattr(functional, f"adaptive_{pool}")(x, params["output_size"])
    elif layer_type == "Resizing":
        mode = params.get("interpolation", "bilinear").removesuffix("_pytorch")
        y = functional.interpolate(
            x,
            (params["height"], params["width"]),
            mode=mode,
            align_corners=params["align_corners"] or None,
        )
    elif params.get("channel_order") == "dcr":  # The definition of the ONNX operators.
        (n, c, h, w), f = x.shape, params["factor"]
        if layer_type == "PixelShuffle":
            y = x.reshape(n, f, f, -1, h, w).permute(0, 3, 4, 1, 5, 2).reshape(n, -1, h * f, w * f)
        else:
            y = x.reshape(n, c, h // f, f, w // f, f).permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    elif layer_type.startswith("Pixel"):
        y = getattr(functional, f"pixel_{layer_type[5:].lower()}")(x, params["factor"])
    else:
        window = (
            params["pool_size"],
            params.get("strides", params["pool_size"]),
            params.get("padding", 0),
        )
        y = getattr(functional, pool)(x, *window, ceil_mode=True)
    return y.movedim(1, channel_axis).numpy()


# The format is that of OPERATOR_CASES.
# fmt: off
SPATIAL_CASES = [
    *[case for kind in ("Max", "Average") for case in (
        (f"Adaptive{kind}Pooling1D", SEQ, {"output_size": 9}, [[2, 9, 4]]),
        (f"Adaptive{kind}Pooling2D", IMG, {"output_size": [3, 5]}, [[2, 3, 5, 4]]),
        (f"Adaptive{kind}Pooling3D", VOL, {"output_size": 4, **CHANNELS_FIRST}, [[2, 5, 4, 4, 4]]),
        (f"{kind}Pooling1D", SEQ, {"pool_size": 2, "padding": 1, **CEIL}, [[2, 4, 4]]),
        (f"{kind}Pooling1D", SEQ, {"pool_size": 8, "strides": 2, **CEIL}, [[2, 1, 4]]),
        (f"{kind}Pooling2D", IMG, {"pool_size": 3, "strides": 2, "padding": 1, **CEIL},
            [[2, 5, 4, 4]]),
        (f"{kind}Pooling2D", IMG, {"pool_size": 3, **CEIL, **CHANNELS_FIRST}, [[2, 8, 3, 2]]),
    )],
    *[("Resizing", IMG, {"height": 1, "width": 12, "interpolation": name, **CORNERS},
        [[2, 1, 12, 4]]) for name in ("bilinear", "bicubic_pytorch")],
    *[("Resizing", IMG, {"height": 5, "width": 9, "interpolation": name, "align_corners": False,
        **CHANNELS_FIRST}, [[2, 8, 5, 9]]) for name in ("nearest_pytorch", "bicubic_pytorch")],
    ("Resizing", IMG, {"height": 5, "width": 9, "interpolation": "nearest", **CORNERS},
        "true with nearest"),
    *[case for order in ("crd", "dcr") for case in (
        ("PixelShuffle", [2, 3, 5, 8], {"factor": 2, "channel_order": order}, [[2, 6, 10, 2]]),
        ("PixelUnshuffle", [2, 3, 4, 6], {"factor": 2, "channel_order": order, **CHANNELS_FIRST},
            [[2, 12, 2, 3]]),
    )],
    ("PixelShuffle", IMG, {"factor": 3}, "not a multiple of 9"),
]
# fmt: on
