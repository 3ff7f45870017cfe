"""Use an installed haibal-gui as a user would: every command, every example and the editor."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["QT_QPA_PLATFORM"] = "offscreen"
os.environ["HAIBAL_DATA"] = tempfile.mkdtemp()

import numpy as np
from PySide6.QtWidgets import QApplication

import haibal_gui
from haibal_gui.core.resources import RESOURCES
from haibal_gui.ui.library import EXAMPLES


def run_haibal(*words, status=0):
    command = [Path(sys.executable).with_name("haibal"), *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status and "Traceback" not in done.stderr, (words, done.stderr)
    return done.stdout + done.stderr


assert RESOURCES.is_relative_to(sys.prefix), RESOURCES
assert haibal_gui.__version__ in run_haibal("--version")
for name in EXAMPLES:
    run_haibal("shapes", RESOURCES / f"examples/{name}.haibal.json", status=int(name == "broken"))

with tempfile.TemporaryDirectory() as scratch:
    out, model = Path(scratch), RESOURCES / "examples/attention.haibal.json"
    for ending in (".haibal.json", ".png", ".svg", ".csv", ".onnx", ".safetensors", ".npz"):
        run_haibal("export", model, out / f"model{ending}")
    for kind, name in (("keras", "k.py"), ("pytorch", "t.py"), ("labview", "tables")):
        run_haibal("export", model, out / name, "--to", kind)
    assert "query_kernel" in run_haibal("shapes", out / "model.png")
    run_haibal("run", model, "--seed", "0", "--output", out / "result.npz")
    assert (out / "result.npz").exists()

    run_haibal("verify", out / "model.onnx")
    run_haibal("diff", model, out / "model.png")
    run_haibal("diff", model, out / "model.onnx", "--image", out / "diff.png", status=1)
    run_haibal("match", out / "model.haibal.json", out / "model.safetensors")
    run_haibal("accept-weights", out / "model.haibal.json")

    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2}
    (out / "config.json").write_text(json.dumps(config))
    cache_report = run_haibal("kv-cache", out / "config.json", "--length", "10", "--json")
    assert str(2 * 2 * 10 * 8 * 4) in cache_report, cache_report

    classifier, data = RESOURCES / "examples/mnist.haibal.json", out / "digits.npz"
    np.savez(data, x=np.zeros((20, 28, 28, 1), "float32"), y=np.arange(20) % 10)
    assert "accuracy" in run_haibal("evaluate", classifier, "--data", data).lower()
    run_haibal("runs", out)
    run_haibal("resume", out, status=2)

    # Without its extra, a command names the extra to install.
    (out / "source.py").write_text("def build(): ...")
    for extra, words in {
        "train": ("train", classifier, "--data", data, "--output", out / "run"),
        "torch": ("import", f"{out / 'source.py'}:build", out / "imported.haibal.json"),
        "keras": ("export", model, out / "model.keras"),
    }.items():
        message = run_haibal(*words, status=2)
        assert f"[{extra}]" in message, message

failures = []
sys.excepthook = lambda *failure: failures.append(failure)
app = QApplication([])
window = haibal_gui.edit()
for name in EXAMPLES:
    window.files.open_example(name)
    app.processEvents()
    assert window.canvas.scene.rows, name
for name in window.docks:
    window.show_dock(name)
    app.processEvents()
window.close()
sys.excepthook = sys.__excepthook__
assert not failures, failures
print(f"haibal-gui works on Python {sys.version.split()[0]}")
