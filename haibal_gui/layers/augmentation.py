"""Keras's image augmentation layers, which are the identity at inference."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.core import text_format
from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.params import Param, ParamError
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.layers.bases import IdentityBase

_COMMON_ARGUMENTS = ("seed", "data_format", "bounding_box_format")
_COLOR = ("factor", "value_range")
_WARP = ("interpolation", "fill_mode", "fill_value")
# The constructor arguments of each class. Only these names become identifiers in generated code.
AUGMENTATION_ARGUMENTS = {
    class_name: (*names, *_COMMON_ARGUMENTS)
    for class_name, names in {
        "RandomFlip": ("mode",),
        "RandomRotation": ("factor", *_WARP),
        "RandomZoom": ("height_factor", "width_factor", *_WARP),
        "RandomTranslation": ("height_factor", "width_factor", *_WARP),
        "RandomBrightness": _COLOR,
        "RandomContrast": _COLOR,
        "RandomHeight": ("factor", "interpolation"),
        "RandomWidth": ("factor", "interpolation"),
        "AugMix": (*_COLOR, "num_chains", "chain_depth", "alpha", "all_ops", "interpolation"),
        "CutMix": ("factor",),
        "MixUp": ("alpha",),
        "RandAugment": (*_COLOR, "num_ops", "interpolation"),
        "RandomColorDegeneration": _COLOR,
        "RandomColorJitter": (
            "value_range",
            *[f"{name}_factor" for name in ("brightness", "contrast", "saturation", "hue")],
        ),
        "RandomElasticTransform": (*_COLOR, "scale", *_WARP),
        "RandomErasing": (*_COLOR, "scale", "fill_value"),
        "RandomGaussianBlur": (*_COLOR, "kernel_size", "sigma"),
        "RandomGrayscale": ("factor",),
        "RandomHue": _COLOR,
        "RandomInvert": _COLOR,
        "RandomPerspective": ("factor", "scale", "interpolation", "fill_value"),
        "RandomPosterization": _COLOR,
        "RandomSaturation": _COLOR,
        "RandomSharpness": _COLOR,
        "RandomShear": ("x_factor", "y_factor", *_WARP),
        "Solarization": ("addition_factor", "threshold_factor", "value_range"),
    }.items()
}
_REMOVED_IN_KERAS_3 = ("RandomHeight", "RandomWidth")


class ClassNameParam(Param[str]):
    """The case-sensitive name of an augmentation class."""

    choices = tuple(AUGMENTATION_ARGUMENTS)

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> str:
        if raw not in self.choices:
            suggestion = text_format.format_suggestion(str(raw), self.choices)
            raise ParamError(f'"{raw!s:.60}" is not an augmentation class.{suggestion}')
        return str(raw)


class ArgumentsParam(Param[Mapping[str, Any]]):
    """Keyword arguments as a JSON object."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Mapping[str, Any]:
        if not isinstance(raw, dict):
            raise ParamError('Give an object, such as {"mode": "horizontal"}.')
        return raw


class Augmentation(IdentityBase, category="Regularization"):
    """A Keras image augmentation layer. It is the identity at inference."""

    aliases = tuple(AUGMENTATION_ARGUMENTS)

    class_name = ClassNameParam("The Keras class.", palette_default="RandomFlip")
    arguments = ArgumentsParam(
        "The constructor's keyword arguments, used in Keras code.", default=None
    )

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        return str(raw.get("class_name", ""))

    def validate_params(self) -> None:
        known_names = AUGMENTATION_ARGUMENTS[self.class_name]
        if unknown := [name for name in self.arguments or () if name not in known_names]:
            raise ShapeError(
                f'{self.class_name} has no argument "{unknown[0]:.60}".',
                f"Use {text_format.format_list(known_names, 'or', maximum=12)}.",
                param="arguments",
            )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if self.class_name in _REMOVED_IN_KERAS_3:
            code.add_note(f"Keras 3 has no {self.class_name}, so the code omits this augmentation.")
            return code.build_layer("layers.Identity")(code.get_input())
        return code.build_layer(f"layers.{self.class_name}", **(self.arguments or {}))(
            code.get_input()
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        code.add_note("The PyTorch code omits augmentation. Apply it in the data loader.")
        return code.add_module("nn.Identity")(code.get_elementwise_input())
