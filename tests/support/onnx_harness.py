"""Compute one layer in a run, in an ONNX export with symbolic sizes, and in Keras."""

import random

import numpy as np
import onnx
import onnxruntime

from haibal_gui.backends.onnx.exporter import write_onnx
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.runtime.inference.runner import Probe, run_inference
from tests.support.diagrams import analyze_nodes, make_node
from tests.support.keras_reference import build_keras_layer, call_keras_layer, get_keras_class


def build_define_weights(layer, **weights):
    """Return a DefineWeights node that sets `weights` of `layer` to inline values."""
    sources = {name: {"values": np.asarray(x).tolist()} for name, x in weights.items()}
    return make_node(f"define_{layer}", "DefineWeights", layer, name=layer, weights=sources)


def run_exported_model(analysis, arrays, path):
    """Export to `path`, validate the file with the ONNX checker, and return its outputs."""
    write_onnx(analysis, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options).run(None, arrays)


class LayerHarness:
    """A layer on seeded arrays. The ports in `masked` go through Masking, and have padding."""

    def __init__(self, kind, params, inputs, masked=(), seed=0):
        self.kind, self.params, self.masked = kind, params, masked
        self.rng = np.random.default_rng(seed)
        self.arrays, self.ports = {}, {}
        for port, port_shapes in inputs.items():
            many = LAYER_REGISTRY[kind].ports[port].is_list
            names = [f"{port}_{slot}" for slot in range(len(port_shapes))] if many else [port]
            self.ports[port] = names if many else port
            for name, shape in zip(names, port_shapes if many else [port_shapes], strict=True):
                self.arrays[name] = self._generate_array(name, shape)
        self.weights = {}
        self.result = self.build_analysis().top.results["layer"]
        for weight in self.result.weights:
            values = self.rng.normal(0, 0.4, weight.sizes).astype("float32")
            self.weights[weight.name] = abs(values) + 0.1 if "variance" in weight.name else values

    def _generate_array(self, name, shape):
        if self.kind == "Embedding":
            return self.rng.integers(0, self.params["input_dim"], shape).astype("int32")
        if name == "indices":
            return self.rng.integers(-2, 2, shape).astype("int32")
        if name in ("attention_mask", "padding_mask", "condition"):
            return self.rng.random(shape) < 0.7
        array = self.rng.normal(0, 1.5, shape).astype("float32")
        if name in self.masked:
            padding = self.rng.random(shape[:2]) < 0.4
            padding[:, self.rng.integers(shape[1])] = False
            array[padding] = 0
        return array

    def build_analysis(self, named=()):
        """Return the analysis of the diagram, with the sizes in `named` symbolic."""
        nodes = []
        for name, array in self.arrays.items():
            shape = [f"n{size}" if size in named else size for size in array.shape]
            nodes.append(make_node(name, "Input", shape=shape, dtype=array.dtype.name))
            nodes += [make_node(f"masked_{name}", "Masking", name)] * (name in self.masked)
        wires = self._map_inputs(lambda name: f"masked_{name}" if name in self.masked else name)
        nodes.append({"name": "layer", "type": self.kind, "params": self.params, "inputs": wires})
        return analyze_nodes(
            *nodes, *[build_define_weights("layer", **self.weights)] * bool(self.weights)
        )

    def _map_inputs(self, transform):
        return {
            port: list(map(transform, input_names))
            if isinstance(input_names, list)
            else transform(input_names)
            for port, input_names in self.ports.items()
        }

    def build_symbolic_analysis(self):
        """Return the analysis with as many symbolic sizes as the layer accepts."""
        sizes = sorted({size for array in self.arrays.values() for size in array.shape} - {1})
        named = []
        for size in random.Random(0).sample(sizes, len(sizes)):
            named += [] if self.build_analysis([*named, size]).list_errors() else [size]
        return self.build_analysis(named)

    def compute_in_keras(self):
        def get_input(name):
            array = self.arrays[name].copy()
            return get_keras_class("Masking")()(array) if name in self.masked else array

        layer = build_keras_layer(
            self.kind, {k: v for k, v in self.params.items() if k != "use_mask"}
        )
        call_keras_layer(layer, self.params, self._map_inputs(get_input))
        if self.weights:
            layer.set_weights(list(self.weights.values()))
            getattr(layer, "finalize_state", lambda: None)()
        return [
            np.asarray(x) for x in call_keras_layer(layer, self.params, self._map_inputs(get_input))
        ]

    def assert_outputs(self, expected, directory):
        probes = [Probe("layer", output) for output in self.result.config.outputs]
        run_outputs = run_inference(
            self.build_analysis(), self.arrays, probes=probes
        ).probed.values()
        for actual_arrays in (
            run_outputs,
            run_exported_model(
                self.build_symbolic_analysis(), self.arrays, directory / "model.onnx"
            ),
        ):
            for actual, reference in zip(actual_arrays, expected, strict=True):
                assert actual.shape == np.shape(reference)
                np.testing.assert_allclose(actual, reference, 1e-4, 1e-4)
