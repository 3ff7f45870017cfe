"""Parse the model JSON of any supported Keras version into the normalized model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.importers.keras.normalized_model import (
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    NormalizedModel,
    find_tensors,
    iter_leaves,
)
from haibal_gui.importers.keras.parameters import has_integer_dtype
from haibal_gui.importers.keras.preprocessing import normalize_augmentation
from haibal_gui.importers.keras.recurrent import expand_stacked_cells, normalize_recurrent_layer
from haibal_gui.importers.keras.time_distributed import distribute_model
from haibal_gui.importers.keras.version_semantics import KerasInfo

_KERAS_MODULE = re.compile(r"(tf_keras|keras|tensorflow)(\.|$)")
_KERAS_1_KEYS = {"W_regularizer", "b_regularizer", "nb_filter", "border_mode", "input_dtype"}
_TF_OPERATIONS = ("TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer")
_GENERATED_PREFIX = "haibal>"  # The Keras package name of the helpers in resources/code.
_CONSTANT_MARKER = "_CONSTANT_VALUE"
_CLASS_ALIASES = {"GroupedQueryAttention": "GroupQueryAttention"}
# Flags that no layer declares. Keras accepts 0 for false.
_UNDECLARED_FLAGS = ("training", "time_major", "ragged")
_RENAMED_SETTINGS = {
    "LeakyReLU": ("alpha", "negative_slope"),
    "InputLayer": ("batch_input_shape", "batch_shape"),
    "Attention": ("causal", "use_causal_mask"),
    "AdditiveAttention": ("causal", "use_causal_mask"),
}
_KERAS_2_ACTIVATIONS = {"hard_sigmoid": "hard_sigmoid_keras2", "softmax_v2": "softmax"}
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int64"}
_KERAS_3_ONLY_CLASSES = {"RMSNormalization", "GroupQueryAttention"}


def is_model(data: Any) -> bool:
    """Return whether `data` is a Keras model's JSON, even of an unsupported version."""
    if not isinstance(data, dict):
        return False
    return "class_name" in data or (data.get("name") in ("Sequential", "Graph") and len(data) > 2)


def detect_major_version(data: dict[str, Any], stated_version: Any) -> int:
    """Return the major Keras version: the stated one, or else one inferred from the keys."""
    if version_match := re.match(r"(\d)\.", str(stated_version or data.get("keras_version"))):
        return int(version_match[1])
    keys = set(_iter_config_keys(data))
    if "class_name" not in data or keys & _KERAS_1_KEYS:
        return 1
    return (
        3 if "batch_shape" in keys or ("module" in data and "batch_input_shape" not in keys) else 2
    )


def _iter_config_keys(model: Any) -> Iterator[str]:
    for layer in _get_layer_list(model) or ():
        if isinstance(layer, dict) and isinstance(layer.get("config"), dict):
            yield from layer["config"]
            yield from _iter_config_keys(layer)


def _get_layer_list(model: dict[str, Any]) -> list[Any] | None:
    config = model.get("config")
    layers = config.get("layers") if isinstance(config, dict) else config
    return layers if isinstance(layers, list) else None


def _is_readable_model(raw: dict[str, Any]) -> bool:
    """Return whether `raw` lists its layers, as Sequential and Functional models do."""
    return _get_layer_list(raw) is not None and (
        raw.get("class_name") == "Sequential" or "output_layers" in raw["config"]
    )


def _is_history(value: Any) -> bool:
    """Return whether `value` is a Keras history: [layer name, call index, output index, ...]."""
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
        and (type(value[2]) is int or value[0] == _CONSTANT_MARKER)
    )


def _get_build_shape(raw: dict[str, Any]) -> Any:
    build_config = raw.get("build_config")
    return build_config.get("input_shape") if isinstance(build_config, dict) else None


class KerasConfigParser:
    """Parses the models of one file, whose Keras version is known."""

    def __init__(self, major_version: int, keras_info: KerasInfo, source: object) -> None:
        self.major_version = major_version
        self._keras_info = keras_info
        self._source = source

    def parse_model(self, data: dict[str, Any]) -> NormalizedModel:
        if self.major_version < 2:
            raise FileError(
                f"{self._source} is from Keras 1, whose files are not read. "
                "Load it in Keras 2.2, save it again, and open that file."
            )
        if not _is_readable_model(data):
            if data["class_name"] in ("Sequential", "Functional", "Model") and _get_layer_list(
                data
            ):
                raise self._build_damage_error("it does not list its outputs")
            raise FileError(
                f"{self._source} holds a subclassed Keras model ({data['class_name']!r:.60}), "
                "whose layers are wired in Python code and not in the file. Save "
                "keras.Model(x, model.call(x)), where x is a keras.Input, and open that file."
            )
        return self._parse_model(data)

    def _build_damage_error(self, reason: str) -> FileError:
        return FileError(f"{self._source} is a damaged Keras model: {reason}. Save it again.")

    def _parse_model(self, raw: dict[str, Any]) -> NormalizedModel:
        entries = _get_layer_list(raw) or []
        if len(entries) > limits.MAX_NODE_COUNT:
            raise FileError(
                f"{self._source} has more than the limit of {limits.MAX_NODE_COUNT:,} layers."
            )
        layers = []
        for index, entry in enumerate(entries):
            layer = self._parse_layer(entry, f"layer_{index}")
            if layer is None:
                raise self._build_damage_error(f"layer {index} lacks its class_name or config")
            layers.append(layer)
        if raw["class_name"] == "Sequential":
            model = self._parse_sequential(raw, layers)
        else:
            model = self._parse_functional(raw["config"], entries, layers)
        for layer in model.layers:
            _apply_build_shapes(layer)
            expand_stacked_cells(layer)
        return model

    def _parse_sequential(
        self, raw: dict[str, Any], layers: list[NormalizedLayer]
    ) -> NormalizedModel:
        if layers and layers[0].class_name != "InputLayer":
            layers.insert(0, self._create_implicit_input(raw, layers[0]))
        layers_by_name: dict[str, NormalizedLayer] = {}
        previous_outputs: list[KerasTensorRef] = []
        for layer in layers:
            first = layers_by_name.setdefault(layer.name, layer)
            if (first.class_name, first.saved_config) != (layer.class_name, layer.saved_config):
                raise self._build_damage_error(f"two layers are called {layer.name!r:.60}")
            if previous_outputs:
                first.calls.append(LayerCall(previous_outputs, {}))
            previous_outputs = [KerasTensorRef(layer.name, max(len(first.calls) - 1, 0))]
        return NormalizedModel(
            list(layers_by_name.values()),
            [KerasTensorRef(layer.name) for layer in layers[:1]],
            previous_outputs,
        )

    def _create_implicit_input(
        self, raw: dict[str, Any], first: NormalizedLayer
    ) -> NormalizedLayer:
        first_config = first.config
        if first.model and first.model.layers:
            first_config = first.model.layers[0].config
        config = raw["config"] if isinstance(raw["config"], dict) else {}
        shape = first_config.get("batch_input_shape") or first_config.get("batch_shape")
        shape = shape or self._decode_value(
            config.get("build_input_shape") or _get_build_shape(raw)
        )
        settings = {"batch_shape": shape, "dtype": first_config.get("dtype")}
        return NormalizedLayer(f"{first.name}_input", "InputLayer", settings, settings, "keras")

    def _parse_functional(
        self, config: dict[str, Any], entries: list[Any], layers: list[NormalizedLayer]
    ) -> NormalizedModel:
        layers_by_name: dict[str, NormalizedLayer] = {}
        for entry, layer in zip(entries, layers, strict=True):
            if layers_by_name.setdefault(layer.name, layer) is not layer:
                raise self._build_damage_error(f"two layers are called {layer.name!r:.60}")
            nodes = entry.get("inbound_nodes", [])
            if not isinstance(nodes, list):
                raise self._build_damage_error(
                    f"the inbound_nodes of {layer.name!r:.60} are not a list"
                )
            layer.calls = [self._parse_call(node, layer) for node in nodes]
        inputs, outputs = (
            self._parse_endpoints(config, key) for key in ("input_layers", "output_layers")
        )
        if self.major_version >= 3:
            functional = {
                layer.name
                for entry, layer in zip(entries, layers, strict=True)
                if "output_layers" in entry["config"]
            }
            for ref in outputs:
                ref.call -= ref.layer in functional
        self._renumber_calls(layers_by_name, outputs)
        structure = self._decode_value(config["input_layers"], histories=True) if inputs else None
        is_flat_dict = isinstance(structure, dict) and len(structure) == len(inputs)
        return NormalizedModel(
            layers, inputs, outputs, sorted(structure or ()) if is_flat_dict else ()
        )

    def _parse_endpoints(self, config: dict[str, Any], key: str) -> list[KerasTensorRef]:
        tensors = list(iter_leaves(self._decode_value(config.get(key), histories=True)))
        if not all(isinstance(ref, KerasTensorRef) for ref in tensors):
            raise self._build_damage_error(f"its {key} are not [name, call, tensor]")
        return tensors

    def _renumber_calls(
        self, layers_by_name: dict[str, NormalizedLayer], outputs: list[KerasTensorRef]
    ) -> None:
        """Renumber the call indexes of tensors from 0.

        Versions differ in which unsaved calls they count, but every saved call is used.
        """
        uses: dict[str, list[KerasTensorRef]] = defaultdict(list)
        calls = (call for layer in layers_by_name.values() for call in layer.calls)
        for ref in (*outputs, *(ref for call in calls for ref in call.list_tensors())):
            uses[ref.layer].append(ref)
        for name in uses.keys() & layers_by_name.keys():
            count = len(layers_by_name[name].calls)
            call_indexes = {
                n: index for index, n in enumerate(sorted({r.call for r in uses[name]}))
            }
            for ref in uses[name]:
                if count <= 1:
                    ref.call = 0
                elif len(call_indexes) == count:
                    ref.call = call_indexes[ref.call]
                elif (
                    self.major_version == 2 and layers_by_name[name].model and 0 not in call_indexes
                ):
                    ref.call -= 1

    def _parse_call(self, node: Any, layer: NormalizedLayer) -> LayerCall:
        if isinstance(node, dict) and "args" in node:
            args, kwargs = (
                self._decode_value(node["args"]),
                self._decode_value(node.get("kwargs", {})),
            )
        else:
            # Each tensor of the first argument repeats the keyword arguments.
            first = node
            while first and isinstance(first, list | dict) and not _is_history(first):
                first = next(iter(first.values() if isinstance(first, dict) else first))
            raw_kwargs = first[3] if _is_history(first) and len(first) == 4 else {}
            args, kwargs = (
                [self._decode_value(node, histories=True)],
                self._decode_value(raw_kwargs, histories=True),
            )
            if isinstance(constants := layer.config.get("constants"), dict):
                args = _insert_constants(list(iter_leaves(args)), constants)
        if not isinstance(args, list) or not isinstance(kwargs, dict):
            raise self._build_damage_error(f"a call of {layer.name!r:.60} has unreadable arguments")
        is_preprocessing = layer.original_class_name or layer.class_name in (
            "Resizing",
            "CenterCrop",
        )
        if is_preprocessing and self.major_version > 2:
            # Keras 3 records the default, training=True, and predict() overrides it.
            kwargs.pop("training", None)
        return LayerCall(args, _drop_false_flags(kwargs))

    def _decode_value(self, raw: Any, histories: bool = False) -> Any:
        """Decode tensors, tuples and slices in `raw`.

        With `histories`, also Keras 2's bare tensors.
        """
        if isinstance(raw, list):
            if histories and _is_history(raw):
                return (
                    self._decode_value(raw[2])
                    if raw[0] == _CONSTANT_MARKER
                    else KerasTensorRef(*raw[:3])
                )
            return [self._decode_value(item, histories) for item in raw]
        if not isinstance(raw, dict):
            return raw
        config: Any = raw.get("config")
        match raw.get("class_name"), config:
            case "__keras_tensor__", {"keras_history": [str(name), int(call), int(output)]}:
                return KerasTensorRef(
                    name, call, output, self._decode_value(config.get("shape")), config.get("dtype")
                )
            case "__tuple__" | "__tensor__" | "__numpy__", {"value": value}:
                return self._decode_value(value, histories)
            case "__tuple__" | "TensorShape", _:
                return self._decode_value(raw.get("items", config), histories)
            case "__ellipsis__", _:
                return ...
            case "__slice__", dict():
                raw = config
            case None, None if raw.get("type") == "ndarray":
                return self._decode_value(raw.get("value"))
        items = {key: self._decode_value(item, histories) for key, item in raw.items()}
        if items.keys() == {"start", "stop", "step"}:
            return slice(items["start"], items["stop"], items["step"])
        return items

    def _parse_layer(self, raw: Any, default_name: str) -> NormalizedLayer | None:
        if not isinstance(raw, dict) or not isinstance(class_name := raw.get("class_name"), str):
            return None
        saved_config, is_nested = raw.get("config"), _is_readable_model(raw)
        if not isinstance(saved_config, dict) and not is_nested:
            return None
        settings = saved_config if isinstance(saved_config, dict) else {}
        name = raw.get("name") or settings.get("name")
        name = name if name and isinstance(name, str) else default_name
        layer = NormalizedLayer(
            name, _CLASS_ALIASES.get(class_name, class_name), {}, saved_config, "custom"
        )
        if type(identity := raw.get("shared_object_id")) is int:
            layer.shared_object_id = identity
        layer.input_shape = self._decode_value(_get_build_shape(raw))
        if is_nested:
            layer.model = self._parse_model(raw)
            return layer
        layer.config = {key: self._parse_setting(key, value) for key, value in settings.items()}
        self._set_origin(layer, raw)
        if layer.origin != "custom":
            self._normalize_settings(layer)
        return layer

    def _set_origin(self, layer: NormalizedLayer, raw: dict[str, Any]) -> None:
        module = str(raw.get("module"))
        if layer.class_name in _TF_OPERATIONS:
            layer.origin = "operation"
        elif str(raw.get("registered_name")).startswith(_GENERATED_PREFIX):
            layer.origin = "generated"
        elif _KERAS_MODULE.match(module):
            layer.origin = "operation" if ".ops" in module else "keras"
        elif "module" in raw or (
            self.major_version == 2 and layer.class_name in _KERAS_3_ONLY_CLASSES
        ):
            layer.origin = "custom"
        elif self.major_version >= 3 and not layer.config.keys() & {"trainable", "batch_shape"}:
            layer.origin = "operation"
        else:
            layer.origin = "unstated"

    def _parse_setting(self, key: str, raw: Any) -> Any:
        if key in ("activation", "recurrent_activation"):
            match raw:
                case {"class_name": "function", "config": str(name)}:
                    raw = name.removeprefix(_GENERATED_PREFIX)
            if isinstance(raw, str):
                return _KERAS_2_ACTIVATIONS.get(raw, raw) if self.major_version == 2 else raw
        if key in ("activation", "layer", "backward_layer", "cell"):
            return self._parse_layer(raw, key) or raw
        if key == "cells" and isinstance(raw, list):
            return [self._parse_layer(cell, f"cell_{index}") for index, cell in enumerate(raw)]
        if key == "dtype":
            match raw:
                case {"config": {"name": str(name)}}:
                    return name
                case "float" | "double" | "half" | "int":
                    return _DTYPES[raw]
        return raw if key.endswith("_initializer") else self._decode_value(raw)

    def _normalize_settings(self, layer: NormalizedLayer) -> None:
        """Rename settings as in Keras 3, and make the defaults of older versions explicit."""
        normalize_recurrent_layer(layer)
        normalize_augmentation(layer, self.major_version)
        config = layer.config = _drop_false_flags(layer.config)
        old, new = _RENAMED_SETTINGS.get(layer.class_name, ("", ""))
        if old and old in config:
            config[new] = config.pop(old)
        if isinstance(axis := config.get("axis"), list) and len(axis) == 1:
            config["axis"] = axis[0]
        if (
            self.major_version == 2
            and layer.class_name != "InputLayer"
            and has_integer_dtype(config)
        ):
            config["autocast"] = False  # Keras 2 casts inputs only to a floating-point dtype.
        if layer.class_name == "Resizing" and (
            self.major_version == 2 or self._keras_info.is_older_than(3, 6)
        ):
            config["round_integers"] = False
        elif layer.class_name == "Normalization" and config.get("axis", -1) is None:
            config["axis"] = []
        elif layer.class_name == "TimeDistributed":
            if isinstance(inner := config.get("layer"), NormalizedLayer) and inner.model:
                layer.model = distribute_model(inner.model)
        elif layer.class_name == "Lambda":
            shape = config.get("output_shape")
            if config.get("output_shape_type", "raw") == "raw" and isinstance(shape, list):
                layer.output_shape = [None, *shape]
        elif layer.class_name in _TF_OPERATIONS:
            match config:
                case {"function": str(function)} | {"node_def": {"op": str(function)}}:
                    layer.class_name, layer.config = f"tf.{function}", _parse_op_attributes(config)


def _drop_false_flags(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value or key not in _UNDECLARED_FLAGS}


def _parse_op_attributes(config: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a TensorFlowOpLayer, which TensorFlow 2.0 to 2.3 wrote."""
    settings = {"constants": config.get("constants")}
    match config:
        case {"node_def": {"attr": dict(attributes)}}:
            for name, value in attributes.items():
                match value:
                    case {"b": scalar} | {"f": scalar}:
                        settings[name] = scalar
                    case {"type": _}:
                        pass
                    case _ if name != "N":
                        settings[name] = value
    return settings


def _insert_constants(tensors: list[Any], constants: dict[str, Any]) -> list[Any]:
    """Merge `tensors` with a TensorFlowOpLayer's `constants`, keyed by argument position."""
    remaining = iter(tensors)
    count = len(tensors) + len(constants)
    return [
        constants[str(index)] if str(index) in constants else next(remaining, None)
        for index in range(count)
    ]


def _apply_build_shapes(layer: NormalizedLayer) -> None:
    """Copy the build shapes of `layer` to its input tensors, if it is called only once."""
    shapes = layer.input_shape
    if len(layer.calls) != 1 or layer.origin == "operation" or not isinstance(shapes, list):
        return
    input_tensors = find_tensors(layer.calls[0].args[:1])
    shapes = shapes if shapes and isinstance(shapes[0], list) else [shapes]
    if len(input_tensors) == len(shapes):
        for ref, shape in zip(input_tensors, shapes, strict=True):
            ref.shape = ref.shape or shape or None
