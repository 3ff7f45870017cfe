"""Reading data, mapping it to a model, and the problems that mismatches give."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.fixes.quick_fixes import apply_quick_fix
from haibal_gui.model.diagram import Transaction
from haibal_gui.runtime.training.data.reader import open_dataset
from haibal_gui.runtime.training.settings import TrainingSettings
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.training_data import build_mlp, plan_file, write_blobs

TABLE = "rms,peak,fault\n0.5,-1.25,normal\n1.75,3,bearing\n2.5,4.5,normal\n1,2,bearing\n"
TABLE_VARIANTS = {
    "plain": TABLE.encode(),
    "decimal commas": TABLE.replace(",", ";").replace(".", ",").encode(),
    "UTF-16 with tabs": TABLE.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "title and empty rows": f"Pump 3, May\n,,\n{TABLE},,\n\n".encode("utf-8-sig"),
    "row index": "".join(
        f"{index or ''},{line}\n" for index, line in enumerate(TABLE.splitlines())
    ).encode(),
    "label first": b"fault,id,rms,peak\nnormal,7,.5,-1.25\nbearing,8,1.75,3\n"
    b'normal,9,2.5,4.5\n"bearing",10,1,2',
}


def read_all(field):
    return field.read_rows(np.arange(field.row_count))


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variants_give_the_same_samples(variant, tmp_path):
    (tmp_path / "data.csv").write_bytes(TABLE_VARIANTS[variant])
    plan = plan_file(build_mlp([2], 2, "softmax"), tmp_path / "data.csv")
    assert read_all(plan.inputs["x"]).tolist() == [[0.5, -1.25], [1.75, 3], [2.5, 4.5], [1, 2]]
    target = plan.targets["head"]
    assert (target.class_names, target.class_counts) == (("bearing", "normal"), (2, 2))
    assert read_all(target.field).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("1.75", ""), 'line 3: column "rms" is empty'),
        (TABLE.replace("1.75", "n/a"), "line 3: column \"rms\" contains 'n/a'"),
        (TABLE.replace("1.75", "1,75"), "line 3: it has 4 cells"),
        ("a;b;y\n1,234;1;0\n900;2;1\n", "no thousands separators"),
        ("1,2,0\n3,4,1\n", "no header"),
        ("a,a,y\n1,2,0\n3,4,1\n", 'two columns named "a"'),
    ],
)
def test_invalid_table_names_the_cause(text, message, tmp_path):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(hg.HaibalError, match=message):
        hg.evaluate(build_mlp([2], 2, "softmax"), tmp_path / "data.csv")


def test_text_attribute_is_not_taken_for_the_target(tmp_path):
    rows = (f"{n},{'mf'[n % 2]},{n * n},{n / 4}" for n in range(8))
    (tmp_path / "data.csv").write_text("\n".join(["age,sex,mass,price", *rows]))
    plan = plan_file(build_mlp([2], 1), tmp_path / "data.csv")
    assert plan.mapping == ({"x": ["age", "mass"]}, {"head": ["price"]})
    assert plan.targets["head"].loss == "mse"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_large_archive_is_not_loaded_whole(save, tmp_path):
    signals = np.zeros((2_000, 5_000), "f4", order="F")
    signals[7, 11] = 3
    save(tmp_path / "data.npz", signals=signals, kinds=np.array(["a", "b"] * 1_000))
    tracemalloc.start()
    dataset = open_dataset(tmp_path / "data.npz")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < signals.nbytes / 4
    assert dataset.columns["signals"].values[7, 11] == 3
    assert dataset.columns["kinds"].labels == ("a", "b")


def test_image_directory_is_converted_to_the_input(tmp_path):
    for name, color, size in (("cat", (255, 0, 0), 9), ("dog", (0, 0, 200), 5)):
        (tmp_path / name).mkdir()
        Image.new("RGB", (size, 7), color).save(tmp_path / name / "1.PNG")
        (tmp_path / name / "._1.png").write_text("A resource fork.")
    plan = plan_file(build_mlp([3, 6, 5], 2), tmp_path)
    images = read_all(plan.inputs["x"])
    assert images.shape == (2, 3, 6, 5)
    assert images[:, :, 0, 0].tolist() == [[255, 0, 0], [0, 0, 200]]
    assert plan.targets["head"].class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("diagram", "message"),
    [
        (build_mlp([4], 10, "softmax"), "The data has 4 classes in answers, but head has units=10"),
        (build_mlp([4], 1, "sigmoid"), "The data has 4 classes in answers, but head has units=1"),
        (build_mlp([4], 4, "sigmoid"), "its activation is sigmoid"),
        (build_mlp([6], 4), "The samples of features are [4], but x is [batch, 6]"),
    ],
)
def test_mismatch_has_a_quick_fix_that_resolves_it(diagram, message, tmp_path):
    write_blobs(tmp_path / "data.npz", class_count=4)
    (problem,) = plan_file(diagram, tmp_path / "data.npz").problems
    assert message in str(problem)
    model = unwrap_diagram(diagram)
    (quick_fix,) = problem.diagnostic.quick_fixes
    apply_quick_fix(Transaction(model), analyze_diagram(model), problem.path, quick_fix)
    assert plan_file(diagram, tmp_path / "data.npz").problems == []


@pytest.mark.parametrize(
    ("units", "activation", "targets", "loss"),
    [
        (3, "linear", [5, 7, 9, 5], "cross_entropy"),
        (3, "softmax", np.eye(3)[[0, 1, 2, 0]], "cross_entropy"),
        (3, "linear", np.eye(3)[[0, 1, 2, 0]], "cross_entropy"),
        (3, "sigmoid", np.ones((4, 3)), "binary_cross_entropy"),
        (1, "sigmoid", ["no", "yes", "no", "no"], "binary_cross_entropy"),
        (1, "linear", [5, 7, 9, 5], "mse"),
        (2, "linear", np.full((4, 2), 0.5), "mse"),
    ],
)
def test_loss_is_inferred(units, activation, targets, loss, tmp_path):
    np.savez(tmp_path / "data.npz", np.zeros((4, 5)), targets)
    plan = plan_file(build_mlp([5], units, activation), tmp_path / "data.npz")
    assert plan.targets["head"].loss == loss


def test_ambiguous_arrays_are_not_guessed(tmp_path):
    np.savez(tmp_path / "data.npz", a=np.zeros((4, 2)), b=np.ones((4, 2)), y=np.arange(4))
    (problem,) = plan_file(build_mlp([2], 1), tmp_path / "data.npz").problems
    assert "The data for x is ambiguous" in str(problem)


def test_split_is_seeded_and_stratified(tmp_path):
    _, labels = write_blobs(tmp_path / "data.npz")
    plan = plan_file(build_mlp([4], 3), tmp_path / "data.npz")
    first, repeated, other = (plan.split_rows(TrainingSettings(seed=seed)) for seed in (1, 1, 2))
    assert sorted([*first[0], *first[1]]) == list(range(120))
    assert np.bincount(labels[first[1]]).tolist() == [8, 8, 8]
    assert first[1].tolist() == repeated[1].tolist() != other[1].tolist()


def test_settings_are_saved_and_validated(tmp_path):
    diagram = build_mlp([4], 3)
    diagram.set_training(optimizer="sgd", epochs=3, seed=0)
    hg.save(diagram, tmp_path / "model.haibal.json")
    assert hg.load(tmp_path / "model.haibal.json").training == {"optimizer": "sgd", "epochs": 3}
    with pytest.raises(hg.EditError, match="batch_size=0 is invalid"):
        diagram.set_training(batch_size=0)
    with pytest.raises(hg.EditError, match="epochs"):
        diagram.set_training(epoch=2)


def test_data_reference_follows_the_diagram_to_another_directory(tmp_path):
    diagram = hg.Diagram()
    diagram.set_training(data=str(tmp_path / "blobs.csv"))
    hg.save(diagram, tmp_path / "first.haibal.json")
    diagram = hg.load(tmp_path / "first.haibal.json")
    assert diagram.training == {"data": "blobs.csv"}
    (tmp_path / "copies").mkdir()
    hg.save(diagram, tmp_path / "copies/second.haibal.json")
    assert hg.load(tmp_path / "copies/second.haibal.json").training == {"data": "../blobs.csv"}


def test_missing_torch_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("haibal_gui.runtime.training.process.find_spec", lambda name: None)
    with pytest.raises(hg.HaibalError, match=r'pip install "haibal-gui\[train\]"'):
        hg.train(build_mlp([4], 3), "data.npz", "run")


def test_preparation_never_overwrites_a_directory(tmp_path):
    from haibal_gui.runtime.training.preparation import prepare_run

    write_blobs(tmp_path / "data.npz")
    diagram = build_mlp([4], 3)
    diagram.set_training(data=tmp_path / "data.npz")
    with pytest.raises(hg.FileError, match="is not empty"):
        prepare_run(unwrap_diagram(diagram), tmp_path)
    assert prepare_run(unwrap_diagram(diagram), tmp_path / "run").status == "pending"
    diagram.set_training(seed=1)
    with pytest.raises(hg.FileError, match="other settings"):
        prepare_run(unwrap_diagram(diagram), tmp_path / "run")


def test_averaged_softmax_is_recognized_as_probabilities(tmp_path):
    write_blobs(tmp_path / "data.npz")
    diagram = build_mlp([4], 3, "softmax")
    other = diagram.add("Softmax", diagram.add("Dense", "hidden", units=3))
    diagram.add("Flatten", diagram.add("Average", "head", other), name="mean")
    assert plan_file(diagram, tmp_path / "data.npz").targets["mean"].head.activation == "softmax"
