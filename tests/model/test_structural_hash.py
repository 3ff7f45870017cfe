"""The structural hash is invariant under changes of notation, and sensitive to all others."""

import copy
import json
import random

import pytest

from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing import node_edits, subnets
from haibal_gui.io import diagram_files
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model import naming
from haibal_gui.model.canonical_params import canonicalize_params
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.nodes import Wire, replace
from haibal_gui.model.structural_hash import StructuralHasher, hash_diagram
from tests.support.diagrams import make_diagram, make_input, make_node
from tests.support.layer_cases import CASES

EXAMPLES = sorted((RESOURCES / "examples").glob("*.haibal.json"))


def generate_nodes(rng, layer_types):
    """Return a random DAG in which every node is an ancestor of the one Output."""
    nodes = [make_input("x", 4), make_input("y", 4)]
    for index in range(rng.randint(4, 10)):
        name, layer_type = f"n{index}", rng.choice(layer_types)
        first, second = (rng.choice(nodes)["name"] for _ in range(2))
        if layer_type == "Dense":
            nodes.append(make_node(name, "Dense", first, units=rng.randint(1, 2)))
        elif layer_type == "Block":
            nodes.append(make_node(name, "Block", {"x": first, "y": second}))
        else:
            nodes.append(make_node(name, layer_type, [first, second]))
    joined = make_node("joined", "Concatenate", [each["name"] for each in nodes])
    return [*nodes, joined, make_node("output", "Output", "joined")]


def generate_graphs(rng):
    top_level = generate_nodes(rng, ["Dense", "Subtract", "Block"])
    top_level.insert(2, make_node("block", "Block", {"x": "x", "y": "y"}))
    top_level[-2]["inputs"]["inputs"].append("block")
    return top_level, generate_nodes(rng, ["Dense", "Subtract"])


def build_diagram(top_level, block):
    return make_diagram(*top_level, subnets={"Block": {"nodes": block}})


def shuffle_keys(rng, mapping):
    return dict(rng.sample(list(mapping.items()), len(mapping)))


def change_notation(rng, model):
    """Rename, move and reorder nodes, write defaults out, shuffle keys and add notes."""
    for graph_id in model.get_graph_ids():
        transaction = Transaction(model, graph_id)
        outputs = {each.name for each in find_model_outputs(transaction.graph)}
        for each in list(transaction.nodes.values()):
            declared = LAYER_REGISTRY[each.type].params if each.type in LAYER_REGISTRY else {}
            defaults = {name: p.default for name, p in declared.items() if not p.is_required}
            is_port = each.type == "Input" or each.name in outputs
            changed = replace(
                each,
                params=shuffle_keys(rng, defaults | each.params),
                inputs=shuffle_keys(rng, each.inputs),
                position=(rng.randrange(999), rng.randrange(999)),
                order=each.order if is_port else rng.uniform(0, 99),
            )
            transaction.put_node(changed)
        for name in list(transaction.nodes):
            naming.rename_node(transaction, name, f"node_{rng.getrandbits(64)}")
        node_edits.add_node(transaction, "Note")
    for name in list(model.metadata.subnets):
        subnets.rename_subnet(Transaction(model), name, f"Subnet{rng.getrandbits(64)}")


def assert_notation_is_ignored(rng, model):
    expected = hash_diagram(model), sorted(StructuralHasher(model).root.upstream_hashes.values())
    change_notation(rng, model)
    actual = hash_diagram(model), sorted(StructuralHasher(model).root.upstream_hashes.values())
    assert actual == expected


@pytest.mark.parametrize("seed", range(30))
def test_notation_does_not_change_the_hash_of_a_random_diagram(seed):
    rng = random.Random(seed)
    assert_notation_is_ignored(rng, build_diagram(*generate_graphs(rng)))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_notation_does_not_change_the_hash_of_an_example(path):
    assert_notation_is_ignored(random.Random(path.name), diagram_files.read_diagram_file(path))


@pytest.mark.parametrize("seed", range(30))
def test_every_structural_mutation_changes_the_hash(seed):
    graphs = generate_graphs(random.Random(seed))
    hashes = [hash_diagram(build_diagram(*graphs))]
    for graph_index, nodes in enumerate(graphs):
        for index in range(2, len(nodes) - 2):
            for mutation in ("parameter", "wire"):
                mutated_graphs = copy.deepcopy(graphs)
                mutated = mutated_graphs[graph_index][index]
                if mutation == "wire":
                    port, wires = next(iter(mutated["inputs"].items()))
                    container, key = (wires, 0) if port == "inputs" else (mutated["inputs"], port)
                    container[key] = "y" if container[key] == "x" else "x"
                elif mutated["type"] == "Subtract":
                    mutated["type"] = "Add"
                else:
                    change = {"repeat": 2} if mutated["type"] == "Block" else {"use_bias": False}
                    mutated["params"] = mutated.get("params", {}) | change
                hashes.append(hash_diagram(build_diagram(*mutated_graphs)))
    assert len(set(hashes)) == len(hashes)


def test_one_node_used_twice_differs_from_two_equal_nodes():
    def hash_sums(first_inputs, second_inputs):
        twins = [make_node(name, "Dense", "x", units=2) for name in "ab"]
        sums = make_node("s", "Add", list(first_inputs)), make_node("t", "Add", list(second_inputs))
        return hash_diagram(make_diagram(make_input("x", 4), *twins, *sums))

    assert hash_sums("aa", "bb") == hash_sums("bb", "aa") != hash_sums("ab", "ab")


def test_parameters_are_compared_by_value():
    def hash_convolution(kernel_size, **variables):
        layer = make_node("conv", "Conv2D", "x", filters=2, kernel_size=kernel_size)
        return hash_diagram(make_diagram(make_input("x", 8, 8, 1), layer, variables=variables))

    assert hash_convolution(3) == hash_convolution([3, 3]) == hash_convolution("k + 1", k=2)
    assert len({hash_convolution(size, k=4) for size in (3, "k", 0, -1, None, True, 1)}) == 7


def test_symbolic_sizes_are_compared_in_normal_form():
    hashes = [
        hash_diagram(make_diagram(make_input("x", size)))
        for size in ("a*b + c", "c + b*a", "a + c")
    ]
    assert hashes[0] == hashes[1] != hashes[2]


def test_subnet_arguments_count_through_their_effect():
    def hash_instance(units, defaults, input_width=4, **arguments):
        nodes = [
            make_input("input", input_width),
            make_node("dense", "Dense", "input", units=units),
        ]
        subnets = {"Block": {"params": defaults, "nodes": nodes}}
        instance = make_node("block", "Block", "x", **arguments)
        return hash_diagram(make_diagram(make_input("x", 4), instance, subnets=subnets))

    expected = hash_instance(6, {})
    assert hash_instance("h", {"w": 1, "h": "2 * w"}, w=3) == expected
    assert hash_instance("w", {"w": 6}, input_width=9) == expected
    assert hash_instance("w", {"w": 6}, w=7) != expected


def test_weight_ties_and_targets_are_compared_by_structure():
    def build_tied(owner, target="tied"):
        layers = make_node("a", "Dense", "input", units=4), make_node("b", "Dense", "a", units=4)
        return make_diagram(
            make_input("x", 4),
            make_node("block", "Block", "x"),
            make_node("tied", "Dense", "block", shares=owner, units=4),
            make_node("weights", "DefineWeights", "tied", name=target),
            subnets={"Block": {"nodes": [make_input("input", 4), *layers]}},
        )

    models = [build_tied(owner) for owner in (None, ["block", "a"], ["block", "b"])]
    models += [build_tied(None, ["block", name]) for name in "ab"]
    assert len(set(map(hash_diagram, models))) == 5
    assert hash_diagram(build_tied(["block", 0, "a"])) == hash_diagram(models[1])
    for model in models:
        assert_notation_is_ignored(random.Random(0), model)


def test_equal_blocks_have_equal_forms_that_map_onto_each_other():
    nodes, previous = [make_input("x", 4)], "x"
    for index, units in enumerate((4, 4, 8)):
        nodes.append(make_node(f"dense{index}", "Dense", previous, units=units))
        nodes.append(make_node(f"add{index}", "Add", [previous, f"dense{index}"]))
        previous = f"add{index}"

    def canonicalize_blocks(**options):
        root = StructuralHasher(make_diagram(*nodes), **options).root
        return [root.canonicalize_block([f"dense{index}", f"add{index}"]) for index in range(3)]

    first, second, third = canonicalize_blocks()
    assert first.digest == second.digest != third.digest
    assert (first.node_names, second.node_names) == (["add0", "dense0"], ["add1", "dense1"])
    assert (first.external_wires, second.external_wires) == ([Wire("x")], [Wire("add0")])
    assert len({form.digest for form in canonicalize_blocks(include_params=False)}) == 1


def test_a_change_affects_the_upstream_hashes_of_its_descendants_only():
    def create_hasher(units):
        layers = make_node("a", "Dense", "x", units=units), make_node("b", "ReLU", "a")
        return StructuralHasher(
            make_diagram(make_input("x", 4), *layers, make_node("c", "ReLU", "x"))
        ).root

    old, new = create_hasher(2), create_hasher(3)
    assert [n for n in "xabc" if old.upstream_hashes[n] != new.upstream_hashes[n]] == ["a", "b"]
    assert [n for n in "xabc" if old.get_layer_hash(n) != new.get_layer_hash(n)] == ["a"]


def test_cycles_missing_sources_and_unknown_types_are_hashed():
    def build_invalid(depth):
        cycle = make_node("a", "Add", ["b", "missing"]), make_node("b", "Future", "a", depth=depth)
        return make_diagram(*cycle, make_node("output", "Output", "b"))

    assert hash_diagram(build_invalid(1)) != hash_diagram(build_invalid(2))
    assert_notation_is_ignored(random.Random(0), build_invalid(1))


def test_a_recursive_subnet_raises():
    subnets = {"Loop": {"nodes": [make_input("input", 4), make_node("inner", "Loop", "input")]}}
    with pytest.raises(DiagramError, match='"Loop" contains itself'):
        hash_diagram(make_diagram(make_node("loop", "Loop"), subnets=subnets))


def test_canonical_parameters_of_every_layer_contain_no_object_address():
    for case in CASES:
        params = canonicalize_params(parse_config(LAYER_REGISTRY[case.type], case.params, {}))
        assert " at 0x" not in json.dumps(params, sort_keys=True), case.id
