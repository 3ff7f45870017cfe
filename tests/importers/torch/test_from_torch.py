"""`from_torch` keeps what training needs, and the weights go back into the user's class."""

import copy
import json

import numpy as np
import pytest

import haibal_gui
from haibal_gui import DiagramError

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.reference


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.conv = nn.Conv1d(8, 8, 1, bias=False).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8, momentum=0.25)
        self.dropout = nn.Dropout(0.3)
        self.gru = nn.GRU(8, 8, num_layers=2, dropout=0.2, batch_first=True)
        self.lstm = nn.LSTM(8, 4, bidirectional=True, batch_first=True)
        self.shared_norm = nn.LayerNorm(8)
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(8, 9)
        self.head.weight = self.embedding.weight
        self.register_buffer("offsets", torch.linspace(0, 1, 8), persistent=False)
        self.register_buffer("table", torch.arange(8000.0).sin().view(-1, 8), persistent=False)

    def forward(self, input_ids):
        self.last_length = input_ids.shape[1]
        x = self.embedding(input_ids) + self.offsets + self.table[: input_ids.shape[1]]
        x = self.dropout(self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2))
        x = self.shared_norm(self.gru(x)[0])
        x = self.shared_norm(self.lstm(x)[0])
        return {"logits": self.head(x) * self.log_scale.exp()}


def create_tagger(seed):
    torch.manual_seed(seed)
    model = Tagger()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand(tensor.shape) - 0.5 + key.endswith("running_var"))
    return model


INPUT_IDS = np.arange(33).reshape(3, 11) % 9


def compute_logits(model):
    with torch.no_grad():
        return copy.deepcopy(model).eval()(torch.from_numpy(INPUT_IDS))["logits"].numpy()


def run_diagram(diagram, **options):
    return haibal_gui.run(diagram, {"input_ids": INPUT_IDS}, **options).outputs["logits"]


@pytest.fixture(scope="module")
def imported():
    model = create_tagger(0)
    model.norm.eval()
    example = torch.zeros(1, 5, dtype=torch.int64)
    axes = {"input_ids": {0: "batch", 1: "length"}}
    return model, haibal_gui.from_torch(model, (example,), dynamic_axes=axes)


def list_nodes(diagram, type_name, directory):
    haibal_gui.save(diagram, directory / "model.haibal.json")
    data = json.loads((directory / "model.haibal.json").read_text())
    graphs = [data, *data.get("subnets", {}).values()]
    return [node for graph in graphs for node in graph["nodes"] if node["type"] == type_name]


def test_saved_diagram_matches_module_at_other_sizes(imported, tmp_path):
    model, diagram = imported
    haibal_gui.save(diagram, tmp_path / "model.haibal.json")
    actual = run_diagram(haibal_gui.load(tmp_path / "model.haibal.json"))
    np.testing.assert_allclose(actual, compute_logits(model), atol=1e-5)
    assert haibal_gui.run(diagram, {"input_ids": INPUT_IDS}).notes == []


def test_module_is_unchanged(imported):
    model, _ = imported
    assert (model.training, model.dropout.training, model.norm.training) == (True, True, False)
    assert not hasattr(model, "last_length")
    assert model.head.weight is model.embedding.weight
    torch.testing.assert_close(model.state_dict(), create_tagger(0).state_dict(), rtol=0, atol=0)


def test_training_settings_are_kept(imported, tmp_path):
    _, diagram = imported
    (norm,) = list_nodes(diagram, "BatchNormalization", tmp_path)
    assert (norm["name"], norm["params"]["momentum"]) == ("norm", 0.75)
    (conv,) = list_nodes(diagram, "Conv1D", tmp_path)
    assert (conv["params"]["trainable"], conv["params"]["use_bias"]) == (False, False)
    rates = [node["params"]["rate"] for node in list_nodes(diagram, "Dropout", tmp_path)]
    assert sorted(rates) == [0.2, 0.3]
    (head,) = list_nodes(diagram, "Dense", tmp_path)
    assert head["shares"] == "embedding"
    first, second = list_nodes(diagram, "LayerNormalization", tmp_path)
    assert second["shares"] == first["name"]


def test_other_state_dict_loads_without_matching(imported, tmp_path):
    other = create_tagger(1)
    torch.save(other.state_dict(), tmp_path / "other.pt")
    for weights in (tmp_path / "other.pt", other.state_dict()):
        actual = run_diagram(imported[1], weights=weights)
        np.testing.assert_allclose(actual, compute_logits(other), atol=1e-5)


@pytest.mark.parametrize("layout", ["source", "pytorch"])
def test_changed_weights_load_strictly_into_the_class(imported, tmp_path, layout):
    from safetensors.torch import load_file

    other, model = create_tagger(2), Tagger()
    haibal_gui.export(imported[1], tmp_path / "w.safetensors", layout=layout, weights=other)
    model.load_state_dict(load_file(tmp_path / "w.safetensors"), strict=True)
    np.testing.assert_allclose(compute_logits(model), compute_logits(other), atol=1e-5)


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x + 1
        return x


def test_untraceable_model_reports_cause_and_line():
    model = Branching()
    with pytest.raises(DiagramError) as raised:
        haibal_gui.from_torch(model, (torch.ones(2),))
    line_number = Branching.forward.__code__.co_firstlineno + 1
    assert str(raised.value) == (
        "The model cannot be traced. A branch or a size depends on the values of a tensor. "
        f"At {__file__}, line {line_number}: if x.sum() > 0:"
    )
    assert model.training


class Drifting(nn.Module):
    def forward(self, x):
        return x * (3 if torch.compiler.is_exporting() else 2)


def test_diagram_that_differs_from_the_module_is_rejected():
    with pytest.raises(DiagramError, match=r"for x \[2\]: output is off by 1, .* is 2\."):
        haibal_gui.from_torch(Drifting(), (torch.ones(2),))


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (5, {}, "fails on the example inputs. RuntimeError: mat1 and mat2"),
        (4, {"dynamic_axes": {"x": [0]}}, 'has the key "x", but the inputs are input'),
        (4, {"dynamic_axes": {"input": [2]}}, "has axis 2, but that input has rank 2"),
        (4, {"dynamic_axes": {"input": [1]}}, "Axis 1 of input 0 is declared dynamic"),
        (4, {"input_names": ["a", "b"]}, "at most one for each input tensor"),
    ],
)
def test_bad_arguments_are_named(width, options, message):
    with pytest.raises(DiagramError, match=message):
        haibal_gui.from_torch(nn.Linear(4, 2), (torch.ones(2, width),), **options)
