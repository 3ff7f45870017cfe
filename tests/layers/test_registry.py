"""Checks that apply to every layer in the registry."""

import inspect
import json
import random
from pathlib import Path

import pytest

from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.inference import explain_layer, infer_layer_shapes
from haibal_gui.core.sizes.algebra import substitute_symbols
from haibal_gui.layers import CATEGORIES, LAYER_REGISTRY
from tests.support.keras_reference import compute_keras_shapes, get_keras_class
from tests.support.layer_cases import CASES, create_inputs, get_shapes, infer_layer

DEFAULTS = json.loads(Path(__file__).with_name("defaults.json").read_bytes())
LAYER_TYPES = [
    name for name, layer_class in LAYER_REGISTRY.items() if layer_class.category != "Subnets"
]
VALID_CASES = [case for case in CASES if case.outputs and not case.expected_error]


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.id)


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_every_layer_is_documented_and_has_a_case(name):
    layer_class = LAYER_REGISTRY[name]
    assert any(case.type == name and not case.expected_error for case in CASES)
    assert layer_class.__doc__ and layer_class.category in CATEGORIES
    assert all(param.doc for param in layer_class.params.values())


@parametrize_cases(CASES)
def test_inferred_shapes_match_case(case):
    config = parse_config(LAYER_REGISTRY[case.type], case.params, {})
    inputs = create_inputs(case.type, case.inputs)
    diagnostics = config.errors or infer_layer_shapes(config, inputs).diagnostics
    errors = [diagnostic.message for diagnostic in diagnostics if diagnostic.severity == "error"]
    if case.expected_error:
        assert case.expected_error in errors[0]
        return
    assert not errors
    assert len(config.outputs) == len(case.outputs)
    for result in (infer_layer_shapes(config, inputs), explain_layer(config, inputs)):
        assert (get_shapes(result.outputs), get_shapes(result.weights)) == (
            case.outputs,
            case.weights,
        )


@pytest.mark.reference
@parametrize_cases([case for case in CASES if case.keras])
def test_case_shapes_match_keras(case):
    if not get_keras_class(case.type):
        pytest.skip("Keras has no such layer.")
    if case.expected_error:
        with pytest.raises((ValueError, TypeError, IndexError, AttributeError, AssertionError)):
            compute_keras_shapes(case.type, case.params, case.inputs)
    else:
        assert compute_keras_shapes(case.type, case.params, case.inputs) == (
            case.outputs,
            case.weights,
        )


@pytest.mark.parametrize("name", LAYER_TYPES)
def test_defaults_are_part_of_the_file_format(name):
    params = LAYER_REGISTRY[name].params.items()
    actual = {key: p.default for key, p in params if not p.is_required and p.default is not None}
    assert actual == DEFAULTS[name]


def _normalize_default(value):
    """Return a Keras default in lowercase, with a uniform tuple collapsed to one value."""
    while isinstance(value, tuple) and len(set(value)) == 1:
        value = value[0]
    return value.lower() if isinstance(value, str) else value


@pytest.mark.reference
@pytest.mark.parametrize("name", LAYER_TYPES)
def test_parameters_and_defaults_match_keras(name):
    reference_class = get_keras_class(name)
    if not reference_class:
        pytest.skip("Keras has no such layer.")
    unset = {"activation": "linear", "data_format": "channels_last"}
    ignored_params = (
        "name",
        "dtype",
        "weights",
        "flash_attention",
        "use_cudnn",
        "quantization_config",
    )
    for key, keras_param in inspect.signature(reference_class).parameters.items():
        if (
            keras_param.kind in (keras_param.VAR_KEYWORD, keras_param.VAR_POSITIONAL)
            or key in ignored_params
        ):
            continue
        if not key.startswith(("lora_", "gptq_")):
            param = LAYER_REGISTRY[name].params[key]
            assert param.is_required == (keras_param.default is keras_param.empty), key
            default = (
                unset.get(key)
                if keras_param.default is None
                else _normalize_default(keras_param.default)
            )
            assert param.is_required or param.default == default, key


def _map_nested(nested, transform):
    return [_map_nested(x, transform) if isinstance(x, list) else transform(x) for x in nested]


@parametrize_cases([case for case in VALID_CASES if case.inputs])
def test_symbolic_inference_matches_numeric_inference(case):
    rng, comparison_count = random.Random(case.id), 0
    for attempt in range(30):
        # Equal sizes get the same symbol, so compatible inputs stay compatible.
        values = {f"n{n}": rng.randint(1, 40) if attempt else n for n in range(1, 9)}
        named = {n: f"n{n}" for n in range(1, 9) if rng.random() < 0.4}
        values = {name: values[name] for name in named.values()}
        symbols = {n: named.get(n, n) for n in range(1, 9)}
        numbers = {n: values.get(symbols[n], n) for n in symbols}
        symbolic, numeric = (
            infer_layer(
                case.type,
                case.params,
                **{
                    port: _map_nested(port_shape, sizes.get)
                    for port, port_shape in case.inputs.items()
                },
            )
            for sizes in (symbols, numbers)
        )
        if not symbolic.outputs:
            assert not numeric.outputs or "must be fixed" in symbolic.diagnostics[0].message
        elif not numeric.outputs:
            assert any("only when" in diagnostic.message for diagnostic in symbolic.diagnostics)
        elif not (symbolic.diagnostics and 1 in values.values()):  # A 1 broadcasts regardless.
            comparison_count += 1
            substituted = _map_nested(
                get_shapes(symbolic.outputs), lambda s, v=values: substitute_symbols(s, v)
            )
            assert substituted == get_shapes(numeric.outputs)
            assert substitute_symbols(symbolic.macs, values) == numeric.macs
    assert comparison_count


EDGE_VALUES = [
    *[None, True, False, 0, 1, -1, 2, 3, -3, 99, 2**62, 10**30, 0.5, "", "T", "T - 9", "same"],
    *["glu", "channels_first", "1:T:-2", "..., None", "ab,b->a", [], [[]], [0], [1, 1], [-1, 2]],
    *[[None], ["T", 2], [[1, 2], [3]], {}, {"type": "Flatten"}, {"type": [], "params": 1}],
]


def _create_random_shape(rng):
    return [rng.choice([1, 1, 2, 3, 8, "T", "H", 2**62]) for _ in range(rng.randint(0, 6))]


@parametrize_cases(VALID_CASES)
def test_edge_values_give_outputs_or_diagnostic_without_raising(case, rounds=40):
    layer_class, rng = LAYER_REGISTRY[case.type], random.Random(case.id)
    names = [name for name, param in layer_class.params.items() if not param.is_advanced]
    for _ in range(rounds):
        changed = rng.sample(names, min(len(names), rng.randint(0, 2)))
        config = parse_config(
            layer_class, {**case.params, **{name: rng.choice(EDGE_VALUES) for name in changed}}, {}
        )
        inputs = dict(case.inputs)
        for name, port in layer_class.ports.items():
            if rng.random() < 0.5:
                port_shapes = [
                    _create_random_shape(rng) for _ in range(max(port.minimum, rng.randint(1, 2)))
                ]
                inputs[name] = port_shapes if port.is_list else port_shapes[0]
        if not config.errors:
            result = infer_layer_shapes(config, create_inputs(case.type, inputs))
            has_error = any(diagnostic.severity == "error" for diagnostic in result.diagnostics)
            assert len(result.outputs) == (0 if has_error else len(config.outputs))
