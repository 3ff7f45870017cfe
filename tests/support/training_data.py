"""Small models and generated data for the training tests."""

import numpy as np

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.plan import plan_data
from haibal_gui.weights.file_analysis import analyze_diagram


def build_mlp(shape, units, activation="linear", **hidden_params):
    diagram = hg.Diagram()
    x = diagram.add("Input", shape=["batch", *shape], name="x")
    x = diagram.add("Flatten", x) if len(shape) > 1 else x
    x = diagram.add("Dense", x, units=8, activation="relu", name="hidden", **hidden_params)
    diagram.add("Dense", x, units=units, activation=activation, name="head")
    return diagram


def write_blobs(path, class_count=3, row_count=120, feature_count=4):
    """Write well-separated clusters, and return their features and labels."""
    labels = np.arange(row_count) % class_count
    noise = np.random.default_rng(0).normal(size=(row_count, feature_count))
    features = (noise + 6 * np.eye(feature_count)[labels % feature_count]).astype("f4")
    np.savez(path, features=features, answers=labels)
    return features, labels


def plan_file(diagram, path):
    return plan_data(analyze_diagram(unwrap_diagram(diagram)), open_dataset(path))
