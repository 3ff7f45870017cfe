"""Compare a repeated `hg.run` with `InferenceSession.run` on the exported model."""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import onnxruntime as ort

import haibal_gui as hg
from haibal_gui.core.resources import RESOURCES

REPEAT_COUNT = 40


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare_reruns(name, sizes):
    diagram = hg.load(RESOURCES / "examples" / f"{name}.haibal.json")
    inputs = hg.run(diagram, seed=0, sizes=sizes).inputs
    with TemporaryDirectory() as directory:
        hg.export(diagram, path := Path(directory, "model.onnx"))
        options = ort.SessionOptions()
        # Spinning threads would slow down the other session.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(path, options)
    functions = (lambda: hg.run(diagram, inputs), lambda: session.run(None, inputs))
    timings = [list(map(measure_seconds, functions)) for _ in range(REPEAT_COUNT)]
    actual, baseline = (1e3 * median(column) for column in zip(*timings, strict=True))
    print(f"{name}: {actual:.1f} ms, ONNX Runtime {baseline:.1f} ms, {actual / baseline:.2f}x")


if __name__ == "__main__":
    compare_reruns("resnet18", {})
    compare_reruns("minilm", {"T": 32})
