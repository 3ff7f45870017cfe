"""The diff of a randomly edited model equals the edits."""

import random

import pytest

import haibal_gui as hg


def build_model(layers):
    """Build `layers`, a mapping of name to (type, sources, params), in its order."""
    diagram = hg.Diagram()
    for name, (type_name, sources, params) in layers.items():
        diagram.add(type_name, *sources, name=name, **params)
    return diagram


def generate_layers(rng):
    layers = {"x": ("Input", [], {"shape": ["batch", 6]})}
    for index in range(rng.randint(12, 30)):
        sources = [rng.choice(list(layers)[-3:]) for _ in range(2)]
        layers[f"n{index}"] = rng.choice(
            [
                ("Dense", sources[:1], {"units": rng.choice([4, 8])}),
                ("Dense", sources[:1], {"units": 8}),
                ("Dropout", sources[:1], {"rate": 0.5}),
                ("Concatenate", sources, {}),
            ]
        )
    return layers


def compute_shapes(layers):
    """Return each layer's width and each weight's shape, by arithmetic."""
    widths, weights = {}, {}
    for name, (type_name, sources, params) in layers.items():
        width = sum(widths[source] for source in sources) or 6
        widths[name] = params.get("units", width)
        if type_name == "Dense":
            weights |= {(name, "kernel"): [width, widths[name]], (name, "bias"): [widths[name]]}
    return widths, weights


def apply_random_edits(rng, original):
    """Return the edited layers, the expected changes, and the new name of each renamed node."""
    layers, expected, new_names, touched = dict(original), set(), {}, {"x"}
    # An addition beside a removal could equally be a rename, so edits keep their distance.
    for name in rng.sample(list(original)[1:], 8):
        type_name, sources, params = layers[name]
        consumers = [other for other, (_, names, _) in layers.items() if name in names]
        if not touched.isdisjoint(neighborhood := {name, *sources, *consumers}):
            continue
        touched |= neighborhood
        edit = rng.choice(["rename", "change", "insert", "remove", "rewire"])
        if edit == "rename":
            new_names[name] = f"renamed_{name}"
            expected.add((new_names[name], "renamed"))
        elif edit == "change" and type_name == "Dense":
            layers[name] = type_name, sources, {"units": 11}
            expected.add((name, "changed"))
        elif edit == "insert":
            items = list(layers.items())
            items.insert(list(layers).index(name), (f"new_{name}", ("ReLU", sources[:1], {})))
            layers = dict(items) | {name: (type_name, [f"new_{name}", *sources[1:]], params)}
            expected |= {(f"new_{name}", "added"), (name, "rewired")}
        elif edit == "remove":
            del layers[name]
            for other in consumers:
                other_type, names, other_params = layers[other]
                names = [sources[0] if x == name else x for x in names]
                layers[other] = other_type, names, other_params
            expected |= {(name, "removed"), *((other, "rewired") for other in consumers)}
        elif edit == "rewire":
            layers[name] = type_name, ["x", *sources[1:]], params
            expected.add((name, "rewired"))
    renamed = {
        new_names.get(name, name): (type_name, [new_names.get(x, x) for x in sources], params)
        for name, (type_name, sources, params) in layers.items()
    }
    return renamed, expected, new_names


@pytest.mark.parametrize("seed", range(80))
def test_diff_equals_random_edits(seed):
    rng = random.Random(seed)
    old_layers = generate_layers(rng)
    new_layers, expected, new_names = apply_random_edits(rng, old_layers)
    report = hg.diff(build_model(old_layers), build_model(new_layers)).report()

    assert sorted((x["path"][0], x["change"]) for x in report["nodes"]) == sorted(expected)
    assert report["equal"] == (not expected)
    old_widths, old_weights = compute_shapes(old_layers)
    new_widths, new_weights = compute_shapes(new_layers)
    assert {(x["path"][0], x["name"]): x["shapes"] for x in report["incompatible_weights"]} == {
        key: [shape, new_weights[key]]
        for (layer, name), shape in old_weights.items()
        if new_weights.get(key := (new_names.get(layer, layer), name), shape) != shape
    }
    assert {x["path"][0] for x in report["shapes"]} == {
        new_names.get(name, name)
        for name, width in old_widths.items()
        if new_widths.get(new_names.get(name, name), width) != width
    }


@pytest.mark.parametrize("seed", range(15))
def test_renaming_every_node_gives_only_renames(seed):
    layers = generate_layers(random.Random(seed))
    renamed = {
        f"{name}_b": (type_name, [f"{x}_b" for x in sources], params)
        for name, (type_name, sources, params) in layers.items()
    }
    report = hg.diff(build_model(layers), build_model(renamed)).report()
    assert {(*x["path"], x["change"], *x["old_path"]) for x in report["nodes"]} == {
        (f"{name}_b", "renamed", name) for name in layers
    }
