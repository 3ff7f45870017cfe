"""The class attributes that the analysis and the backends read instead of layer names."""

import ast
import inspect
from pathlib import Path

import pytest

import haibal_gui
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.params import SizeTupleParam
from haibal_gui.core.layer.wrapped_layer import WrappedLayerParam
from haibal_gui.layers import LAYER_REGISTRY
from tests.support.keras_reference import get_keras_class

STRUCTURAL_TYPES = {"Input", "Output", "DefineWeights", "Note", "Frame"}
parametrize_layer_types = pytest.mark.parametrize(
    "layer_type", LAYER_REGISTRY.values(), ids=LAYER_REGISTRY
)


def find_layer_names(source):
    """Return the string literals in `source` that are the name of a non-structural layer."""
    literals = {node.value for node in ast.walk(ast.parse(source)) if type(node) is ast.Constant}
    return literals & (LAYER_REGISTRY.keys() - STRUCTURAL_TYPES)


def test_generic_packages_contain_no_layer_name():
    assert find_layer_names('node.type in ("Dense", "Input")') == {"Dense"}
    matches = [
        (name, path)
        for package in ("model", "analysis", "layout", "editing", "fixes")
        for path in (Path(haibal_gui.__file__).parent / package).rglob("*.py")
        if path.parts[-2:] != ("folding", "names.py")  # It names blocks after their layers.
        for name in find_layer_names(path.read_text(encoding="utf-8"))
    ]
    # The conversion to snake case treats "ReLU" as one word in any name, also a subnet's.
    assert [name for name, _ in matches] == ["ReLU"], matches


@parametrize_layer_types
def test_layer_declares_its_traits(layer_type):
    params = layer_type.params
    assert isinstance(layer_type.feature_order, FeatureOrder)
    if any(isinstance(param, WrappedLayerParam) for param in params.values()):
        assert isinstance(params[layer_type.wrapped_param], WrappedLayerParam)
    else:
        assert not layer_type.wrapped_param
    if layer_type.kernel_size_param or "kernel_size" in params:
        assert isinstance(params[layer_type.kernel_size_param], SizeTupleParam)
    assert all(
        param.is_required for param in params.values() if param.keras_argument == "positional"
    )


def test_only_dense_shares_weights_with_another_type():
    pairs = {
        (layer_type.type_name, owner.type_name)
        for layer_type in LAYER_REGISTRY.values()
        for owner in LAYER_REGISTRY.values()
        if layer_type.can_share_weights(owner) and owner is not layer_type
    }
    assert pairs == {("Dense", "Embedding")}


@pytest.mark.reference
@parametrize_layer_types
def test_keras_traits_match_keras(layer_type):
    reference_class = get_keras_class(layer_type.type_name)
    if reference_class is None:
        # ThresholdedReLU exists in Keras 2 only, and Augmentation stands for RandomFlip and others.
        assert layer_type.is_keras_layer == (
            layer_type.type_name in ("ThresholdedReLU", "Augmentation")
        )
        return
    assert layer_type.is_keras_layer
    call_arguments = inspect.signature(reference_class.call).parameters
    for name, param in layer_type.params.items():
        assert (param.keras_argument == "call") == (name in call_arguments), name
