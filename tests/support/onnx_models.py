"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import haibal_gui
from haibal_gui.io.importing import load_diagram

onnxruntime.set_default_logger_severity(4)


def build_model(text, opset=17, domains=(), **initializers):
    """Parse a graph in ONNX's text syntax. A tuple is the shape of a random initializer."""
    opsets = ", ".join([f'"": {opset}', *[f'"{domain}": 1' for domain in domains]])
    model = parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
    generator = np.random.default_rng(0)
    for name, value in initializers.items():
        array = generator.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def save_model(directory, text, opset=17, domains=(), **initializers):
    path = directory / "model.onnx"
    onnx.save(build_model(text, opset, domains, **initializers), path)
    return path


def generate_feeds(path, seed=0, **sizes):
    """Return random inputs. A named size defaults to 3, and integers are 0, 1 or 2."""
    generator, feeds = np.random.default_rng(seed), {}
    graph = onnx.load(path, load_external_data=False).graph
    for info in graph.input:
        if all(tensor.name != info.name for tensor in graph.initializer):
            tensor_type = info.type.tensor_type
            shape = [
                dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param, 3)
                for dim in tensor_type.shape.dim
            ]
            dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            values = (
                generator.normal(size=shape)
                if dtype.kind == "f"
                else generator.integers(0, 3, shape)
            )
            feeds[info.name] = np.asarray(values, dtype)
    return feeds


def run_reference(path, feeds):
    return onnxruntime.InferenceSession(path).run(None, feeds)


def assert_outputs_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=1e-4, atol=1e-4, strict=True)


def assert_matches_source(path, feeds=None, **sizes):
    """Check a run of the saved diagram, and of its ONNX export, against the file at `path`."""
    feeds = generate_feeds(path, **sizes) if feeds is None else feeds
    expected = run_reference(path, feeds)
    saved_path, exported_path = path.with_name("saved.haibal.json"), path.with_name("exported.onnx")
    haibal_gui.save(haibal_gui.load(path), saved_path)
    diagram = haibal_gui.load(saved_path)
    assert_outputs_equal(haibal_gui.run(diagram, feeds).outputs.values(), expected)
    haibal_gui.export(diagram, exported_path)
    assert_outputs_equal(run_reference(exported_path, feeds), expected)


def list_layers(path):
    """Return the nodes other than Inputs and Outputs, of all graphs."""
    nodes = (node for _, node in load_diagram(path).iter_all_nodes())
    return [node for node in nodes if node.type not in ("Input", "Output")]


def list_layer_types(path):
    """Return the type of each layer, and "OnnxOp:Name" for an operator that is not a layer."""
    return [
        f"OnnxOp:{node.params['op_type']}" if node.type == "OnnxOp" else node.type
        for node in list_layers(path)
    ]
