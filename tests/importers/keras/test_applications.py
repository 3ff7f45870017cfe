"""Imported `keras.applications` models, compared with Keras and with published MAC counts."""

import json
import os

import pytest

from haibal_gui.importers.keras.importer import import_model
from haibal_gui.weights.file_analysis import analyze_diagram

pytestmark = pytest.mark.reference


def import_application(name):
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    model = getattr(pytest.importorskip("keras").applications, name)(weights=None)
    analysis = analyze_diagram(import_model(json.loads(model.to_json()), name))
    assert not [problem for problem in analysis.list_problems() if problem.severity != "note"]
    return model, analysis


# He et al. (2015), table 1, give 3.8 billion, to two figures. torchvision's table gives 15.47.
@pytest.mark.parametrize(
    ("name", "minimum", "maximum"), [("ResNet50", 3.8, 3.9), ("VGG16", 15.465, 15.475)]
)
def test_mac_counts_match_published_values(name, minimum, maximum):
    cost = import_application(name)[1].top.costs.get_total()
    assert minimum <= cost.macs / 1e9 < maximum


@pytest.mark.parametrize(
    "name",
    [
        "NASNetLarge",
        "DenseNet201",
        "ConvNeXtTiny",
        "EfficientNetV2B0",
        "InceptionResNetV2",
        "Xception",
    ],
)
def test_shapes_and_parameter_counts_match_keras(name):
    model, analysis = import_application(name)
    assert analysis.top.costs.get_total().parameters == model.count_params()
    for layer in model.layers:
        result = analysis.top.results[layer.name]
        assert result.outputs[0].shape[1:] == layer.output.shape[1:], layer.name
        assert result.parameters == layer.count_params(), layer.name
