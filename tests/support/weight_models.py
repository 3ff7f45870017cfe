"""Small models and weight files for tests."""

import numpy as np

from haibal_gui.serialization.arrays import write_arrays
from haibal_gui.weights.file_analysis import analyze_diagram
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import make_diagram, make_input, make_node
from tests.support.layer_cases import CASES

CASES_WITH_WEIGHTS = [case for case in CASES if case.weights and not case.expected_error]


def analyze_in_directory(directory, *nodes, **metadata):
    result = make_diagram(*nodes, **metadata)
    result.directory = directory
    return analyze_diagram(result)


def build_node_chain(shape, *layers):
    """Return an Input followed by one node for each (name, type, params) in `layers`."""
    nodes = [make_input("x", *shape)]
    for name, type_name, params in layers:
        nodes.append(make_node(name, type_name, nodes[-1]["name"], **params))
    return nodes


def analyze_layer_with_block(directory, shape, type_name, params, **block):
    """Return the analysis of one layer named `it` and a Define Weights block for it."""
    wires = {"query": "x", "value": "x"} if "Attention" in type_name else "x"
    layer = make_node("it", type_name, wires, **params)
    define = make_node("define", "DefineWeights", "it", name="it", **block)
    return analyze_in_directory(directory, make_input("x", *shape), layer, define)


def build_case_nodes(case):
    inputs, wires = [], {}
    for port, value in case.inputs.items():
        is_variadic = isinstance(value, list) and isinstance(value[0], list)
        shapes = value if is_variadic else [getattr(value, "shape", value)]
        names = [f"{port}{index}" for index in range(len(shapes))]
        inputs += [make_node(n, "Input", shape=list(s)) for n, s in zip(names, shapes, strict=True)]
        wires[port] = names if is_variadic else names[0]
    return [*inputs, make_node("it", case.type, wires, **case.params)]


def make_random_array(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), np.float32)


def save_arrays(path, arrays):
    """Write `arrays` to `path` and return them. A tuple is the shape of a random array."""
    values = {
        key: make_random_array(*value, seed=index) if isinstance(value, tuple) else value
        for index, (key, value) in enumerate(arrays.items())
    }
    write_arrays(path, values)
    return values


def read_weight(analysis, name, path=("it",), checkpoint=None):
    return WeightStore(analysis, checkpoint).read_weight(path, name)
