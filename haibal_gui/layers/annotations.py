"""Notes and frames: canvas annotations that are not part of the model."""

from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import IntParam, StringParam


class Annotation(Layer):
    """Base class of nodes that have no ports and no outputs."""

    is_computational = False
    is_keras_layer = False
    feature_order = FeatureOrder.DEPENDS

    def get_output_names(self) -> tuple[str, ...]:
        return ()

    def infer_shapes(self, context: InferenceContext) -> None:
        """An annotation has no tensors."""


class Note(Annotation, category="Annotation"):
    """A text comment on the canvas."""

    aliases = ("comment", "label", "text")

    text = StringParam(
        "The text of the note.", palette_default="Double-click to edit.", is_multiline=True
    )
    width = IntParam("The width on the canvas.", default=256, minimum=64)
    height = IntParam("The height on the canvas.", default=96, minimum=32)


class Frame(Annotation, category="Annotation"):
    """A titled box that groups nodes. Dragging the title moves them too."""

    aliases = ("group", "backdrop")

    text = StringParam("The title.", palette_default="Frame")
    width = IntParam("The width on the canvas.", default=640, minimum=64)
    height = IntParam("The height on the canvas.", default=320, minimum=32)
