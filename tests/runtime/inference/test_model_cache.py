import os
import time

import numpy as np
import onnxruntime as ort
import pytest

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.runtime.inference import runner
from haibal_gui.runtime.inference.model_cache import ModelCache
from haibal_gui.runtime.inference.profiling import profile_model
from haibal_gui.weights.file_analysis import analyze_diagram

ONES = {"x": np.ones((1, 2), "f4")}


@pytest.fixture
def created_sessions(monkeypatch):
    sessions, create_session = [], ort.InferenceSession

    def record_session(*args, **options):
        sessions.append(None)
        return create_session(*args, **options)

    monkeypatch.setattr(ort, "InferenceSession", record_session)
    cache = ModelCache(4, 100_000, lambda model: model.byte_count)
    monkeypatch.setattr(runner, "PREPARED_MODELS", cache)
    return sessions


def build_dense(units=1):
    diagram = hg.Diagram()
    diagram.add("Input", name="x", shape=["batch", 2])
    diagram.add("Dense", "x", name="y", units=units, use_bias=False, kernel_initializer="ones")
    return diagram


def test_unchanged_model_reuses_its_session_on_new_values(created_sessions):
    diagram = build_dense()
    outputs = [hg.run(diagram, {"x": [[value, 1.0]]}).outputs["y"].item() for value in (1, 2, 3)]
    assert (outputs, len(created_sessions)) == ([2, 3, 4], 1)


def test_edits_shapes_and_probes_are_never_stale(created_sessions):
    diagram = build_dense()
    assert hg.run(diagram, ONES).outputs["y"].tolist() == [[2]]
    assert hg.run(diagram, {"x": np.ones((2, 2))}).outputs["y"].tolist() == [[2], [2]]
    assert [x.tolist() for x in hg.run(diagram, ONES, probes=["x"]).probed.values()] == [[[1, 1]]]
    diagram.set("y", units=2)
    assert hg.run(diagram, ONES).outputs["y"].tolist() == [[2, 2]]
    assert hg.run(build_dense(), ONES).outputs["y"].tolist() == [[2]]


def test_rewritten_checkpoint_is_read_again(tmp_path, created_sessions):
    diagram, path = build_dense(), tmp_path / "weights.npz"
    for value in (1, 2, 3):
        np.savez(path, **{"y.kernel": np.full((2, 1), value, "f4")})
        os.utime(path, (1000 + value, 1000 + value))
        time.sleep(0.03)  # A file that was written more recently is not cached.
        outputs = [hg.run(diagram, ONES, weights=path).outputs["y"].item() for _ in range(2)]
        assert (outputs, len(created_sessions)) == ([2 * value] * 2, value)


def test_cache_is_bounded_by_count_and_by_bytes(created_sessions):
    for units in range(1, 8):
        hg.run(build_dense(units), ONES)
    assert len(runner.PREPARED_MODELS) == 4
    for units in (2000, 2001):  # 64 kB each, of 100 kB.
        hg.run(build_dense(units), ONES)
    assert len(runner.PREPARED_MODELS) == 1
    created_sessions.clear()
    for _ in range(2):
        assert hg.run(build_dense(10_000), ONES).outputs["y"].sum() == 20_000
    assert len(created_sessions) == 2


def test_profile_attributes_time_to_the_expensive_layers():
    diagram = hg.Diagram()
    diagram.add("Input", name="x", shape=[1, 400, 8])
    diagram.add("LSTM", "x", name="recurrent", units=256, activation="selu")
    diagram.add("Dense", "recurrent", name="head", units=2)
    seconds = profile_model(analyze_diagram(unwrap_diagram(diagram)), {})
    assert seconds["recurrent",] > 10 * seconds["head",] > 0
    assert seconds[()] == pytest.approx(sum(x for path, x in seconds.items() if path))
