"""Express Keras's image augmentation layers as the layers that they equal at inference."""

from haibal_gui.importers.keras.normalized_model import NormalizedLayer
from haibal_gui.layers.augmentation import AUGMENTATION_ARGUMENTS

_KERAS_2_AUGMENTATIONS = (
    *("RandomFlip", "RandomRotation", "RandomZoom", "RandomTranslation"),
    *("RandomBrightness", "RandomContrast", "RandomHeight", "RandomWidth"),
)
_BASE_CONFIG_KEYS = ("name", "trainable", "dtype", "batch_input_shape", "rng_type")


def normalize_augmentation(layer: NormalizedLayer, major_version: int) -> None:
    """Turn an augmentation layer into Augmentation, and RandomCrop into Resizing."""
    class_name, config = layer.class_name, layer.config
    if class_name == "RandomCrop" and config.keys() >= {"height", "width"}:
        layer.class_name, layer.original_class_name = "Resizing", class_name
        config["crop_to_aspect_ratio"] = True
    elif class_name in (AUGMENTATION_ARGUMENTS if major_version > 2 else _KERAS_2_AUGMENTATIONS):
        arguments = {
            key: value
            for key, value in config.items()
            if key not in _BASE_CONFIG_KEYS
            and value is not None
            and (key, value) != ("data_format", "channels_last")
        }
        for key in ("x_factor", "y_factor"):
            # RandomShear saves the factor f as [-f, f], which its constructor rejects.
            match arguments.get(key):
                case [float(lower), float(upper)] if lower == -upper:
                    arguments[key] = upper
        if layer.origin == "keras" or arguments.keys() <= {*AUGMENTATION_ARGUMENTS[class_name]}:
            layer.class_name, layer.original_class_name = "Augmentation", class_name
            layer.config = {key: config[key] for key in _BASE_CONFIG_KEYS if key in config}
            layer.config |= {"class_name": class_name, "arguments": arguments or None}
