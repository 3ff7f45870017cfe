"""Training in a child process, checked against scikit-learn's data, numpy and PyTorch."""

import csv
import json
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import haibal_gui as hg
from haibal_gui.runtime.training.preparation import prepare_run
from haibal_gui.runtime.training.process import TrainingProcess
from tests.support.training_data import build_mlp, write_blobs

pytestmark = pytest.mark.reference


@pytest.fixture(autouse=True)
def require_training_packages():
    from importlib.util import find_spec

    if not find_spec("accelerate"):
        pytest.skip("The train extra is not installed.")


def run_command(*arguments):
    command = [sys.executable, "-m", "haibal_gui", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


def prepare_directory(diagram, data, directory, **settings):
    diagram = hg.Diagram.copy_of(diagram)
    diagram.set_training(data=data, **settings)
    return prepare_run(diagram._model, directory).directory


def test_cnn_reaches_95_percent_on_held_out_digits(tmp_path):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    rows = np.random.default_rng(0).permutation(len(digits.target))
    test_rows, training_rows = rows[:300], rows[300:]
    for name, selected in (("train", training_rows), ("test", test_rows)):
        np.savez(tmp_path / name, pixels=digits.images[selected], digit=digits.target[selected])
    diagram = hg.Diagram()
    x = diagram.add("Input", shape=["batch", 8, 8, 1], name="image")
    x = diagram.add("Conv2D", x, filters=16, kernel_size=3, activation="relu")
    x = diagram.add("BatchNormalization", x)
    x = diagram.add("Flatten", x)
    diagram.add("Dense", x, units=10, activation="softmax", name="head")
    file, run = tmp_path / "cnn.haibal.json", tmp_path / "run"
    hg.save(diagram, file)
    run_command("train", file, "--data", tmp_path / "train.npz", "--output", run, "--epochs", 12)
    weights = ["--weights", run / "best.safetensors"]
    report = json.loads(
        run_command("evaluate", file, "--data", tmp_path / "test.npz", *weights, "--json")
    )
    assert report["accuracy"] >= 0.95
    np.savez(tmp_path / "in.npz", image=digits.images[test_rows, ..., None])
    run_command(
        "run", file, "--inputs", tmp_path / "in.npz", "--output", tmp_path / "out.npz", *weights
    )
    predicted = np.load(tmp_path / "out.npz")["head"].argmax(-1)
    assert np.mean(predicted == digits.target[test_rows]) == report["accuracy"]
    # PyTorch's validation loss equals ONNX Runtime's, so softmax is applied once.
    with (run / "metrics.csv").open() as stream:
        losses = [float(row["val_loss"]) for row in csv.DictReader(stream)]
    selected = training_rows[np.load(run / "data" / "validation_rows.npy")]
    trained = hg.load(run / "diagram.haibal.json")
    outputs = hg.run(trained, {"image": digits.images[selected, ..., None]}).outputs["head"]
    expected = -np.log(outputs[np.arange(len(selected)), digits.target[selected]]).mean()
    assert len(losses) == 12 and min(losses) == pytest.approx(expected, rel=1e-3)
    assert "haibal_gui" not in (run / "train.py").read_text() + (run / "model.py").read_text()
    assert "finished" in run_command("runs", tmp_path)


def test_two_inputs_and_two_outputs_train_from_a_table(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.normal(500, 100, (300, 2)), rng.normal(size=300)
    lines = ["a_0,a_1,b,level,sign"] + [
        f"{x},{y},{z},{(x - y) / 100 + z},{'up' if z > 0 else 'down'}"
        for (x, y), z in zip(a, b, strict=True)
    ]
    (tmp_path / "data.csv").write_text("\n".join(lines))
    diagram = hg.Diagram()
    inputs = [diagram.add("Input", shape=["batch", n], name=x) for x, n in (("a", 2), ("b", 1))]
    x = diagram.add("Normalization", diagram.add("Concatenate", *inputs), name="scale")
    diagram.add("Dense", x, units=1, name="level")
    diagram.add("Dense", x, units=1, activation="sigmoid", name="sign")
    diagram.define_weights("level", {"kernel": np.zeros((3, 1)), "bias": [2]})
    run = hg.train(diagram, tmp_path / "data.csv", tmp_path / "run", learning_rate=0.05, epochs=25)
    assert load_file(run.directory / "initial.safetensors")["level.bias"] == 2
    # The trained values replace the Define Weights node that they started from.
    evaluation = hg.evaluate(diagram, tmp_path / "data.csv", weights=run.weights)
    assert evaluation.outputs["level"].rmse < 0.05 and len(evaluation.notes) == 4
    diagram.use_run(run.directory)
    rows = np.load(run.directory / "data" / "training_rows.npy")
    statistics = hg.read_weights(diagram, "scale")
    np.testing.assert_allclose(statistics["mean"], np.c_[a, b][rows].mean(0), 1e-4)
    np.testing.assert_allclose(statistics["variance"], np.c_[a, b][rows].var(0), 1e-4)
    outputs = hg.evaluate(diagram, tmp_path / "data.csv", split="validation").outputs
    assert outputs["level"].rmse < 0.05 and outputs["sign"].accuracy > 0.9
    assert outputs["level"].mae == pytest.approx(run.best_metrics["val_level_mae"], abs=1e-4)
    assert diagram.training["class_names"] == {"sign": ["down", "up"]}


def test_killed_and_stopped_run_ends_as_an_uninterrupted_one(tmp_path):
    write_blobs(tmp_path / "data.npz")
    diagram = build_mlp([4], 3)
    diagram.add("Dropout", "head", rate=0.2)
    settings = {"epochs": 40, "batch_size": 4, "seed": 7, "schedule": "cosine"}
    expected = hg.train(diagram, tmp_path / "data.npz", tmp_path / "whole", **settings)
    directory = prepare_directory(diagram, tmp_path / "data.npz", tmp_path / "parts", **settings)
    process = TrainingProcess(directory)
    next(event for event in process.iter_events() if event.event == "epoch")
    process.process.kill()
    process.process.communicate()
    assert hg.list_runs(directory)[0].status == "stopped"
    process = TrainingProcess(directory)
    next(process.iter_events())
    assert hg.list_runs(directory)[0].status == "running"
    process.request_stop()
    stopped = process.wait_for_run()
    assert stopped.status == "stopped" and len(stopped.metrics) < 40
    resumed = hg.train(diagram, tmp_path / "data.npz", directory, **settings)
    assert resumed.status == "finished" and resumed.metrics == expected.metrics
    np.testing.assert_equal(load_file(resumed.weights), load_file(expected.weights))


def test_sweep_continues_after_a_nan_loss_and_stops_early(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=rng.normal(size=(40, 4)), y=rng.normal(size=40))
    diagram = build_mlp([4], 1, kernel_constraint="non_neg", kernel_regularizer="l2")
    diagram.set_variables(width=8)
    diagram.set("hidden", units="width")
    values = {"width": [5], "learning_rate": [1e30, 0.1]}
    settings = {"optimizer": "sgd", "epochs": 500, "early_stopping_epochs": 3}
    failed, finished = hg.sweep(diagram, values, tmp_path / "noise.npz", tmp_path / "s", **settings)
    assert failed.status == "failed" and "step 1 (epoch 1)" in failed.message
    assert not failed.weights.exists()
    assert len(finished.metrics) == finished.best_metrics["epoch"] + 3
    assert (finished.record.parameters, finished.record.macs) == (4 * 5 + 5 + 5 + 1, 4 * 5 + 5)
    assert hg.read_weights(hg.load(finished.diagram_path), "hidden")["kernel"].min() == 0


def test_two_processes_on_loopback_match_one(tmp_path, monkeypatch):
    write_blobs(tmp_path / "data.npz", row_count=101)
    diagram, settings = build_mlp([4], 3, "softmax"), {"epochs": 3, "optimizer": "sgd"}
    expected = hg.train(diagram, tmp_path / "data.npz", tmp_path / "one", **settings)
    directory = prepare_directory(diagram, tmp_path / "data.npz", tmp_path / "two", **settings)
    # The test hosts the rendezvous store, as torchrun's agent does, but on loopback only.
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    store = pytest.importorskip("torch.distributed").TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(port))
    monkeypatch.setenv("WORLD_SIZE", "2")
    processes = []
    try:
        for rank in "01":  # The environment that torchrun gives each worker.
            monkeypatch.setenv("RANK", rank)
            monkeypatch.setenv("LOCAL_RANK", rank)
            command = [sys.executable, directory / "train.py"]
            processes.append(subprocess.Popen(command, stdout=subprocess.PIPE))
        outputs = [process.communicate(timeout=110)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert store.num_keys() > 1
    assert [b'"epoch"' in output for output in outputs] == [True, False]
    (run,) = hg.list_runs(directory)
    assert run.status == "finished"
    assert run.metrics[-1] == pytest.approx(expected.metrics[-1], rel=1e-4)
    for key, values in load_file(expected.weights).items():
        np.testing.assert_allclose(load_file(run.weights)[key], values, atol=1e-5)


def test_fine_tuning_resnet18_changes_only_its_head(tmp_path):
    from haibal_gui.core.resources import RESOURCES

    diagram = hg.load(RESOURCES / "examples" / "resnet18.haibal.json")
    (head,) = (name for name, node in diagram.nodes.items() if node.type == "Dense")
    (image,) = (name for name, node in diagram.nodes.items() if node.type == "Input")
    diagram.use_checkpoint(None)
    diagram.set(image, shape=["batch", 32, 32, 3])
    diagram.set(head, units=2)
    diagram.freeze(head, upstream=True)
    diagram.unfreeze(head)
    images = np.random.default_rng(0).normal(size=(10, 32, 32, 3))
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(10) % 2)
    settings = {"epochs": 1, "optimizer": "adamw", "weight_decay": 0.1}
    run = hg.train(diagram, tmp_path / "data.npz", tmp_path / "run", **settings)
    initial, trained = load_file(run.directory / "initial.safetensors"), load_file(run.weights)
    changed = {key for key in initial if not np.array_equal(initial[key], trained[key])}
    assert changed == {f"{head}.weight", f"{head}.bias"}
    assert sum("running_var" in key for key in initial) == 20
    assert run.record.trainable_parameters == 512 * 2 + 2
