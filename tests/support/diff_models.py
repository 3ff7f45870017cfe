"""Small models for the tests of diffs."""

import json

import numpy as np

import haibal_gui as hg


def build_classifier(classes=10, hidden_name="dense"):
    diagram = hg.Diagram()
    tensor = diagram.add("Input", name="x", shape=["batch", 8])
    tensor = diagram.add("Dense", tensor, name=hidden_name, units=64)
    diagram.add("Dense", tensor, name="head", units=classes)
    return diagram


def build_trained_classifier(path, offset=0.0):
    """Return the classifier with a checkpoint at `path`, and that checkpoint's arrays."""
    rng = np.random.default_rng(0)
    shapes = {"dense/kernel": (8, 64), "dense/bias": (64,)}
    shapes |= {"head/kernel": (64, 10), "head/bias": (10,)}
    arrays = {key: rng.integers(-8, 8, shape).astype("float32") for key, shape in shapes.items()}
    arrays["head/bias"][3] += offset
    np.savez(path, **arrays)
    diagram = build_classifier()
    diagram.use_checkpoint(path)
    return diagram, arrays


def write_repeated_model(path, *, width=4, repeat=3, inner_name="up", activation="relu"):
    """Write a model with a repeated subnet that has a parameter, and return `path`."""
    inner_nodes = [
        {"name": "input", "type": "Input", "params": {"shape": ["batch", 8]}},
        {"name": inner_name, "type": "Dense", "inputs": {"input": "input"}}
        | {"params": {"units": "2 * width", "activation": activation}},
        {"name": "down", "type": "Dense", "params": {"units": 8}, "inputs": {"input": inner_name}},
    ]
    nodes = [
        {"name": "x", "type": "Input", "params": {"shape": ["batch", 8]}},
        {"name": "blocks", "type": "Block", "inputs": {"input": "x"}}
        | {"params": {"width": width, "repeat": repeat}},
    ]
    subnets = {"Block": {"params": {"width": 1}, "nodes": inner_nodes}}
    document = {"format": "haibal-diagram", "version": 1, "subnets": subnets, "nodes": nodes}
    path.write_text(json.dumps(document))
    return path
