import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.core.resources import RESOURCES
from haibal_gui.serialization.diagram_json import to_text


@pytest.fixture
def diagram():
    model = hg.Diagram()
    model.add("Input", name="x", shape=("batch", 20))
    model.add("Dense", "x", name="hidden", units=np.int64(20))
    model.add("Dense", "hidden", name="head", units=2)
    return model


def get_sources(diagram, name):
    return {port: [w.node for w in wires] for port, wires in diagram.nodes[name].inputs.items()}


def list_public_attributes(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_the_facade_exposes_only_documented_attributes(diagram):
    diagram.disconnect("hidden", "head")
    shapes, node = hg.resolve(diagram), diagram.nodes["hidden"]
    assert list_public_attributes(diagram) == {
        *("freeze", "unfreeze", "training", "set_training", "use_run"),
        *("accept_weights", "fold", "list_fixes", "apply_fix"),
        *("add", "connect", "disconnect", "set", "rename", "remove", "set_variables", "share"),
        *("create_subnet", "nodes", "variables", "define_weights", "use_checkpoint", "copy_of"),
    }
    assert list_public_attributes(shapes) == {
        *("parameters", "active_parameters", "compute_kv_cache_bytes"),
        *("problems", "errors", "report"),
    }
    assert list_public_attributes(node) == {"name", "type", "params", "inputs"}
    assert list_public_attributes(node.inputs["input"][0]) == {"node", "output"}
    (error,) = shapes.errors()
    assert list_public_attributes(error) == {"node", "path", "severity", "message"}
    assert (error.node, error.path, error.severity) == ("head", ("head",), "error")
    assert str(error) == f"head: {error.message}"


def test_nodes_are_read_only_and_copies_are_independent(diagram):
    nodes, copy = diagram.nodes, hg.Diagram.copy_of(diagram)
    nodes["x"].params["shape"].append(5)
    with pytest.raises(TypeError):
        del nodes["x"]
    diagram.remove("head")
    assert nodes["x"].params == {"shape": ["batch", 20]}
    assert list(nodes) == ["x", "hidden"]
    assert list(reversed(copy.nodes)) == ["head", "hidden", "x"]


def test_cross_attention_has_602_parameters():
    diagram = hg.Diagram()
    diagram.set_variables(heads=8)
    q = diagram.add("Input", shape=["batch", "Tq", 2])
    v = diagram.add("Input", shape=["batch", "Tv", 4])
    diagram.add("MultiHeadAttention", q, v, name="a", num_heads="heads", key_dim=5)
    shapes = hg.resolve(diagram)
    assert shapes.parameters == shapes["a"].parameters == shapes.report()["parameters"] == 602
    assert shapes["a"].outputs == [("batch", "Tq", 2)]
    assert shapes["a"].weights["key_kernel"] == (4, 8, 5)
    assert [node.name for node in shapes] == ["input", "input_1", "a"]
    assert "query_kernel = [query[2], num_heads, key_dim] = [2, 8, 5]" in hg.explain(diagram, "a")
    diagram.set_variables(heads=1)
    assert (shapes.parameters, hg.resolve(diagram).parameters) == (602, 15 + 25 + 25 + 12)


def test_ports_take_keywords_lists_and_named_outputs():
    diagram = hg.Diagram()
    x = diagram.add("Input", shape=["batch", 5, 3])
    diagram.add("LSTM", x, name="encoder", units=4, return_state=True)
    states = ["encoder.state_h", "encoder.state_c"]
    diagram.add("LSTM", x, name="decoder", units=4, initial_state=states)
    joined = diagram.add("Concatenate", "decoder", "encoder.state_c")
    diagram.connect("encoder", joined)
    shapes = hg.resolve(diagram)
    assert not shapes.errors()
    assert shapes[joined].outputs == [("batch", 12)]


def test_edits_preserve_connections(diagram):
    diagram.rename("hidden", "middle")
    assert get_sources(diagram, "head") == {"input": ["middle"]}
    diagram.remove("middle", rejoin=True)
    assert get_sources(diagram, "head") == {"input": ["x"]}
    diagram.disconnect("x", "head")
    assert [problem.node for problem in hg.resolve(diagram).errors()] == ["head"]


def test_repeated_subnets_and_tied_weights(diagram):
    block = diagram.create_subnet("Block", ["hidden"])
    diagram.set(block, repeat=3)
    tied = diagram.add("Dense", "x", units=20)
    diagram.share(tied, [block, 2, "hidden"])
    shapes = hg.resolve(diagram)
    assert shapes.parameters == 3 * 420 + 42
    assert shapes["block/1/hidden"].weights == {"kernel": (20, 20), "bias": (20,)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.add("Dens", "x"), 'Did you mean "Dense"'),
        (lambda d: d.add("Dense", "x"), "units needs a value"),
        (lambda d: d.add("Dense", "x", units=0), "at least 1"),
        (lambda d: d.add("Dense", "x", units=float("nan")), "finite number"),
        (lambda d: d.add("Dense", "x", units=1, activation=np.tanh), "finite number, string"),
        (lambda d: d.add("Dense", "hiden", units=1), 'Did you mean "hidden"'),
        (lambda d: d.add("Dense", "x.state", units=1), 'no output "state"'),
        (lambda d: d.add("Dense", "x", "head", units=1), "takes 1 wire, not 2"),
        (lambda d: d.add("Dense", 3, units=1), "A name is text"),
        (lambda d: d.add("Dense", name="x", units=1), "already a node"),
        (lambda d: d.connect("head", "hidden"), "cycle"),
        (lambda d: d.connect("x", "head", "query"), 'no port "query"'),
        (lambda d: d.disconnect("x", "head"), "No wire"),
        (lambda d: d.set("head", use_bias=False, units=-2), "at least 1"),
        (lambda d: d.rename("head", "x"), "already a node"),
        (lambda d: d.remove("head", "tail"), "no node"),
        (lambda d: d.set_variables(**{"a b": 1}), "cannot be a name"),
        (lambda d: d.share("head", "hidden"), r"\[20, 20\]"),
        (lambda d: d.define_weights("head", {"kernel": np.ones((2, 20))}), "PyTorch's layout"),
        (lambda d: d.define_weights("hidden", {"kernel": np.ones((20, 21))}), r"\[20, 21\]"),
        (lambda d: d.define_weights("head", {"kernal": np.ones((20, 2))}), 'mean "kernel"'),
        (lambda d: d.define_weights("head", [np.ones((20, 2))]), "has 2 weights"),
        (lambda d: d.define_weights("head", {"bias": [1e60, 0]}), "float32"),
        (lambda d: d.define_weights("head", {"bias": ["1", "2"]}), "numbers"),
        (lambda d: d.define_weights("x", {"bias": [0]}), "no weights"),
        (lambda d: hg.resolve("m.haibal.json"), "not a diagram"),
    ],
)
def test_invalid_call_raises_and_leaves_the_diagram_unchanged(diagram, call, message):
    before = to_text(unwrap_diagram(diagram))
    with pytest.raises(hg.EditError, match=message):
        call(diagram)
    assert to_text(unwrap_diagram(diagram)) == before
    assert diagram.add("Dense", units=1) == "dense"


def test_invalid_parameters_can_be_fixed_one_at_a_time(tmp_path):
    node = {"name": "d", "type": "Dense", "params": {"units": -1, "use_bias": "maybe"}}
    file = tmp_path / "d.haibal.json"
    file.write_text(json.dumps({"format": "haibal-diagram", "version": 1, "nodes": [node]}))
    diagram = hg.load(file)
    diagram.set("d", units=2)
    diagram.set("d", use_bias=None)
    assert diagram.nodes["d"].params == {"units": 2}


@pytest.mark.parametrize("backwards", [False, True])
def test_call_count_is_linear_in_the_node_count(backwards):
    def calls(count):
        call_count, diagram = [0], hg.Diagram()
        sys.setprofile(lambda *_: call_count.__setitem__(0, call_count[0] + 1))
        try:
            names = [diagram.add("Dense", units=4) for _ in range(count)]
            for index in range(1, count)[:: -1 if backwards else 1]:
                diagram.connect(names[index - 1], names[index])
        finally:
            sys.setprofile(None)
        return call_count[0]

    assert calls(1000) < 11 * calls(100)


def test_defined_weights_are_copied_and_run(diagram):
    kernel = np.eye(20)
    diagram.define_weights("hidden", [kernel, np.ones(20)])
    kernel[:] = 0
    diagram.define_weights("head", {"weight": np.ones((2, 20))}, layout="pytorch")
    diagram.define_weights("head", {"bias": [9, 9]})
    diagram.define_weights("head", {"bias": [0.1, -40]})
    result = hg.run(diagram, {"x": np.ones((1, 20))})
    np.testing.assert_allclose(result.outputs["head"], [[40.1, 0]], rtol=1e-6)
    assert result.notes == []
    assert '"values": [0.1, -40.0]' in to_text(unwrap_diagram(diagram))


def test_large_arrays_persist_and_move_with_the_directory(tmp_path):
    script = (
        "import sys, numpy as np, haibal_gui as hg; d = hg.Diagram()\n"
        "d.add('Dense', d.add('Input', shape=['batch', 50]), units=2)\n"
        "d.define_weights('dense', [np.arange(100).reshape(50, 2) / 7, [np.nan, 1]])\n"
        "hg.save(d, 'm.haibal.json'); first = open('m.haibal.json').read()\n"
        "hg.save(d, 'm.haibal.json'); assert first == open('m.haibal.json').read()\n"
        "hg.export(d, 'copy.haibal.json'); assert 'PySide6' not in sys.modules"
    )
    (tmp_path / "a").mkdir()
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "a", check=True)
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    for name in ("m", "copy"):
        assert (moved / f"{name}.haibal.json").stat().st_size < 700
        read = hg.read_weights(hg.load(moved / f"{name}.haibal.json"), "dense")
        np.testing.assert_array_equal(read["kernel"], np.float32(np.arange(100).reshape(50, 2) / 7))
        np.testing.assert_array_equal(read["bias"], [np.nan, 1])


def test_a_checkpoint_is_matched_and_saved(diagram, tmp_path):
    arrays = {"hidden.weight": np.eye(20), "hidden.bias": np.ones(20)}
    np.savez(tmp_path / "half.npz", **arrays)
    with pytest.raises(hg.DiagramError, match="head"):
        diagram.use_checkpoint(tmp_path / "half.npz")
    assert unwrap_diagram(diagram).metadata.checkpoint is None
    weight = np.arange(40).reshape(2, 20)
    np.savez(tmp_path / "w.npz", **arrays, **{"head.weight": weight, "head.bias": np.ones(2)})
    diagram.use_checkpoint(tmp_path / "w.npz")
    hg.save(diagram, tmp_path / "m.haibal.json")
    read = hg.read_weights(hg.load(tmp_path / "m.haibal.json"), "head")
    np.testing.assert_array_equal(read["kernel"], weight.T)


def test_file_and_diagram_errors_raise_their_exception_types(diagram, tmp_path):
    with pytest.raises(hg.FileError):
        hg.load(tmp_path / "absent.haibal.json")
    with pytest.raises(hg.FileError, match="not a diagram file name"):
        hg.save(diagram, tmp_path / "m.onnx")
    with pytest.raises(hg.DiagramError, match="Cannot run"):
        hg.run(hg.load(RESOURCES / "examples" / "broken.haibal.json"), seed=0)


def test_building_and_resolving_import_no_heavy_library():
    script = (
        "import sys, haibal_gui as hg; d = hg.Diagram(); d.add('Input', shape=['batch', 2])\n"
        "hg.resolve(d).report(); [getattr(hg, name) for name in hg.__all__]\n"
        "print({'PySide6', 'numpy', 'onnx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_snippet_export_writes_unsaved_arrays_beside_it(tmp_path, require_qt):
    diagram, kernel = hg.Diagram(), np.arange(300).reshape(3, 100)
    diagram.add("Dense", diagram.add("Input", shape=["batch", 3]), name="wide", units=100)
    diagram.define_weights("wide", {"kernel": kernel})
    hg.export(diagram, tmp_path / "model.png")
    assert len(list((tmp_path / "model.weights").iterdir())) == 1
    assert np.array_equal(
        hg.read_weights(hg.load(tmp_path / "model.png"), "wide")["kernel"], kernel
    )


def test_invalid_run_and_save_arguments_raise_haibal_errors():
    diagram, ones = hg.Diagram(), np.ones((2, 3))
    diagram.add("ReLU", diagram.add("Input", name="x", shape=["batch", 3]), name="last")
    for call in (
        lambda: hg.run(diagram, ones),
        lambda: hg.run(diagram, [ones]),
        lambda: hg.compare(diagram, ones, {"x": ones}),
        lambda: hg.save("model.haibal.json", diagram),
    ):
        with pytest.raises(hg.EditError):
            call()
    for probes in ("last", [["last"]]):
        (probed,) = hg.run(diagram, {"x": ones}, probes=probes).probed.values()
        assert np.array_equal(probed, ones)


def test_oversized_weight_is_rejected_before_allocation(tmp_path):
    diagram = hg.Diagram()
    diagram.add("Dense", diagram.add("Input", shape=["batch", 2**16]), units=2**16 + 1)
    with pytest.raises(hg.DiagramError, match="limit of 16 GiB"):
        hg.export(diagram, tmp_path / "weights.npz")
